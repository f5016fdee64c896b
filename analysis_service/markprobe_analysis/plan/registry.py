"""The tests, by name."""

from markprobe_analysis.plan.descriptive import integers, keyed, logits
from markprobe_analysis.plan.detectors import diversity, paired_dip, rank, reference, unigram, window
from markprobe_analysis.plan.estimators import key_length, scheme, strength
from markprobe_analysis.plan.spec import StageFunction, TestSpec

TESTS: dict[str, TestSpec] = {
    spec.name: spec
    for spec in (
        paired_dip.SPEC,
        reference.SPEC,
        rank.SPEC,
        window.SPEC,
        diversity.SPEC,
        unigram.SPEC,
        integers.SPEC,
        logits.MEAN_ADJACENT_SPEC,
        logits.DIP_SPEC,
        keyed.SPEC,
    )
}

ESTIMATORS: tuple[StageFunction, ...] = (
    key_length.measure_key_length,
    scheme.identify_scheme,
    strength.measure_strength,
)
"""The estimators run in this order after all tests. Each returns immediately if it does not apply."""


def has_comparison(test_name: str) -> bool:
    """Return whether `test_name` is compared with a baseline. A stored report may name an unregistered test."""
    return test_name in TESTS and TESTS[test_name].comparison is not None
