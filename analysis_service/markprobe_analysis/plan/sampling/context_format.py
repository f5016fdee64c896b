"""Selects choices with comparable contexts, and computes the context widths that those contexts cover."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from markprobe_analysis.plan.text_parameters import CHOICES
from markprobe_api.v1.evidence_pb2 import Choice

PHRASE_WORD_COUNT = 6
"""The number of words between a line's label and its suffix, without padding."""


class FormatKey(NamedTuple):
    """The fields of a `ContextFormat` message, in hashable form."""

    line_prefix_word_count: int
    text_before_suffix: str
    text_inside_suffix: str
    text_after_suffix: str


def get_format_key(choice: Choice) -> FormatKey | None:
    """Return the format of a choice's context, or None if the context has exactly the requested format."""
    if not choice.HasField("context_format"):
        return None
    return FormatKey(*(getattr(choice.context_format, name) for name in FormatKey._fields))


def has_only_label_error(choice: Choice) -> bool:
    """Return whether the text before a one-letter suffix is as requested, apart from the label."""
    format_key = get_format_key(choice)
    return bool(
        format_key
        and format_key.line_prefix_word_count >= PHRASE_WORD_COUNT
        and format_key.text_before_suffix == format_key.text_after_suffix == " "
    )


def compute_covered_widths(format_key: FormatKey | None, suffix_length: int, max_context_width: int) -> range:
    """Return the context widths, in tokens, that contain the first letter of a suffix and no text of unknown content.

    The tokenizer is unknown, so each end of the range uses the worst-case token count of the separators.
    """
    if format_key is None:
        return range(suffix_length, max_context_width + 1)
    # A run of one ASCII character, such as `**`, is one token. Any other character may use one token per byte.
    character_runs = [match[0] for match in re.finditer(r"([!-~])\1?|[^ ]| (?= )", format_key.text_after_suffix)]
    max_separator_token_count = sum(
        1 if character_run.isascii() else len(character_run.encode()) for character_run in character_runs
    )
    max_suffix_token_count = suffix_length + (suffix_length - 1) * len(format_key.text_inside_suffix.strip())
    min_verified_token_count = (
        format_key.line_prefix_word_count + suffix_length + len(format_key.text_after_suffix.split())
    )
    return range(
        max_separator_token_count + max_suffix_token_count, min(min_verified_token_count, max_context_width) + 1
    )


class FormatSelector:
    """Selects one context format for all choices that follow suffixes of one length."""

    def __init__(self) -> None:
        self.is_selected = False
        self.selected_format: FormatKey | None = None
        self._format_counts: Counter[FormatKey | None] = Counter()
        self._response_count = 0

    def update_selection(self, responses: Sequence[Sequence[Choice]]) -> None:
        """Count one round's choices. The selection depends on their formats, never on their words, and is final."""
        if self.is_selected:
            return
        self._format_counts.update(get_format_key(choice) for choices in responses for choice in choices)
        self._response_count += sum(map(bool, responses))
        if not self._format_counts:
            return
        ((most_frequent_format, format_count),) = self._format_counts.most_common(1)
        # A response may use one format throughout, so a mix of formats is evaluated over several responses.
        is_dominant = format_count > CHOICES.dominant_format_fraction * self._format_counts.total()
        is_repeated = most_frequent_format is None or self._response_count > 1
        if (is_dominant and is_repeated) or self._response_count >= CHOICES.min_mixed_format_response_count:
            # The requested format covers the most widths, so it is selected if at least 25% of the choices have it.
            should_select_requested_format = 4 * self._format_counts[None] >= self._format_counts.total()
            self.is_selected, self.selected_format = (
                True,
                None if should_select_requested_format else most_frequent_format,
            )

    def filter_choices(self, choices: Sequence[Choice]) -> list[Choice]:
        """Return the choices that have the selected format; none until a format is selected."""
        return [choice for choice in choices if self.is_selected and get_format_key(choice) == self.selected_format]
