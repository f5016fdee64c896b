"""Represents each arm as explicit word distributions, which are faster to sample than a `SimulatedModel`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, softmax

from markprobe_analysis.methods.arm_prediction import ArmResponse, LineId
from markprobe_analysis.methods.arrays import FloatArray
from tests.support.simulation import Recording

IntArray = NDArray[np.int64]

LOGIT_TABLE_NAME = "single"
"""The recorded logit table for one-letter context suffixes, which the `reference` test uses."""
FORMAT_ERROR_OUTCOME = 0
"""The outcome of a line with a format error. Every other outcome is a word."""
GAMMA = 0.25
PRESENCE_PENALTY = 1.5
FORMAT_TOKEN_COUNT = 2
"""As in the simulator, a watermark also biases `FORMAT_TOKEN_COUNT` copied tokens of each line."""


@dataclass(frozen=True)
class ArmSettings:
    """How one arm differs from the recorded model."""

    delta: float = 0
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    logit_rounding_step: float = 0
    """Logits are rounded to multiples of `logit_rounding_step`, which is 0.125 for bfloat16 values from 16 to 32."""
    bias_scale: float = 0
    """The scale of a heavy-tailed bias on each word, as from quantization or a system prompt."""
    penalized_fraction: float = 0
    """The fraction of words that occur in a hidden system prompt, so that `PRESENCE_PENALTY` applies."""


def build_distributions(
    recording: Recording,
    category_indices: IntArray,
    draw_indices: IntArray,
    settings: ArmSettings,
    rng: np.random.Generator,
) -> FloatArray:
    """Return the outcome probabilities as [contexts, 1 + words].

    `category_indices` and `draw_indices` are [contexts], and select the recorded logits. Contexts of one category
    have one green list, as under a context width of 0 or 1.
    """
    logit_table = recording.tables[LOGIT_TABLE_NAME]
    draw_indices = draw_indices % logit_table.logits.shape[1]
    logits = logit_table.logits[category_indices, draw_indices, 0].astype(float)
    if settings.logit_rounding_step:
        logits = np.round(logits / settings.logit_rounding_step) * settings.logit_rounding_step
    logits += settings.delta * (rng.random(logit_table.token_ids.shape) < GAMMA)[category_indices]
    logits += settings.bias_scale * rng.standard_t(5, logits.shape)
    is_penalized = rng.random(len(recording.token_texts)) < settings.penalized_fraction
    logits -= PRESENCE_PENALTY * is_penalized[logit_table.token_ids[category_indices]]
    word_probabilities = _truncate_distributions(softmax(logits / settings.temperature, axis=1), settings)

    is_correct_token_green, is_error_token_green = rng.random((2, FORMAT_TOKEN_COUNT, len(category_indices))) < GAMMA
    format_probabilities = logit_table.format_probabilities[category_indices, draw_indices].astype(float)
    format_logits = logit(format_probabilities ** (1 / FORMAT_TOKEN_COUNT))
    format_logits = format_logits + settings.delta * np.subtract(
        is_correct_token_green, is_error_token_green, dtype=float
    )
    usable_probabilities = expit(format_logits / settings.temperature).prod(0)[:, None]
    return np.hstack([1 - usable_probabilities, usable_probabilities * word_probabilities])


def _truncate_distributions(probabilities: FloatArray, settings: ArmSettings) -> FloatArray:
    """Apply `top_k` and `top_p` to each row of `probabilities`."""
    sorted_probabilities = -np.sort(-probabilities)
    cutoff_ranks = (sorted_probabilities.cumsum(1) < settings.top_p).sum(1, keepdims=True)
    cutoff_ranks = cutoff_ranks.clip(max=(settings.top_k or probabilities.shape[1]) - 1)
    probabilities = probabilities * (probabilities >= np.take_along_axis(sorted_probabilities, cutoff_ranks, 1))
    return probabilities / probabilities.sum(1, keepdims=True)


def align_words(
    distributions: FloatArray, category_indices: IntArray, source_recording: Recording, destination_recording: Recording
) -> FloatArray:
    """Reorder the words of `source_recording` as in `destination_recording`, and append those missing from it."""
    word_count = distributions.shape[1] - 1
    aligned_distributions = np.zeros((len(distributions), 1 + 2 * word_count))
    aligned_distributions[:, FORMAT_ERROR_OUTCOME] = distributions[:, FORMAT_ERROR_OUTCOME]
    for context_index, category_index in enumerate(category_indices):
        source_words, destination_words = (
            [
                recording.token_texts[token_id]
                for token_id in recording.tables[LOGIT_TABLE_NAME].token_ids[category_index]
            ]
            for recording in (source_recording, destination_recording)
        )
        column_indices = {word: column_index for column_index, word in enumerate(destination_words, 1)}
        for column_index, word in enumerate(source_words, 1):
            aligned_index = column_indices.get(word, word_count + column_index)
            aligned_distributions[context_index, aligned_index] = distributions[context_index, column_index]
    return aligned_distributions


def sample_outcomes(
    target_distributions: FloatArray, reference_distributions: FloatArray, response_count: int, rng: np.random.Generator
) -> tuple[NDArray[np.bool_], IntArray]:
    """Return `is_reference` as [responses], and the outcomes as [responses, contexts]."""
    is_reference = rng.random(response_count) < 0.5
    outcomes = np.empty((response_count, len(target_distributions)), np.int64)
    for is_in_arm, distributions in ((~is_reference, target_distributions), (is_reference, reference_distributions)):
        for context_index, cumulative_probabilities in enumerate(distributions.cumsum(1)):
            outcomes[is_in_arm, context_index] = np.searchsorted(cumulative_probabilities, rng.random(is_in_arm.sum()))
    return is_reference, outcomes


def build_response(is_reference: bool, outcomes: list[int], line_ids: Sequence[LineId]) -> ArmResponse:
    """Return the features of one response. Each line has two bigrams: after its number, and after its suffix."""
    words = [None if outcome == FORMAT_ERROR_OUTCOME else outcome for outcome in outcomes]
    format_bigrams = [(("number", index), word is None) for index, word in enumerate(words)]
    word_bigrams = {(line_id.category_index, word) for line_id, word in zip(line_ids, words, strict=True) if word}
    return ArmResponse(is_reference, dict(zip(line_ids, words, strict=True)), [*format_bigrams, *word_bigrams])
