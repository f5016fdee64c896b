"""Baseline replacement requires a passed gate, and a gate requires a report that is recomputed from evidence."""

import json

import pytest

import markprobe
from markprobe_analysis.baseline import explain_incomparable_strength, find_baseline_rejection
from markprobe_analysis.watch.events import CheckThresholds, classify_audit
from markprobe_api.results.report import Report
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1.audit_pb2 import ACCESS_TEXT, TargetInfo
from markprobe_probe.targets.base import Response
from tests.fixtures import restore_export
from tests.support import fakes
from tests.support.cli import run_cli
from tests.support.drifting import DriftingModel
from tests.support.exports import edit_header, read_fixture_header
from tests.support.served import ManualEvidenceStream

TEXT_AUDIT_OPTIONS = ["--seed", 1, "--concurrency", 1, "--access", "text", "--verdict-only"]
INTEGER_OPTIONS = ["--seed", 1, "--tests", "rng-divergence", "--samples", 20]


def run_audit(*arguments):
    result = run_cli("audit", "fake/model", *arguments, "--json")
    return result, json.loads(result.stdout)


def install_model(monkeypatch, model):
    async def generate_responses(prompts):
        return model.generate_responses(prompts)

    fakes.install_target(monkeypatch, access=ACCESS_TEXT, batch_size=250).generate_responses = generate_responses


def get_baseline_id(client, name):
    target = TargetInfo(name="any", access=ACCESS_TEXT)
    request = pb.CreateAuditRequest(options={"baseline": name}, target=target, validate_only=True)
    return json.loads(
        client.select_services("any/target").analysis.call_unary("CreateAudit", request).audit.baseline_json
    )["id"]


def load_report(audit_kind):
    return Report(**read_fixture_header(audit_kind)["report"])


@pytest.fixture
def saved_report(monkeypatch):
    """The report of a watermarked model, saved as the baseline `production`."""
    install_model(monkeypatch, DriftingModel("gumbel"))
    result, report = run_audit(*TEXT_AUDIT_OPTIONS, "--expect", "watermarked", "--save-baseline", "production")
    assert (result.exit_code, result.stderr) == (0, "")
    return report


def test_diluted_watermark_fails_the_gate_on_repeated_audits(monkeypatch, embedded_client, saved_report):
    gate_options = ["--expect", "watermarked", "--baseline", "production", "--min-strength", 0.8]
    for _ in range(2):
        install_model(monkeypatch, DriftingModel("gumbel", watermarked_fraction=0.55))
        result, report = run_audit(*TEXT_AUDIT_OPTIONS, *gate_options, "--save-baseline", "production")
        assert (result.exit_code, report["baseline_rejection"]) == (3, "expectation_not_met")
        assert "existing baseline is unchanged" in result.stderr
    assert get_baseline_id(embedded_client, "production") == saved_report["id"]


def test_edited_baseline_strength_does_not_pass_a_gate(monkeypatch, tmp_path, saved_report):
    def halve_strength(report):
        report["strength"].update({key: report["strength"][key] / 2 for key in ("value", "low", "high")})

    run_cli("export", saved_report["id"], "-o", path := tmp_path / "production.jsonl")
    edit_header(path, lambda header: halve_strength(header["report"]))
    install_model(monkeypatch, DriftingModel("gumbel", watermarked_fraction=0.55))
    result, report = run_audit(*TEXT_AUDIT_OPTIONS, "--baseline", path, "--min-strength", 0.8)
    assert (result.exit_code, report["strong_enough"]) == (3, False)

    def halve_embedded_baseline(header):
        halve_strength(baseline := json.loads(header["audit"]["baseline_json"]))
        header["audit"]["baseline_json"] = json.dumps(baseline)

    for mutate_header in (halve_embedded_baseline, lambda header: header["audit"]["options"].pop("min_strength")):
        run_cli("export", report["id"], "-o", path)
        edit_header(path, mutate_header)
        result = run_cli("analyze", path, "--expect", "watermarked")
        assert (result.exit_code, "the file was edited" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("options", "exit_code"), [(TEXT_AUDIT_OPTIONS, 4), (INTEGER_OPTIONS, 1)], ids=["verdict", "descriptive"]
)
def test_unusable_responses_do_not_replace_the_baseline(monkeypatch, embedded_client, options, exit_code):
    target = fakes.install_target(monkeypatch)
    _, saved_report = run_audit(*INTEGER_OPTIONS, "--save-baseline", "production")
    target.inject_fault = lambda _: Response("The service is down for maintenance.")
    result = run_cli("audit", "fake/model", *options, "--save-baseline", "production")
    assert (result.exit_code, "existing baseline is unchanged" in result.stderr) == (exit_code, True)
    assert get_baseline_id(embedded_client, "production") == saved_report["id"]


@pytest.mark.parametrize("is_expectation_set_on_resume", [False, True])
def test_expectation_persists_across_a_resume(monkeypatch, embedded_client, is_expectation_set_on_resume):
    fakes.install_target(monkeypatch)
    expect_options = ["--expect", "watermarked"]
    initial_options, resume_options = ([], expect_options) if is_expectation_set_on_resume else (expect_options, [])
    _, report = run_audit(*INTEGER_OPTIONS, "--save-baseline", "production", "--max-requests", 5, *initial_options)
    _, report = run_audit("--resume", report["id"], "--max-requests", 100, *resume_options)
    assert (report["finished"], report["baseline_rejection"]) == (True, "inconclusive")
    with pytest.raises(markprobe.UsageError, match="no baseline 'production'"):
        get_baseline_id(embedded_client, "production")


def test_reopening_a_finished_audit_does_not_overwrite_a_later_baseline(monkeypatch, embedded_client):
    fakes.install_target(monkeypatch)
    first_id, second_id = (run_audit(*INTEGER_OPTIONS, "--save-baseline", "production")[1]["id"] for _ in range(2))
    services, stored_audit = embedded_client.find_audit(first_id)
    with ManualEvidenceStream(services.analysis, first_id, stored_audit.audit.target.fingerprint) as stream:
        stream.send_step(next=pb.Next())
    assert get_baseline_id(embedded_client, "production") == second_id


def test_unknown_expectation_is_rejected_by_the_service(embedded_client):
    target = TargetInfo(name="any", access=ACCESS_TEXT)
    with pytest.raises(markprobe.UsageError, match="expect must be one of"):
        embedded_client.select_services("any/target").analysis.call_unary(
            "CreateAudit", pb.CreateAuditRequest(target=target, expect="y")
        )


@pytest.mark.parametrize(
    ("audit_kind", "expectation", "expected_rejection"),
    [
        ("text", "watermarked", None),
        ("logits", None, None),
        ("unwatermarked", None, None),
        ("descriptive", None, None),
        ("unwatermarked", "watermarked", "expectation_not_met"),
        ("logprobs", "watermarked", "not_measured"),  # `strength` is None.
    ],
)
def test_baseline_rejection_depends_on_the_gate_and_the_strength(audit_kind, expectation, expected_rejection):
    assert find_baseline_rejection(load_report(audit_kind), expectation) == expected_rejection


def test_strength_is_comparable_only_with_a_watermarked_baseline_of_the_same_measure():
    report = load_report("text")
    assert explain_incomparable_strength(report, report) is None
    assert "'delta'" in explain_incomparable_strength(report, load_report("logits"))
    inconclusive_baseline = report.model_copy(update={"verdict": "inconclusive"})
    assert "its verdict is inconclusive" in explain_incomparable_strength(report, inconclusive_baseline)


def test_watch_event_is_could_not_check_if_strength_measures_differ():
    baseline, report = load_report("text"), load_report("text")
    baseline.strength.measure = "a removed measure"
    result = classify_audit(baseline, report, CheckThresholds())
    assert (result.event, "--reset" in result.reason) == ("could_not_check", True)


@pytest.mark.parametrize("file_count", [1, 2])
def test_edited_json_report_does_not_pass_a_gate(tmp_path, file_count):
    report = load_report("text").model_copy(update={"verdict": "not_detected", "verified": True})
    (path := tmp_path / "report.json").write_text(report.model_dump_json())
    result = run_cli("analyze", *[path] * file_count, "--expect", "unmarked")
    assert (result.exit_code, "cannot pass a gate" in result.stderr) == (4, True)


@pytest.mark.parametrize("command", [["audit", "--min-strength", 0.8], ["watch"]], ids=["audit", "watch"])
@pytest.mark.parametrize("has_header", [False, True], ids=["report", "export header"])
def test_file_without_evidence_is_rejected_as_a_gate_baseline(monkeypatch, tmp_path, command, has_header):
    target = fakes.install_target(monkeypatch)
    path = restore_export("text", tmp_path)
    path.write_text(path.read_text().partition("\n")[0] if has_header else load_report("text").model_dump_json())
    result = run_cli(*command, "fake/model", "--baseline", path)
    assert (result.exit_code, "evidence" in result.stderr, target.call_times) == (2, True, [])


def test_export_of_an_older_plan_is_a_baseline_with_a_warning(monkeypatch, embedded_client, tmp_path):
    monkeypatch.setattr("markprobe_analysis.plan.VERSION", 10**6)
    fakes.install_target(monkeypatch)
    with pytest.warns(UserWarning, match="plan version 1.*cannot be recomputed"):
        embedded_client.audit("fake/model", baseline=restore_export("text", tmp_path), min_strength=0.8, dry_run=True)
