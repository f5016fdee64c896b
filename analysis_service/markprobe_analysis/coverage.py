"""Plans and evaluates a coverage run: one audit per request variant, under one budget and one α.

The state of a run is the request and the stored audits that it references.
"""

import math
from typing import NamedTuple, cast, get_args

from markprobe_analysis import budget
from markprobe_analysis.create import create_audit
from markprobe_analysis.store import Store, parse_stored_report
from markprobe_api import limits
from markprobe_api.errors import UsageError
from markprobe_api.results.coverage import Coverage, Expectation, Status, VariantResult
from markprobe_api.results.gate import GateResult, evaluate_gate
from markprobe_api.results.report import Report, sum_usage
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1.audit_pb2 import AuditOptions, Budget

BASELINE_NAME = "latest-coverage"
"""The plain request's audit is saved as a baseline, which enables the strength measurement."""


class _VariantAudit(NamedTuple):
    report: Report
    charge: budget.Charge


def advance_coverage(store: Store, request: pb.AdvanceCoverageRequest) -> pb.AdvanceCoverageResponse:
    """Return the plan, the next audit or the result of the run that `request` describes."""
    _validate_request(request)
    coverage_run = _CoverageRun(store, request)
    if request.validate_only:
        return pb.AdvanceCoverageResponse(plan=coverage_run.build_plan())
    if next_audit := coverage_run.plan_next_audit():
        return pb.AdvanceCoverageResponse(next=next_audit)
    return pb.AdvanceCoverageResponse(coverage_json=coverage_run.build_result().model_dump_json())


def _validate_request(request: pb.AdvanceCoverageRequest) -> None:
    options, variants = request.options, request.variants
    if options.baseline or options.save_baseline:
        raise UsageError(
            "baseline and save_baseline must be unset: coverage compares each variant with the plain request, and "
            "accepts no other baseline."
        )
    if options.HasField("min_strength") and not 0 < options.min_strength < math.inf:
        raise UsageError(f"min_strength must be positive, got {options.min_strength:g}.")
    if not 1 <= len(variants) <= limits.MAX_VARIANTS:
        raise UsageError(f"The number of variants must be in [1, {limits.MAX_VARIANTS}], got {len(variants)}.")
    if (distinct_name_count := len({variant.name for variant in variants})) < len(variants):
        raise UsageError(
            f"Variant names must be unique, got {distinct_name_count} distinct names for {len(variants)} variants."
        )
    for expectation in {request.expect, *(variant.expect for variant in variants)} - {"", *get_args(Expectation)}:
        raise UsageError(f"expect must be one of {', '.join(get_args(Expectation))}, got {expectation[:40]!r}.")


class _CoverageRun:
    """Variants are identified by their index in the request. Index 0 is the plain request."""

    def __init__(self, store: Store, request: pb.AdvanceCoverageRequest) -> None:
        self._request, self._variants = request, request.variants
        self._quote_by_index: dict[int, pb.Quote] = {}
        """The quote of each variant that the target supports, by variant index."""
        self._unsupported_reasons: dict[int, str] = {}
        self._audits: dict[int, _VariantAudit] = {}

        plain_response = create_audit(store, self._build_validation_request(0))
        self._quote_by_index[0] = plain_response.quote
        self._alpha, self._budget = plain_response.audit.options.alpha, plain_response.audit.caps
        for variant_index, variant in enumerate(self._variants):
            if variant.audit_id:
                _, charge, report_json = store.get_audit(variant.audit_id)
                self._audits[variant_index] = _VariantAudit(parse_stored_report(variant.audit_id, report_json), charge)
            if not variant.HasField("target"):
                self._unsupported_reasons[variant_index] = variant.error_message
            elif variant_index:
                try:
                    self._quote_by_index[variant_index] = create_audit(
                        store, self._build_validation_request(variant_index)
                    ).quote
                except UsageError as error:
                    self._unsupported_reasons[variant_index] = str(error)
        # Bonferroni correction over the supported variants, which are known before any request is sent.
        self._variant_alpha = self._alpha / len(self._quote_by_index)

    def build_plan(self) -> pb.CoveragePlan:
        """Return the supported variants, and the maximum and typical usage of the whole run."""
        quote = pb.Quote(
            most=self._quote_by_index[0].most,
            usual_requests=sum(quote.usual_requests for quote in self._quote_by_index.values()),
            usual_tokens=sum(quote.usual_tokens for quote in self._quote_by_index.values()),
        )
        if self._quote_by_index[0].HasField("typical_cost"):
            quote.typical_cost = sum(variant_quote.typical_cost for variant_quote in self._quote_by_index.values())
        for option, limit, typical_usage in (
            ("--max-requests", self._budget.max_requests, quote.usual_requests),
            ("--max-total-tokens", self._budget.max_total_tokens, quote.usual_tokens),
            ("--max-cost", self._budget.max_cost, round(quote.typical_cost, 4)),
        ):
            if 0 < limit < typical_usage:
                quote.warnings.append(
                    f"{option} {limit:,} is too low if no variant is watermarked, which can require {typical_usage:,}."
                )
        for variant_index, reason in self._unsupported_reasons.items():
            quote.warnings.append(f"The variant {self._variants[variant_index].name} cannot be probed. {reason}")
        return pb.CoveragePlan(
            variant_names=[self._variants[variant_index].name for variant_index in self._quote_by_index], quote=quote
        )

    def plan_next_audit(self) -> pb.NextCoverageAudit | None:
        """Return the audit of the first pending variant, or None if none is pending or no budget or time remains."""
        variant_index = next(
            (variant_index for variant_index in self._quote_by_index if variant_index not in self._audits), None
        )
        remaining_budget = self._compute_remaining_budget()
        if variant_index is None or remaining_budget is None or self._request.deadline_exceeded:
            return None
        run_options, options = self._request.options, self._build_base_options()
        options.alpha = self._variant_alpha
        options.budget.CopyFrom(remaining_budget)
        options.labels["variant"] = self._variants[variant_index].name
        if options.HasField("seed"):  # With equal seeds, variants could share cached responses.
            options.seed = (options.seed + variant_index) % 2**64
        if variant_index == 0:
            options.save_baseline = BASELINE_NAME
        elif (plain_report := self._audits[0].report).finished and plain_report.verdict == "watermarked":
            options.baseline = plain_report.id
            if run_options.HasField("min_strength") and self._get_expectation(variant_index) == "watermarked":
                options.min_strength = run_options.min_strength
        request = pb.CreateAuditRequest(options=options, target=self._variants[variant_index].target)
        return pb.NextCoverageAudit(variant_index=variant_index, request=request)

    def build_result(self) -> Coverage:
        """Evaluate each variant and the whole run."""
        results = [self._evaluate_variant(variant_index) for variant_index in range(len(self._variants))]
        for result, variant in zip(results, self._variants, strict=True):
            result.blocks_pass = _is_blocking_result(result, is_required=variant.required)
        failed_names = [result.name for result in results if result.status == "failed"]
        inconclusive_names = [result.name for result in results if result.blocks_pass]
        status: GateResult
        if failed_names:
            status, reason = "failed", f"The expectation is not met for: {', '.join(failed_names)}."
        elif inconclusive_names:
            status, reason = "inconclusive", f"No variant failed; inconclusive: {', '.join(inconclusive_names)}."
        else:
            status, reason = "passed", "Every variant that could be probed meets its expectation."
        return Coverage(
            target=self._variants[0].target.name,
            status=status,
            reason=reason,
            alpha=self._alpha,
            variant_alpha=self._variant_alpha,
            variants=results,
            usage=sum_usage([audit.report.usage for audit in self._audits.values()]),
        )

    def _get_expectation(self, variant_index: int) -> Expectation:
        return cast(Expectation, self._variants[variant_index].expect or self._request.expect or "watermarked")

    def _build_base_options(self) -> AuditOptions:
        options = AuditOptions(verdict_only=True)
        options.MergeFrom(self._request.options)
        options.ClearField("min_strength")
        return options

    def _build_validation_request(self, variant_index: int) -> pb.CreateAuditRequest:
        options = self._build_base_options()
        options.save_baseline = BASELINE_NAME  # Includes the strength measurement in the quote.
        return pb.CreateAuditRequest(options=options, target=self._variants[variant_index].target, validate_only=True)

    def _compute_remaining_budget(self) -> Budget | None:
        """Subtract the audits' charges, which include requests without a response. None if a limit is reached."""
        remaining_limits = {field.name: limit for field, limit in self._budget.ListFields()}
        for variant_index, (_, charge) in self._audits.items():
            remaining_limits["max_requests"] -= charge.request_count
            remaining_limits["max_total_tokens"] -= charge.input_token_count + charge.output_token_count
            if "max_cost" in remaining_limits:
                target = self._variants[variant_index].target
                remaining_limits["max_cost"] -= (
                    budget.compute_cost(target, charge.input_token_count, charge.output_token_count) or 0
                )
        return Budget(**remaining_limits) if min(remaining_limits.values()) > 0 else None

    def _evaluate_variant(self, variant_index: int) -> VariantResult:
        variant, expectation = self._variants[variant_index], self._get_expectation(variant_index)
        result = VariantResult(
            name=variant.name, expect=expectation, status="inconclusive", reason=variant.error_message
        )
        if variant_index in self._unsupported_reasons:
            result.status, result.reason = "not_probed", self._unsupported_reasons[variant_index]
        elif variant_index not in self._audits:
            result.reason = "The run's budget or deadline was exhausted before this variant started."
        elif variant.error_message:
            # Any successful request shows that the target supports the variant, despite a later rejection.
            if variant.rejected and not self._audits[variant_index].report.usage.requests:
                result.status = "passed" if variant.rejection_passes else "not_probed"
        else:
            report = self._audits[variant_index].report
            is_strength_required = variant_index > 0 and self._request.options.HasField("min_strength")
            result.status, result.reason = _evaluate_report(
                report, expectation, is_strength_required=is_strength_required
            )
            result.verdict, result.p_value = report.verdict, report.p_value
            result.relative_strength, result.report = report.relative_strength, report
        return result


def _evaluate_report(report: Report, expectation: Expectation, *, is_strength_required: bool) -> tuple[Status, str]:
    if report.verdict == "inconclusive" and report.finished and not report.replies.outcomes.get("ok"):
        return "not_probed", report.reason
    if expectation == "informational":
        return "informational", report.reason
    if report.strong_enough is False and report.verdict != "not_detected":
        return "failed", "The watermark is weaker than --min-strength allows."
    if is_strength_required and report.verdict == expectation == "watermarked" and report.strong_enough is None:
        return "inconclusive", "A watermark was detected, but its comparison with --min-strength is inconclusive."
    return evaluate_gate(report, expectation), report.reason


def _is_blocking_result(result: VariantResult, *, is_required: bool) -> bool:
    """Return whether `result` prevents the run status `passed`.

    The status `not_probed` prevents it, unless the variant is unsupported and `is_required` is false.
    """
    is_unverified = result.status == "not_probed" and (result.report is not None or is_required)
    return result.expect != "informational" and (is_unverified or result.status in ("failed", "inconclusive"))
