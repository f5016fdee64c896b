"""The `hf/` target: settings, responses, lazy loading and cancellation."""

import asyncio
import shutil
import time

import pytest

from markprobe_api.errors import TargetError, UsageError
from markprobe_api.settings import TargetSettings
from markprobe_probe.lab import watermarks
from markprobe_probe.targets import open_target
from markprobe_probe.targets.base import LogitsPrompt, Prompt


def open_lab_target(directory, **settings):
    return asyncio.run(open_target(TargetSettings(model=f"hf/{directory}", **settings)))


def generate_response(target, text="hello", **options):
    return asyncio.run(target.generate_responses([Prompt([{"role": "user", "content": text}], 12, **options)]))[0]


def test_settings_are_applied_to_the_model(build_tiny_model):
    directory = build_tiny_model()[0]
    baseline_response = generate_response(open_lab_target(directory))
    assert generate_response(open_lab_target(directory, watermark="gumbel")) != baseline_response
    assert (
        generate_response(open_lab_target(directory, watermark="gumbel", request_fields={"watermarking": False}))
        == baseline_response
    )
    assert generate_response(open_lab_target(directory), sampling_seed=1) != baseline_response
    greedy_target = open_lab_target(directory, request_fields={"temperature": 0})
    assert generate_response(greedy_target, sampling_seed=1) == generate_response(greedy_target, sampling_seed=2)
    templated_target = open_lab_target(directory, prompt_template="<{prompt}>")
    assert generate_response(templated_target) == generate_response(open_lab_target(directory), "<hello>")
    assert (templated_target.context_text, templated_target.is_chat) == ("<>", False)


def test_public_settings_contain_the_device_and_dtype(build_tiny_model, device):
    public_settings = open_lab_target(build_tiny_model()[0], dtype="bfloat16").public_settings
    assert (public_settings["device"], public_settings["dtype"]) == (device.type, "bfloat16")
    assert ("device_name" in public_settings) == (device.type == "cuda")


def test_responses_contain_tokens_and_logits(build_tiny_model):
    target = open_lab_target(build_tiny_model()[0])
    response = generate_response(target, top_logprobs=4)
    assert "".join(token.text for token in response.tokens) == response.text
    assert {len(token.top_logprobs) for token in response.tokens} == {4}
    (logits_response,) = asyncio.run(target.compute_logits([LogitsPrompt("ab", " c")]))
    assert (logits_response.logits.shape, logits_response.input_tokens) == ((260,), 4)


@pytest.mark.parametrize(
    ("settings", "error_class", "message"),
    [
        ({"request_fields": {"stop": "x"}}, UsageError, "no setting 'stop'; valid settings are temperature"),
        ({"request_fields": {"top_p": 2}}, UsageError, "invalid top_p"),
        ({"reply_format": "json"}, TargetError, "reply_format must be 'text'"),
        ({"watermark": "kgw:gamma=2"}, UsageError, "invalid gamma"),
    ],
)
def test_invalid_settings_are_rejected_before_loading(settings, error_class, message):
    with pytest.raises(error_class, match=message):
        open_lab_target("/no/such/model", **settings)


def test_opening_a_target_does_not_load_weights(build_tiny_model, tmp_path):
    shutil.copytree(build_tiny_model()[0], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    target = open_lab_target(tmp_path / "model")
    with pytest.raises(TargetError, match="not a complete local directory"):
        generate_response(target)


def test_cancelling_a_call_stops_its_thread(build_tiny_model, monkeypatch):
    step_times = []

    def process_logits_with_delay(input_ids, scores):
        time.sleep(0.02)
        step_times.append(time.monotonic())
        return scores

    async def cancel_after_first_step(target):
        generation_task = asyncio.create_task(
            target.generate_responses([Prompt([{"role": "user", "content": "x"}], 300)])
        )
        while not step_times:
            await asyncio.sleep(0.001)
        generation_task.cancel()

    monkeypatch.setattr(watermarks, "SCHEMES", dict(watermarks.SCHEMES))
    watermarks.register_processor("slow", lambda: process_logits_with_delay)
    asyncio.run(
        cancel_after_first_step(
            open_lab_target(build_tiny_model()[0], watermark="slow", request_fields={"logit_bias": {"0": -100}})
        )
    )
    assert len(step_times) < 50  # `asyncio.run` has joined the generation thread.
