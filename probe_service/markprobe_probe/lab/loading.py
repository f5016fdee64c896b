"""Loads weights onto a device, and evicts the least recently used models when free memory is insufficient."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from markprobe_api.errors import TargetError
from markprobe_probe.lab import devices
from markprobe_probe.lab.engines.base import Engine
from markprobe_probe.lab.engines.generic import GenericEngine
from markprobe_probe.lab.engines.layers import prepack_linear_layers, reorder_conv1d_weights
from markprobe_probe.lab.engines.packed_model import PACKABLE_MODEL_TYPES, supports_packing
from markprobe_probe.lab.engines.paged import PagedEngine
from markprobe_probe.lab.engines.prefix_sharing import PrefixSharingEngine
from markprobe_probe.lab.tokenization import translate_load_errors

REQUIRED_MEMORY_FACTOR = 1.5
"""Models are evicted until the free memory is this multiple of the new model's weights."""
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""The permitted attention kernels. Excludes cuDNN, which builds a new execution plan for every sequence length."""


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """The arguments of a model load. Instances compare by identity; deleting one frees its cached weights."""

    name: str
    config: Any
    dtype: torch.dtype


@dataclass(frozen=True)
class LoadedModel:
    """A model's weights on a device, and the engine that runs them."""

    module: Any
    engine: Engine


class ModelCache:
    """The models on one device. Calls are serialized, so a batch may use all free memory and eviction is safe."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.RLock()
        self._models: WeakKeyDictionary[ModelSpec, LoadedModel] = WeakKeyDictionary()
        """The loaded models, least recently used first."""

    @contextmanager
    def acquire_model(self, spec: ModelSpec) -> Iterator[LoadedModel]:
        """Lock the device, and yield the model, loading it if necessary."""
        with self._lock, ExitStack() as exit_stack:
            if self._device.type == "cuda":
                exit_stack.enter_context(torch.cuda.device(self._device))
                exit_stack.enter_context(sdpa_kernel(ATTENTION_BACKENDS))
            self._models[spec] = model = self._models.pop(spec, None) or self._load_model(spec)
            try:
                yield model
            except torch.OutOfMemoryError as error:
                raise TargetError(f"Device {self._device} ran out of memory while running {spec.name}.") from error

    def _load_model(self, spec: ModelSpec) -> LoadedModel:
        auto_class: Any = AutoModelForSeq2SeqLM if spec.config.is_encoder_decoder else AutoModelForCausalLM
        with translate_load_errors(spec.name):
            if self._models:
                with torch.device("meta"):
                    parameter_count = auto_class.from_config(spec.config, trust_remote_code=False).num_parameters()
                self._evict_models(int(REQUIRED_MEMORY_FACTOR * parameter_count * spec.dtype.itemsize))
            # By default, transformers downloads compiled kernels from the hub and runs them.
            module = auto_class.from_pretrained(
                spec.name, dtype=spec.dtype, device_map={"": self._device}, trust_remote_code=False, use_kernels=False
            )
        return LoadedModel(module, create_engine(module))

    def _evict_models(self, required_bytes: int) -> None:
        for spec in list(self._models):
            if devices.get_free_memory_bytes(self._device) >= required_bytes:
                return
            del self._models[spec]
            gc.collect()


_cache_creation_lock = threading.Lock()
_create_model_cache = cache(ModelCache)


def get_model_cache(device: torch.device) -> ModelCache:
    """Return this process's `ModelCache` singleton for `device`."""
    with _cache_creation_lock:
        return _create_model_cache(device)


def create_engine(module: Any) -> Engine:
    """Return the fastest engine for the architecture and the device of `module`, which may be modified."""
    is_cpu = module.device.type == "cpu"
    supports_onednn = is_cpu and module.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if supports_onednn and module.config.model_type in {*PACKABLE_MODEL_TYPES, "t5"}:
        prepack_linear_layers(module)
    elif is_cpu:
        reorder_conv1d_weights(module)
    if not supports_packing(module.config):
        return GenericEngine(module)
    return PrefixSharingEngine(module) if is_cpu else PagedEngine(module)
