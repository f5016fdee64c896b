"""The `window` test's result if it detects nothing. Each scheme that it rules out has a calibration row."""

from dataclasses import replace
from typing import NamedTuple

from markprobe_analysis.plan.codes import ReasonCode, SchemeName
from markprobe_analysis.plan.messages import describe_widths, quote_text
from markprobe_analysis.plan.sampling.choices import ChoiceSampler
from markprobe_analysis.plan.state import Reason, StageResult
from markprobe_api.results.report import SchemeBound

NAME = "window"
PRODUCTION_SCHEMES = (SchemeName.GUMBEL, SchemeName.DUAL_KEY, SchemeName.SYNTHID, SchemeName.TEXTGRAIN)
RULED_OUT_SCHEMES = (*PRODUCTION_SCHEMES, SchemeName.GREEN_LIST)
GREEN_LIST_BOUND_PREFIX = "δ ≥ 2 after temperature, γ 0.25 to 0.5, "
PRODUCTION_CONTEXT_WIDTH = 4
"""The default context width of vLLM, SGLang, TensorRT-LLM and SynthID."""
PRODUCTION_RULED_OUT_CLAUSE = "the schemes in production (Gumbel, dual key, SynthID, textGrain) are ruled out"

DILUTED_WATERMARK_BOUND = SchemeBound(
    scheme=SchemeName.DILUTED, bound="on under 40% of the tokens or responses, or at context width 1"
)

LONG_REASONING_REASON = Reason(
    ReasonCode.REASONING,
    "the model's reasoning is long enough to contain its choices without their contexts, so no number of requests can "
    "rule out a watermark; shorten the reasoning with --reasoning off or --reasoning low",
)
UNCONFIRMED_REASON = Reason(
    ReasonCode.AMBIGUOUS_EFFECT,
    "choices depend on the context suffix, but the model may derive them from it: the dependence may carry over to "
    "another spelling, or the sampler is deterministic; use sampling without a seed or cache, --reference or the key",
)


class EffectCoverage(NamedTuple):
    """The effects that the evidence has ruled out."""

    max_context_width: int
    is_wide_context_ruled_out: bool
    """Whether contexts that contain the second-last token are ruled out."""
    is_last_token_ruled_out: bool
    is_min_hash_plausible: bool
    are_green_lists_ruled_out: bool
    """Whether another test ruled out green lists. `is_last_token_ruled_out` then covers strong effects only."""


def add_bounds(result: StageResult, sampler: ChoiceSampler, coverage: EffectCoverage) -> StageResult:
    """Return `result` with the schemes that `coverage` rules out, and their exceptions."""
    ruled_out_widths = _get_ruled_out_widths(sampler, coverage)
    widths_by_scheme = dict.fromkeys(PRODUCTION_SCHEMES, ruled_out_widths)
    # textGrain skips repeated contexts, and at width 1 would be too weak for the winner-take-all test.
    widths_by_scheme[SchemeName.TEXTGRAIN] = range(max(ruled_out_widths.start, 2), ruled_out_widths.stop)
    if not coverage.are_green_lists_ruled_out:
        widths_by_scheme[SchemeName.GREEN_LIST] = ruled_out_widths
    green_list_exceptions = ["δ < 2", "other γ", "a hash of one selected token (min-hash, selfhash, skip-hash)"]
    if sampler.line_count > 1 and 1 in ruled_out_widths:
        green_list_exceptions.append("width 1 with repeated contexts skipped")
    ruled_out_bounds = []
    exception_bounds = [
        SchemeBound(scheme=SchemeName.WIDE_CONTEXT, bound=f"context width above {coverage.max_context_width}"),
        DILUTED_WATERMARK_BOUND,
    ]
    for scheme, scheme_widths in widths_by_scheme.items():
        if not scheme_widths:
            continue
        is_green_list = scheme == SchemeName.GREEN_LIST
        bound_text = GREEN_LIST_BOUND_PREFIX * is_green_list + describe_widths(scheme_widths)
        ruled_out_bounds.append(SchemeBound(scheme=scheme, bound=bound_text))
        uncovered_widths = [width for width in range(1, coverage.max_context_width + 1) if width not in scheme_widths]
        if exceptions := green_list_exceptions * is_green_list + [
            f"context width {width}" for width in uncovered_widths
        ]:
            exception_bounds.append(SchemeBound(scheme=scheme, bound=", or ".join(exceptions)))
    return replace(result, ruled_out=ruled_out_bounds, not_ruled_out=exception_bounds)


def build_final_result(result: StageResult, sampler: ChoiceSampler, coverage: EffectCoverage) -> StageResult:
    """Complete `result`, which already contains its bounds, with an outcome and a summary."""
    test_result, all_widths = result.test, range(1, coverage.max_context_width + 1)
    assert test_result
    ruled_out_widths = _get_ruled_out_widths(sampler, coverage)
    if ruled_out_widths == all_widths and not coverage.is_min_hash_plausible:
        test_result.outcome = "clear"
        scheme_list_suffix = (
            " or textGrain" if coverage.are_green_lists_ruled_out else ", textGrain or a green list with δ ≥ 2"
        )
        test_result.summary = (
            f"word choices do not depend on the last 1 to {coverage.max_context_width} tokens as they would under "
            f"Gumbel sampling, SynthID{scheme_list_suffix}"
        )
        return result
    reason = _build_inconclusive_reason(sampler, all_widths, ruled_out_widths, coverage.is_min_hash_plausible)
    test_result.summary = reason.clause
    return replace(result, reason_code=reason.code)


def _get_ruled_out_widths(sampler: ChoiceSampler, coverage: EffectCoverage) -> range:
    """Return the widths that both designs cover, since evidence against wide contexts combines the two."""
    last_token_widths, second_last_token_widths = sampler.get_covered_widths(1), sampler.get_covered_widths(2)
    if not coverage.is_wide_context_ruled_out:
        return range(0)
    min_width = (
        last_token_widths.start
        if coverage.is_last_token_ruled_out
        else max(last_token_widths.start, second_last_token_widths.start)
    )
    return range(min_width, min(last_token_widths.stop, second_last_token_widths.stop))


def _build_inconclusive_reason(
    sampler: ChoiceSampler, all_widths: range, ruled_out_widths: range, is_min_hash_plausible: bool
) -> Reason:
    is_production_width_ruled_out = min(PRODUCTION_CONTEXT_WIDTH, all_widths[-1]) in ruled_out_widths
    prefix = (
        f"{PRODUCTION_RULED_OUT_CLAUSE} at {describe_widths(ruled_out_widths)}. "
        if is_production_width_ruled_out
        else ""
    )
    if sampler.get_covered_widths(1) != all_widths or sampler.get_covered_widths(2) != all_widths[1:]:
        return Reason(
            ReasonCode.CONTEXT_NOT_COVERED,
            f"{prefix}{'The' if prefix else 'the'} target's format excludes some context widths: expected each line "
            f"as given, a space and a word, and got {quote_text(sampler.last_response_text)}; request plain text with "
            "--prompt-template",
        )
    if is_production_width_ruled_out and is_min_hash_plausible:
        return Reason(
            ReasonCode.AMBIGUOUS_EFFECT,
            f"{prefix}Choices depend on the words before the context suffix, which is consistent with both an "
            "unwatermarked model and a min-hash green list; use --reference, log-probabilities or the key",
        )
    if is_production_width_ruled_out:
        return Reason(
            ReasonCode.ONE_TOKEN_CONTEXT_NOT_RULED_OUT,
            f"{prefix}Choices depend on the last token, which is consistent with both an unwatermarked model and a "
            "green list that hashes one token; use --reference, log-probabilities or the key",
        )
    return Reason(
        ReasonCode.AMBIGUOUS_EFFECT,
        "the dependence of choices on their context is too strong to rule out a watermark, but matches no watermark "
        "signature; use a higher --temperature, --reference, log-probabilities or the key",
    )
