"""Exports, through the CLI and the embedded services."""

import json

import pytest

import markprobe
from tests.support import fakes
from tests.support.cli import run_cli


def test_export_reproduces_the_report_without_a_store(module_client, watermarked_report, tmp_path):
    module_client.export(watermarked_report.id, path := tmp_path / "audit.jsonl")
    assert path.read_text().isascii()
    assert json.loads(run_cli("analyze", path, "--json").stdout) == json.loads(watermarked_report.model_dump_json())
    assert run_cli("analyze", path, "--expect", "unmarked").exit_code == 3
    for encoding in ("utf-16", "utf-8-sig"):
        (saved_path := tmp_path / "saved.jsonl").write_text(path.read_text() + "\n", encoding, newline="\r\n")
        assert module_client.analyze(saved_path) == watermarked_report


@pytest.mark.parametrize("limit_options", [[], ["--max-requests", 50]], ids=["finished", "stopped"])
def test_export_of_logits_and_integers_reproduces_the_report(monkeypatch, tmp_path, limit_options):
    fakes.install_target(monkeypatch)
    test_options = ["--tests", "paired-dip,rng-divergence,mean-adjacent,dip", "--samples", 20]
    report = json.loads(run_cli("audit", "openai/m", *test_options, *limit_options, "--json").stdout)
    (path := tmp_path / "audit.jsonl").write_text(run_cli("export", report["id"]).stdout)
    assert json.loads(run_cli("analyze", path, "--json").stdout) == report


def test_corrupt_export_is_rejected(module_client, watermarked_report, tmp_path):
    module_client.export(watermarked_report.id, path := tmp_path / "audit.jsonl")
    export_text = path.read_text()
    corrupt_text_by_message = {
        "truncated or edited": export_text.replace('"word": "', '"word": "x', 1),
        "does not match": "".join(export_text.splitlines(True)[:-1]),
        "is corrupt or truncated": export_text[:-20],
        "not a valid export header": export_text[:200],
        "of version 2": export_text.replace('"version": 1', '"version": 2', 1),
    }
    for message, corrupt_text in corrupt_text_by_message.items():
        path.write_text(corrupt_text)
        with pytest.raises(markprobe.UsageError, match=message):
            module_client.analyze(path)


def test_failed_export_preserves_the_existing_file(module_client, tmp_path):
    (path := tmp_path / "audit.jsonl").write_text("old")
    assert run_cli("export", "absent", "-o", path).exit_code == 1
    assert (path.read_text(), len(list(tmp_path.iterdir()))) == ("old", 1)


def test_export_is_usable_as_a_baseline_without_a_store(module_client, monkeypatch, tmp_path):
    target = fakes.install_target(monkeypatch, batch_size=200)
    module_client.export(
        module_client.audit("openai/m", **fakes.INTEGER_AUDIT_OPTIONS, samples=200).id,
        path := tmp_path / "before.jsonl",
    )
    arguments = ["audit", "openai/m", "--tests", "rng-divergence", "--samples", 200, "--baseline", path, "--json"]
    assert json.loads(run_cli(*arguments, "--seed", 2).stdout)["changed"] is False
    target.max_integer = 50
    shifted_report = json.loads(run_cli(*arguments, "--seed", 3).stdout)
    run_cli("export", shifted_report["id"], "-o", tmp_path / "after.jsonl")
    assert shifted_report["changed"] is module_client.analyze(path, tmp_path / "after.jsonl").changed is True
    assert module_client.analyze(tmp_path / "after.jsonl", tmp_path / "after.jsonl").changed is False
