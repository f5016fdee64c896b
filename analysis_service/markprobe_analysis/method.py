"""Describes an audit's method for non-specialists: one paragraph, and one prompt with its response."""

from collections.abc import Sequence

from markprobe_analysis.plan.registry import TESTS
from markprobe_api.results.report import Example, TestResult
from markprobe_api.v1.evidence_pb2 import OUTCOME_OK, Observation

WATERMARK_DEFINITION = "A watermark uses a secret key to bias which token a model generates next."
BLIND_AUDIT_STATEMENT = "The verdict does not use the key or the target's watermark settings."


def describe_method(tests: Sequence[TestResult]) -> str | None:
    """Return a paragraph with the method of each of `tests`, or None if no test has run."""
    specs = [TESTS[test.name] for test in tests if test.name in TESTS]
    if not specs:
        return None
    sentences = [f"The {spec.name} test {spec.method or f'checks for {spec.description}'}." for spec in specs]
    has_detector = any(spec.alpha_weight for spec in specs)
    return " ".join([WATERMARK_DEFINITION, *sentences, *([BLIND_AUDIT_STATEMENT] if has_detector else [])])


def get_example_priority(observation: Observation) -> tuple[bool, int]:
    """Return a sort key that is smallest for the first usable observation, or else for the first observation."""
    return observation.outcome != OUTCOME_OK, observation.number


def build_example(observation: Observation) -> Example:
    """Return the prompt of `observation` and its response. A logit vector is described, not listed."""
    if observation.HasField("logits"):
        return Example(prompt=observation.prompt, response=f"(the logits of {observation.logits.shape[-1]:,} tokens)")
    return Example(prompt=observation.prompt, response=observation.text)
