import json

import pytest

from markprobe_api.errors import UsageError
from markprobe_api.request_file import read_request_file

SYSTEM_MESSAGE = {"role": "system", "content": "Vous êtes le conseiller d'un café à Genève. Répondez très brièvement."}
BODY = {"model": "m", "messages": [SYSTEM_MESSAGE, {"role": "user", "content": "A customer's address"}], "top_k": 40}
BODY_TEXT = json.dumps(BODY, ensure_ascii=False, indent=2)


@pytest.fixture
def read_request_content(tmp_path):
    def read_request_content(content):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        path = tmp_path / "request.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_request_file(path)

    return read_request_content


@pytest.mark.parametrize(
    "content",
    [
        BODY,
        BODY_TEXT.encode("utf-8-sig"),
        BODY_TEXT.replace("\n", "\r\n").encode("utf-16"),
        f"\n\n{BODY_TEXT}\n\n",
        [BODY],
        {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": BODY},
        {"custom_id": "1", "params": BODY},
        {"request": {"headers": {"authorization": "key"}, "body": BODY_TEXT}, "response": {}},
        {**BODY, "top_k": None, "extra_body": {"top_k": 40}, "api_key": "key", "stop": None},
    ],
)
def test_request_file_preserves_all_fields_except_user_messages(read_request_content, content):
    assert read_request_content(content) == {"model": "m", "messages": [SYSTEM_MESSAGE], "top_k": 40}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "valid JSON"),
        (BODY_TEXT.encode("cp1252"), "convert it to UTF-8"),
        (f"curl https://example.com -d '{BODY_TEXT}'", "without comments"),
        ('{"top_k": 40,\n}', "line 2"),
        ('{"top_k": NaN}', "not a JSON number"),
        (f"{json.dumps(BODY)}\n{json.dumps(BODY)}", "line 2; expected exactly one"),
        ([BODY, BODY], "one request body"),
        ({"choices": []}, "a response"),
        ("[" * 100_000, "too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_request_file_error_contains_the_cause(read_request_content, content, message):
    with pytest.raises(UsageError, match=message):
        read_request_content(content)


def test_system_role_is_recognised_in_any_case(read_request_content):
    message = SYSTEM_MESSAGE | {"role": "System"}
    assert read_request_content({"messages": [message]}) == {"messages": [message]}
