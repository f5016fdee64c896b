"""Fixtures that open targets against a loopback vendor server."""

import asyncio
import os

import pytest

from markprobe_api.settings import TargetSettings
from markprobe_probe.targets import open_target
from markprobe_probe.targets.base import Prompt, TransientError
from tests.support.vendors import VendorServer

VENDOR_ENV_PREFIXES = ("OPENAI_", "AZURE_", "ANTHROPIC_", "AWS_", "GOOGLE_", "GEMINI_", "CLOUD_ML_")
DUMMY_ENV_VARIABLES = {
    "AWS_REGION": "eu-west-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "ambient-aws-id",
    "AWS_SECRET_ACCESS_KEY": "ambient-aws-secret",
    "AWS_SESSION_TOKEN": "ambient-aws-session",
    "GOOGLE_CLOUD_PROJECT": "project",
}


@pytest.fixture(autouse=True)
def dummy_credentials(monkeypatch):
    """Replace the developer's vendor credentials with dummy values."""
    for name in [name for name in os.environ if name.startswith(VENDOR_ENV_PREFIXES)]:
        monkeypatch.delenv(name)
    for name, value in DUMMY_ENV_VARIABLES.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def vendor_server():
    with VendorServer() as server:
        yield server


class SyncTargetClient:
    """A synchronous wrapper around a target."""

    def __init__(self, runner, settings):
        self.run_coroutine, self.settings = runner.run, settings
        self.target = self.run_coroutine(open_target(TargetSettings(**settings)))

    def generate_response(self, text="Name two fruits.", max_tokens=40, **options):
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        [response] = self.run_coroutine(self.target.generate_responses([Prompt(messages, max_tokens, **options)]))
        return response

    def generate_response_with_retries(self, *arguments, **options):
        """Retry while the target adapts its request, which it signals with `retry_after_seconds == 0`."""
        for _ in range(9):
            try:
                return self.generate_response(*arguments, **options)
            except TransientError as error:
                assert error.retry_after_seconds == 0
        raise AssertionError("generate_response raised TransientError in all 9 attempts")


@pytest.fixture
def create_client():
    clients = []

    def create_client(settings, **overrides):
        clients.append(SyncTargetClient(runner, settings | overrides))
        return clients[-1]

    with asyncio.Runner() as runner:
        yield create_client
        for client in clients:
            runner.run(client.target.aclose())
