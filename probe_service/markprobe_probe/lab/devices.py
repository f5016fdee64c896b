"""Device and dtype selection, and free device memory."""

import os
import re

import psutil
import torch

from markprobe_api.errors import TargetError, UsageError

DEVICE_ENV_VAR = "MARKPROBE_LAB_DEVICE"
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def resolve_device(name: str | None = None) -> torch.device:
    """Return the device that `name` selects: `auto`, `cpu`, `cuda` or `cuda:N`.

    `name` defaults to the environment variable `DEVICE_ENV_VAR`, and then to `auto`, which selects CUDA if it is
    available. Raises `TargetError` if a CUDA device is requested and cannot be used.
    """
    name = name or os.environ.get(DEVICE_ENV_VAR) or "auto"
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", name):
        raise UsageError(f"The lab's device must be auto, cpu, cuda or cuda:N, got {name!r}.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device_index = int(name.partition(":")[2] or 0)
    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device_index >= device_count:
        raise TargetError(
            f"Device cuda:{device_index} was requested, but torch {torch.__version__} can use {device_count} CUDA "
            f"devices; check the NVIDIA driver and the torch build, or set {DEVICE_ENV_VAR}=cpu."
        )
    return torch.device("cuda", device_index)


def resolve_dtype(name: str) -> torch.dtype:
    """Return `DTYPES[name]`. Raises `UsageError` if `name` is not a key."""
    if name not in DTYPES:
        raise UsageError(f"The lab's dtype must be one of {', '.join(DTYPES)}, got {name!r}.")
    return DTYPES[name]


def get_device_name(device: torch.device) -> str:
    """Return the product name of a GPU, or an empty string for the CPU."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else ""


def get_free_memory_bytes(device: torch.device) -> int:
    """Return the bytes that this process can allocate on `device`, including unused blocks of torch's allocator."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    memory_statistics = torch.cuda.memory_stats(device)
    reserved_bytes = memory_statistics.get("reserved_bytes.all.current", 0)
    unused_bytes = reserved_bytes - memory_statistics.get("allocated_bytes.all.current", 0)
    return torch.cuda.mem_get_info(device)[0] + unused_bytes
