"""End-to-end audits of endpoints, through the SDK and both services.

With concurrency 1, the simulated server and every verdict are deterministic.
"""

import json
import random
from itertools import count

import pytest

import markprobe
from markprobe.gate import ExitCode, get_exit_code
from markprobe_api.results.report import Report
from tests.support.stack import run_cli
from tests.support.vendors import HttpResponse, ModelOutput
from tests.support.vendors.simulated import WATERMARK, create_engine

RATE_LIMIT_RESPONSE = HttpResponse(429, {"error": {"message": "Busy."}}, {"retry-after": "0"})


@pytest.fixture
def run_audit(vendor_server):
    with markprobe.Client() as client:

        def run_audit(api="chat", **options):
            return client.audit(
                **vendor_server.get_audit_arguments(api),
                **{"seed": 1, "verdict_only": True, "concurrency": 1} | options,
            )

        yield run_audit


def get_usage(report):
    return report.usage.model_dump(include={"requests", "input_tokens", "output_tokens"})


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic", "gemini"])
def test_reasoning_model_is_detected_and_usage_matches_the_server(vendor_server, run_audit, api):
    vendor_server.model = create_engine(reasoning_tokens=500)
    report = run_audit(api)
    assert report.verdict == "watermarked"
    assert get_usage(report) == vendor_server.usage
    assert report.replies.models.keys() == {"served-model"}


@pytest.mark.parametrize(("watermark", "expected_verdict"), [(WATERMARK, "watermarked"), (None, "not_detected")])
def test_rate_limited_requests_do_not_change_the_result(vendor_server, run_audit, watermark, expected_verdict):
    vendor_server.model = create_engine(watermark)
    baseline_report = run_audit()
    model, call_counter = create_engine(watermark), count()
    vendor_server.model = lambda call: model(call) if next(call_counter) % 3 else RATE_LIMIT_RESPONSE
    vendor_server.calls.clear()
    vendor_server.usage.clear()
    throttled_report = run_audit()
    assert (throttled_report.verdict, throttled_report.p_value) == (baseline_report.verdict, baseline_report.p_value)
    assert throttled_report.verdict == expected_verdict
    assert get_usage(throttled_report) == get_usage(baseline_report) == vendor_server.usage
    assert len(vendor_server.calls) >= 1.5 * throttled_report.usage.requests


@pytest.mark.parametrize("limits", [{"max_requests": 13}, {"max_total_tokens": 9000}, {"max_cost": 0.04}])
def test_limits_are_enforced_with_concurrency_retries_reasoning_and_resume(vendor_server, run_audit, limits):
    model, rng = create_engine(None, reasoning_tokens=300), random.Random(0)
    vendor_server.model = lambda call: RATE_LIMIT_RESPONSE if rng.random() < 1 / 3 else model(call)
    report = run_audit(concurrency=8, prices={"input": 2, "output": 8}, **limits)
    for multiplier in (1, 2):
        input_tokens, output_tokens = vendor_server.usage["input_tokens"], vendor_server.usage["output_tokens"]
        consumed_amounts = {
            "max_requests": len(vendor_server.calls),
            "max_total_tokens": input_tokens + output_tokens,
            "max_cost": (2 * input_tokens + 8 * output_tokens) / 1e6,
        }
        [(limit_name, limit)] = limits.items()
        assert 0 < consumed_amounts[limit_name] <= multiplier * limit
        assert (report.verdict, report.finished, get_usage(report)) == ("inconclusive", False, vendor_server.usage)
        report = markprobe.audit(resume=report.id, **{limit_name: 2 * limit})


def test_dry_run_sends_no_request(vendor_server, run_audit):
    quote = run_audit(dry_run=True, max_requests=5)
    assert (quote.max_requests, vendor_server.calls) == (5, [])
    assert "too low" in quote.warnings[0]


def test_invalid_key_stops_the_audit_without_retries(vendor_server, run_audit):
    vendor_server.model = lambda call: HttpResponse(401, {"error": {"message": "No."}})
    with pytest.raises(markprobe.TargetError, match="rejected the credentials"):
        run_audit(concurrency=4)
    assert len(vendor_server.calls) <= 4


def test_topic_restricted_model_requires_a_prompt_template(vendor_server, run_audit):
    model = create_engine()
    vendor_server.model = lambda call: (
        model(call) if "shoe" in call.messages[-1]["content"] else ModelOutput("I only sell shoes.")
    )
    report = run_audit()
    assert (report.verdict, "I only sell shoes." in report.reason) == ("inconclusive", True)
    assert len(vendor_server.calls) <= 32
    assert run_audit(prompt_template="Label our shoe boxes. {prompt}").verdict == "watermarked"


def test_request_file_audit_sets_the_exit_code_and_stores_no_secret(vendor_server, home_directory, monkeypatch):
    messages = [{"role": "system", "content": "Sell shoes."}, {"role": "user", "content": "SECRET-customer"}]
    (home_directory / "request.json").write_text(json.dumps({"messages": messages, "temperature": 0, "top_k": 50}))
    monkeypatch.setenv("KEY", "SECRET-key")
    model = create_engine()
    vendor_server.model = lambda call: (
        model(call)
        if len(vendor_server.calls) > 1
        else ModelOutput(call.headers["x-team"] + call.headers["authorization"])
    )
    result = run_cli(
        *("audit", "openai/m", "--base-url", vendor_server.url, "--request-file", "request.json", "--temperature", 1),
        *("--header", "X-Team: SECRET-header", "--api-key-env", "KEY", "--expect", "unmarked", "--verdict-only"),
        "--json",
        home_directory=home_directory,
    )
    assert result.returncode == 3, result.stderr
    assert all(
        (call.messages[0], call.body["temperature"], call.body["top_k"]) == (messages[0], 1, 50)
        for call in vendor_server.calls
    )
    stored_bytes = b"".join(
        path.read_bytes() for path in home_directory.rglob("*") if path.is_file() and path.name != "request.json"
    )
    assert b"[hidden]" in stored_bytes
    assert b"SECRET" not in stored_bytes + (result.stdout + result.stderr).encode()


def test_remote_audit_imports_no_optional_dependency(vendor_server, home_directory, monkeypatch):
    for package in ("torch", "transformers", "tritonclient", "anthropic"):
        (home_directory / f"{package}.py").write_text("raise SystemExit('An extra was imported.')")
    monkeypatch.setenv("PYTHONPATH", str(home_directory))
    vendor_server.model = create_engine()
    result = run_cli(
        "audit",
        "openai/m",
        "--base-url",
        vendor_server.url,
        "--expect",
        "watermarked",
        "--verdict-only",
        home_directory=home_directory,
    )
    assert result.returncode == 0, result.stderr


def test_inconclusive_weak_watermark_fails_min_strength():
    report = Report.model_construct(verdict="inconclusive", finished=True, min_strength=0.8, strong_enough=False)
    assert get_exit_code(report) == get_exit_code(report, "watermarked") == ExitCode.EXPECTATION_NOT_MET


def test_watermark_on_half_of_the_responses_fails_min_strength(vendor_server, run_audit):
    vendor_server.model = create_engine()
    run_audit(save_baseline="good")
    gate_options = {"baseline": "good", "min_strength": 0.8, "expect": "watermarked", "seed": 2}
    assert run_audit(**gate_options).strong_enough
    rng = random.Random(0)
    vendor_server.model = create_engine(should_skip_watermark=lambda call: rng.random() < 0.5)
    with pytest.raises(markprobe.ExpectationError, match="below min_strength") as error_info:
        run_audit(**gate_options)
    assert error_info.value.report.relative_strength.low < 0.5 < error_info.value.report.relative_strength.high
