"""Tokenization and detokenization. This module requires a model's tokenizer and configuration, but not its weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import huggingface_hub
import transformers
from jinja2 import TemplateError

from markprobe_api.errors import TargetError
from markprobe_probe.lab.engines.base import ModelInput
from markprobe_probe.lab.requests import ModelInfo

DEFAULT_CONTEXT_LENGTH = 4096
"""The context length if the model's configuration has no `max_position_embeddings`."""
MAX_CHARACTERS_PER_TOKEN = 256


@contextmanager
def translate_load_errors(name: str, subject: str = "model") -> Iterator[None]:
    """Suppress Hugging Face's logging, and convert any exception to a one-sentence `TargetError`."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()
    try:
        yield
    except OSError as error:
        raise TargetError(
            f"The {subject} {name!r} is not a complete local directory, and could not be downloaded from Hugging "
            "Face; check its name, the network, and HF_TOKEN if it is gated."
        ) from error
    except Exception as error:
        error_summary = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise TargetError(f"The {subject} {name!r} could not be loaded: {error_summary}.") from error


class TextCodec:
    """Wraps a model's tokenizer and chat template, and enforces its context length."""

    def __init__(self, name: str) -> None:
        with translate_load_errors(name):
            self.config: Any = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        text_config = self.config.get_text_config(decoder=True)
        self.vocab_size: int = text_config.vocab_size
        self.context_length: int = getattr(text_config, "max_position_embeddings", None) or DEFAULT_CONTEXT_LENGTH
        self.special_token_ids = frozenset(self.tokenizer.all_special_ids)
        self._dummy_prefix = self.encode_text("a", add_special_tokens=False)
        self._dummy_prefix_length = len(self._decode_verbatim(self._dummy_prefix))
        self.decode_token = cache(lambda token: self.decode_tokens([token]))
        is_chat = self.tokenizer.chat_template is not None
        template_text = self._apply_chat_template([{"role": "user", "content": ""}]) if is_chat else ""
        self.info = ModelInfo(name=name, chat=is_chat, context_text=template_text)

    def encode_text(self, text: str, *, add_special_tokens: bool) -> tuple[int, ...]:
        """Return the token ids of `text`."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        """Decode `tokens` after a dummy prefix, because SentencePiece strips the first token's leading space."""
        return self._decode_verbatim([*self._dummy_prefix, *tokens])[self._dummy_prefix_length :]

    def encode_prompt(self, messages: Sequence[Any]) -> ModelInput:
        """Encode `messages` with the chat template, or joined by blank lines if the model has none."""
        if self.info.chat:
            return self._encode_input(self._apply_chat_template(messages), "", add_special_tokens=False)
        return self._encode_input("\n\n".join(message["content"] for message in messages), "", add_special_tokens=True)

    def encode_context(self, prefix: str, suffix: str) -> ModelInput:
        """Encode `prefix` and `suffix` separately, so that `suffix` has the same tokens after every prefix."""
        return self._encode_input(prefix, suffix, add_special_tokens=True)

    def _encode_input(self, prefix: str, suffix: str, *, add_special_tokens: bool) -> ModelInput:
        context_length_error = TargetError(
            f"A prompt must be shorter than the context length of {self.info.name}, {self.context_length:,} tokens."
        )
        if len(prefix) + len(suffix) > MAX_CHARACTERS_PER_TOKEN * self.context_length:
            raise context_length_error
        prefix_tokens = self.encode_text(prefix, add_special_tokens=add_special_tokens)
        suffix_tokens = self.encode_text(suffix, add_special_tokens=False)
        if len(prefix_tokens) + len(suffix_tokens) >= self.context_length:
            raise context_length_error
        if self.config.is_encoder_decoder:
            start_token = getattr(self.config, "decoder_start_token_id", None)
            if start_token is None:
                start_token = self.tokenizer.bos_token_id
            return ModelInput((start_token, *suffix_tokens), encoder_tokens=prefix_tokens)
        if not prefix_tokens + suffix_tokens:
            raise TargetError("A prompt must not be empty.")
        return ModelInput(prefix_tokens + suffix_tokens)

    def _apply_chat_template(self, messages: Sequence[Any]) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        except TemplateError as error:
            raise TargetError(f"The model's chat template rejected the messages: {error}") from None

    def _decode_verbatim(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)


class IncrementalDetokenizer:
    """Decodes a response token by token."""

    def __init__(self, codec: TextCodec) -> None:
        self.token_texts: list[str] = []
        self._codec = codec
        self._pending_tokens: list[int] = []

    def add_token(self, token: int) -> None:
        """Append the text of `token`, which is empty for a special token or an incomplete character."""
        text = ""
        if token not in self._codec.special_token_ids:
            pending_tokens = self._pending_tokens
            pending_tokens.append(token)
            text = (
                self._codec.decode_tokens(pending_tokens)
                if len(pending_tokens) > 1
                else self._codec.decode_token(token)
            )
        if text.endswith("\N{REPLACEMENT CHARACTER}"):
            text = ""
        elif text:
            self._pending_tokens = []
        self.token_texts.append(text)

    def has_completed_lines(self, line_count: int) -> bool:
        """Return whether the last token contains a newline and at least `line_count` non-empty lines are complete."""
        if "\n" not in self.token_texts[-1]:
            return False
        return sum(bool(line.strip()) for line in "".join(self.token_texts).split("\n")[:-1]) >= line_count

    def flush_text(self) -> str:
        """Decode any incomplete character, and return the whole text."""
        if self._pending_tokens:
            self.token_texts[-1] += self._codec.decode_tokens(self._pending_tokens)
            self._pending_tokens = []
        return "".join(self.token_texts)
