"""Rejects parsed JSON and TOML that recursive code or integer formatting could not process."""

from typing import Any

from markprobe_api import limits
from markprobe_api.errors import UsageError

_INTEGER_BOUND = 10**limits.MAX_INTEGER_DIGITS


def check_json_limits(value: Any, source: str) -> None:
    """Raise `UsageError`, naming `source`, if `value` exceeds `MAX_NESTING_DEPTH` or `MAX_INTEGER_DIGITS`."""
    stack = [(value, 1)]
    while stack:
        node, depth = stack.pop()
        if isinstance(node, dict | list | tuple):
            if depth > limits.MAX_NESTING_DEPTH:
                raise create_depth_error(source)
            stack += [(child, depth + 1) for child in (node.values() if isinstance(node, dict) else node)]
        elif isinstance(node, int) and abs(node) >= _INTEGER_BOUND:
            raise create_integer_error(source)


def create_depth_error(source: str) -> UsageError:
    """Return the error for excessive nesting, which a parser reports as `RecursionError`."""
    return UsageError(f"{source} is nested too deeply; the limit is {limits.MAX_NESTING_DEPTH} levels.")


def create_integer_error(source: str) -> UsageError:
    """Return the error for an oversized integer, which a parser reports as a plain `ValueError`."""
    return UsageError(f"{source} contains an integer of more than {limits.MAX_INTEGER_DIGITS} digits.")
