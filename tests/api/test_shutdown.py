"""Stopping a server waits for the cleanup of the calls that it cancels."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import markprobe
from markprobe_analysis.service import AnalysisServer
from markprobe_api.settings import Settings
from markprobe_probe.evidence_stream import EvidenceStream
from markprobe_probe.service import ProbeServer
from tests.support.fakes import INTEGER_AUDIT_OPTIONS, wait_until
from tests.support.served import TOKEN

TARGETS = {"bot": {"model": "python/tests.support.fakes:generate_integer_slowly", "concurrency": 1}}


def test_stop_serving_returns_after_a_cancelled_run_has_closed_its_stream(home_directory, monkeypatch):
    closed_event, close_stream = threading.Event(), EvidenceStream.aclose

    async def close_stream_slowly(stream):
        await asyncio.sleep(0.5)
        await close_stream(stream)
        closed_event.set()

    monkeypatch.setattr(EvidenceStream, "aclose", close_stream_slowly)
    settings = Settings(token=TOKEN, targets=TARGETS).model_copy(update={"home": home_directory})
    with ExitStack() as exit_stack:
        analysis = AnalysisServer("localhost:0", settings)
        exit_stack.callback(analysis.stop_serving)
        probe = ProbeServer("localhost:0", settings.model_copy(update={"analysis": analysis.address}))
        client = exit_stack.enter_context(markprobe.Client(probe.address, analysis.address, token=TOKEN))
        executor = exit_stack.enter_context(ThreadPoolExecutor())
        exit_stack.callback(probe.stop_serving)
        audit_future = executor.submit(client.audit, "bot", samples=5_000, **INTEGER_AUDIT_OPTIONS)
        wait_until(lambda: any(audit.requests for audit in client.list()))
        probe.stop_serving()
        assert closed_event.is_set()
        with pytest.raises(markprobe.ServiceError, match="probe service"):
            audit_future.result()
