"""The HTML page of an audit group."""

import markprobe
from tests.support import fakes
from tests.support.cli import run_cli

ERROR_MESSAGE = "The server returned HTTP 404."


def raise_target_error(call_number):
    raise markprobe.TargetError(ERROR_MESSAGE)


def test_page_counts_verdicts_and_shows_each_error_once(monkeypatch, tmp_path):
    async def open_target(settings):
        return (
            fakes.FakeTarget(inject_fault=raise_target_error)
            if settings.model == "fake/failing"
            else fakes.FakeTarget()
        )

    monkeypatch.setattr("markprobe_probe.arms.open_target", open_target)
    page_path = tmp_path / "group.html"
    options = "--tests", "rng-divergence", "--samples", 3, "--html", page_path
    assert run_cli("audit", "fake/first", "fake/second", "fake/failing", *options).exit_code == 1
    page_html = page_path.read_text()
    assert "<h1>2 no verdict sought, 1 error</h1>" in page_html
    assert page_html.count(ERROR_MESSAGE) == 1


def test_terminal_and_page_show_completed_and_error_statuses_without_an_expectation(monkeypatch, tmp_path):
    async def open_target(settings):
        return fakes.FakeTarget(inject_fault=raise_target_error)

    monkeypatch.setattr("markprobe_probe.arms.open_target", open_target)
    page_path = tmp_path / "group.html"
    failed_output = run_cli("audit", "fake/first", "fake/second", "--html", page_path).stdout
    assert failed_output.splitlines()[3].split()[:3] == ["fake/first", "-", "error"]
    assert ERROR_MESSAGE in page_path.read_text()
    assert ">inconclusive<" not in page_path.read_text()

    fakes.install_target(monkeypatch)
    options = "--tests", "rng-divergence", "--samples", 3, "--html", page_path
    completed_output = run_cli("audit", "fake/first", "fake/second", *options).stdout
    assert (completed_output.count("completed"), "passed" in completed_output) == (3, False)
    assert page_path.read_text().count(">completed<") == 2
