"""Dependency metadata, and installation from a wheel and from a git URL into a new virtual environment."""

import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.stack import MODEL, ROOT, run_audit_command, run_cli

PROJECT_METADATA = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CONSTRAINTS_PATH = ROOT / "constraints.txt"
# Older pip versions reject a git URL without a host.
GIT_URL = ROOT.as_uri().replace("file://", "git+file://localhost")
KGW_ARGUMENTS = ["--tests", "paired-dip", "--watermark", "kgw:gamma=0.25,delta=2"]


@pytest.mark.parametrize(
    ("package", "stub_filename", "version_pattern"),
    [
        ("grpcio", "probe_pb2_grpc.py", r"GRPC_GENERATED_VERSION = '(.*)'"),
        ("protobuf", "probe_pb2.py", r"Protobuf Python Version: (.*)"),
    ],
)
def test_minimum_runtime_version_matches_generated_stubs(package, stub_filename, version_pattern):
    [required_version] = re.findall(version_pattern, (ROOT / "protos/markprobe_api/v1" / stub_filename).read_text())
    [requirement] = [
        dependency for dependency in map(Requirement, PROJECT_METADATA["dependencies"]) if dependency.name == package
    ]
    assert f">={required_version}" in map(str, requirement.specifier)


def test_constraints_pin_every_dependency_within_its_range():
    pinned_versions = dict(
        re.findall(r"^([\w.-]+)==([\w.]+)$", CONSTRAINTS_PATH.read_text().lower().replace("_", "-"), re.MULTILINE)
    )
    for dependency_group in (PROJECT_METADATA["dependencies"], *PROJECT_METADATA["optional-dependencies"].values()):
        for requirement in map(Requirement, dependency_group):
            assert requirement.name == "markprobe" or pinned_versions[requirement.name.lower()] in requirement.specifier


def install_package(venv_directory, requirement):
    """Install `requirement` in `venv_directory`, created if missing, and return its `markprobe` executable."""
    if not venv_directory.exists():
        subprocess.run([sys.executable, "-m", "venv", venv_directory], check=True)
    pip_command = [venv_directory / "bin/pip", "install", "--quiet", "--no-compile", "--constraint", CONSTRAINTS_PATH]
    subprocess.run([*pip_command, requirement], check=True, cwd=venv_directory)
    return venv_directory / "bin/markprobe"


@pytest.mark.slow
def test_wheel_installs_torch_only_with_local_extra(stack, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True, capture_output=True)
    [wheel_path] = tmp_path.glob("*.whl")
    cli_options = {"home_directory": tmp_path, "executable": install_package(tmp_path / "venv", wheel_path)}

    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))
    report = run_audit_command("lab", *KGW_ARGUMENTS, **cli_options, client_arguments=stack.client_arguments)
    assert report["verdict"] == "watermarked"
    assert "markprobe[local]" in run_cli("audit", f"hf/{MODEL}", **cli_options).stderr

    install_package(tmp_path / "venv", f"{wheel_path}[local]")
    assert run_audit_command(f"hf/{MODEL}", *KGW_ARGUMENTS, **cli_options)["verdict"] == "watermarked"


@pytest.mark.slow
def test_git_url_installs_working_triton_and_local_extras(stack, tmp_path):
    cli_options = {
        "home_directory": tmp_path,
        "executable": install_package(tmp_path / "venv", f"markprobe[triton] @ {GIT_URL}"),
    }

    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))
    report = run_audit_command(
        "triton/lab", "--base-url", stack.triton_servers[0].address, *KGW_ARGUMENTS, **cli_options
    )
    assert report["verdict"] == "watermarked"

    install_package(tmp_path / "venv", f"markprobe[local] @ {GIT_URL}")
    assert run_audit_command(f"hf/{MODEL}", *KGW_ARGUMENTS, **cli_options)["verdict"] == "watermarked"
