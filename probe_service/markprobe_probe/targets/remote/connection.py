"""An endpoint's URL, credentials and HTTP client."""

import base64
import logging
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field

import httpx2

from markprobe_api.errors import UsageError
from markprobe_api.redaction import find_url_secrets
from markprobe_api.settings import TargetSettings
from markprobe_probe.targets.credentials import SecretRedactor, read_api_key
from markprobe_probe.targets.redactor import find_secrets
from markprobe_probe.targets.remote.response_size import limit_response_size

GATEWAY_HEADERS = {
    "cache-control": "no-cache, no-store",
    "cf-aig-skip-cache": "true",
    "x-openrouter-cache": "false",
    "x-openrouter-metadata": "enabled",
}
"""Disable gateway caches, because cached responses resemble a watermark.

`x-openrouter-metadata` enables OpenRouter's provider metadata.
"""

VERTEX_ORIGINS = r"https://([\w-]+-)?aiplatform(\.\w+\.rep)?\.googleapis\.com"

_ROUTE_PATTERN = re.compile("/(chat/completions|completions|responses|v1/messages)/?$")
_STANDARD_HEADERS = {
    "host",
    "accept",
    "accept-encoding",
    "content-type",
    "content-length",
    "user-agent",
    "anthropic-version",
}


@dataclass(frozen=True)
class VendorConfig:
    """A vendor's origins, and the environment variables that its SDK reads."""

    origins: str
    """Regular expression for the origins that may receive the vendor's credentials."""
    url_variable: str
    key_variables: tuple[str, ...] = ()
    key_header: str = "authorization"
    compatible_origins: Mapping[str, str] = field(default_factory=dict)
    """Maps the origin patterns of other vendors with this API to their key variables."""


class Connection:
    """One endpoint's address, credentials and HTTP client."""

    def __init__(self, settings: TargetSettings, vendor: VendorConfig) -> None:
        configured_url = settings.base_url or os.environ.get(vendor.url_variable)
        url = _parse_url(configured_url) if configured_url else httpx2.URL()
        self.origin = f"{url.scheme}://{url.netloc.decode()}"
        path, *route_matches = _ROUTE_PATTERN.split(url.raw_path.decode().partition("?")[0])
        self.base_url = self.origin + path.rstrip("/") if configured_url else None
        """The URL without credentials, or None for the SDK's default."""
        self.route = route_matches[0] if route_matches else ""
        """The API path, if the configured URL includes it."""
        self.is_vendor_origin = not configured_url or re.fullmatch(vendor.origins, self.origin) is not None
        self.key_variable, self.api_key = self._find_api_key(settings, vendor)
        self.sdk_api_key = self.api_key or "none"
        """A placeholder if there is no key, so that the SDK does not read its vendor's key from the environment."""
        self._query = url.params.merge({name: value.get_secret_value() for name, value in settings.extra_query.items()})

        custom_headers = {name.lower(): value.get_secret_value().strip() for name, value in settings.headers.items()}
        if url.userinfo:
            custom_headers.setdefault(
                "authorization", "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            )
        # Azure's date-versioned API expects the key in `api-key`.
        key_header = "api-key" if "api-version" in self._query else vendor.key_header
        if self.api_key:
            custom_headers.setdefault(
                key_header, f"Bearer {self.api_key}" if key_header == "authorization" else self.api_key
            )
        for name, value in custom_headers.items():
            if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) and value.isascii() and value.isprintable()):
                raise UsageError(
                    "A header or the API key contains a line break or another character that is invalid in HTTP."
                )
        self.headers = GATEWAY_HEADERS | custom_headers
        self.custom_header_names = sorted(name.lower() for name in settings.headers)
        self.has_credentials = bool(custom_headers.keys() & {key_header, "authorization", "x-api-key"})

        self.redactor = SecretRedactor(
            self.api_key or "",
            *custom_headers.values(),
            *find_url_secrets(configured_url or ""),
            *find_secrets(settings),
        )
        self.http_client = httpx2.AsyncClient(
            verify=_create_ssl_context(settings),
            timeout=None,  # The target applies a total timeout, which also bounds a slow stream.
            limits=httpx2.Limits(max_connections=None),
            follow_redirects=False,
            event_hooks={"request": [self._prepare_request], "response": [limit_response_size]},
        )
        if self._query:
            logging.getLogger("httpx2").addFilter(self._redact_log_record)

    async def aclose(self) -> None:
        """Close the HTTP client."""
        logging.getLogger("httpx2").removeFilter(self._redact_log_record)
        await self.http_client.aclose()

    def _find_api_key(self, settings: TargetSettings, vendor: VendorConfig) -> tuple[str | None, str | None]:
        if settings.api_key_env:
            return settings.api_key_env, read_api_key(settings.api_key_env)
        compatible_variables = [
            name for origins, name in vendor.compatible_origins.items() if re.fullmatch(origins, self.origin)
        ]
        variable_names = vendor.key_variables if self.is_vendor_origin else compatible_variables
        defined_keys = ((name, key) for name in variable_names if (key := os.environ.get(name, "").strip()))
        return next(defined_keys, (variable_names[0] if variable_names else None, None))

    async def _prepare_request(self, request: httpx2.Request) -> None:
        if not self.is_vendor_origin:
            # SDKs add organization, project and custom headers from the environment, which must not be sent to
            # another vendor.
            for name in set(request.headers) - _STANDARD_HEADERS:
                del request.headers[name]
        request.headers.update(self.headers)
        if self._query:
            request.url = request.url.copy_merge_params(self._query)
        # Cloud SDKs obtain their own access tokens.
        self.redactor.add_secret(request.headers.get("x-amz-security-token", ""))
        if request.headers.get("authorization", "").startswith("Bearer "):
            self.redactor.add_secret(request.headers["authorization"])

    def _redact_log_record(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.redactor.redact_text(record.getMessage(), min_length=1), ()
        return True


def require_environment_variable(*names: str, default: str | None = None) -> str:
    """Return the first of the environment variables `names` that is set, or `default`.

    Raises `UsageError` if none is set and `default` is None.
    """
    if value := next(filter(None, map(os.environ.get, names)), default):
        return value
    raise UsageError(f"This target requires the environment variable {names[0]}.")


def _parse_url(url_text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(url_text.strip())
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise UsageError("base_url must be an absolute URL, such as http://localhost:8000/v1.")
    return url


def _create_ssl_context(settings: TargetSettings) -> ssl.SSLContext | bool:
    try:
        return ssl.create_default_context(cafile=settings.ca_bundle) if settings.ca_bundle else True
    except OSError as error:
        raise UsageError(f"The CA bundle {settings.ca_bundle} is not a readable PEM file.") from error
