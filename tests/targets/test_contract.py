"""The `Target` contract that the runner and the experiments require, checked for every adapter."""

import asyncio

import pytest

from markprobe_api.errors import TargetError
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS, ACCESS_LOGPROBS
from markprobe_probe.experiments.base import build_dialogue
from markprobe_probe.targets import python
from markprobe_probe.targets.base import LogitsPrompt, Prompt
from markprobe_probe.targets.usage import MESSAGE_OVERHEAD_TOKENS, PROMPT_OVERHEAD_TOKENS
from tests.support.stack import MODEL, get_shared_triton
from tests.support.vendors import APIS, ModelOutput

PROMPT_TEMPLATE = "As a greengrocer: {prompt}"
MAX_TOKENS = 6


@pytest.fixture(params=[*APIS, "python", "hf", "triton-lab", "triton-vllm"])
def target_client(request, vendor_server, create_client):
    target_type = request.param
    if target_type in APIS:
        vendor_server.model = lambda call: ModelOutput("pear" + " plum" * 99)
        settings = vendor_server.get_settings(target_type)
    elif target_type == "python":
        python.register_function("contract", lambda messages, max_tokens: " ".join(["pear"] * max_tokens))
        settings = {"model": "python/contract"}
    elif target_type == "hf":
        settings = {"model": f"hf/{MODEL}"}
    else:
        settings = {"model": target_type.replace("-", "/"), "base_url": get_shared_triton().address}
    target_client = create_client(settings, prompt_template=PROMPT_TEMPLATE)
    assert not vendor_server.calls
    return target_client


def build_prompt(target, **options):
    messages = build_dialogue(
        "List fruits.", [("Two, s'il vous plaît.", "fig, lime")], "Twenty.", is_chat=target.is_chat
    )
    return Prompt(messages, MAX_TOKENS, **options)


def test_each_prompt_yields_one_response_within_the_token_reservation(target_client):
    target = target_client.target
    prompts = [build_prompt(target, sampling_seed=seed) for seed in range(min(2, target.batch_size))]
    max_prompt_tokens = PROMPT_OVERHEAD_TOKENS + sum(
        len(message["content"].encode()) + MESSAGE_OVERHEAD_TOKENS for message in prompts[0].messages
    )

    async def generate_concurrent_responses():
        return await asyncio.gather(*(target.generate_responses(prompts) for _ in range(min(2, target.concurrency))))

    for responses in target_client.run_coroutine(generate_concurrent_responses()):
        assert len(responses) == len(prompts)
        for response in responses:
            assert response.text.strip()
            assert response.finish_reason in ("stop", "length")
            assert 0 < response.input_tokens <= max_prompt_tokens + target.extra_input_tokens
            assert 0 < response.output_tokens <= max(MAX_TOKENS + target.extra_output_tokens, target.min_output_tokens)
            assert not response.tokens
    assert "As a greengrocer" in target.context_text
    assert all(isinstance(value, str) for value in target.public_settings.values())


def test_reasoning_budget_is_reserved_except_for_lab_models(target_client, create_client):
    target = create_client(target_client.settings, thinking_tokens=500).target
    assert target.extra_output_tokens == (0 if target.is_local else 500)


def test_nested_triton_sampling_settings_are_reported(create_client):
    fields = {"sampling_parameters": '{"temperature": 0.2}'}
    target = create_client(
        {"model": "triton/vllm", "base_url": get_shared_triton().address}, request_fields=fields
    ).target
    assert target.public_settings["temperature"] == "0.2"


def test_responses_match_the_declared_access(target_client):
    target = target_client.target
    [response] = target_client.run_coroutine(target.generate_responses([build_prompt(target, top_logprobs=2)]))
    assert "".join(token.text for token in response.tokens) == (
        response.text if target.access >= ACCESS_LOGPROBS else ""
    )
    assert all(
        1 <= len(token.top_logprobs) <= 2 and all(logprob <= 0 for _, logprob in token.top_logprobs)
        for token in response.tokens
    )

    logits_coroutine = target.compute_logits([LogitsPrompt("Fruit.", " I like")])
    if target.access == ACCESS_LOGITS:
        assert target_client.run_coroutine(logits_coroutine)[0].logits.shape == (49152,)
    else:
        with pytest.raises(TargetError, match="no logits"):
            target_client.run_coroutine(logits_coroutine)
