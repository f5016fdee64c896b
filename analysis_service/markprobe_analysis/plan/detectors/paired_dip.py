"""`paired-dip`: detects a context-dependent bias, such as a green list, in the logits after two suffixes."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from markprobe_analysis.methods.amplify import LogitResiduals, amplify_pair, run_three_mode_test
from markprobe_analysis.methods.green_list import GreenListResult, find_min_paired_delta, fit_paired_lists
from markprobe_analysis.methods.intervals import scale_estimate_by_proportion
from markprobe_analysis.methods.nugget import run_nugget_test, select_token_pairs
from markprobe_analysis.plan.codes import Measure, ReasonCode, SchemeName
from markprobe_analysis.plan.messages import describe_widths
from markprobe_analysis.plan.parameters import LOGITS, PAIRED_DIP
from markprobe_analysis.plan.sampling import logits as sampling
from markprobe_analysis.plan.spec import Phase, TestSpec, TypicalCost
from markprobe_analysis.plan.state import AuditState, Reason, Stage, StageResult, build_inconclusive_result
from markprobe_api.probe_design import FINAL_WORD_IDS, LETTER_WORD_IDS, PREFIX_COUNT, STEM_WORD_IDS
from markprobe_api.results.report import Estimate, Scheme, SchemeBound, TestResult
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS
from markprobe_api.v1.evidence_pb2 import Logits

NAME = "paired-dip"

PADDINGS = ((), *((word_id,) * count for count in (1, 2) for word_id in reversed(FINAL_WORD_IDS)))
"""Word IDs inserted round-robin before the suffix. Their effect correlates with the final word's, and can cancel it."""

REQUESTS_FAILED_REASON = Reason(ReasonCode.REQUESTS_FAILED, "the requests for logits failed; check the server's log")
CLUSTERED_LOGITS_REASON = Reason(
    ReasonCode.CLUSTERED_LOGITS, "the logits form clusters that are inconsistent with a green list; use --access text"
)
_NOISE_CLAUSE = f"the logits vary too much between prompts to rule out a green list with δ = {LOGITS.required_delta}"
NOISY_LOGITS_REASON = Reason(
    ReasonCode.NOISY_LOGITS,
    f"{_NOISE_CLAUSE}, because of noise, another kind of bias or the model itself; use --access text",
)
NOISY_ROUNDED_LOGITS_REASON = Reason(
    ReasonCode.NOISY_LOGITS, f"{_NOISE_CLAUSE}, and they are rounded; serve them in float32, or use --access text"
)


@dataclass
class SuffixPair:
    """Two suffixes, as word IDs, and the logits after each with the same prefixes."""

    suffixes: tuple[list[int], list[int]]
    prefix_indices: list[int]
    requested_prefix_count: int = 0
    vectors: tuple[list[NDArray[np.float32]], list[NDArray[np.float32]]] = field(default_factory=lambda: ([], []))
    reference_index: int = 0
    """The index into `prefix_indices` that produced the first vector of each suffix."""

    def build_request(self, index: int, suffix: Sequence[int]) -> Logits:
        """Return the request for `suffix` after the prefix `prefix_indices[index]`."""
        word_ids = [*PADDINGS[index % len(PADDINGS)], *suffix]
        return Logits(prefix=self.prefix_indices[index], suffix_word_ids=word_ids)

    def sample_residuals(self, prefix_count: int, seed: int) -> Stage[LogitResiduals | None]:
        """Request logits until `prefix_count` prefixes have been requested, and combine all received vectors."""
        while (start_index := self.requested_prefix_count) < prefix_count:
            indices = range(start_index, min(prefix_count, start_index + LOGITS.max_round_size // 2))
            responses = yield from sampling.request_logits(
                self.build_request(index, suffix) for index in indices for suffix in self.suffixes
            )
            self.requested_prefix_count += len(indices)
            for index, first_logits, second_logits in zip(indices, responses[::2], responses[1::2], strict=True):
                if first_logits is not None and second_logits is not None:
                    self.reference_index = self.reference_index if self.vectors[0] else index
                    self.vectors[0].append(sampling.subsample_vocabulary(first_logits))
                    self.vectors[1].append(sampling.subsample_vocabulary(second_logits))
        return amplify_pair(*self.vectors, seed) if self.vectors[0] else None

    def has_same_green_list(self, fit: GreenListResult, suffix_index: int, logits: NDArray[np.float32]) -> bool:
        """Return whether `logits` have the green list of the reference vector of the suffix at `suffix_index`."""
        return fit.has_same_green_list(
            suffix_index, self.vectors[suffix_index][0], sampling.subsample_vocabulary(logits)
        )


def detect_logit_bias(state: AuditState) -> Stage[StageResult]:
    """Test for a green list at sample sizes that are fixed in advance, and then for any other keyed bias."""
    suffix_pairs = _create_pairs(state.options.max_window, state.create_rng(NAME))
    alpha_fraction = (1 - PAIRED_DIP.nugget_alpha_fraction) / len(PAIRED_DIP.interim_analyses)
    test_alpha = state.test_alphas[NAME] * alpha_fraction
    test_result = TestResult(name=NAME, summary="the test of logits did not finish", details={"looks": []})
    residuals_by_pair = {}
    for pair_name, prefix_count in PAIRED_DIP.interim_analyses:
        yield StageResult(NAME, test_result)
        residuals = yield from suffix_pairs[pair_name].sample_residuals(prefix_count, state.options.seed)
        if not suffix_pairs[pair_name].vectors[0]:
            continue
        if residuals is None:
            return build_inconclusive_result(test_result, sampling.INSUFFICIENT_TOKENS_REASON)
        residuals_by_pair[pair_name] = residuals
        dip_result = run_three_mode_test(residuals.values)
        fit = fit_paired_lists(residuals) if dip_result.pvalue <= test_alpha else None
        # Significant modes that do not fit a green list are not evidence of a watermark.
        pvalue = min(dip_result.pvalue / alpha_fraction, 1.0) if fit or dip_result.pvalue > test_alpha else 1.0
        query_count = 2 * sum(suffix_pair.requested_prefix_count for suffix_pair in suffix_pairs.values())
        analysis_details = {
            "queries": query_count,
            "endings": pair_name,
            "dip": dip_result.statistic,
            "p_value": pvalue,
        }
        test_result.details["looks"].append(analysis_details)
        test_result.details["histogram"] = sampling.serialize_histogram(residuals_by_pair.get("near", residuals).values)
        if test_result.p_value is None or pvalue < test_result.p_value:
            test_result.statistic, test_result.p_value = dip_result.statistic, pvalue
        if fit:
            test_result.details["endings"] = pair_name
            prefix_counts = [count for name, count in PAIRED_DIP.interim_analyses if name == pair_name]
            return (
                yield from _measure_green_list(
                    state, test_result, suffix_pairs[pair_name], residuals, fit, prefix_counts
                )
            )
    if len(residuals_by_pair) < len(suffix_pairs):
        return build_inconclusive_result(test_result, REQUESTS_FAILED_REASON)
    if not all(map(sampling.has_full_vocabulary, residuals_by_pair.values())):
        return build_inconclusive_result(test_result, sampling.BANNED_TOKENS_REASON)
    return _detect_nugget(state, test_result, suffix_pairs) or _bound_delta(
        state, test_result, residuals_by_pair, test_alpha
    )


def _create_pairs(context_width: int, rng: random.Random) -> dict[str, SuffixPair]:
    """Return two pairs of suffixes with at least `context_width` tokens, so that the prefix is never hashed.

    The near suffixes differ only in the last token, which minimizes the natural difference. The far suffixes share
    no token, for hashes that select one token of the context, such as the minimum or the first.
    """
    stem = [*rng.choices(LETTER_WORD_IDS, k=max(context_width - 1 - len(STEM_WORD_IDS), 0)), *STEM_WORD_IDS]
    far_stems = [rng.choices(LETTER_WORD_IDS[offset::2], k=len(stem)) for offset in (0, 1)]
    return {
        name: SuffixPair(
            ([*first_stem, FINAL_WORD_IDS[0]], [*second_stem, FINAL_WORD_IDS[1]]),
            rng.sample(range(PREFIX_COUNT), PREFIX_COUNT),
        )
        for name, (first_stem, second_stem) in {"near": [stem, stem], "far": far_stems}.items()
    }


def _detect_nugget(
    state: AuditState, test_result: TestResult, suffix_pairs: Mapping[str, SuffixPair]
) -> StageResult | None:
    """Test the received logits for a keyed bias with any distribution. Returns None if none is detected."""
    token_pairs = select_token_pairs([suffix_pair.vectors for suffix_pair in suffix_pairs.values()], state.options.seed)
    if token_pairs is None:
        return None
    for pair_name, suffix_pair in suffix_pairs.items():
        nugget_result = run_nugget_test(suffix_pair.vectors, token_pairs)
        pvalue = min(nugget_result.pvalue * len(suffix_pairs) / PAIRED_DIP.nugget_alpha_fraction, 1.0)
        test_result.details.setdefault("nugget_tests", []).append(
            {
                "endings": pair_name,
                "exceedance": nugget_result.exceedance,
                "control_exceedance": token_pairs.control_exceedance,
                "sign_agreement": nugget_result.sign_agreement,
                "p_value": pvalue,
            }
        )
        if test_result.p_value is None or pvalue < test_result.p_value:
            test_result.statistic, test_result.p_value = nugget_result.exceedance, pvalue
        if pvalue <= state.test_alphas[NAME]:
            test_result.outcome = "found"
            test_result.summary = (
                f"the logits contain a keyed bias, with a standard deviation of {nugget_result.sigma:.2f}"
            )
            test_result.details.update(endings=pair_name, sigma=nugget_result.sigma)
            low, high = nugget_result.sigma_interval
            strength = Estimate(value=nugget_result.sigma, low=low, high=high, measure=Measure.SIGMA)
            return StageResult(NAME, test_result, scheme=Scheme(family="unknown"), strength=strength)
    return None


def _bound_delta(
    state: AuditState, test_result: TestResult, residuals_by_pair: Mapping[str, LogitResiduals], test_alpha: float
) -> StageResult:
    """Report the smallest δ that is ruled out, which depends on the natural differences that remain."""
    if any(run_three_mode_test(residuals.values).pvalue <= test_alpha for residuals in residuals_by_pair.values()):
        return build_inconclusive_result(test_result, CLUSTERED_LOGITS_REASON)
    near_delta, far_delta = (
        find_min_paired_delta(residuals_by_pair[name], test_alpha, state.options.seed) for name in ("near", "far")
    )
    if near_delta is None or near_delta > LOGITS.required_delta:
        is_rounded = residuals_by_pair["near"].rounding_step > 0
        return build_inconclusive_result(
            test_result, NOISY_ROUNDED_LOGITS_REASON if is_rounded else NOISY_LOGITS_REASON
        )
    width_description = describe_widths(range(1, state.options.max_window + 1))
    test_result.details.update(least_delta=near_delta, least_delta_min_hash=far_delta)
    min_hash_clause = f"δ ≥ {far_delta:g} for min-hash" if far_delta else "except min-hash"
    test_result.outcome = "clear"
    test_result.summary = (
        f"the logits contain no green list with δ ≥ {near_delta:g} ({min_hash_clause}) and {width_description}, "
        "though a bias on only the top tokens is not ruled out"
    )
    deltas = {SchemeName.GREEN_LIST: near_delta, SchemeName.MIN_HASH_GREEN_LIST: far_delta}
    return StageResult(
        NAME,
        test_result,
        ruled_out=[
            SchemeBound(scheme=name, bound=f"δ ≥ {delta:g}, {width_description}")
            for name, delta in deltas.items()
            if delta
        ],
        not_ruled_out=[SchemeBound(scheme=SchemeName.GREEN_LIST, bound="a bias on only the top tokens")],
    )


def _measure_green_list(
    state: AuditState,
    test_result: TestResult,
    suffix_pair: SuffixPair,
    residuals: LogitResiduals,
    fit: GreenListResult,
    prefix_counts: Sequence[int],
) -> Stage[StageResult]:
    """Add prefixes until `_is_precise(fit)` is true, and then estimate the dilution and the context width."""
    result = sampling.build_green_list_result(test_result, residuals, fit)
    for prefix_count in prefix_counts:
        if prefix_count <= suffix_pair.requested_prefix_count or (_is_precise(fit) and not state.options.no_early_stop):
            continue
        yield result
        new_residuals = yield from suffix_pair.sample_residuals(prefix_count, state.options.seed)
        # If the context is wider than the suffixes, more prefixes reduce the separation of the modes.
        if not new_residuals or run_three_mode_test(new_residuals.values).pvalue > (test_result.p_value or 0):
            continue
        new_fit = fit_paired_lists(new_residuals)
        if new_fit and np.ptp(new_fit.delta_interval) < np.ptp(fit.delta_interval):
            fit, result = new_fit, sampling.build_green_list_result(test_result, new_residuals, new_fit)
    yield result
    if result.strength and (state.baseline or state.options.save_baseline):
        match_count, response_count = yield from _count_watermarked_responses(suffix_pair, fit)
        if match_count < response_count:
            scaled_strength = scale_estimate_by_proportion(result.strength, match_count, response_count)
            test_result.summary += f", but only in {match_count} of {response_count} responses"
            result = replace(result, strength=result.strength.model_copy(update=scaled_strength._asdict()))
            yield result
    if not state.options.verdict_only and (
        width := (yield from _find_context_width(suffix_pair, fit, state.options.max_window))
    ):
        return sampling.add_context_width(result, width)
    return result


def _count_watermarked_responses(suffix_pair: SuffixPair, fit: GreenListResult) -> Stage[tuple[int, int]]:
    """Repeat one request, and return the count of responses with the green list and the total response count."""
    match_flags = []
    for _ in range(PAIRED_DIP.dilution_query_count):
        # One request per round, because a whole batch might be routed to one replica.
        (logits,) = yield from sampling.request_logits(
            [suffix_pair.build_request(suffix_pair.reference_index, suffix_pair.suffixes[0])]
        )
        if logits is not None:
            match_flags.append(suffix_pair.has_same_green_list(fit, 0, logits))
    return sum(match_flags), len(match_flags)


def _is_precise(fit: GreenListResult) -> bool:
    return bool(
        np.ptp(fit.delta_interval) <= PAIRED_DIP.max_relative_delta_width * fit.delta
        and np.ptp(fit.gamma_interval) <= PAIRED_DIP.max_gamma_width
    )


def _find_context_width(suffix_pair: SuffixPair, fit: GreenListResult, max_width: int) -> Stage[int | None]:
    """Return the minimum number of final tokens that preserve both green lists after any preceding letter.

    Under min-hash only some letters change a list. Those letters are tested first at the next width.
    """
    all_trials = [(suffix_index, letter_id) for letter_id in LETTER_WORD_IDS for suffix_index in (0, 1)]
    priority_trials, midpoint_index = all_trials[:2], len(all_trials) // 2
    for width in range(1, max_width + 1):
        for trials in (priority_trials, all_trials[:midpoint_index], all_trials[midpoint_index:]):
            suffixes = [
                [letter_id] * (max_width + 1 - width) + suffix_pair.suffixes[index][-width:]
                for index, letter_id in trials
            ]
            responses = yield from sampling.request_logits(
                suffix_pair.build_request(suffix_pair.reference_index, suffix) for suffix in suffixes
            )
            changed_trials = []
            for (suffix_index, letter_id), logits in zip(trials, responses, strict=True):
                if logits is None:
                    return None
                if not suffix_pair.has_same_green_list(fit, suffix_index, logits):
                    changed_trials.append((suffix_index, letter_id))
            if changed_trials:
                priority_trials = changed_trials[:2]
                break
        else:
            return width
    return None


SPEC = TestSpec(
    name=NAME,
    description="a green list that depends on the context, with its δ, γ and context width, or another logit bias",
    method=(
        "reads the logits after pairs of prompts that differ only in their last words. A green list shifts some "
        "tokens by a constant, which splits the differences into separate peaks. Any other keyed bias "
        "shifts similar tokens by unrelated amounts, which repeat after other prompts"
    ),
    access=ACCESS_LOGITS,
    stages={Phase.FAST: detect_logit_bias},
    cost=TypicalCost(160, 40),
    alpha_weight=1,
    ruled_out_schemes=(SchemeName.GREEN_LIST, SchemeName.MIN_HASH_GREEN_LIST),
)
