"""Connection-level failures of `triton/` targets, against in-process servers."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from markprobe_api.errors import TargetError
from markprobe_probe.targets.base import TransientError


class RestrictedTriton(service_pb2_grpc.GRPCInferenceServiceServicer):
    """Aborts an inference stream before reading its request, as Triton does with `--grpc-restricted-protocol`."""

    def ModelMetadata(self, request, context):
        tensors = [("text_input", "BYTES"), ("max_tokens", "INT32"), ("text_output", "BYTES")]
        *inputs, output = ({"name": name, "datatype": datatype, "shape": [1]} for name, datatype in tensors)
        return service_pb2.ModelMetadataResponse(inputs=inputs, outputs=[output])

    def ModelConfig(self, request, context):
        return service_pb2.ModelConfigResponse(config={"model_transaction_policy": {"decoupled": True}})

    def ModelStreamInfer(self, requests, context):
        context.abort(grpc.StatusCode.UNAVAILABLE, "This protocol is restricted, expecting header 'key'")


@pytest.fixture
def restricted_address():
    with ThreadPoolExecutor(2) as executor:
        server = grpc.server(executor)
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(RestrictedTriton(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}"
        server.stop(None).wait()


def test_header_rejection_is_reported_when_it_arrives_before_the_request_is_written(restricted_address, create_client):
    client = create_client({"model": "triton/m", "base_url": restricted_address})
    # Serializing a long prompt delays the write, as CPU contention does.
    for prompt in ["x" * 2**21] * 20:
        with pytest.raises(TargetError, match="rejected the credentials") as error_info:
            client.generate_response(prompt)
        assert not isinstance(error_info.value, TransientError)


def test_http_port_error_names_the_grpc_port(vendor_server, create_client):
    with pytest.raises(TargetError, match=r"must be its gRPC port \(8001 by default\)"):
        create_client({"model": "triton/m", "base_url": vendor_server.url})
