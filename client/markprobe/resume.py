"""Stores each audit's target spec on the client, since the analysis service must not receive it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from pydantic import BaseModel

from markprobe.files import write_file
from markprobe_api.errors import ServiceError, UsageError
from markprobe_api.identity import SETTINGS_MUTABLE_ON_RESUME
from markprobe_api.redaction import find_field_secrets, find_url_secrets
from markprobe_api.settings import TargetSettings
from markprobe_api.v1.audit_pb2 import AuditOptions, TargetInfo
from markprobe_api.v1.target_pb2 import TargetSpec

PATH_SETTINGS = [name for name, field in TargetSettings.model_fields.items() if field.annotation == Path | None]
ENTRY_LABEL_BY_FIELD_TABLE = {"request_fields": "request field", "reference_fields": "reference field"}
ENTRY_LABEL_BY_TABLE = {"headers": "header", "extra_query": "query parameter", **ENTRY_LABEL_BY_FIELD_TABLE}


class _WithheldSettings(BaseModel):
    """The names of the settings that `_split_secret_settings` excluded from the resume file."""

    headers: list[str] = []
    extra_query: list[str] = []
    request_fields: list[str] = []
    reference_fields: list[str] = []
    base_url: bool = False

    def list_missing_settings(self, settings: dict[str, Any]) -> list[str]:
        """Describe each withheld setting that `settings` lacks."""
        missing_settings = [
            f"the {entry_label} {name}"
            for table_name, entry_label in ENTRY_LABEL_BY_TABLE.items()
            for name in getattr(self, table_name)
            if name.lower() not in map(str.lower, settings.get(table_name, {}))
        ]
        return missing_settings + (["--base-url"] if self.base_url and "base_url" not in settings else [])


class _ResumeFile(BaseModel):
    spec: dict[str, Any]
    withheld: _WithheldSettings


class ResumeFiles:
    """One file with mode 0600 per audit. Secrets are not stored, so the user must supply them again to resume."""

    def __init__(self, home: Path) -> None:
        self._directory = home / "resume"

    def save_spec(self, audit_id: str, spec: TargetSpec, previous_withheld_names: dict[str, Any] | None = None) -> None:
        """Write `spec` without its secrets."""
        settings, withheld_names = _split_secret_settings(_parse_settings(spec))
        withheld_names |= previous_withheld_names or {}
        settings |= {name: str(Path(settings[name]).absolute()) for name in PATH_SETTINGS if settings.get(name)}
        spec_fields = json_format.MessageToDict(spec) | {"settingsJson": json.dumps(settings)}
        try:
            for directory in (self._directory.parent, self._directory):
                directory.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ServiceError(f"Cannot create {self._directory}: {error.strerror}; set MARKPROBE_HOME.") from None
        write_file(
            self._get_path(audit_id), [json.dumps({"spec": spec_fields, "withheld": withheld_names})], is_private=True
        )

    def has_spec(self, audit_id: str) -> bool:
        """Return whether the resume file of `audit_id` exists."""
        return self._get_path(audit_id).exists()

    def restore_spec(self, audit_id: str, target_name: str, overrides: TargetSpec) -> TargetSpec:
        """Return the saved spec merged with `overrides`."""
        spec, saved_settings, withheld_names = TargetSpec(name=target_name), {}, _WithheldSettings()
        if (path := self._get_path(audit_id)).exists():
            try:
                resume_file = _ResumeFile.model_validate_json(path.read_bytes())
                spec, withheld_names = json_format.ParseDict(resume_file.spec, spec), resume_file.withheld
                saved_settings = _parse_settings(spec)
                TargetSettings.model_validate(saved_settings | {"model": target_name})
            except (OSError, ValueError, TypeError, RecursionError, json_format.ParseError):
                raise UsageError(
                    f"The resume file {path} is empty, corrupt or unreadable; restore it, or start a new audit. "
                    f"`markprobe show {audit_id}` still prints the stored report."
                ) from None
            # An earlier version stored secret request fields.
            if any(_split_secret_settings(saved_settings)[1].values()):
                self.save_spec(audit_id, spec, withheld_names.model_dump(exclude_defaults=True))
        override_settings = _parse_settings(overrides)
        if missing_settings := withheld_names.list_missing_settings(override_settings):
            raise UsageError(f"Credentials are never stored, so pass {' and '.join(missing_settings)} again to resume.")
        for table_name in ENTRY_LABEL_BY_FIELD_TABLE.keys() & override_settings.keys():
            override_settings[table_name] = saved_settings.get(table_name, {}) | override_settings[table_name]
        spec.MergeFrom(overrides)
        spec.settings_json = json.dumps(saved_settings | override_settings)
        return spec

    def remove_watermark(self, audit_id: str) -> None:
        """Remove a lab watermark, which may contain a key, from the file of an audit that has finished."""
        path = self._get_path(audit_id)
        if path.exists() and (resume_file := json.loads(path.read_bytes()))["spec"].pop("watermark", None):
            write_file(path, [json.dumps(resume_file)], is_private=True)

    def delete_spec(self, audit_id: str) -> None:
        """Delete the audit's resume file, if it exists."""
        self._get_path(audit_id).unlink(missing_ok=True)

    def _get_path(self, audit_id: str) -> Path:
        return self._directory / f"{Path(audit_id).name}.json"


def check_options_unchanged(requested_options: AuditOptions, stored_options: AuditOptions) -> None:
    """Raise `UsageError` if `requested_options` changes a field other than `budget`: that invalidates the p-value."""
    for field, value in requested_options.ListFields():
        stored_value = getattr(stored_options, field.name)
        is_equal = set(value) == set(stored_value) if field.name == "tests" else value == stored_value
        if not is_equal and field.name != "budget":
            raise UsageError(f"An audit's options are immutable, so --{field.name.replace('_', '-')} cannot change.")


def has_identity_settings(overrides: TargetSpec) -> bool:
    """Return whether `overrides` names a target or contains any setting that is part of its identity."""
    return bool(
        overrides.name
        or overrides.watermark
        or overrides.access
        or _parse_settings(overrides).keys() - SETTINGS_MUTABLE_ON_RESUME
    )


def matches_public_settings(spec: TargetSpec, current_target: TargetInfo, stored_target: TargetInfo) -> bool:
    """Compare targets without the fingerprint's salt. False if `spec` contains a setting that reports omit."""
    settings, withheld_names = _split_secret_settings(_parse_settings(spec))
    has_public_fields = settings.pop("request_fields", {}).keys() <= stored_target.settings.keys()
    has_public_settings = settings.keys() <= {"base_url", "api", "reply_format", *SETTINGS_MUTABLE_ON_RESUME}
    is_comparable = (
        has_public_fields and has_public_settings and not spec.watermark and not any(withheld_names.values())
    )
    return is_comparable and (current_target.access, current_target.settings) == (
        stored_target.access,
        stored_target.settings,
    )


def _split_secret_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split the JSON `settings` of a target into the non-secret settings and the names of the secret settings.

    The second return value maps a table to the names of its withheld entries, and `base_url` to whether it is withheld.
    """
    public_settings = dict(settings)
    withheld_names: dict[str, Any] = {
        table_name: list(public_settings.pop(table_name, None) or {}) for table_name in ("headers", "extra_query")
    }
    withheld_names["base_url"] = bool(find_url_secrets(public_settings.get("base_url") or ""))
    if withheld_names["base_url"]:
        del public_settings["base_url"]
    for table_name in ENTRY_LABEL_BY_FIELD_TABLE:
        fields = public_settings.get(table_name) or {}
        withheld_names[table_name] = [name for name, value in fields.items() if list(find_field_secrets(value, name))]
        if fields:
            public_settings[table_name] = {
                name: fields[name] for name in fields if name not in withheld_names[table_name]
            }
    return public_settings, withheld_names


def _parse_settings(spec: TargetSpec) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(spec.settings_json or "{}")
    return settings
