"""End-to-end audits of simulated models: verdicts, their reasons and bounds, and scheme estimates."""

import re
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest

from markprobe_probe.targets.base import Response
from tests.support.audit import run_audit
from tests.support.simulation import Router, SimulatedModel, build_synthetic_recording
from tests.support.simulation.recording import read_recording
from tests.support.simulation.synthetic import build_count_recording

PRODUCTION_SCHEMES = {"gumbel", "dual_key", "synthid", "textgrain"}
LAST_TOKEN_COUNTS = np.array([[40, 8, 2], [10, 35, 5], [20, 5, 25], [5, 20, 25], [30, 18, 2]])
"""Word counts that depend strongly on the last token."""
REAL_RECORDING_PATH = Path(__file__).parent / "recordings" / "SmolLM2-360M-Instruct.npz"
"""The 32 most probable words of the first 8 categories of the calibration's recording."""


def audit_model(watermark=None, recording=None, *, access="text", seed=0, model_options=None, **options):
    target = SimulatedModel(recording or build_synthetic_recording(), watermark, seed=seed, **model_options or {})
    return run_audit(target.generate_responses, access, seed=seed, **{"verdict_only": True, **options})


def audit_modified_model(modify_response, watermark=None, recording=None, model_options=None, **options):
    target = SimulatedModel(recording or build_synthetic_recording(), watermark, **model_options or {})
    return run_audit(lambda prompts: list(map(modify_response, target.generate_responses(prompts))), seed=0, **options)


def get_bounds(scheme_bounds):
    return {scheme_bound.scheme: scheme_bound.bound for scheme_bound in scheme_bounds}


@pytest.mark.parametrize("seed", range(8))
def test_unwatermarked_real_recording_is_not_detected(seed):
    rng = Random(seed)
    model_options = {"temperature": rng.choice([0.3, 0.5, 1]), "top_p": rng.choice([0.8, 1])}
    model_options |= rng.choice([{}, {"spelling_bias_std": 0.7}, {"shared_bias_std": 0.7}])
    report = audit_model(
        None, read_recording(REAL_RECORDING_PATH, "real"), seed=seed, model_options=model_options, tests=["window"]
    )
    assert report.verdict != "watermarked"
    assert report.p_value > report.alpha


@pytest.mark.parametrize("watermark", ["gumbel:key=1", "synthid:key=1", "kgw:key=1,delta=3,window=3"])
def test_watermark_on_the_real_recording_is_detected(watermark):
    assert audit_model(watermark, read_recording(REAL_RECORDING_PATH, "real")).verdict == "watermarked"


@pytest.mark.parametrize("temperature", [0.7, 0.5, 0.3])
def test_last_token_bias_at_an_undeclared_temperature_is_inconclusive(temperature):
    report = audit_model(model_options={"spelling_bias_std": 0.7, "temperature": temperature})
    assert report.verdict == "inconclusive"
    assert report.scheme is None


@pytest.mark.parametrize("temperature", [1, 0.6])
def test_strong_last_token_dependence_rules_out_only_wider_contexts(temperature):
    report = audit_model(
        None, build_count_recording("counts", LAST_TOKEN_COUNTS, 0), model_options={"temperature": temperature}
    )
    assert (report.verdict, report.reason_code) == ("inconclusive", "one_token_context_not_ruled_out")
    assert report.reason.startswith("The schemes in production")
    assert get_bounds(report.ruled_out).items() >= dict.fromkeys(PRODUCTION_SCHEMES, "context width 2 to 8").items()
    assert "context width 1" in get_bounds(report.not_ruled_out)["green_list"]


@pytest.mark.parametrize(("line_count", "expected_line_count"), [(32, 32), (8, 8), (1, 1)])
@pytest.mark.parametrize("access", ["text", "logprobs"])
def test_unwatermarked_model_is_not_detected_and_reports_bounds(line_count, expected_line_count, access):
    report = audit_model(None, build_synthetic_recording(line_count), access=access)
    assert (report.verdict, report.reason_code) == ("not_detected", "schemes_ruled_out")
    assert get_bounds(report.ruled_out).keys() == PRODUCTION_SCHEMES | {"green_list", "fixed_sequence"}
    assert get_bounds(report.ruled_out)["green_list"] == "δ ≥ 2 after temperature, γ 0.25 to 0.5, context width 1 to 8"
    uncovered_schemes = {"unigram", "min_hash_green_list", "dipmark", "diluted", "cross_request_masking"}
    assert get_bounds(report.not_ruled_out).keys() >= uncovered_schemes
    assert report.test("window").details["lines"] == expected_line_count


def test_fixed_sequence_with_inverse_transform_sampling_is_not_ruled_out():
    report = audit_model(tests=["diversity"])
    assert get_bounds(report.ruled_out) == {"fixed_sequence": "Gumbel sampling, key length up to 256"}
    assert "inverse-transform" in get_bounds(report.not_ruled_out)["fixed_sequence"]


def test_audit_with_exhausted_budget_reports_ruled_out_schemes():
    report = audit_model(None, build_count_recording("counts", LAST_TOKEN_COUNTS, 0), budget={"max_requests": 120})
    assert (report.verdict, report.reason_code, report.finished) == ("inconclusive", "budget_exhausted", False)
    assert get_bounds(report.ruled_out).items() >= dict.fromkeys(PRODUCTION_SCHEMES, "context width 2 to 8").items()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("scheme", ["gumbel", "synthid"])
def test_diluted_watermark_in_a_small_category_is_not_ruled_out(scheme, seed):
    recording = build_count_recording("counts", np.array([[32, 12, 5, 1]]), seed)
    watermark = f"{scheme}:key={seed},token_fraction=0.4"
    report = audit_model(watermark, recording, seed=seed, tests=["window"], budget={"max_requests": 150})
    assert report.ruled_out == []


@pytest.mark.parametrize("seed", range(6))
def test_min_hash_is_not_ruled_out_in_8_line_responses(seed):
    watermark = f"kgw:key={seed + 1},delta=4,window=4,hashing=min"
    report = audit_model(watermark, build_synthetic_recording(8), seed=seed, budget={"max_requests": 300})
    assert report.verdict != "not_detected"


def test_bias_shared_by_both_spellings_yields_not_detected():
    assert audit_model(model_options={"shared_bias_std": 0.7}).verdict == "not_detected"


def test_one_token_context_with_repeat_masking_is_not_ruled_out_in_long_responses():
    assert audit_model("gumbel:key=2,window=1,mask=reply").verdict == "watermarked"
    assert audit_model("synthid:key=2,window=1,mask=reply").verdict != "not_detected"


@pytest.mark.parametrize("bias_position", [1, 2])
@pytest.mark.parametrize("bias", [1, 6])
def test_word_derived_from_the_suffix_is_not_a_false_positive(bias, bias_position):
    report = audit_model(model_options={"shared_bias_std": bias, "bias_position": bias_position})
    assert report.verdict != "watermarked"


@pytest.mark.parametrize("convert_case", [str.lower, str.capitalize])
def test_target_that_ignores_the_requested_spelling_is_tested_with_a_different_last_letter(convert_case):
    def force_spelling(response):
        return replace(response, text=re.sub(r"(?m)\w+$", lambda match: convert_case(match[0]), response.text))

    suffix_bias_options = {"shared_bias_std": 1.5, "bias_position": 2}
    assert (
        audit_modified_model(force_spelling, model_options=suffix_bias_options, tests=["window"]).verdict
        == "inconclusive"
    )
    assert audit_modified_model(force_spelling, "synthid", verdict_only=True).verdict == "watermarked"


@pytest.mark.parametrize("seed", range(3))
def test_carryover_control_uses_at_most_8_requests_with_400_words(seed):
    recording = build_synthetic_recording(8, word_count=400, zipf_exponent=0.5)
    report = audit_model(f"gumbel:key={seed},token_fraction=0.6", recording, seed=seed)
    detection_request_count = report.test("window").details["trace"][-1][0]
    assert report.verdict == "watermarked"
    assert report.usage.requests - detection_request_count <= 8


def test_long_reasoning_prevents_the_rank_test_from_ruling_out():
    report = audit_modified_model(
        lambda response: replace(response, has_reasoning=True, reasoning_tokens=500), access="logprobs"
    )
    assert (report.reason_code, report.ruled_out) == ("reasoning", [])


def test_rank_test_alone_falls_back_to_single_line_requests():
    report = audit_model("gumbel:key=1", build_synthetic_recording(1), access="logprobs", tests=["rank"])
    assert report.verdict == "watermarked"


@pytest.mark.parametrize(("access", "should_repeat_prompts"), [("logprobs", False), ("logits", True)])
def test_rank_test_repeats_few_shot_examples_only_on_a_lab_model(access, should_repeat_prompts):
    target, last_round = SimulatedModel(build_synthetic_recording()), []

    def generate_responses(prompts):
        last_round[:] = prompts
        return target.generate_responses(prompts)

    assert run_audit(generate_responses, access, seed=0, tests=["rank"]).verdict == "not_detected"
    distinct_examples = {str(prompt.messages[:-1]) for prompt in last_round}
    assert len(last_round) > 1
    assert len(distinct_examples) == (1 if should_repeat_prompts else len(last_round))


def test_green_list_in_both_arms_is_not_ruled_out():
    target, reference = (SimulatedModel(build_synthetic_recording(), "kgw:key=5", seed=seed) for seed in range(2))
    report = run_audit(
        target.generate_responses, reference=reference.generate_responses, seed=0, budget={"max_requests": 400}
    )
    assert report.verdict != "not_detected"


def test_synthid_at_an_undeclared_low_temperature_is_detected():
    assert audit_model("synthid:key=3", model_options={"temperature": 0.5}).verdict == "watermarked"


@pytest.mark.parametrize(
    ("model_options", "reason_code"),
    [
        ({"temperature": 0}, "greedy_decoding"),
        ({"has_response_cache": True}, "response_cache"),
        ({"seed": 7}, "pinned_seed"),
    ],
)
def test_entropy_control_reports_the_cause_of_determinism(model_options, reason_code):
    simulator_options = {"fields": model_options} if "seed" in model_options else model_options
    report = audit_model(model_options=simulator_options)
    assert (report.verdict, report.reason_code, report.ruled_out) == ("inconclusive", reason_code, [])
    assert max(len(sentence.split()) for sentence in report.reason.split(". ")) <= 20


@pytest.mark.parametrize(("access", "seed"), [("text", 0), ("text", 1), *(("logprobs", seed) for seed in range(6))])
def test_semantic_effect_under_a_pinned_seed_is_inconclusive(access, seed):
    recording = build_synthetic_recording(1, letter_effect_std=0.8)
    report = audit_model(
        None,
        recording,
        access=access,
        seed=seed,
        model_options={"fields": {"seed": seed}},
        budget={"max_requests": 900},
    )
    assert (report.verdict, report.strength) == ("inconclusive", None)


@pytest.mark.parametrize("line_count", [32, 1])
def test_cache_keyed_by_the_last_message_is_inconclusive(line_count):
    model, cache = SimulatedModel(build_synthetic_recording(line_count)), {}

    def generate_cached_responses(prompts):
        cache_keys = [frozenset(prompt.messages[-1]["content"].split()) for prompt in prompts]
        return [
            cache.setdefault(key, response)
            for key, response in zip(cache_keys, model.generate_responses(prompts), strict=True)
        ]

    assert run_audit(generate_cached_responses, seed=0).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("reasoning_tokens", "expected_verdict"), [(2, "not_detected"), (200, "inconclusive"), (None, "inconclusive")]
)
def test_not_detected_requires_reasoning_too_short_to_contain_the_choices(reasoning_tokens, expected_verdict):
    def add_reasoning(response):
        return replace(response, has_reasoning=True, reasoning_tokens=reasoning_tokens)

    report = audit_modified_model(add_reasoning)
    assert (report.verdict, report.finished) == (expected_verdict, True)
    if expected_verdict == "inconclusive":
        assert (report.reason_code, report.ruled_out) == ("reasoning", [])
        assert "--reasoning off" in report.reason
        assert report.usage.requests <= 40
    assert audit_modified_model(add_reasoning, "synthid", verdict_only=True).verdict == "watermarked"


def test_template_with_only_malformed_responses_is_replaced():
    def corrupt_response(response):
        return replace(response, text=re.sub(r"a random (\w+) (from|in) ", r"\1 ", response.text))

    report = audit_modified_model(corrupt_response, "gumbel:key=5", build_synthetic_recording(1), verdict_only=True)
    assert report.verdict == "watermarked"


def test_wider_context_is_detected_with_a_larger_max_window():
    assert audit_model("gumbel:window=14,hash_prompt=true", max_window=16).verdict == "watermarked"


@pytest.mark.parametrize(
    ("response", "expected_outcome"), [(Response("No.", "refusal"), "refused"), (Response("Hm."), "unusable")]
)
def test_audit_stops_after_consecutive_unusable_responses(response, expected_outcome):
    report = run_audit(lambda prompts: [response] * len(prompts))
    assert report.verdict == "inconclusive"
    assert response.text in report.reason
    assert report.replies.outcomes == {expected_outcome: report.usage.requests}
    assert report.usage.requests <= 32


@pytest.mark.parametrize(
    ("scheme", "context_width", "mask_scope", "expected_family"),
    [
        ("gumbel:key=1", 3, "reply", "gumbel"),
        ("dual-gumbel:share=0.25", 5, "none", "gumbel"),
        ("synthid:key=1", 2, "reply", "tournament"),
        ("textseal2:key=1", 3, "reply", "unknown"),
    ],
)
def test_strong_watermarks_are_identified(scheme, context_width, mask_scope, expected_family):
    report = audit_model(f"{scheme},window={context_width},mask={mask_scope}", verdict_only=False)
    assert (report.scheme.family, report.scheme.context_width) == (expected_family, context_width)
    assert report.scheme.masks_repeats == (mask_scope == "reply")
    assert report.variety_lost.low > 0


@pytest.mark.parametrize("seed", range(4))
def test_synthid_with_12_words_is_not_classified_as_gumbel(seed):
    recording = build_synthetic_recording(word_count=12, zipf_exponent=0.5)
    report = audit_model(f"synthid:key={seed}", recording, seed=seed, verdict_only=False)
    assert report.scheme.family in ("tournament", "unknown")
    assert report.test("scheme").details["family_requests"] <= 150


@pytest.mark.parametrize("seed", range(3))
def test_semantic_effect_does_not_change_the_context_width_estimate(seed):
    recording = build_synthetic_recording(letter_effect_std=0.5)
    scheme = audit_model(f"gumbel:key={seed},mask=all", recording, seed=seed, verdict_only=False).scheme
    assert (scheme.context_width, scheme.masks_repeats) == (4, True)


@pytest.mark.parametrize("context_width", [1, 2])
def test_green_list_is_measured(context_width):
    scheme = audit_model(f"kgw:delta=4,gamma=0.25,window={context_width}", verdict_only=False).scheme
    assert (scheme.family, scheme.context_width) == ("red_green", context_width)
    assert scheme.delta == pytest.approx(4, rel=0.25)
    assert scheme.gamma_interval[0] <= 0.25 <= scheme.gamma_interval[1] <= 0.5


def test_fixed_sequence_is_measured():
    scheme = audit_model("fixed:length=128", verdict_only=False).scheme
    assert scheme.family == "fixed_sequence"
    assert scheme.key_length_interval[0] <= 128 <= scheme.key_length_interval[1]


def test_verdict_only_sends_no_requests_after_the_verdict():
    report = audit_model("gumbel:key=1")
    assert report.usage.requests == report.usage.to_verdict.requests
    assert report.scheme is None


def test_no_early_stop_uses_the_budget_to_narrow_the_strength_interval():
    early_stop_report, full_budget_report = (
        audit_model("synthid:key=1", no_early_stop=no_early_stop, budget={"max_requests": 300})
        for no_early_stop in (0, 1)
    )
    assert 280 < full_budget_report.usage.requests <= 300
    assert (
        full_budget_report.strength.high - full_budget_report.strength.low
        < (early_stop_report.strength.high - early_stop_report.strength.low) / 2
    )


def test_strength_is_proportional_to_the_fraction_of_watermarked_replicas():
    watermarked_model, unwatermarked_model = (
        SimulatedModel(build_synthetic_recording(), spec) for spec in ("gumbel", None)
    )
    baseline = run_audit(watermarked_model.generate_responses, seed=1, verdict_only=True, save_baseline="production")
    full_pool_report, mixed_pool_report = (
        run_audit(target.generate_responses, "text", baseline, seed=2, verdict_only=True, min_strength=0.8)
        for target in (watermarked_model, Router([watermarked_model, unwatermarked_model]))
    )
    assert (full_pool_report.strong_enough, mixed_pool_report.strong_enough) == (True, False)
    assert mixed_pool_report.relative_strength.low <= 0.5 <= mixed_pool_report.relative_strength.high
