"""`make up-local` and `make down`, with real subprocesses."""

import json
import os
import socket
import stat
import subprocess
import sys

import psutil
import pytest

from deploy import tritonserver
from deploy.health import is_serving
from deploy.processes import HOST, find_free_address
from tests.support.stack import ROOT, require_dependency

PORT_VARIABLES = ["MARKPROBE_TRITON_PORT", "MARKPROBE_PROBE_PORT", "MARKPROBE_ANALYSIS_PORT"]
AUDIT_SCRIPT = "import markprobe; print(markprobe.Client().audit('lab', tests=['paired-dip'], watermark='kgw').verdict)"


@pytest.fixture
def stack_env(home_directory):
    ports = {name: find_free_address().rpartition(":")[2] for name in PORT_VARIABLES}
    env = {**os.environ, **ports, "MARKPROBE_LAB_DEVICE": "cpu"}
    yield env
    run_make("down", env)


def run_make(target, env, is_success_expected=True):
    command = ["make", "--assume-old=.venv/.installed", target]
    result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode == 0) == is_success_expected, result.stderr
    return result


@pytest.mark.slow
def test_client_discovers_stack_and_down_stops_it(stack_env, home_directory):
    require_dependency(tritonserver.is_platform_supported(), tritonserver.UNSUPPORTED_PLATFORM_MESSAGE)
    assert "The lab model is on cpu." in run_make("up-local", stack_env).stdout

    stack_file = home_directory / "stack.json"
    assert json.loads(stack_file.read_text()).keys() == {"probe", "analysis", "token"}
    assert stat.S_IMODE(stack_file.stat().st_mode) == 0o600
    assert subprocess.check_output([sys.executable, "-c", AUDIT_SCRIPT], env=stack_env, text=True) == "watermarked\n"
    second_output = run_make("up-local", stack_env).stdout
    assert "already up" in second_output
    assert "The lab model is on cpu." in second_output
    processes = [
        psutil.Process(pid) for pid, _ in json.loads((home_directory / "stack/started.json").read_text())["processes"]
    ]
    connections = [connection for process in processes for connection in process.net_connections()]
    assert {connection.laddr.ip.removeprefix("::ffff:") for connection in connections} == {HOST}

    run_make("down", stack_env)

    assert not stack_file.exists()
    assert not any(is_serving(f"{HOST}:{stack_env[name]}") for name in PORT_VARIABLES)


@pytest.mark.parametrize(
    ("create_time_offset_seconds", "expected_exit_code"), [(0, -15), (-60, 0)], ids=["same", "reused"]
)
def test_down_terminates_process_unless_pid_was_reused(
    create_time_offset_seconds, expected_exit_code, stack_env, home_directory
):
    with psutil.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        (home_directory / "stack").mkdir()
        stack_state = {"processes": [[process.pid, process.create_time() + create_time_offset_seconds]]}
        (home_directory / "stack/started.json").write_text(json.dumps(stack_state))
        run_make("down", stack_env)
        process.communicate(b"\n")
    assert process.returncode == expected_exit_code


def test_error_names_the_port_in_use(stack_env, home_directory):
    require_dependency(tritonserver.is_platform_supported(), tritonserver.UNSUPPORTED_PLATFORM_MESSAGE)
    with socket.create_server((HOST, int(stack_env["MARKPROBE_PROBE_PORT"]))):
        result = run_make("up-local", stack_env, is_success_expected=False)

    assert f"{stack_env['MARKPROBE_PROBE_PORT']}: Address already in use" in result.stderr
    assert not (home_directory / "stack.json").exists()
