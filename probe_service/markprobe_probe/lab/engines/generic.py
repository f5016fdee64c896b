"""The engine for architectures that do not support packing. It uses the model's built-in attention and cache."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from markprobe_probe.lab import devices
from markprobe_probe.lab.engines.base import BranchExtension, CancellationCheck, ModelInput

MAX_CPU_BATCH_SIZE = 128
MAX_CPU_BATCH_TOKENS = 8192
MAX_GPU_BATCH_SIZE = 512
MAX_GPU_BATCH_TOKENS = 2**17
GPU_MEMORY_FRACTION = 0.25
"""The fraction of free memory for a batch. It is low because the size estimate ignores the architecture."""


class GenericEngine:
    """Batches only inputs of equal length, because padding changes the output of state-space and other models."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def split_batches(self, inputs: Sequence[ModelInput], decode_length: int) -> Iterator[list[int]]:
        max_batch_size, max_token_count = self._get_batch_limits()
        sorted_indices = sorted(
            range(len(inputs)), key=lambda index: (len(inputs[index].tokens), inputs[index].length, inputs[index])
        )
        for _, equal_length_indices in groupby(sorted_indices, key=lambda index: len(inputs[index].tokens)):
            indices = list(equal_length_indices)
            batch_size = min(max_batch_size, max(1, max_token_count // (inputs[indices[-1]].length + decode_length)))
            yield from (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))

    def prefill_prompts(
        self,
        inputs: Sequence[ModelInput],
        max_branch_count: int,
        decode_length: int,
        check_cancelled: CancellationCheck,
    ) -> "GenericBatch":
        return GenericBatch(self._model, inputs)

    def _get_batch_limits(self) -> tuple[int, int]:
        """Return the maximum number of sequences and of tokens in a batch."""
        if self._model.device.type == "cpu":
            return MAX_CPU_BATCH_SIZE, MAX_CPU_BATCH_TOKENS
        config = self._model.config.get_text_config(decoder=True)
        hidden_size = self._model.get_input_embeddings().weight.shape[1]
        # Keys and values for every layer, and the activations of one layer.
        bytes_per_token = (2 * getattr(config, "num_hidden_layers", 64) + 32) * hidden_size * self._model.dtype.itemsize
        budget_bytes = int(devices.get_free_memory_bytes(self._model.device) * GPU_MEMORY_FRACTION)
        return MAX_GPU_BATCH_SIZE, min(MAX_GPU_BATCH_TOKENS, budget_bytes // bytes_per_token)


class GenericBatch:
    """A `BranchBatch` whose branches have equal lengths."""

    supports_draft_tokens = False

    def __init__(self, model: Any, inputs: Sequence[ModelInput]) -> None:
        self._model = model
        self._tokens = torch.tensor([model_input.tokens for model_input in inputs], device=model.device)
        self._cache: Any = None
        self._forward_options = (
            {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        )
        if model.config.is_encoder_decoder:
            encoder_rows = [torch.tensor(model_input.encoder_tokens, dtype=torch.long) for model_input in inputs]
            encoder_ids = pad_sequence(encoder_rows, batch_first=True).to(model.device)
            self._encoder_mask = pad_sequence(
                [torch.ones_like(encoder_row) for encoder_row in encoder_rows], batch_first=True
            ).to(model.device)
            self._encoder_states = model.get_encoder()(input_ids=encoder_ids, attention_mask=self._encoder_mask)[0]
        self._run_forward_pass()

    def apply_extensions(self, extensions: Sequence[BranchExtension]) -> None:
        parent_indices = [extension.parent_index for extension in extensions]
        if parent_indices != list(range(len(self._tokens))):
            parent_index_tensor = self._tokens.new_tensor(parent_indices)
            self._tokens = self._tokens[parent_index_tensor]
            if self._cache is not None:
                self._cache.reorder_cache(parent_index_tensor)
            if self._model.config.is_encoder_decoder:
                self._encoder_states, self._encoder_mask = (
                    self._encoder_states[parent_index_tensor],
                    self._encoder_mask[parent_index_tensor],
                )
        new_tokens = self._tokens.new_tensor([[extension.token] for extension in extensions])
        self._tokens = torch.cat([self._tokens, new_tokens], dim=1)
        self._run_forward_pass()

    def _run_forward_pass(self) -> None:
        uncached_tokens = self._tokens if self._cache is None else self._tokens[:, -1:]
        forward_inputs: dict[str, Any] = {"input_ids": uncached_tokens}
        if self._model.config.is_encoder_decoder:
            forward_inputs = {
                "decoder_input_ids": uncached_tokens,
                "encoder_outputs": BaseModelOutput(last_hidden_state=self._encoder_states),
                "attention_mask": self._encoder_mask,
            }
        output = self._model(**forward_inputs, **self._forward_options, cache=self._cache, use_cache=True)
        self.logits, self._cache = output.logits[:, -1], output.get("cache")
