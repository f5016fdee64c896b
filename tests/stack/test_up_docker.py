"""`make up` and `make down` in a checkout without .venv, with a fake `docker` and no Python on PATH."""

import json
import os
import shutil
import stat
import subprocess

import pytest

from markprobe.router import load_stack_services
from markprobe_api import settings
from tests.support.stack import ROOT, find_executable

POSIX_UTILITIES = ["cat", "dirname", "grep", "make", "mkdir", "od", "rm", "sed", "sh", "sort", "tr", "uname"]
HEALTHY_PS_OUTPUT = "analysis running healthy\nprobe running healthy\ntriton running healthy\n"
# Records each call, prints the file named after the subcommand, and fails if FAILING_SUBCOMMAND matches.
FAKE_DOCKER_SCRIPT = """#!/bin/sh
printf '%s\\t' "$MARKPROBE_TOKEN" "$MARKPROBE_RESTART_POLICY" "$MARKPROBE_LAB_DEVICE" "$@" >>"$FAKE_DIRECTORY/calls"
echo >>"$FAKE_DIRECTORY/calls"
for argument; do last_argument=$argument; done
case " $* " in
  *" $FAILING_SUBCOMMAND "*) exit 1 ;;
  *" ps --quiet "*) printf 'id1\\nid2\\nid3\\n' ;;
  *" ps "*) cat "$FAKE_DIRECTORY/ps" ;;
  *" logs "*) cat "$FAKE_DIRECTORY/$last_argument.log" ;;
esac
"""


class FakeDockerHost:
    """A copy of the deployment files, and a PATH that has only make, POSIX utilities and the fake `docker`."""

    def __init__(self, directory, home_directory):
        self.directory = directory
        self.checkout_directory = directory / "my checkout"
        shutil.copytree(ROOT / "deploy", self.checkout_directory / "deploy")
        shutil.copy(ROOT / "Makefile", self.checkout_directory)
        (directory / "bin").mkdir()
        for name in POSIX_UTILITIES:
            (directory / "bin" / name).symlink_to(find_executable(name))
        self.add_executable("docker", FAKE_DOCKER_SCRIPT)
        self.set_output("ps", HEALTHY_PS_OUTPUT)
        self.set_devices("cpu")
        self.env = {
            "PATH": str(directory / "bin"),
            "HOME": str(directory / "user"),
            "MARKPROBE_HOME": str(home_directory),
            "FAKE_DIRECTORY": str(directory),
            "FAILING_SUBCOMMAND": "none",
        }

    def add_executable(self, name, script):
        (self.directory / "bin" / name).write_text(script)
        (self.directory / "bin" / name).chmod(0o700)

    def set_output(self, name, text):
        (self.directory / name).write_text(text)

    def set_devices(self, *devices):
        lines = [f'triton-1  | I0101 1 model.py:1] "Lab model a/b loaded on device {device}"\n' for device in devices]
        self.set_output("triton.log", "".join(lines))

    def run_make(self, target, is_success_expected=True, **env):
        result = subprocess.run(
            ["make", target], cwd=self.checkout_directory, env=self.env | env, capture_output=True, text=True
        )
        assert (result.returncode == 0) == is_success_expected, result.stderr
        assert not (is_success_expected and result.stderr)
        return result

    def get_calls(self, subcommand):
        """Return the recorded calls of `subcommand`, with their environment and arguments."""
        rows = [line.split("\t")[:-1] for line in (self.directory / "calls").read_text().splitlines()]
        calls = [{"token": row[0], "restart": row[1], "device": row[2], "arguments": row[3:]} for row in rows]
        return [call for call in calls if subcommand in call["arguments"]]


@pytest.fixture
def docker_host(tmp_path, home_directory):
    return FakeDockerHost(tmp_path, home_directory)


def test_up_writes_private_stack_file_and_down_removes_it(docker_host, home_directory):
    output = docker_host.run_make("up", MARKPROBE_PROBE_PORT="6001").stdout

    [up_call], [update_call] = docker_host.get_calls("up"), docker_host.get_calls("update")
    stack_file = home_directory / "stack.json"
    expected_contents = {"probe": "127.0.0.1:6001", "analysis": "127.0.0.1:50052", "token": up_call["token"]}
    assert json.loads(stack_file.read_text()) == expected_contents
    assert len(bytes.fromhex(up_call["token"])) == 32
    assert up_call["token"] not in output
    assert stat.S_IMODE(stack_file.stat().st_mode) == 0o600
    assert up_call["arguments"][-4:] == ["up", "--build", "--detach", "--wait"]
    assert up_call["restart"] == "no"
    assert update_call["arguments"] == ["update", "--restart", "unless-stopped", "id1", "id2", "id3"]
    assert not (docker_host.checkout_directory / ".venv").exists()

    docker_host.run_make("down")

    [down_call] = docker_host.get_calls("down")
    assert down_call["arguments"][-1] == "down"  # Without --volumes, which would delete the audits.
    assert not stack_file.exists()


def test_up_reuses_healthy_stack_and_replaces_unhealthy_stack(docker_host, home_directory):
    docker_host.run_make("up")
    output = docker_host.run_make("up").stdout
    assert "already up" in output
    assert "The lab model is on cpu." in output

    docker_host.set_output("ps", HEALTHY_PS_OUTPUT.replace("probe running healthy", "probe running unhealthy"))
    docker_host.run_make("up")

    first_call, second_call = docker_host.get_calls("up")
    assert len(docker_host.get_calls("down")) == 1
    assert (
        json.loads((home_directory / "stack.json").read_text())["token"] == second_call["token"] != first_call["token"]
    )


def test_up_prints_each_device_once(docker_host):
    docker_host.set_devices("cuda:1 (NVIDIA H100)", "cuda:0 (NVIDIA H100)", "cuda:0 (NVIDIA H100)")
    assert [line for line in docker_host.run_make("up").stdout.splitlines() if "lab model" in line] == [
        "The lab model is on cuda:0 (NVIDIA H100).",
        "The lab model is on cuda:1 (NVIDIA H100).",
    ]


@pytest.mark.parametrize(
    ("nvidia_smi_exit_code", "env", "is_gpu_expected", "expected_device"),
    [
        (None, {}, False, ""),
        (9, {}, False, ""),
        (0, {}, True, ""),
        (0, {"MARKPROBE_GPU": "0"}, False, "cpu"),
        (0, {"MARKPROBE_LAB_DEVICE": "cpu"}, False, "cpu"),
        (None, {"MARKPROBE_GPU": "1"}, True, ""),
        (None, {"MARKPROBE_LAB_DEVICE": "cuda"}, False, "cuda"),
    ],
)
def test_gpu_selection_depends_on_nvidia_smi_and_environment(
    docker_host, nvidia_smi_exit_code, env, is_gpu_expected, expected_device
):
    if nvidia_smi_exit_code is not None:
        docker_host.add_executable("nvidia-smi", f"#!/bin/sh\nexit {nvidia_smi_exit_code}\n")
    docker_host.run_make("up", **env)
    [call] = docker_host.get_calls("up")
    assert (str(docker_host.checkout_directory / "deploy/compose.gpu.yaml") in call["arguments"]) == is_gpu_expected
    assert call["device"] == expected_device


@pytest.mark.parametrize("status", ["exited unhealthy", "exited ", "running unhealthy"])
def test_failed_up_prints_only_failed_container_log(docker_host, home_directory, status):
    docker_host.set_output("ps", f"analysis running starting\nprobe created \ntriton {status}\n")
    docker_host.set_output("triton.log", "error: failed to load all models\n")
    docker_host.set_output("analysis.log", "listening\n")

    result = docker_host.run_make("up", is_success_expected=False, FAILING_SUBCOMMAND="up")

    assert "Last log lines of triton:\nerror: failed to load all models\n" in result.stderr
    assert [call["arguments"][-3:] for call in docker_host.get_calls("logs")] == [["--tail", "60", "triton"]]
    assert len(docker_host.get_calls("stop")) == 1
    assert not (home_directory / "stack.json").exists()
    docker_host.run_make("down")
    assert len(docker_host.get_calls("down")) == 1


@pytest.mark.parametrize(
    ("env", "expected_message"),
    [
        ({"FAILING_SUBCOMMAND": "info"}, "requires a running Docker engine"),
        ({"FAILING_SUBCOMMAND": "version"}, "Compose plugin"),
        ({"MARKPROBE_GPU": "yes"}, "MARKPROBE_GPU must be 0 or 1, got yes"),
        ({"MARKPROBE_PROBE_PORT": "65536"}, "MARKPROBE_PROBE_PORT must be an integer in [1, 65535], got 65536"),
        ({"MARKPROBE_TRITON_PORT": "0"}, "MARKPROBE_TRITON_PORT must be"),
        ({"MARKPROBE_ANALYSIS_PORT": '80"'}, "MARKPROBE_ANALYSIS_PORT must be"),
        ({"MARKPROBE_HOME": "", "MARKPROBE_CONFIG": "missing.toml"}, "Cannot read MARKPROBE_CONFIG=missing.toml"),
    ],
)
def test_invalid_environment_is_rejected_before_any_state_is_written(
    docker_host, home_directory, env, expected_message
):
    assert expected_message in docker_host.run_make("up", is_success_expected=False, **env).stderr
    assert not list(home_directory.iterdir())


def test_unparsable_home_setting_is_rejected(docker_host):
    (docker_host.checkout_directory / "markprobe.toml").write_text('home = "caf\\u00e9"\n')
    assert "set MARKPROBE_HOME" in docker_host.run_make("up", is_success_expected=False, MARKPROBE_HOME="").stderr


@pytest.mark.parametrize(
    ("env", "config_name", "config_bytes"),
    [
        ({}, "markprobe.toml", b'max_audits = 2\n[targets.a]\nmodel = "a/b"\n[targets.a.headers]\nhome = "x"\n'),
        ({"XDG_DATA_HOME": "{directory}/xdg data"}, "unused.toml", b""),
        ({"XDG_DATA_HOME": "relative"}, "unused.toml", b""),
        ({"MARKPROBE_HOME": "relative home"}, "markprobe.toml", b'home = "overridden"\n'),
        ({"MARKPROBE_HOME": "~/audits"}, "unused.toml", b""),
        ({}, "markprobe.toml", '\ufeffhome = "café #1" # A "comment".\r\n'.encode()),
        ({}, "markprobe.toml", "home = '~/audits'\r\n".encode("utf-16")),
        ({"MARKPROBE_CONFIG": "deploy/other.toml"}, "deploy/other.toml", b'# home = "no"\n  "home"="audits"'),
    ],
)
def test_script_and_client_resolve_the_same_home_directory(docker_host, monkeypatch, env, config_name, config_bytes):
    (docker_host.checkout_directory / config_name).write_bytes(config_bytes)
    env = {"MARKPROBE_HOME": ""} | {name: value.format(directory=docker_host.directory) for name, value in env.items()}
    docker_host.run_make("up", **env)

    monkeypatch.chdir(docker_host.checkout_directory)
    monkeypatch.setattr(os, "environ", docker_host.env | env)
    assert load_stack_services(settings.load_settings()) is not None


def test_down_stops_stack_started_by_version_0_1_0(docker_host, home_directory):
    (home_directory / "stack").mkdir()
    (home_directory / "stack/started.json").write_text('{"addresses": {"triton": "127.0.0.1:8001"}, "compose": true}')
    docker_host.run_make("down")
    assert len(docker_host.get_calls("down")) == 1


def test_real_compose_accepts_every_argument(docker_host):
    docker_host.run_make("up", MARKPROBE_GPU="1")
    docker_host.set_output("ps", "triton exited \n")
    docker_host.run_make("up", is_success_expected=False, FAILING_SUBCOMMAND="up")

    for arguments in {tuple(call["arguments"][1:]) for call in docker_host.get_calls("compose")}:
        # With --help, Compose validates the options and exits without contacting an engine.
        result = subprocess.run([find_executable("docker-compose"), *arguments, "--help"], capture_output=True)
        assert (result.returncode, result.stderr) == (0, b"")
