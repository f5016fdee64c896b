"""Limits the decoded size of HTTP responses before the vendor SDKs read them, since those buffer without limit."""

from collections.abc import AsyncIterator
from contextlib import aclosing

import httpx2

from markprobe_api import limits
from markprobe_api.errors import TargetError


class ResponseTooLargeError(TargetError):
    """A response body exceeds `limits.MAX_RESPONSE_BYTES`."""

    def __init__(self) -> None:
        super().__init__(
            f"The endpoint's response exceeds the limit of {limits.MAX_RESPONSE_BYTES // 2**20} MiB; "
            "check that the endpoint enforces the requested output length."
        )


async def limit_response_size(response: httpx2.Response) -> None:
    """Response hook: make reading the body raise `ResponseTooLargeError` above `limits.MAX_RESPONSE_BYTES`."""
    declared_size = response.headers.get("content-length", "")
    if declared_size.isdecimal() and int(declared_size) > limits.MAX_RESPONSE_BYTES:
        raise ResponseTooLargeError
    # `_LimitedStream` decompresses the body, so that the limit applies to decoded bytes.
    encoded_response = httpx2.Response(
        response.status_code, headers=response.headers.copy(), stream=response.stream, request=response.request
    )
    response.headers.pop("content-encoding", None)
    response.stream = _LimitedStream(encoded_response)


class _LimitedStream(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        byte_count = 0
        async with aclosing(self._response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                byte_count += len(chunk)
                if byte_count > limits.MAX_RESPONSE_BYTES:
                    raise ResponseTooLargeError
                yield chunk

    async def aclose(self) -> None:
        await self._response.aclose()
