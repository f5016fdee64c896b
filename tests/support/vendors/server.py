"""The HTTP layer: stream encoding, injected errors and server-side usage counts."""

import base64
import json
import struct
import threading
import time
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.vendors.wire import RESPONSE_BUILDERS, ModelOutput, parse_call, tokenize_text

APIS = {
    "chat": {"model": "openai/m"},
    "completions": {"model": "openai/m", "api": "completions"},
    "responses": {"model": "openai/m", "api": "responses"},
    "anthropic": {"model": "anthropic/m"},
    "bedrock": {"model": "anthropic/bedrock/m"},
    "anthropic-vertex": {"model": "anthropic/vertex/m"},
    "gemini": {"model": "gemini/m"},
    "gemini-vertex": {"model": "gemini/vertex/m"},
}


@dataclass
class HttpResponse:
    """A raw HTTP response, which a model function may return instead of `ModelOutput`."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


class VendorServer(ThreadingHTTPServer):
    """A mock vendor API server. `model` maps an `ApiCall` to a `ModelOutput` or an `HttpResponse`.

    The server formats and truncates each output, and adds its token counts to `usage`.
    """

    request_queue_size = 256

    def __init__(self, model=lambda call: ModelOutput("A B pear\nC D plum"), get_latency_seconds=lambda call: 0):
        super().__init__(("127.0.0.1", 0), VendorRequestHandler)
        self.model, self.get_latency_seconds = model, get_latency_seconds
        self.calls, self.usage = [], Counter()
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_settings(self, api="chat"):
        """Return the target settings for `api` on this server."""
        return {**APIS[api], "base_url": self.url}

    def get_audit_arguments(self, api="chat"):
        """Return `get_settings(api)` as keyword arguments of `markprobe.audit`."""
        settings = self.get_settings(api)
        return {"target": settings.pop("model"), **settings}

    def handle_call(self, call):
        time.sleep(self.get_latency_seconds(call))
        with self.lock:
            self.calls.append(call)
            output = self.model(call)
            if isinstance(output, HttpResponse):
                return output
            output = _format_and_truncate(call, output)
            self.usage.update(requests=1, input_tokens=output.input_tokens, output_tokens=output.output_tokens)
        events = RESPONSE_BUILDERS[call.api](call, output)
        if not call.stream:
            return HttpResponse(200, events[0])
        if "-stream" in call.path:
            return HttpResponse(
                200, b"".join(map(encode_aws_event, events)), {"content-type": "application/vnd.amazon.eventstream"}
            )
        sse_messages = [
            (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
            for event in events
        ]
        terminator = "data: [DONE]\n\n" if call.api in ("chat", "completions") else ""
        return HttpResponse(200, "".join(sse_messages) + terminator, {"content-type": "text/event-stream"})


class VendorRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.handle_call(parse_call(self.path, headers, body))
        content = response.body if isinstance(response.body, str | bytes) else json.dumps(response.body)
        body_bytes = content.encode() if isinstance(content, str) else content
        self.send_response(response.status)
        for name, value in (
            {"content-type": "application/json", "content-length": len(body_bytes)} | response.headers
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body_bytes)
        self.close_connection = "content-length" in response.headers

    def handle(self):
        with suppress(ConnectionError):  # Clients disconnect on timeout.
            super().handle()

    def log_message(self, *_):
        pass


def _format_and_truncate(call, output):
    """Convert `output` to the requested format, and truncate it at `call.max_tokens`."""
    if call.output_format != "text" and not output.is_refusal:
        output = replace(
            output,
            text=json.dumps({"lines": output.text.splitlines()}),
            tokens=None,
            is_tool_call=call.output_format == "tool",
        )
    tokens = tokenize_text(output.text) if output.tokens is None else output.tokens
    reasoning_tokens = min(output.reasoning_tokens, call.max_tokens)
    visible_tokens = tokens[: call.max_tokens - reasoning_tokens]
    return replace(
        output,
        text="".join(token for token, _ in visible_tokens),
        tokens=visible_tokens,
        reasoning_tokens=reasoning_tokens,
        is_truncated=output.is_truncated or len(visible_tokens) < len(tokens),
        input_tokens=sum(4 + len(tokenize_text(str(message["content"]))) for message in call.messages),
    )


def encode_aws_event(event):
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    header_values = {b":message-type": b"event", b":event-type": b"chunk", b":content-type": b"application/json"}
    headers = b"".join(
        bytes([len(name)]) + name + b"\x07" + struct.pack(">H", len(value)) + value
        for name, value in header_values.items()
    )
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))
