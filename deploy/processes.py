"""Runs Triton and both services as subprocesses on loopback, for `make up-local`, the tests and the benchmarks."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc
import psutil

from deploy import tritonserver
from deploy.health import is_serving
from markprobe.files import write_file
from markprobe_api.errors import ServiceError

HOST = "127.0.0.1"
MARKPROBE_EXECUTABLE = str(Path(sys.executable).with_name("markprobe"))
START_TIMEOUT_SECONDS = 1800
"""The startup timeout, which includes the model download on Triton's first start."""
STOP_TIMEOUT_SECONDS = 40
LOG_TAIL_LINE_COUNT = 60


def find_free_address(port: int = 0) -> str:
    """Return `HOST:port`, with an ephemeral port if `port` is 0. Raises `ServiceError` if it cannot be bound."""
    try:
        with socket.create_server((HOST, port)) as listener:
            return f"{HOST}:{listener.getsockname()[1]}"
    except OSError as error:
        raise ServiceError(f"Cannot listen on {HOST}:{port}: {os.strerror(error.errno or 0)}.") from None


def terminate_process_tree(process: psutil.Process, stop_signal: signal.Signals = signal.SIGTERM) -> None:
    """Send `stop_signal`, wait up to `STOP_TIMEOUT_SECONDS`, then kill the process and its descendants.

    psutil detects PID reuse, so no unrelated process is signalled.
    """
    with suppress(psutil.NoSuchProcess):
        descendants = process.children(recursive=True)
        process.send_signal(stop_signal)
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)
        for remaining_process in [process, *descendants]:
            with suppress(psutil.NoSuchProcess):
                remaining_process.kill()


@dataclass
class Server:
    """A gRPC server subprocess that can be restarted at the same address."""

    name: str
    address: str
    command: Sequence[str]
    log_path: Path
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    credentials: grpc.ChannelCredentials | None = None
    """Channel credentials for the health check, if the server uses TLS."""
    process: psutil.Popen | None = None

    def spawn_process(self) -> Self:
        """Start the subprocess without waiting for its health check."""
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("ab") as log_stream:
            self.process = psutil.Popen(
                self.command,
                env={**os.environ, **self.env},
                stdin=subprocess.DEVNULL,
                stdout=log_stream,
                stderr=log_stream,
                start_new_session=True,
            )
        return self

    def wait_until_healthy(self) -> Self:
        """Poll the health check. Raises `ServiceError` with the log tail if the process exits or times out."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not is_serving(self.address, self.credentials):
            if not self.is_running or time.monotonic() > deadline:
                log_tail = "\n".join(self.log_path.read_text(errors="replace").splitlines()[-LOG_TAIL_LINE_COUNT:])
                raise ServiceError(f"{self.name} failed to start. Last lines of {self.log_path}:\n{log_tail}")
            time.sleep(0.2)
        return self

    def start(self) -> Self:
        """Start the subprocess and wait until it is healthy."""
        try:
            return self.spawn_process().wait_until_healthy()
        except BaseException:
            self.kill()
            raise

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def stop_process(self, stop_signal: signal.Signals = signal.SIGTERM) -> int | None:
        """Terminate the subprocess and return its exit code, or None if it was never started."""
        if self.process is None:
            return None
        if self.is_running:
            terminate_process_tree(self.process, stop_signal)
        return self.process.wait()

    def kill(self) -> None:
        """Terminate the subprocess with SIGKILL."""
        self.stop_process(signal.SIGKILL)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop_process()


class Triton(Server):
    """A `tritonserver` subprocess. The default model repository contains the lab model."""

    def __init__(
        self,
        log_directory: Path,
        *,
        port: int = 0,
        repository: Path = tritonserver.MODEL_REPOSITORY,
        options: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        tritonserver.install_server()
        address = find_free_address(port)
        grpc_port = address.rpartition(":")[2]
        self._shared_memory_prefix = f"markprobe_{os.getpid()}_{grpc_port}_"
        command = [
            "tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={tritonserver.BACKEND_DIRECTORY}",
            f"--backend-config=python,shm-region-prefix-name={self._shared_memory_prefix}",
            f"--grpc-address={HOST}",
            f"--grpc-port={grpc_port}",
            "--allow-http=false",
            "--allow-metrics=false",
            *options,
        ]
        server_env = {**tritonserver.build_environment(), **(env or {})}
        super().__init__("Triton", address, command, log_directory / f"triton-{grpc_port}.log", server_env)

    def stop_process(self, stop_signal: signal.Signals = signal.SIGTERM) -> int | None:
        exit_code = super().stop_process(stop_signal)
        # After SIGKILL, the server's shared memory regions are still allocated.
        for region_path in Path("/dev/shm").glob(f"{self._shared_memory_prefix}*"):
            region_path.unlink(missing_ok=True)
        return exit_code


def create_service(
    name: str,
    home_directory: Path,
    token: str,
    *,
    port: int = 0,
    settings: str = "",
    options: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
) -> Server:
    """Return an unstarted `markprobe serve NAME` server. `settings` is the TOML text of its settings file."""
    address = find_free_address(port)
    config_path = home_directory / "stack" / f"{name}-{address.rpartition(':')[2]}.toml"
    config_path.parent.mkdir(parents=True, exist_ok=True)
    write_file(config_path, [settings], is_private=True)
    command = [MARKPROBE_EXECUTABLE, "serve", name, "--listen", address, "--config", str(config_path), *options]
    server_env = {"MARKPROBE_HOME": str(home_directory), "MARKPROBE_TOKEN": token, **(env or {})}
    return Server(f"The {name} service", address, command, config_path.with_suffix(".log"), server_env)


def _render_lab_settings(replicas: Sequence[Server]) -> str:
    """Return the Compose probe's settings, with `replicas` as the `base_url` of the target `lab`."""
    settings = Path(__file__).with_name("markprobe.toml").read_text()
    return settings.replace("triton:8001", ",".join(replica.address for replica in replicas))


class Stack:
    """Triton servers, one analysis service and one probe per port in `probe_ports`, with a generated token.

    The stack starts and stops only `managed_servers`, which excludes Triton servers that are already running.
    """

    def __init__(
        self,
        home_directory: Path,
        triton_servers: Sequence[Server] = (),
        *,
        probe_ports: Sequence[int] = (0,),
        analysis_port: int = 0,
        settings: str = "",
    ) -> None:
        """`settings` is TOML text with additional `[targets.NAME]` tables for the probes."""
        self.triton_servers = triton_servers
        self.token = secrets.token_urlsafe()
        self.analysis = create_service("analysis", home_directory, self.token, port=analysis_port)
        settings = f"{settings}\n{_render_lab_settings(triton_servers) if triton_servers else ''}"
        env = {"MARKPROBE_ANALYSIS": self.analysis.address}
        self.probes = [
            create_service("probe", home_directory, self.token, port=port, settings=settings, env=env)
            for port in probe_ports
        ]
        self.probe = self.probes[0]
        self.managed_servers = [
            server for server in (*triton_servers, self.analysis, *self.probes) if not server.is_running
        ]

    @property
    def client_arguments(self) -> dict[str, str]:
        """Keyword arguments for `markprobe.Client`, which are also the content of `stack.json`."""
        return {"probe": self.probe.address, "analysis": self.analysis.address, "token": self.token}

    def start(self) -> Self:
        """Start the managed servers concurrently and wait until all are healthy."""
        try:
            for server in [server.spawn_process() for server in self.managed_servers]:
                server.wait_until_healthy()
        except BaseException:
            self.stop_servers(signal.SIGKILL)
            raise
        return self

    def stop_servers(self, stop_signal: signal.Signals = signal.SIGTERM) -> None:
        """Stop the managed servers in reverse start order."""
        for server in reversed(self.managed_servers):
            server.stop_process(stop_signal)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop_servers()
