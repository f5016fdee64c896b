"""A small seeded subset of the calibration, on a synthetic model that generates 32 lines per response."""

from random import Random
from statistics import median

import pytest

from benchmarks.calibration import cases, tables, trials
from tests.support.simulation import build_synthetic_recording


def run_audits(draw_case, run_count):
    recording, alternate_recording = build_synthetic_recording(), build_synthetic_recording(seed=1)
    rngs = [Random(f"slice/{run_index}") for run_index in range(run_count)]
    return [trials.replay_audit(recording, draw_case(rng), rng, alternate_recording, verdict_only=True) for rng in rngs]


@pytest.mark.parametrize(
    ("case_name", "max_requests"),
    [
        *((name, 9) for name in cases.define_production_cases()),
        ("Those three, logprobs", 9),
        ("Those three, width 2 to 8", 12),
        ("Those three, temperature 0.5", 80),
        ("Those three, 40% of responses", 80),
        ("Those three, 40% of tokens", 80),
        ("textGrain", 200),
        ("DiPmark, α = 0.45", 200),
        ("KGW δ = 2, width 2 to 4", 200),
        ("KGW δ = 2, width 1", 800),
        ("KGW δ = 2, width 1, logprobs", 200),
        ("TextSeal2", 80),
        ("Fixed sequence of 256, Gumbel", 400),
    ],
)
def test_watermarks_are_detected(case_name, max_requests):
    reports = run_audits((cases.POWER_CASES | cases.ADDITIONAL_CASES)[case_name], 3)
    assert [report.verdict for report in reports] == ["watermarked"] * 3
    assert all(report.p_value <= report.alpha for report in reports)
    assert median(report.usage.to_verdict.requests for report in reports) <= max_requests


@pytest.mark.parametrize("case_name", [*cases.FALSE_POSITIVE_CASES, *cases.CONFOUNDER_CASES])
def test_unwatermarked_cases_produce_no_false_positive(case_name):
    for report in run_audits((cases.FALSE_POSITIVE_CASES | cases.CONFOUNDER_CASES)[case_name], 3):
        assert report.verdict != "watermarked"
        assert report.p_value > report.alpha
        assert report.scheme is None


def test_study_resumes_from_its_file_after_a_truncated_line(tmp_path):
    audited_models = []

    def audit_model(model, case, rng):
        audited_models.append(model)
        return trials.replay_audit(build_synthetic_recording(), case, rng, verdict_only=True)

    path = tmp_path / "study.jsonl"
    trial_specs = [
        trials.TrialSpec("Gumbel", cases.POWER_CASES["Gumbel"], "a/b", trial_index) for trial_index in range(3)
    ]
    table = tables.format_verdicts(trials.run_trials(path, 0, trial_specs, audit_model))
    path.write_text(path.read_text()[:-9])
    assert tables.format_verdicts(trials.run_trials(path, 0, trial_specs, audit_model)) == table
    assert len(audited_models) == 4
    assert "| Gumbel | 3 / 0 / 0 |" in table
