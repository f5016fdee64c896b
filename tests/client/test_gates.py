"""`--expect`, `--junit` and `--csv`."""

import csv
import json
from xml.etree import ElementTree

import pytest

from markprobe.cli.csv_output import escape_cell
from markprobe.cli.gate import exit_with_gate_result
from markprobe.gate import EXIT_CODES, get_exit_code
from markprobe_api.results.group import STATUSES_BY_SEVERITY, MemberReport
from markprobe_api.results.report import Report, SchemeBound, TestResult
from markprobe_probe.targets.base import Response
from tests.support import fakes
from tests.support.cli import run_cli

TARGET = "python/tests.support.fakes:generate_integer"
UNTRUSTED_TEXT = '=cmd|"/c calc"!A1;@SUM(1)\r\n</testcase>]]>&\x00\x1b\ufffe'


def build_report(**fields):
    defaults = {"target": "bot", "finished": True, "verdict": "not_detected", "verdict_sought": True}
    return Report.model_construct(**defaults | fields)


@pytest.mark.parametrize(
    ("outcome", "fields", "exit_code"),
    [
        ("found", {}, 0),
        ("found", {"verdict": "inconclusive", "verdict_sought": False}, 0),
        ("clear", {"verdict": "watermarked"}, 3),
        ("unsure", {"verdict": "watermarked"}, 4),
        (None, {"verdict": "watermarked"}, 4),
        ("found", {"verified": False}, 4),
        ("found", {"min_strength": 0.8}, 4),
        ("found", {"min_strength": 0.8, "strong_enough": False}, 3),
    ],
)
def test_key_gate_depends_on_the_keyed_test_and_not_on_the_verdict(outcome, fields, exit_code):
    tests = [TestResult(name="keyed-z", outcome=outcome)] if outcome else []
    assert get_exit_code(build_report(tests=tests, **fields), "key") == exit_code


def test_key_gate_requires_a_key_file():
    result = run_cli("audit", TARGET, "--expect", "key")
    assert (result.exit_code, "requires --key-file" in result.stderr) == (2, True)


def test_expect_unmarked_prints_the_schemes_not_ruled_out(capsys):
    scheme_bounds = [SchemeBound(scheme="unigram"), SchemeBound(scheme="kgw", bound="δ < 2")]
    with pytest.raises(SystemExit) as exit_info:
        exit_with_gate_result(build_report(not_ruled_out=scheme_bounds), "unmarked")
    assert exit_info.value.code == 0
    assert "Not ruled out: unigram; kgw (δ < 2)." in capsys.readouterr().err


def test_group_exit_codes_are_ordered_and_failure_takes_precedence_over_error(embedded_client):
    assert [EXIT_CODES[status] for status in STATUSES_BY_SEVERITY] == [3, 1, 4, 0]
    report = embedded_client.audit(fakes.generate_integer, samples=1, **fakes.INTEGER_AUDIT_OPTIONS)
    report.verdict = "watermarked"
    statuses = [
        MemberReport.from_report(report, expectation, "Timeout.").status for expectation in ("unmarked", "watermarked")
    ]
    assert statuses == ["failed", "error"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("=1", "'=1"), (" +1", "' +1"), ("-1", "'-1"), ("\t@a", "\\t@a"), ('a;"=1', "a;'\"=1"), ("a-1; b", "a-1; b")],
)
def test_formula_is_escaped(text, expected):
    assert escape_cell(text) == expected


def test_model_text_and_labels_are_escaped_in_csv_and_xml(monkeypatch, tmp_path):
    fakes.install_target(
        monkeypatch, inject_fault=lambda call_number: Response("no number " + UNTRUSTED_TEXT.replace("1", ""))
    )
    csv_path, xml_path = tmp_path / "audit.csv", tmp_path / "audit.xml"
    arguments = ["--tests", "rng-divergence", "--samples", 3, "--label", f"{UNTRUSTED_TEXT[1:]}={UNTRUSTED_TEXT}"]
    result = run_cli("audit", f"{UNTRUSTED_TEXT}/m", "fake/m", *arguments, "--csv", csv_path, "--junit", xml_path)
    assert result.exit_code == 1

    with csv_path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["target"][:5] for row in rows] == ["'=cmd", "fake/"]
    assert ("calc" in rows[1]["error"], "calc" in rows[1]["labels"]) == (True, True)
    fragments = [fragment for row in rows for cell in row.values() for fragment in cell.split(";")]
    assert all(fragment.isprintable() and not fragment.lstrip(' "').startswith(tuple("=+-@")) for fragment in fragments)

    [test_suite] = ElementTree.parse(xml_path).getroot()
    assert (test_suite.get("tests"), test_suite.get("errors")) == ("2", "2")
    assert "</testcase>]]>&\\x00\\x1b\\ufffe" in test_suite[0].get("name")
    assert "calc" in test_suite[1].find("error").text


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_children"),
    [
        (["audit", TARGET, "--tests", "rng-divergence", "--samples", 2], 0, ["system-out"]),
        (["audit", TARGET, "--max-requests", 1], 4, ["error"]),
        (["audit", "unknown"], 2, ["error"]),
        (["coverage", TARGET, "--variants", "seed", "--max-requests", 1], 4, ["error", "skipped"]),
    ],
)
def test_junit_file_matches_the_exit_code(tmp_path, arguments, exit_code, expected_children):
    assert run_cli(*arguments, "--junit", path := tmp_path / "result.xml").exit_code == exit_code
    assert [test_case[0].tag for test_case in ElementTree.parse(path).iter("testcase")] == expected_children


def test_csv_of_one_audit_contains_its_id_request_count_and_cost(tmp_path):
    arguments = ["--tests", "rng-divergence", "--samples", 2, "--prices", "1,2", "--csv", tmp_path / "audit.csv"]
    report = json.loads(run_cli("audit", TARGET, *arguments, "--json").stdout)
    [row] = csv.DictReader((tmp_path / "audit.csv").read_text().splitlines())
    assert (row["id"], row["requests"], float(row["cost"])) == (report["id"], "2", report["usage"]["cost"])
