"""Runs the audits that the analysis service requests for the checks of a watched target and its variants."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from markprobe.auditor import Auditor
from markprobe.calls import ProbeCalls
from markprobe.inputs import read_baseline
from markprobe.options import Options, Target, split_names
from markprobe.results import Quote, sum_typical_costs
from markprobe.variants import PLAIN_VARIANT, apply_variant, select_variants
from markprobe_api.errors import MarkprobeError, UsageError
from markprobe_api.identity import get_deployment_identity
from markprobe_api.redaction import split_url
from markprobe_api.request_file import expand_request
from markprobe_api.results.report import Report
from markprobe_api.results.watch import Timeline, Watch
from markprobe_api.rpc.channel import Connection
from markprobe_api.settings import TargetSettings, Variant, describe_validation_error
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1.target_pb2 import TargetSpec

CHECK_KEYWORDS = ("tests", "alpha", "seed", "min_strength", "expect")
"""Keywords of `audit` that apply to the whole check. The analysis service derives each audit's values from them."""
CHECK_ONLY_KEYWORDS = ("checks_per_year", "reset")
NON_OPTION_KEYWORDS = (*CHECK_ONLY_KEYWORDS, "on_progress")
MAX_PATH_CHARACTERS = 200
MAX_BASELINE_NAME_CHARACTERS = 200


def run_checks(
    auditor: Auditor,
    target: Target,
    *,
    variants: str | Sequence[str] | None = None,
    name: str | None = None,
    dry_run: bool = False,
    **keywords: Any,
) -> Timeline | Watch | Quote:
    """See `Client.watch`."""
    spec = _parse_options(keywords).build_target_spec(target)
    history_name, deployment = (name, "") if name else _identify_deployment(spec)
    plain_request = pb.AdvanceCheckRequest(name=history_name, deployment=deployment)
    variant_names = split_names(variants or ())
    selected_variants = select_variants(variant_names, auditor.settings.variants) if variant_names else {}
    plain_request.variant_count = len(selected_variants)
    plain_request.add_descriptive = not keywords.get("tests")
    checks = [(plain_request, _add_variant_label(keywords, PLAIN_VARIANT) if variant_names else keywords)]
    for variant_name, variant in selected_variants.items():
        _validate_variant(variant_name, variant, keywords)
        # The plain request's check detects a changed model, so variants run no descriptive tests.
        request = pb.AdvanceCheckRequest(
            name=f"{history_name} [{variant_name}]", deployment=deployment, variant_count=len(selected_variants)
        )
        expect = variant.expect or keywords.get("expect")
        variant_keywords = apply_variant(variant, keywords) | {"expect": expect}
        checks.append((request, _add_variant_label(variant_keywords, variant_name)))
    if dry_run:
        return _sum_quotes([_quote_check(auditor, target, *check) for check in checks])
    # All checks are validated first, so that a usage error in a variant precedes any request.
    prepared_checks = [_prepare_check(auditor, target, *check) for check in checks]
    timelines = [_run_check(auditor, target, check) for check in prepared_checks]
    return Watch(checks=timelines) if variant_names else timelines[0]


class PreparedCheck(NamedTuple):
    """A validated check: its analysis service connection, its request, and the keywords of its audits."""

    connection: Connection
    request: pb.AdvanceCheckRequest
    audit_keywords: dict[str, Any]


def _add_variant_label(keywords: dict[str, Any], variant_name: str) -> dict[str, Any]:
    """Return `keywords` with the label `variant`, which the audits of `coverage` also have."""
    return keywords | {"labels": _parse_options(keywords).labels | {"variant": variant_name}}


def _validate_variant(name: str, variant: Variant, keywords: dict[str, Any]) -> None:
    if keywords.get("baseline"):
        raise UsageError("--variants cannot be combined with --baseline; each variant has its own baseline.")
    if variant.expect == "informational":
        raise UsageError(
            f"The variant {name} is informational; to watch it, set expect under [variants.{name}] in markprobe.toml."
        )


def _parse_options(keywords: dict[str, Any]) -> Options:
    return Options.from_keywords({key: value for key, value in keywords.items() if key not in NON_OPTION_KEYWORDS})


def _prepare_check(
    auditor: Auditor, target: Target, request: pb.AdvanceCheckRequest, keywords: dict[str, Any]
) -> PreparedCheck:
    """Complete `request`. A target that cannot be opened sets `request.failure`, unless this is a dry run."""
    options = _parse_options(keywords)
    if keywords.get("reset") and options.baseline:
        raise UsageError("--reset cannot be combined with --baseline.")
    check_fields: dict[str, Any] = options.model_dump(include=set(CHECK_KEYWORDS)) | {
        key: keywords.get(key) for key in CHECK_ONLY_KEYWORDS
    }
    request.MergeFrom(pb.AdvanceCheckRequest(**check_fields))
    request.baseline, baseline_report = read_baseline(options.baseline, auditor.analyze_files)
    request.baseline_json = baseline_report.model_dump_json() if baseline_report else ""
    excluded_keywords = {*check_fields, "baseline"}
    audit_keywords = {key: value for key, value in keywords.items() if key not in excluded_keywords}
    spec = options.build_target_spec(target)
    services = auditor.select_services(spec.name)
    try:
        request.tests[:] = auditor.audit_target(target, dry_run=True, tests=options.tests, **audit_keywords).tests
        request.target.CopyFrom(ProbeCalls().describe_target(services.probe, spec))
    except MarkprobeError as error:
        if request.validate_only or isinstance(error, UsageError):
            raise
        request.failure = str(error)
    return PreparedCheck(services.analysis, request, audit_keywords)


def _run_check(auditor: Auditor, target: Target, check: PreparedCheck) -> Timeline:
    while (response := check.connection.call_unary("AdvanceCheck", check.request)).HasField("next"):
        try:
            report = auditor.audit_target(target, **_get_audit_keywords(response.next, check.audit_keywords))
            check.request.audit_ids.append(report.id)
        except MarkprobeError as error:
            check.request.failure = str(error)
    return Timeline.model_validate_json(response.check_json)


def _quote_check(auditor: Auditor, target: Target, request: pb.AdvanceCheckRequest, keywords: dict[str, Any]) -> Quote:
    """Return the quote of one check. Budget limits apply to each of its audits."""
    request.validate_only = True
    check = _prepare_check(auditor, target, request, keywords)
    plan = check.connection.call_unary("AdvanceCheck", request).plan
    quotes = [
        auditor.audit_target(target, dry_run=True, **_get_audit_keywords(audit, check.audit_keywords))
        for audit in plan.audits
    ]
    typical_usage, max_usage = _sum_quotes(quotes), _sum_quotes([quotes[-1]] * plan.max_audits)
    return max_usage._replace(
        target=plan.name,
        usual_requests=typical_usage.usual_requests,
        usual_tokens=typical_usage.usual_tokens,
        typical_cost=typical_usage.typical_cost,
    )


def _get_audit_keywords(audit: pb.NextAudit, keywords: dict[str, Any]) -> dict[str, Any]:
    baseline = Report.model_validate_json(audit.baseline_json) if audit.baseline_json else None
    baseline_name = f"watch/{audit.history_name}"[:MAX_BASELINE_NAME_CHARACTERS]
    return keywords | {
        "tests": list(audit.tests),
        "alpha": audit.alpha,
        "seed": audit.seed if audit.HasField("seed") else None,
        "samples": keywords.get("samples") or audit.sample_count or None,
        "verdict_only": audit.verdict_only or keywords.get("verdict_only"),
        "baseline": baseline,
        # Only an audit that has a baseline, or will be saved as one, measures the watermark's strength.
        "save_baseline": None if baseline or audit.preliminary else baseline_name,
    }


def _sum_quotes(quotes: list[Quote]) -> Quote:
    """Return `quotes[0]` with the total usage and the distinct warnings of `quotes`."""
    field_names = "max_requests", "max_total_tokens", "usual_requests", "usual_tokens"
    totals: dict[str, Any] = {name: sum(getattr(quote, name) for quote in quotes) for name in field_names}
    costs = [quote.max_cost for quote in quotes if quote.max_cost is not None]
    warnings = list(dict.fromkeys(warning for quote in quotes for warning in quote.warnings))
    return quotes[0]._replace(
        **totals, max_cost=sum(costs) if costs else None, typical_cost=sum_typical_costs(quotes), warnings=warnings
    )


def _identify_deployment(spec: TargetSpec) -> tuple[str, str]:
    """Return `AdvanceCheckRequest.name` and `.deployment`.

    A name from the settings file is the history's only identifier, so that editing its table cannot suppress an alert.
    """
    try:
        settings = TargetSettings.model_validate(json.loads(spec.settings_json) | {"model": spec.name})
    except ValidationError as error:
        raise UsageError(f"In the target's settings, {describe_validation_error(error)}.") from None
    deployment = get_deployment_identity(expand_request(settings))
    digest = hashlib.sha256(json.dumps(deployment, sort_keys=True).encode()).hexdigest()[:8]
    path = deployment.get("location", "").partition("/")[2][:MAX_PATH_CHARACTERS]
    host = split_url(settings.base_url or "")[0].split("://", 1)[-1].partition("/")[0]
    return f"{spec.name} at {host}" if host else spec.name, f"/{path} {digest}" if path else digest
