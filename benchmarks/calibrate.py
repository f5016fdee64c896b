"""Measures the power, false positive rate and scheme estimates of the text and log-probability tests.

Run `python -m benchmarks.calibrate --help`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import click

from benchmarks.calibration import cases, tables
from benchmarks.calibration.cases import LARGE_MODEL, MEDIUM_MODEL, SMALL_MODEL, Case, CaseFactory
from benchmarks.calibration.trials import AuditFunction, Trial, TrialSpec, replay_audit, run_live_audit, run_trials
from markprobe_analysis.plan import VERSION
from markprobe_api.results.report import Report
from tests.support.simulation import build_synthetic_recording, load_recording
from tests.support.simulation.recording import RECORDING_SIZES
from tests.support.simulation.synthetic import build_count_recording, read_word_counts

MAX_LINE_COUNT_MODEL = "1.7B at 32 lines"
"""The distributions of the largest model, with `max_line_count` raised to 32."""
SMALL_CATEGORY_MODEL = "12 words a category"


class Study(NamedTuple):
    """A set of cases to audit on each model, and the formatters of its result tables."""

    case_factories: dict[str, CaseFactory]
    """The case factories by row name."""
    model_names: Sequence[str]
    run_count: int
    """The number of audits for each row and model."""
    audit_model: AuditFunction
    formatters: Sequence[Callable[[list[Trial]], str]]


def audit_recorded_model(model_name: str, case: Case, rng: Random, **options) -> Report:
    if model_name == SMALL_CATEGORY_MODEL:
        recording = build_synthetic_recording(word_count=12, zipf_exponent=0.5)
    elif model_name == MAX_LINE_COUNT_MODEL:
        recording = replace(load_recording(LARGE_MODEL), max_line_count=32)
    else:
        recording = load_recording(model_name)
    alternate_model_name = MEDIUM_MODEL if model_name == LARGE_MODEL else LARGE_MODEL
    alternate_recording = load_recording(alternate_model_name) if case.is_routed else None
    return replay_audit(recording, case, rng, alternate_recording, **options)


def define_studies(counts_path: Path | None) -> dict[str, Study]:
    """Return the studies by name.

    The `hosted` studies draw last-token distributions from the counts in `counts_path`.
    """
    counts_by_model = read_word_counts(counts_path) if counts_path else {}

    def audit_hosted_counts(model_name: str, case: Case, rng: Random) -> Report:
        recording = build_count_recording(model_name, counts_by_model[model_name], rng.getrandbits(32))
        return replay_audit(recording, case, rng, verdict_only=True)

    audit_until_verdict = partial(audit_recorded_model, verdict_only=True)
    chat_models, verdict_formatters = (LARGE_MODEL, MEDIUM_MODEL, SMALL_MODEL), [tables.format_verdicts]
    estimate_formatters = [tables.format_families, tables.format_parameter_accuracy]
    return {
        "power": Study(
            cases.POWER_CASES, (MAX_LINE_COUNT_MODEL, *chat_models), 20, audit_until_verdict, verdict_formatters
        ),
        "others": Study(
            cases.ADDITIONAL_CASES, (MAX_LINE_COUNT_MODEL, MEDIUM_MODEL), 10, audit_until_verdict, verdict_formatters
        ),
        "alarms": Study(
            cases.FALSE_POSITIVE_CASES, list(RECORDING_SIZES), 400, audit_until_verdict, [tables.format_false_positives]
        ),
        "confounders": Study(
            cases.CONFOUNDER_CASES, chat_models, 10, audit_until_verdict, [tables.format_false_positives]
        ),
        "hosted": Study(cases.HOSTED_CASES, list(counts_by_model), 20, audit_hosted_counts, verdict_formatters),
        "hosted-alarms": Study(
            cases.HOSTED_FALSE_POSITIVE_CASES,
            list(counts_by_model),
            667,
            audit_hosted_counts,
            [tables.format_false_positives],
        ),
        "families": Study(
            cases.SCHEME_CASES,
            (MAX_LINE_COUNT_MODEL, MEDIUM_MODEL, SMALL_CATEGORY_MODEL),
            10,
            audit_recorded_model,
            estimate_formatters,
        ),
        "live": Study(
            cases.POWER_CASES | cases.ADDITIONAL_CASES,
            chat_models,
            1,
            partial(run_live_audit, verdict_only=True),
            verdict_formatters,
        ),
        "live-families": Study(cases.SCHEME_CASES, [SMALL_MODEL], 1, run_live_audit, estimate_formatters),
    }


@click.command()
@click.argument("study_names", nargs=-1, type=click.Choice(list(define_studies(None))))
@click.option("--runs", "run_count", type=click.IntRange(1), help="Audits for each row and model.")
@click.option("--seed", default=137, show_default=True)
@click.option(
    "--counts",
    "counts_path",
    type=click.Path(exists=True, path_type=Path),
    help="A CSV file of the word counts of hosted models.",
)
@click.option("--match", "row_pattern", default="", help="Run only trials whose 'MODEL ROW' matches this regex.")
@click.option("--tables-only", "is_tables_only", is_flag=True, help="Print the stored results without running audits.")
def main(
    study_names: Sequence[str],
    run_count: int | None,
    seed: int,
    counts_path: Path | None,
    row_pattern: str,
    is_tables_only: bool,
) -> None:
    """Run STUDY_NAMES, by default all but the live studies. Trials already stored under .local are skipped."""
    studies = define_studies(counts_path)
    for study_name in study_names or [study_name for study_name in studies if not study_name.startswith("live")]:
        study = studies[study_name]
        # Trials are ordered by `trial_index` first, so an interrupted study is still balanced.
        trial_specs = [
            TrialSpec(row_name, draw_case, model_name, trial_index)
            for trial_index in range(run_count or study.run_count)
            for model_name in study.model_names
            for row_name, draw_case in study.case_factories.items()
            if re.search(row_pattern, f"{model_name} {row_name}")
        ]
        results_path = Path(".local", "calibration", f"plan-{VERSION}-seed-{seed}", f"{study_name}.jsonl")
        trials = run_trials(results_path, seed, trial_specs, None if is_tables_only else study.audit_model)
        print(
            f"## {study_name}\n", *(format_trials(trials) for format_trials in study.formatters), sep="\n", flush=True
        )


if __name__ == "__main__":
    main()
