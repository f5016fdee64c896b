"""Validates requests against the service's limits, and observations against their samples."""

import math

from markprobe_api import limits, tensors
from markprobe_api.errors import UsageError
from markprobe_api.results.gate import EXPECTATIONS
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS, ACCESS_TEXT, AuditOptions, TargetInfo
from markprobe_api.v1.evidence_pb2 import OUTCOME_OK, OUTCOME_UNSPECIFIED, Observation, Outcome, Sample

EXPERIMENT_BY_FIELD = {
    "integer": "integers",
    "logits": "logits",
    "choices": "word_choices",
    "followers": "numbers",
    "keyed": "keyed",
}
"""Maps each experiment-specific field of `Observation` to the field of `Sample` that requests it."""


def validate_request(options: AuditOptions, target: TargetInfo) -> None:
    """Raise `UsageError` for an invalid `target`, or an invalid option that `plan.resolve_options` does not read."""
    if not target.name or not ACCESS_TEXT <= target.access <= ACCESS_LOGITS:
        raise UsageError("target requires a name and an access level; pass the response of DescribeTarget.")
    prices = target.prices.input_per_million, target.prices.output_per_million
    if not all(0 <= price < math.inf for price in prices):
        raise UsageError(f"prices must be finite and non-negative, got {prices}.")
    if options.HasField("samples") and not 1 <= options.samples <= limits.MAX_SAMPLES:
        raise UsageError(f"samples must be in [1, {limits.MAX_SAMPLES:,}], got {options.samples:,}.")
    if len(options.prefixes) > limits.MAX_PREFIXES:
        raise UsageError(f"An audit accepts at most {limits.MAX_PREFIXES:,} prefixes, got {len(options.prefixes):,}.")
    if (prefix_length := max(map(len, options.prefixes), default=0)) > limits.MAX_PROMPT_CHARACTERS:
        raise UsageError(
            f"A prefix may have at most {limits.MAX_PROMPT_CHARACTERS:,} characters, got {prefix_length:,}."
        )
    if (byte_count := options.ByteSize() + target.ByteSize()) > limits.MAX_MESSAGE_BYTES // 2:
        raise UsageError(
            f"An audit's prefixes and settings may total at most {limits.MAX_MESSAGE_BYTES // 2**21} MiB, "
            f"got {byte_count:,} bytes."
        )
    if len(options.labels) > limits.MAX_LABELS:
        raise UsageError(f"An audit accepts at most {limits.MAX_LABELS} labels, got {len(options.labels):,}.")
    names = [target.name, options.baseline, options.save_baseline, *options.labels, *options.labels.values()]
    if (name_length := max(map(len, names))) > limits.MAX_LABEL_CHARACTERS:
        raise UsageError(
            f"A name or a label may have at most {limits.MAX_LABEL_CHARACTERS:,} characters, got {name_length:,}."
        )
    if options.HasField("min_strength") and not 0 < options.min_strength < math.inf:
        raise UsageError(f"min_strength must be finite and above 0, got {options.min_strength}.")
    if options.HasField("min_strength") and not options.baseline:
        raise UsageError("min_strength is a ratio and needs a baseline; pass --baseline.")


def validate_expectation(expect: str) -> None:
    """Raise `UsageError` unless `expect` is empty or one of `EXPECTATIONS`."""
    if expect and expect not in EXPECTATIONS:
        raise UsageError(f"expect must be one of {', '.join(EXPECTATIONS)}, got {expect[:40]!r}.")


def validate_observation(observation: Observation, sample: Sample, vocabulary_size: int | None) -> int | None:
    """Raise `UsageError` if `observation` is invalid. Returns the audit's vocabulary size, or None if still unknown."""
    if violation := _find_violation(observation, sample):
        raise UsageError(f"The observation of sample {sample.number} {violation}.")
    if not observation.HasField("logits"):
        return vocabulary_size
    logit_count = len(tensors.decode_tensor(observation.logits))
    if vocabulary_size not in (None, logit_count):
        raise UsageError(f"The vocabulary changed from {vocabulary_size:,} to {logit_count:,} tokens within one audit.")
    return logit_count


def _find_violation(observation: Observation, sample: Sample) -> str | None:
    """Return the first violated constraint as a predicate clause, or None."""
    experiment, usage, keyed_score = sample.WhichOneof("experiment"), observation.usage, observation.keyed
    field_names = {field.name for field, _ in observation.ListFields()}
    actual_experiments = {EXPERIMENT_BY_FIELD[name] for name in field_names & EXPERIMENT_BY_FIELD.keys()}
    expected_experiments = {experiment} & set(EXPERIMENT_BY_FIELD.values())
    line_indices = [choice.line for choice in observation.choices]
    logprobs = [candidate.logprob for choice in observation.choices for candidate in choice.candidates]
    logprobs += [candidate.logprob for candidate in observation.followers]
    if observation.outcome == OUTCOME_UNSPECIFIED or observation.outcome not in Outcome.values():
        return "has no outcome"
    if actual_experiments != (expected_experiments if observation.outcome == OUTCOME_OK else set()):
        return f"does not match the fields of the experiment {experiment}"
    if len(set(line_indices)) < len(line_indices) or any(
        index >= len(sample.word_choices.lines) for index in line_indices
    ):
        return "has a duplicate or out-of-range line index"
    if not all(map(math.isfinite, [*logprobs, keyed_score.total, keyed_score.null_mean, keyed_score.null_variance])):
        return "contains a non-finite number"
    if keyed_score.null_variance < 0 or usage.requests > 1:
        return "has a negative null_variance or more than one request"
    if (
        max(map(len, (observation.prompt, observation.text, observation.model, observation.provider)))
        > limits.MAX_PROMPT_CHARACTERS
    ):
        return f"contains a string of more than {limits.MAX_PROMPT_CHARACTERS:,} characters"
    return None
