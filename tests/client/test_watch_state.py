"""History selection, persistent alerts and the cost of a check."""

import json
from datetime import UTC, datetime

import pytest

from markprobe_api.results.report import Estimate
from markprobe_api.results.watch import Check
from markprobe_probe.experiments.integers import CHAT_MESSAGES
from tests.fixtures import WATCH_OPTIONS, restore_store
from tests.support.cli import run_cli
from tests.support.drifting import DriftingModel
from tests.support.vendors import ModelOutput, VendorServer

COMMON_ARGUMENTS = ["--access", "text", "--verdict-only", "--seed", 1, "--concurrency", 1]


@pytest.fixture
def vendor_server():
    with VendorServer(
        lambda call: ModelOutput(server.simulator(call.messages), reasoning_tokens=server.reasoning_tokens)
    ) as server:
        server.simulator, server.reasoning_tokens = DriftingModel("gumbel"), 0
        yield server


def run_watch(vendor_server, *arguments):
    return run_cli("watch", "openai/m", "--base-url", vendor_server.url, *COMMON_ARGUMENTS, *arguments)


def test_each_deployment_has_a_separate_history(vendor_server, embedded_client):
    deployments = [
        {"base_url": f"{vendor_server.url}/a/v1"},
        {"base_url": f"{vendor_server.url}/b/v1"},
        {"base_url": f"{vendor_server.url}/a/v1?deployment=b"},
        {"base_url": f"{vendor_server.url}/a/v1", "request_fields": {"provider": {"only": ["b"]}}},
    ]
    for event, api_key in (("first", "old"), ("unchanged", "rotated")):
        options = {"tests": "rng-divergence", "samples": 5, "headers": {"X-Api-Key": api_key}}
        timelines = [embedded_client.watch("openai/m", **deployment, **options) for deployment in deployments]
        assert [timeline.event for timeline in timelines] == [event] * 4
        assert len({timeline.name for timeline in timelines}) == 4


def test_history_without_a_deployment_continues_only_for_the_same_url_path(
    vendor_server, embedded_client, home_directory
):
    restore_store(home_directory, vendor_server.url.removeprefix("http://"))
    vendor_server.simulator = DriftingModel()
    different_path_timeline, same_path_timeline = (
        embedded_client.watch("openai/m", base_url=f"{vendor_server.url}/{path}/v1", **WATCH_OPTIONS) for path in "ba"
    )
    assert (
        different_path_timeline.event,
        len(different_path_timeline.earlier),
        same_path_timeline.event,
        len(same_path_timeline.earlier),
    ) == (
        "first",
        0,
        "unchanged",
        2,
    )


def test_removed_watermark_is_shown_and_fails_the_expectation_until_restored(vendor_server, tmp_path):
    options = ["--tests", "window", "--expect", "watermarked"]
    assert run_watch(vendor_server, *options).exit_code == 0
    vendor_server.simulator = DriftingModel(seed=1)
    assert run_watch(vendor_server, *options).exit_code == 6
    result = run_watch(vendor_server, "--tests", "window", "--html", page_path := tmp_path / "watch.html")
    assert (result.exit_code, ": the watermark is still gone" in result.stdout) == (0, True)
    assert all(
        text in page_path.read_text() for text in ('<header class="mark_gone">', "<h1>The watermark is still gone</h1>")
    )
    result = run_watch(vendor_server, *options, "--json")
    [check] = json.loads(result.stdout)["checks"]
    assert (result.exit_code, check["event"], check["alert"]["event"]) == (3, "unchanged", "mark_gone")
    assert check["expectation"] == {"expected": "watermarked", "passed": False}
    vendor_server.simulator = DriftingModel("gumbel", seed=2)
    result = run_watch(vendor_server, *options, "--json")
    [check] = json.loads(result.stdout)["checks"]
    assert (result.exit_code, check["event"], check["alert"]) == (0, "mark_appeared", None)


def test_expectation_applies_to_the_first_check_and_requires_a_verdict(vendor_server):
    assert (
        run_watch(vendor_server, "--tests", "rng-divergence", "--expect", "unmarked").exit_code,
        vendor_server.calls,
    ) == (2, [])
    assert run_watch(vendor_server, "--tests", "window", "--expect", "unmarked").exit_code == 3


def test_weakened_watermark_alert_persists_until_the_strength_is_restored():
    from markprobe_analysis.watch.alerts import evaluate_expectation, get_open_alert

    checks, outcomes = [], []
    for event, strength_value in [("first", 0.8), ("mark_weaker", 0.4), ("unchanged", 0.42), ("unchanged", 0.78)]:
        strength = Estimate(value=strength_value, low=strength_value - 0.05, high=strength_value + 0.05, measure="m")
        check = Check(time=datetime.now(UTC), event=event, reason="", verdict="watermarked", strength=strength)
        check.alert = get_open_alert([*checks, check], min_strength=0.9)
        checks.append(check)
        outcomes.append((check.get_title(), evaluate_expectation(check, "watermarked").passed))
    assert outcomes[1:] == [
        ("the watermark is weaker", False),
        ("the watermark is still weaker", False),
        ("no change", True),
    ]


def test_checks_of_a_reasoning_model_request_100_integers(vendor_server):
    vendor_server.reasoning_tokens = 600
    for _ in range(2):
        vendor_server.calls.clear()
        assert run_watch(vendor_server, "--thinking-tokens", 1024).exit_code == 0
        assert sum(call.messages == CHAT_MESSAGES for call in vendor_server.calls) == 100
        assert len(vendor_server.calls) < 300


def test_dry_run_estimates_the_check_cost_without_requests_or_records(vendor_server, embedded_client):
    default_quote, reasoning_quote = (
        json.loads(run_watch(vendor_server, "--dry-run", "--json", *arguments).stdout)["checks"][0]
        for arguments in ([], ["--thinking-tokens", 1024])
    )
    assert (default_quote["max_requests"], default_quote["usual_requests"] - reasoning_quote["usual_requests"]) == (
        7_500,
        900,
    )
    assert (vendor_server.calls, embedded_client.list()) == ([], [])
    assert (
        embedded_client.watch("openai/m", base_url=vendor_server.url, tests="rng-divergence", samples=2).earlier == []
    )
