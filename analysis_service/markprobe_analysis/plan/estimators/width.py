"""A watermark's context width, and whether it masks a context that occurred earlier in the response.

Two requests differ in one letter of every line. If the hash excludes that letter, their words agree at the same-context
rate, and otherwise at the different-context rate. Both rates are measured first.
"""

import math
from collections.abc import Callable, Sequence

from markprobe_analysis.methods.agreement import compute_bernoulli_log_ratio
from markprobe_analysis.methods.intervals import estimate_mean
from markprobe_analysis.plan.sampling.choices import ChoiceSampler
from markprobe_analysis.plan.state import Stage
from markprobe_analysis.plan.text_parameters import WIDTH
from markprobe_api.probe_design import CONTAINER_COUNT, CONTEXT_SUFFIX_LETTERS
from markprobe_api.v1.evidence_pb2 import ChoiceLine

TextPair = tuple[str, str]
"""Two versions of a line's label followed by its suffix."""
PairBuilder = Callable[[Sequence[str], Sequence[str]], TextPair]
"""Takes two letters that are unique to one line of the response, and a shuffled list of the shared letters."""


class WidthEstimator:
    """Estimates the context width and repeat masking, by sequential tests on pairs of requests."""

    def __init__(self, sampler: ChoiceSampler) -> None:
        self.agreement_curve: list[dict[str, float]] = []
        """The agreement of requests that share their last tokens, by the number of shared tokens."""
        self._sampler = sampler
        self._same_context_agreement = self._different_context_agreement = 0.0

    def calibrate_agreements(self) -> Stage[bool]:
        """Measure the same-context and different-context agreement. Return whether they differ significantly."""
        same_context_matches: list[float] = []
        different_context_matches: list[float] = []
        for _ in range(WIDTH.max_round_count):
            same_context_matches += yield from self._compare_pairs(
                lambda line_letters, shared_letters: (
                    shared_letters[0] + shared_letters[2] + line_letters[0],
                    shared_letters[1] + shared_letters[2] + line_letters[0],
                )
            )
            different_context_matches += yield from self._compare_pairs(
                lambda line_letters, shared_letters: (
                    shared_letters[0] + shared_letters[2] + line_letters[0],
                    shared_letters[0] + shared_letters[2] + line_letters[1],
                )
            )
            same_context_mean, different_context_mean = (
                estimate_mean(same_context_matches),
                estimate_mean(different_context_matches),
            )
            if not same_context_mean or not different_context_mean:
                continue
            standard_error = math.hypot(same_context_mean.standard_error, different_context_mean.standard_error)
            if same_context_mean.value - different_context_mean.value > max(
                WIDTH.calibration_z_score * standard_error, WIDTH.min_agreement_difference
            ):
                # Early stopping overestimates the difference, so it is reduced by both standard errors.
                self._same_context_agreement = same_context_mean.value - same_context_mean.standard_error
                self._different_context_agreement = different_context_mean.value + different_context_mean.standard_error
                self._add_curve_point(0, different_context_matches)
                return True
        return False

    def estimate_width(self, max_width: int) -> Stage[int | None]:
        """Return the most distant position that affects the word, or None if undecided or above `max_width`."""
        max_inside_position, min_outside_position = 1, max_width + 2
        while min_outside_position - max_inside_position > 1:
            candidate_positions = [*WIDTH.initial_positions, (max_inside_position + min_outside_position) // 2]
            position = next(
                candidate_position
                for candidate_position in candidate_positions
                if max_inside_position < candidate_position < min_outside_position
            )

            def build_pair(
                line_letters: Sequence[str], shared_letters: Sequence[str], suffix_length: int = max(position, 3)
            ) -> TextPair:
                left_letters = [shared_letters[0], *_build_suffix(shared_letters[3:], line_letters[0], suffix_length)]
                right_letters = left_letters.copy()
                left_letters[-position], right_letters[-position] = shared_letters[1], shared_letters[2]  # noqa: B023
                return "".join(left_letters), "".join(right_letters)

            is_same_context, agreements = yield from self._test_same_context(build_pair)
            self._add_curve_point(position - 1, agreements)
            if is_same_context is None:
                return None
            max_inside_position, min_outside_position = (
                (max_inside_position, position) if is_same_context else (position, min_outside_position)
            )
        return max_inside_position if max_inside_position <= max_width else None

    def detect_repeat_masking(self, width: int) -> Stage[bool | None]:
        """Return whether the watermark masks a repeated context of `width` tokens, or None if undecided.

        The suffix contains the context twice. A letter follows the first occurrence, so there is no earlier word to
        copy.
        """
        if 2 * width > WIDTH.max_suffix_length:
            return None

        def build_pair(line_letters: Sequence[str], shared_letters: Sequence[str], *, is_repeated: bool) -> TextPair:
            context = _build_suffix(shared_letters[3:], line_letters[0], width)
            padding = shared_letters[0] * 2
            control_text = padding + shared_letters[1] + context[1:] + context
            return control_text, padding + (context[0] if is_repeated else shared_letters[2]) + context[1:] + context

        # First verify that choices after suffixes of this length are watermarked.
        is_watermarked, _ = yield from self._test_same_context(
            lambda line_letters, shared_letters: build_pair(line_letters, shared_letters, is_repeated=False)
        )
        if not is_watermarked:
            return None
        is_same_context, _ = yield from self._test_same_context(
            lambda line_letters, shared_letters: build_pair(line_letters, shared_letters, is_repeated=True)
        )
        return None if is_same_context is None else not is_same_context

    def _test_same_context(self, build_pair: PairBuilder) -> Stage[tuple[bool | None, list[float]]]:
        margin = WIDTH.hypothesis_margin * (self._same_context_agreement - self._different_context_agreement)
        high_probability, low_probability = (
            self._same_context_agreement - margin,
            self._different_context_agreement + margin,
        )
        agreements: list[float] = []
        for _ in range(WIDTH.max_round_count):
            agreements += yield from self._compare_pairs(build_pair)
            log_ratio = compute_bernoulli_log_ratio(
                int(sum(agreements)), len(agreements), high_probability, low_probability
            )
            if abs(log_ratio) > WIDTH.log_threshold:
                return log_ratio > 0, agreements
        return None, agreements

    def _compare_pairs(self, build_pair: PairBuilder) -> Stage[list[float]]:
        """Return 1 for equal words and 0 otherwise, for each line that is usable in both responses of a pair."""
        sampler, requests = self._sampler, []
        line_count = min(sampler.line_count, WIDTH.max_line_count)
        for _ in range(math.ceil(WIDTH.pairs_per_round / line_count)):
            # No last letter occurs elsewhere in a response, where it would make a one-token context a masked repeat.
            letters, base_template_id = (
                sampler.rng.sample(CONTEXT_SUFFIX_LETTERS, len(CONTEXT_SUFFIX_LETTERS)),
                sampler.draw_base_template_id(),
            )
            last_letters, shared_letters = letters[:line_count], letters[max(line_count, 2) :]
            line_variants: tuple[list[ChoiceLine], list[ChoiceLine]] = [], []
            for index in range(line_count):
                line_letters = last_letters[index], letters[(index + 1) % max(line_count, 2)]
                category = index if line_count > 1 else sampler.rng.randrange(WIDTH.max_line_count)
                template_id = base_template_id + sampler.rng.randrange(CONTAINER_COUNT)
                for lines, text in zip(
                    line_variants,
                    build_pair(line_letters, sampler.rng.sample(shared_letters, len(shared_letters))),
                    strict=True,
                ):
                    lines.append(
                        ChoiceLine(category_index=category, template_id=template_id, label=text[0], suffix=text[1:])
                    )
            requests += [sampler.build_request(lines) for lines in line_variants]
            requests[-1].example_seed = requests[-2].example_seed
        responses = yield from sampler.request_choices(requests)
        words_by_response = [{choice.line: choice.word for choice in response.choices} for response in responses]
        return [
            float(word == right_words[line_index])
            for left_words, right_words in zip(words_by_response[::2], words_by_response[1::2], strict=True)
            for line_index, word in left_words.items()
            if line_index in right_words
        ]

    def _add_curve_point(self, shared_token_count: int, agreements: Sequence[float]) -> None:
        if mean := estimate_mean(agreements):
            self.agreement_curve.append(
                {"shared": shared_token_count, "value": mean.value, "low": mean.low, "high": mean.high}
            )
            self.agreement_curve.sort(key=lambda point: point["shared"])


def _build_suffix(letters: Sequence[str], last_letter: str, suffix_length: int) -> str:
    return "".join([*letters] * suffix_length)[: suffix_length - 1] + last_letter
