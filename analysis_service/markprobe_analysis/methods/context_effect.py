"""The likelihood that a context token affects the choice of a word, as a function of the effect's size.

A *group* is one line of text in which one token, the *level*, is drawn uniformly at random for each choice. The model
is that a level multiplies the probability of each word by an independent gamma variate with mean 1. The variance of
these multipliers is the *effect size*: two choices agree `1 + effect_size` times as often at equal levels as at
different levels.

The likelihood is that of the random levels given the words, so it needs no word probabilities. Each level is predicted
from earlier choices only (prequential likelihood; Dawid, 1984), so its ratio to the uniform probability is a martingale
if the level has no effect.
"""

import numpy as np

from markprobe_analysis.methods.arrays import FloatArray, IndexArray

EFFECT_SIZES = np.array([0, *2.0 ** np.arange(-5, 6)])
"""The effect sizes at which every likelihood is evaluated."""
SHARED_EFFECT_SIZES = np.array([0, 0.25, 1, 4])
"""The grid for the part of an effect that is common to both spellings of a word."""
NORMALIZER_WORD_COUNT = 5
"""The number of most frequent words in the normalizing constant. Other words' multipliers average to 1."""


def compute_log_likelihoods(
    level_indices: IndexArray,
    word_indices: IndexArray,
    level_count: int,
    *,
    start_index: int = 0,
    spelling_indices: IndexArray | None = None,
) -> FloatArray:
    """Return the log-likelihood ratio of each effect size against no effect, for the choices from `start_index`.

    `level_indices`, `word_indices` and `spelling_indices` (0 or 1) have shape [choices], in the order of sampling. The
    result has shape [len(EFFECT_SIZES)]. With `spelling_indices` it has shape [len(EFFECT_SIZES),
    len(SHARED_EFFECT_SIZES)], and the first index is the effect that is independent between the two spellings, such as
    the effect of a hash.

    The expected multiplier is Bühlmann's credibility estimate, which is exact for one spelling.
    """
    shared_effect_sizes = SHARED_EFFECT_SIZES if spelling_indices is not None else np.zeros(1)
    total_effect_sizes = ((1 + EFFECT_SIZES[:, None]) * (1 + shared_effect_sizes) - 1).astype(np.float32)
    shared_effect_sizes = shared_effect_sizes.astype(np.float32)
    strata = spelling_indices if spelling_indices is not None else np.zeros_like(word_indices)
    row_indices = np.arange(len(word_indices) - start_index)

    # counts[i] is the table [spelling, level, word] before choice `start_index + i`.
    counts = np.zeros((len(row_indices) + 1, 2, level_count, word_indices.max() + 1), np.float32)
    np.add.at(counts[0], (strata[:start_index], level_indices[:start_index], word_indices[:start_index]), 1)
    counts[row_indices + 1, strata[start_index:], level_indices[start_index:], word_indices[start_index:]] = 1
    counts = counts.cumsum(0)[:-1]
    # Index 0 of the second axis becomes the spelling of the predicted choice.
    counts = counts[row_indices[:, None], strata[start_index:, None] ^ np.arange(2)]

    word_totals, level_totals = counts.sum(2), counts.sum(3)
    unobserved_word_count = 1 + (word_totals == 1).sum(2, keepdims=True, dtype=np.float32)
    probabilities = word_totals / (word_totals.sum(2, keepdims=True) + unobserved_word_count)
    # Words are numbered by first occurrence, so this pads with words that have no counts and probability 0.
    frequent_word_indices = np.argsort(-word_totals[:, 0], axis=1, kind="stable")[:, :NORMALIZER_WORD_COUNT]
    column_indices = np.concatenate([word_indices[start_index:, None], frequent_word_indices], axis=1)
    probabilities = np.take_along_axis(probabilities, column_indices[:, None], axis=2)
    observed_counts = np.take_along_axis(counts, column_indices[:, None, None], axis=3)[..., None, None]
    expected_counts = (level_totals[..., None] * probabilities[:, :, None])[..., None, None]

    cross_spelling_term = 1 + total_effect_sizes * expected_counts[:, 1]
    same_spelling_weight = total_effect_sizes * cross_spelling_term - shared_effect_sizes**2 * expected_counts[:, 1]
    prior_term = cross_spelling_term - shared_effect_sizes * expected_counts[:, 1]
    multipliers = (
        prior_term + same_spelling_weight * observed_counts[:, 0] + shared_effect_sizes * observed_counts[:, 1]
    ) / (cross_spelling_term + same_spelling_weight * expected_counts[:, 0])
    normalizers = 1 + np.einsum("nw,nlwes->nles", probabilities[:, 0, 1:], multipliers[:, :, 1:] - 1)
    predictions = multipliers[:, :, 0] / normalizers
    likelihood_ratios = predictions[row_indices, level_indices[start_index:]] / predictions.mean(1)
    log_likelihoods = np.log(likelihood_ratios).sum(0, dtype=np.float64)
    return log_likelihoods if spelling_indices is not None else log_likelihoods[:, 0]
