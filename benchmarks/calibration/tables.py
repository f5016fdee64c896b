"""Formats trials as Markdown tables."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import get_args

from benchmarks.calibration.cases import FAMILIES_BY_SCHEME
from benchmarks.calibration.trials import Trial
from markprobe_analysis.plan.detectors.window_claims import PRODUCTION_SCHEMES
from markprobe_api.results.report import Report, SchemeFamily

VERDICTS = ("watermarked", "not_detected", "inconclusive")


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) + "\n"


def group_trials(trials: Iterable[Trial], get_key: Callable[[Trial], str]) -> dict[str, list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[get_key(trial)].append(trial)
    return groups


def has_ruled_out_production_schemes(report: Report) -> bool:
    """Return whether `ruled_out` lists every scheme in production."""
    return set(PRODUCTION_SCHEMES) <= {scheme_bound.scheme for scheme_bound in report.ruled_out}


def format_verdicts(trials: list[Trial]) -> str:
    """Tabulate the verdict counts and the median request count to a verdict, for each row and model.

    Parentheses count the inconclusive audits that ruled out the schemes in production.
    """
    trials_by_model, rows = group_trials(trials, lambda trial: trial.model_name.split("/")[-1]), []
    for row_name in group_trials(trials, lambda trial: trial.row_name):
        rows.append([row_name])
        for model_trials in trials_by_model.values():
            reports = [trial.report for trial in model_trials if trial.row_name == row_name]
            verdict_counts = Counter(report.verdict for report in reports)
            ruled_out_count = sum(
                report.verdict == "inconclusive" and has_ruled_out_production_schemes(report) for report in reports
            )
            cell = " / ".join(str(verdict_counts[verdict]) for verdict in VERDICTS)
            if ruled_out_count:
                cell += f" ({ruled_out_count})"
            median_request_count = _format_median(
                (report.usage.to_verdict or report.usage).requests for report in reports
            )
            rows[-1] += [cell if reports else "", median_request_count]
    return format_table(
        ["Target", *(cell for model_name in trials_by_model for cell in (model_name, "Requests"))], rows
    )


def format_false_positives(trials: list[Trial]) -> str:
    """Tabulate the false positives and other verdicts of each condition, pooled over all models."""
    rows = []
    for row_name, row_trials in group_trials(trials, lambda trial: trial.row_name).items():
        verdict_counts = Counter(trial.report.verdict for trial in row_trials)
        verdict_percentages = [f"{verdict_counts[verdict] / len(row_trials):.0%}" for verdict in VERDICTS[1:]]
        min_p_value = min(trial.report.p_value or 1 for trial in row_trials)
        rows.append(
            [
                row_name,
                f"{len(row_trials):,}",
                verdict_counts["watermarked"],
                f"{min_p_value:.2g}",
                *verdict_percentages,
            ]
        )
    return format_table(["Condition", "Audits", "False alarms", "Smallest p", "`not_detected`", "`inconclusive`"], rows)


def format_families(trials: list[Trial]) -> str:
    """Tabulate the families reported for each scheme, and the median request count of the classification."""
    families, rows = get_args(SchemeFamily), []
    for row_name, row_trials in group_trials(trials, lambda trial: trial.row_name).items():
        family_counts = Counter(trial.report.scheme and trial.report.scheme.family for trial in row_trials)
        expected_family = FAMILIES_BY_SCHEME.get(row_trials[0].case.scheme, "unknown")
        cells = [
            f"**{family_counts[family]}**" if family == expected_family else family_counts[family] or ""
            for family in families
        ]
        scheme_tests = filter(None, (trial.report.test("scheme") for trial in row_trials))
        # An audit that reached its request limit has no `family_requests`.
        request_counts = filter(None, (test.details.get("family_requests") for test in scheme_tests))
        rows.append([row_name, *cells, family_counts[None] or "", _format_median(request_counts)])
    return format_table(["Scheme", *(f"`{family}`" for family in families), "Not found", "Requests"], rows)


def format_parameter_accuracy(trials: list[Trial]) -> str:
    """Tabulate the accuracy of each estimate, over the audits that detected a watermark."""
    detections = [(trial.case, trial.report.scheme) for trial in trials if trial.report.scheme]
    sampling_detections = [(case.settings, scheme) for case, scheme in detections if "mask" in case.settings]
    green_list_detections = [(case.settings, scheme) for case, scheme in detections if case.scheme == "kgw"]
    matches_by_estimate = {
        "Width, Gumbel and SynthID": [
            _is_estimate_correct(scheme.context_width, settings["window"]) for settings, scheme in sampling_detections
        ],
        "Masking of repeats": [
            _is_estimate_correct(scheme.masks_repeats, settings["mask"] != "none")
            for settings, scheme in sampling_detections
        ],
        "Width, KGW": [
            _is_estimate_correct(scheme.context_width, settings["window"]) for settings, scheme in green_list_detections
        ],
        "δ in its 95% interval": [
            _is_in_interval(settings["delta"], scheme.delta_interval) for settings, scheme in green_list_detections
        ],
        "γ in its 95% interval": [
            _is_in_interval(settings["gamma"], scheme.gamma_interval) for settings, scheme in green_list_detections
        ],
    }
    rows = [
        [estimate_name, *map(matches.count, (True, False, None))]
        for estimate_name, matches in matches_by_estimate.items()
        if matches
    ]
    return format_table(["Estimate", "Correct", "Incorrect", "Null"], rows)


def _is_estimate_correct(estimate: object, true_value: object) -> bool | None:
    return None if estimate is None else estimate == true_value


def _is_in_interval(true_value: float, interval: tuple[float, float] | None) -> bool | None:
    return interval and interval[0] <= true_value <= interval[1]


def _format_median(values: Iterable[float]) -> str:
    values = list(values)
    return f"{median(values):,.0f}" if values else ""
