"""Tests the resolution, description and invocation of a reference target."""

import asyncio
import json

import pytest
from tenacity import wait_none

import markprobe
from markprobe_api.errors import RejectedError, UsageError
from markprobe_api.settings import Settings, TargetSettings
from markprobe_api.v1.target_pb2 import TargetSpec
from markprobe_probe.arms import open_arms
from markprobe_probe.watermark_switch import is_watermark_switch
from tests.support.cli import run_cli
from tests.support.simulation import SimulatedModel, build_synthetic_recording
from tests.support.vendors import HttpResponse, VendorServer
from tests.support.vendors.simulated import create_engine

UNIGRAM_WATERMARK = "unigram:gamma=0.25,delta=3,key=11"
SWITCH_FIELDS = {"watermarking": False}
AUDIT_OPTIONS = {"seed": 1, "tests": "reference", "concurrency": 1}


def describe_target(configured_targets, *, is_served=False, **overrides):
    async def get_target_info():
        spec = TargetSpec(name="prod", settings_json=json.dumps(overrides))
        async with open_arms(spec, Settings(targets=configured_targets), is_served=is_served) as arms:
            return arms.info

    return asyncio.run(get_target_info())


@pytest.fixture
def configured_targets(vendor_server):
    return {
        "prod": vendor_server.get_settings() | {"prices": {"input": 1, "output": 8}},
        "plain": vendor_server.get_settings() | {"model": "openai/n", "prices": {"input": 3, "output": 2}},
        "unpriced": vendor_server.get_settings() | {"model": "openai/o"},
        "completions": vendor_server.get_settings("completions"),
    }


@pytest.mark.parametrize(
    ("target_fields", "reference_fields", "expected_is_switch"),
    [
        ({}, {"watermarking": False}, True),
        ({"watermark": {"enabled": True, "key": 5}}, {"watermark": {"enabled": False}}, True),
        ({"watermark": True}, {"watermark": None}, True),
        ({}, {"disable_watermark": True}, True),
        ({}, {"provenance": False}, True),
        ({}, {"generation_config": '{"watermarking_config": {"bias": 0}}'}, True),
        ({}, {"generation_config": '{"watermarking_config": {"bias": 0}, "top_k": 5}'}, False),
        ({}, {"watermarking": True}, False),
        ({"watermarking": False}, {"watermarking": None}, False),
        ({"disable_watermark": True}, {"disable_watermark": False}, False),
        ({}, {"temperature": 0}, False),
        ({}, {"do_sample": False}, False),
        ({}, {"chat_template_kwargs": {"enable_thinking": False}}, False),
        ({}, {"deployment": "other"}, False),
        ({}, {"watermarking": False, "top_p": 0.5}, False),
        ({}, {}, False),
    ],
)
def test_only_disabling_a_watermark_is_a_switch(target_fields, reference_fields, expected_is_switch):
    target = TargetSettings(model="openai/m", request_fields=target_fields)
    reference = TargetSettings(model="openai/m", request_fields=target_fields | reference_fields)
    assert is_watermark_switch(target, reference) is expected_is_switch
    assert not is_watermark_switch(target, reference.model_copy(update={"model": "openai/n"}))


@pytest.mark.parametrize("watermark", [None, "kgw"])
def test_lab_reference_is_a_switch_whether_or_not_the_target_is_watermarked(watermark):
    target = TargetSettings(model="hf/m", watermark=watermark)
    assert is_watermark_switch(target, TargetSettings(model="hf/m"))
    assert not is_watermark_switch(target, TargetSettings(model="hf/m", dtype="bfloat16"))


def test_fingerprint_depends_on_the_reference(configured_targets):
    override_sets = [{}, {"reference": "plain"}, {"reference": "unpriced"}, {"reference_fields": SWITCH_FIELDS}]
    assert len({describe_target(configured_targets, **overrides).fingerprint for overrides in override_sets}) == len(
        override_sets
    )


def test_prices_are_the_maximum_over_both_arms(configured_targets):
    prices = describe_target(configured_targets, reference="plain").prices
    assert (prices.input_per_million, prices.output_per_million) == (3, 8)
    assert not describe_target(configured_targets, reference="unpriced").HasField("prices")


def test_reference_with_another_prompt_format_is_rejected(configured_targets):
    with pytest.raises(UsageError, match="with the target's prompt format"):
        describe_target(configured_targets, reference="completions")


@pytest.mark.parametrize(
    "overrides",
    [{"reference": "openai/other"}, {"reference": "python/json:dumps"}, {"reference_fields": {"model": "other"}}],
)
def test_served_probe_rejects_an_unconfigured_reference(configured_targets, overrides):
    with pytest.raises(UsageError, match="the probe's settings file"):
        describe_target(configured_targets, is_served=True, **overrides)
    assert (
        describe_target(
            configured_targets, is_served=True, reference="plain", reference_fields=SWITCH_FIELDS
        ).reference.name
        == "plain"
    )


def test_switch_audit_stops_at_the_limit_and_resumes_with_the_same_reference(vendor_server, embedded_client):
    vendor_server.model = create_engine(
        UNIGRAM_WATERMARK, should_skip_watermark=lambda call: call.body.get("watermarking") is False
    )
    report = embedded_client.audit(
        **vendor_server.get_audit_arguments(), reference_fields=SWITCH_FIELDS, max_requests=6, **AUDIT_OPTIONS
    )
    assert (report.finished, len(vendor_server.calls)) == (False, 6)
    with pytest.raises(UsageError):
        embedded_client.audit(resume=report.id, reference_fields={"top_p": 0.5}, max_requests=99)
    report = embedded_client.audit(resume=report.id, max_requests=99)
    assert (report.verdict, report.usage.requests) == ("watermarked", len(vendor_server.calls))
    assert {call.body.get("watermarking") for call in vendor_server.calls} == {None, False}


def test_secrets_are_not_shared_between_target_and_reference(vendor_server, home_directory):
    with VendorServer(create_engine(None)) as reference_server:
        vendor_server.model = create_engine(None)
        config_file = home_directory / "markprobe.toml"
        config_file.write_text(f'[targets.plain]\nmodel = "openai/m"\nbase_url = "{reference_server.url}"\n')
        report = markprobe.audit(
            **vendor_server.get_audit_arguments(),
            **AUDIT_OPTIONS,
            config=config_file,
            reference="plain",
            headers={"X-Api-Key": "SECRET-target"},
            reference_fields={"api_key": "SECRET-reference"},
            temperature=0.9,
            max_requests=8,
        )
    assert "SECRET-reference" in str(reference_server.calls)
    assert "SECRET-target" not in str(reference_server.calls)
    assert "SECRET-reference" not in str(vendor_server.calls)
    assert {call.body["temperature"] for call in vendor_server.calls + reference_server.calls} == {0.9}
    assert b"SECRET" not in b"".join(path.read_bytes() for path in home_directory.rglob("*") if path.is_file())
    with pytest.raises(UsageError, match="reference field api_key"):
        markprobe.audit(resume=report.id, config=config_file, headers={"X-Api-Key": "SECRET-target"})


@pytest.mark.parametrize(
    ("status_code", "error_type", "expected_message"),
    [(400, RejectedError, "For the reference: "), (500, markprobe.TargetError, "The reference failed repeatedly")],
)
def test_reference_failure_is_attributed_to_the_reference(
    vendor_server, embedded_client, monkeypatch, status_code, error_type, expected_message
):
    monkeypatch.setattr("markprobe_probe.retries.get_backoff_seconds", wait_none())
    model, error_response = create_engine(None), HttpResponse(status_code, {"error": {"message": "Not allowed."}})
    vendor_server.model = lambda call: error_response if "watermarking" in call.body else model(call)
    with pytest.raises(error_type, match=expected_message):
        embedded_client.audit(**vendor_server.get_audit_arguments(), reference_fields=SWITCH_FIELDS, **AUDIT_OPTIONS)


def test_cli_option_sets_the_reference_field(vendor_server):
    vendor_server.model = create_engine(
        UNIGRAM_WATERMARK, should_skip_watermark=lambda call: call.body.get("watermarking") is False
    )
    result = run_cli(
        *("audit", "openai/m", "--base-url", vendor_server.url, "--reference-field", "watermarking=false"),
        *("--seed", 1, "--concurrency", 1, "--expect", "watermarked"),
    )
    assert result.exit_code == 0
    assert "openai/m (overridden fields: watermarking): differs" in result.stdout


def test_function_can_be_the_reference(embedded_client):
    target, reference = (
        SimulatedModel(build_synthetic_recording(), temperature=temperature) for temperature in (1, 0.3)
    )
    report = embedded_client.audit(target, reference=reference, max_requests=40, **AUDIT_OPTIONS)
    assert (report.verdict, report.reason_code, report.changed) == ("inconclusive", "differs_from_reference", True)
