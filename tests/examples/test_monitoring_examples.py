"""The example CI workflow and alerting rules, checked by actionlint and promtool and against markprobe's interface."""

import json
import re
import shlex
import subprocess

import yaml

from markprobe.cli import main
from markprobe_analysis.store import Store
from markprobe_analysis.watch.metrics import WatchCollector
from tests.support.stack import ROOT, find_executable

WORKFLOW_PATH = ROOT / "examples/github-workflow.yml"
RULES_PATH = ROOT / "examples/prometheus-alerts.yml"
SECONDS_PER_DAY = 86_400


def run_tool(name, *arguments):
    result = subprocess.run([find_executable(name), *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_workflow_passes_actionlint():
    run_tool("actionlint", WORKFLOW_PATH)


def test_workflow_command_is_accepted_by_the_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = yaml.safe_load(WORKFLOW_PATH.read_text())["jobs"]["audit"]["steps"]
    [(_, command_name, *arguments)] = [
        shlex.split(step["run"]) for step in steps if step.get("run", "").startswith("markprobe")
    ]
    context = main.get_command(None, command_name).make_context(command_name, arguments)
    assert context.params["expect"] == "watermarked"


def test_rules_use_only_exported_metrics(home_directory):
    store = Store(home_directory / "store")
    metric_names = {family.name for family in WatchCollector(store).collect()}
    store.close()
    assert set() < set(re.findall(r"markprobe_watch_\w+", RULES_PATH.read_text())) <= metric_names


def test_rules_pass_promtool_and_fire_only_for_failing_targets(tmp_path):
    run_tool("promtool", "check", "rules", RULES_PATH)
    values_by_series = {
        'expectation_met{target="healthy",expected="watermarked"}': "1x576",
        'alert{target="healthy",event="mark_gone"}': "0x576",
        'last_check_success{target="healthy"}': "0x287 1x288",
        'last_check_timestamp_seconds{target="healthy"}': f"0x287 {SECONDS_PER_DAY}x288",
        'expectation_met{target="failing",expected="watermarked"}': "0x576",
        'alert{target="failing",event="mark_gone"}': "1x576",
        'last_check_success{target="failing"}': "0x576",
        'last_check_timestamp_seconds{target="failing"}': "0x576",
    }
    alert_names = "WatermarkExpectationNotMet", "WatermarkLost", "WatermarkCheckFailing", "WatermarkCheckOverdue"
    expected_samples = [{"labels": f'{{alertname="{name}",target="failing"}}', "value": 1} for name in alert_names]
    query = 'count by (alertname, target) (ALERTS{alertstate="firing"})'
    test_case = {
        "interval": "5m",
        "input_series": [
            {"series": f"markprobe_watch_{series}", "values": values} for series, values in values_by_series.items()
        ],
        "promql_expr_test": [{"expr": query, "eval_time": "40h", "exp_samples": expected_samples}],
    }
    test_suite = {"rule_files": [str(RULES_PATH)], "evaluation_interval": "5m", "tests": [test_case]}
    (path := tmp_path / "rules-test.json").write_text(json.dumps(test_suite))
    run_tool("promtool", "test", "rules", path)
