"""`mean-adjacent` and `dip`: the paper's two descriptive statistics of logits, computed as running averages."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from markprobe_analysis.methods.dip import MIN_SAMPLE_COUNT, find_two_peaks, run_dip_test
from markprobe_analysis.methods.lorenz import compute_lorenz_statistics
from markprobe_analysis.methods.multiplicity import adjust_pvalue
from markprobe_analysis.methods.precision import compute_shift_pvalue, estimate_rounding_step
from markprobe_analysis.plan.comparison import Comparison, ComparisonResult, compute_prompt_digest
from markprobe_analysis.plan.parameters import DESCRIPTIVE, LOGITS
from markprobe_analysis.plan.sampling.logits import request_logits, serialize_histogram
from markprobe_analysis.plan.spec import Phase, TestSpec, TypicalCost
from markprobe_analysis.plan.state import AuditState, Stage, StageResult
from markprobe_api.errors import TargetError
from markprobe_api.results.report import TestResult
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS
from markprobe_api.v1.evidence_pb2 import Logits


class LogitAccumulator(ABC):
    """Running statistics of logit vectors. Memory does not grow with the number of vectors."""

    def __init__(self) -> None:
        self.vector_count = 0
        self.vocabulary_size = 0
        self._rounding_step = 0.0
        self._measurements: dict[str, list[float]] = {}
        """Each vector's measurements by prefix index, in units of logits, for paired comparisons."""

    def add_vector(self, prefix_index: int, logits: NDArray[np.float32]) -> None:
        """Add one vector of shape (vocabulary,)."""
        if not self.vector_count:
            self.vocabulary_size, self._rounding_step = len(logits), estimate_rounding_step(logits)
        is_finite = np.isfinite(logits)
        token_ids = np.linspace(0, len(logits), DESCRIPTIVE.reference_token_count + 2, dtype=int)[1:-1]
        centered_logits = np.where(
            is_finite[token_ids], logits[token_ids] - logits[is_finite].mean(dtype=np.float64), 0
        )
        measurements = [*self._accumulate_vector(logits), *centered_logits.tolist()]
        self.vector_count += 1
        if prefix_index < DESCRIPTIVE.stored_prompt_count:
            self._measurements[str(prefix_index)] = [round(measurement, 4) for measurement in measurements]

    def build_result(self, prompt_digest: str) -> TestResult:
        """Return the result for the vectors that were added, with `prompt_digest` in its details."""
        result = self._describe_vectors()
        result.details.update(
            samples=self.vector_count,
            prompts=prompt_digest,
            vocabulary=self.vocabulary_size,
            rounding_step=self._rounding_step,
            by_prompt=dict(self._measurements),
        )
        return result

    @abstractmethod
    def _accumulate_vector(self, logits: NDArray[np.float32]) -> list[float]:
        """Update the running sums, and return this vector's measurements."""

    @abstractmethod
    def _describe_vectors(self) -> TestResult:
        """Return the fields that are specific to the test."""


class LorenzAccumulator(LogitAccumulator):
    """The mean Lorenz curve, Gini coefficient and 𝓘 (section 3.2 of the paper)."""

    def __init__(self) -> None:
        super().__init__()
        self._gini_sum = self._mean_adjacent_difference_sum = 0.0
        self._curve_sum: NDArray[np.float64] = np.zeros(())

    def _get_ranks(self) -> NDArray[np.intp]:
        """Return log-spaced ranks from 1, the most probable token, where the curvature is highest."""
        return np.unique(np.geomspace(1, self.vocabulary_size, DESCRIPTIVE.lorenz_point_count).round().astype(np.intp))

    def _accumulate_vector(self, logits: NDArray[np.float32]) -> list[float]:
        lorenz_result = compute_lorenz_statistics(logits)
        self._gini_sum += lorenz_result.gini
        self._mean_adjacent_difference_sum += lorenz_result.mean_adjacent_difference
        self._curve_sum = self._curve_sum + np.cumsum(lorenz_result.probabilities)[-self._get_ranks()]
        return [lorenz_result.logit_range, float(np.log1p(-lorenz_result.gini))]

    def _describe_vectors(self) -> TestResult:
        gini, mean_adjacent_difference = (
            self._gini_sum / self.vector_count,
            self._mean_adjacent_difference_sum / self.vector_count,
        )
        cumulative_masses = [float(f"{mass:.4g}") for mass in self._curve_sum / self.vector_count]
        curve = {"ranks": self._get_ranks().tolist(), "mass": cumulative_masses}
        details = {"mean_adjacent": mean_adjacent_difference, "gini": gini, "lorenz": curve}
        result = TestResult(
            name="mean-adjacent", statistic=mean_adjacent_difference, outcome="described", details=details
        )
        result.summary = _summarize_lorenz_result(result)
        return result


class DipAccumulator(LogitAccumulator):
    """The mean logit of each token, and its dip (section 3.3 of the paper)."""

    def __init__(self) -> None:
        super().__init__()
        self._logit_sums: NDArray[np.float64] = np.zeros(())
        self._first_histogram: dict[str, Any] = {}

    def _accumulate_vector(self, logits: NDArray[np.float32]) -> list[float]:
        finite_logits = logits[np.isfinite(logits)].astype(np.float64)
        self._first_histogram = self._first_histogram or serialize_histogram(finite_logits - finite_logits.mean())
        self._logit_sums = self._logit_sums + logits
        return [float(finite_logits.std())]

    def _describe_vectors(self) -> TestResult:
        mean_logits = self._logit_sums[np.isfinite(self._logit_sums)] / self.vector_count
        result = TestResult(name="dip", outcome="described")
        if len(mean_logits) >= MIN_SAMPLE_COUNT:
            dip_result = run_dip_test(mean_logits)
            peaks = find_two_peaks(mean_logits) if dip_result.pvalue < DESCRIPTIVE.dip_alpha else None
            result.statistic, result.p_value = dip_result.statistic, dip_result.pvalue
            result.details = {
                "delta": peaks.high_location - peaks.low_location if peaks else None,
                "gamma": peaks.upper_mass if peaks else None,
                "single": self._first_histogram,
                "histogram": serialize_histogram(mean_logits - mean_logits.mean()),
            }
        result.summary = _summarize_dip_result(result)
        return result


def _summarize_lorenz_result(result: TestResult) -> str:
    return f"𝓘 is {result.details['mean_adjacent']:.4g} and the Gini coefficient {result.details['gini']:.6f}"


def _summarize_dip_result(result: TestResult) -> str:
    if result.statistic is None:
        return "too few tokens have a logit in every vector"
    if (delta := result.details.get("delta")) is None:
        return "the averaged logits show no second peak"
    return f"the averaged logits have two peaks {delta:.2g} apart, which unwatermarked logits may also have"


def _compare_results(baseline_result: TestResult, result: TestResult) -> ComparisonResult:
    """Test whether any measurement has shifted since the baseline, paired by prompt."""
    baseline_details, current_details = baseline_result.details, result.details
    details = {f"baseline_{key}": baseline_details[key] for key in ("lorenz", "histogram") if key in baseline_details}
    details |= {
        f"change_in_{key}": current_details[key] - baseline_details[key]
        for key in ("gini", "mean_adjacent")
        if key in baseline_details
    }
    shared_prefixes = [prefix for prefix in current_details["by_prompt"] if prefix in baseline_details["by_prompt"]]
    if baseline_details["vocabulary"] != current_details["vocabulary"]:
        return ComparisonResult(change_description="the vocabulary has changed since the baseline", details=details)
    if len(shared_prefixes) < DESCRIPTIVE.min_shared_prompt_count:
        skip_reason = f"fewer than {DESCRIPTIVE.min_shared_prompt_count} prompts are shared with the baseline"
        return ComparisonResult(skip_reason=skip_reason, details=details)
    baseline_measurements, current_measurements = (
        np.array([audit_details["by_prompt"][prefix] for prefix in shared_prefixes]).T
        for audit_details in (baseline_details, current_details)
    )
    rounding_step = max(baseline_details["rounding_step"], current_details["rounding_step"])
    pvalues = [
        compute_shift_pvalue(*measurement_pair, rounding_step)
        for measurement_pair in zip(baseline_measurements, current_measurements, strict=True)
    ]
    return ComparisonResult(adjust_pvalue(min(pvalues), len(pvalues)), details=details)


def _average_logits(state: AuditState, accumulator: LogitAccumulator, default_sample_count: int) -> Stage[StageResult]:
    sample_count = state.options.samples or default_sample_count
    prompt_digest = compute_prompt_digest(*state.options.prefixes)
    for start_index in range(0, sample_count, LOGITS.max_round_size):
        indices = range(start_index, min(start_index + LOGITS.max_round_size, sample_count))
        vectors = yield from request_logits(Logits(prefix=index, story_suffix=True) for index in indices)
        for index, logits in zip(indices, vectors, strict=True):
            if logits is not None:
                accumulator.add_vector(index, logits)
        if not accumulator.vector_count:
            raise TargetError(f"The target returned no logits in {len(indices)} requests.")
        del vectors
        result = accumulator.build_result(prompt_digest)
        yield StageResult(result.name, result)
    return StageResult(result.name, result)


MEAN_ADJACENT_SPEC = TestSpec(
    name="mean-adjacent",
    description="the Lorenz curve, the Gini coefficient and 𝓘, and a change in them since a baseline",
    method="measures the inequality of the token probabilities, for comparison with a baseline",
    access=ACCESS_LOGITS,
    stages={Phase.AFTER_VERDICT: lambda state: _average_logits(state, LorenzAccumulator(), LOGITS.max_round_size)},
    cost=TypicalCost(LOGITS.max_round_size, 40),
    has_fixed_sample_count=True,
    comparison=Comparison(_compare_results, _summarize_lorenz_result),
)
DIP_SPEC = TestSpec(
    name="dip",
    description="a second peak in the averaged logits, and a change in them since a baseline",
    method="averages the logits over many prompts with the same suffix, and tests for a second peak",
    access=ACCESS_LOGITS,
    stages={Phase.AFTER_VERDICT: lambda state: _average_logits(state, DipAccumulator(), DESCRIPTIVE.dip_prompt_count)},
    cost=TypicalCost(DESCRIPTIVE.dip_prompt_count, 40),
    has_fixed_sample_count=True,
    comparison=Comparison(_compare_results, _summarize_dip_result),
)
