"""Options that several commands share. Each value is passed as the SDK keyword of its name, or None if omitted."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from markprobe_api.json_limits import create_depth_error, create_integer_error

if TYPE_CHECKING:
    from markprobe.client import Client

CommandT = TypeVar("CommandT", bound=Callable[..., Any])
PATH_TYPE = click.Path(path_type=Path)


def combine_options(*decorators: Callable[[Any], Any], section: str | None = None) -> Callable[[CommandT], CommandT]:
    """Return one decorator that applies all `decorators`. Their options are listed in the help under `section`."""

    def apply_options(command: CommandT) -> CommandT:
        for decorator in reversed(decorators):
            command = decorator(command)
            if section:
                command.__click_params__[-1].section = section
        return command

    return apply_options


def open_client(config_path: Path | None) -> "Client":
    """Return a client that is closed when the command ends."""
    from markprobe.client import Client

    context = click.get_current_context()
    return context.with_resource(Client(config=get_config_path(config_path)))


def get_config_path(config_path: Path | None) -> Path | None:
    """Return the value of `--config`, which may precede or follow the command's name."""
    return config_path or click.get_current_context().find_root().params.get("config_path")


def _parse_pairs(
    separators: str, parse_value: Callable[[str], Any], _: Any, __: Any, arguments: tuple[str, ...]
) -> dict[str, Any] | None:
    values_by_name = {}
    for argument in arguments:
        index = next((index for index, character in enumerate(argument) if character in separators), 0)
        if not argument[:index].strip():
            # The message omits the argument, since a header's value may be an API key.
            raise click.BadParameter(f"expected NAME{separators[0]}VALUE.")
        values_by_name[argument[:index].strip()] = parse_value(argument[index + 1 :].strip())
    return values_by_name or None


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise create_depth_error("A --request-field") from None
    except json.JSONDecodeError:
        raise click.BadParameter(
            """the value must be JSON, so a string requires quotes, as in 'user="me"'."""
        ) from None
    except ValueError:
        raise create_integer_error("A --request-field") from None


def _parse_prices(_: Any, __: Any, text: str | None) -> dict[str, float] | None:
    try:
        return None if text is None else dict(zip(("input", "output"), map(float, text.split(",")), strict=True))
    except ValueError:
        raise click.BadParameter(f"expected two numbers, as in 0.15,0.60, got {text!r}.") from None


def _make_option(
    name: str, metavar: str, help_text: str, *parameter_names: str, **attributes: Any
) -> Callable[[CommandT], CommandT]:
    return click.option(name, *parameter_names, metavar=metavar, help=help_text, **attributes)


def _make_choice_option(name: str, choices: str, help_text: str) -> Callable[[CommandT], CommandT]:
    return click.option(name, type=click.Choice(choices.split()), help=help_text)


def _make_flag_option(name: str, help_text: str) -> Callable[[CommandT], CommandT]:
    return click.option(name, is_flag=True, default=None, help=help_text)


def _make_mapping_option(
    name: str, keyword: str, metavar: str, help_text: str, separators: str = "=", parse_value: Any = str
) -> Callable[[CommandT], CommandT]:
    callback = partial(_parse_pairs, separators, parse_value)
    return _make_option(name, metavar, f"{help_text} Repeatable.", keyword, multiple=True, callback=callback)


def make_verdict_expect_option(help_text: str) -> Callable[[CommandT], CommandT]:
    """Return `--expect` for a command that supports only verdicts, and not `key`."""
    return _make_choice_option("--expect", "watermarked unmarked", help_text)


config_option = _make_option(
    "--config", "FILE", "The settings file.  [default: markprobe.toml]", "config_path", type=PATH_TYPE
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
expect_option = _make_choice_option(
    "--expect", "watermarked unmarked key", "Exit with 3 if the result differs. `key` requires --key-file."
)

connection_options = combine_options(
    _make_option("--base-url", "URL", "The server URL; for Triton, comma-separated HOST:PORT replicas."),
    _make_choice_option("--api", "chat completions responses", "The OpenAI API to call."),
    _make_option("--api-key-env", "NAME", "The environment variable with the API key."),
    _make_mapping_option("--header", "headers", "NAME:VALUE", "An HTTP header.", ":="),
    _make_option("--ca-bundle", "FILE", "CA certificates for verifying the target.", type=PATH_TYPE),
    _make_option("--concurrency", "N", "Concurrent requests per target.  [default: 4]", type=int),
    _make_option("--timeout", "SECONDS", "The timeout of one request.  [default: 120]", type=float),
    section="Connection",
)
request_options = combine_options(
    _make_option("--request-file", "FILE", "A production request body, as JSON.", type=PATH_TYPE),
    _make_option("--temperature", "T", "The sampling temperature.  [default: the target's]", type=float),
    _make_mapping_option(
        "--request-field", "request_fields", "KEY=JSON", "A request body field.", parse_value=_parse_json
    ),
    _make_option("--prompt-template", "TEXT", "A template in which {prompt} is replaced by each prompt."),
    _make_choice_option("--reply-format", "text stream json tool", "The response format to request."),
    _make_choice_option("--reasoning", "off low", "Disable or reduce reasoning.  [default: the target's]"),
    _make_option("--thinking-tokens", "N", "The initial reasoning token budget.  [default: automatic]", type=int),
    section="Requests",
)
model_options = combine_options(
    _make_option("--watermark", "SPEC", "For a lab model: the watermark to apply, such as kgw:gamma=0.25,delta=2."),
    _make_choice_option("--dtype", "float32 float16 bfloat16", "For an hf/ model: its precision."),
    _make_option("--tokenizer", "NAME", "For a custom triton/ model: its tokenizer and chat template."),
    section="Local models",
)
test_options = combine_options(
    _make_option("--tests", "NAMES", "Comma-separated test names.  [default: all that can set the verdict]"),
    _make_choice_option("--access", "text logprobs logits", "The highest access level that the audit may use."),
    _make_option("--key-file", "FILE", "The operator's watermark key, for keyed-z.", type=PATH_TYPE),
    _make_option("--alpha", "RATE", "The false positive rate of the whole audit.  [default: 0.001]", type=float),
    _make_option("--seed", "N", "The audit's random seed.", type=int),
    _make_option("--max-window", "TOKENS", "The maximum context width to test.  [default: 8]", type=int),
    _make_flag_option("--no-early-stop", "Continue after the verdict, for a narrower strength interval."),
    _make_flag_option("--verdict-only", "Do not identify the watermark's scheme."),
    _make_option("--samples", "N", "The sample size of the fixed-sample tests.", type=int),
    _make_option("--prefixes", "FILE", "Custom prefixes for the logit tests, one per line.", type=PATH_TYPE),
    _make_flag_option("--paper-prompt", "Use the paper's prompt for integers."),
    _make_mapping_option("--label", "labels", "KEY=VALUE", "A label for the report."),
    section="Tests",
)
budget_options = combine_options(
    _make_option("--max-requests", "N", "The request limit, retries included.  [default: 2,500 if remote]", type=int),
    _make_option("--max-total-tokens", "N", "The token limit.  [default: 1,000,000 if remote]", type=int),
    _make_option("--max-cost", "AMOUNT", "The cost limit. Requires prices.", type=float),
    _make_option("--prices", "IN,OUT", "Prices per million input and output tokens.", callback=_parse_prices),
    _make_option("--deadline", "SECONDS", "Stop after this duration; the audit can be resumed.", type=float),
    section="Limits",
)
reference_options = combine_options(
    _make_option("--reference", "TARGET", "An unwatermarked deployment of the same model, to compare with."),
    _make_mapping_option(
        "--reference-field",
        "reference_fields",
        "KEY=JSON",
        "A request field that disables the watermark in the reference.",
        parse_value=_parse_json,
    ),
    section="Reference",
)
baseline_options = combine_options(
    _make_option("--baseline", "NAME|ID|FILE", "Compare with a saved baseline, an earlier audit or an export."),
    _make_option("--save-baseline", "NAME", "Save the finished audit as a baseline."),
    _make_option("--min-strength", "RATIO", "Exit with 3 below this fraction of the baseline's strength.", type=float),
    section="Baselines",
)
audit_options = combine_options(connection_options, request_options, model_options, test_options, budget_options)
"""The options of every command that audits a target."""
