"""Token and cost limits, checked against a loopback server that records its actual usage and misreports it."""

import random
import re
import threading
from collections import Counter
from dataclasses import dataclass, field

import pytest

from tests.support.vendors import HttpResponse

INTEGER_AUDIT_OPTIONS = {"tests": "rng-divergence", "samples": 400, "seed": 1}
TOKEN_PATTERNS = {"word": r" ?\w+|\W", "character": r"(?s)."}
USAGE_REPORTERS = {
    "absent": lambda token_count: None,
    "zero": lambda token_count: 0,
    "one": lambda token_count: 1,
    "tenth": lambda token_count: max(1, token_count // 10),
    "half": lambda token_count: max(1, token_count // 2),
    "overflow": lambda token_count: 2**31,
    "accurate": lambda token_count: token_count,
}
PRICES = {"input": 2, "output": 8}


@dataclass
class MeteredModel:
    """Handles Chat Completions requests. `actual_usage` contains the true token counts."""

    usage_mode: str = "accurate"
    tokenizer_name: str = "word"
    hidden_prompt_tokens: int = 0
    hidden_reasoning_tokens: int = 0
    padding_word_count: int = 0
    is_length_enforced: bool = True
    first_padded_response_index: int = 0
    actual_usage: Counter = field(default_factory=Counter)
    response_token_counts: list = field(default_factory=list)

    def __call__(self, call):
        pattern, response_index = TOKEN_PATTERNS[self.tokenizer_name], len(self.response_token_counts)
        padding_text = " pear" * self.padding_word_count if response_index >= self.first_padded_response_index else ""
        tokens = re.findall(pattern, f"{response_index % 100 + 1}\n{padding_text}")
        max_output_tokens = call.max_tokens if self.is_length_enforced else 10**9
        reasoning_tokens = min(self.hidden_reasoning_tokens, max_output_tokens)
        visible_tokens = tokens[: max_output_tokens - reasoning_tokens]
        output_tokens = reasoning_tokens + len(visible_tokens)
        input_tokens = self.hidden_prompt_tokens + sum(
            len(re.findall(pattern, message["content"])) for message in call.messages
        )
        self.actual_usage.update(input_tokens=input_tokens, output_tokens=output_tokens)
        self.response_token_counts.append(input_tokens + output_tokens)
        finish_reason = "length" if len(visible_tokens) < len(tokens) else "stop"
        report_token_count = USAGE_REPORTERS[self.usage_mode]
        usage = {
            "prompt_tokens": report_token_count(input_tokens),
            "completion_tokens": report_token_count(output_tokens),
        }
        choice = {"message": {"content": "".join(visible_tokens)}, "finish_reason": finish_reason}
        return HttpResponse(200, {"choices": [choice]} | ({} if self.usage_mode == "absent" else {"usage": usage}))

    @property
    def cost(self):
        return sum(PRICES[token_type] * self.actual_usage[f"{token_type}_tokens"] for token_type in PRICES) / 1e6


@pytest.mark.parametrize("usage_mode", USAGE_REPORTERS)
@pytest.mark.parametrize("seed", range(2))
def test_limits_are_not_exceeded_when_the_server_enforces_the_requested_length(
    vendor_server, embedded_client, usage_mode, seed
):
    rng = random.Random(f"{usage_mode}/{seed}")
    vendor_server.model = model = MeteredModel(
        usage_mode,
        tokenizer_name=rng.choice(list(TOKEN_PATTERNS)),
        hidden_reasoning_tokens=rng.randint(700, 1_900) if seed else 0,
        padding_word_count=rng.choice([50, 500]),
    )
    token_limit = rng.randint(10_000, 25_000) if model.hidden_reasoning_tokens else rng.randint(1_500, 4_000)
    limit_name, limit = ("max_cost", token_limit * 5e-6) if rng.random() < 0.5 else ("max_total_tokens", token_limit)
    concurrency = rng.choice([1, 4, 64])
    report = embedded_client.audit(
        **vendor_server.get_audit_arguments(),
        **INTEGER_AUDIT_OPTIONS,
        concurrency=concurrency,
        prices=PRICES,
        **{limit_name: limit},
    )
    for multiplier in (1, 2):
        report = embedded_client.audit(resume=report.id, **{limit_name: multiplier * limit})
        assert 0 < (model.cost if limit_name == "max_cost" else model.actual_usage.total()) <= multiplier * limit
        assert "--" + limit_name.replace("_", "-") in report.reason
        assert ("usage was absent or implausible" in report.reason) == (usage_mode != "accurate")
    if usage_mode == "accurate":
        charged_usage = embedded_client.find_audit(report.id)[1].charged
        assert {
            "input_tokens": charged_usage.input_tokens,
            "output_tokens": charged_usage.output_tokens,
        } == model.actual_usage


@pytest.mark.parametrize("usage_mode", ["absent", "zero", "one", "accurate"])
@pytest.mark.parametrize("seed", range(3))
def test_excess_is_at_most_one_response_when_the_server_ignores_the_length(
    vendor_server, embedded_client, usage_mode, seed
):
    rng = random.Random(f"{usage_mode}/{seed}")
    vendor_server.model = model = MeteredModel(
        usage_mode,
        tokenizer_name=rng.choice(list(TOKEN_PATTERNS)),
        padding_word_count=rng.randint(1_000, 1_600),
        is_length_enforced=False,
        first_padded_response_index=[0, 1, 5][seed],
    )
    vendor_server.get_latency_seconds = lambda call: 0.05
    limit = rng.randint(4_000, 20_000)
    report = embedded_client.audit(
        **vendor_server.get_audit_arguments(), **INTEGER_AUDIT_OPTIONS, concurrency=64, max_total_tokens=limit
    )
    for _ in range(3):
        report = embedded_client.audit(resume=report.id)
    assert model.actual_usage.total() <= limit + model.response_token_counts[model.first_padded_response_index]
    oversized_response_count = len(model.response_token_counts) - model.first_padded_response_index
    assert report.usage.output_tokens >= oversized_response_count * model.padding_word_count


def test_hidden_prompt_does_not_exceed_the_limit_at_high_concurrency_and_after_a_resume(vendor_server, embedded_client):
    vendor_server.model = model = MeteredModel(hidden_prompt_tokens=4_000)
    vendor_server.get_latency_seconds = lambda call: 0.05
    report = embedded_client.audit(
        **vendor_server.get_audit_arguments(), **INTEGER_AUDIT_OPTIONS, concurrency=64, max_total_tokens=30_000
    )
    embedded_client.audit(resume=report.id)
    assert 25_000 < model.actual_usage.total() <= 30_000


def test_first_request_is_serial_and_later_requests_use_the_full_concurrency(vendor_server, embedded_client):
    vendor_server.model, barrier, completed_call_counts = MeteredModel(), threading.Barrier(16, timeout=20), []

    def wait_for_concurrent_requests(call):
        completed_call_counts.append(len(vendor_server.calls))
        if vendor_server.calls:
            barrier.wait()
        return 0.05

    vendor_server.get_latency_seconds = wait_for_concurrent_requests
    assert embedded_client.audit(
        **vendor_server.get_audit_arguments(), **INTEGER_AUDIT_OPTIONS | {"samples": 17}, concurrency=16
    ).finished
    assert completed_call_counts == [0] + [1] * 16


@pytest.mark.parametrize("token_count", [2**31, 2**32 - 1, 10**30, -1])
def test_out_of_range_usage_is_replaced_with_an_estimate(vendor_server, embedded_client, token_count):
    choice = {"message": {"content": "7"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": token_count, "completion_tokens": token_count}
    vendor_server.model = lambda call: HttpResponse(200, {"choices": [choice], "usage": usage})
    report = embedded_client.audit(**vendor_server.get_audit_arguments(), **INTEGER_AUDIT_OPTIONS | {"samples": 3})
    assert (report.finished, report.replies.outcomes, report.usage.output_tokens) == (True, {"ok": 3}, 3)


def test_one_response_without_usage_does_not_increase_later_charges(vendor_server, create_client):
    vendor_server.model = model = MeteredModel("zero")
    client = create_client(vendor_server.get_settings())
    assert client.generate_response().max_output_tokens == 40
    model.usage_mode = "accurate"
    assert client.generate_response().max_output_tokens == 0


def test_limit_includes_the_hidden_reasoning_of_a_python_target(embedded_client):
    requested_max_tokens = []

    def generate_response(messages, max_tokens):
        requested_max_tokens.append(max_tokens)
        return "7"

    embedded_client.audit(generate_response, **INTEGER_AUDIT_OPTIONS, thinking_tokens=1_000, max_total_tokens=10_000)
    assert 0 < sum(requested_max_tokens) <= 10_000
