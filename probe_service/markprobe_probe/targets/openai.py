"""OpenAI, Azure, and every engine or gateway that implements one of OpenAI's APIs."""

import re
from functools import cached_property

from openai import AsyncOpenAI, AsyncStream

from markprobe_api.settings import TargetSettings
from markprobe_probe.targets.base import Target
from markprobe_probe.targets.remote.api import ApiCodec, Json
from markprobe_probe.targets.remote.chat import ChatCodec
from markprobe_probe.targets.remote.completions import CompletionsCodec
from markprobe_probe.targets.remote.connection import Connection, VendorConfig
from markprobe_probe.targets.remote.endpoint import EndpointTarget
from markprobe_probe.targets.remote.responses import ResponsesCodec

AZURE_ORIGINS = r"https://[\w-]+\.(openai|cognitiveservices|services\.ai)\.azure\.com"
OPENROUTER_ORIGINS = r"https://(\w+\.)?openrouter\.ai"
OPENAI = VendorConfig(
    origins=r"https://(\w+\.)?api\.openai\.com",
    url_variable="OPENAI_BASE_URL",
    key_variables=("OPENAI_API_KEY",),
    compatible_origins={
        AZURE_ORIGINS: "AZURE_OPENAI_API_KEY",
        OPENROUTER_ORIGINS: "OPENROUTER_API_KEY",
        r"https://api\.mistral\.ai": "MISTRAL_API_KEY",
        r"https://api\.x\.ai": "XAI_API_KEY",
    },
)
PATH_BY_CODEC: dict[type[ApiCodec], str] = {
    ChatCodec: "/chat/completions",
    CompletionsCodec: "/completions",
    ResponsesCodec: "/responses",
}


async def create_target(model: str, settings: TargetSettings) -> Target:
    """Create a target for `settings.api`, or else for the API that the URL or the request fields imply."""
    connection = Connection(settings, OPENAI)
    if connection.base_url and re.fullmatch(AZURE_ORIGINS, connection.base_url):
        connection.base_url += "/openai/v1"  # Azure's portal shows a resource's endpoint without the API's path.
    fields = settings.request_fields
    match settings.api or _infer_api_name(fields, connection.route):
        case "responses":
            codec: ApiCodec = ResponsesCodec(model, fields, settings.reasoning)
        case "completions":
            codec = CompletionsCodec(model, fields, settings.reasoning)
        case _:
            is_openrouter = re.fullmatch(OPENROUTER_ORIGINS, connection.origin) is not None
            codec = ChatCodec(
                model, fields, settings.reasoning, is_openai=connection.is_vendor_origin, is_openrouter=is_openrouter
            )
    return OpenAITarget(codec, connection, settings)


def _infer_api_name(fields: Json, route: str) -> str:
    if fields.keys() & {"input", "instructions"} or isinstance(fields.get("prompt"), dict):
        return "responses"
    return "completions" if "prompt" in fields else route


class OpenAITarget(EndpointTarget):
    """Posts raw request bodies, because engines use fields that the SDK's types do not define."""

    @cached_property
    def _client(self) -> AsyncOpenAI:
        return AsyncOpenAI(
            api_key=self.connection.sdk_api_key,
            base_url=self.connection.base_url or "https://api.openai.com/v1",
            http_client=self.connection.http_client,
            max_retries=0,
            timeout=None,
        )

    async def send_request(self, body: Json, *, stream: bool) -> list[Json]:
        response = await self._client.post(
            PATH_BY_CODEC[type(self.codec)], body=body, cast_to=object, stream=stream, stream_cls=AsyncStream[object]
        )
        return await self.collect_events(response)
