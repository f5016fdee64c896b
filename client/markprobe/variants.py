"""The request variants of `coverage`, and their overrides of an audit's keywords."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from markprobe_api.errors import UsageError
from markprobe_api.settings import Variant

PLAIN_VARIANT = "plain"
BUILT_IN_VARIANTS = {
    "stream": Variant(reply_format="stream"),
    "json": Variant(reply_format="json"),
    "tool": Variant(reply_format="tool"),
    "low-temperature": Variant(request_fields={"temperature": 0.7}),
    # Engines intentionally do not watermark the following requests.
    "greedy": Variant(request_fields={"temperature": 0}, expect="informational"),
    "seed": Variant(request_fields={"seed": 1234}, expect="informational"),
    "opt-out": Variant(request_fields={"watermarking": False}, expect="informational", rejection_passes=True),
    "opt-out-sglang": Variant(
        request_fields={"watermark": {"enabled": False}}, expect="informational", rejection_passes=True
    ),
}


def select_variants(names: Sequence[str], configured_variants: Mapping[str, Variant]) -> dict[str, Variant]:
    """Return the variants in `names`, or all if it is empty, without the plain request.

    Informational variants are sorted last, so that an exhausted budget skips them first.
    """
    if PLAIN_VARIANT in configured_variants:
        raise UsageError(f"No variant may be named {PLAIN_VARIANT}; the target's settings define that request.")
    variants = dict(BUILT_IN_VARIANTS)
    for name, variant in configured_variants.items():
        overrides = {field: getattr(variant, field) for field in variant.model_fields_set}
        variants[name] = variants.get(name, Variant()).model_copy(update=overrides)
        if not apply_variant(variants[name], {}):
            raise UsageError(f"The variant {name} does not modify the request.")
    for name in set(names) - {PLAIN_VARIANT, *variants}:
        suggestions = get_close_matches(name, variants) or variants
        raise UsageError(f"There is no variant named {name!r}; try {', '.join(suggestions)}.")
    selected_names = [name for name in names or variants if name != PLAIN_VARIANT]
    selected_names.sort(key=lambda name: variants[name].expect == "informational")
    return {name: variants[name] for name in selected_names}


def apply_variant(variant: Variant, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the plain request's `keywords` with the overrides of `variant`."""
    overrides = variant.model_dump(exclude={"expect", "rejection_passes"}, exclude_defaults=True)
    if variant.headers:
        overrides["headers"] = {name: value.get_secret_value() for name, value in variant.headers.items()}
    if "temperature" in variant.request_fields:
        overrides["temperature"] = None
    for table_name in overrides.keys() & {"headers", "request_fields"}:
        overrides[table_name] = (keywords.get(table_name) or {}) | overrides[table_name]
    return {**keywords, **overrides}
