"""Time and memory of each command, through the CLI, the SDK and raw gRPC: `python -m benchmarks.commands`.

Targets have no latency, so the results measure only markprobe's overhead. The store is populated with 10,000 audits.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

import markprobe
from deploy.processes import Stack, Triton
from markprobe import files
from markprobe_analysis.service import STORE_FILE_NAME
from markprobe_analysis.store import Store
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1.audit_pb2 import AuditOptions
from markprobe_api.v1.probe_pb2 import DescribeTargetRequest, RunAuditRequest
from markprobe_api.v1.target_pb2 import TargetSpec
from tests.support.tiny_gpt2 import write_tiny_gpt2

STORED_AUDIT_COUNT = 10_000
AUDIT_CASES = [
    ("rng-divergence", 1_000, 32_000),
    ("rng-divergence", 10_000, 32_000),
    ("dip", 140, 32_000),
    ("dip", 1_400, 32_000),
    ("dip", 140, 262_144),
    ("paired-dip", 140, 262_144),
]
"""The test, the sample count and the vocabulary size."""
FAKE_TARGET_SETUP = """
import sys, types

async def create_target(model, settings):
    from tests.support.fakes import FakeTarget
    return FakeTarget(vocabulary_size=int(model), batch_size=256, is_local=True)

sys.modules["markprobe_probe.targets.hf"] = types.SimpleNamespace(create_target=create_target)
"""
"""Replaces the target `hf/N` with a fake that returns N random logits."""
CLI_COMMAND = [sys.executable, "-c", FAKE_TARGET_SETUP + "from markprobe.cli import main; main()"]


def measure_call(function: Callable[[], object], processes: list[psutil.Process]) -> str:
    """Return a table cell with the duration of `function` and the peak total RSS of `processes`."""
    stop_event, peak_rss_bytes = threading.Event(), 0

    def poll_memory() -> None:
        nonlocal peak_rss_bytes
        while True:
            with suppress(psutil.Error):
                peak_rss_bytes = max(peak_rss_bytes, sum(process.memory_info().rss for process in processes))
            if stop_event.wait(0.01):
                return

    polling_thread, start_time = threading.Thread(target=poll_memory), time.perf_counter()
    polling_thread.start()
    try:
        function()
        duration_seconds = time.perf_counter() - start_time
    finally:
        stop_event.set()
        polling_thread.join()
    return f"{duration_seconds:.{3 if duration_seconds < 0.1 else 2}f} s, {peak_rss_bytes / 2**20:.0f} MiB"


class CommandBenchmark:
    """Measures an operation in a new CLI process, in a warm SDK client, and as RPCs to warm services."""

    def __init__(
        self, home_directory: Path, stack: Stack, local_client: markprobe.Client, remote_client: markprobe.Client
    ) -> None:
        self.home_directory, self.stack = home_directory, stack
        self.local_client, self.remote_client = local_client, remote_client
        services = remote_client.select_services("lab")
        self.probe, self.analysis = services.probe, services.analysis

    def measure_cli(self, *arguments: object, **settings: str) -> str:
        settings = {"home": str(self.home_directory), **settings}
        environment = os.environ | {f"MARKPROBE_{name.upper()}": value for name, value in settings.items()}
        process = psutil.Popen(
            [*CLI_COMMAND, *map(str, arguments)], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        cell = measure_call(process.wait, [process])
        if process.returncode:
            raise SystemExit(process.stderr.read().decode())
        return cell

    def measure_sdk(self, function: Callable[[], object]) -> str:
        return measure_call(function, [psutil.Process()])

    def measure_grpc(self, function: Callable[[], object]) -> str:
        return measure_call(function, [self.stack.probe.process, self.stack.analysis.process])

    def measure_analysis_rpc(self, method_name: str, request: Any) -> str:
        return self.measure_grpc(lambda: self.analysis.call_unary(method_name, request))

    def run_grpc_audit(self, target_name: str, test_name: str, sample_count: int) -> None:
        spec, options = TargetSpec(name=target_name), AuditOptions(tests=[test_name], samples=sample_count)
        target = self.probe.call_unary("DescribeTarget", DescribeTargetRequest(target=spec)).target
        audit = self.analysis.call_unary("CreateAudit", pb.CreateAuditRequest(options=options, target=target)).audit
        list(self.probe.stub.RunAudit(RunAuditRequest(id=audit.id, target=spec), metadata=self.probe.metadata))
        assert self.analysis.call_unary("GetAudit", pb.GetAuditRequest(id=audit.id)).report["finished"]

    def measure_audit(
        self,
        client: markprobe.Client,
        target: str,
        server_target_name: str,
        test_name: str,
        sample_count: int,
        **cli_settings: str,
    ) -> list[str]:
        """Return the three cells of one audit. `server_target_name` is the probe service's name for `target`."""
        return [
            self.measure_cli("audit", target, "--tests", test_name, "--samples", sample_count, **cli_settings),
            self.measure_sdk(lambda: client.audit(target, tests=test_name, samples=sample_count)),
            self.measure_grpc(lambda: self.run_grpc_audit(server_target_name, test_name, sample_count)),
        ]


def populate_store(home_directory: Path, client: markprobe.Client) -> None:
    """Run one audit, and copy its record and report until the store has `STORED_AUDIT_COUNT` audits."""
    report = client.audit("hf/32000", tests="paired-dip")
    audit, store = client.find_audit(report.id)[1].audit, Store(home_directory / STORE_FILE_NAME)
    for index in range(STORED_AUDIT_COUNT - 1):
        audit.id = report.id = f"{index:012x}"
        store.create_audit(audit, report)
    store.close()


def generate_command_rows(benchmark: CommandBenchmark) -> Iterator[list[str]]:
    """Yield the rows of `--help`, `list`, `audit`, `show` and `delete`."""
    client = benchmark.local_client
    yield ["`--help`", benchmark.measure_cli("--help"), "", ""]
    list_cases = ("`list`", 50, ()), (f"`list --json`, all {STORED_AUDIT_COUNT:,}", STORED_AUDIT_COUNT, ("--json",))
    for label, page_size, flags in list_cases:
        yield [
            label,
            benchmark.measure_cli("list", *flags),
            benchmark.measure_sdk(partial(client.list, page_size)),
            benchmark.measure_analysis_rpc("ListAudits", pb.ListAuditsRequest(page_size=page_size)),
        ]
    # These warm-up audits trigger the services' lazy imports.
    benchmark.run_grpc_audit("lab", "paired-dip", 1)
    benchmark.run_grpc_audit("32000", "dip", 1)
    for test_name, sample_count, vocabulary_size in AUDIT_CASES:
        label_suffix = "" if test_name == "rng-divergence" else f" × {vocabulary_size:,} logits"
        yield [
            f"`audit`, `{test_name}`, {sample_count:,}{label_suffix}",
            *benchmark.measure_audit(client, f"hf/{vocabulary_size}", str(vocabulary_size), test_name, sample_count),
        ]
    yield [
        "`audit`, `dip`, 140 × 262,144 logits, through Triton",
        *benchmark.measure_audit(benchmark.remote_client, "lab", "lab", "dip", 140, **benchmark.stack.client_arguments),
    ]
    cli_audit_id, sdk_audit_id, grpc_audit_id = (summary.id for summary in client.list(3))
    yield [
        "`show` of that audit",
        benchmark.measure_cli("show", cli_audit_id),
        benchmark.measure_sdk(lambda: client.report(cli_audit_id)),
        benchmark.measure_analysis_rpc("GetAudit", pb.GetAuditRequest(id=cli_audit_id)),
    ]
    yield [
        "`delete` of that audit",
        benchmark.measure_cli("delete", cli_audit_id),
        benchmark.measure_sdk(lambda: client.delete(sdk_audit_id)),
        benchmark.measure_analysis_rpc("DeleteAudit", pb.DeleteAuditRequest(id=grpc_audit_id)),
    ]


def generate_file_command_rows(benchmark: CommandBenchmark) -> Iterator[list[str]]:
    """Yield the rows of `export`, `analyze` and `show --html`."""
    client, analysis = benchmark.local_client, benchmark.analysis
    export_path = benchmark.home_directory / "export.jsonl"
    report = client.audit("hf/32000", tests="paired-dip,dip")
    yield [
        f"`export`, {report.usage.requests} × 32,000 logits",
        benchmark.measure_cli("export", report.id, "--output", export_path),
        benchmark.measure_sdk(lambda: client.export(report.id, export_path)),
        benchmark.measure_grpc(lambda: sum(map(len, files.stream_export_lines(analysis, report.id)))),
    ]
    yield [
        "`analyze` of that file",
        benchmark.measure_cli("analyze", export_path),
        benchmark.measure_sdk(lambda: client.analyze(export_path)),
        benchmark.measure_grpc(lambda: files.analyze_files(analysis, [export_path], "", None)),
    ]
    # These warm-up calls import the plotting library.
    client.html(report)
    files.render_page(analysis, report)
    yield [
        "`show --html`",
        benchmark.measure_cli("show", report.id, "--html", benchmark.home_directory / "page.html"),
        benchmark.measure_sdk(lambda: client.html(report)),
        benchmark.measure_grpc(lambda: files.render_page(analysis, report)),
    ]


def main() -> None:
    exec(FAKE_TARGET_SETUP, {})
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        markprobe.Client(home=temporary_directory) as local_client,
    ):
        home_directory = Path(temporary_directory)
        # A subprocess writes the model, so that torch is excluded from the SDK's memory.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            model_path_future = pool.submit(write_tiny_gpt2, home_directory / "model", 262_144)
            populate_store(home_directory, local_client)
        triton = Triton(home_directory, env={"MARKPROBE_LAB_MODEL": str(model_path_future.result())})
        vocabulary_sizes = {vocabulary_size for _, _, vocabulary_size in AUDIT_CASES}
        settings_toml = "".join(f'[targets.{size}]\nmodel = "hf/{size}"\n' for size in vocabulary_sizes)
        stack = Stack(home_directory, [triton], settings=settings_toml)
        stack.probe.command = [*CLI_COMMAND, *stack.probe.command[1:]]
        with stack, markprobe.Client(**stack.client_arguments, home=home_directory) as remote_client:
            benchmark = CommandBenchmark(home_directory, stack, local_client, remote_client)
            print("| Command | CLI, start to exit | SDK, warm | Raw gRPC, warm services |\n|---|---|---|---|")
            for generate_rows in (generate_command_rows, generate_file_command_rows):
                for row in generate_rows(benchmark):
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
