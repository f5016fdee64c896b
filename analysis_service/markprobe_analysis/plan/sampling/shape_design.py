"""Samples the word counts that test whether the last token's bias is a green-list mixture."""

import math

import numpy as np

from markprobe_analysis.methods.bias_shape import (
    DELTAS,
    MISSING_COUNT,
    GreenListFit,
    ShapeLikelihoods,
    compute_detection_evidence,
    compute_shape_likelihoods,
    fit_green_list,
)
from markprobe_analysis.plan.sampling.choices import ChoiceSampler
from markprobe_analysis.plan.sampling.groups import ContextGroup, estimate_between_agreement, sample_group_choices
from markprobe_analysis.plan.state import AuditState, Stage
from markprobe_analysis.plan.text_parameters import BIAS_SHAPE, GROUPS
from markprobe_api.probe_design import CATEGORY_COUNT, CONTAINER_COUNT, CONTEXT_SUFFIX_LETTERS
from markprobe_api.results.report import Scheme


class ShapeDesign:
    """Samples one set of groups at a time, and evaluates it at each of `BIAS_SHAPE.analysis_choice_counts`."""

    def __init__(self, state: AuditState) -> None:
        self.groups: list[ContextGroup] = []
        self.fit: GreenListFit | None = None
        self.choice_count = 0
        self._sampler = state.get_instance(ChoiceSampler)
        self._likelihoods: dict[int, ShapeLikelihoods] = {}
        """The key is an index into `groups`."""
        self._active_groups: list[ContextGroup] = []
        self._analysis_index = 0

    @property
    def required_choice_count(self) -> int:
        """The number of additional choices that the next analysis requires."""
        if not self._analysis_index:
            return BIAS_SHAPE.analysis_choice_counts[0] * self._group_count
        sampled_choice_count = sum(len(group.choices) for group in self._active_groups)
        return BIAS_SHAPE.analysis_choice_counts[self._analysis_index] * len(self._active_groups) - sampled_choice_count

    @property
    def _group_count(self) -> int:
        return math.ceil(self._sampler.line_count / BIAS_SHAPE.lines_per_group)

    def run_analysis(self) -> Stage[None]:
        """Sample up to the next analysis, and update `fit`. `fit` is None while all groups exceed `max_agreement`."""
        sampler, initial_choice_count = self._sampler, self._sampler.choice_count
        required_choice_count = self.required_choice_count
        if not self._analysis_index:
            self._create_groups()
        lines_per_group = min(BIAS_SHAPE.lines_per_group, sampler.line_count)
        line_count, requested_line_count = lines_per_group * len(self._active_groups), 0
        for remaining_round_count in range(BIAS_SHAPE.round_count_per_analysis, 0, -1):
            sampled_choice_count = sampler.choice_count - initial_choice_count
            usable_fraction = max((sampled_choice_count + 1) / (requested_line_count + 1), GROUPS.min_usable_fraction)
            request_count = math.ceil(
                (required_choice_count - sampled_choice_count) / remaining_round_count / usable_fraction / line_count
            )
            requests = []
            for _ in range(request_count):
                lines = [
                    group.build_line(suffix_index, sampler.rng.randrange(len(group.labels)))
                    for group in self._active_groups
                    for suffix_index in sampler.rng.sample(range(BIAS_SHAPE.level_count), lines_per_group)
                ]
                requests.append(sampler.build_request(sampler.rng.sample(lines, line_count)))
            requested_line_count += line_count * len(requests)
            if requests:
                yield from sample_group_choices(sampler, self._active_groups, requests)
        # A strong green list can make most lines of a small model unusable, so those also count towards the limit.
        self.choice_count += max(required_choice_count, requested_line_count // 2)
        self._analysis_index = (self._analysis_index + 1) % len(BIAS_SHAPE.analysis_choice_counts)
        for index, group in enumerate(self._active_groups, len(self.groups) - len(self._active_groups)):
            if estimate_between_agreement([group]) <= BIAS_SHAPE.max_agreement:
                self._likelihoods[index] = compute_shape_likelihoods(group.count_words())
        self.fit = fit_green_list(list(self._likelihoods.values())) if self._likelihoods else None

    def compute_detection_evidence(self) -> float:
        """Return the log evidence of a watermark, which is at most that of `fit`."""
        assert self.fit
        if self.fit.log_evidence <= 0:
            return self.fit.log_evidence
        count_tables = []
        for group in (self.groups[index] for index in self._likelihoods):
            # A constant bias on the words that start with the suffix is also a mixture.
            is_alliteration = [[word[0].upper() == suffix for word in group.word_indices] for suffix in group.suffixes]
            count_tables.append(np.where(is_alliteration, MISSING_COUNT, group.count_words()))
        return min(self.fit.log_evidence, compute_detection_evidence(count_tables))

    def _create_groups(self) -> None:
        rng, base_template_id = self._sampler.rng, self._sampler.draw_base_template_id()
        category_count = CATEGORY_COUNT if self._sampler.line_count > 1 else GROUPS.min_group_count - 1
        self._active_groups = []
        for index in range(len(self.groups), len(self.groups) + self._group_count):
            letters = rng.sample(CONTEXT_SUFFIX_LETTERS, len(CONTEXT_SUFFIX_LETTERS))
            suffixes, labels = letters[: BIAS_SHAPE.level_count], letters[BIAS_SHAPE.level_count :]
            # A cache that is keyed by the last message would return one word for each suffix of a single line.
            labels = labels if self._sampler.line_count == 1 else labels[:1]
            template_id = base_template_id + rng.randrange(CONTAINER_COUNT)
            self._active_groups.append(
                ContextGroup(index % category_count, [template_id] * len(suffixes), suffixes, labels)
            )
        self.groups += self._active_groups


def is_distinct_green_list(fit: GreenListFit) -> bool:
    """Return whether the δ or γ of `fit` distinguishes a green list from DiPmark."""
    return fit.delta.value <= BIAS_SHAPE.max_distinct_delta or fit.gamma.value <= BIAS_SHAPE.max_distinct_gamma


def build_green_list_scheme(fit: GreenListFit) -> Scheme:
    """Return the scheme of a fit.

    An interval that reaches the end of the grid indicates only that red words are rare, so δ is then omitted.
    """
    gamma_interval = max(fit.gamma.low - BIAS_SHAPE.max_gamma_bias, 0), fit.gamma.high
    scheme = Scheme(family="red_green", gamma=fit.gamma.value, gamma_interval=gamma_interval)
    if fit.delta.high <= DELTAS[-1]:
        scheme.delta, scheme.delta_interval = fit.delta.value, (fit.delta.low, fit.delta.high)
    return scheme
