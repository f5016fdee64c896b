"""Stores and exports of plan version 1 are readable under a later plan version."""

import json
import sqlite3
from contextlib import closing

import pytest

from markprobe_analysis import plan
from markprobe_api.results.coverage import Coverage
from markprobe_api.results.watch import Timeline
from tests.fixtures import AUDIT_IDS, WATCH_OPTIONS, read_fixture, restore_export, restore_store
from tests.support.cli import run_cli
from tests.support.drifting import DriftingModel
from tests.support.exports import edit_header, read_fixture_header
from tests.support.vendors import ModelOutput, VendorServer
from tests.support.vendors.simulated import create_engine

EXIT_CODE_BY_AUDIT_KIND = dict.fromkeys(AUDIT_IDS, 0) | {"unfinished": 4}


@pytest.fixture(autouse=True)
def _incremented_plan_version(monkeypatch):
    monkeypatch.setattr(plan, "VERSION", plan.VERSION + 1)


def execute_sql(home_directory, statement, *parameters):
    with closing(sqlite3.connect(home_directory / "audits.sqlite")) as connection, connection:
        assert connection.execute(statement, parameters).rowcount


def assert_contains(actual, expected):
    """Assert that `actual` contains every value of `expected`. Later versions may add fields at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_element, expected_element in zip(actual, expected, strict=True):
            assert_contains(actual_element, expected_element)
    else:
        assert actual == expected


def test_list_returns_every_stored_audit(home_directory):
    restore_store(home_directory)
    audits_by_id = {audit["id"]: audit for audit in json.loads(run_cli("list", "--json").stdout)["audits"]}
    assert len(audits_by_id) == 12
    for audit_kind, audit_id in AUDIT_IDS.items():
        assert audits_by_id[audit_id]["verdict"] == read_fixture_header(audit_kind)["report"]["verdict"]


@pytest.mark.parametrize("audit_kind", AUDIT_IDS)
def test_stored_audit_is_readable_by_show_and_export(home_directory, tmp_path, audit_kind):
    restore_store(home_directory)
    result = run_cli("show", AUDIT_IDS[audit_kind], "--json", "--html", page_path := tmp_path / "page.html")
    assert_contains(json.loads(result.stdout), expected_report := read_fixture_header(audit_kind)["report"])
    assert all(
        text in page_path.read_text()
        for text in ("markprobe 0.1.0, plan version 1", expected_report["evidence_sha256"])
    )
    assert "markprobe 0.1.0, plan version 1" in run_cli("show", AUDIT_IDS[audit_kind]).stdout
    header, *observations = map(json.loads, run_cli("export", AUDIT_IDS[audit_kind]).stdout.splitlines())
    expected_header = read_fixture_header(audit_kind)
    del expected_header["audit"]["target"]["parallel_requests"]  # An unused field that was removed from the API.
    assert_contains(header, expected_header)
    assert observations == [json.loads(line) for line in read_fixture(f"exports/{audit_kind}.jsonl").splitlines()[1:]]


@pytest.mark.parametrize("audit_kind", AUDIT_IDS)
def test_export_returns_its_stored_report(tmp_path, audit_kind):
    result = run_cli("analyze", restore_export(audit_kind, tmp_path), "--json")
    assert result.exit_code == EXIT_CODE_BY_AUDIT_KIND[audit_kind]
    assert_contains(
        json.loads(result.stdout), read_fixture_header(audit_kind)["report"] | {"plan_version": 1, "verified": False}
    )


def test_two_exports_are_compared(embedded_client, tmp_path):
    descriptive_path, text_path, unwatermarked_path = (
        restore_export(audit_kind, tmp_path) for audit_kind in ("descriptive", "text", "unwatermarked")
    )
    assert embedded_client.analyze(descriptive_path, descriptive_path).changed is False
    assert embedded_client.analyze(text_path, text_path).relative_strength.value == 1
    report = embedded_client.analyze(text_path, unwatermarked_path)
    assert (report.verdict, report.relative_strength) == ("not_detected", None)


def test_coverage_and_watch_results_render(embedded_client):
    coverage = Coverage.model_validate_json(read_fixture("coverage.json"))
    assert coverage.reason in embedded_client.html(coverage)
    timeline = Timeline.model_validate_json(read_fixture("watch.json"))
    assert timeline.name in embedded_client.html(timeline)


@pytest.mark.parametrize("command", ["show", "export"])
def test_missing_stored_evidence_is_detected(home_directory, command):
    restore_store(home_directory)
    execute_sql(home_directory, "DELETE FROM observations WHERE audit = ? AND number = 3", AUDIT_IDS["text"])
    result = run_cli(command, AUDIT_IDS["text"])
    assert (result.exit_code, result.stdout) == (1, "")
    assert "does not match its SHA-256" in result.stderr


def test_edited_evidence_of_an_export_is_detected(tmp_path):
    path = restore_export("text", tmp_path)
    path.write_text(path.read_text().replace('"word": "', '"word": "x', 1))
    result = run_cli("analyze", path)
    assert (result.exit_code, "does not match its SHA-256" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("audit_kind", "fields"),
    [
        ("text", {"verdict": "not_detected"}),
        ("unwatermarked", {"verdict": "watermarked"}),
        ("unfinished", {"verdict": "not_detected"}),
        ("text", {"target": "openai/other"}),
    ],
)
def test_inconsistently_edited_report_is_rejected(tmp_path, audit_kind, fields):
    edit_header(path := restore_export(audit_kind, tmp_path), lambda header: header["report"].update(fields))
    result = run_cli("analyze", path)
    assert (result.exit_code, f"{next(iter(fields))} contradicts" in result.stderr) == (2, True)


def test_consistently_edited_report_does_not_pass_a_gate(tmp_path):
    fields = {
        name: read_fixture_header("unwatermarked")["report"][name] for name in ("verdict", "reason", "p_value", "tests")
    }
    edit_header(path := restore_export("text", tmp_path), lambda header: header["report"].update(fields))
    result = run_cli("analyze", path, "--expect", "unmarked")
    assert (result.exit_code, "cannot be recomputed" in result.stderr) == (4, True)


def test_stored_audit_is_evaluated_against_expectations(home_directory):
    restore_store(home_directory)
    results = [
        run_cli("show", AUDIT_IDS["text"], "--expect", expectation) for expectation in ("watermarked", "unmarked")
    ]
    assert [result.exit_code for result in results] == [0, 3]


def test_export_of_a_newer_plan_requires_an_upgrade(tmp_path):
    edit_header(path := restore_export("text", tmp_path), lambda header: header["audit"].update(plan_version=999))
    result = run_cli("analyze", path)
    assert (result.exit_code, "upgrade" in result.stderr) == (2, True)


def test_resume_error_contains_both_plan_versions(home_directory):
    with VendorServer() as vendor_server:
        restore_store(home_directory, vendor_server.url.removeprefix("http://"))
        result = run_cli("audit", "--resume", AUDIT_IDS["unfinished"])
    assert (result.exit_code, vendor_server.calls) == (2, [])
    assert all(text in result.stderr for text in ("plan version 1,", f"plan version {plan.VERSION}.", "new audit"))


def test_watch_baseline_of_an_older_plan_is_compared(home_directory, embedded_client):
    model = DriftingModel(weight_seed=1)
    with VendorServer(lambda call: ModelOutput(model(call.messages))) as vendor_server:
        restore_store(home_directory, vendor_server.url.removeprefix("http://"))
        timeline = embedded_client.watch("openai/m", base_url=f"{vendor_server.url}/a/v1", **WATCH_OPTIONS)
    assert [check.event for check in (*timeline.earlier, timeline)] == ["first", "unchanged", "model_changed"]


def test_baseline_with_a_different_measure_is_inconclusive_until_the_suggested_command_replaces_it(home_directory):
    restore_store(home_directory)
    options = ["--seed", 1, "--concurrency", 1, "--access", "text", "--verdict-only"]
    with VendorServer(create_engine()) as vendor_server:
        gate_arguments = [
            "audit",
            "openai/m",
            "--base-url",
            vendor_server.url,
            "--baseline",
            "text",
            "--min-strength",
            0.7,
            "--json",
        ]
        result = run_cli(*gate_arguments, *options)
        report = json.loads(result.stdout)
        assert (result.exit_code, report["strong_enough"], report["relative_strength"]) == (4, None, None)
        command = report["reason"].split("`")[-2]
        assert (
            command
            == f"markprobe audit openai/m --base-url {vendor_server.url} --expect watermarked --save-baseline text"
        )
        assert run_cli(*command.split()[1:], *options).exit_code == 0
        assert run_cli(*gate_arguments, *options).exit_code == 0
