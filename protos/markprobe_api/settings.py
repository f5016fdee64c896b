"""The settings file, `markprobe.toml`."""

import os
import tomllib
from pathlib import Path
from typing import Any, Literal

from platformdirs import user_data_path
from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from markprobe_api.errors import UsageError
from markprobe_api.files import read_text
from markprobe_api.json_limits import check_json_limits, create_depth_error, create_integer_error

DEFAULT_SETTINGS_PATH = Path("markprobe.toml")
DEFAULT_PROBE_ADDRESS = "127.0.0.1:50051"
DEFAULT_ANALYSIS_ADDRESS = "127.0.0.1:50052"

ReasoningLevel = Literal["off", "low"]


class Prices(BaseModel):
    """Prices per million tokens, in any single currency."""

    model_config = ConfigDict(extra="forbid")

    input: float = Field(ge=0)
    output: float = Field(ge=0)


class TargetSettings(BaseModel):
    """The connection and request settings of one model: a `[targets.NAME]` table plus the caller's overrides."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    model: str
    """The target's name, as `provider/model`."""
    base_url: str | None = None
    """For Triton, one or more `host:port` replicas, separated by commas."""
    api: Literal["chat", "completions", "responses"] | None = None
    api_key_env: str | None = None
    headers: dict[str, SecretStr] = {}
    extra_query: dict[str, SecretStr] = {}
    """Query parameters of every HTTP request."""
    ca_bundle: Path | None = None
    request_file: Path | None = None
    """A production request body. `request_fields` override its fields."""
    request_fields: dict[str, Any] = {}
    """Fields of the request body. For lab targets, they contain the sampling settings."""
    prompt_template: str | None = None
    """A template in which `{prompt}` is replaced by the audit's prompt."""
    reply_format: Literal["text", "stream", "json", "tool"] = "text"
    reasoning: ReasoningLevel | None = None
    """Disables or reduces reasoning through the vendor's own request field. By default no such field is sent."""
    thinking_tokens: int = Field(default=0, ge=0, le=1_000_000)
    """The initial token budget for reasoning. It increases automatically if reasoning exceeds it."""
    prices: Prices | None = None
    concurrency: int = Field(default=4, ge=1, le=256)
    timeout: float = Field(default=120, gt=0)
    """The timeout of one request, in seconds."""
    watermark: str | None = None
    """The watermark that a lab target applies."""
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    """The floating-point type of the model of an `hf/` target."""
    tokenizer: str | None = None
    """For a user's Triton model with token ID input or a chat template: a Hugging Face name or directory."""
    tensors: dict[str, str] = {}
    """For a user's Triton model: its names for `text_input`, `text_output` and the other tensors."""
    reference: str | None = None
    """An unwatermarked target to compare with: a configured name, or `provider/model`."""
    reference_fields: dict[str, Any] = {}
    """Request fields for the reference only, such as `watermarking=false`. By default the reference is the target."""
    key_file: Path | None = None
    """The operator's watermark key, for `keyed-z`."""


class Variant(BaseModel):
    """A request variant for `markprobe coverage`: a `[variants.NAME]` table that overrides the target's settings."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    expect: Literal["watermarked", "unmarked", "informational"] | None = None
    """Defaults to the expectation of the plain request."""
    rejection_passes: bool = False
    base_url: str | None = None
    api: Literal["chat", "completions", "responses"] | None = None
    headers: dict[str, SecretStr] = {}
    request_file: Path | None = None
    request_fields: dict[str, Any] = {}
    prompt_template: str | None = None
    reply_format: Literal["text", "stream", "json", "tool"] | None = None


class Settings(BaseSettings):
    """All settings. An environment variable such as `MARKPROBE_TOKEN` overrides the key of the same name."""

    model_config = SettingsConfigDict(env_prefix="MARKPROBE_", env_ignore_empty=True, hide_input_in_errors=True)

    targets: dict[str, TargetSettings] = {}
    variants: dict[str, Variant] = {}
    home: Path = Field(default_factory=lambda: user_data_path("markprobe"))
    """The directory of the store."""
    probe: str | None = None
    """The probe service's `host:port`. The prefix `grpcs://` enables TLS."""
    analysis: str | None = None
    """The analysis service's `host:port`. The prefix `grpcs://` enables TLS."""
    token: SecretStr | None = None
    tls_cert: Path | None = None
    """Together with `tls_key`, enables TLS on a service's listener."""
    tls_key: Path | None = None
    tls_ca: Path | None = None
    """The certificate authority of the services. Setting it enables TLS for calls to them."""
    max_audits: int = Field(default=64, ge=1, le=1024)
    """The maximum number of concurrent audits per service."""
    grace: float = Field(default=10, ge=0)
    """The shutdown grace period for running audits, in seconds."""

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        return sources["env_settings"], sources["init_settings"]


def load_settings(path: str | Path | None = None) -> Settings:
    """Load `path`. It defaults to `MARKPROBE_CONFIG`, and then to `markprobe.toml` if that exists."""
    path = (
        path
        or os.environ.get("MARKPROBE_CONFIG")
        or (DEFAULT_SETTINGS_PATH if DEFAULT_SETTINGS_PATH.exists() else None)
    )
    try:
        document = _read_toml(path) if path else {}
        for unknown_name in document.keys() - Settings.model_fields.keys():
            raise UsageError(f"In {path}, there is no setting named {unknown_name}.")
        settings = Settings(**document)
    except SettingsError:
        raise UsageError("MARKPROBE_TARGETS and MARKPROBE_VARIANTS must each be a JSON object.") from None
    except ValidationError as error:
        raise UsageError(f"In {path or 'the environment'}, {describe_validation_error(error)}.") from None
    # Paths in the file are relative to its directory; paths in the environment are relative to the working directory.
    for table in (settings, *settings.targets.values(), *settings.variants.values()):
        for key, value in table:
            if isinstance(value, Path):
                is_from_file = path and not (table is settings and os.environ.get(f"MARKPROBE_{key.upper()}"))
                base_directory = Path(path).parent if path and is_from_file else Path()
                setattr(table, key, (base_directory / value.expanduser()).absolute())
    return settings


def _read_toml(path: str | Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise create_depth_error(str(path)) from None
    except ValueError:
        raise create_integer_error(str(path)) from None
    check_json_limits(document, str(path))
    return document


def describe_validation_error(error: ValidationError) -> str:
    """Describe the first invalid setting as a clause. Its value is omitted, since it may be a secret."""
    first_error = error.errors()[0]
    key = ".".join(map(str, first_error["loc"]))
    if first_error["type"] == "extra_forbidden":
        return f"there is no setting named {key}"
    message = first_error["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{key or 'a setting'} is invalid: {message[0].lower()}{message[1:]}"
