"""Prints the `reference` test's power, its false positives and its cost against the MMD test, as Markdown tables."""

import math
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

import click
import numpy as np

from benchmarks.calibration.cases import LARGE_MODEL, MEDIUM_MODEL
from benchmarks.reference.distributions import (
    ArmSettings,
    align_words,
    build_distributions,
    build_response,
    sample_outcomes,
)
from benchmarks.reference.model_equality import compute_mmd_pvalue
from markprobe_analysis.methods.arm_prediction import DELTAS
from markprobe_analysis.methods.arm_shape import compute_mixture_evidence
from markprobe_analysis.methods.arrays import FloatArray
from markprobe_analysis.plan.detectors.reference import STOPPING_RULE, DifferenceEvidence
from markprobe_analysis.plan.sampling.arm_design import DISTINCT_LINE_IDS, MIN_SHAPE_LINE_COUNT, REPEATED_LINE_IDS
from tests.support.audit import run_audit
from tests.support.simulation import SimulatedModel, load_recording

ALPHA = 0.001
LOG_THRESHOLD = -math.log(ALPHA)
"""The threshold of `--tests reference`. A default audit shares α with the blind tests, so its threshold is higher."""
LINE_COUNT = 8
MAX_RESPONSE_COUNT = STOPPING_RULE.max_line_count // LINE_COUNT
LINE_IDS = [*REPEATED_LINE_IDS[:LINE_COUNT], *DISTINCT_LINE_IDS[:MIN_SHAPE_LINE_COUNT]]
CATEGORY_INDICES = np.array([line_id.category_index for line_id in LINE_IDS])
REPEATED_LINE_SLICE, DISTINCT_LINE_SLICE = slice(LINE_COUNT), slice(LINE_COUNT, 2 * LINE_COUNT)
"""The slices of `LINE_IDS` for the two prompts of the difference test. The shape test uses all distinct lines."""


class ArmPair(NamedTuple):
    """The outcome probabilities of both arms, each as [len(CATEGORY_INDICES), outcomes]."""

    target: FloatArray
    reference: FloatArray


AUDIT_CASES = [
    ("kgw:gamma=0.25,delta=2", True, 1),
    ("unigram:gamma=0.25,delta=2", True, 1),
    ("kgw:gamma=0.25,delta=2,window=4", True, 0.4),
    ("kgw:gamma=0.25,delta=1", True, 0.6),
    ("unigram:gamma=0.25,delta=1", True, 0.6),
    ("", True, 0.1),
    ("kgw:gamma=0.25,delta=2", False, 0.1),
    ("unigram:gamma=0.25,delta=2", False, 0.1),
]
"""The watermark, `is_watermark_switch` of the reference, and the fraction of `trial_count` to run."""
NULL_CASES = [
    ("identical arms", ArmSettings(), 1),
    ("temperature 0.7", ArmSettings(temperature=0.7), 0.4),
    ("temperature 0.3", ArmSettings(temperature=0.3), 0.15),
    ("temperature 1.3", ArmSettings(temperature=1.3), 0.25),
    ("bfloat16 logits", ArmSettings(logit_rounding_step=0.125), 0.15),
    ("quantization (bias of scale 0.2)", ArmSettings(bias_scale=0.2), 0.05),
    ("top-k 3", ArmSettings(top_k=3), 0.025),
    ("top-p 0.8, temperature 0.7", ArmSettings(top_p=0.8, temperature=0.7), 0.025),
    ("system prompt (bias of scale 0.8)", ArmSettings(bias_scale=0.8), 0.025),
    ("penalty on 5% of words, hidden from the probe", ArmSettings(penalized_fraction=0.05), 0.025),
    ("another model", None, 0.025),
]
"""The label, the settings of one arm or None for the larger model, and the fraction of `trial_count` to run."""
MMD_RESPONSE_COUNTS = {2: (40, 55, 75, 100, 130, 170), 1: (180, 240, 320, 420, 560)}
"""The response counts at which the MMD test is run, by δ."""


def measure_power(trial_count: int, seed: int) -> Iterator[tuple]:
    """Run complete default audits on the simulator, each with a new key."""
    yield (
        "Watermark", "Reference", "Audits", "Watermarked", "Not detected", "Median requests", "95th percentile",
        "Median tokens",
    )  # fmt: skip
    recording = load_recording(MEDIUM_MODEL)
    for watermark, is_switch, trial_fraction in AUDIT_CASES:
        rng, reports = Random(f"{seed}/{watermark}/{is_switch}"), []
        for _ in range(math.ceil(trial_fraction * trial_count)):
            model_seed = rng.getrandbits(32)
            target = SimulatedModel(recording, watermark and f"{watermark},key={rng.getrandbits(31)}", seed=model_seed)
            reference = SimulatedModel(recording, seed=model_seed)
            options = {"is_switch": is_switch, "seed": rng.getrandbits(32), "verdict_only": True}
            reports.append(run_audit(target.generate_responses, reference=reference.generate_responses, **options))
        verdicts = [report.verdict for report in reports]
        yield (
            watermark or "none",
            "switch" if is_switch else "other endpoint",
            len(reports),
            verdicts.count("watermarked"),
            verdicts.count("not_detected"),
            *np.percentile([report.usage.requests for report in reports], [50, 95]).round().astype(int),
            round(np.median([report.usage.input_tokens + report.usage.output_tokens for report in reports])),
        )


def measure_false_positives(trial_count: int, seed: int) -> Iterator[tuple]:
    """Count the differences and green-list mixture detections between unwatermarked arms, in random order."""
    yield "Difference between the arms", "Trials", "Changed", "Watermarked", "Maximum mixture log e-value"
    for label, settings, trial_fraction in NULL_CASES:
        rng = np.random.default_rng([seed, *label.encode()])
        case_trial_count, log_values = math.ceil(trial_fraction * trial_count), []
        for _ in range(case_trial_count):
            arms = ArmPair(*_draw_arms(settings, rng)[:: rng.choice([1, -1])])
            if _run_difference_test(arms, rng).is_changed:
                log_values.append(_compute_max_shape_evidence(arms, rng))
        detection_count = sum(log_value >= LOG_THRESHOLD for log_value in log_values)
        yield label, case_trial_count, len(log_values), detection_count, f"{max(log_values, default=-math.inf):.1f}"


def compare_with_mmd(trial_count: int, seed: int) -> Iterator[tuple]:
    """Run both tests on the same two prompts, so that requests are proportional to tokens.

    MMD's power is the maximum over the two prompts. Its positions are the lines, so a format error does not misalign
    the later lines. Both conventions overestimate MMD's power.
    """
    yield "δ", "Power", "Mean requests", "MMD's power by number of requests"
    rng = np.random.default_rng(seed)
    for delta, response_counts in MMD_RESPONSE_COUNTS.items():
        arm_pairs = [_draw_arms(ArmSettings(delta=delta), rng) for _ in range(trial_count)]
        power, mean_request_count = np.mean([_run_difference_test(arms, rng) for arms in arm_pairs], axis=0)
        mmd_powers = []
        for response_count in response_counts:
            p_values = [
                [compute_mmd_pvalue(*_sample_lines(arms, line_slice, response_count, rng), rng) for arms in arm_pairs]
                for line_slice in (REPEATED_LINE_SLICE, DISTINCT_LINE_SLICE)
            ]
            mmd_powers.append(f"{response_count}: {np.mean(np.array(p_values) <= ALPHA, axis=1).max():.0%}")
        yield delta, f"{power:.0%}", f"{mean_request_count:.0f}", ", ".join(mmd_powers)


def _draw_arms(settings: ArmSettings | None, rng: np.random.Generator) -> ArmPair:
    """Return a target with `settings`, or the larger model if None, and the unmodified model as the reference."""
    recording, draw_indices = load_recording(MEDIUM_MODEL), rng.integers(2**16, size=len(CATEGORY_INDICES))
    reference = build_distributions(recording, CATEGORY_INDICES, draw_indices, ArmSettings(), rng)
    if settings:
        return ArmPair(build_distributions(recording, CATEGORY_INDICES, draw_indices, settings, rng), reference)
    large_recording = load_recording(LARGE_MODEL)
    target = build_distributions(large_recording, CATEGORY_INDICES, draw_indices, ArmSettings(), rng)
    return ArmPair(
        align_words(target, CATEGORY_INDICES, large_recording, recording),
        align_words(reference, CATEGORY_INDICES, recording, recording),
    )


def _sample_lines(
    arms: ArmPair, line_slice: slice, response_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return `sample_outcomes` for a slice of `LINE_IDS`."""
    return sample_outcomes(arms.target[line_slice], arms.reference[line_slice], response_count, rng)


class DifferenceResult(NamedTuple):
    is_changed: bool
    request_count: int


def _run_difference_test(arms: ArmPair, rng: np.random.Generator) -> DifferenceResult:
    """Sample in the rounds of `STOPPING_RULE` until the arms differ, or until the smallest δ is ruled out."""
    e_process, request_count = DifferenceEvidence(), 0
    while request_count < MAX_RESPONSE_COUNT and e_process.max_log_value < LOG_THRESHOLD:
        if e_process.log_value <= 0 and e_process.ruled_out_delta == min(DELTAS):
            break
        round_size = STOPPING_RULE.compute_round_size(request_count, LINE_COUNT, LOG_THRESHOLD - e_process.log_value)
        line_slice = REPEATED_LINE_SLICE if e_process.should_repeat_categories else DISTINCT_LINE_SLICE
        for is_reference, outcomes in zip(*_sample_lines(arms, line_slice, round_size, rng), strict=True):
            e_process.add_response(build_response(bool(is_reference), outcomes.tolist(), LINE_IDS[line_slice]))
        request_count += round_size
        e_process.finish_round(request_count)
    return DifferenceResult(e_process.max_log_value >= LOG_THRESHOLD, request_count)


def _compute_max_shape_evidence(arms: ArmPair, rng: np.random.Generator) -> float:
    """Return the maximum of `compute_mixture_evidence` over the interim analyses."""
    probabilities = np.stack(arms, axis=-1)[LINE_COUNT:, 1:]
    probabilities /= probabilities.sum()
    count_tables, log_values = np.zeros(probabilities.shape, np.int64), []
    for choice_count in STOPPING_RULE.shape_choice_counts:
        count_tables += rng.multinomial(choice_count - count_tables.sum(), probabilities.ravel()).reshape(
            count_tables.shape
        )
        log_values.append(compute_mixture_evidence(list(count_tables)))
        if log_values[-1] <= STOPPING_RULE.log_shape_futility_threshold:
            break
    return max(log_values)


STUDIES = {"audits": (measure_power, 100), "null": (measure_false_positives, 2_000), "mmd": (compare_with_mmd, 100)}
"""Each study's function and default `trial_count`."""


@click.command()
@click.argument("study_name", type=click.Choice(list(STUDIES)))
@click.option("--trials", "trial_count", type=click.IntRange(1), help="The number of trials in the largest cases.")
@click.option("--seed", default=20270111, show_default=True)
def main(study_name: str, trial_count: int | None, seed: int) -> None:
    """Run one study on recorded logits of SmolLM2-360M."""
    run_study, default_trial_count = STUDIES[study_name]
    for row_index, row in enumerate(run_study(trial_count or default_trial_count, seed)):
        click.echo(f"| {' | '.join(map(str, row))} |" + ("" if row_index else "\n" + "|---" * len(row) + "|"))


if __name__ == "__main__":
    main()
