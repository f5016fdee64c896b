"""Implements `AdvanceCheck`: requests another audit, or records the result of the audits so far."""

import random
from datetime import UTC, datetime

from markprobe_analysis.create import resolve_baseline
from markprobe_analysis.plan.messages import format_sentence
from markprobe_analysis.plan.registry import TESTS
from markprobe_analysis.store import Store
from markprobe_analysis.store.history import CheckHistory
from markprobe_analysis.watch import sample_size
from markprobe_analysis.watch.alerts import EXPECTED_VERDICTS, evaluate_expectation, get_open_alert
from markprobe_analysis.watch.events import MAX_AUDITS_PER_CHECK, CheckThresholds, classify_audit, confirm_event
from markprobe_analysis.watch.history_names import resolve_history_name
from markprobe_api import limits
from markprobe_api.errors import UsageError
from markprobe_api.results.report import Report
from markprobe_api.results.watch import Check, Timeline
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS


def advance_check(store: Store, request: pb.AdvanceCheckRequest) -> pb.AdvanceCheckResponse:
    """Run one step of a check. A confirmed event's audit becomes the baseline, so each change is reported once."""
    _validate_request(request)
    thresholds = _resolve_thresholds(request)
    name = resolve_history_name(store, request)
    history = CheckHistory(store, name)
    baseline = _load_baseline(store, history, request)

    def build_audit(audit_index: int) -> pb.NextAudit:
        return _build_next_audit(store, request, name, baseline, thresholds, audit_index)

    if request.validate_only:
        audits = [build_audit(0)]
        if audits[0].preliminary:
            audits.append(build_audit(1))
        return pb.AdvanceCheckResponse(plan=pb.CheckPlan(name=name, audits=audits, max_audits=MAX_AUDITS_PER_CHECK))
    check = Check(
        time=datetime.now(UTC), event="could_not_check", reason=request.failure[: limits.MAX_LABEL_CHARACTERS]
    )
    check.audits, check.reference = list(request.audit_ids), baseline.id if baseline else None
    new_baseline_json = None
    if not request.failure:
        classifications = [
            classify_audit(baseline, store.get_report(audit_id), thresholds) for audit_id in check.audits
        ]
        result = confirm_event(classifications) if classifications else None
        if result is None:
            return pb.AdvanceCheckResponse(next=build_audit(len(classifications)))
        check.event, check.reason = result.event, format_sentence(result.reason)
        check.verdict = result.report.verdict if result.report.verdict_sought else None
        check.strength = result.report.strength
        if check.event not in ("unchanged", "could_not_check") and not _has_fixed_baseline(request):
            new_baseline_json = result.report.model_dump_json()
    if check.event == "first" and name != request.name and not request.reset:
        check.reason += f" The history {request.name!r} belongs to another deployment; pass --name to append to it."
    earlier_checks = [Check.model_validate_json(check_json) for check_json in history.list_checks()]
    _set_alert_and_expectation(check, earlier_checks, request, thresholds)
    history.add_check(check.model_dump_json(), new_baseline_json)
    timeline = Timeline(**dict(check), name=name, earlier=earlier_checks)
    return pb.AdvanceCheckResponse(check_json=timeline.model_dump_json())


def _set_alert_and_expectation(
    check: Check, earlier_checks: list[Check], request: pb.AdvanceCheckRequest, thresholds: CheckThresholds
) -> None:
    """Set the fields of `check` that depend on the history and on the request."""
    # With a fixed baseline, an event repeats until the change is reverted, so a check without it resolves the alert.
    is_restored = check.event in ("unchanged", "model_changed") and check.verdict == "watermarked"
    if is_restored and _has_fixed_baseline(request):
        check.alert = None
    else:
        check.alert = get_open_alert([*earlier_checks, check], thresholds.min_strength)
    if request.expect:
        check.expectation = evaluate_expectation(check, request.expect)
    if request.deployment and request.HasField("target"):
        check.deployment = request.deployment


def _validate_request(request: pb.AdvanceCheckRequest) -> None:
    if not 0 < len(request.name) <= limits.MAX_LABEL_CHARACTERS:
        raise UsageError(f"name must have 1 to {limits.MAX_LABEL_CHARACTERS:,} characters, got {len(request.name):,}.")
    if len(request.audit_ids) > MAX_AUDITS_PER_CHECK or len(set(request.audit_ids)) < len(request.audit_ids):
        raise UsageError(
            f"audit_ids must contain at most {MAX_AUDITS_PER_CHECK} IDs, without duplicates; "
            f"got {len(request.audit_ids):,} IDs, {len(set(request.audit_ids)):,} distinct."
        )
    if len(request.deployment) > limits.MAX_LABEL_CHARACTERS:
        raise UsageError(
            f"deployment may have at most {limits.MAX_LABEL_CHARACTERS:,} characters, got {len(request.deployment):,}."
        )
    if request.expect not in ("", *EXPECTED_VERDICTS):
        raise UsageError(f"expect must be {' or '.join(EXPECTED_VERDICTS)}, got {request.expect[:40]!r}.")
    if request.expect and request.tests and not _has_detector(request):
        raise UsageError("--expect requires a test that sets the verdict; omit --tests, or add a test such as window.")


def _resolve_thresholds(request: pb.AdvanceCheckRequest) -> CheckThresholds:
    field_names = ("alpha", "checks_per_year", "min_strength", "variant_count")
    thresholds = CheckThresholds(
        **{field.name: value for field, value in request.ListFields() if field.name in field_names}
    )
    if not 0 < thresholds.alpha <= 0.1:
        raise UsageError(f"alpha must be in (0, 0.1], got {thresholds.alpha}.")
    if not thresholds.checks_per_year:
        raise UsageError("checks_per_year must be at least 1, got 0.")
    if not 0 < thresholds.min_strength <= 1:
        raise UsageError(f"min_strength must be in (0, 1], got {thresholds.min_strength}.")
    return thresholds


def _load_baseline(store: Store, history: CheckHistory, request: pb.AdvanceCheckRequest) -> Report | None:
    fixed_baseline_json = resolve_baseline(store, request.baseline, request.baseline_json)
    report_json = fixed_baseline_json or (None if request.reset else history.get_baseline_json())
    return Report.model_validate_json(report_json) if report_json else None


def _has_fixed_baseline(request: pb.AdvanceCheckRequest) -> bool:
    return bool(request.baseline or request.baseline_json)


def _has_detector(request: pb.AdvanceCheckRequest) -> bool:
    return any(TESTS[name].alpha_weight for name in request.tests if name in TESTS)


def _build_next_audit(
    store: Store,
    request: pb.AdvanceCheckRequest,
    history_name: str,
    baseline: Report | None,
    thresholds: CheckThresholds,
    audit_index: int,
) -> pb.NextAudit:
    audit = pb.NextAudit(
        tests=request.tests,
        alpha=thresholds.audit_alpha,
        baseline_json=baseline.model_dump_json() if baseline else "",
        verdict_only=audit_index == 0,
        # The initial verdict must be confirmed, and only the confirming audit becomes the baseline.
        preliminary=baseline is None and audit_index == 0 and _has_detector(request),
        history_name=history_name,
    )
    if request.add_descriptive and not audit.preliminary:
        audit.tests.append("rng-divergence")
        if any(TESTS[test].access == ACCESS_LOGITS for test in request.tests if test in TESTS):
            audit.tests.append("mean-adjacent")
        else:
            audit.sample_count = _select_integer_count(store, request, baseline)
    if request.HasField("seed"):
        # Reusing the seed of the baseline, or of the previous audit, would make the two audits dependent.
        check_count = CheckHistory(store, history_name).count_checks()
        seed_label = f"{request.seed}/{check_count}/{audit_index}/{baseline.seed if baseline else ''}"
        audit.seed = random.Random(seed_label).getrandbits(48)
    return audit


def _select_integer_count(store: Store, request: pb.AdvanceCheckRequest, baseline: Report | None) -> int:
    if baseline:
        # A sample larger than the baseline's would add little statistical power.
        baseline_count = sample_size.get_baseline_integer_count(baseline)
        if 0 < baseline_count < sample_size.MAX_INTEGER_COUNT:
            return baseline_count
        reasoning_token_count = sample_size.compute_mean_reasoning_tokens(store, baseline.id)
    elif request.audit_ids:
        reasoning_token_count = sample_size.compute_mean_reasoning_tokens(store, request.audit_ids[0])
    else:
        reasoning_token_count = sample_size.get_declared_reasoning_tokens(request.target)
    return sample_size.compute_integer_count(reasoning_token_count)
