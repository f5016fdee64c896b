"""The dip test of unimodality (Hartigan and Hartigan, 1985), and the two main peaks of a sample."""

import math
import warnings
from dataclasses import dataclass

import diptest
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.signal import find_peaks

from markprobe_analysis.methods.multiplicity import MIN_PVALUE

MIN_TABULATED_PVALUE = 1e-5
MIN_SAMPLE_COUNT = 4
"""The dip is undefined for fewer than `MIN_SAMPLE_COUNT` values."""


@dataclass(frozen=True)
class DipResult:
    """The distance from a sample's CDF to the nearest unimodal CDF, and its p-value."""

    statistic: float
    pvalue: float


@dataclass(frozen=True)
class PeakPair:
    """The locations of the two most prominent peaks of a histogram."""

    low_location: float
    high_location: float
    upper_mass: float
    """The fraction of the values above the minimum between the peaks."""


def run_dip_test(values: NDArray[np.floating]) -> DipResult:
    """Test the null hypothesis that `values`, of shape (n,), are independent draws from a unimodal distribution.

    The p-value is interpolated in the table for the uniform distribution (Hartigan and Hartigan, 1985). Below
    `MIN_TABULATED_PVALUE` it is the bound from `compute_dip_bound`.
    """
    if len(values) < MIN_SAMPLE_COUNT:
        return DipResult(0.0, 1.0)
    with warnings.catch_warnings():
        # √n·dip has a limiting distribution, so the table's last row applies to any larger n.
        warnings.filterwarnings("ignore", "Sample size exceeds")
        statistic, tabulated_pvalue = diptest.diptest(values)
    bound_result = _bound_dip_pvalue(float(statistic), len(values))
    if bound_result.pvalue < MIN_TABULATED_PVALUE:
        return bound_result
    return DipResult(bound_result.statistic, max(float(tabulated_pvalue), MIN_TABULATED_PVALUE))


def compute_dip_bound(values: NDArray[np.floating]) -> DipResult:
    """Return the dip of `values`, of shape (n,), with a p-value that is conservative for every unimodal distribution.

    The dip is at most half of Kuiper's distance from the true CDF, and the p-value is the leading term of that
    distance's asymptotic tail (Kuiper, 1960).
    """
    if len(values) < MIN_SAMPLE_COUNT:
        return DipResult(0.0, 1.0)
    return _bound_dip_pvalue(float(diptest.dipstat(values)), len(values))


def _bound_dip_pvalue(statistic: float, sample_count: int) -> DipResult:
    squared_distance = 4 * sample_count * statistic**2
    pvalue = 2 * (4 * squared_distance - 1) * math.exp(-2 * squared_distance) if squared_distance > 1 else 1.0
    return DipResult(statistic, max(pvalue, MIN_PVALUE))


def compute_histogram(
    values: NDArray[np.floating], bin_count: int = 120
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return counts of shape (bin_count,) and edges of shape (bin_count + 1,), over the central 99.8% of `values`."""
    low, high = np.quantile(values, [0.001, 0.999])
    margin = max((high - low) / 20, 1e-3)
    return np.histogram(values, np.linspace(low - margin, high + margin, bin_count + 1))


def find_two_peaks(values: NDArray[np.floating], bin_count: int = 400, smoothing_sigma: float = 4) -> PeakPair | None:
    """Return the two most prominent peaks of the smoothed histogram of `values`, of shape (n,), if it has two."""
    counts, edges = compute_histogram(values, bin_count)
    bin_centers = (edges[1:] + edges[:-1]) / 2
    smoothed_counts = gaussian_filter1d(counts.astype(float), smoothing_sigma, mode="constant")
    peak_indices, peak_properties = find_peaks(np.pad(smoothed_counts, 1), prominence=0)
    if len(peak_indices) < 2:
        return None
    low_index, high_index = np.sort(peak_indices[np.argsort(peak_properties["prominences"])[-2:]] - 1)
    trough_location = bin_centers[low_index + np.argmin(smoothed_counts[low_index:high_index])]
    return PeakPair(
        float(bin_centers[low_index]), float(bin_centers[high_index]), float(np.mean(values > trough_location))
    )
