"""Determines whether a reference differs from its target only in that a watermark is disabled."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from markprobe_api.identity import CONTENT_FIELDS
from markprobe_api.settings import TargetSettings
from markprobe_probe.targets import LAB_PROVIDERS

IGNORED_SETTINGS = {"concurrency", "key_file", "prices", "reference", "reference_fields", "timeout"}
"""Settings that affect neither the responses nor which deployment returns them."""
DISABLED_VALUES = (False, None, "off", "none", "disabled", "false")

_WATERMARK_NAME_PATTERN = re.compile(r"watermark|synth_?id", re.IGNORECASE)
_NEGATED_NAME_PATTERN = re.compile(r"disable|skip|bypass|opt_?out|(^|[._])no_?w", re.IGNORECASE)
_GENERATION_NAME_PATTERN = re.compile(
    r"sampl|temp|top_|pena|beam|think|reason|prompt|token|eos|stop|logit|lora|adapter|cach|specul|safe|search|raw"
    r"|provider|model|rout|fallback|echo|greedy|quant|guard|filter",
    re.IGNORECASE,
)
"""Matches the engines' fields that change the output in other ways, such as `do_sample` and `enable_thinking`."""


def is_watermark_switch(target: TargetSettings, reference: TargetSettings) -> bool:
    """Return whether any difference between the responses of `target` and `reference` must be due to a watermark.

    The result does not reveal whether a lab target has a watermark.
    """
    setting_names = TargetSettings.model_fields.keys() - IGNORED_SETTINGS - {"request_fields", "watermark"}
    if any(getattr(target, name) != getattr(reference, name) for name in setting_names):
        return False
    if not (changes := list_field_changes(target.request_fields, reference.request_fields)):
        return target.model.partition("/")[0] in LAB_PROVIDERS and not reference.watermark
    return all(_is_watermark_disabled_by_change(*change) for change in changes)


def list_field_changes(
    old_fields: Mapping[str, Any], new_fields: Mapping[str, Any], prefix: str = ""
) -> list[tuple[str, Any, Any]]:
    """Return the dotted path, old value and new value of each differing leaf. An absent leaf has the value None."""
    changes = []
    for name in sorted(old_fields.keys() | new_fields.keys()):
        old_value, new_value = _decode_object(old_fields.get(name)), _decode_object(new_fields.get(name))
        if isinstance(old_value, dict | None) and isinstance(new_value, dict | None):
            changes += list_field_changes(old_value or {}, new_value or {}, f"{prefix}{name}.")
        elif old_value != new_value:
            changes.append((prefix + name, old_value, new_value))
    return changes


def _decode_object(value: Any) -> Any:
    """Decode a string that contains a JSON object, such as the `generation_config` of `transformers serve`."""
    with suppress(TypeError, ValueError):
        if isinstance(decoded_value := json.loads(value), dict):
            return decoded_value
    return value


def _is_watermark_disabled_by_change(path: str, old_value: Any, new_value: Any) -> bool:
    if not _WATERMARK_NAME_PATTERN.search(path):
        # A custom watermark field may have any name, so it must be a boolean with no other use in any engine.
        is_standard_field = path.partition(".")[0] in CONTENT_FIELDS or _GENERATION_NAME_PATTERN.search(path)
        return new_value is False and not (is_standard_field or _NEGATED_NAME_PATTERN.search(path))
    if _NEGATED_NAME_PATTERN.search(path):
        return new_value is True
    return new_value in DISABLED_VALUES and (old_value is None or old_value not in DISABLED_VALUES)
