"""Tests budget limits, retries and audit resumption through the probe and analysis services."""

import asyncio
import itertools
import random
import threading
import time

import numpy as np
import pytest
from tenacity import wait_none

import markprobe
from markprobe_analysis.session import EvidenceSession
from markprobe_api.errors import RejectedError, UnusableError
from markprobe_probe.targets.base import Response, TransientError
from tests.support import fakes
from tests.support.fakes import INTEGER_AUDIT_OPTIONS, wait_until
from tests.support.simulation import SimulatedModel, build_synthetic_recording

RATE_LIMIT_ERROR = TransientError("The target is busy.", is_billed=False)
SERVER_ERROR = TransientError("The server failed.")


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr("markprobe_probe.retries.get_backoff_seconds", wait_none())


def get_charged_usage(client, report):
    return client.find_audit(report.id)[1].charged


def get_sample_numbers(client, audit_id):
    return [observation.number for observation in client.evidence(audit_id)]


def test_batch_size_and_concurrency_do_not_change_the_evidence(embedded_client, monkeypatch):
    evidence_digests = set()
    for batch_size, concurrency, expected_call_count in [(1, 1, 120), (1, 5, 120), (7, 3, 18), (1000, 1, 2)]:
        target = fakes.install_target(monkeypatch, batch_size=batch_size, concurrency=concurrency, delay_seconds=0.002)
        report = embedded_client.audit("fake/model", samples=120, **INTEGER_AUDIT_OPTIONS)
        evidence_digests.add(report.evidence_sha256)
        assert len(target.call_times) == expected_call_count
        assert target.max_active_call_count <= concurrency
        assert (report.usage.requests, report.usage.input_tokens, report.usage.output_tokens) == (120, 3600, 240)
    assert len(evidence_digests) == 1


def test_calls_run_concurrently(embedded_client, monkeypatch):
    target = fakes.install_target(monkeypatch, concurrency=5, delay_seconds=0.3)
    embedded_client.audit("fake/model", samples=10, **INTEGER_AUDIT_OPTIONS)
    assert target.max_active_call_count == 5


def test_rate_limit_errors_change_neither_evidence_nor_charged_tokens(embedded_client, monkeypatch):
    target = fakes.install_target(monkeypatch, concurrency=4)
    baseline_report = embedded_client.audit("fake/model", samples=100, **INTEGER_AUDIT_OPTIONS)
    target.call_times.clear()
    rng = random.Random(0)
    target.inject_fault = lambda call_number: call_number > 8 and rng.random() < 1 / 3 and RATE_LIMIT_ERROR
    report = embedded_client.audit("fake/model", samples=100, **INTEGER_AUDIT_OPTIONS)
    assert (report.evidence_sha256, report.usage) == (baseline_report.evidence_sha256, baseline_report.usage)
    assert get_charged_usage(embedded_client, report).requests == len(target.call_times) > 120
    assert get_charged_usage(embedded_client, report).input_tokens == baseline_report.usage.input_tokens


@pytest.mark.parametrize(("watermark", "expected_verdict"), [("gumbel", "watermarked"), (None, "not_detected")])
def test_rate_limit_errors_and_resume_do_not_change_the_report(
    embedded_client, monkeypatch, watermark, expected_verdict
):
    def run_audit(inject_fault, **limits):
        target, model = (
            fakes.install_target(monkeypatch, inject_fault=inject_fault),
            SimulatedModel(build_synthetic_recording(), watermark),
        )

        async def generate_responses(prompts):
            await target.simulate_call([])
            return model.generate_responses(prompts)

        target.generate_responses = generate_responses
        report = embedded_client.audit("fake/model", access="logprobs", seed=5, verdict_only=True, **limits)
        return report if report.finished else embedded_client.audit(resume=report.id, max_requests=2_500)

    baseline_report, resumed_report = (
        run_audit(None),
        run_audit(lambda call_number: call_number % 3 == 0 and RATE_LIMIT_ERROR, max_requests=4),
    )
    assert baseline_report.verdict == expected_verdict
    compared_fields = {"finished", "verdict", "reason", "p_value", "tests", "usage", "evidence_sha256"}
    assert resumed_report.model_dump(include=compared_fields) == baseline_report.model_dump(include=compared_fields)


def test_retry_waits_for_retry_after(embedded_client, monkeypatch):
    target = fakes.install_target(
        monkeypatch,
        inject_fault=lambda call_number: call_number == 1 and TransientError("Wait.", retry_after_seconds=0.3),
    )
    embedded_client.audit("fake/model", samples=2, **INTEGER_AUDIT_OPTIONS)
    assert target.call_times[1] - target.call_times[0] >= 0.3


def test_excessive_retry_after_stops_the_audit(embedded_client, monkeypatch):
    target = fakes.install_target(
        monkeypatch, inject_fault=lambda call_number: TransientError("Wait.", retry_after_seconds=7200)
    )
    with pytest.raises(markprobe.TargetError, match="retry delay of 7,200 seconds"):
        embedded_client.audit("fake/model", samples=2, **INTEGER_AUDIT_OPTIONS)
    assert len(target.call_times) == 1


@pytest.mark.parametrize("seed", range(6))
def test_limits_are_enforced_with_concurrency_retries_and_resumes(embedded_client, monkeypatch, seed):
    rng = random.Random(seed)
    target = fakes.install_target(monkeypatch, concurrency=rng.randint(1, 8), batch_size=rng.choice([1, 1, 9]))
    target.inject_fault = lambda call_number: rng.choice([RATE_LIMIT_ERROR, SERVER_ERROR, *[None] * 8])
    limit_name, limit_increment, get_consumed_amount = [
        ("max_requests", 17, lambda: target.response_count if target.batch_size > 1 else len(target.call_times)),
        ("max_total_tokens", 6_000, lambda: target.response_count * 32),
        ("max_cost", 0.007, lambda: target.response_count * (30 * 1 + 2 * 5) / 1e6),
    ][seed % 3]
    report = embedded_client.audit(
        "fake/model", samples=300, prices=(1, 5), **INTEGER_AUDIT_OPTIONS, **{limit_name: limit_increment}
    )
    assert not report.finished
    assert "--" + limit_name.replace("_", "-") in report.reason
    for limit in itertools.count(limit_increment, limit_increment):
        report = embedded_client.audit(resume=report.id, **{limit_name: limit})
        assert get_consumed_amount() <= limit
        assert report.usage.requests == target.response_count
        if report.finished:
            break
    assert get_sample_numbers(embedded_client, report.id) == list(range(300))
    assert report.usage.cost == pytest.approx(300 * 40 / 1e6)


def test_unused_token_budget_is_at_most_one_reservation(embedded_client, monkeypatch):
    fakes.install_target(monkeypatch, concurrency=8)
    report = embedded_client.audit("fake/model", samples=500, max_total_tokens=3_000, **INTEGER_AUDIT_OPTIONS)
    assert 2_400 < report.usage.input_tokens + report.usage.output_tokens <= 3_000


def test_failed_attempt_is_charged_its_reservation(embedded_client, monkeypatch):
    fakes.install_target(
        monkeypatch, extra_output_tokens=1_000, inject_fault=lambda call_number: call_number == 2 and SERVER_ERROR
    )
    report = embedded_client.audit("fake/model", samples=3, **INTEGER_AUDIT_OPTIONS)
    assert (report.usage.requests, report.usage.output_tokens) == (3, 6)
    assert get_charged_usage(embedded_client, report).requests == 4
    assert get_charged_usage(embedded_client, report).output_tokens > 1_006


def test_discarded_response_counts_in_the_usage_after_a_resume(embedded_client, monkeypatch):
    error = TransientError(
        "Truncated.", retry_after_seconds=0, discarded_response=Response(input_tokens=30, output_tokens=5)
    )
    fakes.install_target(monkeypatch, inject_fault=lambda call_number: call_number == 2 and error)
    report = embedded_client.audit("fake/model", samples=3, max_requests=2, **INTEGER_AUDIT_OPTIONS)
    report = embedded_client.audit(resume=report.id, max_requests=9)
    assert (report.usage.requests, report.usage.input_tokens, report.usage.output_tokens) == (4, 120, 11)
    assert get_charged_usage(embedded_client, report).output_tokens == 11


def test_persistently_failing_sample_is_recorded_as_failed(embedded_client, monkeypatch):
    fakes.install_target(monkeypatch, inject_fault=lambda call_number: 3 <= call_number <= 12 and SERVER_ERROR)
    report = embedded_client.audit("fake/model", samples=10, **INTEGER_AUDIT_OPTIONS)
    assert report.finished
    assert report.replies.outcomes == {"failed": 1, "ok": 9}


@pytest.mark.parametrize("batch_size", [1, 5])
def test_outage_stops_the_audit_and_resume_retries_its_samples(embedded_client, monkeypatch, batch_size):
    target = fakes.install_target(
        monkeypatch, batch_size=batch_size, inject_fault=lambda call_number: call_number > 4 and SERVER_ERROR
    )
    with pytest.raises(markprobe.TargetError, match=r"failed repeatedly: The server failed\."):
        embedded_client.audit("fake/model", samples=40, **INTEGER_AUDIT_OPTIONS)
    [stopped_audit] = embedded_client.list()
    assert "failed repeatedly" in embedded_client.report(stopped_audit.id).reason
    target.inject_fault = None
    assert embedded_client.audit(resume=stopped_audit.id).replies.outcomes == {"ok": 40}
    assert target.response_count == 40


def test_target_error_is_raised_if_every_request_fails(embedded_client, monkeypatch):
    fakes.install_target(monkeypatch, inject_fault=lambda call_number: SERVER_ERROR)
    with pytest.raises(markprobe.TargetError, match="failed repeatedly"):
        embedded_client.audit("fake/model", samples=1, **INTEGER_AUDIT_OPTIONS)


def test_permanent_error_is_not_retried_and_preserves_its_class(embedded_client, monkeypatch):
    target = fakes.install_target(monkeypatch, inject_fault=lambda call_number: RejectedError("No."))
    with pytest.raises(RejectedError, match=r"No\."):
        embedded_client.audit("fake/model", **INTEGER_AUDIT_OPTIONS)
    assert len(target.call_times) == 1


def test_unexpected_exception_is_logged_without_its_message(embedded_client, monkeypatch, caplog):
    fakes.install_target(monkeypatch, inject_fault=lambda call_number: ValueError("Illegal header value hidden"))
    with pytest.raises(markprobe.ServiceError, match="ValueError") as error_info:
        embedded_client.audit("fake/model", **INTEGER_AUDIT_OPTIONS)
    assert "fakes.py" in caplog.text
    assert "hidden" not in caplog.text + str(error_info.value)


def test_missing_integers_are_named_in_the_error_and_the_report(embedded_client):
    with pytest.raises(UnusableError, match="no integer"):
        embedded_client.audit(lambda messages: "Hello.", **INTEGER_AUDIT_OPTIONS)
    assert "no integer" in embedded_client.report(embedded_client.list()[0].id).reason


def test_nan_logits_raise_target_error(embedded_client, monkeypatch):
    fakes.install_target(monkeypatch, inject_fault=lambda call_number: Response(logits=np.full(10, np.nan, np.float32)))
    with pytest.raises(markprobe.TargetError, match="NaN"):
        embedded_client.audit("fake/model", tests="dip")


def test_lone_surrogate_in_a_response_is_accepted(embedded_client):
    assert embedded_client.audit(lambda messages: "7 \ud83d", samples=2, **INTEGER_AUDIT_OPTIONS).replies.outcomes == {
        "ok": 2
    }


def test_maximum_vocabulary_size_is_supported_with_large_batches(embedded_client, monkeypatch):
    fakes.install_target(monkeypatch, vocabulary_size=262_144, batch_size=256)
    report = embedded_client.audit("fake/model", tests="mean-adjacent", samples=20)
    assert report.test("mean-adjacent").details["vocabulary"] == 262_144


def test_deadline_cancels_target_calls(embedded_client, monkeypatch):
    target = fakes.install_target(monkeypatch, delay_seconds=60, concurrency=2, is_local=True)
    with pytest.raises(markprobe.ServiceError, match="deadline"):
        embedded_client.audit("fake/model", deadline=1.5, **INTEGER_AUDIT_OPTIONS)
    wait_until(lambda: target.cancelled_call_count == 2)


def test_cancellation_stops_target_calls_and_the_audit_resumes(embedded_client, monkeypatch):
    target = fakes.install_target(monkeypatch)
    target.inject_fault = lambda call_number: setattr(target, "delay_seconds", 60 * (call_number == 5))

    async def cancel_audit():
        task = asyncio.create_task(markprobe.audit_async("fake/model", samples=10, **INTEGER_AUDIT_OPTIONS))
        await asyncio.to_thread(wait_until, lambda: len(target.call_times) == 5)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel_audit())
    wait_until(lambda: target.cancelled_call_count == 1)
    [stopped_audit] = embedded_client.list()
    assert (stopped_audit.finished, stopped_audit.requests) == (False, 4)
    assert embedded_client.audit(resume=stopped_audit.id).usage.requests == target.response_count == 10


def test_slow_analysis_service_applies_backpressure(embedded_client, monkeypatch):
    target, unblock_event, add_observations = (
        fakes.install_target(monkeypatch, concurrency=3),
        threading.Event(),
        EvidenceSession._add_observations,
    )
    monkeypatch.setattr(
        EvidenceSession, "_add_observations", lambda *arguments: unblock_event.wait() and add_observations(*arguments)
    )
    audit_thread = threading.Thread(
        target=embedded_client.audit, args=["fake/model"], kwargs={"samples": 50, **INTEGER_AUDIT_OPTIONS}
    )
    audit_thread.start()
    wait_until(lambda: target.response_count)
    time.sleep(0.3)
    blocked_response_count = target.response_count
    unblock_event.set()
    audit_thread.join()
    assert blocked_response_count <= 3
    assert target.response_count == 50
