"""The gRPC client for one Triton server."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import grpc
import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc
from tritonclient.utils import serialize_byte_tensor, triton_to_np_dtype

from markprobe_api.errors import RejectedError, TargetError, UsageError
from markprobe_api.settings import TargetSettings
from markprobe_probe.targets.base import TransientError
from markprobe_probe.targets.credentials import SecretRedactor, read_api_key
from markprobe_probe.targets.redactor import find_secrets

Tensors = dict[str, NDArray[Any]]

DEFAULT_PORT = 8001
STREAM_METHOD = "/inference.GRPCInferenceService/ModelStreamInfer"
METADATA_TIMEOUT_SECONDS = 10
CHANNEL_OPTIONS = [
    # A batch of logits over 262,144 tokens exceeds gRPC's default limit of 4 MiB.
    ("grpc.max_receive_message_length", 2**31 - 1),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
_PROTOCOL_MISMATCH_PATTERN = re.compile(r"Socket closed|http1\.x|Failed parsing HTTP/2|Connection reset|Broken pipe")
"""Matches gRPC's errors for a peer that accepts the connection but does not use plaintext HTTP/2."""


@dataclass(frozen=True)
class SerializedInput:
    """An input tensor's metadata and content, in the format of `ModelInferRequest`."""

    metadata: service_pb2.ModelInferRequest.InferInputTensor
    content: bytes


@dataclass(frozen=True)
class InputSpec:
    """A model's input tensor. `shape` starts with any batch dimension, and -1 is a variable length."""

    name: str
    datatype: str
    shape: tuple[int, ...]

    def serialize_value(self, value: Any) -> SerializedInput:
        """Serialize a scalar, or a list along the last variable dimension."""
        shape = [abs(size) for size in self.shape]
        try:
            if self.datatype == "BYTES":
                array = np.array([str(element).encode() for element in np.ravel(np.array(value, object))], object)
            else:
                array = np.array(value, triton_to_np_dtype(self.datatype))
            if -1 in self.shape:
                shape[max(axis for axis, size in enumerate(self.shape) if size == -1)] = array.size
            array = array.reshape(shape)
        except (ValueError, TypeError, OverflowError):
            raise UsageError(
                f"The value for {self.name} cannot be converted to {self.datatype} {list(self.shape)}."
            ) from None
        metadata = service_pb2.ModelInferRequest.InferInputTensor(name=self.name, datatype=self.datatype, shape=shape)
        is_text = self.datatype == "BYTES" and array.size
        return SerializedInput(metadata, serialize_byte_tensor(array).item() if is_text else array.tobytes())


@dataclass(frozen=True)
class Signature:
    """A model's metadata. Tensors are keyed by their canonical names, such as `text_input`."""

    inputs: Mapping[str, InputSpec]
    outputs: Mapping[str, str]
    is_decoupled: bool
    lab_info: Mapping[str, Any] | None = None
    """The lab's response to `info_request`, without `device_name`. None for any other model."""
    device_name: str = field(default="", compare=False)
    """The lab's GPU. Replicas of one model may run on different GPUs."""


class Replica:
    """A connection to one server. Methods raise `TargetError`, or `TransientError` if a retry may succeed."""

    def __init__(self, url: str, model: str, settings: TargetSettings) -> None:
        self.address, uses_tls = _parse_address(url)
        self._model = model
        self._timeout_seconds = settings.timeout
        self._canonical_names = {
            tensor_name: canonical_name for canonical_name, tensor_name in settings.tensors.items()
        }
        self._headers = _build_headers(settings)
        self._has_responded = False
        self._redactor = SecretRedactor(*self._headers.values(), *find_secrets(settings))
        if uses_tls or settings.ca_bundle:
            try:
                certificates = settings.ca_bundle.read_bytes() if settings.ca_bundle else None
            except OSError as error:
                raise UsageError(f"Cannot read the CA bundle {settings.ca_bundle}: {error.strerror}.") from None
            credentials = grpc.ssl_channel_credentials(certificates)
            self._channel = grpc.aio.secure_channel(self.address, credentials, CHANNEL_OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(self.address, CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        # The method is bidirectional, but one request has the same wire format in a unary-stream call. In a
        # bidirectional call, grpc.aio replaces the server's status with INTERNAL if a write fails because the server
        # has already ended the call, as Triton does when it rejects a header (grpc/grpc#36066).
        self._stream_infer = self._channel.unary_stream(
            STREAM_METHOD,
            request_serializer=service_pb2.ModelInferRequest.SerializeToString,
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )

    async def fetch_signature(self) -> Signature:
        """Fetch the model's tensor metadata and, for the lab model, its `info_request` result."""
        call_options = {
            "metadata": tuple(self._headers.items()),
            "timeout": min(self._timeout_seconds, METADATA_TIMEOUT_SECONDS),
        }
        with self._translate_errors():
            metadata = await self._stub.ModelMetadata(
                service_pb2.ModelMetadataRequest(name=self._model), **call_options
            )
            config = (
                await self._stub.ModelConfig(service_pb2.ModelConfigRequest(name=self._model), **call_options)
            ).config
        self._has_responded = True
        get_canonical_name = self._canonical_names.get
        signature = Signature(
            {
                get_canonical_name(tensor.name, tensor.name): InputSpec(tensor.name, tensor.datatype, (*tensor.shape,))
                for tensor in metadata.inputs
            },
            {get_canonical_name(tensor.name, tensor.name): tensor.name for tensor in metadata.outputs},
            config.model_transaction_policy.decoupled,
        )
        if "info_request" not in signature.inputs:
            return signature
        [response] = await self.run_inference(signature, [signature.inputs["info_request"].serialize_value("{}")])
        lab_info = json.loads(response["result"].item())
        return replace(signature, device_name=lab_info.pop("device_name", ""), lab_info=lab_info)

    async def run_inference(self, signature: Signature, inputs: list[SerializedInput]) -> list[Tensors]:
        """Send one request and return its responses. Only a decoupled model can return several responses."""
        request = service_pb2.ModelInferRequest(
            model_name=self._model,
            inputs=[tensor.metadata for tensor in inputs],
            raw_input_contents=[tensor.content for tensor in inputs],
        )
        call_options: dict[str, Any] = {"metadata": tuple(self._headers.items()), "timeout": self._timeout_seconds}
        with self._translate_errors():
            if signature.is_decoupled:
                responses = await self._read_stream(self._stream_infer(request, **call_options))
            else:
                responses = [await self._stub.ModelInfer(request, **call_options)]
        return [
            {
                canonical_name: array
                for canonical_name, tensor_name in signature.outputs.items()
                if (array := result.as_numpy(tensor_name)) is not None
            }
            for result in map(InferResult, responses)
        ]

    async def aclose(self) -> None:
        await self._channel.close()

    async def _read_stream(self, stream: "grpc.aio.UnaryStreamCall[Any, Any]") -> list[Any]:
        """Collect responses until the server ends the stream, which it does after the request's last response."""
        responses = []
        try:
            async for response in stream:
                if response.error_message:
                    raise self._translate_error("", response.error_message)
                responses.append(response.infer_response)
        finally:
            stream.cancel()
        return responses

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            raise self._translate_error(str(error.code()), error.details() or "") from None

    def _translate_error(self, status: str, details: str) -> TargetError:
        status, server_description = status.removeprefix("StatusCode."), f"Triton at {self.address}"
        detail = details.rpartition("last error: ")[2].removeprefix("UNKNOWN: ")
        detail = self._redactor.format_error_detail(detail.strip().partition("\n")[0])
        # Triton's header check returns UNAVAILABLE.
        if status in ("UNAUTHENTICATED", "PERMISSION_DENIED") or "protocol is restricted" in details:
            return TargetError(f"{server_description} rejected the credentials: {detail}.")
        if "unknown model" in details:
            return TransientError(f"{server_description} has no model named {self._model!r} ready.", is_billed=False)
        if status == "UNIMPLEMENTED":
            return TargetError(f"The server at {self.address} is not Triton, or cannot serve this model: {detail}.")
        if status == "INVALID_ARGUMENT":
            return RejectedError(f"{server_description} rejected the request: {detail}.")
        # The vLLM backend replaces invalid sampling parameters with None, and then raises this error.
        if "'NoneType' object has no attribute 'lora_name'" in details:
            return RejectedError(f"{server_description} rejected a sampling parameter; see the server log.")
        if status == "DEADLINE_EXCEEDED":
            return TransientError(f"{server_description} did not respond before the timeout.")
        if not self._has_responded and _PROTOCOL_MISMATCH_PATTERN.search(details):
            return TransientError(
                f"Cannot connect to {server_description}: {detail}; --base-url must be its gRPC port "
                f"({DEFAULT_PORT} by default), not its HTTP port (8000 by default), and start with grpcs:// if "
                "that port uses TLS.",
                is_billed=False,
            )
        if "failed to connect" in details:
            return TransientError(f"Cannot connect to {server_description}: {detail}.", is_billed=False)
        return TransientError(f"{server_description} failed: {detail}.")


def _parse_address(url: str) -> tuple[str, bool]:
    """Return `host:port`, and whether the URL requests TLS."""
    error = UsageError("A Triton base URL must be HOST:PORT with the gRPC port, or grpcs://HOST:PORT for TLS.")
    try:
        parts = urlsplit(url if "://" in url else f"grpc://{url}")
        port = parts.port
    except ValueError:
        raise error from None
    if parts.scheme not in ("grpc", "grpcs", "http", "https") or not parts.hostname:
        raise error
    if "@" in parts.netloc or parts.path.strip("/") or parts.query:
        raise error
    return parts.netloc if port else f"{parts.netloc}:{DEFAULT_PORT}", parts.scheme.endswith("s")


def _build_headers(settings: TargetSettings) -> dict[str, str]:
    headers = {name.lower(): value.get_secret_value().strip() for name, value in settings.headers.items()}
    if settings.api_key_env:
        headers["authorization"] = f"Bearer {read_api_key(settings.api_key_env)}"
    for name, value in headers.items():
        # gRPC's own error message would contain the value.
        if not re.fullmatch(r"[a-z0-9_.-]+(?<!-bin)", name) or not (value.isascii() and value.isprintable()):
            raise UsageError("A header or the API key contains a character that is invalid in gRPC metadata.")
    return headers
