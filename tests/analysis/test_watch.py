"""Event classification and confirmation, on in-process audits of simulated models."""

import itertools
from collections import Counter

import pytest

from markprobe_analysis.watch.events import CheckThresholds, classify_audit, confirm_event
from tests.support import low_rank
from tests.support.audit import run_audit
from tests.support.drifting import DriftingModel

THRESHOLDS = CheckThresholds()
TEST_NAMES = ["window", "diversity", "rng-divergence"]
GUMBEL_SPEC = "gumbel:key=5"


def audit_model(model, baseline=None, seed=0, test_names=TEST_NAMES):
    return run_audit(
        model.generate_responses,
        "text",
        baseline,
        tests=test_names,
        alpha=THRESHOLDS.audit_alpha,
        seed=seed,
        save_baseline="x",
        verdict_only=True,
    )


def run_check(baseline, create_report):
    """Return the event and the audit count. `create_report(audit_index)` returns each audit's report."""
    classifications = []
    while not classifications or not confirm_event(classifications):
        classifications.append(classify_audit(baseline, create_report(len(classifications)), THRESHOLDS))
    return confirm_event(classifications).event, len(classifications)


def count_events(model, baseline, check_count, test_names=TEST_NAMES):
    seeds = itertools.count(1)
    return Counter(
        run_check(baseline, lambda _: audit_model(model, baseline, next(seeds), test_names))[0]
        for _ in range(check_count)
    )


@pytest.fixture(scope="module")
def watermarked_baseline():
    return audit_model(DriftingModel(GUMBEL_SPEC))


@pytest.fixture(scope="module")
def unwatermarked_baseline():
    return audit_model(DriftingModel())


@pytest.mark.parametrize("check_count", [30, pytest.param(365, marks=pytest.mark.slow)])
def test_integer_checks_of_an_unchanged_model_report_no_change(check_count):
    model, test_names = DriftingModel(seed=1), ["rng-divergence"]
    assert count_events(model, audit_model(model, test_names=test_names), check_count, test_names) == {
        "unchanged": check_count
    }


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("watermark", [None, "gumbel:key=41", "synthid:key=42"])
def test_365_full_checks_of_an_unchanged_model_report_no_change(watermark):
    model = DriftingModel(watermark, seed=43)
    assert count_events(model, audit_model(model), 365) == {"unchanged": 365}


def test_diluted_watermark_is_reported_as_weaker(watermarked_baseline):
    assert count_events(DriftingModel(GUMBEL_SPEC, watermarked_fraction=0.5, seed=3), watermarked_baseline, 1) == {
        "mark_weaker": 1
    }


def test_false_negative_is_not_reported_as_removal(watermarked_baseline):
    false_negative_report = audit_model(DriftingModel(GUMBEL_SPEC, seed=4), watermarked_baseline, 1).model_copy(
        update={"verdict": "not_detected"}
    )
    assert run_check(watermarked_baseline, lambda _: false_negative_report) == ("could_not_check", 3)
    assert (
        run_check(watermarked_baseline, lambda _: false_negative_report.model_copy(update={"relative_strength": None}))[
            0
        ]
        == "could_not_check"
    )


def test_inconclusive_audit_is_not_reported_as_removal(watermarked_baseline):
    greedy_report = audit_model(DriftingModel(GUMBEL_SPEC, temperature=0), watermarked_baseline, 1)
    assert (greedy_report.verdict, run_check(watermarked_baseline, lambda _: greedy_report)[0]) == (
        "inconclusive",
        "could_not_check",
    )


def test_unconfirmed_detection_is_reported_as_unchanged(unwatermarked_baseline):
    detected_report, undetected_report = (
        audit_model(DriftingModel(watermark, seed=5), unwatermarked_baseline, 1) for watermark in (GUMBEL_SPEC, None)
    )
    assert run_check(unwatermarked_baseline, lambda audit_index: [detected_report, undetected_report][audit_index]) == (
        "unchanged",
        2,
    )


def test_intermittent_detection_is_not_reported_as_a_model_change(unwatermarked_baseline):
    detected_report = audit_model(DriftingModel(GUMBEL_SPEC, seed=6), unwatermarked_baseline, 1)
    false_negative_report = detected_report.model_copy(update={"verdict": "not_detected"})
    assert detected_report.changed
    for third_report, expected_event in (
        (detected_report, "mark_appeared"),
        (false_negative_report, "could_not_check"),
    ):
        reports = [detected_report, false_negative_report, third_report]
        assert run_check(unwatermarked_baseline, reports.__getitem__) == (expected_event, 3)


@pytest.mark.parametrize("model_options", [{"weight_seed": 1}, {"name": "two"}])
def test_model_change_is_detected_from_integers_or_model_name(unwatermarked_baseline, model_options):
    assert count_events(DriftingModel(seed=7, **model_options), unwatermarked_baseline, 1) == {"model_changed": 1}


@pytest.mark.parametrize(
    ("model_options", "expected_event"),
    [
        ({}, "mark_gone"),
        ({"delta": 1}, "mark_weaker"),
        ({"delta": 2}, "unchanged"),
        ({"delta": 2, "name": "two"}, "model_changed"),
    ],
)
def test_logit_tests_detect_each_event(model_options, expected_event):
    test_names = "paired-dip,mean-adjacent"
    baseline = low_rank.audit_logits(low_rank.LowRankModel(2), test_names, verdict_only=True)
    model = low_rank.LowRankModel(**model_options)
    assert (
        run_check(baseline, lambda seed: low_rank.audit_logits(model, test_names, baseline, seed=seed + 2))[0]
        == expected_event
    )
