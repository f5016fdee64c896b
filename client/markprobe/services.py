"""Connections to a probe service and an analysis service, which are remote or embedded in this process."""

import secrets
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

from pydantic import SecretStr

from markprobe_api.errors import UsageError
from markprobe_api.rpc.channel import Connection
from markprobe_api.settings import Settings

SHUTDOWN_GRACE_SECONDS = 3


class Services:
    """One probe and one analysis service. A service without an address is started in this process on first use."""

    def __init__(self, settings: Settings) -> None:
        if settings.probe and not settings.analysis:
            raise UsageError("A probe address requires an analysis address; set MARKPROBE_ANALYSIS.")
        # Embedded services never use TLS.
        overrides: dict[str, object] = {"tls_cert": None, "tls_key": None}
        if not (settings.analysis and settings.token):
            overrides["token"] = SecretStr(secrets.token_urlsafe())
        if not settings.analysis:
            overrides["tls_ca"] = None
        self._settings = settings.model_copy(update=overrides)
        self._connections: dict[str, Connection] = {}
        self._resources = ExitStack()
        self._lock = threading.RLock()

    @property
    def analysis(self) -> Connection:
        """The connection to the analysis service."""
        return self._get_connection("analysis", self._settings.analysis)

    @property
    def probe(self) -> Connection:
        """The connection to the probe service."""
        return self._get_connection("probe", self._settings.probe)

    def close(self) -> None:
        """Close the connections and stop the embedded services."""
        with self._lock:
            self._resources.close()
            self._connections.clear()

    def _get_connection(self, service_name: str, address: str | None) -> Connection:
        with self._lock:
            if service_name not in self._connections:
                ca_path = self._settings.tls_ca if address else None
                address = address or self._start_embedded_service(service_name)
                connection = Connection(service_name, address, self._settings.token, ca_path)
                self._resources.callback(connection.close)
                self._connections[service_name] = connection
            return self._connections[service_name]

    def _start_embedded_service(self, service_name: str) -> str:
        listen_address = "127.0.0.1:0"
        if sys.platform != "win32":
            # A Unix socket's path must fit in 104 bytes.
            parent_directory = None if len(tempfile.gettempdir().encode()) < 70 else "/tmp"
            directory = self._resources.enter_context(
                tempfile.TemporaryDirectory(prefix="markprobe-", dir=parent_directory)
            )
            listen_address = f"unix:{Path(directory, service_name)}"
        if service_name == "analysis":
            from markprobe_analysis.service import AnalysisServer

            analysis_server = AnalysisServer(listen_address, self._settings)
            # A cancelled run may still be submitting responses.
            self._resources.callback(analysis_server.stop_serving, SHUTDOWN_GRACE_SECONDS)
            return analysis_server.address
        from markprobe_probe.service import ProbeServer

        probe_server = ProbeServer(
            listen_address, self._settings.model_copy(update={"analysis": self.analysis.address}), is_served=False
        )
        self._resources.callback(probe_server.stop_serving)
        return probe_server.address
