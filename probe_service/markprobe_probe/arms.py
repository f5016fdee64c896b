"""Opens an audit's target and optional reference, and builds the `TargetInfo` that the analysis service receives."""

import hashlib
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import NamedTuple

from markprobe_api.errors import TargetError, UsageError
from markprobe_api.settings import Settings, TargetSettings
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS, TargetInfo
from markprobe_api.v1.target_pb2 import TargetSpec
from markprobe_probe import keyed, resolve
from markprobe_probe.request_digest import compute_request_digest
from markprobe_probe.targets import open_target
from markprobe_probe.targets.base import Target, get_public_fields
from markprobe_probe.watermark_switch import is_watermark_switch


class AuditArms(NamedTuple):
    """The open endpoints of one audit."""

    target: Target
    reference: Target | None
    info: TargetInfo


@asynccontextmanager
async def open_arms(spec: TargetSpec, settings: Settings, *, is_served: bool) -> AsyncIterator[AuditArms]:
    """Open the target that `spec` names, and its reference if it has one."""
    target_settings = resolve.resolve_settings(spec, settings, is_served=is_served)
    with attribute_errors_to_reference():
        reference_settings = resolve.resolve_reference(spec, target_settings, settings, is_served=is_served)
    async with AsyncExitStack() as exit_stack:
        target = await keyed.wrap_target(await _open_arm(target_settings, exit_stack), target_settings)
        target_info, reference = _describe_target(spec, target_settings, target, is_served=is_served), None
        if reference_settings:
            with attribute_errors_to_reference():
                reference = await _open_arm(reference_settings, exit_stack)
            _add_reference(target_info, _describe_target(spec, reference_settings, reference, is_served=is_served))
            target_info.reference.name = target_settings.reference or spec.name
            target_info.reference.is_watermark_switch = is_watermark_switch(target_settings, reference_settings)
            target_info.settings["reference"] = target_info.reference.name
            if target_settings.reference_fields:
                target_info.settings["reference_fields"] = ", ".join(sorted(target_settings.reference_fields))
        yield AuditArms(target, reference, target_info)


@contextmanager
def attribute_errors_to_reference() -> Iterator[None]:
    """Prefix the message of any `TargetError` or `UsageError`, preserving its class and attributes."""
    try:
        yield
    except (TargetError, UsageError) as error:
        error.args = (f"For the reference: {error}",)
        raise


async def _open_arm(target_settings: TargetSettings, exit_stack: AsyncExitStack) -> Target:
    target = await open_target(target_settings)
    exit_stack.push_async_callback(target.aclose)
    if target.extra_output_tokens >= 2**32:
        raise UsageError(f"The reasoning token budget must be below 2**32, got {target.extra_output_tokens:,}.")
    return target


def _describe_target(
    spec: TargetSpec, target_settings: TargetSettings, target: Target, *, is_served: bool
) -> TargetInfo:
    target_info = TargetInfo(
        name=spec.name,
        access=min(target.access, spec.access or ACCESS_LOGITS),
        chat=target.is_chat,
        settings=get_public_fields(target_settings.request_fields) | target.public_settings,
        extra_input_tokens=target.extra_input_tokens,
        extra_output_tokens=target.extra_output_tokens,
        fingerprint=resolve.compute_fingerprint(spec, target_settings, is_served=is_served),
        has_key=target_settings.key_file is not None,
        local=target.is_local,
        logits_only=target.is_logits_only,
    )
    if target_settings.request_fields:
        target_info.request_sha256 = compute_request_digest(target_settings.request_fields)
    if prices := target_settings.prices:
        target_info.prices.SetInParent()
        target_info.prices.input_per_million, target_info.prices.output_per_million = prices.input, prices.output
    return target_info


def _add_reference(target_info: TargetInfo, reference_info: TargetInfo) -> None:
    """Extend the identity and the cost bounds in `target_info` to both arms."""
    if reference_info.logits_only or reference_info.chat != target_info.chat:
        raise UsageError("The reference must generate text with the target's prompt format (chat or completion).")
    joined_fingerprints = target_info.fingerprint + reference_info.fingerprint
    target_info.fingerprint = hashlib.sha256(joined_fingerprints.encode()).hexdigest()[:32]
    target_info.extra_input_tokens = max(target_info.extra_input_tokens, reference_info.extra_input_tokens)
    target_info.extra_output_tokens = max(target_info.extra_output_tokens, reference_info.extra_output_tokens)
    if any(not (arm_info.local or arm_info.HasField("prices")) for arm_info in (target_info, reference_info)):
        target_info.ClearField("prices")
    elif reference_info.HasField("prices"):
        # Both arms share one pair of prices, so the higher prices are used to bound the cost.
        target_info.prices.input_per_million = max(
            target_info.prices.input_per_million, reference_info.prices.input_per_million
        )
        target_info.prices.output_per_million = max(
            target_info.prices.output_per_million, reference_info.prices.output_per_million
        )
    target_info.local &= reference_info.local
