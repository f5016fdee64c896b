"""Empty reasoning blocks, and output text that a server returns as reasoning."""

from contextlib import suppress
from dataclasses import replace

import pytest

import markprobe
from markprobe_api.errors import TargetError, UnusableError
from markprobe_probe.targets import python
from tests.support.vendors import HttpResponse, ModelOutput
from tests.support.vendors.simulated import create_engine

OUTPUT_TEXT = "A B pear\nC D plum"
REASONING_BLOCK_TEMPLATES = [
    "<think>{}</think>",
    "<think>\n{}\n</think>\n\n",
    "{}</think>",
    "[THINK]{}[/THINK]",
    "<|channel>thought\n{}<channel|>",
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
]


def build_response(message, **fields):
    return HttpResponse(200, {"choices": [{"message": message, "finish_reason": "stop"}], **fields})


@pytest.mark.parametrize("reasoning", ["", "hmm"])
@pytest.mark.parametrize("block_template", REASONING_BLOCK_TEMPLATES)
def test_inline_block_is_reasoning_only_if_it_has_text(vendor_server, create_client, block_template, reasoning):
    text = block_template.format(reasoning) + OUTPUT_TEXT
    vendor_server.model = lambda call: ModelOutput(text)
    python.register_function("inline-reasoning", lambda messages: text)
    for settings in (vendor_server.get_settings(), {"model": "python/inline-reasoning"}):
        response = create_client(settings).generate_response(max_tokens=100)
        assert (response.text, response.has_reasoning) == (OUTPUT_TEXT, bool(reasoning))


@pytest.mark.parametrize(
    ("reasoning", "token_count", "expected_has_reasoning"),
    [("\n\n", 3, False), ("<think></think>", 0, False), ("", 0, False), ("hmm", 3, True), ("", 64, True)],
)
def test_empty_reasoning_field_is_not_reasoning(
    vendor_server, create_client, reasoning, token_count, expected_has_reasoning
):
    usage = {"completion_tokens": 7 + token_count, "completion_tokens_details": {"reasoning_tokens": token_count}}
    vendor_server.model = lambda call: build_response(
        {"content": OUTPUT_TEXT, "reasoning_content": reasoning}, usage=usage
    )
    assert (
        create_client(vendor_server.get_settings()).generate_response(max_tokens=100).has_reasoning
        is expected_has_reasoning
    )


@pytest.mark.parametrize(
    ("message", "usage", "expected_bound"),
    [
        ({}, {"completion_tokens": 7}, 0),
        ({}, {"completion_tokens": 71, "completion_tokens_details": {"reasoning_tokens": 64}}, 64),
        ({"reasoning": "x" * 90}, {"completion_tokens": 71, "completion_tokens_details": {"reasoning_tokens": 64}}, 90),
        ({"reasoning": "summary"}, {"completion_tokens": 86}, 80),
        ({}, {"completion_tokens": 86}, 80),
        ({"reasoning": "summary"}, {}, None),
        ({"content": f"<think>héé</think>{OUTPUT_TEXT}"}, {}, 5),
    ],
)
def test_reasoning_tokens_is_an_upper_bound(vendor_server, embedded_client, message, usage, expected_bound):
    vendor_server.model = lambda call: build_response({"content": OUTPUT_TEXT} | message, usage=usage)
    with suppress(UnusableError):
        embedded_client.audit(
            **vendor_server.get_audit_arguments(), tests="rng-divergence", samples=1, thinking_tokens=100
        )
    [observation] = embedded_client.evidence(embedded_client.list()[0].id)
    assert (observation.reasoning_tokens if observation.HasField("reasoning_tokens") else None) == expected_bound


def test_unwatermarked_target_with_empty_reasoning_blocks_is_not_detected(vendor_server):
    model = create_engine(None)

    def prepend_empty_block(call):
        response = model(call)
        return replace(response, text="<think></think>" + response.text, tokens=None)

    vendor_server.model = prepend_empty_block
    report = markprobe.audit(
        **vendor_server.get_audit_arguments(), access="text", seed=1, verdict_only=True, concurrency=1
    )
    assert report.verdict == "not_detected"


@pytest.mark.parametrize("field_name", ["reasoning_content", "reasoning"])
def test_output_text_in_reasoning_field_names_the_field_and_server_setting(vendor_server, field_name):
    vendor_server.model = lambda call: build_response({"content": None, field_name: OUTPUT_TEXT})
    with pytest.raises(TargetError, match=f"text in {field_name}, and .* --reasoning-parser"):
        markprobe.audit(**vendor_server.get_audit_arguments(), seed=1, concurrency=1)
    assert len(vendor_server.calls) == 3


def test_reasoning_only_responses_are_empty_after_the_first_output_text(vendor_server, create_client):
    client = create_client(vendor_server.get_settings())
    client.generate_response()
    vendor_server.model = lambda call: build_response({"content": None, "reasoning_content": "hmm"})
    assert [client.generate_response().text for _ in range(5)] == [""] * 5
