"""An endpoint that fails only when `logprobs` is set is audited with text access."""

import pytest
from tenacity import wait_none

from markprobe_probe.targets.remote.endpoint import EndpointTarget
from tests.support.vendors import HttpResponse
from tests.support.vendors.simulated import WATERMARK, create_engine

AUDIT_OPTIONS = {"seed": 1, "verdict_only": True, "concurrency": 1}


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr("markprobe_probe.retries.get_backoff_seconds", wait_none())


@pytest.mark.parametrize(
    ("status_code", "watermark", "expected_verdict"),
    [(500, WATERMARK, "watermarked"), (500, None, "not_detected"), (400, WATERMARK, "watermarked")],
)
def test_audit_falls_back_to_text_access_and_reports_it(
    vendor_server, embedded_client, status_code, watermark, expected_verdict
):
    model, error_response = (
        create_engine(watermark),
        HttpResponse(status_code, {"error": {"message": "Request failed."}}),
    )
    vendor_server.model = lambda call: error_response if call.top_logprobs else model(call)
    report = embedded_client.audit(**vendor_server.get_audit_arguments(), **AUDIT_OPTIONS)
    assert report.verdict == expected_verdict
    assert "failed" not in report.replies.outcomes
    assert sum(bool(call.top_logprobs) for call in vendor_server.calls) <= 5
    assert report.access == "text"


@pytest.mark.parametrize("failure_count", [1, 3, 4])
def test_initial_outage_does_not_disable_logprobs(vendor_server, embedded_client, monkeypatch, failure_count):
    requested_top_logprobs, generate_responses = [], EndpointTarget.generate_responses

    async def record_prompts(target, prompts):
        requested_top_logprobs.extend(prompt.top_logprobs for prompt in prompts)
        return await generate_responses(target, prompts)

    monkeypatch.setattr(EndpointTarget, "generate_responses", record_prompts)
    model, error_response = create_engine(), HttpResponse(500, {"error": {"message": "Request failed."}})
    vendor_server.model = lambda call: error_response if len(vendor_server.calls) <= failure_count else model(call)
    report = embedded_client.audit(**vendor_server.get_audit_arguments(), **AUDIT_OPTIONS)
    assert (report.verdict, report.access) == ("watermarked", "logprobs")
    # The first request after the outage may be the control request, which omits `logprobs`.
    sent_top_logprobs = [call.top_logprobs for call in vendor_server.calls[failure_count + 1 :]]
    assert sent_top_logprobs == requested_top_logprobs[failure_count + 1 :]
    assert any(sent_top_logprobs)
