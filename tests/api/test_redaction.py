"""Secret detection and deployment identity."""

import pytest

from markprobe_api.identity import get_deployment_identity
from markprobe_api.redaction import find_field_secrets, find_url_secrets, is_credential
from markprobe_api.settings import TargetSettings


@pytest.mark.parametrize(
    "field_name",
    ["api_key", "apiKey", "X-API-Key", "Authorization", "access_token", "aws_access_key_id", "client_secret", "sig"],
)
def test_credential_names_are_recognised(field_name):
    assert is_credential(field_name)


@pytest.mark.parametrize(
    "field_name", ["max_tokens", "maxOutputTokens", "eos_token", "stop_token_ids", "keywords", "author", "api-version"]
)
def test_non_credential_names_are_not_matched(field_name):
    assert not is_credential(field_name)


def test_secrets_are_found_at_any_depth_but_not_in_tool_schemas():
    fields = {
        "max_tokens": 40,
        "watermark": {"enabled": True, "keys": [11, 12]},
        "credentials": {"user": "a"},
        "tools": [
            {"headers": {"X-Team": "b"}, "server_url": "https://host/mcp?t=c"},
            {"parameters": {"properties": {"password": {"type": "string"}}}},
        ],
    }
    assert list(find_field_secrets(fields)) == ["11", "12", "a", "b", "c"]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://u:p%40@q@host/v1?a=b%2Fc&bare#fragment", ["u", "p@@q", "b/c", "bare"]),
        ("user@host:8000", ["user"]),
        ("http://[::1/v1", []),
        ("a:8001,b:8001", []),
    ],
)
def test_url_secrets_are_found_even_in_malformed_urls(url, expected):
    assert find_url_secrets(url) == expected


def compute_deployment(**settings):
    return get_deployment_identity(TargetSettings(**{"model": "openai/m", "base_url": "http://host/a/v1"} | settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"base_url": "http://host/b/v1"},
        {"base_url": "http://host/a/v1?deployment=b"},
        {"base_url": "http://host/a/v1/responses"},
        {"api": "completions"},
        {"headers": {"X-Route": "b"}},
        {"extra_query": {"api-version": "2024-10-21"}},
        {"request_fields": {"model": "other"}},
        {"request_fields": {"provider": {"order": ["b"]}}},
    ],
)
def test_routing_settings_change_the_deployment(settings):
    assert compute_deployment(**settings) != compute_deployment()


@pytest.mark.parametrize(
    "settings",
    [
        {"base_url": "http://user:password@HOST/a/v1/?api_key=rotated"},
        {"base_url": "http://host/a/v1/chat/completions", "api": "chat"},
        {"headers": {"Authorization": "rotated", "X-Gateway": "Bearer rotated", "X-Request-Id": "1"}},
        {"request_fields": {"api_key": "rotated", "temperature": 0.5, "messages": []}},
        {"api_key_env": "OTHER", "concurrency": 1},
    ],
)
def test_credentials_and_content_do_not_change_the_deployment(settings):
    assert compute_deployment(**settings) == compute_deployment()


def test_base_url_from_the_environment_selects_the_deployment(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://host/b/v1")
    assert compute_deployment(base_url=None) == compute_deployment(base_url="http://host/b/v1") != compute_deployment()
