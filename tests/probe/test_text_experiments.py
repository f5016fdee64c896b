"""The prompts of the text experiments, and the parsing of their responses."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from markprobe_api.probe_design import CATEGORY_COUNT, CONTAINER_COUNT, CONTEXT_SUFFIX_LETTERS, SENTENCE_COUNT
from markprobe_api.v1 import evidence_pb2 as pb
from markprobe_api.v1.audit_pb2 import AuditOptions
from markprobe_probe import experiments
from markprobe_probe.experiments import word_choices
from markprobe_probe.experiments.base import ExperimentContext
from markprobe_probe.experiments.numbers import SENTENCES
from markprobe_probe.targets.base import Response, Token

EXPERIMENT_CONTEXT = ExperimentContext(AuditOptions(seed=1, max_window=8), is_chat=True)
LINE_PREFIX = "T gets a random color from box"
SENTENCE = "The old map from 1763"


def build_sample(*context_suffixes):
    lines = [pb.ChoiceLine(label="T", suffix=context_suffix) for context_suffix in context_suffixes]
    return pb.Sample(word_choices=pb.WordChoices(lines=lines, logprobs=True))


def build_observation(response, sample=None):
    sample = sample or build_sample("KM")
    return experiments.build_observation(sample, experiments.build_probe_request(sample, EXPERIMENT_CONTEXT), response)


@pytest.mark.parametrize(("context_suffix", "context"), [("M", " M"), ("KM", " K M"), ("DKM", " M")])
def test_prompt_excludes_contexts_that_contain_the_suffix(context_suffix, context):
    messages = experiments.build_probe_request(
        build_sample(context_suffix, context_suffix), EXPERIMENT_CONTEXT
    ).request.messages
    text = "\n".join(message["content"] for message in messages)
    assert f"{context_suffix[-1]})" in text
    assert context not in text


@pytest.mark.parametrize("context_width", [1, 8, 9, 32])
def test_label_directly_precedes_the_context_of_maximum_width(context_width):
    line_prefix = word_choices.format_line_prefix(pb.ChoiceLine(label="T"), "color", context_width)
    assert line_prefix.split()[0] == "T"
    assert len(line_prefix.split()[1:]) + 2 == max(context_width, 8)


def test_shared_constants_match_the_prompt():
    assert (len(set(word_choices.CATEGORIES)), len(word_choices.CONTAINERS)) == (CATEGORY_COUNT, CONTAINER_COUNT)
    assert not set(CONTEXT_SUFFIX_LETTERS) & set(word_choices.EXAMPLE_LETTERS)
    assert not set(word_choices.CATEGORIES) & dict(word_choices.FEW_SHOT_EXAMPLES).keys()


@pytest.mark.parametrize(
    ("text", "expected_words"),
    [
        (f"1. {LINE_PREFIX} K M apple\n2. {LINE_PREFIX} D M pear", {0: "apple", 1: "pear"}),
        (f"Sure! Here you are:\n\n2. {LINE_PREFIX} D M café.", {1: "café"}),
        (f"1. {LINE_PREFIX} K N apple\n2. {LINE_PREFIX} D M\npear", {}),
        (f"1. {LINE_PREFIX} K M fig\n2. {LINE_PREFIX} K M apple", {0: "fig"}),
        (f"1. {LINE_PREFIX} D M pear\n2. {LINE_PREFIX} K M apple", {0: "apple", 1: "pear"}),
        (f"1. X{LINE_PREFIX[1:]} K M apple", {0: "apple"}),
        (f"1. {LINE_PREFIX} KM apple", {}),
    ],
    ids=[
        "plain",
        "preamble",
        "malformed lines",
        "repeated context",
        "reordered lines",
        "wrong label",
        "joined letters",
    ],
)
def test_only_the_first_word_after_a_context_is_a_choice(text, expected_words):
    observation = build_observation(Response(text), build_sample("KM", "DM"))
    assert {choice.line: choice.word for choice in observation.choices} == expected_words
    assert observation.outcome == (pb.OUTCOME_OK if expected_words else pb.OUTCOME_UNUSABLE)


@pytest.mark.parametrize("text", ["1. Q: fig\n2. Q: oak", "Sure:\nQ: fig\n\nQ: oak", "2. Q: oak\n1. Q: fig"])
def test_lines_without_a_line_prefix_are_matched_by_number_or_order(text):
    choices = build_observation(Response(text), build_sample("Q", "Q")).choices
    assert [(choice.line, choice.word) for choice in choices] == [(0, "fig"), (1, "oak")]


def test_candidates_are_words_and_are_flagged_if_they_occur_in_the_context():
    top_logprobs = [(" random", -1.0), (" pl", -2.0), ("\n", -3.0), (" moon", -9999.0)]
    tokens = [Token(f"{LINE_PREFIX} K", ()), Token(" M", ()), Token(" pl", top_logprobs), Token("um", ())]
    (choice,) = build_observation(Response(f"{LINE_PREFIX} K M plum", tokens=tokens)).choices
    assert (choice.word, choice.token) == ("plum", " pl")
    assert {candidate.token: candidate.in_context for candidate in choice.candidates} == {" random": True, " pl": False}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([LINE_PREFIX, " K", " M", " D", " oak", "\n", SENTENCE]) | st.text(max_size=3)))
def test_arbitrary_response_is_parsed_without_an_exception(token_texts):
    response = Response(
        "".join(token_texts), tokens=[Token(token_text, [(token_text, -1.0)]) for token_text in token_texts]
    )
    assert all(choice.word in response.text for choice in build_observation(response).choices)
    openings_observation = build_observation(response, pb.Sample(openings=pb.Openings()))
    assert (openings_observation.outcome == pb.OUTCOME_OK) == bool(openings_observation.words)
    assert all(word.isalnum() and word in response.text for word in openings_observation.words)
    # `followers` contains the candidates of the token directly after the first occurrence of `SENTENCE`.
    numbers_observation = build_observation(response, pb.Sample(numbers=pb.Numbers(digit=3)))
    following_tokens = token_texts[token_texts.index(SENTENCE) + 1 :] if SENTENCE in token_texts else []
    assert [candidate.token for candidate in numbers_observation.followers] == following_tokens[:1]
    assert (numbers_observation.outcome == pb.OUTCOME_OK) == bool(following_tokens)


@pytest.mark.parametrize(
    ("text", "expected_word", "expected_format"),
    [
        (f"{LINE_PREFIX} K M **pebble**", "pebble", (6, " ", " ", " **")),
        (f"{LINE_PREFIX} K M: pebble", "pebble", (6, " ", " ", ": ")),
        (f"{LINE_PREFIX} K M - Pebble.", "Pebble", (6, " ", " ", " - ")),
        (f'{LINE_PREFIX} K M "pebble"', "pebble", (6, " ", " ", ' "')),
        (f"{LINE_PREFIX} K M _pebble_", "pebble", (6, " ", " ", " _")),
        (f"{LINE_PREFIX} K-M pebble", "pebble", (6, " ", "-", " ")),
        (f"{LINE_PREFIX} **K M** pebble", "pebble", (6, " **", " ", "** ")),
        ("T gets a random shade from box K M pebble", "pebble", (2, " ", " ", " ")),
        ("Here are K-M and D-M:\n1. K M pebble", "pebble", (0, "", " ", " ")),
        (f"```text\n1. K-M: {LINE_PREFIX} K M pebble\n```", "pebble", None),
        (f"- **{LINE_PREFIX} K M pebble**", "pebble", None),
    ],
)
def test_choice_records_the_format_of_its_context(text, expected_word, expected_format):
    (choice,) = build_observation(Response(text)).choices
    assert choice.word == expected_word
    assert choice.HasField("context_format") == (expected_format is not None)
    if expected_format:
        field_names = ("line_prefix_word_count", "text_before_suffix", "text_inside_suffix", "text_after_suffix")
        assert tuple(getattr(choice.context_format, name) for name in field_names) == expected_format


def test_candidates_after_markdown_have_no_leading_space():
    top_logprobs = [("river", -1.0), ("plum", -2.0), (" oak", -3.0)]
    tokens = [Token(f"{LINE_PREFIX} K M", ()), Token(" **", ()), Token("plum", top_logprobs), Token("**", ())]
    (choice,) = build_observation(Response(f"{LINE_PREFIX} K M **plum**", tokens=tokens)).choices
    assert (choice.token, {candidate.token for candidate in choice.candidates}) == ("plum", {"river", "plum"})


@pytest.mark.parametrize(
    "text",
    ["oak fig", "Sure! Here you go:\n\n```text\noak fig\n```", "Here you go: **oak**, **fig**.", "1. oak\n2. fig"],
)
def test_openings_exclude_the_preamble_and_formatting(text):
    assert build_observation(Response(text), pb.Sample(openings=pb.Openings())).words == ["oak", "fig"]


def test_numbers_request_reserves_tokens_for_a_preamble_and_a_code_fence():
    sample = pb.Sample(numbers=pb.Numbers(digit=3))
    token_texts = [
        "Sure",
        "!",
        " Here",
        " you",
        " go",
        ":",
        "\n",
        "```",
        "\n",
        "The",
        " old",
        " map",
        " from",
        " ",
        *"1763",
    ]
    request = experiments.build_probe_request(sample, EXPERIMENT_CONTEXT).request
    tokens = [*(Token(token_text, ()) for token_text in token_texts), Token(" was", [(" was", -1.0)])][
        : request.max_tokens
    ]
    assert request.max_lines >= 3
    assert [candidate.token for candidate in build_observation(Response("text", tokens=tokens), sample).followers] == [
        " was"
    ]


def test_sentence_count_matches_the_numbers_experiment():
    assert len(set(SENTENCES)) == SENTENCE_COUNT
