"""Synthetic recordings, which require no model weights."""

import csv
import itertools
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from markprobe_api.probe_design import CATEGORY_COUNT
from tests.support.simulation.recording import DESIGNS, LogitTable, Recording

SYLLABLES = [consonant + vowel for consonant in "bcdfglmprstw" for vowel in "aeiou"]
NOUNS = ["".join(syllables) for syllables in itertools.product(SYLLABLES, repeat=2)][::2]
TOKEN_TEXTS = [*(f" {noun}" for noun in NOUNS), *(f" {noun.capitalize()}" for noun in NOUNS)]
LETTER_COUNT = 12
DRAW_COUNT = 16


@cache
def build_synthetic_recording(
    max_line_count: int = 32,
    letter_effect_std: float = 0.15,
    seed: int = 0,
    word_count: int = 32,
    zipf_exponent: float = 1.2,
) -> Recording:
    """Return a recording in which every line is well-formed, with Zipf-distributed words in each category.

    A letter adds Gaussian noise with standard deviation `letter_effect_std` to each logit. The remaining prompt adds
    noise with standard deviation 0.4.
    """
    rng = np.random.default_rng(seed)

    def build_table(word_count, zipf_exponent, token_ids=None):
        logits = 10 - zipf_exponent * np.log1p(np.arange(word_count))
        logits = logits + letter_effect_std * rng.normal(size=(CATEGORY_COUNT, 1, LETTER_COUNT, word_count))
        logits = logits + 0.4 * rng.normal(size=(CATEGORY_COUNT, DRAW_COUNT, 1, word_count))
        token_ids = _draw_token_ids(rng, word_count) if token_ids is None else token_ids
        return LogitTable(logits.astype("f4"), token_ids, np.ones(logits.shape[:2], "f4"))

    token_ids = _draw_token_ids(rng, word_count)
    tables = {
        design: build_table(word_count, zipf_exponent, token_ids + len(NOUNS) * (design == "capitalized"))
        for design in DESIGNS
    }
    tables["capitalized pair"] = tables["pair"]._replace(token_ids=token_ids + len(NOUNS))
    return Recording("synthetic", max_line_count, TOKEN_TEXTS, tables, build_table(128, 0.7))


def read_word_counts(path: Path) -> dict[str, np.ndarray]:
    """Return each model's rows of counts, from the CSV file `path` (columns: model, two labels, word counts)."""
    rows_by_model: dict[str, list[list[int]]] = {}
    with path.open(newline="") as file:
        for model, _, _, *counts in itertools.islice(csv.reader(file), 1, None):
            rows_by_model.setdefault(model, []).append([int(count) for count in counts])
    return {model: np.array(counts) for model, counts in rows_by_model.items()}


def build_count_recording(name: str, word_counts: np.ndarray, seed: int) -> Recording:
    """Return a recording in which each last token and spelling draws an independent row of `word_counts`.

    A choice depends on no other variable, so no control explains the last token's effect: the worst-case null model.
    """
    rng = np.random.default_rng(seed)
    token_ids, tables = _draw_token_ids(rng, word_counts.shape[1]), {}
    for design in DESIGNS:
        row_indices = rng.integers(len(word_counts), size=(CATEGORY_COUNT, 1, 1 if design == "pair" else LETTER_COUNT))
        logits = np.log(word_counts + 1e-9)[np.broadcast_to(row_indices, (CATEGORY_COUNT, 1, LETTER_COUNT))].astype(
            "f4"
        )
        design_token_ids = token_ids + len(NOUNS) * (design == "capitalized")
        tables[design] = LogitTable(logits, design_token_ids, np.ones(logits.shape[:2], "f4"))
    tables["capitalized pair"] = tables["pair"]._replace(token_ids=token_ids + len(NOUNS))
    # `word_counts` does not cover unconstrained word lists, so their table remains synthetic.
    return replace(build_synthetic_recording(), name=name, tables=tables)


def _draw_token_ids(rng: np.random.Generator, word_count: int) -> np.ndarray:
    return np.array([rng.choice(len(NOUNS), word_count, replace=False) for _ in range(CATEGORY_COUNT)])
