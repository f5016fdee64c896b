"""Detects conflicts between the `reasoning` setting and request fields. Adapters map the level to vendor fields."""

from collections.abc import Mapping
from typing import Any

from markprobe_api.errors import UsageError
from markprobe_api.settings import ReasoningLevel

CompatibleValues = Mapping[ReasoningLevel, tuple[object, ...]]

EFFORT_BY_LEVEL: Mapping[ReasoningLevel, str] = {"off": "none", "low": "low"}
"""The value of `reasoning_effort` for each level."""

_EFFORT_VALUES: CompatibleValues = {level: (effort,) for level, effort in EFFORT_BY_LEVEL.items()}
_BOOLEAN_VALUES: CompatibleValues = {"off": (False,), "low": (True, "low")}
_BUDGET_VALUES: CompatibleValues = {"off": (0,), "low": ()}
_COMPATIBLE_VALUES: Mapping[str, CompatibleValues] = {
    "reasoning_effort": _EFFORT_VALUES,
    "reasoning.effort": _EFFORT_VALUES,
    "reasoning.enabled": _BOOLEAN_VALUES,
    "reasoning.max_tokens": _BUDGET_VALUES,
    "chat_template_kwargs.reasoning_effort": _EFFORT_VALUES,
    "chat_template_kwargs.enable_thinking": _BOOLEAN_VALUES,
    "chat_template_kwargs.thinking": _BOOLEAN_VALUES,
    "enable_thinking": _BOOLEAN_VALUES,
    "think": _BOOLEAN_VALUES,
    "thinking.type": {"off": ("disabled", "between_tools"), "low": ("adaptive", "enabled")},
    "thinking.budget_tokens": _BUDGET_VALUES,
    # Anthropic's effort also applies to a model with reasoning disabled, so it cannot contradict `off`.
    "output_config.effort": {"low": ("low",)},
    "generationConfig.thinkingConfig.thinkingLevel": _EFFORT_VALUES,
    "generationConfig.thinkingConfig.thinkingBudget": _BUDGET_VALUES,
}
"""The request fields that control reasoning, and the values of each that are compatible with a level."""


def check_reasoning_conflicts(level: ReasoningLevel, fields: Mapping[str, Any]) -> None:
    """Raise `UsageError` if one of the request's `fields` contradicts `level`."""
    for path, compatible_values in _COMPATIBLE_VALUES.items():
        value: Any = fields
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if value is None or level not in compatible_values:
            continue
        if (value.lower() if isinstance(value, str) else value) not in compatible_values[level]:
            raise UsageError(f"--reasoning {level} contradicts the request field {path}; remove one of them.")
