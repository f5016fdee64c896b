"""Corrupt reports, full disks and read-only directories."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from markprobe_analysis.store import database
from markprobe_analysis.store.history import list_latest_checks
from markprobe_analysis.store.store import Store
from markprobe_api.errors import ServiceError
from markprobe_api.v1.analysis_pb2 import AuditGroup
from tests.fixtures import AUDIT_IDS, restore_store
from tests.support import fakes
from tests.support.cli import run_cli
from tests.support.exports import read_fixture_header

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--mount"]
CLI_RUNNER_SCRIPT = """
import json, sys
from click.testing import CliRunner
from markprobe.cli import main
results = [CliRunner().invoke(main, command.split(), catch_exceptions=False) for command in sys.argv[1:]]
print(json.dumps([(result.exit_code, result.output) for result in results]))
"""


def run_on_tmpfs(home_directory, output_directory, is_migrated, setup_command, *commands):
    """Run `commands` with the store on a private 2 MiB tmpfs, after `setup_command` has run in that directory.

    Returns each command's exit code and output, and copies the resulting files to `output_directory`.
    """
    if not shutil.which("unshare") or subprocess.run([*UNSHARE_COMMAND, "true"], check=False).returncode:
        pytest.skip("requires a user and mount namespace")
    restore_store(output_directory)
    if is_migrated:
        Store(output_directory / "audits.sqlite").close()
    with closing(sqlite3.connect(output_directory / "audits.sqlite")) as connection:
        connection.executescript("PRAGMA auto_vacuum = FULL; VACUUM; PRAGMA journal_mode = WAL")
    script = f"""
        set -e; output_directory=$1; shift
        mount -t tmpfs -o size=2m tmpfs "$MARKPROBE_HOME"; cd "$MARKPROBE_HOME"; cp -r "$output_directory"/* .
        {setup_command}
        "$@"; cp audits.sqlite* "$output_directory"
    """
    arguments = [output_directory, sys.executable, "-c", CLI_RUNNER_SCRIPT, *commands]
    process = subprocess.run([*UNSHARE_COMMAND, "sh", "-c", script, "sh", *arguments], capture_output=True, check=False)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("is_migrated", [False, True])
def test_list_and_delete_succeed_on_a_full_disk(home_directory, tmp_path, is_migrated):
    audit_id = AUDIT_IDS["logits"]
    commands = "list", f"show {audit_id}", "delete absent", f"delete {audit_id}", "list"
    results = run_on_tmpfs(home_directory, tmp_path, is_migrated, "cat /dev/zero > padding || true", *commands)
    assert [exit_code for exit_code, _ in results] == [0, 0, 1, 0, 0], results
    assert (audit_id in results[0][1], audit_id in results[-1][1]) == (True, False)
    with closing(sqlite3.connect(tmp_path / "audits.sqlite")) as connection:
        pragmas = [connection.execute(f"PRAGMA {name}").fetchall() for name in ("integrity_check", "journal_mode")]
        assert pragmas == [[("ok",)], [("wal",)]]
        assert connection.execute("PRAGMA foreign_key_check").fetchall() == []


@pytest.mark.parametrize("is_migrated", [False, True])
def test_audits_are_readable_in_a_read_only_directory(home_directory, tmp_path, is_migrated):
    audit_id = AUDIT_IDS["text"]
    commands = "list", f"show {audit_id} --expect watermarked", f"export {audit_id}", f"delete {audit_id}"
    results = run_on_tmpfs(
        home_directory, tmp_path, is_migrated, 'mount -o remount,bind,ro "$MARKPROBE_HOME"', *commands
    )
    assert [exit_code for exit_code, _ in results] == [0, 0, 0, 1], results
    assert "directory is writable" in results[-1][1]


def fail_migration(engine, path):
    raise database.StoreWriteError("database or disk is full")


def test_unmigrated_store_returns_the_same_rows_and_migrates_on_a_later_write(monkeypatch, tmp_path):
    restore_store(tmp_path)
    group = AuditGroup(id="group")
    with monkeypatch.context() as patch:
        patch.setattr(database, "_apply_migrations", fail_migration)
        store, reader_store = Store(tmp_path / "audits.sqlite"), Store(tmp_path / "audits.sqlite")
        summaries, _ = store.list_audits(100)
        latest_checks = list_latest_checks(store)
        with pytest.raises(database.StoreWriteError):
            store.create_group(group)
    assert any(summary.scheme for summary in summaries)
    with closing(store), closing(reader_store):
        store.create_group(group)
        assert (store.list_audits(100), list_latest_checks(store)) == ((summaries, None), latest_checks)
        assert reader_store.get_group(group.id).group.id == group.id


def test_unwritable_store_with_a_newer_schema_is_rejected(monkeypatch, tmp_path):
    restore_store(tmp_path)
    with closing(sqlite3.connect(tmp_path / "audits.sqlite")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    monkeypatch.setattr(database, "_apply_migrations", fail_migration)
    with pytest.raises(ServiceError, match="newer markprobe"):
        Store(tmp_path / "audits.sqlite")


@pytest.mark.parametrize("report_json", ["", '{"id": "059f', "[]", '{"id": 1}'])
def test_corrupt_stored_report_is_reported_and_can_be_deleted(home_directory, report_json):
    restore_store(home_directory)
    audit_id = AUDIT_IDS["unfinished"]
    with closing(sqlite3.connect(home_directory / "audits.sqlite")) as connection, connection:
        connection.execute("UPDATE reports SET json = ? WHERE audit = ?", (report_json, audit_id))
    for command in (["show"], ["export"], ["audit", "--resume"]):
        result = run_cli(*command, audit_id)
        assert (result.exit_code, f"report of audit {audit_id} is corrupt" in result.stderr) == (1, True)
    assert run_cli("delete", audit_id).exit_code == 0
    assert audit_id not in run_cli("list").stdout


@pytest.mark.parametrize("counts", ["many", [[1]], [[1, "x"]]], ids=str)
def test_report_file_with_malformed_details_is_rejected(monkeypatch, tmp_path, counts):
    target = fakes.install_target(monkeypatch)
    report = read_fixture_header("descriptive")["report"]
    report["tests"][0]["details"]["counts"] = counts
    (path := tmp_path / "report.json").write_text(json.dumps(report))
    for arguments in (
        ["analyze", path, path],
        ["analyze", path, "--html", tmp_path / "page.html"],
        ["audit", "fake/model", "--tests", "rng-divergence", "--baseline", path],
    ):
        result = run_cli(*arguments)
        assert (result.exit_code, "malformed test results" in result.stderr) == (2, True)
    assert not target.call_times


def test_truncated_report_file_raises_a_specific_error(tmp_path):
    report = read_fixture_header("text")["report"]
    (path := tmp_path / "report.json").write_text(json.dumps(report)[:-50])
    result = run_cli("analyze", path)
    assert (result.exit_code, "not the intact JSON of one report" in result.stderr) == (2, True)
