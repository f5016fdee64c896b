"""`triton/MODEL`: a model on Triton Inference Server. Its tensor names select the adapter."""

import asyncio

from markprobe_api.errors import TargetError, UsageError
from markprobe_api.settings import TargetSettings
from markprobe_probe.targets.base import Target
from markprobe_probe.targets.triton.lab import TritonLabTarget
from markprobe_probe.targets.triton.logits import TritonLogitsTarget
from markprobe_probe.targets.triton.replica_pool import ReplicaPool
from markprobe_probe.targets.triton.text import TritonTextTarget
from markprobe_probe.targets.triton.tokenizer import load_tokenizer


async def create_target(model: str, settings: TargetSettings) -> Target:
    """Fetch the model's metadata, and create the matching adapter."""
    if settings.dtype != "float32":
        raise UsageError(
            f"dtype applies only to hf/ targets, got {settings.dtype!r}; set a Triton model's dtype on its server."
        )
    pool = ReplicaPool(model, settings)
    try:
        await pool.load_signature()
        target = await _select_adapter(pool, settings)
    except BaseException:
        await pool.aclose()
        raise
    target.public_settings["base_url"] = ",".join(replica.address for replica in pool.replicas)
    return target


async def _select_adapter(pool: ReplicaPool, settings: TargetSettings) -> Target:
    signature = pool.signature
    is_text_model = "text_input" in signature.inputs and "text_output" in signature.outputs
    if settings.reasoning and not is_text_model:
        raise UsageError(f"--reasoning does not apply to Triton's model {pool.model!r}, which has no text_output.")
    if signature.lab_info:
        return TritonLabTarget(pool, settings)
    if settings.watermark:
        raise UsageError(f"Triton's model {pool.model!r} is not a lab model, so watermark does not apply.")
    tokenizer = await asyncio.to_thread(load_tokenizer, settings.tokenizer) if settings.tokenizer else None
    if is_text_model:
        return TritonTextTarget(pool, settings, tokenizer)
    if signature.inputs.keys() & {"text_input", "input_ids"} and "logits" in signature.outputs:
        return TritonLogitsTarget(pool, settings, tokenizer)
    raise TargetError(
        f"Triton's model {pool.model!r} has the inputs {', '.join(signature.inputs)} and the outputs "
        f"{', '.join(signature.outputs)}; "
        "map them to text_input or input_ids, and to text_output or logits, in the target's `tensors` setting."
    )
