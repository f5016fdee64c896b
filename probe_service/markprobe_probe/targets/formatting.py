"""Applies the user's template and output format to prompts, and extracts the output text from responses."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic_core import from_json

from markprobe_api.errors import UsageError
from markprobe_probe.targets.base import Token

OutputFormat = Literal["text", "json", "tool"]

PROMPT_PLACEHOLDER = "{prompt}"
MAX_USER_MESSAGES = 5
TOOL_NAME = "submit_lines"
TOOL_DESCRIPTION = "Hands in the answer, line by line."
OUTPUT_SCHEMA = {
    "type": "object",
    "properties": {"lines": {"type": "array", "items": {"type": "string"}}},
    "required": ["lines"],
    "additionalProperties": False,
}
FORMAT_INSTRUCTIONS: dict[OutputFormat, str] = {
    "text": "",
    "json": '\n\nAnswer in JSON, as {"lines": ["..."]}, with one string for each line.',
    "tool": f"\n\nAnswer by calling {TOOL_NAME}, with one string for each line.",
}

_REASONING_START_PATTERN = re.compile(r"\s*(<think(ing)?>|\[THINK]|<\|channel\|>analysis|<\|channel>thought)")
_COMPLETE_REASONING_PATTERN = re.compile(
    r".*(</think(ing)?>|\[/THINK]|<\|channel\|>final<\|message\|>|<channel\|>)\s*", re.DOTALL
)
_REASONING_TAG_PATTERN = re.compile(
    r"</?think(ing)?>|\[/?THINK]|<\|channel\|>(analysis|final)|<\|start\|>assistant|<\|(message|end)\|>"
    r"|<\|channel>thought|<channel\|>"
)


@dataclass(frozen=True)
class PromptFormatter:
    """Formats prompts with the user's `template` and the instruction for `output_format`."""

    template: str = PROMPT_PLACEHOLDER
    output_format: OutputFormat = "text"

    def __post_init__(self) -> None:
        if (placeholder_count := self.template.count(PROMPT_PLACEHOLDER)) != 1:
            raise UsageError(
                f"prompt_template must contain {PROMPT_PLACEHOLDER} exactly once, got {placeholder_count} occurrences."
            )

    @property
    def added_text(self) -> str:
        """The text that is added to each user message."""
        return self.template.replace(PROMPT_PLACEHOLDER, "") + FORMAT_INSTRUCTIONS[self.output_format]

    @property
    def max_added_tokens(self) -> int:
        """Upper bound on the tokens added to a prompt, at one token per byte."""
        return MAX_USER_MESSAGES * len(self.added_text.encode())

    def format_messages(self, messages: Sequence[dict[str, str]]) -> list[dict[str, str]]:
        """Format every message, so that few-shot examples match the final request and its expected output."""
        return [
            {"role": message["role"], "content": self._format_content(message["role"], message["content"])}
            for message in messages
        ]

    def _format_content(self, role: str, text: str) -> str:
        if role == "user":
            return self.template.replace(PROMPT_PLACEHOLDER, text) + FORMAT_INSTRUCTIONS[self.output_format]
        return json.dumps({"lines": text.splitlines()}) if self.output_format == "json" else text


def parse_json_lines(text: str) -> str | None:
    """Return the `lines` of a JSON response, which may be fenced or truncated, as text. Return None for other input."""
    try:
        lines = from_json(text[text.index("{") :], allow_partial="trailing-strings").get("lines", [])
        return lines if isinstance(lines, str) else "\n".join(lines)
    except (ValueError, TypeError):
        return None


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the inline reasoning, with its tags replaced by spaces, and the output text.

    The opening tag is optional, because some chat templates include it in the prompt.
    """
    if match := _COMPLETE_REASONING_PATTERN.match(text):
        return mask_reasoning_tags(match[0]), text[match.end() :]
    return (mask_reasoning_tags(text), "") if _REASONING_START_PATTERN.match(text) else ("", text)


def mask_reasoning_tags(reasoning: str) -> str:
    """Replace tags with spaces, so an empty block is whitespace but keeps its length for token estimates."""
    return _REASONING_TAG_PATTERN.sub(lambda tag: " " * len(tag[0]), reasoning)


def get_max_reasoning_tokens(reasoning_text: str) -> int:
    """Return an upper bound on the tokens of `reasoning_text`. No tokenizer emits more than one token per byte."""
    return len(reasoning_text.strip().encode(errors="replace"))


def select_output_tokens(output_text: str, tokens: Sequence[Token]) -> list[Token]:
    """Return the `tokens` of `output_text`, without reasoning and end tokens, or [] if their text differs."""
    start_offset = "".join(token.text for token in tokens).rfind(output_text)
    selected_tokens, end_offset = [], 0
    for token in tokens:
        end_offset += len(token.text)
        if end_offset > start_offset and end_offset - len(token.text) < start_offset + len(output_text):
            selected_tokens.append(token)
    selected_text = "".join(token.text for token in selected_tokens)
    return (
        selected_tokens
        if selected_text.strip() == output_text.strip() and all(token.top_logprobs for token in selected_tokens)
        else []
    )


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON can encode but UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def estimate_token_count(*texts: str) -> int:
    """Estimate a token count at three bytes per token: prose has about 4 bytes, and probe contexts about 2."""
    return sum((len(text.encode(errors="replace")) + 2) // 3 for text in texts)
