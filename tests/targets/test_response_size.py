"""Tests that oversized responses are rejected without buffering, for each vendor SDK."""

import gzip
import tracemalloc
from functools import cache

import pytest

from markprobe_api.errors import TargetError
from markprobe_probe.targets.base import TransientError
from tests.support.vendors import APIS, HttpResponse, ModelOutput
from tests.support.vendors.server import encode_aws_event

BYTES_PER_MIB = 2**20


@cache
def build_body(body_format, encoding):
    """Return about 100 MiB of valid `body_format` content, so that only the response size limit ends the read."""
    padding = "x" * (BYTES_PER_MIB // 4)
    if body_format == "json":
        body = b'{"padding": "' + padding.encode() * 400 + b'"}'
    elif body_format == "aws":
        body = encode_aws_event({"type": "ping", "padding": padding}) * 300
    else:
        body = f'data: {{"padding": "{padding}"}}\n\n'.encode() * 400
    return gzip.compress(body, 1) if encoding == "gzip" else body


@pytest.fixture(scope="module", autouse=True)
def clear_body_cache():
    yield
    build_body.cache_clear()


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("reply_format", "status_code"), [("text", 200), ("stream", 200), ("stream", 500)])
@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_oversized_response_is_rejected_without_buffering(
    vendor_server, create_client, api, reply_format, status_code, encoding
):
    client = create_client(vendor_server.get_settings(api), reply_format=reply_format)
    client.generate_response()
    is_stream = (reply_format, status_code) == ("stream", 200)
    body = build_body(("aws" if api == "bedrock" else "sse") if is_stream else "json", encoding)
    headers = {"content-encoding": encoding, "content-type": "text/event-stream" if is_stream else "application/json"}
    vendor_server.model = lambda call: HttpResponse(status_code, body, headers)
    tracemalloc.start()
    try:
        with pytest.raises(TargetError, match="exceeds the limit of 16 MiB") as error_info:
            client.generate_response()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert not isinstance(error_info.value, TransientError)
    assert peak_bytes < (32 if encoding == "gzip" else 4) * BYTES_PER_MIB


def test_compressed_response_within_the_limit_is_decoded(vendor_server, create_client):
    body = gzip.compress(b'{"choices": [{"message": {"content": "pear"}, "finish_reason": "stop"}]}')
    vendor_server.model = lambda call: HttpResponse(200, body, {"content-encoding": "gzip"})
    assert create_client(vendor_server.get_settings()).generate_response().text == "pear"


def test_oversized_logprobs_of_a_reasoning_model_are_dropped(vendor_server, create_client):
    vendor_server.model = lambda call: (
        HttpResponse(200, build_body("json", "identity")) if call.top_logprobs else ModelOutput("pear")
    )
    assert (
        create_client(vendor_server.get_settings(), thinking_tokens=20_000)
        .generate_response_with_retries(top_logprobs=20)
        .text
        == "pear"
    )
