"""Validates the Compose, Docker and Kubernetes files with their standard tools, and runs the container commands."""

import json
import os
import re
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import yaml

from deploy import tritonserver
from deploy.processes import HOST, Server, find_free_address
from tests.support.dockerfile import compute_image_environment, list_copy_sources, parse_instructions
from tests.support.stack import ROOT, create_backend_venv, find_executable, require_dependency, run_audit_command

DEPLOY_DIRECTORY = ROOT / "deploy"
SERVICES_DOCKERFILE, TRITON_DOCKERFILE = DEPLOY_DIRECTORY / "Dockerfile", DEPLOY_DIRECTORY / "triton" / "Dockerfile"
SERVICE_PORTS = {"triton": "8001", "analysis": "50052", "probe": "50051"}
METRICS_PORTS = ["9051", "9052"]
TOKEN = "test-token"
DALI_DIRECTORY = "/opt/tritonserver/backends/dali/wheel/dali"
BASE_IMAGE_ENVIRONMENTS = {
    # From docker-library/python, 3.12/slim-trixie/Dockerfile.
    "python:3.12-slim": {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"},
    # From triton-inference-server/server v2.71.0, build.py.
    "nvcr.io/nvidia/tritonserver:26.07-py3": {
        "PATH": "/opt/tritonserver/bin:/usr/local/bin:/usr/bin:/bin",
        "PYTHONPATH": f"{DALI_DIRECTORY}:",
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
        "TRITON_SERVER_GPU_ENABLED": "1",
        "UCX_MEM_EVENTS": "no",
    },
}
# The backend of Triton 2.51 ignores PYTHONPATH, whereas the backend in the Docker image applies it.
APPLY_PYTHONPATH_CODE = "import os, sys; sys.path[:0] = filter(None, os.environ.get('PYTHONPATH', '').split(':'))"

parametrize_dockerfile = pytest.mark.parametrize(
    "dockerfile", [SERVICES_DOCKERFILE, TRITON_DOCKERFILE], ids=["services", "triton"]
)


class ContainerSpec(NamedTuple):
    command: list[str]
    env: dict[str, str]
    health_command: list[str] | None


def run_tool(name, *arguments, env=None):
    result = subprocess.run([find_executable(name), *arguments], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def load_compose_services(*override_files, **env):
    options = [f"--file={DEPLOY_DIRECTORY / name}" for name in ("compose.yaml", *override_files)]
    config = run_tool("docker-compose", *options, "config", "--format=json", env={"MARKPROBE_TOKEN": TOKEN, **env})
    return json.loads(config)["services"]


def load_kubernetes_containers():
    resources = yaml.safe_load_all(run_tool("kubectl", "kustomize", DEPLOY_DIRECTORY / "kubernetes"))
    workloads = [resource for resource in resources if resource["kind"] in ("Deployment", "StatefulSet")]
    pods = [workload["spec"]["template"]["spec"] for workload in workloads]
    return {container["name"]: container for pod in pods for container in pod["containers"]}


def load_compose_specs():
    return {
        name: ContainerSpec(service["command"], service["environment"], service["healthcheck"]["test"][1:])
        for name, service in load_compose_services().items()
    }


def load_kubernetes_specs():
    specs = {}
    for name, container in load_kubernetes_containers().items():
        env = {variable["name"]: variable.get("value", TOKEN) for variable in container["env"]}
        specs[name] = ContainerSpec(container["args"], env, None)
    return specs


def test_compose_publishes_ports_on_loopback_only():
    published_ports = {
        name: [(port["host_ip"], port["published"]) for port in service["ports"]]
        for name, service in load_compose_services().items()
    }
    assert published_ports == {name: [(HOST, port)] for name, port in SERVICE_PORTS.items()}


def test_compose_reserves_and_requires_gpu_only_with_override_file():
    cpu_service, gpu_service = load_compose_services()["triton"], load_compose_services("compose.gpu.yaml")["triton"]

    assert "deploy" not in cpu_service
    assert cpu_service["environment"]["MARKPROBE_LAB_DEVICE"] == ""
    assert gpu_service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert gpu_service["environment"]["MARKPROBE_LAB_DEVICE"] == "cuda"
    # An empty CUDA_VISIBLE_DEVICES would disable all GPUs.
    assert gpu_service["environment"].get("CUDA_VISIBLE_DEVICES") is None


@pytest.mark.parametrize(
    ("env", "expected_policy"), [({}, "unless-stopped"), ({"MARKPROBE_RESTART_POLICY": "no"}, "no")]
)
def test_compose_restart_policy_is_read_from_the_environment(env, expected_policy):
    assert {service["restart"] for service in load_compose_services(**env).values()} == {expected_policy}


def test_compose_requires_token():
    command = [find_executable("docker-compose"), "--file", DEPLOY_DIRECTORY / "compose.yaml", "config"]
    result = subprocess.run(command, env={}, capture_output=True)
    assert result.returncode != 0
    assert b"MARKPROBE_TOKEN" in result.stderr


@parametrize_dockerfile
def test_dockerfile_passes_hadolint_and_copies_only_from_build_context(dockerfile):
    run_tool("hadolint", dockerfile)
    included_paths = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for source in list_copy_sources(parse_instructions(dockerfile)):
        assert (ROOT / source).exists()
        assert Path(source).parts[0] in included_paths


@parametrize_dockerfile
def test_dependency_layer_precedes_source_code(dockerfile):
    instructions = parse_instructions(dockerfile)
    [dependency_index] = [
        index for index, (_, text) in enumerate(instructions) if "pip install" in text and "--no-deps" not in text
    ]
    assert set(list_copy_sources(instructions[:dependency_index])) <= {
        "pyproject.toml",
        "constraints.txt",
        "deploy/list_dependencies.py",
        "deploy/triton/requirements.txt",
    }
    wheel_config = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    source_directories = {Path(package).parts[0] for package in wheel_config["packages"]}
    assert source_directories <= set(list_copy_sources(instructions[dependency_index:]))


@pytest.mark.parametrize(
    ("dockerfile", "expected_packages", "forbidden_packages"),
    [
        (SERVICES_DOCKERFILE, {"grpcio", "diptest", "tritonclient", "anthropic", "google-genai"}, {"torch"}),
        (TRITON_DOCKERFILE, {"grpcio-health-checking", "torch", "transformers"}, {"diptest"}),
    ],
    ids=["services", "triton"],
)
def test_dependency_layer_lists_expected_packages(dockerfile, expected_packages, forbidden_packages, tmp_path):
    """Runs the dependency layer's commands, except for `python -m venv` and `pip install`."""
    [script] = [text for keyword, text in parse_instructions(dockerfile) if keyword == "RUN" and "--constraint" in text]
    commands = [command for command in script.split("&&") if not re.search("pip install|-m venv", command)]
    for source in (ROOT / "pyproject.toml", ROOT / "constraints.txt", DEPLOY_DIRECTORY / "list_dependencies.py"):
        (tmp_path / source.name).write_bytes(source.read_bytes())
    env = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath])}
    subprocess.run(["sh", "-c", "&&".join(commands)], cwd=tmp_path, env=env, check=True)

    packages = set(re.findall(r"^[\w-]+", (tmp_path / "dependencies.txt").read_text(), re.MULTILINE))
    assert expected_packages <= packages
    assert not forbidden_packages & packages


def test_kubernetes_manifests_match_api_schema(tmp_path):
    (tmp_path / "all.yaml").write_text(run_tool("kubectl", "kustomize", DEPLOY_DIRECTORY / "kubernetes"))
    run_tool("kubernetes-validate", "--strict", tmp_path / "all.yaml")

    containers = load_kubernetes_containers()
    assert containers["triton"]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert {"name": "MARKPROBE_LAB_DEVICE", "value": "cuda"} in containers["triton"]["env"]
    for name, port in SERVICE_PORTS.items():
        probes = [containers[name][f"{probe_type}Probe"] for probe_type in ("startup", "readiness", "liveness")]
        assert {probe["grpc"]["port"] for probe in probes} == {int(port)}


def map_container_paths(directory):
    """Create the host equivalent of each path in the containers under `directory`, and return the mapping."""
    # `dali_directory` contains numpy 2, as `DALI_DIRECTORY` does in the image.
    (dali_directory := directory / "dali").mkdir()
    for package_directory in Path(np.__file__).parents[1].glob("numpy*"):
        (dali_directory / package_directory.name).symlink_to(package_directory)
    return {
        DALI_DIRECTORY: dali_directory,
        "/opt/tritonserver": tritonserver.SERVER_DIRECTORY,
        "/opt/lab": create_backend_venv(directory / "lab", APPLY_PYTHONPATH_CODE),
        "/opt/venv": sys.prefix,
        "/opt/markprobe": DEPLOY_DIRECTORY,
        "/models": tritonserver.MODEL_REPOSITORY,
        # Reusing the host's model cache avoids a download.
        "/cache/huggingface": os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"),
        "/cache": directory,
        "/data": directory,
        "/etc/markprobe": directory,
        "/tmp": directory,
    }


@pytest.mark.parametrize(
    ("load_specs", "settings_file"),
    [
        pytest.param(load_compose_specs, DEPLOY_DIRECTORY / "markprobe.toml", id="compose"),
        pytest.param(
            load_kubernetes_specs,
            DEPLOY_DIRECTORY / "kubernetes/markprobe.toml",
            id="kubernetes",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_container_commands_start_working_stack(load_specs, settings_file, tmp_path):
    """Applies the environment of the base image, the Dockerfile and the container, with host addresses and paths."""
    require_dependency(tritonserver.is_platform_supported(), tritonserver.UNSUPPORTED_PLATFORM_MESSAGE)
    ports = {port: find_free_address().rpartition(":")[2] for port in [*SERVICE_PORTS.values(), *METRICS_PORTS]}
    replacements = ports | map_container_paths(tmp_path)

    def translate_to_host(text):
        text = re.sub(r"0\.0\.0\.0|[\w.-]*(triton|analysis)(?=:\d)", HOST, text)
        return re.sub("|".join(replacements), lambda match: str(replacements[match[0]]), text)

    (tmp_path / "markprobe.toml").write_text(translate_to_host(settings_file.read_text()))
    servers, health_checks = {}, []
    for name, spec in load_specs().items():
        dockerfile = TRITON_DOCKERFILE if name == "triton" else SERVICES_DOCKERFILE
        container_env = compute_image_environment(dockerfile, BASE_IMAGE_ENVIRONMENTS) | spec.env
        env = {variable: translate_to_host(value) for variable, value in container_env.items()}
        command = [*map(translate_to_host, spec.command)]
        if name == "triton":
            command.append(f"--backend-directory={tritonserver.BACKEND_DIRECTORY}")
            env["LD_LIBRARY_PATH"] = tritonserver.build_environment()["LD_LIBRARY_PATH"]
            env["MARKPROBE_LAB_DEVICE"] = env["MARKPROBE_LAB_DEVICE"].replace("cuda", "cpu")
        servers[name] = Server(name, f"{HOST}:{ports[SERVICE_PORTS[name]]}", command, tmp_path / f"{name}.log", env)
        if spec.health_command:
            health_checks.append(([*map(translate_to_host, spec.health_command)], env))

    def run_health_checks():
        return [subprocess.run(command, env=env).returncode for command, env in health_checks]

    with ExitStack() as exit_stack:
        for server in servers.values():
            exit_stack.callback(server.spawn_process().stop_process)
        for server in servers.values():
            server.wait_until_healthy()
        assert run_health_checks() == [0] * len(health_checks)
        client_arguments = {"probe": servers["probe"].address, "analysis": servers["analysis"].address, "token": TOKEN}
        options = ["--tests", "paired-dip", "--watermark", "kgw"]
        report = run_audit_command("lab", *options, home_directory=tmp_path, client_arguments=client_arguments)
        assert report["verdict"] == "watermarked"
    assert run_health_checks() == [1] * len(health_checks)
