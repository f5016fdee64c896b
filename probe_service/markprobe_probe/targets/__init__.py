"""One adapter module per provider. Each defines `async create_target(model, settings) -> Target`."""

import asyncio
from importlib import import_module

from markprobe_api.errors import UsageError
from markprobe_api.settings import TargetSettings
from markprobe_probe.targets.base import Target

EXTRA_BY_PROVIDER = {
    "hf": "local",
    "triton": "triton",
    "openai": "",
    "anthropic": "anthropic",
    "gemini": "gemini",
    "python": "",
}
"""Maps each provider to the package extra that it requires."""
LAB_PROVIDERS = ("hf", "triton")
PROVIDERS_WITHOUT_REASONING_CONTROL = ("hf", "python")


async def open_target(settings: TargetSettings) -> Target:
    """Create the target that `settings` describes."""
    provider, _, model = settings.model.partition("/")
    if provider not in EXTRA_BY_PROVIDER or not model:
        raise UsageError(
            "The target must be a name from markprobe.toml, or PROVIDER/MODEL with a provider from "
            f"{', '.join(EXTRA_BY_PROVIDER)}; pass a server's URL in --base-url."
        )
    if settings.watermark and provider not in LAB_PROVIDERS:
        raise UsageError(f"watermark applies only to lab targets (hf/ and triton/), got {provider}/.")
    if settings.reasoning and provider in PROVIDERS_WITHOUT_REASONING_CONTROL:
        raise UsageError(f"--reasoning does not apply to {provider}/ targets, which have no request field for it.")
    try:
        # Importing an adapter's SDK is slow, and must not block the event loop.
        module = await asyncio.to_thread(import_module, f"{__name__}.{provider}")
    except ModuleNotFoundError as error:
        if not EXTRA_BY_PROVIDER[provider]:
            raise
        raise UsageError(
            f"{provider}/ targets require {error.name}; run: pip install 'markprobe[{EXTRA_BY_PROVIDER[provider]}]'."
        ) from error
    target: Target = await module.create_target(model, settings)
    if settings.reasoning:
        target.public_settings["reasoning"] = settings.reasoning
    return target
