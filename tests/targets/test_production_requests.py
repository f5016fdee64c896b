"""A request file is sent unchanged, except for its conversation and its length."""

import json

import pytest

from markprobe_api.errors import UsageError
from markprobe_api.request_file import read_request_file

SYSTEM_MESSAGE = {"role": "system", "content": [{"type": "text", "text": "Sell shoes."}]}
CUSTOMER_MESSAGE = {"role": "user", "content": "My address is private."}
PROBE_MESSAGE = {"role": "user", "content": "Name two fruits."}
GEMINI_PROBE_CONTENTS = [{"role": "user", "parts": [{"text": "Name two fruits."}]}]
SYSTEM_INSTRUCTION = {"parts": [{"text": "Sell shoes."}]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"shoe_size": {}}}}}]

REQUEST_CASES = {
    "chat": (
        "chat",
        {
            "model": "x",
            "messages": [SYSTEM_MESSAGE, CUSTOMER_MESSAGE],
            "temperature": 0.7,
            "tools": TOOLS,
            "watermarking": True,
        }
        | {"n": 4, "max_completion_tokens": 900, "min_tokens": 500, "store": True},
        {
            "model": "m",
            "messages": [SYSTEM_MESSAGE, PROBE_MESSAGE],
            "temperature": 0.7,
            "tools": TOOLS,
            "watermarking": True,
        }
        | {"max_tokens": 40, "store": False},
    ),
    "responses": (
        "chat",
        {"instructions": "Sell shoes.", "input": "private", "previous_response_id": "r", "top_p": 0.9, "store": True},
        {"model": "m", "instructions": "Sell shoes.", "input": [{"type": "message", **PROBE_MESSAGE}], "top_p": 0.9}
        | {"max_output_tokens": 56, "store": False},
    ),
    "anthropic": (
        "anthropic",
        {
            "system": SYSTEM_MESSAGE["content"],
            "messages": [CUSTOMER_MESSAGE],
            "max_tokens": 9000,
            "thinking": {"budget_tokens": 1024},
        },
        {"model": "m", "system": SYSTEM_MESSAGE["content"], "messages": [PROBE_MESSAGE], "max_tokens": 1064}
        | {"thinking": {"budget_tokens": 1024}},
    ),
    "gemini": (
        "gemini",
        {"system_instruction": SYSTEM_INSTRUCTION, "contents": [{"parts": [{"text": "private"}]}], "temperature": 0.5}
        | {"generation_config": {"temperature": 1, "topK": 9, "candidate_count": 3, "max_output_tokens": 900}},
        {"systemInstruction": SYSTEM_INSTRUCTION, "contents": GEMINI_PROBE_CONTENTS}
        | {"generationConfig": {"temperature": 0.5, "topK": 9, "maxOutputTokens": 40}},
    ),
    "gemini's SDK arguments": (
        "gemini",
        {"model": "x", "contents": "private", "config": {"system_instruction": "Sell shoes.", "top_p": 0.9}},
        {
            "systemInstruction": SYSTEM_INSTRUCTION,
            "contents": GEMINI_PROBE_CONTENTS,
            "generationConfig": {"topP": 0.9, "maxOutputTokens": 40},
        },
    ),
}


@pytest.fixture
def load_request(tmp_path):
    def load_request(body):
        (tmp_path / "request.json").write_text(json.dumps(body))
        return read_request_file(tmp_path / "request.json")

    return load_request


@pytest.mark.parametrize(("api", "body", "expected_body"), REQUEST_CASES.values(), ids=REQUEST_CASES)
def test_only_the_conversation_and_length_change(vendor_server, create_client, load_request, api, body, expected_body):
    client = create_client(vendor_server.get_settings(api), request_fields=load_request(body))
    client.generate_response()
    assert vendor_server.calls[0].body == expected_body
    assert client.target.context_text == "Sell shoes."
    assert client.target.extra_input_tokens >= len("Sell shoes.") + len(json.dumps(body.get("tools", 0))) - 1
    assert "shoes" not in str(client.target.public_settings)


def test_prompt_field_selects_the_completions_api(vendor_server, create_client, load_request):
    client = create_client(
        vendor_server.get_settings(),
        request_fields=load_request({"prompt": "private", "echo": True, "best_of": 3, "seed": 1}),
    )
    client.generate_response()
    assert vendor_server.calls[0].body == {"model": "m", "prompt": "Name two fruits.", "max_tokens": 40, "seed": 1}
    assert not client.target.is_chat


@pytest.mark.parametrize(
    ("api", "fields", "output_format"),
    [
        ("chat", {"response_format": {"type": "json_schema", "json_schema": {"name": "order"}}}, "json"),
        ("chat", {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "order"}}}, "tool"),
        ("responses", {"text": {"format": {"type": "json_schema", "name": "order"}}}, "json"),
        ("anthropic", {"tool_choice": {"type": "tool", "name": "order"}}, "tool"),
        (
            "gemini",
            {"generationConfig": {"responseMimeType": "application/json", "responseSchema": {"title": "order"}}},
            "json",
        ),
    ],
)
def test_structured_request_uses_the_probe_schema(vendor_server, create_client, api, fields, output_format):
    assert (
        create_client(vendor_server.get_settings(api), request_fields=fields).generate_response().text
        == "A B pear\nC D plum"
    )
    assert vendor_server.calls[0].output_format == output_format
    assert "order" not in str(vendor_server.calls[0].body)


def test_sampling_fields_select_a_compatible_anthropic_version(vendor_server, create_client):
    for fields in ({}, {"temperature": 0.2}):
        create_client(vendor_server.get_settings("anthropic"), request_fields=fields).generate_response()
    assert [call.headers["anthropic-version"] == "2023-06-01" for call in vendor_server.calls] == [False, True]


@pytest.mark.parametrize(
    ("api", "case_name"), [("chat", "anthropic"), ("chat", "gemini"), ("gemini", "chat"), ("anthropic", "responses")]
)
def test_request_of_another_api_is_rejected(vendor_server, create_client, load_request, api, case_name):
    with pytest.raises(UsageError, match="not part of the"):
        create_client(vendor_server.get_settings(api), request_fields=load_request(REQUEST_CASES[case_name][1]))


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {"messages": [{"role": "system", "content": 5}]}),
        ("anthropic", {"thinking": {"budget_tokens": "many"}}),
        ("gemini", {"generationConfig": "warm"}),
    ],
)
def test_field_of_the_wrong_type_is_rejected(vendor_server, create_client, api, fields):
    with pytest.raises(UsageError, match="wrong type"):
        create_client(vendor_server.get_settings(api), request_fields=fields)
