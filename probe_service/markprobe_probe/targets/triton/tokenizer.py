"""Loads the tokenizer of a Triton model, which converts prompts to token IDs or applies the chat template."""

from typing import Any

from markprobe_api.errors import UsageError


def load_tokenizer(name: str) -> Any:
    """Load a tokenizer by Hugging Face model ID or from a directory."""
    try:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except ModuleNotFoundError:
        raise UsageError("--tokenizer requires transformers; run: pip install transformers.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"Could not load the tokenizer {name!r} from a directory or the Hugging Face hub.") from error
