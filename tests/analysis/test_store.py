"""The store's SQLite file, schema and migrations."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import markprobe
from markprobe_analysis.store import Store, schema
from markprobe_analysis.store.database import open_database
from tests.support import fakes

LEGACY_DUMP_PATHS = sorted(Path(__file__).with_name("stores").glob("*.sql"))
"""Dumps of stores that earlier versions wrote. They must not be modified."""


def test_migrations_produce_the_declared_schema(home_directory):
    engine = open_database(home_directory / "store")
    with engine.connect() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, schema.metadata) == []
    engine.dispose()


@pytest.mark.parametrize("dump_path", LEGACY_DUMP_PATHS, ids=lambda path: path.stem)
def test_legacy_store_is_readable_under_any_plan_version(home_directory, monkeypatch, dump_path):
    with closing(sqlite3.connect(home_directory / "audits.sqlite")) as connection:
        connection.executescript(dump_path.read_text())
    monkeypatch.setattr("markprobe_analysis.plan.VERSION", 10**6)
    fakes.install_target(monkeypatch, max_integer=2)
    with markprobe.Client() as client:
        unfinished_report, watermarked_report, baseline_report = (
            client.report(summary.id) for summary in client.list()
        )
        assert (watermarked_report.verdict, watermarked_report.scheme.family) == ("watermarked", "red_green")
        assert watermarked_report.scheme.delta == pytest.approx(4, rel=0.1)
        assert len(list(client.evidence(watermarked_report.id))) == watermarked_report.usage.requests
        assert baseline_report.test("rng-divergence").details["samples"] == 40
        assert client.audit("fake/model", samples=40, baseline="kept", **fakes.INTEGER_AUDIT_OPTIONS).baseline == "kept"
        assert (unfinished_report.finished, unfinished_report.usage.requests) == (False, 5)


def test_resume_rejects_a_different_plan_version(embedded_client, monkeypatch):
    report = embedded_client.audit(fakes.generate_integer, max_requests=2, **fakes.INTEGER_AUDIT_OPTIONS)
    monkeypatch.setattr("markprobe_analysis.plan.VERSION", 10**6)
    with pytest.raises(markprobe.UsageError, match="requires that version"):
        embedded_client.audit(resume=report.id)
    assert embedded_client.report(report.id) == report


def test_newer_or_corrupt_store_raises_and_is_not_modified(home_directory):
    Store(path := home_directory / "store").close()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(markprobe.ServiceError, match="newer markprobe"):
        Store(path)
    (corrupt_path := home_directory / "corrupt").write_text("not a database " * 100)
    with pytest.raises(markprobe.ServiceError, match="corrupt cannot be used"):
        Store(corrupt_path)
    assert corrupt_path.read_text() == "not a database " * 100


def test_concurrently_created_stores_have_mode_0600(home_directory):
    paths = [home_directory / "new" / f"store-{index % 3}" for index in range(9)]
    with ThreadPoolExecutor(9) as executor:
        for store in executor.map(Store, paths):
            assert store.list_audits(1) == ([], None)
            store.close()
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o600}


def test_delete_reclaims_disk_space(home_directory, monkeypatch):
    fakes.install_target(monkeypatch, vocabulary_size=50_000)
    report = markprobe.audit("fake/model", tests="mean-adjacent", samples=10)
    assert (home_directory / "audits.sqlite").stat().st_size > 2_000_000
    with markprobe.Client() as client:
        client.delete(report.id)
    assert sum(path.stat().st_size for path in home_directory.glob("audits*")) < 500_000
