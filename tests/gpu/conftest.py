"""The lab's GPU code path, on the device that MARKPROBE_LAB_DEVICE selects. On the CPU, the model size is `tiny`."""

import pytest

from markprobe_probe.lab import devices, loading
from markprobe_probe.lab.engines.paged import PagedEngine
from markprobe_probe.lab.model import LabModel
from tests.support.random_models import save_random_model


@pytest.fixture(scope="session")
def device():
    return devices.resolve_device()


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory, device):
    """A bfloat16 checkpoint with the shape of SmolLM2-135M."""
    directory = tmp_path_factory.mktemp("model")
    save_random_model(directory, "135m" if device.type == "cuda" else "tiny", device)
    return str(directory)


@pytest.fixture(autouse=True)
def _use_paged_engine(monkeypatch):
    monkeypatch.setattr(loading, "PrefixSharingEngine", PagedEngine)


@pytest.fixture
def lab_model(model_directory):
    return LabModel(model_directory, "bfloat16")
