"""The strength of a watermark that affects word choices."""

import math
from collections.abc import Sequence

from markprobe_analysis.methods.intervals import estimate_clustered_mean
from markprobe_analysis.plan.codes import Measure
from markprobe_analysis.plan.sampling.choices import ChoiceSampler
from markprobe_analysis.plan.sampling.groups import (
    ContextGroup,
    build_requests,
    create_group,
    estimate_agreements,
    sample_group_choices,
)
from markprobe_analysis.plan.state import AuditState, Stage, StageResult
from markprobe_analysis.plan.text_parameters import GROUPS, STRENGTH
from markprobe_api.results.report import Estimate

MEASURES_BY_POSITION = {1: Measure.LAST_TOKEN_EFFECT, 2: Measure.SECOND_LAST_TOKEN_EFFECT}
"""The key is the position of the varied token."""


def estimate_strength(clusters: Sequence[Sequence[ContextGroup]], position: int) -> Estimate | None:
    """Return the fraction of choices that the context determines, from independent clusters of groups.

    Two choices agree through their context when both are determined, so this is the square root of the excess
    agreement. It is proportional to the fraction of watermarked responses.
    """
    excess_agreements = [
        [agreement.within_context - agreement.between_contexts for agreement in estimate_agreements(groups)]
        for groups in clusters
    ]
    if not (mean := estimate_clustered_mean(excess_agreements)):
        return None
    value, low, high = (math.sqrt(min(max(statistic, 0), 1)) for statistic in (mean.value, mean.low, mean.high))
    return Estimate(value=value, low=low, high=high, measure=MEASURES_BY_POSITION[position])


def can_measure_from_choices(state: AuditState) -> bool:
    """Return whether any choices were sampled, and no test has reported a fixed sequence, δ or σ."""
    scheme, strength = state.get_progress().scheme, state.get_progress().strength
    is_measured = (scheme and scheme.family == "fixed_sequence") or (
        strength and strength.measure in (Measure.DELTA, Measure.SIGMA)
    )
    return bool(state.get_instance(ChoiceSampler).choice_count) and not is_measured


def measure_strength(state: AuditState) -> Stage[None]:
    """Measure strength on new choices, since early stopping biases an estimate from the earlier choices upwards.

    This runs with `save_baseline` or a watermarked `baseline`, and with `no_early_stop` until the request limit.
    """
    if not can_measure_from_choices(state):
        return
    options, baseline, sampler = state.options, state.baseline, state.get_instance(ChoiceSampler)
    sampler.should_request_logprobs = False
    previous_strength = (baseline and baseline.strength) or state.get_progress().strength
    position = 2 if previous_strength and previous_strength.measure == MEASURES_BY_POSITION[2] else 1
    is_measurement_required = (state.is_detected and options.save_baseline) or (
        baseline and baseline.verdict == "watermarked"
    )
    min_choice_count = sampler.choice_count + STRENGTH.min_choice_count if is_measurement_required else 0
    min_sample_count = state.sample_count + STRENGTH.min_request_count if is_measurement_required else 0
    request_limit = options.budget.max_requests
    max_sample_count = (
        request_limit if 0 < request_limit <= STRENGTH.max_request_limit else STRENGTH.default_request_count
    )

    # The groups of a round share its responses, and a watermark may be enabled or disabled per response.
    groups_by_round: list[list[ContextGroup]] = []
    while True:
        group_count = min(max(sampler.line_count, GROUPS.min_group_count), STRENGTH.max_line_count)
        request_count = STRENGTH.choices_per_group * math.ceil(group_count / sampler.line_count)
        has_min_samples = sampler.choice_count >= min_choice_count and state.sample_count >= min_sample_count
        if has_min_samples and not (options.no_early_stop and state.sample_count + request_count <= max_sample_count):
            return
        base_template_id = sampler.draw_base_template_id()
        groups_by_round.append(
            [create_group(sampler, category, base_template_id, position) for category in range(group_count)]
        )
        yield from sample_group_choices(
            sampler, groups_by_round[-1], build_requests(sampler, groups_by_round[-1], request_count)
        )
        if strength := estimate_strength(groups_by_round, position):
            yield StageResult("strength", strength=strength)
