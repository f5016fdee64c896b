"""Reads an operator's key file. Error messages omit its values."""

import json
import tomllib
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from pydantic import Field, field_validator

from markprobe_api.errors import UsageError
from markprobe_api.files import read_text
from markprobe_probe.lab import variants
from markprobe_probe.lab.requests import StrictModel, validate_settings
from markprobe_probe.lab.tokenization import translate_load_errors
from markprobe_probe.lab.watermarks import KGW, SynthID
from markprobe_probe.lab.watermarks.synthid import TABLE_SIZE

ERROR_SUBJECT = "The key file"
MAX_FILE_BYTES = 2**20

OPTION_BY_TRANSFORMERS_NAME = {
    "greenlist_ratio": "gamma",
    "hashing_key": "key",
    "context_width": "window",
    "keys": "keys",
    "sampling_table_seed": "table_seed",
    "sampling_table_size": "table_size",
}


class ScorerSettings(StrictModel):
    """The fields of a key file other than the watermark's options."""

    scheme: Literal["kgw", "kgw-selfhash", "gumbel", "dual-gumbel", "synthid"]
    tokenizer: str | None = None
    device: Literal["cpu", "cuda"] | None = None
    """The server's device type. None selects every device type that the probe can score."""
    vocab_size: int | None = Field(default=None, ge=2, le=2**22)
    table_size: int = Field(default=TABLE_SIZE, ge=2, le=2**20)

    @field_validator("table_size")
    @classmethod
    def _require_power_of_two(cls, table_size: int) -> int:
        if table_size.bit_count() != 1:
            raise ValueError("Only a power of two is supported")
        return table_size


def read_key_file(path: Path, model_name: str) -> tuple[list[variants.Variant], Any]:
    """Return the variants to score and the tokenizer.

    The tokenizer is loaded from the file's `tokenizer` field, else from the directory of `path`, else `model_name`.
    """
    options = _parse_fields(path)
    setting_fields = {name: options.pop(name) for name in ScorerSettings.model_fields if name in options}
    settings = validate_settings(ScorerSettings, setting_fields, ERROR_SUBJECT)
    if not (options.get("keys") or "key" in options):
        raise UsageError(f"{ERROR_SUBJECT} has no `key` or `keys` field.")
    tokenizer_source = settings.tokenizer or (
        str(path.parent) if (path.parent / "tokenizer_config.json").exists() else model_name
    )
    if settings.tokenizer and (path.parent / tokenizer_source).is_dir():
        tokenizer_source = str(path.parent / tokenizer_source)
    subject = "tokenizer" if settings.tokenizer else "key file names no tokenizer, and the model"
    with translate_load_errors(tokenizer_source, subject):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_source, trust_remote_code=False)
    return list_variants(settings, options, tokenizer_source), tokenizer


def list_variants(settings: ScorerSettings, options: dict[str, Any], model_name: str) -> list[variants.Variant]:
    """Validate the watermark's `options`, and return every variant in the family of `settings.scheme`."""
    if settings.scheme in ("gumbel", "dual-gumbel"):
        gumbel_options = validate_settings(variants.GumbelKeyOptions, options, ERROR_SUBJECT)
        return variants.list_gumbel_variants(gumbel_options, str(options["key"]))
    device_types: list[str] = [settings.device] if settings.device else ["cpu", "cuda"]
    if settings.scheme == "synthid":
        synthid_options = validate_settings(SynthID, options, ERROR_SUBJECT)
        return variants.list_synthid_variants(synthid_options, settings.table_size, device_types)
    if not torch.cuda.is_available():
        if settings.device == "cuda":
            raise UsageError(
                "A KGW key with device 'cuda' can be checked only on CUDA, which is unavailable to this probe."
            )
        device_types = ["cpu"]
    kgw_options = validate_settings(KGW, options, ERROR_SUBJECT)
    if settings.scheme == "kgw-selfhash":
        kgw_options = kgw_options.model_copy(update={"hashing": "last"})
    return variants.list_kgw_variants(kgw_options, settings.vocab_size or _load_vocab_size(model_name), device_types)


def _load_vocab_size(model_name: str) -> int:
    """Return the model's number of logits, which green lists permute. It may exceed the tokenizer's size."""
    with translate_load_errors(model_name, "key file sets no vocab_size, and the model"):
        config = transformers.AutoConfig.from_pretrained(model_name, trust_remote_code=False)
        return config.get_text_config(decoder=True).vocab_size


def _parse_fields(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{ERROR_SUBJECT} {path} is larger than 1 MiB.")
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        fields = json.loads(text) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{ERROR_SUBJECT} {path} is not valid {'JSON' if is_json else 'TOML'}: {error}.") from None
    if isinstance(fields, dict) and "scheme" in fields:
        return fields
    if not (isinstance(fields, dict) and isinstance(fields.get("watermarking_config"), dict)):
        raise UsageError(f"{ERROR_SUBJECT} {path} has neither a scheme nor a transformers watermarking_config.")
    setting_fields = {name: fields[name] for name in ScorerSettings.model_fields if name in fields}
    return _convert_transformers_config(fields["watermarking_config"]) | setting_fields


def _convert_transformers_config(config: dict[str, Any]) -> dict[str, Any]:
    fields = {option: config[name] for name, option in OPTION_BY_TRANSFORMERS_NAME.items() if name in config}
    if "keys" in config:
        if not isinstance(config.get("ngram_len"), int):
            raise UsageError(f"{ERROR_SUBJECT} has SynthID keys, but no integer ngram_len.")
        return {"scheme": "synthid", "window": config["ngram_len"] - 1, **fields}
    # The KGW family includes both values of `seeding_scheme`.
    return {"scheme": "kgw", "hashing": "last", "key": KGW().key, **fields}
