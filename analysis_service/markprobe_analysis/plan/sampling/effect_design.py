"""Measures the effect of one context position, with a changing set of groups."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import count

import numpy as np

from markprobe_analysis.methods.arrays import FloatArray
from markprobe_analysis.methods.context_effect import EFFECT_SIZES, SHARED_EFFECT_SIZES, compute_log_likelihoods
from markprobe_analysis.plan.sampling.choices import ChoiceResponse, ChoiceSampler
from markprobe_analysis.plan.sampling.groups import ContextGroup, build_requests, create_group
from markprobe_analysis.plan.state import AuditState, Stage
from markprobe_analysis.plan.text_parameters import CHOICES, GROUPS, WINDOW
from markprobe_api.probe_design import CATEGORY_COUNT, CONTAINER_COUNT


class EffectDesign:
    """Varies the token at `position`: 1 is the last token before the word."""

    max_group_choice_count = GROUPS.max_choice_count

    def __init__(self, sampler: ChoiceSampler, position: int, max_group_count: int | None = None) -> None:
        self.position = position
        self.groups: list[ContextGroup] = []
        self.log_likelihoods: FloatArray = np.zeros((0, len(EFFECT_SIZES), len(SHARED_EFFECT_SIZES)))
        """Has shape [groups, effect sizes, shared effect sizes].

        With one spelling, only the combined effect is identifiable.
        """
        self.control_log_likelihoods: FloatArray = np.zeros((0, len(EFFECT_SIZES)))
        """The log-likelihoods of the label's effect, with shape [groups, effect sizes]."""
        self.choice_count = 0
        self.should_vary_spelling = False
        self.min_group_count = GROUPS.min_group_count
        self._sampler, self._max_group_count = sampler, max_group_count or CATEGORY_COUNT
        self._active_indices: dict[int, int] = {}
        """The index in `groups` of each category in use."""
        self._category_counter, self._base_template_id = count(), sampler.draw_base_template_id()
        self._request_count = 0
        self._lowercase_counts: Counter[bool] = Counter()

    @property
    def unshared_log_likelihoods(self) -> FloatArray:
        """The log-likelihoods of the total effect within one spelling, with shape [groups, effect sizes]."""
        return self.log_likelihoods[..., 0]

    @property
    def unexplained_log_likelihoods(self) -> FloatArray:
        """The log-likelihoods of the effect, excluding any part shared by spellings: [groups, effect sizes, ...]."""
        return self.log_likelihoods if self.should_vary_spelling else self.unshared_log_likelihoods

    @property
    def effective_choice_count(self) -> float:
        """The larger of `choice_count` and `min_effective_fraction` of the requested lines, so sampling terminates."""
        return max(self.choice_count, GROUPS.min_effective_fraction * sum(group.line_count for group in self.groups))

    @property
    def has_requested_spelling(self) -> bool:
        """Whether over `min_lowercase_fraction` of the words are lowercase when the few-shot examples are."""
        return self._lowercase_counts[True] > WINDOW.min_lowercase_fraction * self._lowercase_counts.total()

    def sample_round(
        self, *, is_possibly_final_round: bool = False, min_line_count: int = 0
    ) -> Stage[list[ChoiceResponse]]:
        """Send one round, and update the likelihoods."""
        self._replace_groups()
        groups = [self.groups[group_index] for group_index in self._active_indices.values()]
        line_count = min(self._sampler.line_count, len(groups))
        growth_fraction = GROUPS.final_round_growth if is_possibly_final_round else GROUPS.round_growth
        request_count = max(
            round(growth_fraction * self._request_count),
            math.ceil(max(GROUPS.min_round_line_count, min_line_count) / line_count),
            GROUPS.initial_round_request_count - self._request_count,
        )
        # Limit the round, so that groups do not greatly exceed `max_group_choice_count`.
        request_count = min(request_count, self.max_group_choice_count * len(groups) // (4 * line_count))
        self._request_count += request_count
        requests = build_requests(self._sampler, groups, request_count, should_vary_spelling=self.should_vary_spelling)
        responses = yield from self._sampler.request_choices(requests)
        start_indices = {
            group_index: len(self.groups[group_index].choices) for group_index in self._active_indices.values()
        }
        self._add_choices(responses)
        for group_index, start_index in start_indices.items():
            self._update_likelihoods(group_index, start_index)
        return responses

    def _create_group(self, category: int) -> ContextGroup:
        # A model that is limited to `initial_line_count` lines has fewer format errors if the lines share a template.
        is_template_shared = self._sampler.line_count == CHOICES.initial_line_count
        base_template_id = self._base_template_id if is_template_shared else self._sampler.draw_base_template_id()
        return create_group(self._sampler, category, base_template_id, self.position)

    def _should_retain_group(self, group_index: int) -> bool:
        group = self.groups[group_index]
        min_choice_count = GROUPS.min_usable_fraction * (group.line_count - GROUPS.warm_up_line_count)
        return min_choice_count <= len(group.choices) < self.max_group_choice_count

    def _replace_groups(self) -> None:
        """Replace unusable groups and those at `max_group_choice_count`, regardless of their sampled suffixes."""
        group_count = min(max(self._sampler.line_count, self.min_group_count), self._max_group_count)
        retained_entries = [
            (category, group_index)
            for category, group_index in self._active_indices.items()
            if self._should_retain_group(group_index)
        ]
        self._active_indices = dict(retained_entries[:group_count])
        if self.groups and not retained_entries:
            self._base_template_id = self._sampler.draw_base_template_id()
        while len(self._active_indices) < group_count:
            # Single-line requests reuse the first categories, where small models have the fewest format errors.
            category = next(self._category_counter) % (CATEGORY_COUNT if self._sampler.line_count > 1 else group_count)
            if category not in self._active_indices:
                self._active_indices[category] = len(self.groups)
                self.groups.append(self._create_group(category))
        padding = [(0, len(self.groups) - len(self.log_likelihoods)), (0, 0), (0, 0)]
        self.log_likelihoods = np.pad(self.log_likelihoods, padding)
        self.control_log_likelihoods = np.pad(self.control_log_likelihoods, padding[:2])

    def _add_choices(self, responses: Sequence[ChoiceResponse]) -> None:
        for request, choices in responses:
            for choice in choices:
                line, is_capitalized = request.lines[choice.line], choice.word[0].isupper()
                group = self.groups[self._active_indices[line.category_index]]
                self.choice_count += 1
                if not request.capitalized:
                    self._lowercase_counts[not is_capitalized] += 1
                # These words are excluded regardless of their suffix, so the remaining suffixes are still uniform.
                is_alliteration = any(suffix[0] == choice.word[0].upper() for suffix in group.suffixes)
                if not is_alliteration and (is_capitalized == request.capitalized or not self.should_vary_spelling):
                    group.add_choice(line, choice.word, int(request.capitalized))

    def _update_likelihoods(self, group_index: int, start_index: int) -> None:
        group = self.groups[group_index]
        if len(group.choices) == start_index:
            return
        suffix_indices, label_indices, spelling_indices, word_indices = np.array(group.choices).T
        if self.position == 1:
            self.log_likelihoods[group_index] += compute_log_likelihoods(
                suffix_indices,
                word_indices,
                len(group.suffixes),
                start_index=start_index,
                spelling_indices=spelling_indices,
            )
            return
        self.log_likelihoods[group_index] += compute_log_likelihoods(
            suffix_indices, word_indices, len(group.suffixes), start_index=start_index
        )[:, None]
        self.control_log_likelihoods[group_index] += compute_log_likelihoods(
            label_indices, word_indices, len(group.labels), start_index=start_index
        )


def create_second_last_token_design(state: AuditState) -> EffectDesign:
    """Return the design for the second-last token, which tests share through `AuditState.get_instance`."""
    return EffectDesign(state.get_instance(ChoiceSampler), 2)


class PhraseDesign(EffectDesign):
    """Varies the second-last token together with the two words before it.

    A min-hash depends on one token of its context, and some keys rarely select a letter. The words have a semantic
    effect that no control measures, so this design can rule a watermark out, but not detect one.
    """

    def __init__(self, sampler: ChoiceSampler) -> None:
        super().__init__(sampler, 2)
        self.min_group_count = GROUPS.min_absence_group_count

    def _create_group(self, category: int) -> ContextGroup:
        group, sampler = super()._create_group(category), self._sampler
        container_ids = sampler.rng.sample(range(CONTAINER_COUNT), len(group.suffixes))
        group.template_ids = [sampler.draw_base_template_id() + container_id for container_id in container_ids]
        return group


class DistinctLetterDesign(EffectDesign):
    """Varies the last token, with no letter twice in a response: an engine may not watermark a repeated context."""

    max_group_choice_count = GROUPS.max_distinct_letter_choice_count

    def __init__(self, sampler: ChoiceSampler, letters: Sequence[str]) -> None:
        super().__init__(sampler, 1, max_group_count=(len(letters) - 2) // GROUPS.level_count)
        self._letters = letters

    def _create_group(self, category: int) -> ContextGroup:
        group = super()._create_group(category)
        active_groups = [
            self.groups[group_index] for group_index in self._active_indices.values() if group_index < len(self.groups)
        ]
        unused_letters = [
            letter
            for letter in self._letters[2:]
            if all(letter not in active_group.suffixes for active_group in active_groups)
        ]
        group.suffixes = self._sampler.rng.sample(unused_letters, GROUPS.level_count)
        # A cache that is keyed by the last message would otherwise return one word for each suffix.
        is_single_line = self._sampler.line_count == 1
        group.labels = (
            [letter for letter in self._letters if letter not in group.suffixes]
            if is_single_line
            else self._letters[:2]
        )
        return group
