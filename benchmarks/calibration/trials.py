"""Runs audits, and appends each result to a file so that a study can be stopped and resumed."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

import markprobe
from benchmarks.calibration.cases import Case, CaseFactory
from markprobe_api.results.report import Report
from tests.support.audit import run_audit
from tests.support.simulation import Recording, Router, SimulatedModel

AuditFunction = Callable[[str, Case, Random], Report]
"""Takes a model name, a case and a random number generator, and returns the audit's report."""


class TrialSpec(NamedTuple):
    """Identifies one audit of a study, and the factory of its case."""

    row_name: str
    draw_case: CaseFactory
    model_name: str
    trial_index: int


class Trial(NamedTuple):
    """One audit's report, and the target's settings, which were not passed to the audit."""

    row_name: str
    model_name: str
    case: Case
    report: Report


def replay_audit(
    recording: Recording, case: Case, rng: Random, alternate_recording: Recording | None = None, **options
) -> Report:
    """Audit recorded distributions with the lab's sampler and watermark.

    `alternate_recording` is used only if `case.is_routed`.
    """
    models = [
        SimulatedModel(
            model_recording, case.watermark, seed=rng.getrandbits(32), fields=case.sampling, **case.simulation
        )
        for model_recording in ([recording, alternate_recording] if case.is_routed else [recording])
    ]
    target = Router(models, rng.getrandbits(32)) if case.is_routed else models[0]
    budget = {"max_requests": case.max_requests}
    return run_audit(target.generate_responses, case.access, seed=rng.getrandbits(32), budget=budget, **options)


def run_live_audit(model_name: str, case: Case, rng: Random, **options) -> Report:
    """Load `model_name`, and audit it through the probe and analysis services."""
    target_options = {"watermark": case.watermark, "request_fields": case.sampling, "access": case.access}
    with TemporaryDirectory() as home_directory, markprobe.Client(home=home_directory) as client:
        return client.audit(
            f"hf/{model_name}", seed=rng.getrandbits(32), max_requests=case.max_requests, **target_options, **options
        )


def run_trials(
    results_path: Path, seed: int, trial_specs: Iterable[TrialSpec], audit_model: AuditFunction | None
) -> list[Trial]:
    """Return the trials of `trial_specs`.

    A trial missing from `results_path` is run, or omitted if `audit_model` is None.
    """
    results_path.parent.mkdir(parents=True, exist_ok=True)
    results_path.touch()
    # A line without a newline is an incomplete write.
    complete_lines = [line for line in results_path.read_text().splitlines(keepends=True) if line.endswith("\n")]
    if audit_model:
        results_path.write_text("".join(complete_lines))
    results_by_id, trials = dict(map(json.loads, complete_lines)), []
    for row_name, draw_case, model_name, trial_index in trial_specs:
        trial_id = f"{seed}/{results_path.stem}/{row_name}/{model_name}/{trial_index}"
        if trial_id not in results_by_id and audit_model:
            case = draw_case(rng := Random(trial_id))
            report = audit_model(model_name, case, rng)
            report.tests = [test for test in report.tests if test.name == "scheme"]
            results_by_id[trial_id] = {
                "case": asdict(case),
                "report": report.model_dump(mode="json", exclude={"replies"}),
            }
            with results_path.open("a") as results_file:
                print(json.dumps([trial_id, results_by_id[trial_id]]), file=results_file)
        if result := results_by_id.get(trial_id):
            trials.append(Trial(row_name, model_name, Case(**result["case"]), Report.model_validate(result["report"])))
    return trials
