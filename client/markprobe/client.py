"""The SDK's entry points. The services perform all probing and analysis."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self, overload

from pydantic import SecretStr

from markprobe import files
from markprobe.auditor import Auditor
from markprobe.calls import ProbeCalls
from markprobe.coverage import run_coverage
from markprobe.group import read_group, run_group
from markprobe.options import Target
from markprobe.progress import call_with_progress
from markprobe.results import GroupQuote, Quote, RegisteredTest, Summary, convert_test_description
from markprobe.services import Services
from markprobe.watch import run_checks
from markprobe_api.results.coverage import Coverage
from markprobe_api.results.group import GROUP_ID_PREFIX, AuditGroup
from markprobe_api.results.report import Report
from markprobe_api.results.watch import Timeline, Watch
from markprobe_api.settings import load_settings
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1.evidence_pb2 import Observation

SummaryList = list[Summary]
TargetSequence = list[Target] | tuple[Target, ...]


class Client:
    """Runs and reads audits.

    If `probe`, `analysis` or the settings specify service addresses, all calls use those services. Otherwise the
    services run in this process, and a target name that the settings do not define is routed to the stack of `make up`.
    """

    def __init__(
        self,
        probe: str | None = None,
        analysis: str | None = None,
        *,
        token: str | None = None,
        tls_ca: str | Path | None = None,
        home: str | Path | None = None,
        config: str | Path | None = None,
    ) -> None:
        overrides = {
            "probe": probe,
            "analysis": analysis,
            "token": token and SecretStr(token),
            "tls_ca": tls_ca and Path(tls_ca),
            "home": home and Path(home).expanduser().absolute(),
        }
        overrides = {name: value for name, value in overrides.items() if value}
        self.settings = load_settings(config).model_copy(update=overrides)
        self._auditor = Auditor(self.settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel running audits, close the connections and stop the embedded services."""
        self._auditor.close()

    @overload
    def audit(self, target: Target | None = None, *, dry_run: Literal[True], **options: Any) -> Quote: ...
    @overload
    def audit(self, target: Target | None = None, *, dry_run: Literal[False] = False, **options: Any) -> Report: ...
    @overload
    def audit(self, target: TargetSequence, *, dry_run: Literal[True], **options: Any) -> GroupQuote: ...
    @overload
    def audit(self, target: TargetSequence, *, dry_run: Literal[False] = False, **options: Any) -> AuditGroup: ...
    def audit(self, target: Target | TargetSequence | None = None, **options: Any) -> Any:
        """Audit `provider/model`, a name from the settings, or a function from messages to text.

        The keywords are the options of `markprobe audit`, and `on_progress`, which is called with each `Progress`.
        By default a terminal or a notebook shows a progress bar; `on_progress=None` disables it.

        A list of targets, or a group's id as `resume`, returns an `AuditGroup`. Its audits run concurrently under
        shared limits, and an error of one target is reported in the result instead of being raised.
        """
        return self._run_audit(ProbeCalls(), target, **options)

    async def audit_async(self, target: Target | TargetSequence | None = None, **options: Any) -> Any:
        """Like `audit`. Cancelling it stops the requests, and the audit can be resumed."""
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        # The event loop's default executor would limit the number of concurrent audits to its `max_workers`.
        calls, executor = ProbeCalls(), ThreadPoolExecutor(1)
        try:
            return await asyncio.wrap_future(executor.submit(self._run_audit, calls, target, **options))
        finally:
            calls.cancel()
            executor.shutdown(wait=False)

    @overload
    def coverage(self, target: Target, *, dry_run: Literal[True], **options: Any) -> Quote: ...
    @overload
    def coverage(self, target: Target, *, dry_run: Literal[False] = False, **options: Any) -> Coverage: ...
    def coverage(self, target: Target, **options: Any) -> Coverage | Quote:
        """Audit the plain request and each of `variants`. The other keywords are `audit`'s, for the whole run."""
        return call_with_progress(run_coverage, self._auditor, target, **options)

    @overload
    def watch(self, target: Target, *, dry_run: Literal[True], **options: Any) -> Quote: ...
    @overload
    def watch(
        self, target: Target, *, variants: str | Sequence[str], dry_run: Literal[False] = False, **options: Any
    ) -> Watch: ...
    @overload
    def watch(
        self, target: Target, *, variants: None = None, dry_run: Literal[False] = False, **options: Any
    ) -> Timeline: ...
    def watch(self, target: Target, **options: Any) -> Timeline | Watch | Quote:
        """Check a target once for changes. The keywords are the options of `markprobe watch`.

        With `variants`, the result has one check for the plain request and one for each variant.
        """
        return call_with_progress(run_checks, self._auditor, target, **options)

    def report(self, audit_id: str, *, verify_evidence: bool = False) -> Report:
        """Return an audit's latest report. `verify_evidence` checks the stored evidence against its SHA-256."""
        return self._auditor.get_report(audit_id, verify_evidence=verify_evidence)

    def get_group(self, group_id: str, *, expect: str | None = None, verify_evidence: bool = False) -> AuditGroup:
        """Return a group's latest results. `expect` overrides the group's stored expectation."""
        services, _ = self.find_group(group_id)
        return read_group(services, group_id, expect=expect, verify_evidence=verify_evidence)

    def list_tests(self) -> Sequence[RegisteredTest]:
        """Return the tests that the analysis service can run."""
        response = self._auditor.default_services.analysis.call_unary("ListTests", pb.ListTestsRequest())
        return [convert_test_description(message) for message in response.tests]

    def list(self, limit: int | None = None, *, target: str = "") -> SummaryList:
        """Return the newest `limit` audits, or all of them."""
        return self._auditor.list_audits(limit, target)

    def evidence(self, audit_id: str) -> Iterator[Observation]:
        """Yield an audit's observations in sample order."""
        connection = self.find_audit(audit_id)[0].analysis
        with connection.translate_errors():
            for response in connection.stub.ReadEvidence(
                pb.ReadEvidenceRequest(id=audit_id), metadata=connection.metadata
            ):
                yield response.observation

    def export(self, audit_id: str, path: str | Path) -> None:
        """Write an audit and its evidence as JSON Lines, for `analyze` or as a `baseline` on any machine."""
        files.write_file(Path(path), files.stream_export_lines(self.find_audit(audit_id)[0].analysis, audit_id))

    def analyze(self, *paths: str | Path, column: str | int = "", alpha: float | None = None) -> Report:
        """Analyze an export, a sample of integers or an array of logits. Two `paths` are compared."""
        return self._auditor.analyze_files(*paths, column=column, alpha=alpha)

    def html(self, result: files.RenderableResult) -> str:
        """Return a self-contained HTML page for the result of `audit`, `analyze`, `coverage` or `watch`."""
        return files.render_page(self._auditor.default_services.analysis, result)

    def delete(self, audit_id: str) -> None:
        """Delete an audit and its evidence, or a group and its audits. Their baseline copies are not deleted."""
        member_ids = []
        if audit_id.startswith(GROUP_ID_PREFIX):
            _, response = self._auditor.call_owning_service("DeleteAuditGroup", pb.DeleteAuditGroupRequest(id=audit_id))
            member_ids = response.audit_ids
        else:
            self._auditor.call_owning_service("DeleteAudit", pb.DeleteAuditRequest(id=audit_id))
        for deleted_id in (audit_id, *member_ids):
            self._auditor.resume_files.delete_spec(deleted_id)

    def find_audit(self, audit_id: str) -> tuple[Services, pb.GetAuditResponse]:
        """Return the services that store an audit, and its record."""
        return self._auditor.find_audit(audit_id)

    def find_group(self, group_id: str) -> tuple[Services, pb.GetAuditGroupResponse]:
        """Return the services that store a group, and its record."""
        return self._auditor.call_owning_service("GetAuditGroup", pb.GetAuditGroupRequest(id=group_id))

    def select_services(self, target_name: str) -> Services:
        """Return the services that audit the target `target_name`."""
        return self._auditor.select_services(target_name)

    def _run_audit(self, calls: ProbeCalls, target: Target | TargetSequence | None, **options: Any) -> Any:
        resume_id = str(options.get("resume") or "")
        if resume_id.startswith(GROUP_ID_PREFIX) and not isinstance(target, list | tuple):
            target = [target] if target else []
        if isinstance(target, list | tuple):
            return call_with_progress(run_group, self._auditor, calls, target, **options)
        return call_with_progress(self._auditor.run_audit, calls, target, **options)


@overload
def audit(target: Target | None = None, *, dry_run: Literal[True], **options: Any) -> Quote: ...
@overload
def audit(target: Target | None = None, *, dry_run: Literal[False] = False, **options: Any) -> Report: ...
@overload
def audit(target: TargetSequence, *, dry_run: Literal[True], **options: Any) -> GroupQuote: ...
@overload
def audit(target: TargetSequence, *, dry_run: Literal[False] = False, **options: Any) -> AuditGroup: ...
def audit(target: Target | TargetSequence | None = None, **options: Any) -> Any:
    """Call `Client.audit` on a temporary client."""
    with Client(config=options.pop("config", None)) as client:
        return client.audit(target, **options)


async def audit_async(target: Target | TargetSequence | None = None, **options: Any) -> Any:
    """Call `Client.audit_async` on a temporary client."""
    import asyncio

    client = Client(config=options.pop("config", None))
    try:
        return await client.audit_async(target, **options)
    finally:
        await asyncio.to_thread(client.close)
