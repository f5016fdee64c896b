"""Device and dtype selection, and eviction by memory."""

import weakref

import pytest
import torch

from markprobe_api.errors import TargetError, UsageError
from markprobe_probe.lab import devices, loading
from markprobe_probe.lab.model import LabModel
from markprobe_probe.lab.requests import TextRequest


@pytest.mark.parametrize(
    ("device_count", "device_name", "expected"),
    [(0, "auto", "cpu"), (2, "auto", "cuda:0"), (2, "cpu", "cpu"), (2, "cuda", "cuda:0"), (2, "cuda:1", "cuda:1")],
)
def test_device_is_resolved_from_argument_or_environment(monkeypatch, device_count, device_name, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: device_count)
    assert str(devices.resolve_device(device_name)) == expected
    monkeypatch.setenv(devices.DEVICE_ENV_VAR, device_name)
    assert str(devices.resolve_device()) == expected


def test_unavailable_gpu_raises_target_error(build_tiny_model, monkeypatch):
    with pytest.raises(TargetError, match="cuda:99 was requested"):
        LabModel(build_tiny_model()[0], device="cuda:99")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(TargetError, match="can use 0 CUDA devices"):
        LabModel(build_tiny_model()[0], device="cuda")


def test_unknown_device_or_dtype_is_rejected(build_tiny_model):
    with pytest.raises(UsageError, match="device must be"):
        LabModel(build_tiny_model()[0], device="gpu")
    with pytest.raises(UsageError, match="dtype must be"):
        LabModel(build_tiny_model()[0], "int8")


def test_free_gpu_memory_includes_unused_allocator_blocks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (50, 80))
    memory_statistics = {"reserved_bytes.all.current": 25, "allocated_bytes.all.current": 16}
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda device: memory_statistics)
    assert devices.get_free_memory_bytes(torch.device("cuda", 0)) == 50 + 25 - 16


def test_least_recently_used_model_is_evicted_and_reloads_on_demand(build_tiny_model, device, monkeypatch):
    cache = loading.ModelCache(device)
    monkeypatch.setattr("markprobe_probe.lab.model.get_model_cache", lambda device: cache)
    first_model, second_model, third_model = (LabModel(build_tiny_model()[0]) for _ in range(3))
    requests = [TextRequest(messages=[{"role": "user", "content": "hello"}], max_tokens=4)]
    module_references = [weakref.ref(lab_model.load_weights().module) for lab_model in (first_model, second_model)]
    expected = first_model.generate_responses(requests)
    # The device has memory for two models.
    monkeypatch.setattr(
        devices,
        "get_free_memory_bytes",
        lambda device: 0 if all(module_reference() for module_reference in module_references) else 2**30,
    )

    assert third_model.load_weights().module.device == device

    assert [module_reference() is not None for module_reference in module_references] == [True, False]
    assert second_model.generate_responses(requests) == expected


def test_out_of_memory_raises_target_error(build_tiny_model):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    requests = [TextRequest(messages=[{"role": "user", "content": "hello"}], max_tokens=4)]
    with pytest.raises(TargetError, match="ran out of memory"):
        LabModel(build_tiny_model()[0]).generate_responses(requests, logits_hook=raise_out_of_memory)
