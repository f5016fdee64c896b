"""`markprobe serve` as a subprocess: metrics, logging and graceful shutdown."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener

import pytest

import markprobe
from deploy.processes import create_service, find_free_address
from tests.support.fakes import INTEGER_AUDIT_OPTIONS, wait_until
from tests.support.served import TOKEN
from tests.support.stack import ROOT

SETTINGS_TOML = """
grace = 3
[targets.bot]
model = "python/tests.support.fakes:generate_integer_slowly"
concurrency = 1
"""


def test_services_export_metrics_write_logs_and_shut_down_gracefully(home_directory):
    metrics_addresses = {name: find_free_address() for name in ("analysis", "probe")}
    analysis = create_service("analysis", home_directory, TOKEN, options=["--metrics", metrics_addresses["analysis"]])
    env = {"MARKPROBE_ANALYSIS": analysis.address, "PYTHONPATH": str(ROOT)}
    probe = create_service(
        "probe",
        home_directory,
        TOKEN,
        settings=SETTINGS_TOML,
        options=["--metrics", metrics_addresses["probe"]],
        env=env,
    )
    with (
        analysis,
        probe,
        markprobe.Client(probe.address, analysis.address, token=TOKEN) as client,
        ThreadPoolExecutor() as executor,
    ):
        client.audit("bot", samples=3, **INTEGER_AUDIT_OPTIONS)
        metrics_by_service = {
            name: build_opener(ProxyHandler({})).open(f"http://{address}").read().decode()
            for name, address in metrics_addresses.items()
        }
        assert "markprobe_observations_total 3.0" in metrics_by_service["analysis"]
        assert 'markprobe_verdicts_total{verdict="inconclusive"} 1.0' in metrics_by_service["analysis"]
        assert 'markprobe_target_requests_total{result="answered"} 3.0' in metrics_by_service["probe"]
        assert 'markprobe_running_audits{service="probe"} 0.0' in metrics_by_service["probe"]

        long_audit_future = executor.submit(client.audit, "bot", samples=5_000, **INTEGER_AUDIT_OPTIONS)
        wait_until(lambda: sum(audit.requests > 0 for audit in client.list()) == 2)
        short_audit_future = executor.submit(client.audit, "bot", samples=20, **INTEGER_AUDIT_OPTIONS)
        wait_until(lambda: sum(audit.requests > 0 for audit in client.list()) == 3)
        assert probe.stop_process(signal.SIGTERM) == 0
        assert short_audit_future.result().finished
        with pytest.raises(markprobe.ServiceError, match="probe service"):
            long_audit_future.result()
        assert analysis.stop_process(signal.SIGINT) == 0
    for server in (analysis, probe):
        events = [json.loads(line)["event"] for line in server.log_path.read_text().splitlines()]
        assert events[0] == "listening"
        assert "stopping" in events
        assert "failed" not in events
        assert TOKEN not in server.log_path.read_text()
