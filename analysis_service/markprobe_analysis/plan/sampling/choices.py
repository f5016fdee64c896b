"""Requests word choices, and adapts the number of lines per request to the fraction of usable lines."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import count
from typing import NamedTuple

from markprobe_analysis.plan.codes import ReasonCode
from markprobe_analysis.plan.messages import describe_mismatch, quote_text
from markprobe_analysis.plan.sampling.context_format import FormatSelector, compute_covered_widths
from markprobe_analysis.plan.state import AuditState, InconclusiveError, Reason, Stage
from markprobe_analysis.plan.text_parameters import CHOICES
from markprobe_api.probe_design import CONTAINER_COUNT
from markprobe_api.v1.evidence_pb2 import OUTCOME_REFUSED, Choice, ChoiceLine, Observation, Sample, WordChoices

RECENT_RESPONSE_COUNT = 32
INITIAL_TAG = 4810


class ChoiceResponse(NamedTuple):
    """A request, and its choices that have the selected format, in the order of their lines."""

    request: WordChoices
    choices: Sequence[Choice]


class ChoiceSampler:
    """Shared by all stages of an audit, so that they reuse the selected format and `line_count`."""

    def __init__(self, state: AuditState) -> None:
        self.rng: random.Random = state.create_rng("choices")
        self.line_count = CHOICES.initial_line_count if state.target.chat else 1
        """The number of lines per request. It is 1 for a base model, which does not support multi-line prompts."""
        self.choice_count = 0
        self.should_request_logprobs = False
        self.recent_responses: deque[ChoiceResponse] = deque(maxlen=RECENT_RESPONSE_COUNT)
        """The latest responses that contained a choice."""
        self.observers: list[Callable[[Sequence[ChoiceResponse]], Stage[None]]] = []
        """Callbacks of other tests that evaluate the `window` test's first rounds."""
        self._phrase_indices = count(self.rng.randrange(2**16))
        self._max_context_width = state.options.max_window
        self._max_consecutive_unusable_count = (
            CHOICES.max_consecutive_unusable_responses
            if state.target.chat
            else CHOICES.max_consecutive_unusable_completions
        )
        self._format_selectors: dict[int, FormatSelector] = defaultdict(FormatSelector)
        self._is_strict_format = False
        self._can_increase_line_count = state.target.chat
        self._long_reasoning_counts: Counter[bool] = Counter()
        self._current_length_request_count = self._current_length_choice_count = 0
        """The numbers of requests with the current `line_count`, and of their choices."""
        self._consecutive_unusable_count = self._consecutive_refusal_count = 0
        self.last_response_text = ""

    @property
    def has_long_reasoning(self) -> bool:
        """Whether over `max_reasoning_fraction` of the responses have reasoning that could contain their choices."""
        return self._long_reasoning_counts[True] > CHOICES.max_reasoning_fraction * self._long_reasoning_counts.total()

    def get_covered_widths(self, suffix_length: int) -> range:
        """Return the context widths that contain the first of `suffix_length` letters, in the selected format."""
        return compute_covered_widths(
            self._format_selectors[suffix_length].selected_format, suffix_length, self._max_context_width
        )

    def draw_base_template_id(self) -> int:
        """Return the first template ID of the next phrase. The following IDs differ in the container only."""
        return CONTAINER_COUNT * next(self._phrase_indices)

    def build_request(self, lines: Sequence[ChoiceLine], *, is_capitalized: bool = False) -> WordChoices:
        """Return a request with a new few-shot example, so that its prompt differs from all others."""
        return WordChoices(
            lines=lines,
            capitalized=is_capitalized,
            example_seed=self.rng.getrandbits(32),
            logprobs=self.should_request_logprobs,
            strict_format=self._is_strict_format,
        )

    def request_choices(self, requests: Sequence[WordChoices]) -> Stage[list[ChoiceResponse]]:
        """Send one round. Raises `InconclusiveError` at the limit on consecutive refusals or unusable responses."""
        observations = yield [Sample(word_choices=request) for request in requests]
        return self.record_observations(requests, observations)

    def record_observations(
        self, requests: Sequence[WordChoices], observations: Sequence[Observation]
    ) -> list[ChoiceResponse]:
        """Evaluate one round that the caller has sent. Raises `InconclusiveError` like `request_choices`."""
        suffix_lengths = [len(request.lines[0].suffix) for request in requests]
        for suffix_length in set(suffix_lengths):
            lengths_and_observations = zip(suffix_lengths, observations, strict=True)
            self._select_format(
                suffix_length,
                [observation.choices for length, observation in lengths_and_observations if length == suffix_length],
            )
        responses = []
        for request, suffix_length, observation in zip(requests, suffix_lengths, observations, strict=True):
            responses.append(
                ChoiceResponse(request, self._format_selectors[suffix_length].filter_choices(observation.choices))
            )
            self._count_response(responses[-1], observation)
        self._adapt_line_count()
        max_unusable_count = self._max_consecutive_unusable_count * (
            CHOICES.unusable_limit_multiplier if self.choice_count else 1
        )
        if (
            self._consecutive_refusal_count >= CHOICES.max_consecutive_refusals
            or self._consecutive_unusable_count >= max_unusable_count
        ):
            raise InconclusiveError(*_describe_failure(observations[-1], self._consecutive_unusable_count))
        return responses

    def _select_format(self, suffix_length: int, responses: Sequence[Sequence[Choice]]) -> None:
        """Select the format. The first time that it omits a context width, enable the strict format instruction."""
        self._format_selectors[suffix_length].update_selection(responses)
        all_widths = compute_covered_widths(None, suffix_length, self._max_context_width)
        if not self._is_strict_format and self.get_covered_widths(suffix_length) != all_widths:
            self._is_strict_format = True
            del self._format_selectors[suffix_length]

    def _count_response(self, response: ChoiceResponse, observation: Observation) -> None:
        line_count = len(response.request.lines)
        self.choice_count += len(response.choices)
        self._consecutive_unusable_count = 0 if response.choices else self._consecutive_unusable_count + 1
        self._consecutive_refusal_count = (
            self._consecutive_refusal_count + 1 if observation.outcome == OUTCOME_REFUSED else 0
        )
        if line_count == self.line_count:
            self._current_length_request_count += 1
            self._current_length_choice_count += len(observation.choices)
        if response.choices:
            self.recent_responses.append(response)
            self.last_response_text = observation.text
            max_reasoning_token_count = CHOICES.max_reasoning_tokens_per_line * line_count
            has_short_reasoning = (
                observation.HasField("reasoning_tokens") and observation.reasoning_tokens <= max_reasoning_token_count
            )
            self._long_reasoning_counts[not has_short_reasoning] += 1

    def _adapt_line_count(self) -> None:
        request_count, choice_count = self._current_length_request_count, self._current_length_choice_count
        line_count, is_max_line_count = self.line_count, self.line_count == CHOICES.max_line_count
        min_choice_count = (
            CHOICES.min_usable_fraction_at_max_lines * line_count
            if is_max_line_count
            else CHOICES.min_choices_per_response
        )
        if choice_count < min_choice_count * request_count - CHOICES.choice_count_tolerance:
            line_count, self._can_increase_line_count = CHOICES.initial_line_count if is_max_line_count else 1, False
        elif self._can_increase_line_count and choice_count > CHOICES.min_usable_fraction * line_count * request_count:
            line_count = CHOICES.max_line_count
        if line_count != self.line_count:
            self.line_count, self._current_length_request_count, self._current_length_choice_count = line_count, 0, 0


def build_tagged_requests(requests: Sequence[WordChoices]) -> list[WordChoices]:
    """Return a copy of each request with a unique tag, which bypasses a response cache."""
    tagged_requests = [deepcopy(request) for request in requests]
    for tag, request in enumerate(tagged_requests, INITIAL_TAG):
        request.cache_busting_tag = tag
    return tagged_requests


def count_agreements(left_response: ChoiceResponse, right_response: ChoiceResponse) -> tuple[int, int]:
    """Return the numbers of equal and of compared choices in two responses to one request, until they diverge.

    Later lines are not compared, because they follow different text.
    """
    for index, (left_choice, right_choice) in enumerate(
        zip(left_response.choices, right_response.choices, strict=False)
    ):
        if (left_choice.line, left_choice.word) != (right_choice.line, right_choice.word):
            return index, index + (left_choice.line == right_choice.line)
    compared_choice_count = min(len(left_response.choices), len(right_response.choices))
    return compared_choice_count, compared_choice_count


def _describe_failure(last_observation: Observation, response_count: int) -> Reason:
    if last_observation.outcome == OUTCOME_REFUSED:
        return Reason(
            ReasonCode.REFUSED,
            f"the target refused the probe, and its last response was {quote_text(last_observation.text)}; "
            "wrap the probe with --prompt-template",
        )
    if last_observation.choices:
        return Reason(
            ReasonCode.UNUSABLE_RESPONSES,
            f"{response_count} consecutive responses changed the text around the context suffix, and "
            f"{describe_mismatch(last_observation)}; request plain text with --prompt-template",
        )
    return Reason(
        ReasonCode.UNUSABLE_RESPONSES,
        f"{response_count} consecutive responses were refusals or otherwise unusable, and "
        f"{describe_mismatch(last_observation)}; if the target is restricted to a topic, wrap the probe with "
        "--prompt-template",
    )
