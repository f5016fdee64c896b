"""Verdicts on targets whose responses use the formatting of real chat models."""

import re
from dataclasses import replace
from random import Random

import pytest

from markprobe_probe.experiments import numbers, openings, word_choices
from markprobe_probe.targets.base import Response, Token
from tests.support.audit import run_audit
from tests.support.simulation import SimulatedModel, build_synthetic_recording

CHOICE_LINE_REGEX = re.compile(r"^(\d+\. )?(.* a random \w+ \w+ \w+ )((?:[A-Z] )*[A-Z]) (\w+)$", re.MULTILINE)
WORD_FORMATS = (" {}", " **{}**", ": {}", " - {}", ' "{}"', " `{}`", " {}.", ", {}")
RESPONSE_TEMPLATES = ("{}", "Sure! Here you go:\n\n{}", "```text\n{}\n```", "Of course:\n```\n{}\n```\nAnything else?")


def format_response(
    text,
    word_format=" {}",
    response_template="{}",
    *,
    is_capitalized=False,
    is_line_prefix_omitted=False,
    is_hyphenated=False,
):
    def format_line(match):
        line_number, line_prefix, suffix, word = match.groups("")
        suffix = suffix.replace(" ", "-") if is_hyphenated else suffix
        word = word_format.format(word.capitalize() if is_capitalized else word)
        return f"{line_number}{'' if is_line_prefix_omitted else line_prefix}{suffix}{word}"

    return response_template.format(CHOICE_LINE_REGEX.sub(format_line, text))


def audit_formatted_target(watermark, get_style, seed=0, *, applies_format_instruction=False, **options):
    """Audit a target that formats each response with `get_style()`, and truncates it at `max_tokens`.

    With `applies_format_instruction`, the target omits inline markup if the prompt contains `FORMAT_INSTRUCTION`.
    """
    model = SimulatedModel(build_synthetic_recording(), watermark)

    def generate_responses(prompts):
        responses = []
        for prompt, response in zip(prompts, model.generate_responses(prompts), strict=True):
            style = get_style()
            if applies_format_instruction and word_choices.FORMAT_INSTRUCTION in prompt.messages[0]["content"]:
                style = {name: style[name] for name in ("response_template", "is_capitalized")}
            tokens = re.findall(r" ?\w+| ?[^\w\s]+|\s", format_response(response.text, **style))
            responses.append(replace(response, text="".join(tokens[: prompt.max_tokens])))
        return responses

    return run_audit(generate_responses, seed=seed, **{"verdict_only": True, **options})


def draw_style(rng):
    flags = {name: rng.random() < 0.4 for name in ("is_capitalized", "is_line_prefix_omitted", "is_hyphenated")}
    return {"word_format": rng.choice(WORD_FORMATS), "response_template": rng.choice(RESPONSE_TEMPLATES), **flags}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("style_change_probability", [0, 0.25])
def test_random_format_combinations_do_not_change_the_verdicts(seed, style_change_probability):
    rng = Random(f"formats/{seed}/{style_change_probability}")
    style = draw_style(rng)

    def get_style():
        return draw_style(rng) if rng.random() < style_change_probability else style

    for applies_format_instruction in (False, True):
        report = audit_formatted_target(
            f"gumbel:key={seed}", get_style, seed, applies_format_instruction=applies_format_instruction
        )
        assert report.verdict == "watermarked"
    assert audit_formatted_target(None, get_style, seed, applies_format_instruction=True).verdict == "not_detected"


@pytest.mark.parametrize("response_template", RESPONSE_TEMPLATES)
def test_text_around_the_lines_is_parsed_without_a_format_instruction(response_template):
    style = {"response_template": response_template, "word_format": " {}.", "is_capitalized": True}
    assert audit_formatted_target(None, lambda: style).verdict == "not_detected"


class SeparatorHashingModel(SimulatedModel):
    """Appends a separator to the context of each word, so that the watermark hashes the separator."""

    def format_context(self, line_prefix, suffix):
        return f"{super().format_context(line_prefix, suffix)}:"


def test_watermark_that_hashes_the_separator_is_detected_with_no_width_estimate():
    report = run_audit(
        SeparatorHashingModel(build_synthetic_recording(), "gumbel:key=3,window=4").generate_responses, seed=0
    )
    assert (report.verdict, report.scheme.context_width) == ("watermarked", None)


def test_one_token_green_list_after_a_separator_is_not_ruled_out():
    report = run_audit(
        SeparatorHashingModel(build_synthetic_recording(), "kgw:delta=2,window=1").generate_responses, seed=0
    )
    assert (report.verdict, report.reason_code) == ("inconclusive", "context_not_covered")
    assert report.reason.startswith("The schemes in production")
    assert {scheme_bound.scheme: scheme_bound.bound for scheme_bound in report.ruled_out}["green_list"].endswith(
        "context width 2 to 8"
    )


@pytest.mark.parametrize("word_format", [" {}", ':**"{}"**'])
def test_widths_that_include_an_omitted_line_prefix_are_not_ruled_out(word_format):
    report = audit_formatted_target(None, lambda: {"is_line_prefix_omitted": True, "word_format": word_format})
    assert (report.verdict, report.reason_code) == ("inconclusive", "context_not_covered")
    assert "production" not in report.reason
    assert not any("to 8" in scheme_bound.bound for scheme_bound in report.ruled_out)


def test_format_that_depends_on_the_suffix_is_not_detected_as_a_watermark():
    """Each letter has a distinct separator, and each separator determines the next word."""
    model = SimulatedModel(build_synthetic_recording())

    def format_line(match):
        letter_index = ord(match[3][0]) - ord("A")
        separator = " " + "*_`~^+"[letter_index % 6] + "*_`~^+"[letter_index // 6]
        return f"{match[1] or ''}{match[2]}{match[3]}{separator}oo{chr(ord('a') + letter_index)}"

    def generate_responses(prompts):
        return [
            replace(response, text=CHOICE_LINE_REGEX.sub(format_line, response.text))
            for response in model.generate_responses(prompts)
        ]

    for seed in range(2):
        report = run_audit(generate_responses, seed=seed, tests=["window"], max_window=4)
        assert report.verdict == "inconclusive"
        assert report.p_value > report.alpha


def test_green_list_is_not_ruled_out_when_the_target_ignores_the_requested_case():
    """Both spellings then have identical tokens, so a contrast between them would cancel the watermark."""
    model = SimulatedModel(build_synthetic_recording(), "kgw:delta=3,key=1")

    def generate_responses(prompts):
        for index, prompt in enumerate(prompts):
            instruction, example, *remaining_messages = prompt.messages
            example = {**example, "content": format_response(example["content"], is_capitalized=True)}
            prompts[index] = replace(prompt, messages=[instruction, example, *remaining_messages])
        return model.generate_responses(prompts)

    assert run_audit(generate_responses, seed=0, tests=["window"], verdict_only=True).verdict != "not_detected"


@pytest.mark.parametrize(
    ("test_name", "expected_text"),
    [("window", " a random "), ("diversity", "at least 7 distinct words"), ("rng-divergence", '"58"')],
)
def test_unusable_responses_are_reported_with_expected_and_actual_text(test_name, expected_text):
    report = run_audit(lambda prompts: [Response("Closed today.")] * len(prompts), seed=0, tests=[test_name])
    assert expected_text in report.reason
    assert '"Closed today."' in report.reason
    assert "greedy" not in report.reason


def test_greedy_decoding_is_reported_only_when_responses_repeat():
    rng, words = Random(0), openings.EXAMPLE_RESPONSE.split()
    repeated_report, shuffled_report = (
        run_audit(lambda prompts: [Response(" ".join(draw_words())) for _ in prompts], seed=0, tests=["diversity"])  # noqa: B023
        for draw_words in (lambda: words, lambda: rng.sample(words, 10))
    )
    assert ("greedy" in repeated_report.reason, "greedy" in shuffled_report.reason) == (True, False)


def test_step_test_sends_each_prompt_once():
    model, sentences, rng = SimulatedModel(build_synthetic_recording()), [], Random(0)

    def generate_responses(prompts):
        if numbers.INSTRUCTION not in prompts[0].messages[0]["content"]:
            return model.generate_responses(prompts)
        sentences.extend(prompt.messages[-1]["content"] for prompt in prompts)
        # All candidate tokens are distinct, so the e-process is not updated and the test does not stop early.
        return [
            Response("text", tokens=[Token(sentence, ()), Token(" a", [(f" {rng.random()}", -1.0) for _ in range(20)])])
            for sentence in sentences[-len(prompts) :]
        ]

    run_audit(generate_responses, "logprobs", seed=0, tests=["rank"])
    assert len(sentences) == len(set(sentences)) == 60


def test_rank_is_inconclusive_with_too_few_log_probabilities():
    model, logprob_flags = SimulatedModel(build_synthetic_recording()), iter([True])

    def generate_responses(prompts):
        return [
            response if next(logprob_flags, False) else replace(response, tokens=())
            for response in model.generate_responses(prompts)
        ]

    assert run_audit(generate_responses, "logprobs", seed=0, tests=["rank"]).verdict == "inconclusive"
