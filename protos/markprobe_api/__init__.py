"""The contract between the client and the services: the gRPC API, result models, settings and errors."""
