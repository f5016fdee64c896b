"""Start-up checks of the lab model, on a real Triton 2.51 server."""

import sys
from pathlib import Path

import numpy as np
import pytest

from deploy import tritonserver
from markprobe_api.errors import ServiceError
from tests.support.stack import create_backend_venv, create_triton, require_dependency


def test_backend_that_corrupts_tensors_is_rejected(tmp_path):
    assert np.__version__ >= "2"
    server = create_triton(tmp_path, env=tritonserver.build_environment(Path(sys.prefix)))
    with pytest.raises(ServiceError, match=r"corrupts tensors under numpy 2.*\[0 1 2 3\] was read as \[0 0 0 0\]"):
        server.start()


def test_tensor_check_ignores_numpy_version(tmp_path):
    """Simulates Triton 24.11 and later with a backend that reports numpy 2 and transfers tensors correctly."""
    require_dependency(tritonserver.is_platform_supported(), tritonserver.UNSUPPORTED_PLATFORM_MESSAGE)
    # The patched `numpy.__version__` breaks the model's dependencies, so block their import after the tensor check.
    startup_code = "import numpy, sys; numpy.__version__ = '2.4.6'; sys.modules['markprobe_probe.lab.model'] = None"
    env = tritonserver.build_environment(create_backend_venv(tmp_path / "venv", startup_code))
    with pytest.raises(ServiceError, match=r"import of markprobe_probe\.lab\.model halted"):
        create_triton(tmp_path, env=env).start()


@pytest.mark.slow
def test_requested_gpu_does_not_fall_back_to_cpu(tmp_path):
    server = create_triton(tmp_path, env={"MARKPROBE_LAB_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""})
    with pytest.raises(ServiceError, match=r"UNAVAILABLE: .*cuda"):
        server.start()


@pytest.mark.slow
def test_error_names_the_missing_model(tmp_path):
    with pytest.raises(ServiceError, match="no-such-model"):
        create_triton(tmp_path, tmp_path / "no-such-model").start()
