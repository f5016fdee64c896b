"""Creates, runs and resumes single audits. Coverage runs and watch checks reuse these methods."""

import secrets
from pathlib import Path
from typing import Any, Literal, overload

from markprobe import files
from markprobe.calls import ProbeCalls, ProgressCallback
from markprobe.gate import ExpectationError, get_exit_code
from markprobe.options import Options, Target
from markprobe.results import Quote, convert_quote
from markprobe.resume import ResumeFiles, check_options_unchanged, has_identity_settings, matches_public_settings
from markprobe.router import ServiceRouter
from markprobe.services import Services
from markprobe_api.errors import UsageError
from markprobe_api.results.gate import attach_expectation
from markprobe_api.results.report import Report
from markprobe_api.settings import Settings
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1.audit_pb2 import AuditOptions, TargetInfo
from markprobe_api.v1.target_pb2 import TargetSpec


class Auditor(ServiceRouter):
    """Orchestrates the probe service and the analysis service. It is thread-safe."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.resume_files = ResumeFiles(settings.home)

    @overload
    def audit_target(self, target: Target | None, *, dry_run: Literal[True], **keywords: Any) -> Quote: ...
    @overload
    def audit_target(self, target: Target | None, *, dry_run: Literal[False] = False, **keywords: Any) -> Report: ...
    def audit_target(self, target: Target | None, **keywords: Any) -> Report | Quote:
        """See `Client.audit`."""
        return self.run_audit(ProbeCalls(), target, **keywords)

    def run_audit(
        self,
        probe_calls: ProbeCalls,
        target: Target | None,
        *,
        resume: str | None = None,
        dry_run: bool = False,
        on_progress: ProgressCallback | None = None,
        **keywords: Any,
    ) -> Report | Quote:
        """Like `audit_target`, but another thread can cancel the audit through `probe_calls`."""
        options = Options.from_keywords(keywords)
        spec = options.build_target_spec(target)
        audit_options, baseline_json = options.build_audit_options(self.analyze_files)
        if resume:
            if dry_run:
                raise UsageError("--dry-run cannot be combined with --resume.")
            services, stored_audit = self.find_audit_to_resume(resume)
            check_options_unchanged(audit_options, stored_audit.audit.options)
            if (report := Report.model_validate_json(stored_audit.report_json)).finished:
                if has_identity_settings(spec):
                    self.restore_spec(probe_calls, services, stored_audit.audit, spec)
                return _check_expectation(report, options.expect)
            audit_id = stored_audit.audit.id
            spec = self._prepare_resume(probe_calls, services, stored_audit.audit, spec, audit_options, options.expect)
        elif spec.name:
            services = self.select_services(spec.name)
            request = pb.CreateAuditRequest(
                options=audit_options,
                target=self.describe_new_target(probe_calls, services, spec),
                baseline_json=baseline_json,
                validate_only=dry_run,
                expect=options.expect or "",
            )
            response = self.create_audit(services, spec, request)
            if dry_run:
                return convert_quote(response.quote, response.audit.target.name, list(response.audit.options.tests))
            audit_id = response.audit.id
        else:
            raise UsageError("Name a target to audit, or an audit to resume.")
        probe_calls.run_audit(services.probe, audit_id, spec, options.deadline, on_progress)
        if (report := self.get_report(audit_id)).finished:
            self.resume_files.remove_watermark(audit_id)
        return _check_expectation(report, options.expect)

    def describe_new_target(self, probe_calls: ProbeCalls, services: Services, spec: TargetSpec) -> TargetInfo:
        """Set a random `spec.salt`, and return the target's description with the resulting fingerprint."""
        spec.salt = secrets.token_hex(16)
        return probe_calls.describe_target(services.probe, spec)

    def create_audit(
        self, services: Services, spec: TargetSpec, request: pb.CreateAuditRequest
    ) -> pb.CreateAuditResponse:
        """Call `CreateAudit`, and write the resume file unless `request.validate_only` is set."""
        response: pb.CreateAuditResponse = services.analysis.call_unary("CreateAudit", request)
        if not request.validate_only:
            self.resume_files.save_spec(response.audit.id, spec)
        return response

    def restore_spec(
        self, probe_calls: ProbeCalls, services: Services, audit: pb.Audit, overrides: TargetSpec
    ) -> TargetSpec:
        """Return the spec of `audit` merged with `overrides`. Raises `UsageError` if the target then differs."""
        if overrides.name not in ("", audit.target.name):
            raise _create_mismatch_error(audit.id)
        spec = self.resume_files.restore_spec(audit.id, audit.target.name, overrides)
        target_info = probe_calls.describe_target(services.probe, spec)
        # Without the salt in the resume file, only the settings that reports show can be compared.
        if target_info.fingerprint != audit.target.fingerprint and (
            self.resume_files.has_spec(audit.id) or not matches_public_settings(spec, target_info, audit.target)
        ):
            raise _create_mismatch_error(audit.id)
        return spec

    def check_fingerprint(self, probe_calls: ProbeCalls, services: Services, audit: pb.Audit, spec: TargetSpec) -> None:
        """Raise `UsageError` unless `spec` selects the target of `audit`."""
        if probe_calls.describe_target(services.probe, spec).fingerprint != audit.target.fingerprint:
            raise _create_mismatch_error(audit.id)

    def get_report(self, audit_id: str, *, verify_evidence: bool = False) -> Report:
        """Return an audit's latest report."""
        return Report.model_validate_json(self.find_audit(audit_id, verify_evidence=verify_evidence)[1].report_json)

    def analyze_files(self, *paths: str | Path, column: str | int = "", alpha: float | None = None) -> Report:
        """See `Client.analyze`."""
        return files.analyze_files(self.default_services.analysis, list(map(Path, paths)), str(column), alpha)

    def _prepare_resume(
        self,
        probe_calls: ProbeCalls,
        services: Services,
        audit: pb.Audit,
        overrides: TargetSpec,
        audit_options: AuditOptions,
        expect: str | None,
    ) -> TargetSpec:
        """Validate the target, apply the new limits and expectation, and return the restored spec."""
        # An empty update is a no-op, but fails for another plan version before the target is opened.
        services.analysis.call_unary("UpdateBudget", pb.UpdateBudgetRequest(id=audit.id))
        spec = self.restore_spec(probe_calls, services, audit, overrides)
        request = pb.UpdateBudgetRequest(id=audit.id, budget=audit_options.budget, expect=expect or "")
        services.analysis.call_unary("UpdateBudget", request)
        return spec


def _create_mismatch_error(audit_id: str) -> UsageError:
    return UsageError(
        f"Audit {audit_id} was created with another target or other settings; resume it with the original "
        f"target and settings, or read its report with `markprobe show {audit_id}`."
    )


def _check_expectation(report: Report, expect: str | None) -> Report:
    report = attach_expectation(report, expect)
    if expect and get_exit_code(report, expect):
        raise ExpectationError(report, expect)
    return report
