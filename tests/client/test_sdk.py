import asyncio
import json
import subprocess
import sys

import pytest
from pydantic import SecretStr

import markprobe
from tests.support import fakes
from tests.support.fakes import INTEGER_AUDIT_OPTIONS
from tests.support.served import TOKEN, run_services


def write_stack_file(home_directory, client):
    addresses = client.settings.model_dump(include={"probe", "analysis"})
    (home_directory / "stack.json").write_text(json.dumps({**addresses, "token": TOKEN}))


def test_audits_run_inside_an_event_loop_and_lambdas_get_distinct_names():
    async def run_audits():
        assert markprobe.audit(lambda _: "1", samples=2, **INTEGER_AUDIT_OPTIONS).finished
        functions = [lambda _, response=response: response for response in "23"]
        return await asyncio.gather(
            *(markprobe.audit_async(function, samples=20, **INTEGER_AUDIT_OPTIONS) for function in functions)
        )

    assert [set(report.replies.examples) for report in asyncio.run(run_audits())] == [{"2"}, {"3"}]


def test_unclosed_client_exits_without_output():
    script = (
        "import markprobe; print(markprobe.Client().audit(lambda _: '7', tests='rng-divergence', samples=2).finished)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\n", "")


def test_unknown_target_names_route_to_the_stack_and_both_stores_are_searched(home_directory, tmp_path):
    (config_path := tmp_path / "markprobe.toml").write_text(
        '[targets.local]\nmodel = "python/tests.support.fakes:generate_integer"'
    )
    with run_services(tmp_path) as stack_client:
        write_stack_file(home_directory, stack_client)
        with markprobe.Client(config=config_path) as client:
            targets = ["local", "bot", fakes.generate_integer]
            reports = [client.audit(target, samples=4, max_requests=2, **INTEGER_AUDIT_OPTIONS) for target in targets]
            assert [summary.target for summary in stack_client.list()] == ["bot"]
            assert [summary.id for summary in client.list()] == [report.id for report in reversed(reports)]
            assert all(client.audit(resume=report.id, max_requests=4).finished for report in reports)
    with markprobe.Client() as client:
        with pytest.warns(UserWarning, match="local stack"):
            assert len(client.list()) == 2
        assert client.report(reports[0].id).finished


def test_explicit_addresses_receive_every_target(tmp_path):
    with (
        run_services(tmp_path) as client,
        pytest.raises(markprobe.UsageError, match="a served probe accepts only configured targets"),
    ):
        client.audit("python/tests.support.fakes:generate_integer", **INTEGER_AUDIT_OPTIONS)


def test_embedded_probe_streams_to_a_remote_analysis_service(tmp_path):
    with (
        run_services(tmp_path) as remote_client,
        markprobe.Client(analysis=remote_client.settings.analysis, token=TOKEN) as client,
    ):
        report = client.audit(fakes.generate_integer, samples=2, **INTEGER_AUDIT_OPTIONS)
        assert remote_client.report(report.id) == report


def test_secrets_are_not_stored_and_are_required_on_resume(home_directory, monkeypatch):
    fakes.install_target(monkeypatch)
    secrets = {"headers": {"X-Key": SecretStr("hidden-1")}, "base_url": "http://me:hidden-2@host/v1"}
    report = markprobe.audit(
        "fake/model", watermark="kgw", samples=4, max_requests=2, **secrets, **INTEGER_AUDIT_OPTIONS
    )
    contents_by_name = {path.name: path.read_bytes() for path in home_directory.rglob("*") if path.is_file()}
    assert not any(b"hidden" in content for content in contents_by_name.values())
    assert b"kgw" not in contents_by_name["audits.sqlite"]
    with pytest.raises(markprobe.UsageError, match="the header X-Key and --base-url again"):
        markprobe.audit(resume=report.id)
    assert markprobe.audit(resume=report.id, max_requests=4, **secrets).finished
    with markprobe.Client() as client:
        client.delete(report.id)
    assert not list((home_directory / "resume").iterdir())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"target": "fake/other"}, "another target"),
        ({"watermark": "gumbel"}, "another target"),
        ({"temperature": 0.5}, "another target"),
        ({"access": "text"}, "another target"),
        ({"alpha": 0.05}, "--alpha cannot change"),
    ],
)
def test_resume_rejects_changed_target_or_options(embedded_client, monkeypatch, overrides, message):
    fakes.install_target(monkeypatch)
    options = {"target": "fake/model", "samples": 4, "temperature": 1, **INTEGER_AUDIT_OPTIONS}
    report = embedded_client.audit(max_requests=2, **options)
    with pytest.raises(markprobe.UsageError, match=message):
        embedded_client.audit(resume=report.id, **overrides)
    assert embedded_client.audit(resume=report.id, max_requests=4, **options).finished


def test_baseline_by_name_id_report_or_file_is_usable_after_deletion_of_its_audit(
    embedded_client, monkeypatch, tmp_path
):
    target = fakes.install_target(monkeypatch, batch_size=100)
    baseline_report = embedded_client.audit(
        "fake/model", samples=100, save_baseline="production", **INTEGER_AUDIT_OPTIONS
    )
    (report_path := tmp_path / "report.json").write_text(baseline_report.model_dump_json(indent=2), "utf-16")
    assert (
        embedded_client.audit("fake/model", samples=100, baseline="production", **INTEGER_AUDIT_OPTIONS).changed
        is False
    )
    target.max_integer = 10
    unfinished_reports = [
        embedded_client.audit("fake/model", samples=100, max_requests=50, baseline=baseline, **INTEGER_AUDIT_OPTIONS)
        for baseline in ("production", baseline_report.id, baseline_report, report_path, str(report_path))
    ]
    with pytest.raises(markprobe.UsageError, match="unfinished"):
        embedded_client.audit("fake/model", baseline=unfinished_reports[0].id, **INTEGER_AUDIT_OPTIONS)
    embedded_client.delete(baseline_report.id)
    assert all(embedded_client.audit(resume=report.id, max_requests=100).changed for report in unfinished_reports)
    with pytest.raises(markprobe.UsageError, match="no baseline"):
        embedded_client.audit("fake/model", baseline="production", **INTEGER_AUDIT_OPTIONS)


def test_dry_run_warns_without_requests_or_stored_audits(embedded_client, monkeypatch):
    target = fakes.install_target(monkeypatch)
    quote = embedded_client.audit("fake/model", access="text", dry_run=True, prices=(2, 8))
    assert (quote.max_requests, quote.max_total_tokens, quote.max_cost, quote.warnings) == (2_500, 1_000_000, 8, [])
    quote = embedded_client.audit(
        "fake/model", access="text", dry_run=True, prices=(2, 8), max_requests=5, max_cost=0.001
    )
    assert quote.max_cost == 0.001
    assert [warning.split()[0] for warning in quote.warnings] == ["--max-requests", "--max-cost"]
    assert target.call_times == embedded_client.list() == []


def test_access_option_rejects_tests_that_require_higher_access(embedded_client, monkeypatch):
    fakes.install_target(monkeypatch)
    with pytest.raises(markprobe.UsageError, match="requires full logits"):
        embedded_client.audit("fake/model", tests="dip", access="logprobs")


def test_unmet_expectation_raises_with_the_report(embedded_client):
    with pytest.raises(markprobe.ExpectationError) as error_info:
        embedded_client.audit(fakes.generate_integer, samples=2, expect="watermarked", **INTEGER_AUDIT_OPTIONS)
    assert error_info.value.report.finished


@pytest.mark.parametrize(
    "options",
    [
        {"alfa": 0.1},
        {"seed": -1},
        {"max_requests": 2**40},
        {"concurrency": 0},
        {"prices": 3},
    ],
)
def test_invalid_keyword_is_a_usage_error(embedded_client, options):
    with pytest.raises(markprobe.UsageError):
        embedded_client.audit(fakes.generate_integer, **INTEGER_AUDIT_OPTIONS | options)
