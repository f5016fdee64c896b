"""Identifies a watermark that was detected from word choices, in order of increasing request cost."""

from markprobe_analysis.plan.estimators.family import RepeatDesign
from markprobe_analysis.plan.estimators.strength import can_measure_from_choices
from markprobe_analysis.plan.estimators.width import WidthEstimator
from markprobe_analysis.plan.sampling.choices import ChoiceSampler
from markprobe_analysis.plan.sampling.shape_design import ShapeDesign, build_green_list_scheme, is_distinct_green_list
from markprobe_analysis.plan.state import AuditState, Stage, StageResult
from markprobe_analysis.plan.text_parameters import FAMILY
from markprobe_api.results.report import Scheme, TestResult

NAME = "scheme"


def identify_scheme(state: AuditState) -> Stage[None]:
    """Yield the family, the diversity loss, the context width and repeat masking, as each is estimated."""
    if not state.is_detected or state.options.verdict_only or not can_measure_from_choices(state):
        return
    sampler, scheme = state.get_instance(ChoiceSampler), (state.get_progress().scheme or Scheme()).model_copy()
    sampler.should_request_logprobs = False
    test_result = TestResult(name=NAME, outcome="described", summary="the context width was not determined")
    yield StageResult(NAME, test_result, scheme=scheme)

    initial_sample_count, repeat_design = state.sample_count, RepeatDesign(sampler)
    family = yield from repeat_design.identify_family()
    diversity_loss = repeat_design.estimate_diversity_loss()
    if scheme.family == "unknown":
        scheme.family = family
    is_weak_effect = not diversity_loss or diversity_loss.value < FAMILY.max_weak_diversity_loss
    if scheme.gamma is None and (scheme.family == "red_green" or (scheme.family == "unknown" and is_weak_effect)):
        yield StageResult(NAME, test_result, scheme=scheme, diversity_loss=diversity_loss)
        scheme = yield from _fit_green_list(state, scheme, initial_sample_count + FAMILY.max_request_count)
    test_result.details["family_requests"] = state.sample_count - initial_sample_count
    yield StageResult(NAME, test_result, scheme=scheme, diversity_loss=diversity_loss)

    # Separators between the suffix and the word occupy an unknown number of tokens.
    estimator, max_width = WidthEstimator(sampler), state.options.max_window
    if sampler.get_covered_widths(1) != range(1, max_width + 1) or not (yield from estimator.calibrate_agreements()):
        return
    width = yield from estimator.estimate_width(max_width)
    test_result.details.update(agreement=estimator.agreement_curve, choices=sampler.choice_count)
    if width:
        scheme.context_width, scheme.context_width_interval = width, (width, width)
        test_result.statistic, test_result.summary = width, f"choices depend on a context of {width} tokens"
        yield StageResult(NAME, test_result, scheme=scheme, diversity_loss=diversity_loss)
        scheme.masks_repeats = yield from estimator.detect_repeat_masking(width)
    yield StageResult(NAME, test_result, scheme=scheme, diversity_loss=diversity_loss)


def _fit_green_list(state: AuditState, scheme: Scheme, max_sample_count: int) -> Stage[Scheme]:
    """Return a green list with its δ and γ if a green-list mixture fits the bias, and otherwise `scheme`."""
    design, line_count = state.get_instance(ShapeDesign), state.get_instance(ChoiceSampler).line_count
    has_request_limit = not (state.target.local or state.options.no_early_stop)
    while design.choice_count < FAMILY.max_green_list_choice_count:
        if has_request_limit and state.sample_count + design.required_choice_count / line_count > max_sample_count:
            break
        yield from design.run_analysis()
        if not design.fit or design.fit.log_evidence < -FAMILY.green_list_log_threshold:
            break
        if design.fit.log_evidence > FAMILY.green_list_log_threshold:
            is_green_list = scheme.family == "red_green" or is_distinct_green_list(design.fit)
            return build_green_list_scheme(design.fit) if is_green_list else scheme
    return scheme
