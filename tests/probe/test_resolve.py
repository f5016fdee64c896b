"""Target resolution, and the overrides that a served probe accepts."""

import json

import pytest

from markprobe.options import Options
from markprobe.variants import BUILT_IN_VARIANTS, apply_variant
from markprobe_api.errors import UsageError
from markprobe_api.settings import Settings, TargetSettings, Variant
from markprobe_api.v1.target_pb2 import TargetSpec
from markprobe_probe.resolve import OVERRIDABLE_SETTINGS, compute_fingerprint, resolve_settings

SETTINGS = Settings(
    targets={"prod": {"model": "openai/m", "headers": {"a": "1"}, "request_fields": {"top_p": 0.9, "user": "me"}}}
)


def build_spec(name="prod", watermark="", salt="", **overrides):
    return TargetSpec(name=name, watermark=watermark, salt=salt, settings_json=json.dumps(overrides))


def resolve_fingerprint(**fields):
    return compute_fingerprint(
        build_spec(**fields), resolve_settings(build_spec(**fields), SETTINGS, is_served=False), is_served=False
    )


def test_overrides_are_merged_into_the_configured_settings():
    target_settings = resolve_settings(
        build_spec(headers={"b": "2"}, request_fields={"top_p": 1}), SETTINGS, is_served=False
    )
    assert {name: value.get_secret_value() for name, value in target_settings.headers.items()} == {"a": "1", "b": "2"}
    assert target_settings.request_fields == {"top_p": 1, "user": "me"}
    assert SETTINGS.targets["prod"].request_fields["top_p"] == 0.9


@pytest.mark.parametrize("name", ["openai/m", "hf/some/directory", "python/json:dumps", "other", ""])
def test_served_probe_accepts_only_configured_targets(name):
    with pytest.raises(UsageError, match=r"configured targets: prod\); a served probe accepts only configured targets"):
        resolve_settings(build_spec(name), SETTINGS, is_served=True)


@pytest.mark.parametrize("setting_name", sorted(TargetSettings.model_fields.keys() - OVERRIDABLE_SETTINGS))
@pytest.mark.parametrize("value", ["float16", {}, None, 1])
def test_served_probe_rejects_settings_outside_the_allowlist(setting_name, value):
    with pytest.raises(UsageError):
        resolve_settings(
            TargetSpec(name="prod", settings_json=json.dumps({setting_name: value})), SETTINGS, is_served=True
        )


def test_overridable_settings_exclude_hosts_files_code_and_credentials():
    assert not OVERRIDABLE_SETTINGS & {
        "model",
        "base_url",
        "api_key_env",
        "headers",
        "ca_bundle",
        "key_file",
        "tokenizer",
    }


@pytest.mark.parametrize(
    "overrides",
    [
        {"request_fields": {"model": "expensive-model"}},
        {"request_fields": {"tools": [{"type": "mcp"}]}},
        {"request_fields": {"temperature": {"nested": 1}}},
        {"request_fields": {"watermark": {"enabled": True, "key": 1}}},
        {"request_fields": {"user": None}},
        {"concurrency": 200},
        {"timeout": 1e6},
    ],
)
def test_served_probe_rejects_unsafe_fields_and_higher_limits(overrides):
    with pytest.raises(UsageError, match="only from the probe's settings"):
        resolve_settings(build_spec(**overrides), SETTINGS, is_served=True)


def test_served_probe_accepts_sampling_settings_and_a_watermark():
    target_settings = resolve_settings(
        build_spec(watermark="gumbel", request_fields={"temperature": 0.7}, concurrency=1), SETTINGS, is_served=True
    )
    assert (target_settings.watermark, target_settings.request_fields["temperature"], target_settings.concurrency) == (
        "gumbel",
        0.7,
        1,
    )


@pytest.mark.parametrize("variant", [*BUILT_IN_VARIANTS.values(), Variant(request_fields={"top_p": None})])
def test_served_probe_accepts_built_in_variants_and_null_fields(variant):
    target_settings = resolve_settings(
        Options.from_keywords(apply_variant(variant, {})).build_target_spec("prod"), SETTINGS, is_served=True
    )
    assert variant.request_fields.items() <= target_settings.request_fields.items()
    assert target_settings.reply_format == (variant.reply_format or "text")


@pytest.mark.parametrize(
    "settings_json", ["[]", "{", "[" * 100_000, '{"headers": {"a": ["hidden"]}}', '{"request_fields": 1}']
)
def test_invalid_settings_error_omits_their_values(settings_json):
    with pytest.raises(UsageError) as error_info:
        resolve_settings(TargetSpec(name="prod", settings_json=settings_json), SETTINGS, is_served=True)
    assert "hidden" not in str(error_info.value)


def test_oversized_template_is_rejected():
    with pytest.raises(UsageError, match="at most 32,000 characters"):
        resolve_settings(build_spec(prompt_template="{prompt}" + "x" * 32_000), SETTINGS, is_served=True)


def test_fingerprint_depends_on_response_settings_and_not_on_credentials():
    assert (
        resolve_fingerprint()
        == resolve_fingerprint(concurrency=1, timeout=5)
        != resolve_fingerprint(headers={"a": "other-route"})
    )
    assert resolve_fingerprint(headers={"X-Api-Key": "old"}) == resolve_fingerprint(headers={"X-Api-Key": "renewed"})
    modified_fingerprints = [
        resolve_fingerprint(watermark="kgw"),
        resolve_fingerprint(request_fields={"top_p": 1}),
        resolve_fingerprint(base_url="http://b"),
        resolve_fingerprint(salt="s"),
    ]
    assert len({resolve_fingerprint(), *modified_fingerprints}) == 5
