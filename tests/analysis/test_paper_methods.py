"""Compares each statistic with an independent implementation of its definition."""

import math
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from scipy import optimize, special, stats

from markprobe_analysis.methods.amplify import amplify_pair
from markprobe_analysis.methods.dip import compute_dip_bound, find_two_peaks, run_dip_test
from markprobe_analysis.methods.divergence import compare_distributions
from markprobe_analysis.methods.lorenz import compute_lorenz_statistics
from markprobe_analysis.methods.precision import estimate_rounding_step, restore_banned_logits


def test_ks_and_chi_square_match_their_definitions():
    rng = np.random.default_rng(0)
    first_sample, second_sample = rng.integers(1, 11, 1000), rng.choice(10, 800, p=np.linspace(0.07, 0.13, 10)) + 1
    result = compare_distributions(Counter(first_sample.tolist()), Counter(second_sample.tolist()))

    distance = max(abs((first_sample <= value).mean() - (second_sample <= value).mean()) for value in range(1, 11))
    scaled_distance = distance * math.sqrt(1000 * 800 / 1800)
    kolmogorov_pvalue = 2 * sum(
        (-1) ** (term_index - 1) * math.exp(-2 * term_index**2 * scaled_distance**2) for term_index in range(1, 50)
    )
    pearson_statistic = 0
    for value in range(1, 11):
        for sample in (first_sample, second_sample):
            expected_count = ((first_sample == value).sum() + (second_sample == value).sum()) * len(sample) / 1800
            pearson_statistic += ((sample == value).sum() - expected_count) ** 2 / expected_count
    assert result.ks_statistic == pytest.approx(distance)
    # `kolmogorov_pvalue` is asymptotic, whereas SciPy accounts for the finite sample size.
    assert result.ks_pvalue == pytest.approx(kolmogorov_pvalue, rel=0.15)
    assert (result.chi2_statistic, result.chi2_df) == (pytest.approx(pearson_statistic), 9)
    assert result.chi2_pvalue == pytest.approx(special.gammaincc(4.5, pearson_statistic / 2))


def test_chi_square_detects_a_bias_that_cancels_in_the_cdf():
    result = compare_distributions(dict.fromkeys(range(100), 10), {value: 4 + 12 * (value % 2) for value in range(100)})
    assert result.ks_pvalue > 0.9
    assert 0 < result.pvalue < 1e-6


@pytest.mark.parametrize("sample_sizes", [(1000, 1000), (1000, 60), (20, 20), (1, 1)])
def test_false_alarm_rate_is_bounded_for_samples_of_one_distribution(sample_sizes):
    rng = np.random.default_rng(1)
    probabilities = rng.dirichlet(np.full(100, 0.3))
    pvalues = [
        compare_distributions(*(dict(enumerate(rng.multinomial(size, probabilities))) for size in sample_sizes)).pvalue
        for _ in range(300)
    ]
    assert np.mean(np.array(pvalues) <= 0.05) <= 0.06


def test_gini_and_mean_adjacent_match_their_definitions():
    logits = np.random.default_rng(2).normal(size=300) * 3
    result = compute_lorenz_statistics(logits)
    probabilities, sorted_logits = np.exp(logits) / np.exp(logits).sum(), sorted(logits)
    assert result.gini == pytest.approx(
        np.abs(probabilities[:, None] - probabilities).sum() / (2 * 300**2 * probabilities.mean())
    )
    assert result.mean_adjacent_difference == pytest.approx(
        sum(sorted_logits[index + 1] - sorted_logits[index] for index in range(299)) / 299
    )
    assert result.probabilities == pytest.approx(np.sort(probabilities))
    assert (
        compute_lorenz_statistics(np.append(logits, -np.inf)).mean_adjacent_difference
        == result.mean_adjacent_difference
    )


def compute_dip_by_linear_programs(sample):
    """Return the minimum distance from the empirical CDF of `sample` to a unimodal CDF (convex, then concave)."""
    points, point_count, min_distance = np.sort(sample), len(sample), 1
    for mode_index in range(point_count):
        # The variables are the CDF at each point, its left limit at the mode, and the distance.
        basis = np.eye(point_count + 2)
        left_limits, cdf_values, distance = (
            [*basis[:mode_index], basis[point_count], *basis[mode_index + 1 : point_count]],
            basis[:point_count],
            basis[point_count + 1],
        )
        constraints = [(basis[point_count] - basis[mode_index], 0)]
        for index in range(point_count):
            constraints += [
                (cdf_values[index] - distance, (index + 1) / point_count),
                (-cdf_values[index] - distance, -(index + 1) / point_count),
            ]
            constraints += [
                (left_limits[index] - distance, index / point_count),
                (-left_limits[index] - distance, -index / point_count),
            ]
        slopes = [
            (left_limits[index + 1] - cdf_values[index]) / (points[index + 1] - points[index])
            for index in range(point_count - 1)
        ]
        constraints += [(-slope, 0) for slope in slopes]
        constraints += [
            ((slopes[index - 1] - slopes[index]) * np.sign(mode_index - index), 0)
            for index in range(1, point_count - 1)
        ]
        min_distance = min(min_distance, optimize.linprog(distance, *zip(*constraints, strict=True), bounds=(0, 1)).fun)
    return min_distance


@pytest.mark.parametrize("mode_distance", [0, 3, 8])
def test_dip_matches_its_definition(mode_distance):
    sample = np.random.default_rng(mode_distance).normal(size=24) + mode_distance * (np.arange(24) % 3 == 0)
    assert run_dip_test(sample).statistic == pytest.approx(compute_dip_by_linear_programs(sample), abs=1e-7)


def test_dip_p_values_are_valid_for_the_least_favorable_distribution():
    samples = np.random.default_rng(3).random((400, 500))
    tabulated_pvalues, pvalue_bounds = (
        [run_test(sample).pvalue for sample in samples] for run_test in (run_dip_test, compute_dip_bound)
    )
    assert stats.kstest(tabulated_pvalues, "uniform").pvalue > 0.01
    assert all(np.greater_equal(pvalue_bounds, tabulated_pvalues))


def test_peaks_estimate_delta_and_gamma_and_the_p_value_is_positive():
    rng = np.random.default_rng(4)
    values = rng.normal(size=100_000) + 7 * (rng.random(100_000) < 0.3)
    peaks = find_two_peaks(values)
    assert (peaks.high_location - peaks.low_location, peaks.upper_mass) == (
        pytest.approx(7, abs=0.2),
        pytest.approx(0.3, abs=0.01),
    )
    assert 0 < run_dip_test(values).pvalue < 1e-100


def test_amplification_is_a_regression_on_the_differences_between_prefixes():
    rng = np.random.default_rng(5)
    first_vectors, second_vectors = (rng.normal(size=(2, 6, 30)) @ rng.normal(size=(30, 3000))).astype(np.float32)
    design_matrix = np.vstack(
        [np.ones(3000), first_vectors[1:] - first_vectors[0], second_vectors[1:] - second_vectors[0]]
    ).T.astype(float)
    response_vector = (first_vectors[0] - second_vectors[0]).astype(float) + (bias := rng.integers(-1, 2, 3000))
    expected_residuals = (
        (response_vector - design_matrix @ np.linalg.lstsq(design_matrix, response_vector, rcond=None)[0])
        * 3000
        / (3000 - 10)
    )
    amplified_values = amplify_pair(list(first_vectors + bias.astype(np.float32)), list(second_vectors), seed=0).values
    assert amplified_values - amplified_values.mean() == pytest.approx(expected_residuals, abs=0.02)


@pytest.mark.parametrize(
    ("transform_logits", "expected_step"),
    [(np.asarray, 0.5), (special.log_softmax, 0.5), (lambda logits: logits / 0.8, 0.625)],
)
def test_rounding_step_is_estimated_after_a_shift_or_a_scale(transform_logits, expected_step):
    logits = np.random.default_rng(6).normal(-100, 4, 30_000).astype(np.float32)
    assert estimate_rounding_step(
        transform_logits(logits.astype(ml_dtypes.bfloat16).astype(np.float32))
    ) == pytest.approx(expected_step, rel=1e-3)
    assert estimate_rounding_step(transform_logits(logits)) < 1e-4


@pytest.mark.parametrize("placeholder_logit", [-1e4, -9, np.finfo(np.float32).min, -np.inf])
def test_placeholders_for_minus_infinity_are_restored(placeholder_logit):
    logits = np.float32([*np.linspace(-5, 5, 200), *[placeholder_logit] * 50])
    assert np.isfinite(restore_banned_logits(logits)).tolist() == [True] * 200 + [False] * 50
