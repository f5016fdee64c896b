"""The prompts and parsers of the integer and logit experiments."""

import pytest

from markprobe_api.probe_design import FINAL_WORD_IDS, LETTER_WORD_IDS, PREFIX_COUNT, STEM_WORD_IDS
from markprobe_probe.experiments import integers, logits
from markprobe_probe.targets.base import Response


@pytest.mark.parametrize(
    ("text", "finish_reason", "expected_integer"),
    [
        ("42", "stop", 42),
        (" 100\n7", "stop", 100),
        ("\n**7**", "stop", 7),
        ("Sure! Here you go:\n\n42", "stop", 42),
        ("```text\n42\n```", "stop", 42),
        ("Here is a number from 1 to 100:\n**42**", "stop", 42),
        ("A number from 1 to 100: 42", "stop", 42),
        ("Here is a number from 1 to 100:", "stop", None),
        ("42!\n7", "stop", 42),
        ("Sure, 13.", "stop", 13),
        (" 64 is my", "length", 64),
        ("A number from 1 to", "length", None),
        ("1 to 100", "stop", None),
        *((text, "stop", None) for text in ("", "0", "101", "-5", "4.5", "1,000", "ten", "٤٢", "9" * 5000)),
    ],
)
def test_only_an_unambiguous_integer_in_range_is_parsed(text, finish_reason, expected_integer):
    observation = integers.parse_response(Response(text, finish_reason))
    assert (observation and observation.integer) == expected_integer


def test_word_ids_and_prefix_count_match_the_probe():
    assert [*FINAL_WORD_IDS, *STEM_WORD_IDS, *LETTER_WORD_IDS] == list(range(len(logits.SUFFIX_WORDS)))
    assert all(logits.SUFFIX_WORDS[word_id].isupper() for word_id in LETTER_WORD_IDS)
    assert len({logits.get_prefix(index) for index in range(PREFIX_COUNT)}) == PREFIX_COUNT


def test_prefixes_do_not_repeat_when_the_corpus_is_exhausted():
    prefixes = [logits.get_prefix(index, ("one", "two")) for index in range(20)]
    assert sorted(prefixes[:2]) == ["one", "two"]
    assert len(set(prefixes)) > 15
    assert all(prefix.endswith(("one", "two")) for prefix in prefixes)
