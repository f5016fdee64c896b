"""Times ten targets in one command against the slowest single target: `python -m benchmarks.group`.

The targets are loopback servers. One server refuses connections, and one returns status 429 for every fourth request.
All durations include interpreter startup. The last row kills the command and resumes it under a request limit.
"""

import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import click

import markprobe
from tests.support.fakes import wait_until
from tests.support.vendors import ApiCall, HttpResponse, ModelOutput, VendorServer

HEALTHY_TARGET_COUNT = 8
THROTTLE_PERIOD_CALLS = 4
RETRY_AFTER_SECONDS = 1


def create_model(*, is_throttled: bool = False) -> Callable[[ApiCall], ModelOutput | HttpResponse]:
    """Return a model function that returns integers."""
    call_numbers = itertools.count(1)

    def handle_call(_: ApiCall) -> ModelOutput | HttpResponse:
        call_number = next(call_numbers)
        if is_throttled and call_number % THROTTLE_PERIOD_CALLS == 0:
            return HttpResponse(429, {"error": {"message": "Rate limit."}}, {"retry-after": str(RETRY_AFTER_SECONDS)})
        return ModelOutput(str(call_number % 100 + 1))

    return handle_call


def start_audit(home_directory: Path, *arguments: object) -> subprocess.Popen[bytes]:
    """Start `markprobe audit --json` with the store and the settings in `home_directory`."""
    environment = os.environ | {
        "MARKPROBE_HOME": str(home_directory),
        "MARKPROBE_CONFIG": str(home_directory / "markprobe.toml"),
    }
    command = [sys.executable, "-m", "markprobe", "audit", "--json", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def time_audit(home_directory: Path, *arguments: object) -> tuple[float, bytes]:
    """Return the duration in seconds and the output of `markprobe audit --json`."""
    start_time = time.monotonic()
    output, _ = start_audit(home_directory, *arguments).communicate()
    return time.monotonic() - start_time, output


@click.command()
@click.option("--samples", "sample_count", default=120, help="Requests per target.")
@click.option("--latency", "latency_seconds", default=0.5, help="Seconds per response.")
def main(sample_count: int, latency_seconds: float) -> None:
    """Print the timings as a Markdown table."""
    with ExitStack() as exit_stack:
        home_directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        models = {f"healthy-{index}": create_model() for index in range(HEALTHY_TARGET_COUNT)}
        models["throttled"] = create_model(is_throttled=True)
        servers = {
            name: exit_stack.enter_context(VendorServer(model, lambda _: latency_seconds))
            for name, model in models.items()
        }
        refusing_socket = exit_stack.enter_context(socket.socket())
        refusing_socket.bind(("127.0.0.1", 0))  # Bound but not listening, so connections are refused.
        urls = {name: server.url for name, server in servers.items()}
        urls["unreachable"] = f"http://127.0.0.1:{refusing_socket.getsockname()[1]}"
        toml_tables = [f'[targets.{name}]\nmodel = "openai/m"\nbase_url = "{url}"\n' for name, url in urls.items()]
        (home_directory / "markprobe.toml").write_text("".join(toml_tables))
        options = "--tests", "rng-divergence", "--samples", sample_count

        def count_calls() -> int:
            return sum(len(server.calls) for server in servers.values())

        print("| Run | Seconds | Result |\n|---|---|---|")
        seconds_by_target = {
            name: time_audit(home_directory, name, *options)[0] for name in ("healthy-0", "throttled", "unreachable")
        }
        for name, duration_seconds in seconds_by_target.items():
            print(f"| `{name}` alone | {duration_seconds:.1f} | |", flush=True)

        duration_seconds, output = time_audit(
            home_directory, "--all", *options, "--max-requests", 2 * len(urls) * sample_count
        )
        summary = markprobe.AuditGroup.model_validate_json(output).describe_statuses()
        duration_ratio = duration_seconds / max(seconds_by_target.values())
        print(
            f"| All {len(urls)} | {duration_seconds:.1f} | {duration_ratio:.2f} times the slowest; {summary} |",
            flush=True,
        )

        max_requests, initial_call_count = len(urls) * sample_count // 2, count_calls()
        for server in servers.values():
            server.handle_error = lambda *_: None  # Killing the client truncates request bodies.
        with start_audit(home_directory, "--all", *options, "--max-requests", max_requests) as process:
            try:
                wait_until(lambda: count_calls() - initial_call_count > max_requests // 2, timeout_seconds=600)
            finally:
                process.kill()
        with markprobe.Client(home=home_directory) as client:
            group_id = client.list(1)[0].group_id
        duration_seconds, output = time_audit(home_directory, "--resume", group_id)
        print(
            f"| Resumed after a kill | {duration_seconds:.1f} | "
            f"The servers received {count_calls() - initial_call_count} requests under a limit of {max_requests}; "
            f"{json.loads(output)['usage']['requests']} are stored |"
        )


if __name__ == "__main__":
    main()
