"""Audits several targets concurrently. The analysis service enforces their shared budget."""

import secrets
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from markprobe.auditor import Auditor
from markprobe.calls import Deadline, ProbeCalls, ProgressCallback
from markprobe.gate import GroupExpectationError
from markprobe.options import Options, Target
from markprobe.results import GroupQuote, Progress, Quote, convert_quote, sum_typical_costs
from markprobe.resume import check_options_unchanged, has_identity_settings
from markprobe.services import Services
from markprobe_api.errors import MarkprobeError, UsageError
from markprobe_api.results.group import STATUSES_BY_SEVERITY, AuditGroup, MemberReport, UnstartedAudit
from markprobe_api.results.report import Report, sum_usage
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1.audit_pb2 import AuditOptions, Budget, TargetInfo
from markprobe_api.v1.target_pb2 import TargetSpec


def run_group(
    auditor: Auditor,
    calls: ProbeCalls,
    targets: Sequence[Target],
    *,
    resume: str | None = None,
    dry_run: bool = False,
    on_progress: ProgressCallback | None = None,
    **keywords: Any,
) -> AuditGroup | GroupQuote:
    """Audit `targets`, or resume the group with the id `resume`. See `Client.audit`."""
    options = Options.from_keywords(keywords)
    target_names = list(dict.fromkeys(options.build_target_spec(target).name for target in targets))
    spec, (audit_options, _) = options.build_target_spec(None), options.build_audit_options(auditor.analyze_files)
    requested_group = pb.AuditGroup(targets=target_names, options=audit_options, expect=options.expect or "")
    should_verify_finished = has_identity_settings(spec)
    if resume:
        if dry_run:
            raise UsageError("--dry-run cannot be combined with --resume.")
        services, group, spec = _resume_group(auditor, resume, requested_group, spec)
    else:
        services = _select_services(auditor, target_names)
        request = pb.CreateAuditGroupRequest(group=requested_group, validate_only=dry_run)
        group, spec.salt = services.analysis.call_unary("CreateAuditGroup", request).group, secrets.token_hex(16)
        if dry_run:
            return _quote_group(calls, services, group, spec)
        auditor.resume_files.save_spec(group.id, spec)

    group_run = _GroupRun(auditor, calls, services, group, spec, Deadline(options.deadline), on_progress)
    try:
        errors = group_run.run_members(should_verify_finished=should_verify_finished)
    except BaseException as error:
        error.add_note(f"The stored evidence is kept; continue with resume={group.id!r}.")
        raise
    if len(errors) == len(group.targets) and all(isinstance(error, UsageError) for error in errors.values()):
        raise errors[group.targets[0]]
    result = read_group(services, group.id, error_messages={name: str(error) for name, error in errors.items()})
    if all(audit.finished for audit in result.audits):
        auditor.resume_files.remove_watermark(group.id)
    if options.expect and result.status != "passed":
        raise GroupExpectationError(result)
    return result


def read_group(
    services: Services,
    group_id: str,
    *,
    expect: str | None = None,
    verify_evidence: bool = False,
    error_messages: Mapping[str, str] | None = None,
) -> AuditGroup:
    """Return a group's latest results. `expect` and `error_messages` (by target) override the stored values."""
    record = services.analysis.call_unary("GetAuditGroup", pb.GetAuditGroupRequest(id=group_id))
    expect = expect or record.group.expect or None
    audits: list[MemberReport | UnstartedAudit] = []
    for name in record.group.targets:
        error_message, stored_error_message = (error_messages or {}).get(name), record.group.error_messages.get(name)
        if name in record.audit_ids:
            request = pb.GetAuditRequest(id=record.audit_ids[name], as_text=True, verify_evidence=verify_evidence)
            report = Report.model_validate_json(services.analysis.call_unary("GetAudit", request).report_json)
            # A finished audit never runs again, so nothing would clear its stored error.
            error_message = error_message or (None if report.finished else stored_error_message)
            audits.append(MemberReport.from_report(report, expect, error_message))
        else:
            audits.append(UnstartedAudit(target=name, error=error_message or stored_error_message))
    return AuditGroup(
        id=group_id,
        status=min((audit.status for audit in audits), key=STATUSES_BY_SEVERITY.index),
        expect=expect,
        audits=audits,
        usage=sum_usage([audit.usage for audit in audits if isinstance(audit, MemberReport)]),
    )


@dataclass
class _Member:
    """The state of one target during a run."""

    spec: TargetSpec
    audit_id: str | None
    is_prepared: bool = False
    is_budget_exhausted: bool = False
    error: MarkprobeError | None = None


class _GroupRun:
    """One run of a group, with one thread per target."""

    def __init__(
        self,
        auditor: Auditor,
        calls: ProbeCalls,
        services: Services,
        group: pb.AuditGroup,
        spec: TargetSpec,
        deadline: Deadline,
        on_progress: ProgressCallback | None,
    ) -> None:
        self._auditor, self._calls, self._services = auditor, calls, services
        self._group, self._spec, self._deadline = group, spec, deadline
        self._on_progress = on_progress or (lambda _: None)
        self._progress_by_target: dict[str, Progress] = {}
        self._progress_lock = threading.Lock()

    def run_members(self, *, should_verify_finished: bool) -> dict[str, MarkprobeError]:
        """Run each audit until it finishes, fails or exhausts the budget. Returns the errors by target name.

        With `should_verify_finished`, the settings of finished audits are also compared with the current ones.
        """
        self._on_progress(Progress(self._group.id))
        record = self._get_group_record()
        members = [_Member(_copy_spec(self._spec, name), record.audit_ids.get(name)) for name in self._group.targets]
        run_member = partial(self._run_member, should_verify_finished=should_verify_finished)
        pending_members = members
        with ThreadPoolExecutor(self._auditor.settings.max_audits, "group") as executor:
            try:
                # An audit can be denied budget that other audits have only reserved, so it is retried after they stop.
                # An iteration that sends no request has no reservations, so the budget is exhausted.
                while pending_members and not self._deadline.is_exceeded:
                    previous_request_count = record.charged_usage.requests
                    list(executor.map(run_member, pending_members))
                    record = self._get_group_record()
                    if record.charged_usage.requests == previous_request_count:
                        break
                    pending_members = [member for member in members if member.is_budget_exhausted]
            finally:
                self._calls.cancel()
        return {member.spec.name: member.error for member in members if member.error}

    def _run_member(self, member: _Member, *, should_verify_finished: bool) -> None:
        member.is_budget_exhausted = False
        try:
            if member.audit_id is None:
                member.audit_id = self._create_audit(member.spec)
            elif not member.is_prepared:
                record = self._get_audit_record(member.audit_id)
                is_finished = Report.model_validate_json(record.report_json).finished
                if should_verify_finished or not is_finished:
                    self._auditor.check_fingerprint(self._calls, self._services, record.audit, member.spec)
                if is_finished:
                    return
                self._update_limits(record.audit)
            member.is_prepared = True
            on_progress = partial(self._report_progress, member.spec.name)
            timeout_seconds = self._deadline.remaining_seconds
            self._calls.run_audit(self._services.probe, member.audit_id, member.spec, timeout_seconds, on_progress)
            record = self._get_audit_record(member.audit_id)
            member.is_budget_exhausted = record.audit.budget_exhausted
            if Report.model_validate_json(record.report_json).finished:
                self._auditor.resume_files.remove_watermark(member.audit_id)
        except MarkprobeError as error:
            member.error = error
            if not self._calls.is_cancelled:
                self._store_error(member.spec.name, error)

    def _store_error(self, target_name: str, error: MarkprobeError) -> None:
        request = pb.SetAuditGroupErrorRequest(id=self._group.id, target=target_name, error_message=str(error))
        self._services.analysis.call_unary("SetAuditGroupError", request)

    def _create_audit(self, spec: TargetSpec) -> str:
        request = _build_create_request(self._group, self._calls.describe_target(self._services.probe, spec))
        request.group_id = self._group.id
        return self._auditor.create_audit(self._services, spec, request).audit.id

    def _update_limits(self, audit: pb.Audit) -> None:
        budget = _get_member_budget(self._group, audit.target)
        request = pb.UpdateBudgetRequest(id=audit.id, budget=budget, expect=self._group.expect)
        self._services.analysis.call_unary("UpdateBudget", request)

    def _report_progress(self, target_name: str, progress: Progress) -> None:
        with self._progress_lock:
            self._progress_by_target[target_name] = progress
            done_count = sum(progress.done for progress in self._progress_by_target.values())
            planned_count = sum(progress.planned for progress in self._progress_by_target.values())
            self._on_progress(
                Progress(self._group.id, f"{target_name} {progress.experiment}", done_count, planned_count)
            )

    def _get_group_record(self) -> pb.GetAuditGroupResponse:
        return self._services.analysis.call_unary("GetAuditGroup", pb.GetAuditGroupRequest(id=self._group.id))

    def _get_audit_record(self, audit_id: str) -> pb.GetAuditResponse:
        return self._services.analysis.call_unary("GetAudit", pb.GetAuditRequest(id=audit_id, as_text=True))


def _select_services(auditor: Auditor, target_names: Sequence[str]) -> Services:
    if not target_names:
        raise UsageError("Specify a target to audit, or add one to markprobe.toml.")
    services = auditor.select_services(target_names[0])
    for name in target_names:
        if auditor.select_services(name) is not services:
            raise UsageError(
                f"{target_names[0]} and {name} cannot share a budget: the settings do not define one of them, so it "
                "would run on the local stack. Define it in markprobe.toml, or audit it separately."
            )
    return services


def _resume_group(
    auditor: Auditor, group_id: str, requested_group: pb.AuditGroup, overrides: TargetSpec
) -> tuple[Services, pb.AuditGroup, TargetSpec]:
    """Apply the new limits and expectation. Returns the group's services, the group and its restored spec."""
    services, record = auditor.call_owning_service("GetAuditGroup", pb.GetAuditGroupRequest(id=group_id))
    if requested_group.targets and set(requested_group.targets) != set(record.group.targets):
        raise UsageError(
            f"{group_id} has different targets ({', '.join(record.group.targets)}); omit TARGET to resume it."
        )
    check_options_unchanged(requested_group.options, record.group.options)
    if not auditor.resume_files.has_spec(group_id):
        raise UsageError(f"{group_id} has no resume file in {auditor.settings.home}; use its original MARKPROBE_HOME.")
    spec = auditor.resume_files.restore_spec(group_id, "", overrides)
    if services is auditor.default_services:  # The stack of `make up-local` shares the default store.
        services = _select_services(auditor, record.group.targets)
    request = pb.UpdateAuditGroupRequest(
        id=group_id, budget=requested_group.options.budget, expect=requested_group.expect
    )
    return services, services.analysis.call_unary("UpdateAuditGroup", request).group, spec


def _quote_group(calls: ProbeCalls, services: Services, group: pb.AuditGroup, spec: TargetSpec) -> GroupQuote:
    quotes: list[Quote] = []
    errors: dict[str, MarkprobeError] = {}
    for name in group.targets:
        try:
            request = _build_create_request(group, calls.describe_target(services.probe, _copy_spec(spec, name)))
            request.validate_only = True
            response = services.analysis.call_unary("CreateAudit", request)
            quotes.append(convert_quote(response.quote, name, list(response.audit.options.tests)))
        except MarkprobeError as error:
            errors[name] = error
    if not quotes:
        raise errors[group.targets[0]]
    total_quote = _sum_quotes(quotes, group.options.budget)
    total_quote.warnings.extend(f"{name} cannot be audited. {error}" for name, error in errors.items())
    return GroupQuote(quotes, total_quote)


def _sum_quotes(quotes: Sequence[Quote], budget: Budget) -> Quote:
    costs = [quote.max_cost for quote in quotes if quote.max_cost is not None]
    total_quote = Quote(
        target=f"{len(quotes)} targets",
        tests=list(dict.fromkeys(name for quote in quotes for name in quote.tests)),
        max_requests=budget.max_requests or sum(quote.max_requests for quote in quotes),
        max_total_tokens=budget.max_total_tokens or sum(quote.max_total_tokens for quote in quotes),
        max_cost=min(sum(costs), budget.max_cost or sum(costs)) if costs else None,
        usual_requests=sum(quote.usual_requests for quote in quotes),
        usual_tokens=sum(quote.usual_tokens for quote in quotes),
        warnings=[],
        typical_cost=sum_typical_costs(quotes),
    )
    total_quote.warnings.extend(
        f"{option_name} {limit:,} is too low if no target is watermarked, which can require {typical_usage:,}."
        for option_name, limit, typical_usage in (
            ("--max-requests", total_quote.max_requests, total_quote.usual_requests),
            ("--max-total-tokens", total_quote.max_total_tokens, total_quote.usual_tokens),
            ("--max-cost", budget.max_cost, round(total_quote.typical_cost or 0, 4)),
        )
        if 0 < limit < typical_usage
    )
    return total_quote


def _build_create_request(group: pb.AuditGroup, target: TargetInfo) -> pb.CreateAuditRequest:
    options = AuditOptions()
    options.CopyFrom(group.options)
    options.budget.CopyFrom(_get_member_budget(group, target))
    return pb.CreateAuditRequest(options=options, target=target, expect=group.expect)


def _get_member_budget(group: pb.AuditGroup, target: TargetInfo) -> Budget:
    """Return a copy of the shared budget of `group`, without `max_cost` if `target` is local and has no prices."""
    budget = Budget()
    budget.CopyFrom(group.options.budget)
    if target.local and not target.HasField("prices"):
        budget.ClearField("max_cost")
    return budget


def _copy_spec(spec: TargetSpec, target_name: str) -> TargetSpec:
    named_spec = TargetSpec()
    named_spec.CopyFrom(spec)
    named_spec.name = target_name
    return named_spec
