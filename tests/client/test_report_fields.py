"""The report fields that record an audit's inputs: `expectation`, `request_sha256` and `example`."""

import hashlib
import json

import pytest

import markprobe
from markprobe_probe.request_digest import compute_request_digest
from tests.fixtures import AUDIT_IDS, read_fixture, restore_store
from tests.support import fakes
from tests.support.cli import run_cli
from tests.support.vendors import ModelOutput, VendorServer

INTEGER_OPTIONS = {"tests": "rng-divergence", "samples": 2}


@pytest.mark.parametrize(
    ("audit_kind", "expectation", "is_expectation_met", "exit_code"),
    [("text", "watermarked", True, 0), ("text", "unmarked", False, 3), ("unfinished", "unmarked", None, 4)],
)
def test_expectation_matches_the_exit_code(home_directory, audit_kind, expectation, is_expectation_met, exit_code):
    restore_store(home_directory)
    result = run_cli("show", AUDIT_IDS[audit_kind], "--expect", expectation, "--json")
    assert json.loads(result.stdout)["expectation"] == {"expected": expectation, "passed": is_expectation_met}
    assert result.exit_code == exit_code


def test_expectation_is_stored_with_the_audit(embedded_client):
    assert embedded_client.audit(fakes.generate_integer, **INTEGER_OPTIONS).expectation is None
    with pytest.raises(markprobe.ExpectationError) as error_info:
        embedded_client.audit(fakes.generate_integer, expect="unmarked", **INTEGER_OPTIONS)
    report = error_info.value.report
    assert report.expectation.model_dump() == {"expected": "unmarked", "passed": None}
    assert embedded_client.report(report.id) == report


def test_expectation_sentence_includes_the_minimum_strength():
    report = json.loads(read_fixture("exports/text.jsonl").partition("\n")[0])["report"]
    report |= {"expectation": {"expected": "watermarked", "passed": False}, "min_strength": 0.8}
    assert str(markprobe.Report(**report)).splitlines()[1] == (
        "Expected: a watermark, with at least 0.8 of the baseline's strength. The expectation was NOT met."
    )


def test_met_expectation_in_a_report_file_is_not_trusted(embedded_client, tmp_path):
    report = json.loads(read_fixture("exports/text.jsonl").partition("\n")[0])["report"]
    report["expectation"] = {"expected": "watermarked", "passed": True}
    (path := tmp_path / "report.json").write_text(json.dumps(report))
    assert embedded_client.analyze(path).expectation.passed is None


def test_request_digest_is_computed_from_the_sent_fields(embedded_client, monkeypatch, tmp_path):
    fakes.install_target(monkeypatch)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Not sent."}]
    body = {"top_p": 0.9, "messages": messages, "extra_headers": {"X-Tenant": "acme"}}
    (path := tmp_path / "request.json").write_text(json.dumps(body, indent=2))
    report = embedded_client.audit("fake/model", request_file=path, temperature=0.5, **INTEGER_OPTIONS)
    canonical_json = '{"messages":[{"content":"Be brief.","role":"system"}],"temperature":0.5,"top_p":0.9}'
    assert report.request_sha256 == hashlib.sha256(canonical_json.encode()).hexdigest()
    assert embedded_client.audit("fake/model", **INTEGER_OPTIONS).request_sha256 is None


def test_request_digest_does_not_depend_on_secrets():
    def compute_digest(secret, host="tools.example"):
        tool = {"url": f"https://{host}/?token={secret}", "headers": {"X-Session": secret}}
        return compute_request_digest({"watermark": {"key": secret}, "tools": [tool]})

    assert compute_digest("first") == compute_digest("second") != compute_digest("first", "other.example")


def test_example_is_a_sent_prompt_and_its_first_usable_response(embedded_client, tmp_path):
    (path := tmp_path / "request.json").write_text('{"messages": [{"role": "system", "content": "Confidential."}]}')
    responses = iter(["No.", "42"])
    with VendorServer(lambda call: ModelOutput(next(responses, "7"))) as server:
        options = {"base_url": server.url, "request_file": path, "concurrency": 1}
        report = embedded_client.audit("openai/m", tests="rng-divergence", samples=10, **options)
    assert report.example.response == "42"
    system_message, *messages = server.calls[1].messages
    assert system_message["content"] == "Confidential."
    assert all(message["content"] in report.example.prompt for message in messages)
    assert [bool(observation.prompt) for observation in embedded_client.evidence(report.id)] == [True] * 8 + [False] * 2
    assert "Confidential" not in report.model_dump_json()


def test_example_of_a_logit_test_is_bounded(embedded_client, monkeypatch):
    fakes.install_target(monkeypatch)
    example = embedded_client.audit("fake/model", tests="dip", samples=1, prefixes=["word " * 6_000]).example
    assert (len(example.prompt), example.response) == (4_000, "(the logits of 2,000 tokens)")
