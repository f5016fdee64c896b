"""`markprobe list`, `markprobe tests` and the help of `audit`."""

import json
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import markprobe
from markprobe.cli.audit import EXAMPLE_COMMANDS, audit_targets
from markprobe_analysis.plan import TESTS
from markprobe_analysis.store import store
from tests.support import fakes
from tests.support.cli import run_cli

RELEASED_STORE_DUMP_PATH = Path(__file__).parents[1] / "analysis/stores/0.1.0.sql"


def test_list_shows_cost_labels_and_coverage_variants(embedded_client):
    options = {"samples": 2, "prices": (1, 2), "labels": {"build": "7"}, **fakes.INTEGER_AUDIT_OPTIONS}
    coverage = embedded_client.coverage(lambda _, **fields: "7", variants="seed", **options)
    _, seed_row, plain_row = run_cli("list").stdout.splitlines()
    assert (plain_row.split()[-2:], seed_row.split()[-1]) == (["build=7,", "variant=plain"], "variant=seed")
    assert f"{coverage.variant('plain').report.usage.cost:.4g}" in plain_row.split()


def test_list_pages_are_limited_by_label_size(embedded_client, monkeypatch):
    monkeypatch.setattr(store, "MAX_PAGE_CHARACTERS", 1)
    audit_ids = [embedded_client.audit(lambda _: "7", samples=1, **fakes.INTEGER_AUDIT_OPTIONS).id for _ in range(3)]
    assert [summary.id for summary in embedded_client.list()] == audit_ids[::-1]


def test_migration_from_0002_populates_the_summaries_and_skips_a_corrupt_report(home_directory):
    with closing(sqlite3.connect(home_directory / "audits.sqlite")) as connection:
        connection.executescript(RELEASED_STORE_DUMP_PATH.read_text())
        connection.executescript("""
            UPDATE reports SET json = json_set(json, '$.labels.build', '7', '$.usage.cost', 0.5);
            UPDATE reports SET json = '{' WHERE audit = (SELECT id FROM audits ORDER BY serial LIMIT 1);
        """)
    with markprobe.Client() as client:
        unfinished_row, watermarked_row, corrupt_row = client.list()
    assert (watermarked_row.scheme, watermarked_row.cost, watermarked_row.labels["build"]) == ("red_green", 0.5, "7")
    assert (unfinished_row.scheme, corrupt_row.cost, corrupt_row.labels) == (None, None, {})
    assert "red_green" in run_cli("list").stdout


def test_show_suggests_resume_only_for_the_current_plan_version(embedded_client, monkeypatch):
    report = embedded_client.audit(fakes.generate_integer, max_requests=2, **fakes.INTEGER_AUDIT_OPTIONS)
    assert f"--resume {report.id} --max-requests 4" in run_cli("show", report.id).stdout
    monkeypatch.setattr("markprobe_analysis.plan.VERSION", 10**6)
    output = run_cli("show", report.id).stdout
    assert ("--resume" in output, "Start a new audit" in output) == (False, True)


def test_tests_command_lists_the_registry():
    tests_by_name = {test["name"]: test for test in json.loads(run_cli("tests", "--json").stdout)["tests"]}
    assert list(tests_by_name) == list(TESTS) == [line.split()[0] for line in run_cli("tests").stdout.splitlines()[1:]]
    assert (tests_by_name["paired-dip"]["access"], tests_by_name["paired-dip"]["sets_verdict"]) == ("logits", True)
    assert (tests_by_name["keyed-z"]["requires_key"], tests_by_name["keyed-z"]["sets_verdict"]) == (True, False)


def test_audit_help_groups_its_options_and_ends_with_valid_examples():
    help_text = run_cli("audit", "--help").stdout
    limits_section = help_text.partition("\nLimits:\n")[2].partition("\n\n")[0]
    assert ("--max-cost" in limits_section, "--alpha" in limits_section) == (True, False)
    examples = help_text.partition("\nExamples:\n")[2].strip().splitlines()
    assert len(examples) == len(EXAMPLE_COMMANDS.splitlines())
    for example in examples:
        assert shlex.split(example)[:2] == ["markprobe", "audit"]
        audit_targets.make_context("audit", shlex.split(example)[2:]).close()
