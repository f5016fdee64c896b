"""Responses of each API, through the vendors' SDKs."""

import json

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from google.genai.types import GenerateContentResponse
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from markprobe_api.errors import UsageError
from markprobe_api.v1.audit_pb2 import ACCESS_TEXT
from markprobe_probe.targets.base import TransientError
from tests.support.vendors import APIS, ApiCall, HttpResponse, ModelOutput
from tests.support.vendors.wire import RESPONSE_BUILDERS, tokenize_text

OUTPUT_TEXT = "A B pear\nC D plum"
CHAT_APIS = [api for api in APIS if api != "completions"]
EXAMPLE_MESSAGES = [
    {"role": "user", "content": "One fruit."},
    {"role": "assistant", "content": "fig"},
    {"role": "user", "content": "Two."},
]
SDK_TYPES = {
    "chat": (ChatCompletion, ChatCompletionChunk),
    "completions": (Completion, Completion),
    "responses": (Response, ResponseStreamEvent),
    "anthropic": (Message, RawMessageStreamEvent),
    "gemini": (GenerateContentResponse, GenerateContentResponse),
}


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("api", SDK_TYPES)
def test_loopback_server_matches_the_sdk_types(api, is_stream):
    call = ApiCall(api, "", {}, {"stream_options": {}}, [], 99, 2, is_stream, "text")
    adapter, text = TypeAdapter(SDK_TYPES[api][is_stream]), '{"lines": []}'
    for flags in ({}, {"is_tool_call": True}, {"is_refusal": True}, {"is_truncated": True}):
        for event in RESPONSE_BUILDERS[api](
            call, ModelOutput(text, reasoning_tokens=2, tokens=tokenize_text(text), input_tokens=5, **flags)
        ):
            assert adapter.validate_python(event)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    ("api", "output_format"),
    [
        ("completions", "text"),
        *((api, output_format) for api in CHAT_APIS for output_format in ("text", "json", "tool")),
    ],
)
def test_every_output_format_yields_plain_lines_and_reported_usage(
    vendor_server, create_client, api, output_format, is_stream
):
    response = create_client(
        vendor_server.get_settings(api), reply_format=output_format, request_fields={"stream": is_stream}
    ).generate_response()
    assert [(call.output_format, call.stream) for call in vendor_server.calls] == [(output_format, is_stream)]
    assert (response.text, response.finish_reason, response.model) == (OUTPUT_TEXT, "stop", "served-model")
    assert vendor_server.usage == {
        "requests": 1,
        "input_tokens": response.input_tokens,
        "output_tokens": response.output_tokens,
    }


@pytest.mark.parametrize("api", APIS)
def test_request_contains_only_the_conversation_and_length(vendor_server, create_client, api):
    create_client(vendor_server.get_settings(api)).generate_response()
    [call] = vendor_server.calls
    conversation_fields = {"model", "messages", "prompt", "input", "contents", "anthropic_version", "generationConfig"}
    non_conversation_fields = {name: value for name, value in call.body.items() if name not in conversation_fields}
    assert non_conversation_fields | call.body.get("generationConfig", {}) in (
        {"max_tokens": 40},
        {"maxOutputTokens": 40},
        {"max_output_tokens": 56, "store": False},
    )
    assert (call.headers["x-openrouter-cache"], call.headers["cf-aig-skip-cache"]) == ("false", "true")


@pytest.mark.parametrize("reply_format", ["text", "stream"])
@pytest.mark.parametrize("api", ["chat", "completions", "responses", "gemini"])
def test_logprobs_are_returned_only_when_requested(vendor_server, create_client, api, reply_format):
    client = create_client(vendor_server.get_settings(api), reply_format=reply_format)
    assert [
        (token.text, token.top_logprobs) for token in client.generate_response(top_logprobs=5).tokens
    ] == tokenize_text(OUTPUT_TEXT)
    assert not client.generate_response().tokens


def test_tokens_without_candidates_are_dropped(vendor_server, create_client):
    vendor_server.model = lambda call: ModelOutput("pear", tokens=[("pear", [])])
    assert not create_client(vendor_server.get_settings()).generate_response(top_logprobs=5).tokens


@pytest.mark.parametrize("output_format", ["json", "tool"])
def test_constrained_output_limits_access_to_text(vendor_server, create_client, output_format):
    assert create_client(vendor_server.get_settings(), reply_format=output_format).target.access == ACCESS_TEXT
    with pytest.raises(UsageError, match="Completions API has no"):
        create_client(vendor_server.get_settings("completions"), reply_format=output_format)


@pytest.mark.parametrize("output_format", ["json", "tool"])
def test_plain_text_for_a_constrained_format_is_a_refusal(vendor_server, create_client, output_format):
    vendor_server.model = lambda call: HttpResponse(
        200, {"choices": [{"message": {"content": OUTPUT_TEXT}, "finish_reason": "stop"}]}
    )
    response = create_client(vendor_server.get_settings(), reply_format=output_format).generate_response()
    assert response.finish_reason == "refusal"
    assert response.text.startswith("(Not ")


@pytest.mark.parametrize("api", CHAT_APIS)
def test_template_wraps_each_user_message(vendor_server, create_client, api):
    client = create_client(
        vendor_server.get_settings(api), prompt_template="About {shoes}: {prompt}", reply_format="json"
    )
    client.generate_response(EXAMPLE_MESSAGES)
    first_prompt, example_output, second_prompt = (message["content"] for message in vendor_server.calls[0].messages)
    assert first_prompt.startswith("About {shoes}: One fruit.")
    assert second_prompt.startswith("About {shoes}: Two.")
    assert json.loads(example_output) == {"lines": ["fig"]}
    assert "About {shoes}" in client.target.context_text


@pytest.mark.parametrize("reply_format", ["text", "stream"])
@pytest.mark.parametrize("api", APIS)
def test_refusals_and_truncations_are_flagged(vendor_server, create_client, api, reply_format):
    client = create_client(vendor_server.get_settings(api), reply_format=reply_format)
    vendor_server.model = lambda call: ModelOutput("I cannot.", is_refusal=True)
    assert client.generate_response().finish_reason == "refusal"
    vendor_server.model = lambda call: ModelOutput(" pear" * 99)
    assert client.generate_response(max_tokens=3).finish_reason == "length"


@pytest.mark.parametrize(
    ("api", "response"),
    [
        ("gemini", HttpResponse(200, {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}})),
        ("chat", HttpResponse(400, {"error": {"code": "content_filter", "message": "The response was filtered."}})),
        ("chat", HttpResponse(403, {"error": {"code": 403, "message": "Request blocked: prompt injection"}})),
    ],
)
def test_filtered_prompt_is_a_refusal(vendor_server, create_client, api, response):
    vendor_server.model = lambda call: response
    assert create_client(vendor_server.get_settings(api)).generate_response().finish_reason == "refusal"


@pytest.mark.parametrize("reply_format", ["text", "stream", "json", "tool"])
@pytest.mark.parametrize("api", ["chat", "responses", "anthropic", "gemini"])
def test_reasoning_budget_increases_until_the_output_fits(vendor_server, create_client, api, reply_format):
    vendor_server.model = lambda call: ModelOutput(OUTPUT_TEXT, reasoning_tokens=3000)
    client = create_client(vendor_server.get_settings(api), reply_format=reply_format)
    for _ in range(2):
        extra_output_tokens = client.target.extra_output_tokens
        with pytest.raises(TransientError) as error_info:
            client.generate_response()
        assert error_info.value.retry_after_seconds == 0
        assert (
            error_info.value.discarded_response.output_tokens
            == vendor_server.calls[-1].max_tokens
            == 40 + extra_output_tokens
        )
    assert client.generate_response().text == OUTPUT_TEXT
    assert len(vendor_server.calls) == 3


def test_reasoning_budget_never_exceeds_the_reservation(vendor_server, create_client):
    vendor_server.model = lambda call: ModelOutput(OUTPUT_TEXT, reasoning_tokens=100)
    client = create_client(vendor_server.get_settings())
    client.generate_response_with_retries()
    reserved_token_count = client.target.extra_output_tokens
    with pytest.raises(TransientError):
        client.generate_response(reserved_extra_tokens=0)
    assert (vendor_server.calls[-1].max_tokens, client.target.extra_output_tokens) == (40, reserved_token_count)


def test_usage_above_the_request_increases_later_reservations(vendor_server, create_client):
    usage = {"prompt_tokens": 5000, "completion_tokens": 300}
    vendor_server.model = lambda call: HttpResponse(
        200, {"choices": [{"message": {"content": " pear" * 300}}], "usage": usage}
    )
    client = create_client(vendor_server.get_settings())
    client.generate_response()
    client.generate_response()
    assert client.target.extra_input_tokens >= 5000
    assert client.target.extra_output_tokens >= 260
    assert vendor_server.calls[1].max_tokens == 40


def test_blank_lines_are_not_reasoning(vendor_server, create_client):
    vendor_server.model = lambda call: ModelOutput("\n" * 99)
    client = create_client(vendor_server.get_settings("completions"))
    assert (client.generate_response().finish_reason, client.target.extra_output_tokens) == ("length", 0)


def test_unbounded_reasoning_yields_a_truncated_response(vendor_server, create_client):
    vendor_server.model = lambda call: ModelOutput(OUTPUT_TEXT, reasoning_tokens=10**6)
    response = create_client(vendor_server.get_settings()).generate_response_with_retries()
    assert (response.text, response.finish_reason, len(vendor_server.calls)) == ("", "length", 4)


def test_reasoning_budget_is_reduced_to_fit_the_context_length(vendor_server, create_client):
    length_error_response = HttpResponse(
        400, {"error": {"message": "This model's maximum context length is 2048 tokens."}}
    )
    vendor_server.model = lambda call: (
        length_error_response if call.max_tokens > 1500 else ModelOutput(OUTPUT_TEXT, reasoning_tokens=300)
    )
    assert create_client(vendor_server.get_settings()).generate_response_with_retries(top_logprobs=5).tokens


@pytest.mark.parametrize("reasoning", ["<think>A B fig\n</think>\n\n", "A B fig</think>", "[THINK]A B fig[/THINK]"])
def test_inline_reasoning_is_removed_from_text_and_tokens(vendor_server, create_client, reasoning):
    vendor_server.model = lambda call: ModelOutput(reasoning + OUTPUT_TEXT)
    response = create_client(vendor_server.get_settings()).generate_response(top_logprobs=5)
    assert response.text == "".join(token.text for token in response.tokens) == OUTPUT_TEXT


def test_mistral_reasoning_chunks_are_removed(vendor_server, create_client):
    content = [{"type": "thinking", "thinking": [{"type": "text", "text": "fig"}]}, {"type": "text", "text": "pear"}]
    vendor_server.model = lambda call: HttpResponse(
        200, {"choices": [{"message": {"content": content}, "finish_reason": "stop"}]}
    )
    assert create_client(vendor_server.get_settings()).generate_response().text == "pear"


def build_routed_output(provider):
    return ModelOutput(
        OUTPUT_TEXT,
        extra_fields={"openrouter_metadata": {"endpoints": {"available": [{"provider": provider, "selected": True}]}}},
    )


def test_openrouter_is_pinned_to_its_first_provider(vendor_server, create_client):
    client = create_client(vendor_server.get_settings(), request_fields={"provider": {"data_collection": "deny"}})
    vendor_server.model = lambda call: build_routed_output("DeepInfra")
    assert client.generate_response().provider == "DeepInfra"
    vendor_server.model = lambda call: build_routed_output("Together")
    with pytest.raises(TransientError, match="second provider"):
        client.generate_response()
    expected_routing = {"data_collection": "deny", "order": ["DeepInfra"], "allow_fallbacks": False}
    assert vendor_server.calls[1].body["provider"] == expected_routing


def test_configured_provider_order_is_not_overridden(vendor_server, create_client):
    client = create_client(vendor_server.get_settings(), request_fields={"provider": {"order": ["a", "b"]}})
    vendor_server.model = lambda call: build_routed_output(f"provider {len(vendor_server.calls)}")
    assert [client.generate_response().provider, client.generate_response().provider] == ["provider 1", "provider 2"]
    assert vendor_server.calls[1].body["provider"] == {"order": ["a", "b"]}
