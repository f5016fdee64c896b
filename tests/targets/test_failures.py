"""Errors of each API, through the vendors' SDKs. Every call makes exactly one request."""

import time
from email.utils import formatdate

import pytest

from markprobe_api.errors import RejectedError, TargetError
from markprobe_probe.targets.base import TransientError
from tests.support.vendors import APIS, HttpResponse, ModelOutput, VendorServer

ONE_API_PER_SDK = ["chat", "anthropic", "gemini"]
STREAM_HEADERS = {"content-type": "text/event-stream"}


def build_error_response(status_code, message, headers=None, **fields):
    return HttpResponse(status_code, {"error": {"message": message, **fields}}, headers or {})


def capture_error(vendor_server, client, response, **options):
    vendor_server.model, initial_call_count = lambda call: response, len(vendor_server.calls)
    with pytest.raises(TargetError) as error_info:
        client.generate_response(**options)
    assert len(vendor_server.calls) == initial_call_count + 1
    return error_info.value


@pytest.mark.parametrize("reply_format", ["text", "stream"])
@pytest.mark.parametrize("api", APIS)
def test_overload_is_transient_and_not_billed(vendor_server, create_client, api, reply_format):
    client = create_client(vendor_server.get_settings(api), reply_format=reply_format)
    for status_code, is_billed in [(429, False), (503, False), (529, False), (500, True), (504, True), (408, True)]:
        error = capture_error(vendor_server, client, build_error_response(status_code, "Busy.", {"retry-after": "7"}))
        assert (type(error), error.retry_after_seconds, error.is_billed) == (TransientError, 7, is_billed)


@pytest.mark.parametrize(
    ("build_response", "expected_seconds"),
    [
        (lambda: build_error_response(429, "Busy.", {"retry-after-ms": "1500", "retry-after": "2"}), 1.5),
        (
            lambda: build_error_response(429, "Busy.", {"retry-after": formatdate(time.time() + 100, usegmt=True)}),
            pytest.approx(100, abs=9),
        ),
        (lambda: build_error_response(429, "Busy.", {"retry-after": "soon"}), None),
        (lambda: build_error_response(429, "You exceeded your current quota.", details=[{"retryDelay": "34s"}]), 34),
    ],
)
def test_retry_after_is_parsed_from_each_format(vendor_server, create_client, build_response, expected_seconds):
    assert (
        capture_error(
            vendor_server, create_client(vendor_server.get_settings("gemini")), build_response()
        ).retry_after_seconds
        == expected_seconds
    )


@pytest.mark.parametrize("api", ONE_API_PER_SDK)
def test_permanent_errors_are_not_transient(vendor_server, create_client, api):
    client = create_client(vendor_server.get_settings(api))
    for response, expected_message in [
        (build_error_response(401, "Incorrect API key provided."), "rejected the credentials"),
        (build_error_response(400, "API key not valid. Please pass a valid API key."), "rejected the credentials"),
        (build_error_response(429, "You exceeded your current quota.", code="insufficient_quota"), "credit or quota"),
        (build_error_response(400, "Your credit balance is too low."), "credit or quota"),
        (build_error_response(402, "Insufficient credits."), "credit or quota"),
        (build_error_response(403, "Not in your region."), "Not in your region"),
        (build_error_response(404, "No such model."), "check the model's name"),
    ]:
        error = capture_error(vendor_server, client, response, top_logprobs=20)
        assert not isinstance(error, TransientError)
        assert expected_message in str(error)


@pytest.mark.parametrize("api", APIS)
def test_rejected_user_parameter_is_not_dropped(vendor_server, create_client, api):
    client = create_client(vendor_server.get_settings(api), request_fields={"temperature": 0.5})
    vendor_server.model = lambda call: build_error_response(400, "Unsupported value: 'temperature'.")
    with pytest.raises(RejectedError, match="'temperature'"):
        client.generate_response_with_retries(top_logprobs=20)
    assert len(vendor_server.calls) <= 2
    assert all(call.body.get("generationConfig", call.body)["temperature"] == 0.5 for call in vendor_server.calls)


@pytest.mark.parametrize(
    ("api", "response", "max_top_logprobs"),
    [
        ("chat", build_error_response(403, "You are not allowed to request logprobs from this model"), 0),
        (
            "chat",
            HttpResponse(422, {"error": "Input validation error: `top_n_tokens` must be >= 0 and <= 5. Given: 20"}),
            5,
        ),
        ("completions", build_error_response(400, "Invalid value for 'logprobs': must be less than or equal to 5."), 5),
        ("responses", build_error_response(400, "logprobs are not supported with reasoning models."), 0),
        ("gemini", build_error_response(400, "Request contains an invalid argument."), 0),
    ],
)
def test_rejected_logprobs_are_reduced_or_dropped(vendor_server, create_client, api, response, max_top_logprobs):
    vendor_server.model = lambda call: response if call.top_logprobs > max_top_logprobs else ModelOutput("pear")
    client = create_client(vendor_server.get_settings(api))
    assert bool(client.generate_response_with_retries(top_logprobs=20).tokens) == bool(max_top_logprobs)
    client.generate_response(top_logprobs=20)
    assert [call.top_logprobs for call in vendor_server.calls] == [20, max_top_logprobs, max_top_logprobs]


@pytest.mark.parametrize(
    ("api", "reply_format", "rejected_text", "message", "expected_text"),
    [
        ("chat", "text", "'max_tokens'", "Unsupported parameter: 'max_tokens'.", "'max_completion_tokens': 40"),
        ("chat", "stream", "stream_options", "Extra inputs are not permitted: stream_options", "'stream': True"),
        ("chat", "json", "json_schema", "This response_format type is unavailable.", "json_object"),
        ("responses", "json", "json_schema", "Invalid parameter: 'text.format'.", "json_object"),
        ("chat", "tool", "'tool_choice': 'required'", "tool_choice is not supported.", "'tool_choice': 'auto'"),
        ("anthropic", "tool", "'any'", 'tool_choice: type "any" is not supported for this model.', "'auto'"),
    ],
)
def test_rejected_probe_parameter_has_a_fallback(
    vendor_server, create_client, api, reply_format, rejected_text, message, expected_text
):
    vendor_server.model = lambda call: (
        build_error_response(400, message) if rejected_text in str(call.body) else ModelOutput("pear")
    )
    response = create_client(
        vendor_server.get_settings(api), reply_format=reply_format
    ).generate_response_with_retries()
    assert (response.text, len(vendor_server.calls)) == ("pear", 2)
    assert expected_text in str(vendor_server.calls[1].body)
    assert response.input_tokens and response.output_tokens


@pytest.mark.parametrize("reply_format", ["text", "stream"])
@pytest.mark.parametrize("api", ["chat", "completions", "responses", "anthropic", "gemini"])
def test_malformed_bodies_are_transient_errors(vendor_server, create_client, api, reply_format):
    client = create_client(vendor_server.get_settings(api), reply_format=reply_format)
    for response in [
        HttpResponse(200, ""),
        HttpResponse(200, '{"choices": [{"mess'),
        HttpResponse(200, "<html>Sign in</html>", {"content-type": "text/html"}),
        HttpResponse(200, b"\xff\xfe\x00"),
        HttpResponse(200, {}),
        HttpResponse(200, [1]),
        HttpResponse(200, "null"),
        HttpResponse(200, "{}", {"content-length": 999}),
        HttpResponse(200, "event: x\ndata: {\n\n", STREAM_HEADERS),
        HttpResponse(200, {"error": {"code": 502, "message": "Provider returned error"}}),
        HttpResponse(
            200, 'event: error\ndata: {"error": {"type": "overloaded_error", "message": "Busy"}}\n\n', STREAM_HEADERS
        ),
        HttpResponse(502, "<html>Bad gateway</html>", {"content-type": "text/html"}),
        HttpResponse(502, b"\xff\xfe\xfd"),
    ]:
        error = capture_error(vendor_server, client, response)
        assert (type(error), getattr(error, "is_billed", None)) == (TransientError, True), response


def test_interrupted_stream_is_an_error(vendor_server, create_client):
    response = HttpResponse(200, 'data: {"choices": [{"delta": {"content": "A B pe"}}]}\n\n', STREAM_HEADERS)
    assert "without a finish reason" in str(
        capture_error(vendor_server, create_client(vendor_server.get_settings(), reply_format="stream"), response)
    )


@pytest.mark.parametrize("api", ONE_API_PER_SDK)
def test_timeout_is_transient_and_billed(vendor_server, create_client, api):
    vendor_server.get_latency_seconds = lambda call: 2
    with pytest.raises(TransientError, match=r"within 0\.05 seconds") as error_info:
        create_client(vendor_server.get_settings(api), timeout=0.05).generate_response()
    assert error_info.value.is_billed


@pytest.mark.parametrize("api", ONE_API_PER_SDK)
def test_connection_failure_is_transient_and_not_billed(create_client, api):
    with VendorServer() as stopped_server:
        client = create_client(stopped_server.get_settings(api))
    with pytest.raises(TransientError, match=f"connection to {stopped_server.url}") as error_info:
        client.generate_response()
    assert not error_info.value.is_billed
