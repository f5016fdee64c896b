"""Creates an audit: validates the request, resolves defaults and the budget, and copies the baseline's report."""

import secrets
from collections.abc import Sequence
from importlib.metadata import version

from pydantic import ValidationError

from markprobe_analysis import plan
from markprobe_analysis.budget import build_quote, resolve_budget
from markprobe_analysis.evaluator import evaluate_evidence
from markprobe_analysis.report.compare import validate_baseline_details
from markprobe_analysis.store import Store
from markprobe_analysis.validation import validate_expectation, validate_request
from markprobe_api.errors import NotFoundError, UsageError
from markprobe_api.results.gate import KEYED_TEST_NAME
from markprobe_api.results.report import Report
from markprobe_api.v1 import analysis_pb2 as pb

PACKAGE_VERSION = version("markprobe")


def create_audit(store: Store, request: pb.CreateAuditRequest) -> pb.CreateAuditResponse:
    """Return the new audit and its quote. The audit is stored unless `request.validate_only` is set."""
    target = request.target
    validate_request(request.options, target)
    validate_expectation(request.expect)
    options = plan.resolve_options(request.options, target)
    if request.expect == "key":
        options.tests[:] = _select_tests_for_key_gate(request, options.tests)
    if request.group_id and target.name not in store.get_group(request.group_id).group.targets:
        raise UsageError(f"The group {request.group_id} has no target {target.name!r}.")
    options.budget.CopyFrom(resolve_budget(options.budget, target))
    audit = pb.Audit(
        id=secrets.token_hex(6),
        options=options,
        caps=options.budget,
        target=target,
        baseline_json=resolve_baseline(store, options.baseline, request.baseline_json),
        plan_version=plan.VERSION,
        version=PACKAGE_VERSION,
        expect=request.expect,
        group_id=request.group_id,
    )
    audit.create_time.GetCurrentTime()
    audit.update_time.CopyFrom(audit.create_time)
    report = evaluate_evidence(audit, [])
    if not request.validate_only:
        store.create_audit(audit, report)
    cost_estimate = plan.estimate_cost(options, target)
    quote = build_quote(options.budget, target, cost_estimate.request_count, cost_estimate.token_count)
    return pb.CreateAuditResponse(audit=audit, quote=quote)


def _select_tests_for_key_gate(request: pb.CreateAuditRequest, resolved_tests: Sequence[str]) -> list[str]:
    """Return only the keyed test by default: it runs last, so the blind tests could exhaust the budget first."""
    if KEYED_TEST_NAME not in resolved_tests:
        raise UsageError(f"--expect key requires --key-file, and {KEYED_TEST_NAME} in --tests if that is given.")
    options = request.options
    return list(resolved_tests) if options.tests or options.baseline or options.save_baseline else [KEYED_TEST_NAME]


def resolve_baseline(store: Store, baseline_name: str, supplied_json: str) -> str:
    """Return a finished baseline's report as JSON: `supplied_json`, or else the report stored as `baseline_name`.

    `baseline_name` may be an audit ID. Returns an empty string if `baseline_name` and `supplied_json` are empty.
    """
    if not (baseline_name or supplied_json):
        return ""
    try:
        report_json = (
            supplied_json or store.get_audit(store.get_baseline_id(baseline_name) or baseline_name).report_json
        )
        report = Report.model_validate_json(report_json)
    except NotFoundError:
        raise UsageError(f"There is no baseline {baseline_name!r}; create one with --save-baseline.") from None
    except ValidationError:
        raise UsageError(f"The baseline {baseline_name!r} is not a markprobe report.") from None
    if not report.finished:
        raise UsageError(f"The baseline {baseline_name!r} is an unfinished audit; resume it first.")
    if supplied_json:
        validate_baseline_details(report, baseline_name)
    return report_json
