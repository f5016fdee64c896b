"""A deployment's identity, used to resume an audit and to find a watch history. It excludes credentials."""

import os
import re
from collections.abc import Iterable
from typing import Any

from markprobe_api.redaction import is_credential, remove_credentials, split_url
from markprobe_api.settings import TargetSettings

SETTINGS_MUTABLE_ON_RESUME = {
    "api_key_env",
    "ca_bundle",
    "concurrency",
    "key_file",
    "prices",
    "thinking_tokens",
    "timeout",
}
"""Settings that do not change a target's responses."""
ROUTING_VARIABLES = {
    "anthropic/bedrock/": ("ANTHROPIC_BEDROCK_BASE_URL", "AWS_REGION", "AWS_DEFAULT_REGION"),
    "anthropic/vertex/": (
        *("ANTHROPIC_VERTEX_BASE_URL", "ANTHROPIC_VERTEX_PROJECT_ID", "CLOUD_ML_REGION"),
        *("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION"),
    ),
    "anthropic/": ("ANTHROPIC_BASE_URL",),
    "gemini/vertex/": ("GOOGLE_VERTEX_BASE_URL", "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION"),
    "gemini/": ("GOOGLE_GEMINI_BASE_URL",),
    "openai/": ("OPENAI_BASE_URL",),
}
"""Maps a prefix of `model` to the variable for the default `base_url`, followed by the other routing variables.

The first matching prefix applies.
"""
CONTENT_FIELDS = {
    *("messages", "input", "contents", "prompt", "system", "instructions", "systemInstruction", "system_instruction"),
    *("tools", "tool_choice", "toolConfig", "parallel_tool_calls", "response_format", "text", "generationConfig"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "n", "stop", "stop_sequences", "logit_bias"),
    *("stream", "stream_options", "logprobs", "top_logprobs", "reasoning", "reasoning_effort", "thinking"),
    *("user", "metadata", "store", "safety_identifier"),
}
"""Request fields that affect only the content. Other fields, such as `model`, may select a deployment."""

_PER_REQUEST_NAME_PATTERN = re.compile(
    r"trace|baggage|idempotency|(request|correlation|span)[-_]?id$|^date$", re.IGNORECASE
)
_ROUTE_PATTERN = re.compile("/(chat/completions|completions|responses|v1/messages)$")


def get_routing_parameters(settings: TargetSettings) -> dict[str, Any]:
    """Return the headers, query parameters and environment variables that may select a deployment.

    The values may be secrets, so only a digest of the result may be written.
    """
    url_variable, *variables = _get_routing_variables(settings.model)
    location, _, query = split_url(settings.base_url or os.environ.get(url_variable, ""))
    query += [(name, value.get_secret_value()) for name, value in settings.extra_query.items()]
    headers = [(name.lower(), value.get_secret_value().strip()) for name, value in settings.headers.items()]
    routing = {
        "default_url": "" if settings.base_url else location,
        "headers": _filter_routing_pairs(headers),
        "query": _filter_routing_pairs(query),
        "environment": {name: os.environ[name] for name in variables if os.environ.get(name)},
    }
    return {name: value for name, value in routing.items() if value}


def get_deployment_identity(settings: TargetSettings) -> dict[str, Any]:
    """Return the normalized settings besides `model` that select the deployment. `location` contains no secrets.

    Sampling settings, prompts and a lab's watermark are excluded, so that `watch` reports their effects.
    """
    routing = get_routing_parameters(settings)
    location = routing.pop("default_url", "") or split_url(settings.base_url or "")[0]
    location, route, *_ = [*_ROUTE_PATTERN.split(location.rstrip("/")), ""]
    scheme, _, location = location.rpartition("://")
    hosts, separator, path = location.partition("/")
    api = settings.api or route
    fields = {name: settings.request_fields[name] for name in filter_routing_fields(settings.request_fields)}
    deployment = routing | {
        "scheme": scheme.lower(),
        "location": ",".join(sorted(map(str.strip, hosts.lower().split(",")))) + separator + path,
        "api": api if api in ("completions", "responses") else "",
        "request_fields": remove_credentials({name: value for name, value in fields.items() if value is not None}),
    }
    return {name: value for name, value in deployment.items() if value}


def filter_routing_fields(names: Iterable[str]) -> set[str]:
    """Return the names of the request fields that may select a deployment."""
    return {name for name in names if name and name not in CONTENT_FIELDS and not is_credential(name)}


def _get_routing_variables(model: str) -> tuple[str, ...]:
    return next((names for prefix, names in ROUTING_VARIABLES.items() if model.startswith(prefix)), ("",))


def _filter_routing_pairs(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return sorted(
        {pair for pair in pairs if not is_credential(*pair) and not _PER_REQUEST_NAME_PATTERN.search(pair[0])}
    )
