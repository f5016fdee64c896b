"""Deterministic property tests: any server output becomes a storable response or a `TargetError`."""

import copy
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from markprobe_api.errors import TargetError
from markprobe_api.v1.audit_pb2 import Usage
from markprobe_api.v1.evidence_pb2 import Candidate, Observation
from markprobe_probe.targets.base import Token
from markprobe_probe.targets.formatting import parse_json_lines, select_output_tokens, split_reasoning
from tests.support.vendors import ApiCall, ModelOutput
from tests.support.vendors.wire import RESPONSE_BUILDERS, tokenize_text

DETERMINISTIC_SETTINGS = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
LINES_STRATEGY = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\n")), max_size=5)
INVALID_VALUES = [None, True, -1, 2**70, 0.5, float("nan"), "", "x", "\ud800", [], [None], [{}], {}, {"text": 1}]


@DETERMINISTIC_SETTINGS
@given(LINES_STRATEGY, st.booleans(), st.sampled_from(["{}", "```json\n{}\n```", "Here: {} Done."]))
def test_lines_round_trip_through_json(lines, is_ascii_only, wrapper_template):
    assert parse_json_lines(
        wrapper_template.format(json.dumps({"lines": lines}, ensure_ascii=is_ascii_only))
    ) == "\n".join(lines)


@DETERMINISTIC_SETTINGS
@given(LINES_STRATEGY, st.integers(1, 80))
def test_truncated_json_yields_a_prefix_of_the_lines(lines, prefix_length):
    assert "\n".join(lines).startswith(parse_json_lines(json.dumps({"lines": lines})[:prefix_length]) or "")


@DETERMINISTIC_SETTINGS
@given(st.text(), st.from_regex(r"[A-Z][a-zA-Z \n]*", fullmatch=True))
def test_reasoning_is_removed_from_the_output_text(reasoning, output_text):
    text = f"<think>{reasoning}</think>\n{output_text}"
    assert split_reasoning(text)[1] == output_text
    assert split_reasoning(f"<think>{output_text}")[1] == ""
    tokens = [Token(*token) for token in tokenize_text(f"{text}<|end|>")]
    assert "".join(token.text for token in select_output_tokens(output_text, tokens)) == output_text


def iterate_paths(value, path=()):
    yield path
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield from iterate_paths(child, (*path, key))


@pytest.mark.parametrize("output_format", ["text", "stream", "tool"])
@pytest.mark.parametrize("api", RESPONSE_BUILDERS)
def test_invalid_field_value_yields_a_response_or_target_error(vendor_server, create_client, api, output_format):
    output_format = "text" if (api, output_format) == ("completions", "tool") else output_format
    client = create_client(vendor_server.get_settings(api), reply_format=output_format)
    call = ApiCall(api, "", {}, {"stream_options": {}}, [], 99, 1, output_format == "stream", output_format)
    text = '{"lines": ["pear"]}'
    valid_events = RESPONSE_BUILDERS[api](
        call,
        ModelOutput(
            text,
            reasoning_tokens=1,
            tokens=[(text, [(text, -1)])],
            is_tool_call=output_format == "tool",
            input_tokens=5,
        ),
    )
    events, response_count = [], 0

    async def send_request(body, stream):
        return events

    client.target.send_request = send_request
    for *path, key in filter(None, iterate_paths(valid_events)):
        for invalid_value in INVALID_VALUES:
            events = parent = copy.deepcopy(valid_events)
            for path_key in path:
                parent = parent[path_key]
            parent[key] = invalid_value
            try:
                response = client.generate_response(top_logprobs=1)
            except TargetError as error:
                assert Observation(text=str(error)).text
                continue
            response_count += 1
            usage = Usage(input_tokens=response.input_tokens, output_tokens=response.output_tokens)
            Observation(text=response.text, model=response.model, provider=response.provider, usage=usage)
            assert all(
                Candidate(token=text, logprob=logprob).logprob < 3e21
                for token in response.tokens
                for text, logprob in token.top_logprobs
            )
    assert response_count
