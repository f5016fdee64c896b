"""`markprobe serve`."""

import signal
import threading
from pathlib import Path

import click

from markprobe.cli.options import config_option, get_config_path
from markprobe_api.errors import ServiceError


@click.command("serve")
@click.argument("service_name", type=click.Choice(["probe", "analysis"]))
@click.option(
    "--listen",
    "listen_address",
    metavar="HOST:PORT",
    help="[default: 127.0.0.1:50051 for probe, 127.0.0.1:50052 for analysis]",
)
@click.option("--metrics", "metrics_address", metavar="HOST:PORT", help="Also serve Prometheus metrics over HTTP.")
@config_option
def run_service(
    service_name: str, listen_address: str | None, metrics_address: str | None, config_path: Path | None
) -> None:
    """Run the probe or the analysis service.

    Both require the access token in MARKPROBE_TOKEN. The probe streams to the address in MARKPROBE_ANALYSIS.
    """
    import logging

    from markprobe.cli.allocator import configure_allocator
    from markprobe_api.rpc.server import Server, log
    from markprobe_api.settings import DEFAULT_ANALYSIS_ADDRESS, DEFAULT_PROBE_ADDRESS, load_settings

    settings = load_settings(get_config_path(config_path))
    logging.getLogger("markprobe").addHandler(logging.StreamHandler())
    logging.getLogger("markprobe").setLevel(logging.INFO)
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    if metrics_address:
        _serve_metrics(metrics_address)
    configure_allocator()
    server: Server
    if service_name == "probe":
        from markprobe_probe.service import ProbeServer

        server = ProbeServer(listen_address or DEFAULT_PROBE_ADDRESS, settings)
    else:
        from markprobe_analysis.service import AnalysisServer

        server = AnalysisServer(listen_address or DEFAULT_ANALYSIS_ADDRESS, settings)
        server.register_metrics()
    log.info("listening", service=service_name, address=server.address, tls=bool(settings.tls_cert))
    # Any thread may receive the signal, but its handler runs only when the main thread is not blocked.
    while not stop_event.wait(0.2):
        pass
    log.info("stopping", grace=settings.grace)
    server.stop_serving(settings.grace)


def _serve_metrics(address: str) -> None:
    from prometheus_client import start_http_server

    host, _, port = address.rpartition(":")
    try:
        start_http_server(int(port), host.strip("[]") or "127.0.0.1")
    except (OSError, ValueError, OverflowError):
        raise ServiceError(f"Cannot serve metrics on {address}; --metrics must be an unused HOST:PORT.") from None
