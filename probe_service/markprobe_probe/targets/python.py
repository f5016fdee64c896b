"""`python/MODULE:FUNCTION`: a function from messages to text, with which users audit their own application."""

import asyncio
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from markprobe_api.errors import MarkprobeError, TargetError, UsageError
from markprobe_api.settings import TargetSettings
from markprobe_probe.targets.base import Prompt, Response, Target, TransientError
from markprobe_probe.targets.credentials import SecretRedactor
from markprobe_probe.targets.formatting import (
    PROMPT_PLACEHOLDER,
    PromptFormatter,
    get_max_reasoning_tokens,
    split_reasoning,
)
from markprobe_probe.targets.redactor import find_secrets
from markprobe_probe.targets.usage import Exchange, UsageMeter

TargetFunction = Callable[..., str | Awaitable[str | None] | None]

_registered_functions: dict[str, TargetFunction] = {}


def register_function(name: str, function: TargetFunction) -> None:
    """Register `function` as the target `python/NAME` in this process."""
    _registered_functions[name] = function


async def create_target(model: str, settings: TargetSettings) -> Target:
    """Create a target for a registered function, or import `module:function`."""
    function = _registered_functions.get(model) or await asyncio.to_thread(_import_function, model)
    return PythonTarget(function, settings)


def _import_function(name: str) -> TargetFunction:
    if ":" not in name:
        raise UsageError(f"The target must have the form python/module:function, got python/{name}.")
    if (directory := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, directory)
    try:
        function: TargetFunction = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UsageError(f"Could not import {name}: {error}.") from None
    except Exception as error:
        raise UsageError(f"Importing {name} raised {_describe_exception(error)}.") from None
    return function


class PythonTarget(Target):
    """Calls a coroutine function on the probe's loop, and a synchronous function in a thread.

    Request fields become keyword arguments, as does `max_tokens` if the function has a parameter of that name.
    """

    def __init__(self, function: TargetFunction, settings: TargetSettings) -> None:
        if not callable(function):
            raise UsageError(f"{settings.model} is not callable.")
        if settings.reply_format != "text":
            raise UsageError(f"reply_format must be 'text' for a Python function, got {settings.reply_format!r}.")
        signature = inspect.signature(function)
        self._accepts_max_tokens = "max_tokens" in signature.parameters
        self._fields = {name: value for name, value in settings.request_fields.items() if value is not None}
        try:
            signature.bind([], **self._build_arguments(1))
        except TypeError as error:
            raise UsageError(f"The function must accept a list of messages and the request fields: {error}.") from None
        self._function, self._timeout_seconds, self._reasoning_budget = (
            function,
            settings.timeout,
            settings.thinking_tokens,
        )
        self._formatter = PromptFormatter(settings.prompt_template or PROMPT_PLACEHOLDER)
        self._redactor = SecretRedactor(*find_secrets(settings))
        self._usage_meter = UsageMeter(self._formatter.max_added_tokens)
        self._executor = ThreadPoolExecutor(settings.concurrency)
        super().__init__(
            concurrency=settings.concurrency,
            extra_input_tokens=self._formatter.max_added_tokens,
            extra_output_tokens=self._reasoning_budget,
            context_text=self._formatter.added_text,
        )

    async def generate_responses(self, prompts: Sequence[Prompt]) -> list[Response]:
        return [await self._generate_response(prompt) for prompt in prompts]

    async def aclose(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _build_arguments(self, max_tokens: int) -> dict[str, Any]:
        return self._fields | ({"max_tokens": max_tokens} if self._accepts_max_tokens else {})

    async def _generate_response(self, prompt: Prompt) -> Response:
        messages = self._formatter.format_messages(prompt.messages)
        prompt_texts = [message["content"] for message in messages]
        max_tokens = prompt.max_tokens + self._reasoning_budget
        bound_function = partial(self._function, messages, **self._build_arguments(max_tokens))
        try:
            async with asyncio.timeout(self._timeout_seconds):
                text = await asyncio.get_running_loop().run_in_executor(self._executor, bound_function)
                if inspect.isawaitable(text):
                    text = await text
        except TimeoutError:
            raise TransientError(f"The function did not return within {self._timeout_seconds:g} seconds.") from None
        except MarkprobeError:
            raise
        except (Exception, SystemExit) as error:
            raise TransientError(f"The function raised {_describe_exception(error)}.") from None
        if not isinstance(text, str | None):
            raise TargetError(f"The function must return str or None, got {type(text).__name__}.")
        text = self._redactor.redact_text(text or "")
        reasoning_text, output_text = split_reasoning(text)
        reasoning_tokens = get_max_reasoning_tokens(reasoning_text)
        response = Response(output_text, has_reasoning=bool(reasoning_tokens), reasoning_tokens=reasoning_tokens)
        response = self._usage_meter.measure_usage(response, Exchange(prompt_texts, text, max_tokens))
        self.extra_output_tokens = self._reasoning_budget + self._usage_meter.overrun_tokens
        return response


def _describe_exception(error: BaseException) -> str:
    """Return the exception's type and location. Its message is omitted, because it may contain secrets."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}, line {frame.lineno}"
