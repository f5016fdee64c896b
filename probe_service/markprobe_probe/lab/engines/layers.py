"""Faster replacements for a model's layers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


class OneDnnLinear(nn.Module):
    """A float32 linear layer for the CPU with weights prepacked for oneDNN, about twice as fast on AMD CPUs.

    It calls the private operators that `torch.compile` emits for frozen weights, so pyproject.toml restricts torch to
    the tested versions.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), None)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


def prepack_linear_layers(module: nn.Module) -> None:
    """Replace each linear layer with `OneDnnLinear`. The model must not access the layers' weights directly."""
    for name, submodule in module.named_children():
        if type(submodule) is nn.Linear:
            setattr(module, name, OneDnnLinear(submodule.weight, submodule.bias))
        elif isinstance(submodule, Conv1D):
            setattr(module, name, OneDnnLinear(submodule.weight.T, submodule.bias))
        else:
            prepack_linear_layers(submodule)


def reorder_conv1d_weights(module: nn.Module) -> None:
    """Store `Conv1D` weights in column-major order, in which half-precision CPU products are about 10 times as fast."""
    for submodule in module.modules():
        if isinstance(submodule, Conv1D):
            submodule.weight.data = submodule.weight.data.T.contiguous().T


def fuse_rms_norms(module: Any) -> None:
    """Replace each Llama-style RMS norm, which launches eight CUDA kernels, with `nn.RMSNorm`, which launches one."""
    for name, submodule in module.named_children():
        if type(submodule).__name__.endswith("RMSNorm") and hasattr(submodule, "variance_epsilon"):
            fused_norm = nn.RMSNorm(list(submodule.weight.shape), eps=submodule.variance_epsilon, device="meta")
            fused_norm.weight = submodule.weight
            setattr(module, name, fused_norm)
        else:
            fuse_rms_norms(submodule)
