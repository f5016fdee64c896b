"""The stage interface, tested with stub stages, and the documented procedure for adding a test."""

import re
from pathlib import Path

import pytest

from markprobe_analysis import plan
from markprobe_analysis.evaluator import AuditEvaluator
from markprobe_analysis.plan.codes import ReasonCode, SchemeName
from markprobe_analysis.plan.spec import Phase, TestSpec, TypicalCost
from markprobe_analysis.plan.state import Confirmation, Reason, StageResult
from markprobe_api.results.report import SchemeBound, TestResult
from markprobe_api.v1.analysis_pb2 import Audit
from markprobe_api.v1.audit_pb2 import ACCESS_TEXT, AuditOptions, TargetInfo
from markprobe_api.v1.evidence_pb2 import OUTCOME_OK, Integers, Observation, Sample
from markprobe_probe.targets.base import Response
from tests.support.audit import run_audit
from tests.support.low_rank import LowRankModel, audit_logits

TARGET = TargetInfo(name="target", access=ACCESS_TEXT, chat=True)
GUMBEL_BOUND = SchemeBound(scheme=SchemeName.GUMBEL, bound="context width 1 to 4")


def create_round(sample_count=1):
    return [Sample(integers=Integers()) for _ in range(sample_count)]


def complete_round(evaluator):
    """Observe each pending sample, with its sample number as the integer, and return the report."""
    for sample in evaluator.get_pending_samples():
        evaluator.add_observation(Observation(number=sample.number, outcome=OUTCOME_OK, integer=sample.number))
    evaluator.advance_round()
    return evaluator.build_report()


@pytest.fixture
def create_evaluator(monkeypatch):
    def create_stage_evaluator(stage):
        spec = TestSpec(
            "new",
            "",
            ACCESS_TEXT,
            {Phase.FAST: stage},
            TypicalCost(1, 1),
            alpha_weight=1,
            ruled_out_schemes=(SchemeName.GUMBEL,),
        )
        monkeypatch.setitem(plan.TESTS, spec.name, spec)
        options = plan.resolve_options(AuditOptions(tests=[spec.name]), TARGET)
        return AuditEvaluator(Audit(options=options, target=TARGET, plan_version=plan.VERSION))

    return create_stage_evaluator


def test_documented_procedure_adds_a_test_with_one_registry_entry(monkeypatch):
    architecture_text = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")
    module_globals = {}
    exec(re.search(r"## Adding a test.*?```python\n(.*?)```", architecture_text, re.DOTALL)[1], module_globals)
    default_cost = plan.estimate_cost(plan.resolve_options(AuditOptions(), TARGET), TARGET)
    monkeypatch.setitem(plan.TESTS, "parity", module_globals["SPEC"])

    options = plan.resolve_options(AuditOptions(), TARGET)
    assert plan.estimate_cost(options, TARGET).request_count == default_cost.request_count + 40
    assert plan.Scheduler(options, TARGET).state.test_alphas["parity"] == pytest.approx(options.alpha / 6)
    even_report, odd_report = (
        run_audit(lambda prompts, text=text: [Response(text)] * len(prompts), tests=["parity"]) for text in "23"
    )
    assert (even_report.verdict, even_report.reason) == ("watermarked", "40 of 40 integers were even.")
    assert (odd_report.verdict, odd_report.reason_code) == ("inconclusive", "ambiguous_effect")


def test_published_result_is_unaffected_by_budget_exhaustion_and_later_mutation(create_evaluator):
    def run_stage(state):
        test_result = TestResult(name="new", statistic=1)
        yield StageResult("new", test_result)
        test_result.statistic = 2
        yield create_round()

    evaluator = create_evaluator(run_stage)
    assert evaluator.build_report().reason_code == "unfinished"
    evaluator.audit.stopped, evaluator.audit.budget_exhausted = "the budget was exhausted", True
    report = evaluator.build_report()
    assert (report.test("new").statistic, report.reason_code, report.finished) == (1, "budget_exhausted", False)


@pytest.mark.parametrize(("is_confirmed", "expected_verdict"), [(True, "watermarked"), (False, "inconclusive")])
def test_detection_is_reported_only_after_its_confirmation(create_evaluator, is_confirmed, expected_verdict):
    def run_confirmation():
        yield create_round()
        return is_confirmed

    def run_stage(state):
        yield create_round()
        confirmation = Confirmation(run_confirmation, Reason(ReasonCode.PINNED_SEED, "unconfirmed"))
        return StageResult(
            "new", TestResult(name="new", outcome="found", summary="detected", p_value=1e-9), confirmation=confirmation
        )

    evaluator = create_evaluator(run_stage)
    pending_report, final_report = complete_round(evaluator), complete_round(evaluator)
    assert (pending_report.verdict, pending_report.p_value, pending_report.usage.to_verdict) == (
        "inconclusive",
        None,
        None,
    )
    assert (final_report.verdict, final_report.reason_code) == (
        expected_verdict,
        "watermark_detected" if is_confirmed else "pinned_seed",
    )


def create_rule_out_stage(ruled_out_bounds):
    def run_stage(state):
        yield create_round()
        return StageResult("new", TestResult(name="new", outcome="clear", summary="none"), ruled_out=ruled_out_bounds)

    return run_stage


def test_schemes_absent_from_all_results_are_not_ruled_out(create_evaluator):
    report = complete_round(create_evaluator(create_rule_out_stage([GUMBEL_BOUND])))
    assert (report.verdict, report.reason_code, report.ruled_out) == (
        "not_detected",
        "schemes_ruled_out",
        [GUMBEL_BOUND],
    )
    assert {scheme_bound.scheme for scheme_bound in report.not_ruled_out} == set(SchemeName) - {"gumbel"}


@pytest.mark.parametrize(
    ("ruled_out_bounds", "message"), [([], "empty"), ([SchemeBound(scheme="synthid")], "not declare")]
)
def test_ruled_out_outcome_requires_a_declared_bound(create_evaluator, ruled_out_bounds, message):
    with pytest.raises(ValueError, match=message):
        complete_round(create_evaluator(create_rule_out_stage(ruled_out_bounds)))


def test_bounds_of_several_detectors_are_merged():
    report = audit_logits(LowRankModel(), "paired-dip,unigram")
    bounds = {scheme_bound.scheme: scheme_bound.bound for scheme_bound in report.ruled_out}
    assert bounds.keys() == {"green_list", "min_hash_green_list", "unigram"}
    assert f"δ ≥ {report.test('unigram').details['least_delta']:g}" in bounds["unigram"]
    assert SchemeBound(scheme="gumbel") in report.not_ruled_out
    assert audit_logits(LowRankModel(2), verdict_only=True).ruled_out == []
