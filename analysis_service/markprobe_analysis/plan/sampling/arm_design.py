"""Sends a fixed list of lines to the target or to its reference, selected uniformly at random for each request."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from markprobe_analysis.methods.arm_prediction import ArmResponse, LineId
from markprobe_analysis.plan.codes import ReasonCode
from markprobe_analysis.plan.sampling.choices import ChoiceResponse, ChoiceSampler
from markprobe_analysis.plan.sampling.context_format import has_only_label_error
from markprobe_analysis.plan.state import AuditState, InconclusiveError, Stage
from markprobe_analysis.plan.text_parameters import CHOICES
from markprobe_api.probe_design import CONTAINER_COUNT, CONTEXT_SUFFIX_LETTERS
from markprobe_api.v1.evidence_pb2 import OUTCOME_FAILED, ChoiceLine, Observation, Sample, WordChoices

MAX_ATTEMPT_COUNT = 3
MAX_IN_CONTEXT_FRACTION = 0.2
"""A word that also occurs in the preceding text in over `MAX_IN_CONTEXT_FRACTION` of its choices may be penalized."""
REPEATED_CATEGORY_COUNT = 2
MIN_REPEATED_LINE_COUNT = 4
MIN_DISTINCT_LINE_COUNT = 8
MIN_SHAPE_LINE_COUNT = 16
LABEL_OFFSET = 7
"""The distance in the alphabet from a line's suffix to its label, so that the first lines use no letter as both."""
TEXT_TOKEN_PATTERN = re.compile(r"\w+|\S")
MAX_LINE_TOKEN_COUNT = 48
"""`MAX_LINE_TOKEN_COUNT` exceeds the longest requested line, and bounds the number of bigrams."""

DISTINCT_LINE_IDS = tuple(map(LineId, range(CHOICES.max_line_count)))
"""Lines whose categories are all distinct."""
REPEATED_LINE_IDS = (
    *(
        LineId(index % REPEATED_CATEGORY_COUNT, index // REPEATED_CATEGORY_COUNT)
        for index in range(CHOICES.initial_line_count)
    ),
    *DISTINCT_LINE_IDS[REPEATED_CATEGORY_COUNT:],
)
"""Lines of which the first `initial_line_count` alternate between `REPEATED_CATEGORY_COUNT` categories."""


class ArmDesign:
    """The requests and word counts of both arms.

    Each line has a constant context, so that a watermark of any context width gives it a constant bias. The few-shot
    example is also constant, which lowers the entropy of the words. A random tag bypasses response caches.
    """

    def __init__(self, state: AuditState) -> None:
        # The audit's shared sampler must contain the target's responses only.
        self._sampler, self._rng = ChoiceSampler(state), state.create_rng("reference")
        self._arm_rng = state.create_rng("reference arms")
        self._lines, self._example_seed = self._draw_lines(), self._rng.getrandbits(32)
        self._word_counts: dict[LineId, Counter[tuple[str, bool]]] = {line_id: Counter() for line_id in self._lines}
        """The choice counts of each line, by word and `is_reference`."""
        self._in_context_counts: Counter[tuple[LineId, str]] = Counter()
        self._model_providers: tuple[set[tuple[str, str]], ...] = (set(), set())
        """The reported (model, provider) pairs of each arm."""
        self._multiline_choice_counts: tuple[list[int], ...] = ([], [])
        """For each arm, the number of choices of any format in each multi-line response."""
        self.choice_counts = [0, 0]
        """The numbers of choices from the target and from the reference."""
        self.request_count = self.requested_line_count = 0
        self.should_request_single_lines = False

    @property
    def line_count(self) -> int:
        """The number of lines in the next request.

        It remains above 1 while either arm averages more than one choice per multi-line response: format errors in the
        other arm are evidence of a difference.
        """
        if self.should_request_single_lines:
            return 1
        is_multiline_usable = any(
            sum(arm_choice_counts) > len(arm_choice_counts) for arm_choice_counts in self._multiline_choice_counts
        )
        return max(self._sampler.line_count, CHOICES.initial_line_count if is_multiline_usable else 1)

    @property
    def has_long_reasoning(self) -> bool:
        """Whether over `max_reasoning_fraction` of the responses have reasoning that could contain their choices."""
        return self._sampler.has_long_reasoning

    @property
    def has_same_models_and_providers(self) -> bool:
        """Whether the responses of both arms report the same models and providers."""
        return self._model_providers[0] == self._model_providers[1]

    def sample_difference_round(
        self, request_count: int, *, should_repeat_categories: bool
    ) -> Stage[list[ArmResponse]]:
        """Send `request_count` requests.

        Under a context width of 0 or 1, the lines of one category have one green list, so `should_repeat_categories`
        multiplies its sample size. Distinct categories instead cover a list that contains no word of the repeated ones.
        """
        if should_repeat_categories:
            line_ids = REPEATED_LINE_IDS[: max(self.line_count, MIN_REPEATED_LINE_COUNT)]
        else:
            line_ids = DISTINCT_LINE_IDS[: max(self.line_count, MIN_DISTINCT_LINE_COUNT)]
        return (yield from self._sample_round(request_count, line_ids))

    def sample_shape_round(self, request_count: int) -> Stage[None]:
        """Send `request_count` requests that cover at least `MIN_SHAPE_LINE_COUNT` distinct categories."""
        yield from self._sample_round(request_count, DISTINCT_LINE_IDS[: max(self.line_count, MIN_SHAPE_LINE_COUNT)])

    def count_words(self) -> list[NDArray[np.int64]]:
        """Return each line's word counts as [words, 2], for the target and the reference."""
        return [self._build_count_table(line_id, max_in_context_fraction=1) for line_id in self._lines]

    def count_independent_words(self) -> list[NDArray[np.int64]]:
        """Return `count_words` without repeated categories and repeated words, which depend on the earlier choices."""
        return [self._build_count_table(line_id, MAX_IN_CONTEXT_FRACTION) for line_id in DISTINCT_LINE_IDS]

    def _build_count_table(self, line_id: LineId, max_in_context_fraction: float) -> NDArray[np.int64]:
        word_counts = self._word_counts[line_id]
        rows = [
            (word_counts[word, False], word_counts[word, True])
            for word in dict.fromkeys(word for word, _ in word_counts)
            if self._in_context_counts[line_id, word]
            <= max_in_context_fraction * (word_counts[word, False] + word_counts[word, True])
        ]
        return np.array(rows, np.int64).reshape(-1, 2)

    def _draw_lines(self) -> dict[LineId, ChoiceLine]:
        """Return all lines.

        Lines with equal suffixes have different containers, so no context of two or more tokens is masked as repeated.
        All lines have the first preposition, at which small models have the lowest format error rate.
        """
        letters = self._rng.sample(CONTEXT_SUFFIX_LETTERS, len(CONTEXT_SUFFIX_LETTERS))
        container_ids_by_letter = {
            letter: self._rng.sample(range(CONTAINER_COUNT), CONTAINER_COUNT) for letter in letters
        }
        lines = {}
        for line_id in dict.fromkeys((*DISTINCT_LINE_IDS, *REPEATED_LINE_IDS)):
            label_index = line_id.category_index + REPEATED_CATEGORY_COUNT * line_id.repetition_index + LABEL_OFFSET
            label, suffix = letters[label_index % len(letters)], letters[line_id.category_index % len(letters)]
            lines[line_id] = ChoiceLine(
                category_index=line_id.category_index,
                template_id=container_ids_by_letter[suffix].pop(),
                label=label,
                suffix=suffix,
            )
        return lines

    def _sample_round(self, request_count: int, line_ids: Sequence[LineId]) -> Stage[list[ArmResponse]]:
        """Send `request_count` requests, which cycle through `line_ids` in slices of `line_count`."""
        line_count, line_ids_by_request, requests = self.line_count, [], []
        for request_index in range(self.request_count, self.request_count + request_count):
            start_index = request_index % (len(line_ids) // line_count) * line_count
            line_ids_by_request.append(line_ids[start_index : start_index + line_count])
            request = self._sampler.build_request([self._lines[line_id] for line_id in line_ids_by_request[-1]])
            request.example_seed, request.cache_busting_tag = self._example_seed, self._rng.randrange(10**5, 10**6)
            requests.append(request)
        reference_flags = [self._arm_rng.random() < 0.5 for _ in requests]
        observations = yield from self._send_requests(requests, reference_flags)
        responses = self._sampler.record_observations(requests, observations)
        return list(map(self._record_response, reference_flags, line_ids_by_request, responses, observations))

    def _send_requests(
        self, requests: Sequence[WordChoices], reference_flags: Sequence[bool]
    ) -> Stage[list[Observation]]:
        """Retry a failed request on the same arm: omitting it would bias the sample towards the more reliable arm."""
        observations = [Observation(outcome=OUTCOME_FAILED)] * len(requests)
        pending_indices = list(range(len(requests)))
        for _ in range(MAX_ATTEMPT_COUNT):
            attempt_observations = yield [
                Sample(word_choices=requests[index], reference=reference_flags[index]) for index in pending_indices
            ]
            for index, observation in zip(pending_indices, attempt_observations, strict=True):
                observations[index] = observation
            pending_indices = [index for index in pending_indices if observations[index].outcome == OUTCOME_FAILED]
            if not pending_indices:
                return observations
        arm_name = "reference" if reference_flags[pending_indices[0]] else "target"
        raise InconclusiveError(
            ReasonCode.REQUESTS_FAILED, f"a request to the {arm_name} failed {MAX_ATTEMPT_COUNT} times"
        )

    def _record_response(
        self, is_reference: bool, line_ids: Sequence[LineId], response: ChoiceResponse, observation: Observation
    ) -> ArmResponse:
        self.request_count += 1
        self.requested_line_count += len(line_ids)
        # Small models often change the label, which only the widest context contains.
        choices = [
            choice for choice in observation.choices if choice in response.choices or has_only_label_error(choice)
        ]
        self.choice_counts[is_reference] += len(choices)
        if len(line_ids) > 1:
            self._multiline_choice_counts[is_reference].append(len(observation.choices))
        if observation.choices:
            self._model_providers[is_reference].add((observation.model, observation.provider))
        words_by_line: dict[LineId, str | None] = dict.fromkeys(line_ids)
        for choice in choices:
            # A system prompt that changes capitalization would otherwise resemble a green-list mixture.
            line_id, word = line_ids[choice.line], choice.word.lower()
            words_by_line[line_id] = word
            self._word_counts[line_id][word, is_reference] += 1
            self._in_context_counts[line_id, word] += choice.in_context
        return ArmResponse(is_reference, words_by_line, extract_bigrams(observation.text, len(line_ids)))


def extract_bigrams(text: str, line_count: int) -> list[tuple[str, str]]:
    """Return the distinct pairs of adjacent tokens in the first `line_count` non-empty lines of `text`.

    A format error usually recurs in the later lines, so repetitions of a pair are not independent evidence.
    """
    lines = [line for line in text.splitlines() if line.strip()][:line_count]
    token_lists = (["\n", *TEXT_TOKEN_PATTERN.findall(line)[:MAX_LINE_TOKEN_COUNT], "\n"] for line in lines)
    return list(dict.fromkeys(bigram for tokens in token_lists for bigram in pairwise(tokens)))
