"""Resolves a `TargetSpec` to the settings of its target and reference, and to their fingerprint."""

import hmac
import json
import re
from typing import Any

from pydantic import ValidationError

from markprobe_api import limits
from markprobe_api.errors import UsageError
from markprobe_api.identity import SETTINGS_MUTABLE_ON_RESUME, get_routing_parameters
from markprobe_api.json_limits import check_json_limits
from markprobe_api.redaction import remove_credentials, split_url
from markprobe_api.request_file import expand_request
from markprobe_api.settings import Settings, TargetSettings, describe_validation_error
from markprobe_api.v1.target_pb2 import TargetSpec

OVERRIDABLE_SETTINGS = {
    "api",
    "concurrency",
    "prices",
    "prompt_template",
    "reasoning",
    "reference",
    "reference_fields",
    "reply_format",
    "request_fields",
    "timeout",
}
"""Settings that a caller of a served probe may override. None specifies a host, a file, code or a key."""
OVERRIDABLE_FIELDS = {
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "watermarking"),
}
"""Request fields that a served probe's caller may set to a number, boolean or null. Others could select a model."""
REQUEST_SETTINGS = {
    *("api", "concurrency", "dtype", "prompt_template", "reasoning", "reply_format"),
    *("request_fields", "request_file", "thinking_tokens", "timeout"),
}
"""Overrides that also apply to a reference at another endpoint. None of them is an address or a credential."""


def resolve_settings(spec: TargetSpec, settings: Settings, *, is_served: bool) -> TargetSettings:
    """Return the target's configured settings, merged with the overrides in `spec`."""
    configured_settings = settings.targets.get(spec.name)
    if configured_settings is None and (is_served or "/" not in spec.name):
        configured_names = ", ".join(settings.targets) or "none"
        hint = "a served probe accepts only configured targets" if is_served else "other targets are PROVIDER/MODEL"
        raise UsageError(f"Unknown target {spec.name[:100]!r} (configured targets: {configured_names}); {hint}.")
    base_settings, overrides = configured_settings or TargetSettings(model=spec.name), _parse_overrides(spec)
    merged_fields = dict(base_settings) | overrides | ({"watermark": spec.watermark} if spec.watermark else {})
    for table_name in ("headers", "extra_query", "request_fields"):
        if isinstance(overrides.get(table_name), dict):
            merged_fields[table_name] = getattr(base_settings, table_name) | overrides[table_name]
    try:
        target_settings = TargetSettings.model_validate(merged_fields)
    except ValidationError as error:
        raise UsageError(f"In the target's settings, {describe_validation_error(error)}.") from None
    if is_served:
        _check_overrides_allowed(overrides, target_settings, base_settings)
        if overrides.get("reference") and target_settings.reference not in settings.targets:
            raise UsageError("On a served probe, reference must be the name of a target in the probe's settings file.")
    # The fingerprint covers the request file's content, not its path.
    target_settings = expand_request(target_settings)
    character_count = max(len(target_settings.prompt_template or ""), len(spec.watermark))
    if character_count > limits.MAX_PROMPT_CHARACTERS:
        raise UsageError(
            f"prompt_template and watermark must each have at most {limits.MAX_PROMPT_CHARACTERS:,} characters, "
            f"got {character_count:,}."
        )
    return target_settings


def resolve_reference(
    spec: TargetSpec, target_settings: TargetSettings, settings: Settings, *, is_served: bool
) -> TargetSettings | None:
    """Return the settings of the reference that `target_settings` specifies, or None if there is none."""
    name, fields = target_settings.reference, target_settings.reference_fields
    if not (name or fields):
        return None
    if not name:
        reference = target_settings
    elif name not in settings.targets and _get_provider(name) == _get_provider(target_settings.model):
        reference = target_settings.model_copy(update={"model": name, "watermark": None})
    else:
        overrides = _parse_overrides(spec)
        request_overrides = {key: overrides[key] for key in overrides.keys() & REQUEST_SETTINGS}
        reference_spec = TargetSpec(name=name, settings_json=json.dumps(request_overrides))
        # On a served probe, a `name` outside `settings.targets` can originate only in the settings file.
        reference = resolve_settings(reference_spec, settings, is_served=is_served and name in settings.targets)
        if "prices" in overrides and not reference.prices:
            reference.prices = target_settings.prices
    check_json_limits(fields, "reference_fields")
    updated_fields = {"request_fields": reference.request_fields | fields, "key_file": None}
    return expand_request(reference.model_copy(update=updated_fields))


def _get_provider(model: str) -> str | None:
    """Return the prefix of `model` that selects the service, such as `openai/` or `anthropic/bedrock/`."""
    match = re.match(r"\w+/((bedrock|vertex)/)?", model)
    return match[0] if match else None


def compute_fingerprint(spec: TargetSpec, target_settings: TargetSettings, *, is_served: bool) -> str:
    """Return an HMAC of the settings that affect responses. Its key, `spec.salt`, is never sent for analysis."""
    excluded_names = {*SETTINGS_MUTABLE_ON_RESUME, "headers", "extra_query", "reference", "reference_fields"}
    identity_fields = target_settings.model_dump(mode="json", exclude=excluded_names, exclude_defaults=True)
    routing = get_routing_parameters(target_settings)
    if is_served:  # Probes that serve the same target may each use different replicas.
        identity_fields.pop("base_url", None)
        routing.pop("default_url", None)
    elif target_settings.base_url:
        identity_fields["base_url"] = split_url(target_settings.base_url)[0]
    if fields := identity_fields.get("request_fields"):
        # Unlike a credential, a watermark's key changes the responses.
        identity_fields["request_fields"] = remove_credentials(fields) | {
            name: fields[name] for name in fields.keys() & {"watermark"}
        }
    identity = [
        identity_fields | routing,
        spec.access,
        sorted(map(str.lower, target_settings.headers)),
        bool(target_settings.key_file),
    ]
    identity_json = json.dumps(identity, sort_keys=True)
    return hmac.new(spec.salt.encode(), identity_json.encode(), "sha256").hexdigest()[:32]


def _parse_overrides(spec: TargetSpec) -> dict[str, Any]:
    try:
        overrides = json.loads(spec.settings_json or "{}")
    except (ValueError, RecursionError):
        overrides = None
    if not isinstance(overrides, dict):
        raise UsageError("The target's settings_json must be a JSON object.")
    return overrides


def _check_overrides_allowed(
    overrides: dict[str, Any], target_settings: TargetSettings, base_settings: TargetSettings
) -> None:
    fields = [*overrides.get("request_fields", {}).items(), *overrides.get("reference_fields", {}).items()]
    forbidden_names = [
        *(name for name in overrides if name not in OVERRIDABLE_SETTINGS),
        *(name for name, value in fields if not _is_overridable_field(name, value)),
        *(
            f"a higher {name}"
            for name in ("concurrency", "timeout")
            if getattr(target_settings, name) > getattr(base_settings, name)
        ),
    ]
    if forbidden_names:
        raise UsageError(f"A served probe accepts {forbidden_names[0][:100]} only from the probe's settings file.")


def _is_overridable_field(name: str, value: Any) -> bool:
    if name == "watermark":  # SGLang's watermark toggle. The object's other fields could select a key.
        return value in ({"enabled": True}, {"enabled": False})
    return name in OVERRIDABLE_FIELDS and isinstance(value, int | float | None)
