"""The analysis service's RPC handlers. Modules that need SciPy are imported lazily, to keep `ListAudits` fast."""

from collections.abc import Iterator
from functools import partial

import grpc
from google.protobuf import json_format
from prometheus_client import REGISTRY, CollectorRegistry

from markprobe_analysis.budget import resolve_budget
from markprobe_analysis.report.verify import verify_stored_evidence
from markprobe_analysis.store import Store, parse_stored_report
from markprobe_analysis.watch.metrics import WatchCollector
from markprobe_api import limits
from markprobe_api.errors import UsageError
from markprobe_api.rpc.server import ConcurrencyLimiter, Server, log
from markprobe_api.settings import Settings
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1 import analysis_pb2_grpc as rpc
from markprobe_api.v1.audit_pb2 import Usage

STORE_FILE_NAME = "audits.sqlite"
DEFAULT_PAGE_SIZE = 100
MAX_PAGE_TOKEN_DIGITS = 18
"""Limits `page_token` to the range of SQLite's 64-bit integers."""


class AnalysisServer(Server):
    """Serves `AnalysisService` with the store in the directory `settings.home`."""

    def __init__(self, listen_address: str, settings: Settings) -> None:
        self._store = Store(settings.home / STORE_FILE_NAME)
        servicer = AnalysisService(self._store, settings.max_audits)
        add_servicer = partial(rpc.add_AnalysisServiceServicer_to_server, servicer)
        super().__init__(
            pb.DESCRIPTOR.services_by_name["AnalysisService"].full_name, add_servicer, listen_address, settings
        )

    def register_metrics(self, registry: CollectorRegistry = REGISTRY) -> None:
        """Add the gauges of watched targets to `registry`."""
        registry.register(WatchCollector(self._store))

    def stop_serving(self, grace_seconds: float = 0) -> None:
        super().stop_serving(grace_seconds)
        self._store.close()


class AnalysisService(rpc.AnalysisServiceServicer):
    """Implements the RPCs that `analysis.proto` documents."""

    def __init__(self, store: Store, max_audits: int) -> None:
        self._store = store
        self._limiter = ConcurrencyLimiter("analysis", max_audits)

    def CreateAudit(self, request: pb.CreateAuditRequest, context: grpc.ServicerContext) -> pb.CreateAuditResponse:
        from markprobe_analysis.create import create_audit

        return create_audit(self._store, request)

    def GetAudit(self, request: pb.GetAuditRequest, context: grpc.ServicerContext) -> pb.GetAuditResponse:
        audit, charge, report_json = self._store.get_audit(request.id)
        report = parse_stored_report(audit.id, report_json)
        if request.verify_evidence:
            verify_stored_evidence(self._store, audit.id, report)
        response = pb.GetAuditResponse(audit=audit, charged=Usage(**charge.get_usage_fields()))
        if not report.finished:
            from markprobe_analysis import plan

            response.resumable = audit.plan_version == plan.VERSION
        if request.as_text:
            response.report_json = report_json
        else:
            json_format.Parse(report_json, response.report)
        return response

    def ListAudits(self, request: pb.ListAuditsRequest, context: grpc.ServicerContext) -> pb.ListAuditsResponse:
        page_token = request.page_token
        if page_token and not (page_token.isdecimal() and len(page_token) <= MAX_PAGE_TOKEN_DIGITS):
            raise UsageError(f"page_token must be the next_page_token of a previous response, got {page_token[:40]!r}.")
        page_size = min(request.page_size or DEFAULT_PAGE_SIZE, limits.MAX_PAGE_SIZE)
        summaries, next_cursor = self._store.list_audits(
            page_size, int(page_token) if page_token else None, request.target
        )
        return pb.ListAuditsResponse(audits=summaries, next_page_token=str(next_cursor or ""))

    def UpdateBudget(self, request: pb.UpdateBudgetRequest, context: grpc.ServicerContext) -> pb.UpdateBudgetResponse:
        from markprobe_analysis.evaluator import validate_plan_version
        from markprobe_analysis.validation import validate_expectation

        audit = self._store.get_audit(request.id).audit
        validate_plan_version(audit)
        validate_expectation(request.expect)
        audit.expect = request.expect or audit.expect
        audit.caps.CopyFrom(resolve_budget(request.budget, audit.target, audit.caps))
        self._store.update_audit(audit)
        return pb.UpdateBudgetResponse(budget=audit.caps)

    def DeleteAudit(self, request: pb.DeleteAuditRequest, context: grpc.ServicerContext) -> pb.DeleteAuditResponse:
        self._store.delete_audit(request.id)
        log.info("audit deleted", id=request.id)
        return pb.DeleteAuditResponse()

    def ReadEvidence(
        self, request: pb.ReadEvidenceRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ReadEvidenceResponse]:
        audit = self._store.get_audit(request.id).audit
        for observation in self._store.read_evidence(audit.id):
            yield pb.ReadEvidenceResponse(observation=observation)

    def ExportAudit(
        self, request: pb.ExportAuditRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ExportAuditResponse]:
        from markprobe_analysis.report.export import export_audit

        return (pb.ExportAuditResponse(line=line) for line in export_audit(self._store, request.id))

    def AnalyzeFiles(
        self, request_iterator: Iterator[pb.AnalyzeFilesRequest], context: grpc.ServicerContext
    ) -> pb.AnalyzeFilesResponse:
        from markprobe_analysis.uploads.analyze import analyze_files

        with self._limiter.acquire_slot():
            return pb.AnalyzeFilesResponse(report_json=analyze_files(request_iterator).model_dump_json())

    def RenderPage(self, request: pb.RenderPageRequest, context: grpc.ServicerContext) -> pb.RenderPageResponse:
        from markprobe_analysis.report.page import render_page

        return pb.RenderPageResponse(html=render_page(request))

    def AdvanceCheck(self, request: pb.AdvanceCheckRequest, context: grpc.ServicerContext) -> pb.AdvanceCheckResponse:
        from markprobe_analysis.watch.check import advance_check

        return advance_check(self._store, request)

    def AdvanceCoverage(
        self, request: pb.AdvanceCoverageRequest, context: grpc.ServicerContext
    ) -> pb.AdvanceCoverageResponse:
        from markprobe_analysis.coverage import advance_coverage

        return advance_coverage(self._store, request)

    def CreateAuditGroup(
        self, request: pb.CreateAuditGroupRequest, context: grpc.ServicerContext
    ) -> pb.CreateAuditGroupResponse:
        from markprobe_analysis.groups import create_group

        return pb.CreateAuditGroupResponse(group=create_group(self._store, request))

    def GetAuditGroup(
        self, request: pb.GetAuditGroupRequest, context: grpc.ServicerContext
    ) -> pb.GetAuditGroupResponse:
        return self._store.get_group(request.id)

    def UpdateAuditGroup(
        self, request: pb.UpdateAuditGroupRequest, context: grpc.ServicerContext
    ) -> pb.UpdateAuditGroupResponse:
        from markprobe_analysis.groups import update_group

        return pb.UpdateAuditGroupResponse(group=update_group(self._store, request))

    def SetAuditGroupError(
        self, request: pb.SetAuditGroupErrorRequest, context: grpc.ServicerContext
    ) -> pb.SetAuditGroupErrorResponse:
        from markprobe_analysis.groups import set_group_error

        set_group_error(self._store, request)
        return pb.SetAuditGroupErrorResponse()

    def DeleteAuditGroup(
        self, request: pb.DeleteAuditGroupRequest, context: grpc.ServicerContext
    ) -> pb.DeleteAuditGroupResponse:
        audit_ids = self._store.delete_group(request.id)
        log.info("group deleted", id=request.id)
        return pb.DeleteAuditGroupResponse(audit_ids=audit_ids)

    def ListTests(self, request: pb.ListTestsRequest, context: grpc.ServicerContext) -> pb.ListTestsResponse:
        from markprobe_analysis.plan import TESTS

        return pb.ListTestsResponse(
            tests=[
                pb.TestDescription(
                    name=spec.name,
                    description=spec.description,
                    access=spec.access,
                    requires_key=spec.requires_key,
                    sets_verdict=spec.alpha_weight > 0,
                    typical_request_count=spec.cost.request_count,
                )
                for spec in TESTS.values()
            ]
        )

    def StreamEvidence(
        self, request_iterator: Iterator[pb.StreamEvidenceRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.StreamEvidenceResponse]:
        from markprobe_analysis.session import EvidenceSession

        first_request = next(request_iterator, pb.StreamEvidenceRequest())
        if not first_request.HasField("open"):
            raise UsageError("The first request of StreamEvidence must set `open`.")
        with self._limiter.acquire_slot():
            session = EvidenceSession(self._store, first_request.open)
            yield pb.StreamEvidenceResponse(options=session.audit.options, progress=session.get_progress())
            for request in request_iterator:
                yield session.handle_request(request)
