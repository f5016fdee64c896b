"""Copies from the host to a device. torch is imported lazily, because watermark specs are parsed without it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def copy_to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Copy a list or an array to `device`. Unlike `torch.tensor(values, device=...)`, this does not synchronize."""
    import torch

    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)
