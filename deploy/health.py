"""`python health.py HOST:PORT` exits with code 0 if the gRPC server at that address reports SERVING."""

import sys

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

TIMEOUT_SECONDS = 5


def is_serving(address: str, credentials: grpc.ChannelCredentials | None = None) -> bool:
    """Send one standard gRPC health check. Triton reports SERVING only if all of its models are ready."""
    # A subchannel from the global pool could still be in reconnect backoff from an earlier check.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with (
        grpc.secure_channel(address, credentials, options) if credentials else grpc.insecure_channel(address, options)
    ) as channel:
        try:
            response = HealthStub(channel).Check(HealthCheckRequest(), timeout=TIMEOUT_SECONDS)
        except grpc.RpcError:
            return False
    return bool(response.status == HealthCheckResponse.SERVING)


if __name__ == "__main__":
    sys.exit(not is_serving(sys.argv[1]))
