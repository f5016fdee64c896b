"""One module per experiment. Each builds a prompt and parses the response; all prompt text is in this package.

Each module is named after a field of `Sample.experiment`, and has one function, `build_probe_request(sample, context)`.
"""

from importlib import import_module

from markprobe_api.errors import ServiceError
from markprobe_api.v1 import evidence_pb2 as pb
from markprobe_api.v1.audit_pb2 import Usage
from markprobe_probe.experiments.base import ExperimentContext, ProbeRequest
from markprobe_probe.targets.base import LogitsPrompt, Prompt, Response

MAX_STORED_CHARACTERS = 4_000
STORED_PROMPT_COUNT = 8
"""Prompts are stored for sample numbers below this value, so that a report can show one."""


def build_probe_request(sample: pb.Sample, context: ExperimentContext) -> ProbeRequest:
    """Return the request for `sample`, and the parser of its response."""
    experiment_name = sample.WhichOneof("experiment")
    if experiment_name is None:
        raise ServiceError(
            f"Sample {sample.number} has an experiment that this probe does not implement; upgrade the probe."
        )
    return import_module(f"{__name__}.{experiment_name}").build_probe_request(sample, context)


def build_observation(sample: pb.Sample, probe_request: ProbeRequest, response: Response) -> pb.Observation:
    """Convert `response` to an observation. If it is unusable, only a failure outcome and common fields are set."""
    observation = None if response.finish_reason == "refusal" else probe_request.parse_response(response)
    if observation is None:
        observation = pb.Observation(outcome=_classify_failure(response), expected_text=probe_request.expected_text)
    else:
        observation.outcome = pb.OUTCOME_OK
    observation.number = sample.number
    observation.text = response.text[:MAX_STORED_CHARACTERS]
    if sample.number < STORED_PROMPT_COUNT:
        observation.prompt = _format_prompt(probe_request.request)
    observation.model, observation.provider = response.model, response.provider
    observation.thought = response.has_reasoning
    if response.reasoning_tokens is not None:
        observation.reasoning_tokens = response.reasoning_tokens
    observation.usage.CopyFrom(
        Usage(requests=1, input_tokens=response.input_tokens, output_tokens=response.output_tokens)
    )
    return observation


def _format_prompt(request: Prompt | LogitsPrompt) -> str:
    """Return the last `MAX_STORED_CHARACTERS` of `request`. The target adds the operator's system prompt later."""
    if isinstance(request, LogitsPrompt):
        text = request.prefix + request.suffix
    elif len(request.messages) == 1:
        text = request.messages[0]["content"]
    else:
        text = "\n\n".join(f"{message['role']}: {message['content']}" for message in request.messages)
    return text if len(text) <= MAX_STORED_CHARACTERS else f"…{text[1 - MAX_STORED_CHARACTERS :]}"


def _classify_failure(response: Response) -> pb.Outcome.ValueType:
    if response.finish_reason == "refusal":
        return pb.OUTCOME_REFUSED
    if response.text.strip():
        return pb.OUTCOME_UNUSABLE
    return pb.OUTCOME_TRUNCATED if response.finish_reason == "length" else pb.OUTCOME_EMPTY
