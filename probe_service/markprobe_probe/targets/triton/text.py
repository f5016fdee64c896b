"""Adapter for a Triton text generation model that has all or some of the vLLM backend's tensors."""

import json
from collections.abc import Sequence
from typing import Any

from markprobe_api.errors import RejectedError, UsageError
from markprobe_api.request_file import get_system_messages
from markprobe_api.settings import ReasoningLevel, TargetSettings
from markprobe_api.v1.audit_pb2 import ACCESS_LOGPROBS, ACCESS_TEXT
from markprobe_probe.targets.base import Prompt, Response, Target, Token, TransientError, get_public_fields
from markprobe_probe.targets.formatting import (
    PROMPT_PLACEHOLDER,
    PromptFormatter,
    get_max_reasoning_tokens,
    select_output_tokens,
    split_reasoning,
)
from markprobe_probe.targets.reasoning import check_reasoning_conflicts
from markprobe_probe.targets.triton.replica import Tensors
from markprobe_probe.targets.triton.replica_pool import ReplicaPool
from markprobe_probe.targets.usage import Exchange, UsageMeter

BOOLEAN_INPUTS = (
    "exclude_input_in_output",
    "return_finish_reason",
    "return_num_input_tokens",
    "return_num_output_tokens",
)
"""Inputs that are set to true if the model declares them."""
PROBE_CONTROLLED_FIELDS = (
    "model",
    "prompt",
    "messages",
    "n",
    "stream",
    "logprobs",
    "max_tokens",
    "best_of",
    "chat_template_kwargs",
)
"""Request fields that the probe sets or applies itself."""
DEFAULT_REASONING_BUDGET = 2048
LLM_API_PREFIX = "sampling_param_"
"""TensorRT-LLM's LLM-API backend has one input with this prefix for each sampling parameter."""
LLM_API_NAMES = {"streaming": "stream", "exclude_input_from_output": "exclude_input_in_output"}
"""Maps the LLM-API backend's input names to the vLLM backend's."""


class TritonTextTarget(Target):
    """Sends each request field in the input of the same name, or else in the `sampling_parameters` JSON."""

    def __init__(self, pool: ReplicaPool, settings: TargetSettings, tokenizer: Any) -> None:
        self._pool, self._tokenizer = pool, tokenizer
        # An input with `LLM_API_PREFIX` takes precedence, because the LLM-API's unprefixed `stop` cancels a request.
        input_names = sorted(pool.signature.inputs, key=lambda name: name.startswith(LLM_API_PREFIX))
        self._inputs = {_normalize_name(name): name for name in input_names}
        self._is_cumulative = any(tensor.name.startswith(LLM_API_PREFIX) for tensor in pool.signature.inputs.values())
        self._formatter = PromptFormatter(settings.prompt_template or PROMPT_PLACEHOLDER)
        fields = {_normalize_name(name): value for name, value in _flatten_fields(settings.request_fields).items()}
        fields = {name: value for name, value in fields.items() if value is not None}
        self._fields = {name: value for name, value in fields.items() if name not in PROBE_CONTROLLED_FIELDS}
        self._is_streaming = settings.reply_format == "stream" or bool(fields.get("stream"))
        self._system_messages = get_system_messages(fields.get("messages"))
        self._template_options = fields.get("chat_template_kwargs", {})
        template = getattr(tokenizer, "chat_template", None) or ""
        is_chat = settings.api != "completions" and bool(template)
        if (settings.api == "chat" or self._system_messages) and not is_chat:
            raise UsageError("Triton's input is plain text, so chat requires a --tokenizer that has a chat template.")
        if settings.reply_format not in ("text", "stream") or (self._is_streaming and "stream" not in self._inputs):
            raise RejectedError(
                f"Triton's model {pool.model!r} does not support reply_format {settings.reply_format!r}."
            )
        if "sampling_parameters" not in self._inputs:
            if "max_tokens" not in self._inputs:
                raise UsageError(
                    f"Triton's model {pool.model!r} has no input for the response length; its inputs are "
                    f"{', '.join(pool.signature.inputs)}. Add a max_tokens input, or map max_tokens to an existing "
                    "one in the target's `tensors` setting."
                )
            pool.require_inputs(self._fields.keys() - self._inputs.keys())
        if settings.reasoning:
            check_reasoning_conflicts(settings.reasoning, fields)
            reasoning_options = _build_reasoning_options(settings.reasoning, str(template) if is_chat else "")
            self._template_options = self._template_options | reasoning_options
        is_reasoning_possible = is_chat and settings.reasoning != "off" and "think" in str(template).lower()
        self._reasoning_budget = settings.thinking_tokens or (DEFAULT_REASONING_BUDGET if is_reasoning_possible else 0)
        super().__init__(
            access=ACCESS_LOGPROBS if {"return_logprobs", "sampling_parameters"} <= {*self._inputs} else ACCESS_TEXT,
            is_chat=is_chat,
            extra_output_tokens=self._reasoning_budget,
            concurrency=settings.concurrency * len(pool.replicas),
            public_settings=get_public_fields(self._fields),
        )
        self.context_text = self._render_prompt([{"role": "user", "content": ""}])
        self.extra_input_tokens = len(self.context_text.encode()) + self._formatter.max_added_tokens
        self._usage_meter = UsageMeter(self.extra_input_tokens)

    async def generate_responses(self, prompts: Sequence[Prompt]) -> list[Response]:
        return [await self._generate_response(prompt) for prompt in prompts]

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _generate_response(self, prompt: Prompt) -> Response:
        prompt_text = self._render_prompt(prompt.messages)
        fields = {**self._fields, "max_tokens": prompt.max_tokens + self._reasoning_budget}
        boolean_inputs = dict.fromkeys(BOOLEAN_INPUTS, True) | {"stream": self._is_streaming}
        if prompt.top_logprobs:
            fields["logprobs"], boolean_inputs["return_logprobs"] = prompt.top_logprobs, True
        parameters = json.dumps({name: value for name, value in fields.items() if name not in self._inputs})
        input_values = {**fields, **boolean_inputs, "sampling_parameters": parameters, "text_input": prompt_text}
        tensors = {self._inputs[name]: value for name, value in input_values.items() if name in self._inputs}
        responses = await self._pool.run_inference(tensors)
        try:
            response, output_text = self._parse_responses(responses, prompt_text)
        except (ValueError, TypeError, KeyError, AttributeError, IndexError):
            raise TransientError(f"Triton's model {self._pool.model!r} returned a malformed response.") from None
        prompt_texts = [message["content"] for message in self._formatter.format_messages(prompt.messages)]
        exchange = Exchange(
            prompt_texts, output_text, fields["max_tokens"], response.input_tokens, response.output_tokens
        )
        response = self._usage_meter.measure_usage(response, exchange)
        self.extra_input_tokens = self._usage_meter.extra_input_tokens
        self.extra_output_tokens = self._reasoning_budget + self._usage_meter.overrun_tokens
        return response

    def _render_prompt(self, messages: Sequence[dict[str, str]]) -> str:
        messages = self._formatter.format_messages(messages)
        if not self.is_chat:
            return messages[-1]["content"]
        text: str = self._tokenizer.apply_chat_template(
            [*self._system_messages, *messages], tokenize=False, add_generation_prompt=True, **self._template_options
        )
        # The server tokenizes with special tokens, which would duplicate the BOS token.
        adds_bos_token = self._tokenizer("").input_ids[:1] == [self._tokenizer.bos_token_id]
        return text.removeprefix(self._tokenizer.bos_token) if adds_bos_token else text

    def _parse_responses(self, responses: list[Tensors], prompt: str) -> tuple[Response, str]:
        """Return the joined response with the reported counts, and its full text, including reasoning.

        Each response contains a delta, except on the LLM-API backend, where it contains the cumulative text.
        """

        def get_output_values(name: str) -> list[Any]:
            return [response[name].flat[0] for response in responses if name in response and response[name].size]

        chunks = get_output_values("text_output")
        text = b"".join(chunks[-1:] if self._is_cumulative else chunks).decode(errors="replace")
        text = text if "exclude_input_in_output" in self._inputs else text.removeprefix(prompt)
        reasoning_text, output_text = split_reasoning(text)
        positions = [position for part in get_output_values("logprobs") for position in json.loads(part) or ()]
        response = Response(
            text=output_text,
            finish_reason="length" if b"length" in get_output_values("finish_reason") else "stop",
            input_tokens=max(map(int, get_output_values("num_input_tokens")), default=0),
            output_tokens=sum(map(int, get_output_values("num_output_tokens"))),
            tokens=select_output_tokens(output_text, [_parse_token(list(position.values())) for position in positions]),
            model=self._pool.model,
            has_reasoning=bool(reasoning_text.strip()),
            reasoning_tokens=get_max_reasoning_tokens(reasoning_text),
        )
        return response, text


def _build_reasoning_options(level: ReasoningLevel, template: str) -> dict[str, Any]:
    """Return the chat template's variable for `level`. A template silently ignores a variable that it does not use."""
    name, value = ("enable_thinking", False) if level == "off" else ("reasoning_effort", "low")
    if name not in template:
        raise UsageError(
            f"--reasoning {level} on Triton requires a --tokenizer whose chat template uses {name}; "
            "set any other template variable in the request field chat_template_kwargs."
        )
    return {name: value}


def _normalize_name(name: str) -> str:
    """Return the vLLM backend's name for an input or a request field."""
    name = name.removeprefix(LLM_API_PREFIX)
    return LLM_API_NAMES.get(name, name)


def _flatten_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Move the sampling settings, which Triton requests nest as an object or a JSON string, to the top level."""
    flat_fields = dict(fields)
    for name in ("parameters", "sampling_parameters"):
        nested_fields = flat_fields.pop(name, {})
        try:
            flat_fields = (json.loads(nested_fields) if isinstance(nested_fields, str) else nested_fields) | flat_fields
        except (ValueError, TypeError):
            raise UsageError(f"The request field {name} must contain a JSON object.") from None
    return flat_fields


def _parse_token(candidates: list[dict[str, Any]]) -> Token:
    """Parse one position. vLLM lists the sampled token first, even if it is not among the most likely tokens."""
    ranked_candidates = sorted(candidates, key=lambda candidate: candidate["rank"])
    top_logprobs = [
        (candidate["decoded_token"] or "", float(candidate["logprob"]))
        for candidate in ranked_candidates
        if candidate["rank"] <= len(ranked_candidates)
    ]
    return Token(candidates[0]["decoded_token"] or "", top_logprobs)
