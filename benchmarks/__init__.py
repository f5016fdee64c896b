"""Benchmarks. Each module with a `main` function is a command that prints Markdown tables."""
