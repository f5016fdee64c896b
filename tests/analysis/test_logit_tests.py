"""The logit tests (`paired-dip`, `unigram`, `mean-adjacent` and `dip`), on a synthetic low-rank model."""

import itertools
import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from scipy.special import log_softmax

from tests.support.low_rank import LowRankModel, audit_logits

DETECTOR_TESTS = "paired-dip,unigram"
DESCRIPTIVE_TESTS = "mean-adjacent,dip"


def round_to_bfloat16(logits):
    """Shift `logits` to about -100, as in GPT-2, and round them to bfloat16, whose rounding step at -100 is 0.5."""
    return (logits - 100).astype(ml_dtypes.bfloat16).astype(np.float32)


def add_untrained_tokens(logits):
    """Prepend and append blocks of tokens whose logits are perfectly correlated."""
    block_logit = 5 * (logits[0] - logits[1])
    return np.concatenate([np.full(700, block_logit), logits, np.zeros(200), np.full(700, -block_logit)])


@pytest.mark.parametrize(("delta", "gamma"), [(0.5, 0.25), (2, 0.1), (2, 0.5), (2, 0.75), (100, 0.25)])
def test_green_list_is_detected_and_measured(delta, gamma):
    report = audit_logits(LowRankModel(delta, gamma))
    scheme = report.scheme
    assert (report.verdict, scheme.family, scheme.context_width) == ("watermarked", "red_green", 1)
    assert (scheme.delta, scheme.gamma) == (pytest.approx(delta, rel=0.1), pytest.approx(gamma, abs=0.05))
    assert (report.strength.value, report.strength.measure) == (scheme.delta, "delta")
    assert 0 < report.p_value <= report.alpha
    assert report.usage.to_verdict.requests <= (140 if delta < 2 else 2)


def test_intervals_cover_the_true_parameters():
    rng, coverage_flags = np.random.default_rng(0), []
    for key in range(30):
        delta, gamma = rng.uniform(1, 4), rng.uniform(0.1, 0.9)
        scheme = audit_logits(LowRankModel(delta, gamma, key), verdict_only=True, seed=key).scheme
        assert scheme.context_width is None
        values_and_intervals = (delta, scheme.delta_interval), (gamma, scheme.gamma_interval)
        coverage_flags.append([low <= true_value <= high for true_value, (low, high) in values_and_intervals])
    assert (np.sum(coverage_flags, axis=0) >= 26).all()


@pytest.mark.parametrize(
    ("context_width", "uses_min_hash", "max_context_width"),
    [(3, False, 8), (8, False, 8), (4, True, 8), (20, True, 32)],
)
def test_wide_contexts_are_detected_with_their_width(context_width, uses_min_hash, max_context_width):
    report = audit_logits(
        LowRankModel(1.5, context_width=context_width, uses_min_hash=uses_min_hash), max_window=max_context_width
    )
    assert report.scheme.context_width == context_width


def test_strong_watermark_above_max_context_width_is_detected_without_a_width_estimate():
    scheme = audit_logits(LowRankModel(3, context_width=10)).scheme
    assert (scheme.delta, scheme.context_width) == (pytest.approx(3, rel=0.05), None)


def test_fixed_list_is_detected_by_unigram_and_not_ruled_out_by_paired_dip():
    model = LowRankModel(2, 0.4, context_width=0)
    paired_dip_report, combined_report = audit_logits(model), audit_logits(model, DETECTOR_TESTS)
    assert (
        paired_dip_report.verdict,
        "unigram" in {scheme_bound.scheme for scheme_bound in paired_dip_report.not_ruled_out},
    ) == (
        "not_detected",
        True,
    )
    assert (combined_report.verdict, combined_report.scheme.context_width) == ("watermarked", 0)
    assert (combined_report.scheme.delta, combined_report.scheme.gamma) == (
        pytest.approx(2, rel=0.05),
        pytest.approx(0.4, abs=0.02),
    )


LOGIT_TRANSFORMS = {
    "float32": np.asarray,
    "float16": lambda logits: (logits - 100).astype(np.float16),
    "bfloat16": round_to_bfloat16,
    "log-probabilities": lambda logits: log_softmax(round_to_bfloat16(logits)),
    "scaled": lambda logits: round_to_bfloat16(logits) / np.float32(0.9),
    "2% banned": lambda logits: np.where(np.arange(len(logits)) % 50, logits, -np.inf),
    "constant": np.zeros_like,
}


@pytest.mark.parametrize("transform_name", LOGIT_TRANSFORMS)
def test_unwatermarked_logits_yield_not_detected_under_each_transform(transform_name):
    report = audit_logits(LowRankModel(transform_logits=LOGIT_TRANSFORMS[transform_name]), DETECTOR_TESTS, alpha=0.1)
    assert (report.verdict, report.scheme) == ("not_detected", None)


def test_smallest_ruled_out_delta_is_detected():
    min_delta = audit_logits(LowRankModel(transform_logits=round_to_bfloat16)).test("paired-dip").details["least_delta"]
    assert audit_logits(LowRankModel(min_delta, transform_logits=round_to_bfloat16)).verdict == "watermarked"


@pytest.mark.parametrize("seed", range(4))
def test_blocks_of_untrained_tokens_are_not_detected_as_a_green_list(seed):
    assert (
        audit_logits(LowRankModel(transform_logits=add_untrained_tokens), DETECTOR_TESTS, alpha=0.1, seed=seed).verdict
        != "watermarked"
    )


def add_padding(logits):
    """Append blocks of untrained tokens that are never biased."""
    padding = np.repeat([0, logits[11] - 9, logits[13] - 9], [300, 1500, 1500])
    return np.concatenate([logits, padding + np.random.default_rng(0).normal(0, 0.01, len(padding))])


@pytest.mark.parametrize("transform_logits", [add_untrained_tokens, add_padding])
@pytest.mark.parametrize("gamma", [0.25, 0.5])
def test_fixed_green_list_is_detected_despite_untrained_tokens(transform_logits, gamma):
    report = audit_logits(LowRankModel(2, gamma, context_width=0, transform_logits=transform_logits), "unigram")
    assert report.verdict == "watermarked"
    assert (report.scheme.delta, report.scheme.gamma) == (pytest.approx(2, rel=0.1), pytest.approx(gamma, abs=0.03))
    assert audit_logits(LowRankModel(transform_logits=transform_logits), "unigram").verdict == "not_detected"


@pytest.mark.parametrize(
    "offsets",
    [20 * (np.arange(12_000) < 4000), np.random.default_rng(0).normal(0, 5, 12_000)],
    ids=["clusters", "high variance"],
)
def test_unigram_is_inconclusive_if_no_delta_is_ruled_out(offsets):
    report = audit_logits(
        LowRankModel(2, 0.5, context_width=0, transform_logits=lambda logits: logits + offsets), "unigram"
    )
    assert (report.verdict, report.test("unigram").outcome) == ("inconclusive", "unsure")


@pytest.mark.parametrize(
    "model",
    [
        LowRankModel(transform_logits=lambda logits: np.where(logits >= np.sort(logits)[-50], logits, -np.inf)),
        LowRankModel(transform_logits=lambda logits: np.maximum(logits, np.median(logits))),
        LowRankModel(5000, 0.5),
    ],
    ids=["top-k", "floor", "hard red list"],
)
def test_partial_vocabulary_is_inconclusive(model):
    report = audit_logits(model)
    assert (report.verdict, "whole vocabulary" in report.reason) == ("inconclusive", True)


def test_unwatermarked_replica_reduces_the_strength():
    baseline, request_counter = audit_logits(LowRankModel(2), save_baseline="all"), itertools.count()

    def route_to_replicas(text):
        return LowRankModel(0 if next(request_counter) % 4 > 1 else 2)(text)

    full_report, diluted_report = (
        audit_logits(model, baseline=baseline, min_strength=0.8, seed=2)
        for model in (LowRankModel(2), route_to_replicas)
    )
    assert (full_report.strong_enough, diluted_report.strong_enough) == (True, False)
    assert diluted_report.relative_strength.low < 0.5 < diluted_report.relative_strength.high


def test_failed_requests_are_excluded():
    assert (
        audit_logits(
            LowRankModel(1), is_failing_request=lambda sample_number: sample_number % 7 == 0, verdict_only=True
        ).verdict
        == "watermarked"
    )
    assert audit_logits(LowRankModel(1), is_failing_request=lambda sample_number: True).verdict == "inconclusive"
    assert (
        "returned no logits"
        in audit_logits(LowRankModel(), "dip", is_failing_request=lambda sample_number: True).reason
    )


def test_dip_estimates_a_strong_watermark_without_a_verdict():
    report = audit_logits(LowRankModel(14, 0.3), "dip")
    details = report.test("dip").details
    assert (report.verdict, report.p_value, report.changed) == ("inconclusive", None, None)
    assert (details["delta"], details["gamma"]) == (pytest.approx(14, rel=0.1), pytest.approx(0.3, abs=0.03))


def test_baseline_comparison_detects_model_changes_and_ignores_numerical_noise():
    model, noise_rng = LowRankModel(), np.random.default_rng(0)
    baseline = audit_logits(model, DESCRIPTIVE_TESTS, samples=36)

    def get_change_flags(**model_overrides):
        report = audit_logits(
            replace(model, **model_overrides), DESCRIPTIVE_TESTS, baseline, samples=36, seed=2, alpha=0.01
        )
        return [test.changed for test in report.tests]

    for transform_logits in (
        np.asarray,
        log_softmax,
        round_to_bfloat16,
        lambda logits: logits + noise_rng.normal(0, 0.02, len(logits)),
    ):
        assert get_change_flags(transform_logits=transform_logits) == [False, False]
    assert (
        get_change_flags(delta=2)
        == get_change_flags(name="two")
        == get_change_flags(vocabulary_size=9_000)
        == [True, True]
    )


def test_summary_contains_the_reason_for_an_incomparable_baseline():
    baseline = audit_logits(LowRankModel(), "dip", samples=8)
    report = audit_logits(LowRankModel(), DESCRIPTIVE_TESTS, baseline, samples=8, prefixes=["one", "two"])
    assert report.changed is None
    assert "lacks this test" in report.test("mean-adjacent").summary
    assert "other prompts" in report.test("dip").summary


def test_memory_is_constant_in_the_number_of_vectors():
    def measure_peak_memory(sample_count):
        tracemalloc.start()
        audit_logits(LowRankModel(), "dip", samples=sample_count)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(8)
    assert measure_peak_memory(720) < 1.3 * measure_peak_memory(72)
