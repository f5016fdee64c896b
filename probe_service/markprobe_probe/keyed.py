"""Scores a target's responses with the operator's key. The probe sends only sums and counts, never the key."""

import asyncio
import secrets
import threading
from collections.abc import Hashable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markprobe_api.errors import UsageError
from markprobe_api.settings import TargetSettings
from markprobe_api.v1.evidence_pb2 import KeyedScore
from markprobe_probe.targets.base import LogitsPrompt, Prompt, Response, Target

if TYPE_CHECKING:
    from markprobe_probe.lab.variants import Variant


class ResponseScorer:
    """Scores responses under each variant. A context is scored only at its first occurrence in any response."""

    def __init__(self, variants: Sequence["Variant"], tokenizer: Any) -> None:
        self._variants, self._tokenizer = variants, tokenizer
        self._scorer_id = secrets.randbits(63)
        self._scored_keys_by_variant: list[set[Hashable]] = [set() for _ in variants]
        self._lock = threading.Lock()

    def score_text(self, text: str) -> KeyedScore:
        """Score the tokens whose whole context is in `text`, because the server's tokenized prompt is unknown."""
        with self._lock:
            token_ids = self._tokenizer.encode(text, add_special_tokens=False)
            score, *variant_scores = (
                self._score_variant(variant, scored_keys, token_ids)
                for variant, scored_keys in zip(self._variants, self._scored_keys_by_variant, strict=True)
            )
        score.tally = self._scorer_id
        score.other_variants.extend(variant_scores)
        return score

    @staticmethod
    def _score_variant(variant: "Variant", scored_keys: set[Hashable], token_ids: list[int]) -> KeyedScore:
        """Score the tokens whose deduplication key is not in `scored_keys`, and add their keys to it."""
        scorer, contexts, tokens = variant.scorer, [], []
        for position in range(scorer.context_width, len(token_ids)):
            context, token = tuple(token_ids[position - scorer.context_width : position]), token_ids[position]
            if (deduplication_key := scorer.get_deduplication_key(context, token)) not in scored_keys:
                scored_keys.add(deduplication_key)
                contexts.append(context)
                tokens.append(token)
        return KeyedScore(
            variant=variant.name,
            total=scorer.score_tokens(contexts, tokens) if tokens else 0,
            null_mean=scorer.null_mean * len(tokens),
            null_variance=scorer.null_variance * len(tokens),
            tokens=len(tokens),
            device=scorer.device_type,
        )


class KeyedTarget(Target):
    """Wraps a target and scores the responses to prompts with `is_keyed`. The caller closes the wrapped target."""

    def __init__(self, target: Target, scorer: ResponseScorer) -> None:
        super().__init__(**{field.name: getattr(target, field.name) for field in fields(Target)})
        self._target, self._scorer = target, scorer

    async def generate_responses(self, prompts: Sequence[Prompt]) -> list[Response]:
        try:
            responses = await self._target.generate_responses(prompts)
        finally:
            self.extra_output_tokens = self._target.extra_output_tokens  # The reasoning budget can increase.
            self.extra_input_tokens = self._target.extra_input_tokens
        return [
            replace(response, keyed_score=await asyncio.to_thread(self._scorer.score_text, response.text))
            if prompt.is_keyed
            else response
            for prompt, response in zip(prompts, responses, strict=True)
        ]

    async def compute_logits(self, prompts: Sequence[LogitsPrompt]) -> list[Response]:
        return await self._target.compute_logits(prompts)


async def wrap_target(target: Target, settings: TargetSettings) -> Target:
    """Wrap `target` in a `KeyedTarget` if `settings.key_file` is set."""
    if settings.key_file is None:
        return target
    tokenizer_name = settings.tokenizer or settings.model.partition("/")[2]
    return KeyedTarget(target, await asyncio.to_thread(_load_scorer, settings.key_file, tokenizer_name))


def _load_scorer(key_path: Path, tokenizer_name: str) -> ResponseScorer:
    try:
        from markprobe_probe.lab import key_file
    except ModuleNotFoundError as error:
        raise UsageError(f"key_file requires {error.name}; run: pip install 'markprobe[local]'.") from error
    return ResponseScorer(*key_file.read_key_file(key_path, tokenizer_name))
