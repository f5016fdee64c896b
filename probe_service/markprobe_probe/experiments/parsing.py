"""Parses chat model responses, which may contain preambles, code fences, markdown, quotes and punctuation.

Several experiments use this module; it is not an experiment itself.
"""

import re
from dataclasses import dataclass

from markprobe_api.v1.evidence_pb2 import ContextFormat

PREAMBLE_TOKEN_COUNT = 16
"""Output tokens reserved for a preamble and a code fence."""
PREAMBLE_LINE_COUNT = 2
"""Non-empty lines reserved for a preamble and an opening code fence."""

WORD_PATTERN = r"[^\W\d_]{2,}"
_SEPARATOR_PATTERN = r"(?:[^\w\n]|_){1,8}"
"""Spaces, punctuation and markdown between two words of one line."""
_WORD_AFTER_SUFFIX_REGEX = re.compile(f"({_SEPARATOR_PATTERN})({WORD_PATTERN})")
_LAST_WORD_REGEX = re.compile(rf"([^\W\d_]+)({_SEPARATOR_PATTERN})\Z")
_LETTERS_REGEX = re.compile(r"[^\W\d_]+")
_CODE_FENCE_REGEX = re.compile(r"\s*(?:```|~~~)[\w+-]*\s*")
_PREAMBLE_REGEX = re.compile(r"(?:.*:|\D*!)[\s*_]*")
_INLINE_PREAMBLE_REGEX = re.compile(r"[^:\n]*:[*_]*\s")
_MAX_LINE_PREFIX_CHARACTERS = 400


@dataclass(frozen=True)
class ParsedChoice:
    """A word that follows a context suffix in a response."""

    word: str
    context: str
    """The response text from the start of the line prefix (or of the context suffix) up to the word."""
    context_format: ContextFormat | None
    """The differences between `context` and the requested text, or None if they are equal."""


def parse_choice(text: str, line_prefix: str, context_suffix: str) -> ParsedChoice | None:
    """Return the word after `context_suffix`, or None if there is none.

    Of the occurrences of `context_suffix` that follow the longest suffix of `line_prefix`, only the first is parsed,
    because a watermark may skip a repeated context. An occurrence without a line prefix must start its line.
    """
    escaped_letters = [re.escape(letter) for letter in context_suffix]
    pattern = escaped_letters[0] + (r"([ -]?)" + r"\1".join(escaped_letters[1:]) if len(context_suffix) > 1 else "()")
    occurrences = []
    for match in re.finditer(rf"(?<![^\W_]){pattern}(?![^\W_])", text):
        preceding_text = text[max(match.start() - _MAX_LINE_PREFIX_CHARACTERS, 0) : match.start()].rpartition("\n")[2]
        word_count, matched_prefix, leading_separator = _match_line_prefix(preceding_text, line_prefix)
        if word_count or not _LETTERS_REGEX.search(preceding_text):
            occurrences.append((word_count, matched_prefix, leading_separator, match))
    if not occurrences:
        return None
    word_count, matched_prefix, leading_separator, match = max(occurrences, key=lambda occurrence: occurrence[0])
    if not (word_match := _WORD_AFTER_SUFFIX_REGEX.match(text, match.end())):
        return None
    trailing_separator, word = word_match.groups()
    context = matched_prefix + leading_separator + match[0] + trailing_separator
    context_format = ContextFormat(
        line_prefix_word_count=word_count,
        text_before_suffix=leading_separator,
        text_inside_suffix=match[1],
        text_after_suffix=trailing_separator,
    )
    is_exact = context == f"{line_prefix} {' '.join(context_suffix)} "
    return ParsedChoice(word, context, None if is_exact else context_format)


def strip_preamble(text: str) -> str:
    """Remove code fences, leading blank lines, and leading lines that end in a colon or are exclamations."""
    lines = [line for line in text.splitlines(keepends=True) if not _CODE_FENCE_REGEX.fullmatch(line)]
    while len(lines) > 1 and (not lines[0].strip() or _PREAMBLE_REGEX.fullmatch(lines[0])):
        if not "".join(lines[1:]).strip():
            break
        del lines[0]
    return "".join(lines)


def parse_words(text: str) -> list[str]:
    """Return the words in `text`, without a preamble (also one on the same line), numbering or punctuation."""
    body = strip_preamble(text)
    preamble_match = _INLINE_PREAMBLE_REGEX.match(body)
    return _LETTERS_REGEX.findall(body, preamble_match.end() if preamble_match else 0)


def _match_line_prefix(preceding_text: str, line_prefix: str) -> tuple[int, str, str]:
    """Return the word count, text and separator of the longest suffix of `line_prefix` that ends `preceding_text`."""
    if last_word_match := _LAST_WORD_REGEX.search(preceding_text):
        prefix_text, words = preceding_text[: last_word_match.end(1)], line_prefix.split()
        for start_index in range(len(words)):
            suffix = " ".join(words[start_index:])
            if prefix_text.endswith(suffix) and (
                start_index == 0 or not prefix_text.removesuffix(suffix)[-1:].isalpha()
            ):
                return len(words) - start_index, suffix, last_word_match[2]
    markup_match = re.search(r"(?:[^\w\s]|_){0,8}\Z", preceding_text)
    return 0, "", markup_match[0] if markup_match else ""
