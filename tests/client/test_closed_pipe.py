"""Output files are written even if the reader of stdout has exited, as in `markprobe audit ... | head`."""

import errno
import json

import click
import pytest

from markprobe.cli import terminal
from tests.support.cli import run_cli

TARGET = "python/tests.support.fakes:generate_integer"
INTEGER_ARGUMENTS = ["--tests", "rng-divergence", "--samples", 5]


@pytest.fixture
def command_arguments(tmp_path):
    audit_id = json.loads(run_cli("audit", TARGET, *INTEGER_ARGUMENTS, "--json").stdout)["id"]
    group_arguments = ["audit", TARGET, f"{TARGET}_slowly", *INTEGER_ARGUMENTS]
    group_id = json.loads(run_cli(*group_arguments, "--json").stdout)["id"]
    run_cli("export", audit_id, "--output", tmp_path / "export.jsonl")
    return {
        "audit": ["audit", TARGET, *INTEGER_ARGUMENTS],
        "audit group": group_arguments,
        "show": ["show", audit_id],
        "show group": ["show", group_id],
        "analyze": ["analyze", tmp_path / "export.jsonl"],
        "coverage": ["coverage", TARGET, "--max-requests", 20],
        "watch": ["watch", TARGET, *INTEGER_ARGUMENTS],
    }


def test_every_command_writes_its_page_if_stdout_is_closed(command_arguments, tmp_path, monkeypatch):
    def raise_broken_pipe_error(*_, **__):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    monkeypatch.setattr(click, "echo", raise_broken_pipe_error)
    monkeypatch.setattr(terminal, "print_report", raise_broken_pipe_error)
    for name, arguments in command_arguments.items():
        assert run_cli(*arguments, "--html", tmp_path / f"{name}.html").exit_code == 1, name
        assert "</html>" in (tmp_path / f"{name}.html").read_text(), name
