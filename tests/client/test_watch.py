"""The command `markprobe watch`, on a simulated model that generates responses in batches."""

import json

import pytest

from markprobe_api.errors import TargetError
from markprobe_api.v1.audit_pb2 import ACCESS_TEXT
from markprobe_probe.targets.base import Response
from tests.support import fakes
from tests.support.cli import run_cli
from tests.support.drifting import DriftingModel

INTEGER_OPTIONS = ["--tests", "rng-divergence", "--samples", 250]


def run_watch(*arguments):
    result = run_cli("watch", *arguments, "--json", "--seed", 1)
    return [check["event"] for check in json.loads(result.stdout)["checks"]], result.exit_code


@pytest.fixture
def fake_target(tmp_path, monkeypatch):
    """The target `bot` of the settings file. Its attribute `simulator` generates the responses."""

    async def generate_responses(prompts):
        return await fake_target.simulate_call(fake_target.simulator.generate_responses(prompts))

    fake_target = fakes.install_target(monkeypatch, access=ACCESS_TEXT, batch_size=250)
    fake_target.generate_responses, fake_target.simulator = generate_responses, DriftingModel()
    (path := tmp_path / "markprobe.toml").write_text('[targets.bot]\nmodel = "fake/model"\n')
    monkeypatch.setenv("MARKPROBE_CONFIG", str(path))
    return fake_target


def test_each_change_is_reported_once(fake_target, tmp_path):
    options = ["--samples", 250, "--verdict-only"]
    steps = [
        (DriftingModel(), "first", 0),
        (DriftingModel("gumbel"), "mark_appeared", 5),
        (DriftingModel(seed=1), "mark_gone", 6),
        (DriftingModel(weight_seed=1), "model_changed", 8),
    ]
    for fake_target.simulator, expected_event, exit_code in steps:
        assert run_watch(*options) == ([expected_event], exit_code)
        if expected_event != "first":
            assert run_watch(*options) == (["unchanged"], 0)
    fake_target.inject_fault = lambda _: TargetError("The API key was rejected.")
    result = run_cli("watch", "bot", "--html", page_path := tmp_path / "watch.html")
    assert result.exit_code == 4
    assert all(text in result.stdout for text in ("bot: could not check", "timeline  .A#G.M.?"))
    assert all(text in page_path.read_text() for text in ("a watermark appeared", 'alt="Timeline"'))


def test_failed_check_preserves_the_baseline_and_reset_replaces_it(fake_target):
    assert run_watch(*INTEGER_OPTIONS) == (["first"], 0)
    fake_target.inject_fault = lambda _: Response("I only talk about pizza.")
    assert run_watch(*INTEGER_OPTIONS) == (["could_not_check"], 4)
    fake_target.inject_fault = None
    assert run_watch(*INTEGER_OPTIONS) == (["unchanged"], 0)
    fake_target.simulator = DriftingModel(weight_seed=1)
    assert [run_watch(*INTEGER_OPTIONS, "--reset"), run_watch(*INTEGER_OPTIONS)] == [(["first"], 0), (["unchanged"], 0)]


def test_fixed_baseline_fails_until_the_change_is_reverted(fake_target, tmp_path):
    report = json.loads(run_cli("audit", "bot", *INTEGER_OPTIONS, "--json", "--seed", 5).stdout)
    run_cli("export", report["id"], "-o", path := tmp_path / "baseline.jsonl")
    fake_target.simulator = DriftingModel(weight_seed=1)
    assert [run_watch(*INTEGER_OPTIONS, "--baseline", path) for _ in range(2)] == [(["model_changed"], 8)] * 2
    fake_target.simulator = DriftingModel(seed=1)
    assert run_watch(*INTEGER_OPTIONS, "--baseline", path) == (["unchanged"], 0)


def test_periodic_watch_prints_one_line_per_round_and_continues_after_a_failed_target():
    targets = "python/builtins:repr", "python/tests.support.fakes:generate_integer"
    options = "--tests", "rng-divergence", "--samples", 20, "--every", "0.1s", "--count", 2, "--json"
    result = run_cli("watch", *targets, *options)
    events_by_round = [[check["event"] for check in json.loads(line)["checks"]] for line in result.stdout.splitlines()]
    assert (events_by_round, result.exit_code) == ([["could_not_check", "first"], ["could_not_check", "unchanged"]], 4)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--every", "5"],
        ["--count", 2],
        ["--alpha", 0.5],
        ["absent"],
        ["--baseline", "absent"],
        ["--min-strength", 2],
        ["--variants", "absent"],
        ["--variants", "greedy"],
    ],
)
def test_usage_error_is_raised_before_any_request(fake_target, arguments):
    assert (run_cli("watch", *arguments).exit_code, fake_target.call_times) == (2, [])
