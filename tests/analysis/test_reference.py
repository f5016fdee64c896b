"""The `reference` test: its statistics, and complete audits of simulated arms."""

import itertools
import math
import re
from dataclasses import replace

import numpy as np
import pytest

from markprobe_analysis.methods.arm_prediction import ArmEProcess, ArmResponse, LineId
from markprobe_analysis.methods.arm_shape import compute_mixture_evidence
from markprobe_analysis.plan.sampling.arm_design import extract_bigrams
from markprobe_api.errors import UsageError
from markprobe_api.results.gate import evaluate_gate
from markprobe_api.results.summary import get_status
from markprobe_probe.targets.base import Response
from tests.support.audit import run_audit
from tests.support.simulation import SimulatedModel, build_synthetic_recording

UNIGRAM_SPEC = "unigram:gamma=0.25,delta=2,key=11"


def create_arm(watermark=None, **sampling_options):
    return SimulatedModel(build_synthetic_recording(), watermark, **sampling_options).generate_responses


def audit_arms(target, reference, *, is_switch, test_names=("reference",)):
    return run_audit(target, reference=reference, is_switch=is_switch, tests=test_names, seed=3, verdict_only=True)


def test_e_value_has_mean_one_over_all_arm_assignments():
    rng = np.random.default_rng(0)
    line_ids = [LineId(index % 2, index // 2) for index in range(5)]
    features = [
        (
            dict(zip(line_ids, rng.choice(["red", "blue", None], 5), strict=True)),
            extract_bigrams(" ".join(rng.choice([*"abc"], 6)), 1),
        )
        for _ in range(7)
    ]
    e_values = []
    for reference_flags in itertools.product([False, True], repeat=len(features)):
        e_process = ArmEProcess()
        for is_reference, (words, bigrams) in zip(reference_flags, features, strict=True):
            e_process.add_response(ArmResponse(is_reference, words, bigrams))
        e_values.append(math.exp(e_process.log_value))
    assert np.mean(e_values) == pytest.approx(1)
    assert max(e_values) > 1.5


def test_bigrams_are_distinct_and_extracted_from_the_first_line_count_lines():
    bigrams = extract_bigrams("a b.\n\na b\nA footer", line_count=2)
    assert bigrams == [("\n", "a"), ("a", "b"), ("b", "."), (".", "\n"), ("b", "\n")]


def test_difference_after_the_choices_is_detected():
    generate_responses = create_arm()

    def append_word_to_lines(prompts):
        return [
            replace(response, text=response.text.replace("\n", " juice\n")) for response in generate_responses(prompts)
        ]

    assert audit_arms(append_word_to_lines, create_arm(), is_switch=True).changed


@pytest.mark.parametrize(("max_line_count", "expected_line_count"), [(8, 8), (1, 1)])
def test_requests_are_multi_line_only_if_an_arm_returns_multi_line_responses(max_line_count, expected_line_count):
    generate_responses, line_counts = SimulatedModel(build_synthetic_recording(max_line_count)).generate_responses, []

    def generate_first_two_lines(prompts):
        line_counts.extend(len(prompt.messages[-1]["content"].splitlines()) for prompt in prompts)
        return [
            replace(response, text="\n".join(response.text.splitlines()[:2]))
            for response in generate_responses(prompts)
        ]

    audit_arms(generate_first_two_lines, generate_first_two_lines, is_switch=True)
    assert line_counts[-1] == expected_line_count


def test_repeated_categories_have_equal_suffixes_in_distinct_two_token_contexts():
    generate_responses, request_texts = create_arm(), []

    def record_requests(prompts):
        request_texts.extend(prompt.messages[-1]["content"] for prompt in prompts)
        return generate_responses(prompts)

    audit_arms(create_arm("gumbel:key=11"), record_requests, is_switch=True)
    lines = re.findall(r"random (\w+) \w+ (\w+) \((\w)\)", request_texts[-1])
    category_suffixes = [(category, suffix) for category, _, suffix in lines]
    assert category_suffixes[:8] == 4 * category_suffixes[:2]
    assert len({(container, suffix) for _, container, suffix in lines}) == len(lines) == 32


def test_difference_outside_the_repeated_categories_is_detected():
    recording = build_synthetic_recording(max_line_count=8)
    generate = SimulatedModel(recording, seed=1).generate_responses

    def replace_eighth_category_word(prompts):
        pattern = r"(?m)(random tree .* )\w+$"
        return [replace(response, text=re.sub(pattern, r"\1oak", response.text)) for response in generate(prompts)]

    assert audit_arms(
        replace_eighth_category_word, SimulatedModel(recording).generate_responses, is_switch=True
    ).changed


@pytest.mark.parametrize(
    ("draw_bias", "expected_sign"),
    [
        pytest.param(lambda rng, logits: 2 * (rng.random(logits.shape) < 0.25), 1, id="green-list"),
        pytest.param(lambda rng, logits: rng.normal(size=logits.shape), -1, id="gaussian"),
        pytest.param(lambda rng, logits: 0.5 * logits, -1, id="temperature"),
        pytest.param(lambda rng, logits: -99 * (logits < logits[:, 3:4]), -1, id="top-k"),
    ],
)
def test_mixture_evidence_is_positive_only_for_a_green_list(draw_bias, expected_sign):
    rng, logits = np.random.default_rng(1), np.tile(-np.log1p(np.arange(12)), (16, 1))
    weights = np.exp(np.stack([logits + draw_bias(rng, logits), logits], axis=-1))
    count_tables = rng.poisson(300 * weights / weights.sum(1, keepdims=True))
    assert expected_sign * compute_mixture_evidence(list(count_tables)) > math.log(1000)


@pytest.mark.parametrize("watermark", [UNIGRAM_SPEC, "kgw:gamma=0.25,delta=1,key=11", "gumbel:key=11"])
def test_switch_detects_a_watermark_in_a_default_audit(watermark):
    report = audit_arms(create_arm(watermark), create_arm(), is_switch=True, test_names=())
    assert (report.verdict, report.changed, report.test("reference").outcome) == ("watermarked", True, "found")
    assert report.p_value <= report.alpha
    assert report.usage.requests < 150


def test_identical_arms_rule_out_weak_green_lists():
    report = audit_arms(create_arm(), create_arm(), is_switch=True)
    assert (report.verdict, report.changed) == ("not_detected", False)
    bounds = {scheme_bound.scheme: scheme_bound.bound[:5] for scheme_bound in report.ruled_out}
    assert bounds == {"green_list": "δ ≥ 1", "unigram": "δ ≥ 1"}


@pytest.mark.parametrize("key", [7, 9])
def test_truncated_single_line_target_with_few_green_words_is_not_ruled_out(key):
    target, reference = (
        SimulatedModel(build_synthetic_recording(1), watermark, seed=key - 1, top_p=0.8, temperature=0.7)
        for watermark in (f"unigram:gamma=0.1,delta=2,key={key}", None)
    )
    options = {"is_switch": True, "tests": ["reference"], "seed": key - 1, "verdict_only": True}
    assert run_audit(target.generate_responses, reference=reference.generate_responses, **options).ruled_out == []


def test_blind_tests_detect_the_watermark_if_the_switch_has_no_effect():
    report = audit_arms(create_arm("gumbel:key=11"), create_arm("gumbel:key=11"), is_switch=True, test_names=())
    assert (report.verdict, report.test("reference").outcome) == ("watermarked", "unsure")
    assert report.usage.requests < 100


def test_greedy_decoding_in_both_arms_is_inconclusive():
    report = audit_arms(create_arm(temperature=0), create_arm(temperature=0), is_switch=True)
    assert (report.verdict, report.reason_code) == ("inconclusive", "low_entropy")


def test_mixture_evidence_identifies_a_green_list_between_two_endpoints():
    report = audit_arms(create_arm(UNIGRAM_SPEC), create_arm(), is_switch=False)
    assert (report.verdict, report.scheme.family) == ("watermarked", "red_green")
    assert report.p_value <= report.alpha


@pytest.mark.parametrize("sampling_options", [{"temperature": 0.5}, {"top_k": 3}, {"spelling_bias_std": 1}])
def test_difference_without_a_green_list_mixture_has_status_changed_and_inconclusive_gates(sampling_options):
    report = audit_arms(create_arm(), create_arm(**sampling_options), is_switch=False)
    assert (report.verdict, report.changed, get_status(report)) == ("inconclusive", True, "changed")
    assert report.p_value > report.alpha
    assert {evaluate_gate(report, expectation) for expectation in (None, "watermarked", "unmarked")} == {"inconclusive"}


def test_switch_that_returns_a_different_model_name_has_status_changed():
    generate_responses = create_arm(temperature=0.5)

    def generate_with_different_model_name(prompts):
        return [replace(response, model="other") for response in generate_responses(prompts)]

    assert get_status(audit_arms(create_arm(), generate_with_different_model_name, is_switch=True)) == "changed"


def test_switch_is_detected_if_the_watermarked_arm_can_only_generate_single_lines():
    target = SimulatedModel(build_synthetic_recording(max_line_count=1), UNIGRAM_SPEC)
    report = audit_arms(target.generate_responses, create_arm(), is_switch=True)
    assert report.verdict == "watermarked"
    assert report.usage.requests <= 60


def test_switch_that_returns_an_error_message_has_status_changed():
    report = audit_arms(create_arm(), lambda prompts: [Response("Opt-out is disabled.")] * len(prompts), is_switch=True)
    assert get_status(report) == "changed"


def test_failed_requests_are_retried_on_the_same_arm():
    generate_responses, failed_messages, retried_messages = create_arm(), [], []

    def fail_first_attempt(prompts):
        if prompts[0].messages in failed_messages:
            retried_messages.extend(prompt.messages for prompt in prompts)
            return generate_responses(prompts)
        failed_messages.extend(prompt.messages for prompt in prompts)
        return [None] * len(prompts)

    assert audit_arms(create_arm(), fail_first_attempt, is_switch=True).verdict == "not_detected"
    assert retried_messages == failed_messages != []


def test_reference_test_requires_a_reference():
    with pytest.raises(UsageError, match="requires a reference"):
        run_audit(create_arm(), tests=["reference"])


def run_modified_comparison(modify_response):
    def create_modified_arm(seed):
        model = SimulatedModel(build_synthetic_recording(), seed=seed)
        return lambda prompts: list(map(modify_response, model.generate_responses(prompts)))

    return run_audit(create_modified_arm(0), reference=create_modified_arm(1), seed=0, tests=["reference"])


def test_long_reasoning_prevents_ruling_out():
    report = run_modified_comparison(lambda response: replace(response, has_reasoning=True, reasoning_tokens=500))
    assert (report.reason_code, report.ruled_out) == ("reasoning", [])


def test_choice_after_an_incorrect_label_is_counted():
    def corrupt_labels(response):
        return replace(response, text=re.sub(r"(?m)^(\d*[13579]\. )[A-Z]", r"\1A", response.text))

    report = run_modified_comparison(corrupt_labels)
    details = report.test("reference").details
    assert details["target_choices"] + details["reference_choices"] > 0.95 * report.usage.choices
