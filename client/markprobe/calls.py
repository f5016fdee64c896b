"""The long-running calls to the probe service, which another thread can cancel."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from markprobe.results import Progress
from markprobe_api.errors import ServiceError, UnusableError, UsageError
from markprobe_api.rpc.channel import Connection
from markprobe_api.v1.audit_pb2 import TargetInfo
from markprobe_api.v1.probe_pb2 import DescribeTargetRequest, RunAuditRequest
from markprobe_api.v1.target_pb2 import TargetSpec

ProgressCallback = Callable[[Progress], None]


class ProbeCalls:
    """The probe calls of one operation. They may run concurrently, and are cancelled together."""

    def __init__(self) -> None:
        self._is_cancelled = False
        self._active_calls: set[Any] = set()

    @property
    def is_cancelled(self) -> bool:
        """Whether `cancel` has been called."""
        return self._is_cancelled

    def describe_target(self, probe: Connection, spec: TargetSpec) -> TargetInfo:
        """Return the target's capabilities. There is no timeout, since the probe may have to download a model."""
        with self._start_call(probe, probe.stub.DescribeTarget.future, DescribeTargetRequest(target=spec)) as call:
            target_info: TargetInfo = call.result().target
        return target_info

    def run_audit(
        self,
        probe: Connection,
        audit_id: str,
        spec: TargetSpec,
        timeout_seconds: float | None,
        on_progress: ProgressCallback | None,
    ) -> None:
        """Run an audit until its plan is complete, its budget is exhausted, or `timeout_seconds` have elapsed."""
        on_progress = on_progress or (lambda _: None)
        request = RunAuditRequest(id=audit_id, target=spec)
        try:
            on_progress(Progress(audit_id))
            with self._start_call(probe, probe.stub.RunAudit, request, timeout_seconds) as call:
                for update in (response.progress for response in call):
                    on_progress(Progress(audit_id, update.experiment, update.samples_done, update.samples_planned))
        except (UnusableError, UsageError):
            raise
        except BaseException as error:
            error.add_note(f"The stored evidence is kept; continue with resume={audit_id!r}.")
            raise

    def cancel(self) -> None:
        """Cancel the active calls and all later calls."""
        self._is_cancelled = True
        for call in self._active_calls.copy():
            call.cancel()

    @contextmanager
    def _start_call(
        self, probe: Connection, rpc_method: Any, request: Any, timeout_seconds: float | None = None
    ) -> Iterator[Any]:
        self._raise_if_cancelled()
        with probe.translate_errors():
            call = rpc_method(request, timeout_seconds, probe.metadata)
            self._active_calls.add(call)
            try:
                self._raise_if_cancelled()  # `cancel` may have run before the call was registered.
                yield call
            finally:
                call.cancel()
                self._active_calls.discard(call)

    def _raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise ServiceError("The audit was cancelled.")


class Deadline:
    """A timeout that several calls share."""

    def __init__(self, timeout_seconds: float | None) -> None:
        self._end_time = None if timeout_seconds is None else time.monotonic() + timeout_seconds

    @property
    def remaining_seconds(self) -> float | None:
        """The seconds until the deadline, or None if `timeout_seconds` is None."""
        return None if self._end_time is None else max(0.0, self._end_time - time.monotonic())

    @property
    def is_exceeded(self) -> bool:
        """Whether `remaining_seconds` is 0."""
        return self.remaining_seconds == 0
