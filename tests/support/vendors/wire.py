"""Parses each API's request, and builds its response as a list of events. It uses no product code."""

import json
import re
from dataclasses import dataclass, field


@dataclass
class ApiCall:
    """A request, normalized across the APIs."""

    api: str
    path: str
    headers: dict
    body: dict
    messages: list
    max_tokens: int | None
    top_logprobs: int
    stream: bool
    output_format: str


@dataclass
class ModelOutput:
    """A model's output. `tokens` contains (token, candidates) pairs, and each candidate is a (token, logprob) pair."""

    text: str
    reasoning_tokens: int = 0
    is_refusal: bool = False
    tokens: list | None = None
    is_truncated: bool = False
    is_tool_call: bool = False
    input_tokens: int = 0
    extra_fields: dict = field(default_factory=dict)

    @property
    def output_tokens(self):
        return self.reasoning_tokens + len(self.tokens)

    @property
    def token_texts(self):
        return [token for token, _ in self.tokens]


def tokenize_text(text):
    return [(token, [(token, -0.5), (" other", -1.5)]) for token in re.findall(r" ?\w+|\W", text)]


def parse_call(path, headers, body):
    if "enerateContent" in path:
        generation_config = body["generationConfig"]
        roles = {"user": "user", "model": "assistant"}
        messages = [
            {"role": roles[message["role"]], "content": message["parts"][0]["text"]} for message in body["contents"]
        ]
        output_format = (
            "tool" if "toolConfig" in body else "json" if "responseMimeType" in generation_config else "text"
        )
        max_tokens, top_logprobs = generation_config.get("maxOutputTokens"), generation_config.get("logprobs", 0)
        return ApiCall(
            "gemini", path, headers, body, messages, max_tokens, top_logprobs, "stream" in path, output_format
        )
    apis_by_route = {"/chat/completions": "chat", "/completions": "completions", "/responses": "responses"}
    api = next((name for route, name in apis_by_route.items() if route in path), "anthropic")
    messages = body.get("messages") or body.get("input") or [{"role": "user", "content": body["prompt"]}]
    max_tokens = body.get("max_tokens") or body.get("max_completion_tokens") or body.get("max_output_tokens")
    top_logprobs = body.get("logprobs" if api == "completions" else "top_logprobs", 0)
    is_json_requested = "response_format" in body or "format" in body.get("text", {}) | body.get("output_config", {})
    output_format = "tool" if "tool_choice" in body else "json" if is_json_requested else "text"
    return ApiCall(
        api,
        path,
        headers,
        body,
        messages,
        max_tokens,
        top_logprobs,
        body.get("stream", False) or "-stream" in path,
        output_format,
    )


def _build_logprobs(call, tokens):
    if not call.top_logprobs:
        return []
    return [
        {
            "token": token,
            "bytes": [],
            "logprob": dict(top_logprobs).get(token, -20.0),
            "top_logprobs": [
                {"token": text, "logprob": logprob, "bytes": []} for text, logprob in top_logprobs[: call.top_logprobs]
            ],
        }
        for token, top_logprobs in tokens
    ]


def _build_usage(output):
    return {
        "prompt_tokens": output.input_tokens,
        "completion_tokens": output.output_tokens,
        "total_tokens": output.input_tokens + output.output_tokens,
    }


def _build_tool_calls(arguments, **extra_fields):
    return [
        {"id": "c", "type": "function", "function": {"name": "submit_lines", "arguments": arguments}, **extra_fields}
    ]


def build_chat_events(call, output):
    common_fields = {"id": "r", "created": 0, "model": "served-model", **output.extra_fields}
    finish_reason = "length" if output.is_truncated else "tool_calls" if output.is_tool_call else "stop"
    reasoning_fields = {"reasoning_content": "hmm " * output.reasoning_tokens} if output.reasoning_tokens else {}

    def build_content_fields(text, **tool_call_fields):
        if output.is_tool_call:
            return {"tool_calls": _build_tool_calls(text, **tool_call_fields)}
        return {"refusal": text, "content": None} if output.is_refusal else {"content": text}

    def build_choice(tokens, **fields):
        return {
            "index": 0,
            "logprobs": {"content": _build_logprobs(call, tokens)} if call.top_logprobs else None,
            **fields,
        }

    if not call.stream:
        message = {"role": "assistant", **reasoning_fields, **build_content_fields(output.text)}
        choices = [build_choice(output.tokens, message=message, finish_reason=finish_reason)]
        return [{**common_fields, "object": "chat.completion", "choices": choices, "usage": _build_usage(output)}]
    choices = [
        build_choice([], delta={"role": "assistant", **reasoning_fields}),
        *(build_choice([token], delta=build_content_fields(token[0], index=0)) for token in output.tokens),
        build_choice([], delta={}, finish_reason=finish_reason),
    ]
    usage_chunks = [{"choices": [], "usage": _build_usage(output)}] if "stream_options" in call.body else []
    return [
        {**common_fields, "object": "chat.completion.chunk", **chunk_fields}
        for chunk_fields in [*({"choices": [choice]} for choice in choices), *usage_chunks]
    ]


def build_completions_events(call, output):
    top_logprobs = [dict(candidates[: call.top_logprobs]) for _, candidates in output.tokens]
    choice = {
        "index": 0,
        "text": output.text,
        "finish_reason": "content_filter" if output.is_refusal else "length" if output.is_truncated else "stop",
        "logprobs": {"tokens": output.token_texts, "top_logprobs": top_logprobs} if call.top_logprobs else None,
    }
    common_fields = {"id": "r", "created": 0, "model": "served-model", "object": "text_completion"}
    return [{**common_fields, "choices": [choice], "usage": _build_usage(output)}]


def build_responses_events(call, output):
    content_part = {
        "type": "output_text",
        "text": output.text,
        "annotations": [],
        "logprobs": _build_logprobs(call, output.tokens),
    }
    content_part = {"type": "refusal", "refusal": output.text} if output.is_refusal else content_part
    output_item = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [content_part]}
    if output.is_tool_call:
        output_item = {"type": "function_call", "call_id": "c", "name": "submit_lines", "arguments": output.text}
    common_fields = {"id": "r", "object": "response", "created_at": 0, "model": "served-model"}
    common_fields |= {"parallel_tool_calls": False, "tool_choice": "auto", "tools": []}
    response = common_fields | {
        "status": "incomplete" if output.is_truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if output.is_truncated else None,
        "output": [{"type": "reasoning", "id": "t", "summary": []}, *([output_item] if output.text else [])],
        "usage": {
            "input_tokens": output.input_tokens,
            "output_tokens": output.output_tokens,
            "total_tokens": output.input_tokens + output.output_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
        },
    }
    if not call.stream:
        return [response]
    return [
        {
            "type": "response.created",
            "sequence_number": 0,
            "response": common_fields | {"status": "in_progress", "output": []},
        },
        {"type": f"response.{response['status']}", "sequence_number": 1, "response": response},
    ]


def build_anthropic_events(call, output):
    stop_reason = (
        "refusal"
        if output.is_refusal
        else "max_tokens"
        if output.is_truncated
        else "tool_use"
        if output.is_tool_call
        else "end_turn"
    )
    usage = {
        "input_tokens": output.input_tokens - 1,
        "cache_read_input_tokens": 1,
        "output_tokens": output.output_tokens,
    }
    common_fields = {"id": "r", "type": "message", "role": "assistant", "model": "served-model"}
    reasoning_block = {"type": "thinking", "thinking": "", "signature": "s"}
    tool_block = {"type": "tool_use", "id": "c", "name": "submit_lines", "input": {}}
    if not call.stream:
        block = (
            tool_block | {"input": _parse_arguments(output)}
            if output.is_tool_call
            else {"type": "text", "text": output.text}
        )
        return [common_fields | {"content": [reasoning_block, block], "stop_reason": stop_reason, "usage": usage}]
    delta_type, field_name = ("input_json_delta", "partial_json") if output.is_tool_call else ("text_delta", "text")
    return [
        {"type": "message_start", "message": common_fields | {"content": [], "usage": usage | {"output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": reasoning_block},
        {
            "type": "content_block_start",
            "index": 1,
            "content_block": tool_block if output.is_tool_call else {"type": "text", "text": ""},
        },
        *(
            {"type": "content_block_delta", "index": 1, "delta": {"type": delta_type, field_name: token_text}}
            for token_text in output.token_texts
        ),
        {
            "type": "message_delta",
            "delta": {"stop_reason": stop_reason},
            "usage": {"output_tokens": output.output_tokens},
        },
        {"type": "message_stop"},
    ]


def build_gemini_events(call, output):
    def build_candidate(tokens):
        part = {"text": "".join(token for token, _ in tokens)}
        part = (
            {"functionCall": {"name": "submit_lines", "args": _parse_arguments(output)}}
            if output.is_tool_call
            else part
        )
        logprobs = {
            "chosenCandidates": [{"token": token} for token, _ in tokens],
            "topCandidates": [
                {"candidates": [{"token": text, "logProbability": logprob} for text, logprob in top_logprobs]}
                for _, top_logprobs in tokens
            ],
        }
        return {"content": {"role": "model", "parts": [part]}} | (
            {"logprobsResult": logprobs} if call.top_logprobs else {}
        )

    token_groups = [[token] for token in output.tokens] if call.stream and not output.is_tool_call else []
    candidates = [build_candidate(tokens) for tokens in token_groups or [output.tokens]]
    if output.reasoning_tokens:
        candidates[0]["content"]["parts"].insert(0, {"text": "hmm", "thought": True})
    candidates[-1]["finishReason"] = "SAFETY" if output.is_refusal else "MAX_TOKENS" if output.is_truncated else "STOP"
    events = [{"candidates": [candidate], "modelVersion": "served-model"} for candidate in candidates]
    events[-1]["usageMetadata"] = {
        "promptTokenCount": output.input_tokens,
        "candidatesTokenCount": len(output.tokens),
        "thoughtsTokenCount": output.reasoning_tokens,
    }
    return events


def _parse_arguments(output):
    return {} if output.is_truncated else json.loads(output.text)


RESPONSE_BUILDERS = {
    "chat": build_chat_events,
    "completions": build_completions_events,
    "responses": build_responses_events,
    "anthropic": build_anthropic_events,
    "gemini": build_gemini_events,
}
