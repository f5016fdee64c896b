"""`unigram`: one green list for every context, which cancels in every test that compares two contexts."""

import numpy as np
from numpy.typing import NDArray

from markprobe_analysis.methods.amplify import amplify_shared_bias
from markprobe_analysis.methods.dip import compute_dip_bound
from markprobe_analysis.methods.green_list import find_min_fixed_delta, fit_fixed_list
from markprobe_analysis.methods.multiplicity import adjust_pvalue
from markprobe_analysis.plan.codes import ReasonCode, SchemeName
from markprobe_analysis.plan.parameters import LOGITS, UNIGRAM
from markprobe_analysis.plan.sampling import logits as sampling
from markprobe_analysis.plan.spec import Phase, TestSpec, TypicalCost
from markprobe_analysis.plan.state import AuditState, Reason, Stage, StageResult, build_inconclusive_result
from markprobe_api.results.report import SchemeBound, TestResult
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS
from markprobe_api.v1.evidence_pb2 import Logits

NAME = "unigram"
HINT_CLAUSE = f"check the key with --key-file, or choose --tests without {NAME}"


def detect_fixed_list(state: AuditState) -> Stage[StageResult]:
    """Analyze the logits after unrelated text fragments, and request more if the result is inconclusive."""
    result = StageResult(NAME, TestResult(name=NAME, summary="the test for a fixed green list did not finish"))
    vectors: list[NDArray[np.float32]] = []
    next_fragment_index = 0
    for _ in range(UNIGRAM.analysis_count):
        yield result
        for _ in range(UNIGRAM.rounds_per_analysis):
            requests = [Logits(fragment_index=next_fragment_index + offset) for offset in range(LOGITS.max_round_size)]
            next_fragment_index += len(requests)
            responses = yield from sampling.request_logits(requests)
            vectors += [sampling.subsample_vocabulary(logits) for logits in responses if logits is not None]
        result = _analyze_vectors(vectors, state.test_alphas[NAME] / UNIGRAM.analysis_count, state.options.seed)
        if result.outcome != "unsure" or result.reason_code == ReasonCode.PARTIAL_VOCABULARY:
            break
    return result


def _analyze_vectors(vectors: list[NDArray[np.float32]], test_alpha: float, seed: int) -> StageResult:
    test_result = TestResult(name=NAME)
    residuals = amplify_shared_bias(vectors, seed) if vectors else None
    if residuals is None:
        return build_inconclusive_result(test_result, sampling.INSUFFICIENT_TOKENS_REASON)
    dip_result = compute_dip_bound(residuals.values)
    test_result.statistic, test_result.p_value = (
        dip_result.statistic,
        adjust_pvalue(dip_result.pvalue, UNIGRAM.analysis_count),
    )
    test_result.details["histogram"] = sampling.serialize_histogram(residuals.values)
    if dip_result.pvalue <= test_alpha and (fit := fit_fixed_list(residuals)):
        result = sampling.build_green_list_result(test_result, residuals, fit)
        test_result.summary += ", the same after every context"
        return sampling.add_context_width(result, 0)
    if not sampling.has_full_vocabulary(residuals):
        test_result.p_value = None
        return build_inconclusive_result(test_result, sampling.BANNED_TOKENS_REASON)
    if dip_result.pvalue <= test_alpha:
        test_result.p_value = None
        clause = f"a fixed green list is not ruled out, since the tokens form clusters; {HINT_CLAUSE}"
        return build_inconclusive_result(test_result, Reason(ReasonCode.CLUSTERED_LOGITS, clause))
    test_result.details["least_delta"] = min_delta = find_min_fixed_delta(residuals, test_alpha, seed)
    if min_delta is None or min_delta > LOGITS.required_delta:
        clause = f"a fixed green list with δ = {LOGITS.required_delta} is not ruled out on these logits; {HINT_CLAUSE}"
        return build_inconclusive_result(test_result, Reason(ReasonCode.NOISY_LOGITS, clause))
    test_result.outcome, test_result.summary = "clear", f"no fixed list of half the tokens has δ ≥ {min_delta:g}"
    return StageResult(
        NAME, test_result, ruled_out=[SchemeBound(scheme=SchemeName.UNIGRAM, bound=f"δ ≥ {min_delta:g}, γ = 0.5")]
    )


SPEC = TestSpec(
    name=NAME,
    description="one green list that is the same after every context",
    method=(
        "reads the logits after many prompts and removes the part that depends on the prompt. A fixed green list "
        "splits the remainder into two groups"
    ),
    access=ACCESS_LOGITS,
    stages={Phase.MEDIUM: detect_fixed_list},
    cost=TypicalCost(UNIGRAM.rounds_per_analysis * LOGITS.max_round_size, 4),
    alpha_weight=0.5,
    ruled_out_schemes=(SchemeName.UNIGRAM,),
)
