"""The analysis service: plans audits, stores their evidence and evaluates it. It never calls a model."""
