"""Installs the `tritonserver` binary from NVIDIA's PyTriton wheel, to run it without Docker."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from filelock import FileLock

from markprobe_api.errors import ServiceError

WHEEL_REQUIREMENT = "nvidia-pytriton==0.7.0"
PYTHON_VERSION = sysconfig.get_python_version()
TRITON_DIRECTORY = Path(__file__).resolve().parent / "triton"
MODEL_REPOSITORY = TRITON_DIRECTORY / "models"
BACKEND_VENV = Path(sys.prefix) / "tritonserver"
"""The Python backend's virtual environment. It has its own numpy and inherits all other packages."""
BACKEND_SITE_PACKAGES = BACKEND_VENV / "lib" / f"python{PYTHON_VERSION}" / "site-packages"
SERVER_DIRECTORY = BACKEND_VENV / "wheel" / "pytriton" / "tritonserver"
BACKEND_DIRECTORY = SERVER_DIRECTORY / "backends"

UNSUPPORTED_PLATFORM_MESSAGE = "Triton without Docker requires Linux with glibc 2.35 or later, and Python 3.11 or 3.12."


def is_platform_supported() -> bool:
    """Return whether this platform can run both the wheel's binaries and numpy 1."""
    libc_name, libc_version = platform.libc_ver()
    return (
        libc_name == "glibc"
        and tuple(map(int, libc_version.split("."))) >= (2, 35)
        and PYTHON_VERSION in ("3.11", "3.12")
    )


def install_server() -> None:
    """Install the server and `BACKEND_VENV`, unless the installed requirements are current."""
    if not is_platform_supported():
        raise ServiceError(UNSUPPORTED_PLATFORM_MESSAGE)
    requirements_path = TRITON_DIRECTORY / "requirements.txt"
    stamp_path = BACKEND_VENV / "installed"
    expected_stamp = f"{WHEEL_REQUIREMENT}\n{requirements_path.read_text()}"
    with FileLock(BACKEND_VENV.with_suffix(".lock")):
        if stamp_path.exists() and stamp_path.read_text() == expected_stamp:
            return
        venv.create(BACKEND_VENV, clear=True, symlinks=True)
        pip_command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run([*pip_command, str(BACKEND_VENV / "wheel"), WHEEL_REQUIREMENT], check=True)
        subprocess.run([*pip_command, str(BACKEND_SITE_PACKAGES), "--requirement", str(requirements_path)], check=True)
        stub_path = SERVER_DIRECTORY / "python_backend_stubs" / PYTHON_VERSION / "triton_python_backend_stub"
        shutil.copy(stub_path, BACKEND_DIRECTORY / "python")
        site_directive = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
        (BACKEND_SITE_PACKAGES / "shared.pth").write_text(site_directive)
        stamp_path.write_text(expected_stamp)


def build_environment(backend_venv: Path = BACKEND_VENV) -> dict[str, str]:
    """Return environment variables that add `tritonserver` to PATH and select `backend_venv` for its backend."""
    library_directories = [sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH")]
    return {
        # The backend uses the site-packages of the first Python on PATH.
        "PATH": os.pathsep.join([str(backend_venv / "bin"), str(SERVER_DIRECTORY / "bin"), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, library_directories)),
    }
