"""The gRPC channel and server that the client and both services share."""
