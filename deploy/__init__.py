"""Deployment of Triton and both services: Compose and Kubernetes files, and the process-based equivalent."""
