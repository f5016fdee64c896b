"""Groups of contexts that differ in one letter, and the choices that followed them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from markprobe_analysis.methods.agreement import AgreementResult, estimate_agreement
from markprobe_analysis.plan.sampling.choices import ChoiceSampler
from markprobe_analysis.plan.state import Stage
from markprobe_analysis.plan.text_parameters import GROUPS
from markprobe_api.probe_design import CATEGORY_COUNT, CONTAINER_COUNT, CONTEXT_SUFFIX_LETTERS
from markprobe_api.v1.evidence_pb2 import ChoiceLine, WordChoices

RARE_INITIAL_LETTERS = "HJKNQUVXYZ"
"""Few common words start with these letters, which limits a model's bias towards alliteration with the suffix."""


@dataclass
class ContextGroup:
    """One line of text. Each request draws its suffix and its label at random, and independently."""

    category: int
    template_ids: Sequence[int]
    """One template ID for each suffix."""
    suffixes: Sequence[str]
    """The suffixes differ only in their first letter."""
    labels: Sequence[str]
    line_count: int = 0
    """The number of requested lines, including unusable ones."""
    choices: list[tuple[int, int, int, int]] = field(default_factory=list)
    """The indices of the suffix, the label, the spelling and the word, in the order of sampling."""
    word_indices: dict[str, int] = field(default_factory=dict)

    _cached_agreement: tuple[int, AgreementResult | None] = (0, None)
    """The number of choices at the last estimate, and that estimate."""

    def build_line(self, suffix_index: int, label_index: int = 0) -> ChoiceLine:
        """Return the line with the suffix at `suffix_index` and the label at `label_index`."""
        suffix, label = self.suffixes[suffix_index], self.labels[label_index]
        return ChoiceLine(
            category_index=self.category, template_id=self.template_ids[suffix_index], label=label, suffix=suffix
        )

    def add_choice(self, line: ChoiceLine, word: str, spelling_index: int = 0) -> None:
        """Record the word after `line`."""
        word_index = self.word_indices.setdefault(word.lower(), len(self.word_indices))
        self.choices.append(
            (self.suffixes.index(line.suffix), self.labels.index(line.label), spelling_index, word_index)
        )

    def count_words(self) -> NDArray[np.intp]:
        """Return the choice counts, with shape [suffixes, words]."""
        counts = np.zeros((len(self.suffixes), len(self.word_indices)), np.intp)
        for suffix_index, _, _, word_index in self.choices:
            counts[suffix_index, word_index] += 1
        return counts

    def estimate_agreement(self) -> AgreementResult | None:
        """Return the agreement of the words within and between suffixes; None if either kind of pair is absent."""
        if self._cached_agreement[0] != len(self.choices):
            self._cached_agreement = len(self.choices), estimate_agreement(self.count_words())
        return self._cached_agreement[1]


def create_group(
    sampler: ChoiceSampler, category_index: int, base_template_id: int, suffix_length: int
) -> ContextGroup:
    """Return a group for `category_index`. Only a two-letter suffix has a label outside the widest context."""
    letters = sampler.rng.sample(RARE_INITIAL_LETTERS, GROUPS.level_count)
    # A label must differ from the one-token contexts of later lines, which an engine would mask as repeats.
    excluded_letters = letters if suffix_length > 1 else RARE_INITIAL_LETTERS
    last_letter, *labels = sampler.rng.sample(
        [letter for letter in CONTEXT_SUFFIX_LETTERS if letter not in excluded_letters], 1 + GROUPS.level_count
    )
    suffixes = [letter + last_letter[: suffix_length - 1] for letter in letters]
    template_id = base_template_id + sampler.rng.randrange(CONTAINER_COUNT)
    return ContextGroup(
        category_index % CATEGORY_COUNT,
        [template_id] * len(suffixes),
        suffixes,
        labels if suffix_length > 1 else labels[:1],
    )


def build_requests(
    sampler: ChoiceSampler, groups: Sequence[ContextGroup], request_count: int, *, should_vary_spelling: bool = False
) -> list[WordChoices]:
    """Return requests with at most one line of each group, in random order, each with a random suffix and label."""
    rng, requests = sampler.rng, []
    for _ in range(request_count):
        selected_groups = sorted(groups, key=lambda group: group.line_count)[: sampler.line_count]
        rng.shuffle(selected_groups)
        lines = []
        for group in selected_groups:
            group.line_count += 1
            lines.append(group.build_line(rng.randrange(len(group.suffixes)), rng.randrange(len(group.labels))))
        requests.append(sampler.build_request(lines, is_capitalized=should_vary_spelling and rng.random() < 0.5))
    return requests


def sample_group_choices(
    sampler: ChoiceSampler, groups: Sequence[ContextGroup], requests: Sequence[WordChoices]
) -> Stage[None]:
    """Send `requests`, and add every choice to its group. The groups must have distinct categories."""
    groups_by_category = {group.category: group for group in groups}
    for request, choices in (yield from sampler.request_choices(requests)):
        for choice in choices:
            line = request.lines[choice.line]
            groups_by_category[line.category_index].add_choice(line, choice.word)


def estimate_agreements(groups: Sequence[ContextGroup]) -> list[AgreementResult]:
    """Return the agreement of each group whose `estimate_agreement` is not None."""
    return list(filter(None, (group.estimate_agreement() for group in groups)))


def estimate_between_agreement(groups: Sequence[ContextGroup]) -> float:
    """Return the mean agreement between different contexts, or 1 if no group has an estimate."""
    return float(np.mean([agreement.between_contexts for agreement in estimate_agreements(groups)] or [1]))
