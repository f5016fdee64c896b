"""Credentials are sent only to the configured endpoint, and never appear in output."""

import logging
import ssl
import traceback
from dataclasses import replace

import pytest

from markprobe_api.errors import TargetError, UsageError
from markprobe_api.settings import TargetSettings
from markprobe_probe.targets import anthropic, gemini, openai
from markprobe_probe.targets.remote.connection import Connection
from tests.support.certificates import create_certificate
from tests.support.vendors import APIS, HttpResponse, ModelOutput, VendorServer

AMBIENT_VARIABLES = {
    **{
        name: f"ambient-{name}" for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID")
    },
    **{name: f"ambient-{name}" for name in ("ANTHROPIC_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "GOOGLE_API_KEY")},
    **{name: f"ambient-{name}" for name in ("OPENROUTER_API_KEY", "AZURE_OPENAI_API_KEY")},
    "OPENAI_CUSTOM_HEADERS": "Authorization: ambient-1\nX-Team: ambient-2",
    "ANTHROPIC_CUSTOM_HEADERS": "X-Api-Key: ambient-3",
}


@pytest.fixture
def ambient_credentials(monkeypatch):
    for name, value in AMBIENT_VARIABLES.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def vendor_origin(monkeypatch, vendor_server):
    """Treat the loopback server as each vendor's origin."""
    monkeypatch.setattr(openai, "OPENAI", replace(openai.OPENAI, origins=vendor_server.url))
    for vendors in (anthropic.VENDORS, gemini.VENDORS):
        for name in vendors:
            monkeypatch.setitem(vendors, name, replace(vendors[name], origins=vendor_server.url))


@pytest.mark.parametrize("api", APIS)
def test_vendor_credentials_are_not_sent_to_another_host(vendor_server, create_client, ambient_credentials, api):
    create_client(vendor_server.get_settings(api)).generate_response()
    assert "ambient" not in str(vendor_server.calls)


def test_vendor_credentials_are_not_sent_to_a_base_url_from_the_environment(
    vendor_server, create_client, ambient_credentials, monkeypatch
):
    monkeypatch.setenv("OPENAI_BASE_URL", vendor_server.url)
    client = create_client({"model": "openai/m"})
    assert client.target.public_settings["base_url"] == vendor_server.url
    client.generate_response()
    assert "ambient" not in str(vendor_server.calls)


@pytest.mark.parametrize(
    ("url", "expected_variable"),
    [
        (None, "OPENAI_API_KEY"),
        ("https://eu.api.openai.com/v1", "OPENAI_API_KEY"),
        ("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
        ("https://my-team.openai.azure.com/openai/v1", "AZURE_OPENAI_API_KEY"),
        ("http://api.openai.com/v1", None),
        ("https://api.openai.com.example.com/v1", None),
        ("https://api.openai.com@example.com/v1", None),
    ],
)
def test_origin_selects_the_key_variable(ambient_credentials, url, expected_variable):
    """Creating a `Connection` sends no request."""
    assert Connection(TargetSettings(model="openai/m", base_url=url), openai.OPENAI).api_key == AMBIENT_VARIABLES.get(
        expected_variable
    )


@pytest.mark.parametrize(
    ("api", "header_name", "expected_value"),
    [
        ("chat", "authorization", "Bearer ambient-OPENAI_API_KEY"),
        ("chat", "openai-project", "ambient-OPENAI_PROJECT_ID"),
        ("anthropic", "authorization", "Bearer ambient-ANTHROPIC_API_KEY"),
        ("bedrock", "authorization", "Bearer ambient-AWS_BEARER_TOKEN_BEDROCK"),
        ("gemini", "x-goog-api-key", "ambient-GOOGLE_API_KEY"),
    ],
)
def test_vendor_origin_receives_its_credentials(
    vendor_server, create_client, ambient_credentials, vendor_origin, api, header_name, expected_value
):
    create_client(vendor_server.get_settings(api)).generate_response()
    assert vendor_server.calls[0].headers[header_name] == expected_value


def test_openai_receives_max_completion_tokens_and_store_false(
    vendor_server, create_client, ambient_credentials, vendor_origin
):
    create_client(vendor_server.get_settings()).generate_response()
    assert {"max_completion_tokens": 40, "store": False}.items() < vendor_server.calls[0].body.items()


def test_bedrock_request_is_signed_with_default_credentials(vendor_server, create_client, vendor_origin):
    vendor_server.model = lambda call: ModelOutput(call.headers["x-amz-security-token"])
    assert create_client(vendor_server.get_settings("bedrock")).generate_response().text == "[hidden]"
    [call] = vendor_server.calls
    assert call.path == "/model/m/invoke"
    assert call.headers["authorization"].startswith("AWS4-HMAC-SHA256 Credential=ambient-aws-id/")


@pytest.mark.parametrize("api", ["chat", "anthropic", "gemini"])
def test_missing_key_is_reported_before_any_request(vendor_server, create_client, vendor_origin, api):
    with pytest.raises(TargetError, match=r"No API key was found; set \w+_API_KEY"):
        create_client(vendor_server.get_settings(api)).generate_response()
    assert not vendor_server.calls


@pytest.mark.parametrize(("api", "publisher"), [("anthropic-vertex", "anthropic"), ("gemini-vertex", "google")])
def test_vertex_accepts_an_access_token(vendor_server, create_client, vendor_origin, monkeypatch, api, publisher):
    monkeypatch.setenv("KEY", "access-token")
    create_client(vendor_server.get_settings(api), api_key_env="KEY").generate_response()
    [call] = vendor_server.calls
    assert f"/projects/project/locations/global/publishers/{publisher}/models/m:" in call.path
    assert call.headers["authorization"] == "Bearer access-token"


def test_azure_versioned_api_receives_the_api_key_header(vendor_server, create_client, monkeypatch):
    monkeypatch.setenv("KEY", "azure-key\n")
    path = "/openai/deployments/d/chat/completions?api-version=2024-10-21"
    create_client(
        vendor_server.get_settings(), base_url=vendor_server.url + path, api_key_env="KEY"
    ).generate_response()
    [call] = vendor_server.calls
    assert (call.path, call.headers["api-key"], call.headers.get("authorization")) == (path, "azure-key", None)


@pytest.mark.parametrize("api", APIS)
def test_redirects_are_not_followed(vendor_server, create_client, api):
    with VendorServer() as redirect_server:
        vendor_server.model = lambda call: HttpResponse(307, "", {"location": redirect_server.url + call.path})
        with pytest.raises(TargetError, match="returned a redirect"):
            create_client(vendor_server.get_settings(api), headers={"X-Key": "secret"}).generate_response()
        assert not redirect_server.calls


@pytest.mark.parametrize("api", ["chat", "anthropic", "gemini"])
def test_echoed_secrets_are_redacted(vendor_server, create_client, monkeypatch, caplog, api):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("KEY", "SECRET-key-1")
    client = create_client(
        vendor_server.get_settings(api),
        base_url=vendor_server.url.replace("//", "//SECRET-user:SECRET-pass@") + "?token=SECRET%2Fquery",
        api_key_env="KEY",
        headers={"X-Gateway": "Token SECRET-header"},
        request_fields={"watermark": {"key": "SECRET-field"}},
    )
    echoed_secrets = "SECRET-key-1 SECRET-user SECRET-pass SECRET/query SECRET%2Fquery SECRET-header SECRET-field"
    outputs = [client.target.public_settings]
    for status_code in (200, 400, 401, 404, 429, 500):
        vendor_server.model = lambda call, status_code=status_code: HttpResponse(
            status_code, {"error": {"message": f"{'x' * 280} {echoed_secrets}"}}
        )
        with pytest.raises(TargetError) as error_info:
            client.generate_response()
        outputs += traceback.format_exception(error_info.value)
    vendor_server.model = lambda call: ModelOutput(
        echoed_secrets, extra_fields={"model": echoed_secrets, "provider": echoed_secrets}
    )
    outputs.append(client.generate_response(max_tokens=99, top_logprobs=5))
    assert "SECRET-header" in str(vendor_server.calls[0].headers)
    assert "SECRET" in vendor_server.calls[0].path
    assert "HTTP Request" in caplog.text
    assert "SEC" not in f"{outputs} {caplog.text}"


@pytest.mark.parametrize("api", ["chat", "anthropic", "gemini"])
def test_private_ca_is_trusted_only_with_ca_bundle(create_client, tmp_path, api):
    certificate_file, key_file = create_certificate(tmp_path, "ed25519")
    ssl_context, vendor_server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), VendorServer()
    ssl_context.load_cert_chain(certificate_file, key_file)
    vendor_server.socket, vendor_server.url = (
        ssl_context.wrap_socket(vendor_server.socket, server_side=True),
        vendor_server.url.replace("http", "https"),
    )
    with vendor_server:
        with pytest.raises(TargetError, match="not trusted"):
            create_client(vendor_server.get_settings(api)).generate_response()
        assert create_client(vendor_server.get_settings(api), ca_bundle=certificate_file).generate_response().text


def test_short_header_value_is_not_redacted_from_responses(vendor_server, create_client):
    assert "pear" in create_client(vendor_server.get_settings(), headers={"X-Team": "pear"}).generate_response().text


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key_env": "SECRET-pasted-by-mistake"},
        {"headers": {"X-Key": "SECRET\nmore"}},
        {"base_url": "SECRET@localhost:8000"},
        {"ca_bundle": __file__},
        {"model": "https://SECRET@localhost/v1"},
    ],
)
def test_invalid_settings_are_reported_without_their_values(vendor_server, create_client, settings):
    with pytest.raises(UsageError) as error_info:
        create_client(vendor_server.get_settings() | settings)
    assert "SECRET" not in str(error_info.value)
