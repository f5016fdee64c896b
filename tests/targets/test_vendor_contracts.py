"""Requests, responses and errors that are specific to one vendor, in the formats that its source or SDK defines."""

import json
from dataclasses import replace

import google.auth
import pytest
from google.auth import exceptions as google_errors
from google.auth.credentials import Credentials

from markprobe_api.errors import RejectedError, TargetError
from markprobe_probe.targets import anthropic, gemini
from markprobe_probe.targets.base import TransientError
from tests.support.vendors import HttpResponse, ModelOutput

OUTPUT_TEXT = "A B pear\nC D plum"
NO_PROVIDER_RESPONSE = HttpResponse(
    404, {"error": {"code": 404, "message": "No endpoints found that can handle the requested parameters."}}
)
VERTEX_APIS = ["anthropic-vertex", "gemini-vertex"]


def build_stream_response(*events):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    return HttpResponse(200, body, {"content-type": "text/event-stream"})


def capture_error(vendor_server, client, response):
    vendor_server.model = lambda call: response
    with pytest.raises(TargetError) as error_info:
        client.generate_response()
    return error_info.value


def test_openrouter_404_for_logprobs_falls_back_to_text(vendor_server, create_client):
    vendor_server.model = lambda call: NO_PROVIDER_RESPONSE if call.top_logprobs else ModelOutput(OUTPUT_TEXT)
    assert (
        create_client(vendor_server.get_settings()).generate_response_with_retries(top_logprobs=20).text == OUTPUT_TEXT
    )


@pytest.mark.parametrize(
    ("reply_format", "unsupported_text"), [("json", "json_schema"), ("tool", "'tool_choice': 'required'")]
)
def test_openrouter_404_for_constrained_output_falls_back(vendor_server, create_client, reply_format, unsupported_text):
    vendor_server.model = lambda call: (
        NO_PROVIDER_RESPONSE if unsupported_text in str(call.body) else ModelOutput(OUTPUT_TEXT)
    )
    assert (
        create_client(vendor_server.get_settings(), reply_format=reply_format).generate_response_with_retries().text
        == OUTPUT_TEXT
    )
    assert len(vendor_server.calls) == 2


def test_short_prompt_requests_and_reserves_16_output_tokens(vendor_server, create_client):
    client = create_client(vendor_server.get_settings())
    client.generate_response(max_tokens=6)
    assert vendor_server.calls[0].max_tokens == 16
    assert client.target.min_output_tokens == 16


def test_openrouter_404_for_a_user_field_is_a_rejection(vendor_server, create_client):
    error = capture_error(
        vendor_server, create_client(vendor_server.get_settings(), request_fields={"top_k": 5}), NO_PROVIDER_RESPONSE
    )
    assert isinstance(error, RejectedError)
    assert "requested parameters" in str(error)
    assert "model's name" not in str(error)


@pytest.mark.parametrize(
    ("status_code", "limit_source", "message", "is_transient"),
    [
        (402, "openrouter_in_flight_budget", "In-flight spending limit reached.", True),
        (402, "openrouter_credits", "Insufficient credits.", False),
        (403, "openrouter_workspace_budget", "Budget limit exceeded.", False),
    ],
)
def test_openrouter_in_flight_budget_is_the_only_transient_budget(
    vendor_server, create_client, status_code, limit_source, message, is_transient
):
    body = {"error": {"code": status_code, "message": message, "metadata": {"limit_source": limit_source}}}
    error = capture_error(
        vendor_server,
        create_client(vendor_server.get_settings()),
        HttpResponse(status_code, body, {"retry-after": "3"}),
    )
    if is_transient:
        assert (type(error), error.retry_after_seconds, error.is_billed) == (TransientError, 3, False)
    else:
        assert type(error) is TargetError
        assert "credit or quota" in str(error)


@pytest.mark.parametrize(
    "provider_error", ["top_k is invalid", '{"error": {"message": "top_k is invalid"}}', {"detail": "top_k is invalid"}]
)
def test_openrouter_error_contains_the_provider_cause(vendor_server, create_client, provider_error):
    metadata = {"raw": provider_error, "provider_name": "DeepInfra"}
    response = HttpResponse(400, {"error": {"code": 400, "message": "Provider returned error", "metadata": metadata}})
    assert "(DeepInfra: top_k is invalid)" in str(
        capture_error(vendor_server, create_client(vendor_server.get_settings()), response)
    )


@pytest.mark.parametrize(
    ("fields", "expected_version"), [({}, "bedrock-2023-05-31"), ({"anthropic_version": "2026-10-21"}, "2026-10-21")]
)
def test_bedrock_api_version_has_a_default_and_can_be_overridden(
    vendor_server, create_client, fields, expected_version
):
    create_client(vendor_server.get_settings("bedrock"), request_fields=fields).generate_response()
    assert vendor_server.calls[0].body["anthropic_version"] == expected_version


@pytest.mark.parametrize(
    ("model", "url_path", "expected_prefix"),
    [
        ("gemini-flash-latest", "", "/v1beta/models/gemini-flash-latest:"),
        ("m", "", "/v1/models/m:"),
        ("m", "/v1beta", "/v1beta/models/m:"),
        ("m", "/gateway/v1alpha/models/", "/gateway/v1alpha/models/m:"),
        ("vertex/m", "/v1", "/v1/projects/project/"),
        ("vertex/gemini-flash-latest", "", "/v1beta1/projects/project/"),
    ],
)
def test_gemini_api_version_depends_on_the_url_and_the_model(
    vendor_server, create_client, model, url_path, expected_prefix
):
    create_client({"model": f"gemini/{model}", "base_url": vendor_server.url + url_path}).generate_response()
    assert vendor_server.calls[0].path.startswith(expected_prefix)


def test_tgi_validation_error_inside_a_stream_reduces_top_logprobs(vendor_server, create_client):
    message = "Input validation error: `top_n_tokens` must be >= 0 and <= 5. Given: 20"
    rejection_response = build_stream_response({"error": message, "error_type": "validation"})
    vendor_server.model = lambda call: rejection_response if call.top_logprobs > 5 else ModelOutput(OUTPUT_TEXT)
    assert (
        create_client(vendor_server.get_settings(), reply_format="stream")
        .generate_response_with_retries(top_logprobs=20)
        .tokens
    )
    assert [call.top_logprobs for call in vendor_server.calls] == [20, 5]


def test_tgi_generation_error_is_transient(vendor_server, create_client):
    response = HttpResponse(
        424, {"error": "Request failed during generation: CUDA out of memory", "error_type": "generation"}
    )
    assert isinstance(
        capture_error(vendor_server, create_client(vendor_server.get_settings()), response), TransientError
    )


@pytest.mark.parametrize(
    ("settings", "expected_request_count"),
    [({"reply_format": "json"}, 2), ({"request_fields": {"response_format": {"type": "json", "value": {}}}}, 1)],
)
def test_tgi_receives_the_schema_in_value(vendor_server, create_client, settings, expected_request_count):
    message = "Failed to deserialize the JSON body into the target type: response_format: missing field `value`"
    rejection_response = HttpResponse(422, message, {"content-type": "text/plain"})
    vendor_server.model = lambda call: (
        ModelOutput(OUTPUT_TEXT) if "value" in call.body["response_format"] else rejection_response
    )
    assert create_client(vendor_server.get_settings(), **settings).generate_response_with_retries().text == OUTPUT_TEXT
    assert len(vendor_server.calls) == expected_request_count
    assert "lines" in vendor_server.calls[-1].body["response_format"]["value"]["properties"]


def test_mistral_tool_arguments_may_be_an_object(vendor_server, create_client):
    message = {"content": "", "tool_calls": [{"function": {"name": "submit_lines", "arguments": {"lines": ["pear"]}}}]}
    vendor_server.model = lambda call: HttpResponse(
        200, {"choices": [{"message": message, "finish_reason": "tool_calls"}]}
    )
    assert create_client(vendor_server.get_settings(), reply_format="tool").generate_response().text == "pear"


def test_ollama_logprobs_in_the_reasoning_chunk_are_matched_to_the_output(vendor_server, create_client):
    logprobs = [
        {"token": token, "logprob": -1, "top_logprobs": [{"token": token, "logprob": -1}]} for token in ("hmm", "pear")
    ]
    vendor_server.model = lambda call: build_stream_response(
        {"choices": [{"delta": {"content": "", "reasoning": "hmm"}, "logprobs": {"content": logprobs}}]},
        {"choices": [{"delta": {"content": "pear"}, "finish_reason": "stop"}]},
        {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}},
    )
    response = create_client(vendor_server.get_settings(), reply_format="stream").generate_response(top_logprobs=1)
    assert (response.text, [token.text for token in response.tokens], response.has_reasoning) == (
        "pear",
        ["pear"],
        True,
    )


def test_azure_content_filter_annotations_in_a_stream_are_ignored(vendor_server, create_client):
    vendor_server.model = lambda call: build_stream_response(
        {"model": "", "choices": [], "prompt_filter_results": [{"prompt_index": 0}]},
        {"model": "served-model", "choices": [{"delta": {"content": "pear"}, "finish_reason": "stop"}]},
        {"model": "", "choices": [{"finish_reason": None, "content_filter_results": {}}]},
    )
    response = create_client(vendor_server.get_settings(), reply_format="stream").generate_response()
    assert (response.text, response.finish_reason, response.model) == ("pear", "stop", "served-model")


@pytest.mark.parametrize("url_path", ["/", "/openai/v1"])
def test_api_path_is_appended_to_an_azure_resource_endpoint(create_client, url_path):
    """Opening a target sends no request."""
    target = create_client({"model": "openai/d", "base_url": f"https://resource.openai.azure.com{url_path}"}).target
    assert target.public_settings["base_url"] == "https://resource.openai.azure.com/openai/v1"


class FakeCredentials(Credentials):
    """Refreshes without a token endpoint, or raises `error`."""

    error = None

    def refresh(self, request):
        if self.error:
            raise self.error
        self.token = "default-access-token"


@pytest.fixture
def default_credentials(vendor_server, monkeypatch):
    """Treat the local server as Vertex, and replace the credential chain so that it contacts no host."""
    for vendors in (anthropic.VENDORS, gemini.VENDORS):
        monkeypatch.setitem(vendors, "vertex", replace(vendors["vertex"], origins=vendor_server.url))
    credentials = FakeCredentials()
    monkeypatch.setattr(google.auth, "default", lambda **options: (credentials, "project"))
    return credentials


@pytest.mark.parametrize(("api", "version"), [("anthropic-vertex", "v1"), ("gemini-vertex", "v1beta1")])
def test_vertex_sends_the_token_of_default_credentials(vendor_server, create_client, default_credentials, api, version):
    create_client(vendor_server.get_settings(api)).generate_response()
    [call] = vendor_server.calls
    assert call.headers["authorization"] == "Bearer default-access-token"
    assert call.path.startswith(f"/{version}/projects/project/")


@pytest.mark.parametrize("reply_format", ["text", "stream"])
@pytest.mark.parametrize("api", VERTEX_APIS)
def test_vertex_credential_error_is_transient_only_if_retryable(
    vendor_server, create_client, default_credentials, api, reply_format
):
    client = create_client(vendor_server.get_settings(api), reply_format=reply_format)
    for cause in (google_errors.TransportError("timeout"), google_errors.RefreshError("server_error", retryable=True)):
        default_credentials.error = cause
        error = capture_error(vendor_server, client, ModelOutput(OUTPUT_TEXT))
        assert (type(error), getattr(error, "is_billed", None)) == (TransientError, False)
    for cause in (google_errors.DefaultCredentialsError("not found"), google_errors.RefreshError("invalid_grant", {})):
        default_credentials.error = cause
        error = capture_error(vendor_server, client, ModelOutput(OUTPUT_TEXT))
        assert type(error) is TargetError
        assert f"({cause.args[0]}); run `gcloud auth application-default login`" in str(error)
    assert not vendor_server.calls


def test_vertex_error_message_is_extracted_from_an_array(vendor_server, create_client):
    response = HttpResponse(
        403, [{"error": {"code": 403, "message": "Permission denied", "status": "PERMISSION_DENIED"}}]
    )
    error = capture_error(
        vendor_server, create_client(vendor_server.get_settings("anthropic-vertex"), reply_format="stream"), response
    )
    assert "(HTTP 403): Permission denied" in str(error)
