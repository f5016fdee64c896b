import json
import os
import re
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from markprobe.gate import get_exit_code
from markprobe_api.results.report import Report
from markprobe_probe.targets.base import Response
from tests.support import fakes
from tests.support.cli import run_cli

REPOSITORY_ROOT = Path(__file__).parents[2]
INTEGER_ARGUMENTS = ["--tests", "rng-divergence", "--samples"]
TARGET = "python/tests.support.fakes:generate_integer"


def test_audit_show_list_and_delete():
    result = run_cli("audit", TARGET, *INTEGER_ARGUMENTS, 5, "--label", "build=a=1", "--prices", "1,2", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, result.stderr, report["labels"]) == (0, "", {"build": "a=1"})
    assert report["usage"]["cost"] > 0
    assert json.loads(run_cli("show", report["id"], "--json").stdout) == report
    assert "5 requests" in run_cli("show", report["id"]).stdout
    assert [summary["id"] for summary in json.loads(run_cli("list", "--json").stdout)["audits"]] == [report["id"]]
    assert run_cli("list").stdout.splitlines()[1].startswith(report["id"])
    gate_result = run_cli("show", report["id"], "--expect", "unmarked")
    assert (gate_result.exit_code, gate_result.stderr) == (4, "Expected unmarked, and the verdict is inconclusive.\n")
    assert run_cli("delete", report["id"]).exit_code == 0
    assert json.loads(run_cli("list", "--json").stdout) == {"audits": []}


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["audit"], 2, "Name a target"),
        (["audit", "gpt2"], 2, "PROVIDER/MODEL"),
        (["audit", TARGET, "--tests", "dips"], 2, "try dip"),
        (["audit", TARGET, "--alpha", "2"], 2, "alpha must be in"),
        (["audit", TARGET, "--max-cost", "1"], 2, "--prices"),
        (["audit", TARGET, "--prefixes", "absent.txt"], 2, "Cannot read absent.txt"),
        (["--config", "absent.toml", "list"], 2, "Cannot read absent.toml"),
        (["audit", "python/json:dumps", *INTEGER_ARGUMENTS, 3], 1, "no integer"),
        (["audit", "--resume", "abc"], 1, "no audit 'abc'"),
        (["show", "abc"], 1, "no audit 'abc'"),
        (["show", "\udcff"], 1, "utf-8"),
        (["serve", "probe"], 2, "MARKPROBE_TOKEN"),
    ],
)
def test_error_is_one_line_on_stderr(arguments, exit_code, message):
    result = run_cli(*arguments)
    assert (result.exit_code, result.stdout) == (exit_code, "")
    [line] = result.stderr.splitlines()
    assert message in line


def test_unreachable_service_error_is_one_line(monkeypatch, home_directory):
    for name in ("PROBE", "ANALYSIS"):
        monkeypatch.setenv(f"MARKPROBE_{name}", f"unix:{home_directory}/absent")
    result = run_cli("audit", "lab")
    assert result.exit_code == 1
    assert re.fullmatch(r"Error: The probe service cannot be reached[^\n]*\.\n", result.stderr)


def test_malformed_header_is_not_echoed():
    result = run_cli("audit", TARGET, "--header", "Bearer hidden")
    assert result.exit_code == 2
    assert "hidden" not in result.output


def test_exhausted_budget_prints_a_valid_resume_command():
    result = run_cli("audit", TARGET, *INTEGER_ARGUMENTS, 6, "--max-requests", 3)
    assert result.exit_code == 4
    assert run_cli(*result.stdout.split("markprobe ")[-1].split(), "--max-requests", 6).exit_code == 0


def test_dry_run_prints_the_maximum_cost():
    result = run_cli("audit", TARGET, "--dry-run", "--prices", "1,4", "--max-total-tokens", 1000)
    assert "at most 0.004" in result.stdout
    assert "too low to reach not_detected" in result.stdout
    assert json.loads(run_cli("audit", TARGET, "--dry-run", "--json").stdout)["max_requests"] == 2_500


def test_prefix_file_is_independent_of_encoding_and_line_endings(monkeypatch, tmp_path):
    fakes.install_target(monkeypatch)
    digests = set()
    for text, encoding in [("Où est-il ?\nTwo.", "utf-8"), ("\r\nOù est-il ? \r\n\r\nTwo.\r\n", "utf-16")]:
        (path := tmp_path / "prefixes.txt").write_bytes(text.encode(encoding))
        result = run_cli(
            "audit", "fake/model", "--tests", "dip", "--samples", 2, "--seed", 1, "--prefixes", path, "--json"
        )
        digests.add(json.loads(result.stdout)["evidence_sha256"])
    assert len(digests) == 1


def test_control_characters_and_markup_are_escaped(monkeypatch):
    untrusted_text = "[/red][link=x]\x1b]0;title\x07\x9b2J\u202e"
    fakes.install_target(
        monkeypatch, inject_fault=lambda call_number: Response(f"no number {untrusted_text}", model=untrusted_text)
    )
    result = run_cli(
        "audit", f"fake/{untrusted_text}", *INTEGER_ARGUMENTS, 9, "--max-requests", 2, "--label", f"a={untrusted_text}"
    )
    audit_id = json.loads(run_cli("list", "--json").stdout)["audits"][0]["id"]
    for output in (
        result.output,
        run_cli("list").output,
        run_cli("show", audit_id, "--json").output,
        run_cli("show", untrusted_text).output,
    ):
        assert "[/red][link=x]" in output
        assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("fields", "expectation", "exit_code"),
    [
        ({"verdict": "watermarked"}, None, 0),
        ({"verdict": "watermarked", "finished": False}, "watermarked", 0),
        ({"verdict": "not_detected"}, "unmarked", 0),
        ({"verdict": "watermarked"}, "unmarked", 3),
        ({"verdict": "not_detected"}, "watermarked", 3),
        ({"verdict": "inconclusive"}, None, 4),
        ({"verdict": "inconclusive"}, "unmarked", 4),
        ({"verdict": "inconclusive", "verdict_sought": False}, None, 0),
        ({"verdict": "inconclusive", "verdict_sought": False}, "unmarked", 4),
        ({"verdict": "watermarked", "min_strength": 0.8, "strong_enough": True}, None, 0),
        ({"verdict": "watermarked", "min_strength": 0.8, "strong_enough": False}, "watermarked", 3),
        ({"verdict": "watermarked", "min_strength": 0.8}, None, 4),
    ],
)
def test_exit_code_depends_on_verdict_expectation_and_strength(fields, expectation, exit_code):
    report = Report.model_construct(**{"finished": True, "verdict_sought": True, "created": datetime.now(), **fields})
    assert get_exit_code(report, expectation) == exit_code


def test_sigint_prints_the_resume_command_and_preserves_all_evidence(embedded_client):
    command = [
        sys.executable,
        "-m",
        "markprobe",
        "audit",
        "python/tests.support.fakes:generate_integer_slowly",
        *INTEGER_ARGUMENTS,
        "150",
    ]
    process = subprocess.Popen([*command, "--concurrency", "1"], cwd=REPOSITORY_ROOT, stderr=subprocess.PIPE, text=True)
    fakes.wait_until(lambda: any(summary.requests for summary in embedded_client.list()), 60)
    process.send_signal(signal.SIGINT)
    [line] = process.communicate()[1].splitlines()
    assert process.returncode == 130
    audit_id = line.split()[-1]
    evidence_before_resume = list(embedded_client.evidence(audit_id))
    assert run_cli(*line.split("markprobe ")[-1].split(), "--concurrency", 16).exit_code == 0
    evidence_after_resume = list(embedded_client.evidence(audit_id))
    assert (evidence_after_resume[: len(evidence_before_resume)], len(evidence_after_resume)) == (
        evidence_before_resume,
        150,
    )


@pytest.mark.parametrize(
    ("command", "forbidden_modules"),
    [("--help", {"grpc", "pydantic", "rich"}), ("list", {"numpy", "alembic", "openai"})],
)
def test_help_and_list_do_not_import_forbidden_modules(command, forbidden_modules):
    run_cli("list")
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run([sys.executable, "-m", "markprobe", command], capture_output=True, text=True, env=env)
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "click" in imported_modules
    assert not imported_modules & {"torch", "scipy", *forbidden_modules}
