"""Process kills, concurrent audits and memory use, with real Triton and both services as subprocesses."""

import asyncio
import hashlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import markprobe
from markprobe_analysis.evaluator import evaluate_evidence
from tests.support.fakes import wait_until
from tests.support.stack import Stack, create_triton, get_model_statistics
from tests.support.tiny_gpt2 import write_tiny_gpt2


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return write_tiny_gpt2(tmp_path_factory.mktemp("tiny-gpt2"))


@pytest.fixture(scope="module")
def triton_server(tmp_path_factory, model_directory):
    with create_triton(tmp_path_factory.mktemp("triton"), model_directory) as running_server:
        yield running_server


def get_evidence_digests(client, audit_id):
    return {
        observation.number: hashlib.sha256(observation.SerializeToString()).digest()
        for observation in client.evidence(audit_id)
    }


def get_delta_and_spec(audit_index):
    """Return `delta` and the watermark spec. Both depend on `audit_index`, so that misrouted evidence is detected."""
    delta = 1 + audit_index / 10 if audit_index % 5 else None
    return delta, delta and f"kgw:gamma=0.25,delta={delta},key={1001 + 2 * audit_index}"


def assert_report_correct(client, report, delta):
    assert report.finished
    assert report.verdict == ("watermarked" if delta else "not_detected"), report.reason
    if delta:
        assert report.scheme.delta == pytest.approx(delta, abs=0.04)
    assert [observation.number for observation in client.evidence(report.id)] == list(range(report.usage.requests))
    assert report.replies.outcomes == {"ok": report.usage.requests}


class AuditLoop:
    """Runs audits sequentially, and resumes each until it finishes."""

    def __init__(self, client):
        self.client, self.audit_id, self.acknowledged_sample_counts, self.progress_event_count = client, None, {}, 0
        self.stop_event = threading.Event()

    def run_until_stopped(self):
        reports = []
        while not self.stop_event.is_set():
            delta, spec = get_delta_and_spec(len(reports) + 1)
            reports.append(
                (self.run_to_completion(watermark=spec, tests="paired-dip,dip", samples=144, seed=len(reports)), delta)
            )
        return reports

    def run_to_completion(self, **options):
        audit_id, deadline = None, time.monotonic() + 300

        def record_progress(progress):
            nonlocal audit_id
            audit_id = self.audit_id = progress.id
            if progress.planned:
                assert progress.done >= self.acknowledged_sample_counts.get(progress.id, 0)
                self.acknowledged_sample_counts[progress.id] = progress.done
                self.progress_event_count += 1

        while True:
            try:
                return self.client.audit("lab", resume=audit_id, on_progress=record_progress, **options)
            except (markprobe.ServiceError, markprobe.TargetError):
                assert time.monotonic() < deadline
                time.sleep(0.3)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kill_count", [3, pytest.param(30, marks=pytest.mark.slow)])
def test_process_kill_neither_loses_nor_duplicates_acknowledged_evidence(home_directory, triton_server, kill_count):
    rng, snapshots = random.Random(kill_count), []
    with (
        Stack(home_directory, [triton_server]) as stack,
        markprobe.Client(**stack.client_arguments) as client,
        ThreadPoolExecutor(1) as executor,
    ):
        services, audit_loop = [triton_server, stack.probe, stack.analysis] * (kill_count // 3), AuditLoop(client)
        reports_future = executor.submit(audit_loop.run_until_stopped)
        try:
            for service in rng.sample(services, kill_count):
                min_event_count = audit_loop.progress_event_count + rng.randint(2, 6)
                wait_until(
                    lambda: audit_loop.progress_event_count >= min_event_count or reports_future.done(),  # noqa: B023
                    timeout_seconds=300,
                )
                snapshots.append((audit_id := audit_loop.audit_id, get_evidence_digests(client, audit_id)))
                time.sleep(rng.uniform(0, 0.15))
                service.kill()
                service.start()
        finally:
            audit_loop.stop_event.set()
        for report, delta in reports_future.result():
            assert_report_correct(client, report, delta)
            # A kill between the last stored response and its progress event leaves that response unacknowledged.
            assert report.usage.requests >= audit_loop.acknowledged_sample_counts[report.id]
            assert evaluate_evidence(client.find_audit(report.id)[1].audit, client.evidence(report.id)) == report
        for audit_id, snapshot_digests in snapshots:
            assert snapshot_digests.items() <= get_evidence_digests(client, audit_id).items()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("audit_count", [6, pytest.param(50, marks=pytest.mark.slow)])
def test_concurrent_audits_are_isolated_and_correct(home_directory, model_directory, triton_server, audit_count):
    """One of two Triton replicas is killed once half of the audits have started."""
    killed_replica, started_audit_ids = create_triton(home_directory, model_directory), set()
    with Stack(home_directory, [triton_server, killed_replica], probe_ports=(0, 0)) as stack, ExitStack() as exit_stack:
        client_arguments_list = [stack.client_arguments | {"probe": probe.address} for probe in stack.probes]
        clients = [exit_stack.enter_context(markprobe.Client(**arguments)) for arguments in client_arguments_list]

        def record_progress(progress):
            if progress.done:
                started_audit_ids.add(progress.id)

        def kill_replica_after_half_of_audits_start():
            wait_until(lambda: len(started_audit_ids) >= audit_count // 2, 600)
            # Each audit also sends two info requests to each replica, which are not evidence.
            assert get_model_statistics(killed_replica).inference_count > 2 * audit_count
            killed_replica.kill()
            assert not all(summary.finished for summary in clients[0].list())

        async def run_concurrent_audits():
            audit_coroutines = [
                clients[audit_index % 2].audit_async(
                    "lab",
                    watermark=get_delta_and_spec(audit_index)[1],
                    tests="paired-dip",
                    seed=audit_index,
                    on_progress=record_progress,
                )
                for audit_index in range(audit_count)
            ]
            return (
                await asyncio.gather(*audit_coroutines, asyncio.to_thread(kill_replica_after_half_of_audits_start))
            )[:-1]

        for audit_index, report in enumerate(asyncio.run(run_concurrent_audits())):
            assert report.seed == audit_index
            assert_report_correct(clients[0], report, get_delta_and_spec(audit_index)[0])
        assert not killed_replica.is_running


def read_peak_memory_mib(service):
    with open(f"/proc/{service.process.pid}/status") as status_file:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status_file if line.startswith("VmHWM")) / 1024


@pytest.mark.parametrize("vector_count", [72, pytest.param(400, marks=pytest.mark.slow)])
def test_peak_memory_growth_is_bounded_for_a_tenfold_vector_count(home_directory, triton_server, vector_count):
    """`max_requests` stops the larger audit before its last request, so that the resume replays all its evidence."""
    with Stack(home_directory, [triton_server]) as stack, markprobe.Client(**stack.client_arguments) as client:
        services = stack.probe, stack.analysis
        for _ in range(2):
            client.audit("lab", tests="dip", samples=vector_count)
        initial_peaks_mib = [read_peak_memory_mib(service) for service in services]
        report = client.audit("lab", tests="dip", samples=10 * vector_count, max_requests=10 * vector_count - 1)
        report = client.audit(resume=report.id, max_requests=10 * vector_count)
        final_peaks_mib = [read_peak_memory_mib(service) for service in services]
    evidence_mib = 10 * vector_count * 50_257 * 4 / 2**20
    print(f"Peak MiB (probe, analysis): {initial_peaks_mib} to {final_peaks_mib}; evidence: {evidence_mib:.0f} MiB.")
    assert report.test("dip").details["samples"] == 10 * vector_count
    probe_growth_mib, analysis_growth_mib = (
        final_mib - initial_mib for initial_mib, final_mib in zip(initial_peaks_mib, final_peaks_mib, strict=True)
    )
    assert probe_growth_mib < 24
    assert analysis_growth_mib < 64
