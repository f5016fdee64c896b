"""Manages the subprocesses of `make up-local` across invocations. `stack.sh` is its only caller."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import psutil

from deploy.health import is_serving
from deploy.processes import Stack, Triton, terminate_process_tree
from markprobe.files import write_file
from markprobe.router import STACK_FILE_NAME
from markprobe_api.errors import MarkprobeError

STATE_RELATIVE_PATH = "stack/started.json"
CREATE_TIME_TOLERANCE_SECONDS = 2
"""A process's reported creation time shifts slightly when the system clock is adjusted."""


@click.group()
@click.argument("home_directory", metavar="HOME", type=click.Path(file_okay=False, path_type=Path))
@click.pass_context
def main(context: click.Context, home_directory: Path) -> None:
    """Manage the subprocess stack whose state is in HOME."""
    context.obj = home_directory


@main.command("start")
@click.argument("triton_port", type=int)
@click.argument("probe_port", type=int)
@click.argument("analysis_port", type=int)
@click.pass_obj
def start_stack(home_directory: Path, triton_port: int, probe_port: int, analysis_port: int) -> None:
    """Start Triton and both services, then write the state file and the clients' `stack.json`."""
    try:
        triton_server = Triton(home_directory / "stack", port=triton_port)
        stack = Stack(home_directory, [triton_server], probe_ports=[probe_port], analysis_port=analysis_port)
        # The device is read from this log, so it must not contain the output of an earlier run.
        triton_server.log_path.unlink(missing_ok=True)
        stack.start()
        processes = [server.process for server in reversed(stack.managed_servers) if server.process]
        state = {
            "addresses": {
                "triton": triton_server.address,
                "probe": stack.probe.address,
                "analysis": stack.analysis.address,
            },
            "processes": [[process.pid, process.create_time()] for process in processes],
        }
        write_file(home_directory / STATE_RELATIVE_PATH, [json.dumps(state)], is_private=True)
        write_file(home_directory / STACK_FILE_NAME, [json.dumps(stack.client_arguments)], is_private=True)
    except MarkprobeError as error:
        raise click.ClickException(str(error)) from None


@main.command("check-health")
@click.pass_obj
def check_health(home_directory: Path) -> None:
    """Exit with code 0 if all three servers report SERVING."""
    sys.exit(not all(map(is_serving, _read_state(home_directory)["addresses"].values())))


@main.command("print-triton-log")
@click.pass_obj
def print_triton_log(home_directory: Path) -> None:
    """Copy Triton's log to standard output."""
    port = _read_state(home_directory)["addresses"]["triton"].rpartition(":")[2]
    click.echo((home_directory / "stack" / f"triton-{port}.log").read_bytes())


@main.command("stop")
@click.pass_obj
def stop_stack(home_directory: Path) -> None:
    """Terminate the processes in the state file."""
    for pid, create_time in _read_state(home_directory)["processes"]:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            # A different creation time means that the PID was reused, for example after a reboot.
            if abs(process.create_time() - create_time) < CREATE_TIME_TOLERANCE_SECONDS:
                terminate_process_tree(process)


def _read_state(home_directory: Path) -> dict[str, Any]:
    return json.loads((home_directory / STATE_RELATIVE_PATH).read_text())


if __name__ == "__main__":
    main()
