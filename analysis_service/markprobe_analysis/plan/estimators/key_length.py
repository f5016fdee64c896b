"""The key length of a fixed-sequence watermark."""

from collections import Counter

from markprobe_analysis.methods.collisions import estimate_key_length
from markprobe_analysis.plan.codes import Measure
from markprobe_analysis.plan.parameters import DIVERSITY
from markprobe_analysis.plan.state import AuditState, Stage, StageResult
from markprobe_api.results.report import Estimate
from markprobe_api.v1.evidence_pb2 import OUTCOME_OK, Openings, Sample


def measure_key_length(state: AuditState) -> Stage[StageResult | None]:
    """Estimate the number of distinct responses to one prompt, which equals the key length."""
    scheme, result = state.get_progress().scheme, None
    if not scheme or scheme.family != "fixed_sequence" or state.options.verdict_only:
        return None
    response_counts: Counter[tuple[str, ...]] = Counter()
    for _ in range(DIVERSITY.max_estimation_round_count):
        observations = yield [Sample(openings=Openings(nonce=1)) for _ in range(DIVERSITY.estimation_round_size)]
        response_counts.update(
            tuple(observation.words) for observation in observations if observation.outcome == OUTCOME_OK
        )
        if len(response_counts) < DIVERSITY.min_distinct_response_count:
            break
        if fit := estimate_key_length(response_counts.total(), len(response_counts)):
            low, high = fit.interval
            measure = Measure.RESPONSE_COLLISION_PROBABILITY
            result = StageResult(
                "key-length",
                scheme=scheme.model_copy(update={"key_length": fit.estimate, "key_length_interval": fit.interval}),
                diversity_loss=Estimate(value=1 / fit.estimate, low=1 / high, high=1 / low, measure=measure),
            )
            if high < DIVERSITY.max_interval_ratio * low:
                break
            yield result
    return result
