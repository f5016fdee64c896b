"""The decoding loop for a batch of requests, with prompt-lookup speculative decoding.

Sequences with identical tokens share one branch, and finished sequences are removed. A small batch is limited by
memory bandwidth, so each forward pass also evaluates draft tokens. Every token is still sampled from the logits of its
actual prefix: an accepted draft token saves a forward pass, and draft tokens never change a response.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise

from torch import Tensor

from markprobe_api.errors import TargetError
from markprobe_probe.lab import sampler
from markprobe_probe.lab.engines.base import BranchBatch, BranchExtension, CancellationCheck, ModelInput, Tokens
from markprobe_probe.lab.requests import TextRequest, TextResult
from markprobe_probe.lab.tokenization import IncrementalDetokenizer, TextCodec
from markprobe_probe.lab.transfers import copy_to_device
from markprobe_probe.lab.watermarks.base import SequenceState

CPU_SAMPLER_BATCH_SIZE = 64
GPU_SAMPLER_BATCH_SIZE = 256
MAX_DRAFT_TOKENS_PER_BRANCH = 8
MAX_DRAFT_TOKENS_PER_PASS = 256
MIN_REPORTED_LOGPROB = -1e30
"""Excludes the tokens of probability 0, whose log-probability JSON cannot represent."""

LogitsHook = Callable[[int, SequenceState, Tensor], None]
"""Receives a request's index, its sequence, and the model's raw logits for the sequence's next token."""


@dataclass
class Generation:
    """The decoding state of one request."""

    request_index: int
    request: TextRequest
    model_input: ModelInput
    sequence: SequenceState
    detokenizer: IncrementalDetokenizer
    max_tokens: int
    top_logprobs: list[list[tuple[str, float]]] = field(default_factory=list)
    is_stopped: bool = False
    branch_index: int = 0
    logits_offset: int = 0
    """The index of the first row of this generation's branch in `BranchBatch.logits`."""
    draft_tokens: Tokens = ()
    accepted_draft_count: int = 0

    @property
    def remaining_token_count(self) -> int:
        """The number of tokens that may still be generated."""
        return 0 if self.is_stopped else self.max_tokens - len(self.sequence.response)

    def matches_next_draft_token(self) -> bool:
        """Return whether the last sampled token equals the first draft token that is not yet accepted."""
        return self.sequence.response[-1] in self.draft_tokens[self.accepted_draft_count :][:1]

    def build_result(self) -> TextResult:
        """Return the result for the tokens in `sequence.response`."""
        text = self.detokenizer.flush_text()
        return TextResult(
            text=text,
            finish="stop" if self.is_stopped else "length",
            input_tokens=self.model_input.length,
            output_tokens=len(self.sequence.response),
            tokens=list(zip(self.detokenizer.token_texts, self.top_logprobs, strict=False)),
        )


@dataclass(frozen=True)
class Decoder:
    """Runs the decoding loop with the settings that all requests of one call share."""

    codec: TextCodec
    stop_tokens: set[int]
    check_cancelled: CancellationCheck
    logits_hook: LogitsHook | None

    def decode_batch(self, generations: list[Generation], branches: BranchBatch) -> None:
        """Run `generations` to completion. Their `branch_index` and `logits_offset` must refer to `branches`."""
        while True:
            self._sample_and_verify_tokens(generations, branches.logits)
            if not (generations := [generation for generation in generations if generation.remaining_token_count]):
                return
            generations_by_branch: dict[tuple[int, int, int], list[Generation]] = {}
            for generation in generations:
                branch_key = (
                    generation.branch_index,
                    generation.accepted_draft_count,
                    generation.sequence.response[-1],
                )
                generations_by_branch.setdefault(branch_key, []).append(generation)
            max_draft_count = min(MAX_DRAFT_TOKENS_PER_BRANCH, MAX_DRAFT_TOKENS_PER_PASS // len(generations_by_branch))
            if not branches.supports_draft_tokens:
                max_draft_count = 0
            extensions = [
                BranchExtension(*branch_key, _propose_draft_tokens(branch_generations[0], max_draft_count))
                for branch_key, branch_generations in generations_by_branch.items()
            ]
            logits_offsets = [0, *accumulate(1 + len(extension.draft_tokens) for extension in extensions)]
            for branch_index, branch_generations in enumerate(generations_by_branch.values()):
                for generation in branch_generations:
                    generation.branch_index, generation.logits_offset = branch_index, logits_offsets[branch_index]
                    generation.draft_tokens, generation.accepted_draft_count = extensions[branch_index].draft_tokens, 0
            branches.apply_extensions(extensions)

    def _sample_and_verify_tokens(self, generations: list[Generation], logits: Tensor) -> None:
        """Append one token to each generation, and repeat for those whose token matched the next draft token."""
        batch_size = CPU_SAMPLER_BATCH_SIZE if logits.is_cpu else GPU_SAMPLER_BATCH_SIZE
        while generations:
            for start_index in range(0, len(generations), batch_size):
                self.check_cancelled()
                batch = generations[start_index : start_index + batch_size]
                row_indices = [generation.logits_offset + generation.accepted_draft_count for generation in batch]
                self._append_next_tokens(batch, logits[copy_to_device(row_indices, logits.device)])
            generations = [
                generation
                for generation in generations
                if generation.remaining_token_count and generation.matches_next_draft_token()
            ]
            for generation in generations:
                generation.accepted_draft_count += 1

    def _append_next_tokens(self, generations: Sequence[Generation], logits: Tensor) -> None:
        is_finite = logits.amax(-1).isfinite().all()
        if self.logits_hook:
            for generation, row_logits in zip(generations, logits, strict=True):
                self.logits_hook(generation.request_index, generation.sequence, row_logits)
        vocab_size = logits.shape[1]
        top_logprob_count = min(max(generation.request.top_logprobs for generation in generations), vocab_size)
        sequences = [generation.sequence for generation in generations]
        tokens, logprobs = sampler.sample_next_tokens(
            logits, sequences, vocab_size, return_logprobs=top_logprob_count > 0
        )
        # Reading `is_finite` synchronizes the device, so the sampler's kernels are queued first.
        if not is_finite:
            raise TargetError(f"{self.codec.info.name} returned non-finite logits; set dtype to float32.")
        if logprobs is not None:
            top_values, top_ids = (tensor.tolist() for tensor in logprobs.topk(top_logprob_count))
            for generation, logprob_values, token_ids in zip(generations, top_values, top_ids, strict=True):
                if requested_count := generation.request.top_logprobs:
                    token_logprob_pairs = zip(token_ids[:requested_count], logprob_values, strict=False)
                    generation.top_logprobs.append(
                        [
                            (self.codec.decode_token(token), logprob)
                            for token, logprob in token_logprob_pairs
                            if logprob > MIN_REPORTED_LOGPROB
                        ]
                    )
        for generation, token in zip(generations, tokens.tolist(), strict=True):
            generation.sequence.response.append(token)
            generation.is_stopped = token in self.stop_tokens
            if not generation.is_stopped:
                generation.detokenizer.add_token(token)
                max_lines = generation.request.max_lines
                generation.is_stopped = max_lines is not None and generation.detokenizer.has_completed_lines(max_lines)


def _propose_draft_tokens(generation: Generation, max_count: int) -> Tokens:
    """Return up to `max_count` tokens that follow the prompt's last occurrence of the sequence's last two tokens."""
    prompt = generation.model_input.tokens
    last_bigram = (*prompt[-1:], *generation.sequence.response[-2:])[-2:]
    start_index = _index_bigrams(prompt).get(last_bigram, len(prompt))
    return prompt[start_index : start_index + min(max_count, generation.remaining_token_count - 1)]


@lru_cache(maxsize=MAX_DRAFT_TOKENS_PER_PASS)
def _index_bigrams(prompt: Tokens) -> dict[Tokens, int]:
    """Map each bigram to the index of the token after its last occurrence."""
    return {bigram: index for index, bigram in enumerate(pairwise(prompt), 2)}
