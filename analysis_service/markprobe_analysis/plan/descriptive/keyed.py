"""`keyed-z`: whether free-form responses are watermarked with the operator's key. It never affects the verdict."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from markprobe_analysis.methods.keyed import KeyedResult, run_keyed_test
from markprobe_analysis.methods.multiplicity import adjust_pvalue
from markprobe_analysis.plan.spec import Phase, TestSpec, TypicalCost
from markprobe_analysis.plan.state import AuditState, Stage, StageResult
from markprobe_api.results.report import TestResult
from markprobe_api.v1.audit_pb2 import ACCESS_TEXT
from markprobe_api.v1.evidence_pb2 import Keyed, KeyedScore, Sample

NAME = "keyed-z"
ROUND_SIZES = (2, 4, 10, 16, 32)
"""The number of responses before each interim analysis. α is split equally between the analyses."""
MIN_EFFECT_SIZE = 0.1
"""The effect size that the outcome `clear` rules out, in standard deviations per token.

Engine defaults give an effect size of 0.4–1 at temperature 1.
"""
MIN_TOKEN_COUNT = 50
"""A variant with fewer than `MIN_TOKEN_COUNT` scored tokens is neither detected nor ruled out."""


class VariantResult(NamedTuple):
    """One variant's scores, summed over all responses, and the result of their z-test."""

    score: KeyedScore
    keyed_result: KeyedResult


def check_key(state: AuditState) -> Stage[None]:
    """Request long responses until one variant of the watermark is detected or all are ruled out."""
    scores_by_scorer: dict[int, list[KeyedScore]] = defaultdict(list)
    for round_size in ROUND_SIZES:
        for observation in (yield [Sample(keyed=Keyed()) for _ in range(round_size)]):
            if observation.HasField("keyed"):
                scores_by_scorer[observation.keyed.tally].append(observation.keyed)
        # The scorers before and after a resume may have scored the same context, so only one scorer is used.
        scores = max(
            scores_by_scorer.values(),
            key=lambda scorer_scores: sum(score.tokens for score in scorer_scores),
            default=[],
        )
        result = evaluate_scores(scores, state.options.alpha)
        yield StageResult(NAME, result)
        if result.outcome != "unsure" and not state.options.no_early_stop:
            return


def evaluate_scores(scores: Sequence[KeyedScore], alpha: float) -> TestResult:
    """Run one interim analysis on `scores`, which has one entry per response.

    Detection splits `alpha` between the variants (Bonferroni). Ruling out needs no split, because every variant must
    be ruled out separately (an intersection-union test).
    """
    variant_totals = _sum_scores_by_variant(scores)
    variant_results = [
        VariantResult(
            variant_total,
            run_keyed_test(
                variant_total.total, variant_total.null_mean, variant_total.null_variance, variant_total.tokens
            ),
        )
        for variant_total in variant_totals
        if variant_total.tokens >= MIN_TOKEN_COUNT
    ]
    if not variant_results:
        token_count = max((variant_total.tokens for variant_total in variant_totals), default=0)
        summary = f"the responses had {token_count} tokens with distinct contexts; the test requires {MIN_TOKEN_COUNT}"
        return TestResult(name=NAME, summary=summary, details={"tokens": token_count})

    score, keyed_result = min(
        variant_results,
        key=lambda variant_result: (variant_result.keyed_result.pvalue, -variant_result.keyed_result.statistic),
    )
    p_value = adjust_pvalue(keyed_result.pvalue * len(ROUND_SIZES), len(variant_totals))
    result = TestResult(name=NAME, statistic=keyed_result.statistic, p_value=p_value)
    result.details = {
        "tokens": score.tokens,
        "mean": score.total / score.tokens,
        "null_mean": score.null_mean / score.tokens,
        "effect": keyed_result.effect_size,
    }
    if variant_names := list(
        dict.fromkeys(variant_total.variant for variant_total in variant_totals if variant_total.variant)
    ):
        result.details["variants"] = ", ".join(variant_names)
    statistics_text = f"z = {keyed_result.statistic:.1f} over {score.tokens:,} tokens"

    if p_value <= alpha:
        result.details |= {name: value for name in ("variant", "device") if (value := getattr(score, name))}
        statistics_text = f"{score.variant}, {statistics_text}" if score.variant else statistics_text
        result.outcome, result.summary = "found", f"the responses are watermarked with this key ({statistics_text})"
        return result

    if len(variant_names) > 1:
        statistics_text = f"best match of {len(variant_names)} implementations: {statistics_text}"
    effect_size_bounds = [
        variant_result.keyed_result.compute_effect_size_bound(alpha / len(ROUND_SIZES))
        for variant_result in variant_results
    ]
    if len(variant_results) == len(variant_totals) and all(bound < MIN_EFFECT_SIZE for bound in effect_size_bounds):
        result.outcome, result.summary = "clear", f"the responses are not watermarked with this key ({statistics_text})"
    else:
        result.summary = f"this key's watermark was neither detected nor ruled out ({statistics_text})"
    if len(devices := {variant_total.device for variant_total in variant_totals if variant_total.device}) == 1:
        result.details["device"] = device = devices.pop()
        result.summary += f", checked on {device}; the same key gives another watermark on another device type"
    return result


def _sum_scores_by_variant(scores: Sequence[KeyedScore]) -> list[KeyedScore]:
    """Sum over responses. Variants are matched by index, since an implementation may be scored with several keys."""
    variant_totals: dict[int, KeyedScore] = {}
    for response_score in scores:
        for index, score in enumerate([response_score, *response_score.other_variants]):
            variant_total = variant_totals.setdefault(index, KeyedScore(variant=score.variant, device=score.device))
            if score.null_mean > 0 and score.null_variance > 0:
                variant_total.total += score.total
                variant_total.null_mean += score.null_mean
                variant_total.null_variance += score.null_variance
                variant_total.tokens += score.tokens
    return list(variant_totals.values())


SPEC = TestSpec(
    name=NAME,
    description="the watermark of the operator's key",
    method=(
        "scores free-form responses with the operator's key, and compares the score with its distribution in "
        "unwatermarked text"
    ),
    access=ACCESS_TEXT,
    stages={Phase.AFTER_VERDICT: check_key},
    cost=TypicalCost(16, 300),
    requires_key=True,
)
