"""Lists the implementations of a watermark family, because one key produces a different watermark in each engine."""

import re
from typing import Any, NamedTuple

import torch
from pydantic import Field, field_validator

from markprobe_probe.lab import scorers
from markprobe_probe.lab.watermarks import KGW, DualGumbel, SelfHash, SynthID
from markprobe_probe.lab.watermarks.dual_gumbel import derive_key_pair

HEX_KEY_PATTERN = re.compile(r"(0x)?[0-9a-f]{1,16}", re.IGNORECASE)
"""SGLang's key format."""


class Variant(NamedTuple):
    """An implementation's name and its scorer. A name recurs if it is scored with several keys or device types."""

    name: str
    scorer: scorers.TokenScorer


class GumbelKeyOptions(DualGumbel):
    """The options of a key file for either Gumbel scheme. Keys may also be hexadecimal, as in SGLang."""

    key_b: int | None = Field(default=None, ge=0, lt=2**64, repr=False)
    """SGLang's second key. vLLM derives both of its keys from `key`."""

    @field_validator("key", mode="before")
    @classmethod
    def _parse_key(cls, key: Any) -> Any:
        return key if str(key).isdecimal() else _parse_hex_string(key)

    @field_validator("key_b", mode="before")
    @classmethod
    def _parse_key_b(cls, key: Any) -> Any:
        return _parse_hex_string(key)


def list_gumbel_variants(options: GumbelKeyOptions, key_text: str) -> list[Variant]:
    """Return the single-key and dual-key variants of vLLM and SGLang. `key_text` is the key's literal text."""
    context_width = options.context_width
    variants = [Variant("vllm-gumbel", scorers.PhiloxGumbelScorer(options.key, context_width))]
    # For any mixing probability of the server, one of the two keys watermarks at least half of the tokens.
    variants += [
        Variant("vllm-dual-gumbel", scorers.PhiloxGumbelScorer(key, context_width))
        for key in derive_key_pair(options.key)
    ]
    # SGLang reads even an all-digit key as hexadecimal, but the operator may have converted it to decimal.
    sglang_keys = dict.fromkeys(
        [options.key, int(key_text, 16) if HEX_KEY_PATTERN.fullmatch(key_text) else options.key]
    )
    key_b_probability = options.share if "share" in options.model_fields_set else 0.5
    for key in sglang_keys:
        # Without `key_b`, this also detects dual-key text, from the contexts that select key A.
        variants.append(Variant("sglang-gumbel", scorers.MurmurGumbelScorer(key, context_width)))
        if options.key_b is not None:
            scorer = scorers.MurmurGumbelScorer(key, context_width, options.key_b, key_b_probability)
            variants.append(Variant("sglang-dual-gumbel", scorer))
    return variants


def list_synthid_variants(options: SynthID, table_size: int, device_types: list[str]) -> list[Variant]:
    """Return transformers' variant for each of `device_types`, and the variant of DeepMind and SGLang."""
    variants = [
        Variant("transformers-synthid", scorers.TableSynthIDScorer(options, table_size, device_type))
        for device_type in device_types
    ]
    return [*variants, Variant("deepmind-sglang-synthid", scorers.HashSynthIDScorer(options))]


def list_kgw_variants(options: KGW, vocab_size: int, device_types: list[str]) -> list[Variant]:
    """Return transformers' two variants, and any lab variant that `options` select, for each of `device_types`."""
    lefthash = options.model_copy(update={"hashing": "last"})
    selfhash = SelfHash(key=options.key, gamma=options.gamma, window=options.window)
    variants = []
    for device in map(torch.device, device_types):
        if options.window > 1 and options.hashing != "last":
            variants.append(Variant("lab-kgw", scorers.GreenListScorer(options, vocab_size, device)))
        variants.append(Variant("transformers-lefthash", scorers.GreenListScorer(lefthash, vocab_size, device)))
        variants.append(Variant("transformers-selfhash", scorers.SelfHashScorer(selfhash, vocab_size, device)))
    return variants


def _parse_hex_string(value: Any) -> Any:
    """Convert a string in SGLang's key format to an integer, and return any other value unchanged."""
    return int(value, 16) if isinstance(value, str) and HEX_KEY_PATTERN.fullmatch(value) else value
