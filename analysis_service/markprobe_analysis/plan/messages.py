"""Sentences that the verdict and several tests render from codes and fields. No behavior depends on their text."""

from collections.abc import Sequence

from markprobe_api.v1.evidence_pb2 import Observation

MAX_QUOTE_LENGTH = 120
NOT_DETECTED_REASON = "no test detected a watermark, which rules out only the listed schemes and parameters"


def format_sentence(clause: str) -> str:
    """Return a lower-case clause as a sentence."""
    return f"{clause[0].upper()}{clause[1:]}."


def quote_text(text: str) -> str:
    """Return `text` on one line, truncated and in quotation marks."""
    line = " ".join(text.split())
    return f'"{line[:MAX_QUOTE_LENGTH]}{"…" * (len(line) > MAX_QUOTE_LENGTH)}"' if line else "empty"


def describe_mismatch(observation: Observation) -> str:
    """Return a clause with the actual text of an unusable response, and the expected text if it was recorded."""
    expected_clause = (
        f", expected text like {quote_text(observation.expected_text)}" if observation.expected_text else ""
    )
    return f"the last response was {quote_text(observation.text)}{expected_clause}"


def describe_widths(widths: range) -> str:
    """Return a non-empty range of context widths as part of a `SchemeBound.bound`."""
    return f"context width {widths[0]} to {widths[-1]}"


def describe_early_stop(blocker_clause: str) -> str:
    """Return the reason of an unfinished audit that can no longer reach `not_detected`."""
    return f"the audit stopped early, and {blocker_clause}"


def describe_missing_verdict(key_summaries: Sequence[str]) -> str:
    """Return the reason of an audit without detectors. `key_summaries` are from tests that use the operator's key."""
    prefix = (
        f"{key_summaries[0]}, but that is not a blind" if key_summaries else "these tests describe a model and give no"
    )
    return f"{prefix} verdict; run the default tests for one"
