"""Times a remote audit against a script that sends the same requests: `python -m benchmarks.remote`.

An audit sends requests in rounds, because each round depends on earlier responses. The script is timed with the same
rounds, and with all requests in one queue. Both run from an installation without extras in `.local/base`. All durations
include interpreter startup.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import click

from tests.support.stack import ROOT, run_audit_command
from tests.support.vendors import ApiCall, VendorServer
from tests.support.vendors.simulated import WATERMARK, create_engine

REFERENCE_SCRIPT = """
import asyncio, json, sys, openai
async def main():
    client = openai.AsyncOpenAI(base_url=sys.argv[1], api_key="none")
    async def send_requests(bodies):
        for body in bodies:
            await client.chat.completions.create(**body)
    for bodies in map(iter, json.load(sys.stdin)):
        await asyncio.gather(*(send_requests(bodies) for _ in range(int(sys.argv[2]))))
asyncio.run(main())
"""


def measure_audit(venv_directory: Path, watermark: str | None, median_latency_seconds: float, concurrency: int) -> str:
    """Time an audit and replays of its requests, and return a Markdown row. Latency depends only on the request."""
    rounds: list[list[dict]] = []
    last_response_time = 0.0

    def compute_latency(call: ApiCall) -> float:
        return median_latency_seconds * random.Random(str(call.messages)).lognormvariate(0, 0.25)

    def record_call(call: ApiCall) -> float:
        """Record `call` and return its latency. A call that arrives at an idle server starts a new round."""
        nonlocal last_response_time
        if time.perf_counter() > last_response_time:
            rounds.append([])
        rounds[-1].append(call.body)
        latency_seconds = compute_latency(call)
        last_response_time = max(last_response_time, time.perf_counter() + latency_seconds)
        return latency_seconds

    def time_reference_script(request_rounds: list[list[dict]]) -> float:
        with VendorServer(create_engine(watermark), compute_latency) as server:
            command = [str(venv_directory / "bin/python"), "-c", REFERENCE_SCRIPT, server.url, str(concurrency)]
            start_time = time.perf_counter()
            subprocess.run(command, input=json.dumps(request_rounds), text=True, check=True)
            return time.perf_counter() - start_time

    with VendorServer(create_engine(watermark), record_call) as server, tempfile.TemporaryDirectory() as home_directory:
        arguments = "openai/m", "--base-url", server.url, "--concurrency", concurrency
        run_command = partial(
            run_audit_command,
            *arguments,
            home_directory=Path(home_directory),
            executable=venv_directory / "bin/markprobe",
        )
        run_command("--dry-run")  # Creates the store.
        start_time = time.perf_counter()
        verdict = run_command("--seed", 1)["verdict"]
        audit_seconds = time.perf_counter() - start_time
    all_bodies = [body for bodies in rounds for body in bodies]
    script_durations_seconds = time_reference_script(rounds), time_reference_script([all_bodies])
    cells = [
        f"{script_seconds:.1f} s ({audit_seconds / script_seconds:.2f}×)" for script_seconds in script_durations_seconds
    ]
    return f"| `{verdict}` | {len(all_bodies)} | {len(rounds)} | {audit_seconds:.1f} s | {' | '.join(cells)} |"


def install_checkout(venv_directory: Path) -> None:
    """Install the working tree, without extras, into the virtual environment `venv_directory`."""
    if not venv_directory.exists():
        subprocess.run([sys.executable, "-m", "venv", venv_directory], check=True)
    subprocess.run(
        [venv_directory / "bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", ROOT], check=True
    )


@click.command()
@click.option("--latency", "median_latency_seconds", default=0.6, help="The median response time, in seconds.")
@click.option("--concurrency", default=4)
def main(median_latency_seconds: float, concurrency: int) -> None:
    install_checkout(venv_directory := ROOT / ".local" / "base")
    print("| Verdict | Requests | Rounds | `markprobe audit` | Script, same rounds | Script, one queue |")
    print("|---|---|---|---|---|---|")
    for watermark in (None, WATERMARK):
        print(measure_audit(venv_directory, watermark, median_latency_seconds, concurrency), flush=True)


if __name__ == "__main__":
    main()
