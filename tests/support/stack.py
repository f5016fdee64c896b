"""Runs Triton, probe and analysis subprocesses on ephemeral loopback ports.

    with Stack(tmp_path, [get_shared_triton()], probe_ports=(0, 0)) as stack:
        stack.analysis.kill()
        stack.analysis.start()
        markprobe.Client(**stack.client_arguments).audit("lab")

A test that stops Triton must use a dedicated server from `create_triton(tmp_path, model)`.
"""

import atexit
import functools
import json
import os
import shutil
import subprocess
import tempfile
import venv
from pathlib import Path

import pytest
from tritonclient.grpc import InferenceServerClient

from deploy import tritonserver
from deploy.processes import MARKPROBE_EXECUTABLE, Stack, Triton
from tests.support.stub_repository import write_stub_repository

__all__ = [
    "MODEL",
    "ROOT",
    "Stack",
    "create_backend_venv",
    "create_triton",
    "find_executable",
    "get_model_statistics",
    "get_shared_triton",
    "require_dependency",
    "run_audit_command",
    "run_cli",
]

ROOT = Path(__file__).resolve().parents[2]
EXECUTABLE_SEARCH_PATH = os.pathsep.join(
    [str(Path(MARKPROBE_EXECUTABLE).parent), str(ROOT / ".local/tools/bin"), os.environ["PATH"]]
)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def require_dependency(is_available, message):
    """Skip the test with `message` unless `is_available`. If the environment variable `CI` is set, fail instead."""
    if not is_available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(message)


def find_executable(name):
    """Return the path of the executable `name`, which the test requires."""
    path = shutil.which(name, path=EXECUTABLE_SEARCH_PATH)
    require_dependency(path, f"{name} is not installed")
    return path


def create_triton(log_directory, model=MODEL, *, env=None, **arguments):
    """Return an unstarted Triton server whose lab model is `model`, a Hugging Face model id or a directory."""
    require_dependency(tritonserver.is_platform_supported(), tritonserver.UNSUPPORTED_PLATFORM_MESSAGE)
    return Triton(log_directory, env={"MARKPROBE_LAB_MODEL": str(model), **(env or {})}, **arguments)


def create_backend_venv(directory, startup_code):
    """Create a virtual environment in `directory` that has the Triton backend's packages and runs `startup_code`."""
    tritonserver.install_server()
    venv.create(directory, symlinks=True)
    site_packages = directory / tritonserver.BACKEND_SITE_PACKAGES.relative_to(tritonserver.BACKEND_VENV)
    site_directory_code = f"import site; site.addsitedir({str(tritonserver.BACKEND_SITE_PACKAGES)!r})"
    (site_packages / "startup.pth").write_text(f"{site_directory_code}; {startup_code}\n")
    return directory


@functools.cache
def get_shared_triton():
    """Return the test session's running server, which has the lab model and the models of `stub_repository.py`."""
    directory = Path(tempfile.mkdtemp(prefix="markprobe-triton-"))
    atexit.register(shutil.rmtree, directory)
    server = create_triton(directory, options=[f"--model-repository={write_stub_repository(directory / 'stubs')}"])
    atexit.register(server.kill)
    return server.start()


def get_model_statistics(server, model="lab"):
    """Return Triton's statistics for `model`: `inference_count` counts rows, and `execution_count` batches."""
    with InferenceServerClient(server.address) as client:
        return client.get_inference_statistics(model).model_stats[0]


def run_cli(*arguments, home_directory, client_arguments=None, executable=MARKPROBE_EXECUTABLE):
    """Run the CLI in `home_directory`, against the services in `client_arguments` or, if None, embedded services."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("MARKPROBE_")}
    env |= {f"MARKPROBE_{key.upper()}": value for key, value in (client_arguments or {}).items()}
    env["MARKPROBE_HOME"] = str(home_directory)
    return subprocess.run(
        [executable, *map(str, arguments)], env=env, cwd=home_directory, capture_output=True, text=True
    )


def run_audit_command(*arguments, **cli_options):
    """Run `markprobe audit --json`, assert exit code 0 and return the parsed report."""
    result = run_cli("audit", *arguments, "--json", **cli_options)
    assert result.returncode == 0, result.stderr + result.stdout
    return json.loads(result.stdout)
