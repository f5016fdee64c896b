"""The `python/` target: imports, arguments, concurrency and errors."""

import asyncio
import sys
import threading
import time

import pytest

from markprobe_api.errors import TargetError, UsageError
from markprobe_probe.targets import python
from markprobe_probe.targets.base import Prompt, TransientError


@pytest.fixture
def create_function_client(create_client):
    def create_function_client(function, **settings):
        python.register_function("under-test", function)
        return create_client({"model": "python/under-test"}, **settings)

    return create_function_client


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return tmp_path


def test_function_is_imported_from_the_working_directory(create_client, working_directory):
    (working_directory / "shoe_shop.py").write_text(
        "async def generate_response(messages):\n    return messages[-1]['content'].upper()\n"
    )
    client = create_client({"model": "python/shoe_shop:generate_response"}, prompt_template="shoes: {prompt}")
    assert client.generate_response("hello").text == "SHOES: HELLO"


def test_request_fields_and_max_tokens_are_passed_as_arguments(create_function_client):
    client = create_function_client(
        lambda messages, max_tokens, temperature=1: f"{max_tokens} {temperature}", request_fields={"temperature": 0}
    )
    assert client.generate_response().text == "40 0"
    with pytest.raises(UsageError, match="'temperature'"):
        create_function_client(lambda messages: "", request_fields={"temperature": 0})


def test_max_tokens_includes_the_reasoning_budget(create_function_client):
    client = create_function_client(lambda messages, max_tokens: f"<think>Hm.</think>{max_tokens}", thinking_tokens=500)
    assert (client.generate_response().text, client.target.extra_output_tokens) == ("540", 500)


def test_blocking_functions_run_concurrently(create_function_client):
    barrier = threading.Barrier(4, timeout=10)
    client = create_function_client(lambda messages: str(barrier.wait()))

    async def generate_concurrent_responses():
        return await asyncio.gather(*(client.target.generate_responses([Prompt([], 9)]) for _ in range(4)))

    assert sorted(response.text for [response] in client.run_coroutine(generate_concurrent_responses())) == [
        "0",
        "1",
        "2",
        "3",
    ]


def test_exception_is_reported_with_its_location_and_without_its_message(create_function_client):
    with pytest.raises(TransientError, match=r"^The function raised KeyError at test_python\.py, line \d+\.$"):
        create_function_client(lambda messages: {}["a secret"]).generate_response()


def test_slow_function_times_out(create_function_client):
    with pytest.raises(TransientError, match="within"):
        create_function_client(lambda messages: time.sleep(0.3), timeout=0.01).generate_response()


def test_return_value_must_be_text_or_none(create_function_client):
    assert create_function_client(lambda messages: None).generate_response().text == ""
    with pytest.raises(TargetError, match="got dict"):
        create_function_client(lambda messages: {"content": "pear"}).generate_response()


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"model": "python/generate"}, "python/module:function"),
        ({"model": "python/no_such_module:generate"}, "No module named"),
        ({"model": "python/json:generate"}, "no attribute"),
        ({"model": "python/math:pi"}, "not callable"),
        ({"model": "python/json:dumps", "watermark": "kgw"}, "only to lab targets"),
        ({"model": "python/json:dumps", "prompt_template": "no placeholder"}, "must contain"),
        ({"model": "opnai/m"}, "PROVIDER/MODEL"),
    ],
)
def test_invalid_target_is_a_usage_error(create_client, working_directory, settings, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        create_client(settings)


def test_missing_extra_is_named_in_the_error(create_client, monkeypatch):
    monkeypatch.delitem(sys.modules, "markprobe_probe.targets.anthropic", raising=False)
    monkeypatch.setitem(sys.modules, "anthropic", None)
    with pytest.raises(UsageError, match=r"markprobe\[anthropic]"):
        create_client({"model": "anthropic/m"})
