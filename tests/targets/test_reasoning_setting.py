"""The `reasoning` setting, mapped to each vendor's request field."""

from types import SimpleNamespace

import pytest

import markprobe
from markprobe_api.errors import RejectedError, UsageError
from markprobe_probe.targets import openai, triton
from markprobe_probe.targets.triton.replica import InputSpec, Replica, Signature
from tests.support.stack import run_cli
from tests.support.vendors import HttpResponse, ModelOutput
from tests.support.vendors.simulated import create_engine


def get_nested_field(body, field_path):
    for name in field_path.split("."):
        body = body[name]
    return body


def build_rejection_response(message):
    return HttpResponse(400, {"error": {"message": message}})


@pytest.mark.parametrize(
    ("api", "reasoning_level", "field_path", "expected_value"),
    [
        ("chat", "off", "reasoning_effort", "none"),
        ("chat", "low", "reasoning_effort", "low"),
        ("responses", "off", "reasoning", {"effort": "none"}),
        ("responses", "low", "reasoning", {"effort": "low"}),
        ("anthropic", "off", "thinking", {"type": "disabled"}),
        ("bedrock", "low", "output_config", {"effort": "low"}),
        ("gemini", "off", "generationConfig.thinkingConfig", {"thinkingBudget": 0}),
        ("gemini-vertex", "low", "generationConfig.thinkingConfig", {"thinkingLevel": "LOW"}),
    ],
)
def test_reasoning_level_is_sent_in_the_vendor_field_and_reported(
    vendor_server, create_client, api, reasoning_level, field_path, expected_value
):
    client = create_client(vendor_server.get_settings(api), reasoning=reasoning_level)
    client.generate_response()
    assert get_nested_field(vendor_server.calls[0].body, field_path) == expected_value
    assert client.target.public_settings["reasoning"] == reasoning_level


def test_openrouter_receives_a_reasoning_object(vendor_server, create_client, monkeypatch):
    monkeypatch.setattr(openai, "OPENROUTER_ORIGINS", vendor_server.url)
    create_client(
        vendor_server.get_settings(), reasoning="off", request_fields={"reasoning": {"exclude": True}}
    ).generate_response()
    assert vendor_server.calls[0].body["reasoning"] == {"exclude": True, "effort": "none"}
    assert "reasoning_effort" not in vendor_server.calls[0].body


def test_effort_and_output_format_share_output_config(vendor_server, create_client):
    create_client(vendor_server.get_settings("anthropic"), reasoning="low", reply_format="json").generate_response()
    assert vendor_server.calls[0].body["output_config"].keys() == {"effort", "format"}


@pytest.mark.parametrize(
    ("api", "reasoning_level", "rejected_text", "message", "field_path", "expected_value"),
    [
        ("anthropic", "off", "disabled", "thinking.type.disabled is not supported", "thinking.type", "between_tools"),
        (
            "gemini",
            "low",
            "LOW",
            "Thinking level is not supported",
            "generationConfig.thinkingConfig",
            {"thinkingBudget": 512},
        ),
    ],
)
def test_rejected_field_falls_back_to_its_equivalent(
    vendor_server, create_client, api, reasoning_level, rejected_text, message, field_path, expected_value
):
    vendor_server.model = lambda call: (
        build_rejection_response(message) if rejected_text in str(call.body) else ModelOutput("pear")
    )
    assert (
        create_client(vendor_server.get_settings(api), reasoning=reasoning_level).generate_response_with_retries().text
        == "pear"
    )
    assert get_nested_field(vendor_server.calls[1].body, field_path) == expected_value


@pytest.mark.parametrize(
    ("api", "reasoning_level", "fields", "field_path"),
    [
        ("chat", "off", {"reasoning_effort": "high"}, "reasoning_effort"),
        ("chat", "low", {"chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking"),
        ("responses", "low", {"reasoning": {"effort": "none"}}, "reasoning.effort"),
        ("anthropic", "off", {"thinking": {"type": "adaptive"}}, "thinking.type"),
        ("anthropic", "low", {"output_config": {"effort": "max"}}, "output_config.effort"),
        ("gemini", "off", {"config": {"thinking_config": {"thinking_level": "low"}}}, "thinkingLevel"),
    ],
)
def test_conflicting_request_field_is_a_usage_error(
    vendor_server, create_client, api, reasoning_level, fields, field_path
):
    with pytest.raises(UsageError, match=f"--reasoning {reasoning_level} contradicts the request field .*{field_path}"):
        create_client(vendor_server.get_settings(api), reasoning=reasoning_level, request_fields=fields)


@pytest.mark.parametrize("effort", ["none", None])
def test_compatible_or_null_request_field_is_accepted(vendor_server, create_client, effort):
    create_client(
        vendor_server.get_settings(), reasoning="off", request_fields={"reasoning_effort": effort}
    ).generate_response()
    assert vendor_server.calls[0].body["reasoning_effort"] == "none"


@pytest.mark.parametrize(
    "settings", [{"model": "hf/m"}, {"model": "python/m"}, {"model": "openai/m", "api": "completions"}]
)
def test_target_without_a_reasoning_field_is_a_usage_error(vendor_server, create_client, settings):
    with pytest.raises(UsageError, match="--reasoning does not apply"):
        create_client(settings, base_url=vendor_server.url, reasoning="off")


def test_triton_sets_the_chat_template_variable(vendor_server, create_client, monkeypatch):
    class FakeTokenizer:
        chat_template = "{% if enable_thinking %}<think>{% endif %}"
        bos_token_id = 0

        def apply_chat_template(self, messages, enable_thinking=True, **options):
            return f"enable_thinking={enable_thinking}"

        def __call__(self, text):
            return SimpleNamespace(input_ids=[])

    async def fetch_signature(replica):
        inputs = {name: InputSpec(name, "BYTES", (1,)) for name in ("text_input", "sampling_parameters")}
        return Signature(inputs, {"text_output": "text_output"}, is_decoupled=False)

    monkeypatch.setattr(Replica, "fetch_signature", fetch_signature)
    monkeypatch.setattr(triton, "load_tokenizer", lambda name: FakeTokenizer())
    settings = {"model": "triton/m", "tokenizer": "m", "base_url": vendor_server.url}
    target = create_client(settings, reasoning="off").target
    assert (target.context_text, target.extra_output_tokens) == ("enable_thinking=False", 0)
    with pytest.raises(UsageError, match="chat template uses reasoning_effort"):
        create_client(settings, reasoning="low")


def test_sdk_keyword_sets_the_reasoning_level(vendor_server):
    vendor_server.model = create_engine()
    markprobe.audit(**vendor_server.get_audit_arguments(), reasoning="off", max_requests=2)
    assert {call.body["reasoning_effort"] for call in vendor_server.calls} == {"none"}


def test_settings_file_sets_the_reasoning_level(vendor_server, tmp_path):
    vendor_server.model = create_engine()
    config_file = tmp_path / "markprobe.toml"
    config_file.write_text(f'[targets.bot]\nmodel = "openai/m"\nbase_url = "{vendor_server.url}"\nreasoning = "low"\n')
    markprobe.audit("bot", config=config_file, max_requests=2)
    assert {call.body["reasoning_effort"] for call in vendor_server.calls} == {"low"}


def test_cli_option_sets_the_reasoning_level(vendor_server, tmp_path):
    vendor_server.model = create_engine()
    run_cli(
        "audit",
        "openai/m",
        "--base-url",
        vendor_server.url,
        "--reasoning",
        "off",
        "--max-requests",
        "2",
        home_directory=tmp_path,
    )
    assert {call.body["reasoning_effort"] for call in vendor_server.calls} == {"none"}


@pytest.mark.parametrize(
    ("api", "message"),
    [
        ("chat", "Unsupported value: 'reasoning_effort' does not support 'none' with this model."),
        ("anthropic", "thinking cannot be disabled for this model."),
        ("gemini", "Budget 0 is invalid. This model only works in thinking mode."),
    ],
)
def test_rejection_names_the_option(vendor_server, create_client, api, message):
    vendor_server.model = lambda call: build_rejection_response(message)
    with pytest.raises(RejectedError, match="may not support --reasoning off; use --reasoning low"):
        create_client(vendor_server.get_settings(api), reasoning="off").generate_response_with_retries()
