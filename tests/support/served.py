"""Runs the probe and analysis servers of `markprobe serve` in this process, on loopback ports."""

from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

import markprobe
from markprobe_analysis.service import AnalysisServer
from markprobe_api.settings import Settings
from markprobe_api.v1.analysis_pb2 import Open, StreamEvidenceRequest
from markprobe_probe.service import ProbeServer

TOKEN = "token-of-the-tests"
TARGETS = {"bot": {"model": "python/tests.support.fakes:generate_integer"}}


@contextmanager
def run_services(home_directory, **settings):
    """Start both services in `home_directory` with `settings` (`targets` defaults to `TARGETS`), and yield a client."""
    settings = Settings(token=TOKEN, **{"targets": TARGETS, **settings}).model_copy(update={"home": home_directory})
    with ExitStack() as exit_stack:
        analysis = AnalysisServer("localhost:0", settings)
        exit_stack.callback(analysis.stop_serving)
        probe = ProbeServer("localhost:0", settings.model_copy(update={"analysis": analysis.address}))
        exit_stack.callback(probe.stop_serving)
        yield exit_stack.enter_context(
            markprobe.Client(probe.address, analysis.address, token=TOKEN, tls_ca=settings.tls_ca)
        )


class ManualEvidenceStream:
    """An evidence stream on which a test sends each request with `send_step`."""

    def __init__(self, analysis, audit_id, fingerprint=""):
        self._analysis, self._requests = analysis, SimpleQueue()
        self._responses = analysis.stub.StreamEvidence(iter(self._requests.get, None), metadata=analysis.metadata)
        self.send_step(open=Open(id=audit_id, fingerprint=fingerprint))

    def send_step(self, **request_fields):
        self._requests.put(StreamEvidenceRequest(**request_fields))
        try:
            with self._analysis.translate_errors():
                return next(self._responses)
        except markprobe.MarkprobeError:
            self._requests.put(None)
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._requests.put(None)
        self._responses.code()
