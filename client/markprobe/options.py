"""Validates an audit's keywords and converts them to request messages."""

import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, SecretStr, ValidationError, field_validator
from pydantic_core import to_jsonable_python

from markprobe.inputs import read_baseline, read_prefixes
from markprobe_api.errors import UsageError
from markprobe_api.json_limits import check_json_limits
from markprobe_api.results.report import Report
from markprobe_api.settings import TargetSettings, describe_validation_error
from markprobe_api.v1.audit_pb2 import Access, AuditOptions, Budget
from markprobe_api.v1.target_pb2 import TargetSpec

Target = str | Callable[..., Any]
TARGET_KEYWORDS = TargetSettings.model_fields.keys() - {"model", "watermark"}


def split_names(names: str | Sequence[str]) -> list[str]:
    """Split a string at commas and whitespace. A sequence is returned as a list."""
    return names.replace(",", " ").split() if isinstance(names, str) else list(names)


class Options(BaseModel):
    """Every keyword of `audit`. The keys of a `[targets.NAME]` table are collected in `settings`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    settings: dict[str, Any]
    watermark: str | Callable[..., Any] | None = None
    access: Literal["text", "logprobs", "logits"] | None = None
    temperature: float | None = Field(default=None, ge=0)

    tests: list[str] = []
    alpha: float | None = None
    seed: NonNegativeInt | None = Field(default=None, lt=2**64)
    max_window: NonNegativeInt | None = Field(default=None, lt=2**32)
    no_early_stop: bool = False
    verdict_only: bool = False
    samples: NonNegativeInt | None = Field(default=None, lt=2**32)
    prefixes: Path | list[str] = []
    paper_prompt: bool = False
    baseline: str | Path | Report | None = None
    save_baseline: str | None = None
    min_strength: float | None = None
    labels: dict[str, str] = {}

    max_requests: NonNegativeInt | None = Field(default=None, lt=2**32)
    max_total_tokens: NonNegativeInt | None = Field(default=None, lt=2**63)
    max_cost: float | None = None

    expect: Literal["watermarked", "unmarked", "key"] | None = None
    deadline: float | None = Field(default=None, gt=0, le=1e8)

    @field_validator("tests", mode="before")
    @classmethod
    def _split_test_names(cls, tests: Any) -> Any:
        return split_names(tests) if isinstance(tests, str) else tests

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        """Validate `keywords`. A value of None selects the default."""
        option_values = {name: value for name, value in keywords.items() if value is not None}
        settings = {name: option_values.pop(name) for name in TARGET_KEYWORDS & option_values.keys()}
        try:
            return cls.model_validate({"settings": settings, **option_values})
        except ValidationError as error:
            raise UsageError(f"In the audit's options, {describe_validation_error(error)}.") from None

    def build_target_spec(self, target: Target | None) -> TargetSpec:
        """Return the spec for the probe service. A callable is registered in this process and referenced by name."""
        settings = dict(self.settings)
        if self.temperature is not None:
            settings["request_fields"] = {**settings.get("request_fields", {}), "temperature": self.temperature}
        if isinstance(prices := settings.get("prices"), tuple | list):
            settings["prices"] = dict(zip(("input", "output"), prices, strict=False))
        for name in ("headers", "extra_query"):
            if isinstance(setting_table := settings.get(name), dict):
                # JSON serialization would mask a `SecretStr`.
                settings[name] = {
                    key: value.get_secret_value() if isinstance(value, SecretStr) else value
                    for key, value in setting_table.items()
                }
        if callable(reference := settings.get("reference")):
            settings["reference"] = _register_target(reference)
        check_json_limits(settings, "A request field or setting")
        watermark = self.watermark
        if callable(watermark):
            _check_processor_factory(watermark)
            from markprobe_probe.lab import watermarks

            watermark = _register_function(watermark, watermarks.register_processor, "custom-")
        if callable(target):
            target = _register_target(target)
        try:
            return TargetSpec(
                name=(target or "").strip(),
                watermark=watermark or "",
                access=Access.Value(f"ACCESS_{self.access or 'unspecified'}".upper()),
                settings_json=json.dumps(settings, default=to_jsonable_python, allow_nan=False),
            )
        except (AttributeError, TypeError, ValueError):
            raise UsageError(
                "target must be a name or a function, and its settings must be JSON-serializable."
            ) from None

    def build_audit_options(self, analyze_export: Callable[[Path], Report]) -> tuple[AuditOptions, str]:
        """Return the options for the analysis service, and the JSON report of a baseline that it does not store."""
        options = AuditOptions(
            **self.model_dump(include=set(AuditOptions.DESCRIPTOR.fields_by_name) - {"prefixes", "baseline"}),
            prefixes=read_prefixes(self.prefixes) if isinstance(self.prefixes, Path) else self.prefixes,
            budget=Budget(**self.model_dump(include=set(Budget.DESCRIPTOR.fields_by_name))),
        )
        options.baseline, report = read_baseline(self.baseline, analyze_export if self.min_strength else None)
        return options, report.model_dump_json() if report else ""


def _register_target(function: Callable[..., Any]) -> str:
    """Register `function` as a Python target, and return the target's name."""
    from markprobe_probe.targets import python

    return "python/" + _register_function(function, python.register_function)


def _check_processor_factory(factory: Callable[..., Any]) -> None:
    try:
        inspect.signature(factory).bind()
    except ValueError:  # A function of an extension module may have no signature.
        return
    except TypeError:
        raise UsageError(
            "watermark must be a function without arguments that returns a LogitsProcessor, not the processor itself, "
            "since each sequence requires its own instance; use watermark=lambda: MyProcessor(...)."
        ) from None


_functions_by_name: dict[str, Callable[..., Any]] = {}


def _register_function(
    function: Callable[..., Any], register_by_name: Callable[[str, Any], None], prefix: str = ""
) -> str:
    """Register `function`. Returns a name that is unique in this process and stable across runs of a script."""
    base_name = prefix + getattr(function, "__name__", type(function).__name__).strip("<>")
    name, suffix_number = base_name, 1
    while _functions_by_name.setdefault(name, function) != function:
        suffix_number += 1
        name = f"{base_name}-{suffix_number}"
    register_by_name(name, function)
    return name
