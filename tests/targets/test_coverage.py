"""End-to-end tests of `coverage` against a simulated engine with real watermark code."""

import json
import random

import pytest

import markprobe
from tests.support.stack import run_cli
from tests.support.vendors import HttpResponse
from tests.support.vendors.simulated import create_engine

REJECTION_RESPONSE = HttpResponse(400, {"error": {"message": "This server does not allow that."}})


@pytest.fixture
def run_coverage(vendor_server, home_directory):
    def run_coverage(settings_toml="", api="chat", **options):
        (home_directory / "markprobe.toml").write_text(settings_toml)
        with markprobe.Client(config=home_directory / "markprobe.toml") as client:
            return client.coverage(
                **vendor_server.get_audit_arguments(api), **{"seed": 1, "concurrency": 1, "access": "text"} | options
            )

    return run_coverage


def get_statuses(result):
    return {variant.name: variant.status for variant in result.variants}


def test_variant_without_the_watermark_fails_the_run(vendor_server, home_directory):
    model = create_engine(should_skip_watermark=lambda call: call.stream or call.body.get("watermarking") is False)
    vendor_server.model = lambda call: REJECTION_RESPONSE if "watermark" in call.body else model(call)
    process = run_cli(
        "coverage",
        "openai/m",
        "--base-url",
        vendor_server.url,
        "--seed",
        1,
        "--concurrency",
        1,
        "--json",
        home_directory=home_directory,
    )
    result = json.loads(process.stdout)
    rows = {row["name"]: row for row in result["variants"]}
    assert (process.returncode, result["status"]) == (3, "failed")
    assert {name: (row["verdict"], row["status"]) for name, row in rows.items() if name not in ("greedy", "seed")} == {
        "plain": ("watermarked", "passed"),
        "stream": ("not_detected", "failed"),
        "json": ("watermarked", "passed"),
        "tool": ("watermarked", "passed"),
        "low-temperature": ("watermarked", "passed"),
        "opt-out": ("not_detected", "informational"),
        "opt-out-sglang": (None, "passed"),
    }
    assert "greedy" in rows["greedy"]["reason"]
    assert rows["greedy"]["status"] == rows["seed"]["status"] == "informational"
    assert rows["stream"]["relative_strength"]["high"] < 0.5 < rows["json"]["relative_strength"]["low"]
    assert {row["report"]["alpha"] for row in rows.values() if row["report"]} == {0.001 / 9}
    assert vendor_server.usage.items() < result["usage"].items()


def test_table_shows_a_passing_variant(vendor_server, home_directory):
    vendor_server.model = create_engine()
    options = "--variants", "stream", "--concurrency", 1, "--seed", 1
    process = run_cli(
        "coverage", "anthropic/m", "--base-url", vendor_server.url, *options, home_directory=home_directory
    )
    [row] = [line.split() for line in process.stdout.splitlines() if line.startswith("stream")]
    assert (process.returncode, row[1:3], row[-2]) == (0, ["watermarked"] * 2, "passed")
    assert 0.8 < float(row[4]) < 1.25


def test_configured_variant_with_a_diluted_watermark_fails_min_strength(vendor_server, run_coverage):
    rng = random.Random(0)
    vendor_server.model = create_engine(
        should_skip_watermark=lambda call: "x-pool" in call.headers and rng.random() < 0.5
    )
    result = run_coverage('[variants.spot]\nheaders = {X-Pool = "spot"}', variants="stream,spot", min_strength=0.8)
    assert get_statuses(result) == {"plain": "passed", "stream": "passed", "spot": "failed"}
    assert (result.variant("spot").verdict, "weaker" in result.variant("spot").reason) == ("watermarked", True)


@pytest.mark.parametrize(("is_opt_out_allowed", "expected_status"), [(True, "failed"), (False, "passed")])
def test_expected_watermark_on_opt_out_passes_only_if_rejected(
    vendor_server, run_coverage, is_opt_out_allowed, expected_status
):
    model = create_engine(should_skip_watermark=lambda call: "watermarking" in call.body)
    vendor_server.model = lambda call: (
        model(call) if is_opt_out_allowed or "watermarking" not in call.body else REJECTION_RESPONSE
    )
    result = run_coverage('[variants.opt-out]\nexpect = "watermarked"', variants=["opt-out"])
    assert result.status == result.variant("opt-out").status == expected_status


def test_unwatermarked_expectation_passes_on_an_unwatermarked_server(vendor_server, run_coverage):
    vendor_server.model = create_engine(None)
    result = run_coverage(variants="json,seed", expect="unmarked")
    assert get_statuses(result) == {"plain": "passed", "json": "passed", "seed": "informational"}
    assert result.variant("seed").verdict != "watermarked"


def test_outage_is_not_classified_as_a_rejected_opt_out(vendor_server, run_coverage):
    model = create_engine()
    vendor_server.model = lambda call: (
        HttpResponse(503, "Down.", {"retry-after": "0"}) if "watermarking" in call.body else model(call)
    )
    assert run_coverage('[variants.opt-out]\nexpect = "watermarked"', variants=["opt-out"]).status == "inconclusive"


def test_unsupported_variant_is_inconclusive_only_if_requested(vendor_server, run_coverage):
    model = create_engine()
    vendor_server.model = lambda call: (
        model(call) if call.body.keys() == {"model", "messages", "max_tokens"} else REJECTION_RESPONSE
    )
    result = run_coverage()
    assert (result.status, result.variant("tool").status) == ("passed", "not_probed")
    assert "does not allow" in result.variant("tool").reason
    assert run_coverage(variants="tool").status == "inconclusive"


def test_variant_with_unusable_responses_is_inconclusive(vendor_server, run_coverage):
    model = create_engine()
    text_response = HttpResponse(200, {"choices": [{"message": {"content": "Hello."}}]})
    vendor_server.model = lambda call: text_response if call.output_format == "tool" else model(call)
    result = run_coverage(variants="tool")
    assert (result.status, result.variant("tool").status) == ("inconclusive", "not_probed")
    assert "Not a tool call" in result.variant("tool").reason


@pytest.mark.parametrize(
    ("limit_name", "limit"), [("max_requests", 80), ("max_total_tokens", 30_000), ("max_cost", 0.03)]
)
def test_limits_apply_to_the_total_of_all_variants(vendor_server, run_coverage, limit_name, limit):
    vendor_server.model = create_engine()
    result = run_coverage(prices={"input": 1, "output": 1}, concurrency=4, **{limit_name: limit})
    token_count = vendor_server.usage["input_tokens"] + vendor_server.usage["output_tokens"]
    assert (
        0.8 * limit
        < {"max_requests": len(vendor_server.calls), "max_total_tokens": token_count, "max_cost": token_count / 1e6}[
            limit_name
        ]
        <= limit
    )
    assert (result.status, result.variant("plain").status) == ("inconclusive", "passed")


def test_deadline_returns_partial_results(vendor_server, run_coverage):
    vendor_server.get_latency_seconds = lambda call: 600
    result = run_coverage(variants="stream", deadline=1)
    assert get_statuses(result) == {"plain": "inconclusive", "stream": "inconclusive"}
    assert "deadline was exhausted" in result.variant("stream").reason


def test_dry_run_compares_max_cost_with_the_total_of_all_variants(run_coverage):
    options = {"prices": {"input": 1, "output": 1}, "dry_run": True}
    max_cost = 1.5 * run_coverage(variants="plain", **options).usual_tokens / 1e6
    assert not run_coverage(variants="plain", max_cost=max_cost, **options).warnings
    assert "--max-cost" in run_coverage(variants="stream", max_cost=max_cost, **options).warnings[0]


def test_dry_run_lists_unsupported_variants(vendor_server, run_coverage):
    quote = run_coverage(api="completions", variants="stream,json", dry_run=True, max_requests=200)
    assert (quote.tests, quote.max_requests, vendor_server.calls) == (["plain", "stream"], 200, [])
    assert "too low" in quote.warnings[0]
    assert "json cannot be probed" in quote.warnings[-1]


@pytest.mark.parametrize(
    ("settings_toml", "options", "expected_message"),
    [
        ("", {"variants": "straem"}, "try stream"),
        ("", {"baseline": "good"}, "no other baseline"),
        ("[variants.idle]", {}, "does not modify the request"),
        ('[variants.plain]\nreply_format = "json"', {}, "named plain"),
        ("[variants.warm]\ntemprature = 1", {}, "no setting named variants.warm.temprature"),
    ],
)
def test_usage_error_precedes_any_request(vendor_server, run_coverage, settings_toml, options, expected_message):
    with pytest.raises(markprobe.UsageError, match=expected_message):
        run_coverage(settings_toml, **options)
    assert not vendor_server.calls
