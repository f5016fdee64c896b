"""`diversity`: the collision test for watermarks that read their noise from a fixed sequence."""

from collections import Counter
from itertools import pairwise

from markprobe_analysis.methods.collisions import ASSUMPTIONS, CollisionProcess
from markprobe_analysis.plan.codes import ReasonCode, SchemeName
from markprobe_analysis.plan.messages import describe_mismatch
from markprobe_analysis.plan.parameters import DIVERSITY
from markprobe_analysis.plan.sequential import SequentialTest
from markprobe_analysis.plan.spec import Phase, TestSpec, TypicalCost
from markprobe_analysis.plan.state import AuditState, Reason, Stage, StageResult, build_inconclusive_result
from markprobe_api.results.report import Scheme, SchemeBound
from markprobe_api.v1.audit_pb2 import ACCESS_TEXT
from markprobe_api.v1.evidence_pb2 import OUTCOME_OK, Observation, Openings, Sample

NAME = "diversity"
RULED_OUT_BOUND = SchemeBound(
    scheme=SchemeName.FIXED_SEQUENCE, bound=f"Gumbel sampling, key length up to {DIVERSITY.max_key_length}"
)
NOT_RULED_OUT_BOUND = SchemeBound(scheme=SchemeName.FIXED_SEQUENCE, bound="inverse-transform sampling, or a longer key")
"""Under inverse-transform sampling, the small logit change that a nonce causes can change the sampled token."""


def detect_fixed_sequence(state: AuditState) -> Stage[StageResult]:
    """Request word lists, each with a unique nonce, until a fixed sequence is detected or ruled out."""
    collision_process, sequential_test = CollisionProcess(), SequentialTest(state, NAME)
    response_counts: Counter[tuple[str, ...]] = Counter()
    initial_nonce = state.create_rng(NAME).randrange(10_000, 90_000)
    # Fewer than `min_response_count` responses cannot reach a threshold, so the initial round has that size.
    request_counts = range(DIVERSITY.min_response_count, DIVERSITY.max_response_count + 1, DIVERSITY.round_size)
    for previous_request_count, request_count in pairwise([0, *request_counts]):
        nonces = range(initial_nonce + previous_request_count, initial_nonce + request_count)
        observations = yield [Sample(openings=Openings(nonce=nonce)) for nonce in nonces]
        for words in (tuple(observation.words) for observation in observations if observation.outcome == OUTCOME_OK):
            collision_process.observe_response(words)
            response_counts[words] += 1
        test_result = sequential_test.update_result([collision_process.e_process])
        test_result.details.update(
            varied=collision_process.informative_response_count,
            twins=collision_process.collision_count,
            repeats=collision_process.repeated_collision_count,
        )
        if test_result.outcome == "found":
            test_result.summary = (
                f"{collision_process.collision_count} pairs of responses were identical, as under a fixed sequence"
            )
            return StageResult(NAME, test_result, scheme=Scheme(family="fixed_sequence"))
        if _is_fixed_sequence_ruled_out(collision_process):
            test_result.outcome = "clear"
            test_result.summary = (
                f"responses do not repeat as under a fixed sequence of up to {DIVERSITY.max_key_length} keys"
            )
            return StageResult(NAME, test_result, ruled_out=[RULED_OUT_BOUND], not_ruled_out=[NOT_RULED_OUT_BOUND])
        if collision_process.informative_response_count < request_count / 4:
            break
        yield StageResult(NAME, test_result)
    reason = _diagnose_responses(
        response_counts, collision_process.informative_response_count, request_count, observations[-1]
    )
    return build_inconclusive_result(test_result, reason)


def _is_fixed_sequence_ruled_out(collision_process: CollisionProcess) -> bool:
    excess_pair_count = (
        collision_process.compute_expected_pair_count(DIVERSITY.max_key_length) - DIVERSITY.min_expected_pair_count
    )
    collision_count = collision_process.collision_count + collision_process.repeated_collision_count
    has_min_response_count = collision_process.informative_response_count >= DIVERSITY.min_response_count
    return has_min_response_count and collision_count <= excess_pair_count / DIVERSITY.expected_pairs_per_collision


def _diagnose_responses(
    response_counts: Counter[tuple[str, ...]],
    informative_response_count: int,
    request_count: int,
    last_observation: Observation,
) -> Reason:
    """Return the measured cause of an inconclusive result."""
    min_word_count, distinct_response_count = ASSUMPTIONS.collision_word_count, len(response_counts)
    usable_response_count = sum(len(set(words)) >= min_word_count for words in response_counts.elements())
    if usable_response_count < request_count / 2:
        return Reason(
            ReasonCode.UNUSABLE_RESPONSES,
            f"only {usable_response_count} of {request_count} responses were lists of at least {min_word_count} "
            f"distinct words, and {describe_mismatch(last_observation)}",
        )
    if informative_response_count >= request_count / 2:
        return Reason(
            ReasonCode.AMBIGUOUS_EFFECT,
            "too few distinct responses were repeated to distinguish a fixed sequence from memorization",
        )
    if distinct_response_count < response_counts.total() / 4:
        return Reason(
            ReasonCode.DETERMINISTIC_RESPONSES,
            f"only {distinct_response_count} of {response_counts.total()} responses were distinct, from greedy "
            "decoding, a pinned seed, a response cache or too little entropy; audit the target with sampling enabled "
            "and no seed",
        )
    return Reason(
        ReasonCode.LOW_ENTROPY,
        f"{distinct_response_count} of {response_counts.total()} responses were distinct, but they used too few "
        "different words to detect a fixed sequence; audit the target at a higher --temperature",
    )


SPEC = TestSpec(
    name=NAME,
    description="a watermark that reads its noise from a fixed sequence",
    method=(
        "repeats an open-ended prompt and counts identical responses. A watermark with a fixed key sequence allows"
        " only a limited number of distinct responses"
    ),
    access=ACCESS_TEXT,
    stages={Phase.SLOW: detect_fixed_sequence},
    cost=TypicalCost(70, 100),
    alpha_weight=1,
    ruled_out_schemes=(SchemeName.FIXED_SEQUENCE,),
)
