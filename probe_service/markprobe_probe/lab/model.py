"""A Hugging Face causal or encoder-decoder model that serves lab requests."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from markprobe_api.errors import UsageError
from markprobe_probe.lab import devices, watermarks
from markprobe_probe.lab.decoder import Decoder, Generation, LogitsHook
from markprobe_probe.lab.engines.base import BranchBatch, CancellationCheck, Engine, ModelInput
from markprobe_probe.lab.loading import LoadedModel, ModelSpec, get_model_cache
from markprobe_probe.lab.requests import (
    LogitsRequest,
    LogitsResult,
    RuntimeInfo,
    SamplingParams,
    TextRequest,
    TextResult,
)
from markprobe_probe.lab.tokenization import IncrementalDetokenizer, TextCodec
from markprobe_probe.lab.transfers import copy_to_device
from markprobe_probe.lab.watermarks.base import DecodingStep, SequenceState, Watermark

MAX_SHARED_MODELS = 4


class LabModel:
    """A thread-safe model. `load_weights` or the first request loads its weights.

    For the values of `device`, see `devices.resolve_device`.
    """

    def __init__(self, name: str, dtype: str = "float32", device: str | None = None) -> None:
        self.device = devices.resolve_device(device)
        self.codec = TextCodec(name)
        self.info = self.codec.info
        self.dtype = devices.resolve_dtype(dtype)
        self.runtime = RuntimeInfo(
            dtype=dtype,
            device=self.device.type,
            device_name=devices.get_device_name(self.device),
        )
        self._spec = ModelSpec(name, self.codec.config, self.dtype)
        self._cache = get_model_cache(self.device)

    def load_weights(self) -> LoadedModel:
        """Load the weights unless they are already on the device, and return them."""
        with self._cache.acquire_model(self._spec) as model:
            return model

    @torch.inference_mode()
    def generate_responses(
        self,
        requests: Sequence[TextRequest],
        *,
        is_cancelled: Callable[[], bool] | None = None,
        logits_hook: LogitsHook | None = None,
    ) -> list[TextResult]:
        """Return one response per request. Raises `concurrent.futures.CancelledError` once `is_cancelled()` is true."""
        check_cancelled = _make_cancellation_check(is_cancelled)
        with self._cache.acquire_model(self._spec) as model:
            generations = [self._create_generation(index, request) for index, request in enumerate(requests)]
            inputs = [generation.model_input for generation in generations]
            # The last token of a response is sampled but never evaluated.
            decode_length = max((generation.max_tokens for generation in generations), default=1) - 1
            decoder = Decoder(self.codec, self._get_stop_tokens(model), check_cancelled, logits_hook)
            for request_indices in model.engine.split_batches(inputs, decode_length):
                branches, branch_indices = _prefill_distinct_inputs(
                    model.engine, [inputs[index] for index in request_indices], decode_length, check_cancelled
                )
                for index, branch_index in zip(request_indices, branch_indices, strict=True):
                    generations[index].branch_index = generations[index].logits_offset = branch_index
                decoder.decode_batch([generations[index] for index in request_indices], branches)
                del branches  # Frees this batch's memory before the next batch is allocated.
            return [generation.build_result() for generation in generations]

    def compute_logits(
        self, requests: Sequence[LogitsRequest], *, is_cancelled: Callable[[], bool] | None = None
    ) -> list[LogitsResult]:
        """Return the rows of `compute_logit_matrix`, one result per request."""
        logit_matrix, token_counts = self.compute_logit_matrix(requests, is_cancelled=is_cancelled)
        return [
            LogitsResult(logits, token_count) for logits, token_count in zip(logit_matrix, token_counts, strict=True)
        ]

    @torch.inference_mode()
    def compute_logit_matrix(
        self, requests: Sequence[LogitsRequest], *, is_cancelled: Callable[[], bool] | None = None
    ) -> tuple[NDArray[np.float32], list[int]]:
        """Return the next-token logits [requests, vocabulary] and the input token count of each request.

        The logits include any watermark's bias, and are rounded to the model's dtype.
        """
        if not requests:
            return np.empty((0, self.codec.vocab_size), np.float32), []
        check_cancelled = _make_cancellation_check(is_cancelled)
        with self._cache.acquire_model(self._spec) as model:
            request_watermarks = [watermarks.parse_spec(request.watermark) for request in requests]
            inputs = [self.codec.encode_context(request.prefix, request.ending) for request in requests]
            batch_logits: list[Tensor] = []
            row_indices = np.empty(len(requests), np.int64)
            for request_indices in model.engine.split_batches(inputs, 0):
                branches, branch_indices = _prefill_distinct_inputs(
                    model.engine, [inputs[index] for index in request_indices], 0, check_cancelled
                )
                row_indices[request_indices] = np.add(branch_indices, sum(map(len, batch_logits)))
                batch_logits.append(branches.logits.contiguous())
                del branches
            logits = torch.cat(batch_logits)[copy_to_device(row_indices, self.device)].to(self.dtype)
            _add_watermark_biases(logits, inputs, request_watermarks)
            return logits.cpu().float().numpy(), [model_input.length for model_input in inputs]

    def _get_stop_tokens(self, model: LoadedModel) -> set[int]:
        eos_token_id = model.module.generation_config.eos_token_id
        return {
            *(eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]),
            self.codec.tokenizer.eos_token_id,
        }

    def _create_generation(self, request_index: int, request: TextRequest) -> Generation:
        if (max_token_id := max(request.sampling.logit_bias, default=0)) >= self.codec.vocab_size:
            raise UsageError(f"logit_bias token ids must be below {self.codec.vocab_size}, got {max_token_id}.")
        prompt = self.codec.encode_prompt(request.messages)
        sequence = SequenceState(
            prompt.tokens, [], request.sampling, watermarks.parse_spec(request.watermark), request.noise
        )
        max_tokens = min(request.max_tokens, self.codec.context_length - len(prompt.tokens))
        return Generation(request_index, request, prompt, sequence, IncrementalDetokenizer(self.codec), max_tokens)


def _prefill_distinct_inputs(
    engine: Engine, inputs: Sequence[ModelInput], decode_length: int, check_cancelled: CancellationCheck
) -> tuple[BranchBatch, list[int]]:
    """Create one branch per distinct input. Returns the branches and the branch index of each input."""
    check_cancelled()
    branch_index_by_input: dict[ModelInput, int] = {}
    branch_indices = [
        branch_index_by_input.setdefault(model_input, len(branch_index_by_input)) for model_input in inputs
    ]
    branches = engine.prefill_prompts(list(branch_index_by_input), len(inputs), decode_length, check_cancelled)
    return branches, branch_indices


def _add_watermark_biases(
    logits: Tensor, inputs: Sequence[ModelInput], row_watermarks: Sequence[Watermark | None]
) -> None:
    """Add each row's watermark bias to `logits` in place. Rows with equal watermarks are processed as one batch."""
    rows_by_watermark: dict[Watermark, list[int]] = defaultdict(list)
    for row_index, watermark in enumerate(row_watermarks):
        if watermark:
            rows_by_watermark[watermark].append(row_index)
    for watermark, row_indices in rows_by_watermark.items():
        sequences = [
            SequenceState(inputs[row_index].tokens, [], SamplingParams(), watermark, 0) for row_index in row_indices
        ]
        contexts = [watermark.get_last_tokens(sequence.prompt) for sequence in sequences]
        index_tensor = copy_to_device(row_indices, logits.device)
        scores = watermark.apply_bias(logits[index_tensor].float(), DecodingStep(sequences, contexts, logits.shape[1]))
        logits[index_tensor] = scores.to(logits.dtype)


def _make_cancellation_check(is_cancelled: Callable[[], bool] | None) -> CancellationCheck:
    def check_cancelled() -> None:
        if is_cancelled and is_cancelled():
            raise CancelledError

    return check_cancelled


_create_shared_model = lru_cache(maxsize=MAX_SHARED_MODELS)(LabModel)
_creation_lock = threading.Lock()


def get_model(name: str, dtype: str = "float32") -> LabModel:
    """Return this process's shared instance of the model `name`, from an LRU cache of `MAX_SHARED_MODELS`."""
    with _creation_lock:
        return _create_shared_model(name, dtype)
