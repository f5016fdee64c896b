"""A two-sample test by betting: each response's arm is predicted from its text and from earlier responses.

Each request is sent to the target or to the reference with probability 1/2. Under the null hypothesis both arms have
the same response distribution, so the arm is independent of the responses, and `2 * P(true arm)` has conditional mean 1
for any predictor. The product of these factors is a martingale (Shekhar and Ramdas, 2023), so the predictors and their
constants affect only the power.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from scipy.special import log_expit

from markprobe_analysis.methods.arrays import FloatArray

Context = TypeVar("Context", bound=Hashable)
Feature = tuple[Hashable, Hashable]
"""A context and the outcome that followed it."""

DELTAS = (2, 1)
PRIOR_COUNTS = np.array([0.5, 2.5, 8])
"""An arm multiplies each outcome's probability by a gamma variate with a shape from `PRIOR_COUNTS`.

The log-ratio of the arms then has a variance of about 2 / shape. The shapes match a sampling watermark, and green
lists with each of `DELTAS`.
"""
COUNT_DISCOUNT = 0.5
"""`COUNT_DISCOUNT` is subtracted from each count, which reserves probability mass for unobserved outcomes."""
SCORE_WEIGHTS = np.array(
    [
        (1, 0, 0, 0, 0, 0),
        (0.55, 0.45, 0.7, 0.15, 0.3, 0.05),
        (0.55, 0.1, 0.7, 0, 0.3, 0.1),
        (0.3, 0.1, 0, 0, 0, 0.6),
    ]
)
"""Each row weights the log-odds from the feature lists of `ArmResponse.extract_features`.

Row 0 uses only the words. The other weights are below 1 because the scores are correlated, and so are the
lines of a response.
"""
MIXTURE_WEIGHTS = np.outer([1, 10, 4, 1], [1, 5, 2]) / 128
"""The initial value of each martingale, as [len(SCORE_WEIGHTS), len(PRIOR_COUNTS)]. They sum to 1."""


class LineId(NamedTuple):
    """Identifies a line. Lines of one category end in the same token, and differ in the tokens before it."""

    category_index: int
    repetition_index: int = 0


class ArmResponse(NamedTuple):
    """The features of one response, and its arm."""

    is_reference: bool
    words_by_line: Mapping[LineId, Hashable | None]
    """The choice in each requested line, or None if the line is unusable."""
    bigrams: Sequence[Feature]
    """Pairs of adjacent tokens from the whole text. A green list of context width 0 or 1 biases each consistently."""

    def extract_features(self) -> tuple[Sequence[Feature], ...]:
        """Return one feature list for each column of `SCORE_WEIGHTS`.

        A shorter watermark context biases more lines identically, so words and format errors are also pooled.
        """
        choices = [(line_id, word) for line_id, word in self.words_by_line.items() if word is not None]
        format_errors = [(line_id, word is None) for line_id, word in self.words_by_line.items()]
        return (
            choices,
            format_errors,
            list(dict.fromkeys((line_id.category_index, word) for line_id, word in choices)),
            [(None, is_error) for _, is_error in format_errors],
            list(dict.fromkeys((None, token) for _, token in self.bigrams)),
            self.bigrams,
        )


class ArmEProcess:
    """A mixture of betting martingales. `log_value` and `max_log_value` are natural logarithms."""

    def __init__(self) -> None:
        self._predictor = _ArmPredictor[tuple[int, Hashable]]()
        self._log_products = np.zeros(MIXTURE_WEIGHTS.shape)
        self.log_value = self.max_log_value = 0.0

    @property
    def log_equivalence_factors(self) -> dict[int, float]:
        """The log Bayes factors of equal arms against a green list, by δ. Their error rates are calibrated."""
        return dict(zip(DELTAS, (-self._log_products[0, 1:]).tolist(), strict=True))

    def add_response(self, response: ArmResponse) -> None:
        """Bet on the arm of `response`, and then train the predictor on its features."""
        features = [
            ((list_index, context), outcome)
            for list_index, feature_list in enumerate(response.extract_features())
            for context, outcome in feature_list
        ]
        contexts, log_odds = self._predictor.predict_log_odds(features)
        self._predictor.add_features(features, response.is_reference)
        context_weights = SCORE_WEIGHTS[:, [list_index for list_index, _ in contexts]]
        true_arm_log_odds = context_weights @ log_odds * (-1 if response.is_reference else 1)
        self._log_products += np.log(2) + log_expit(true_arm_log_odds)
        self.log_value = float(np.logaddexp.reduce(self._log_products + np.log(MIXTURE_WEIGHTS), axis=None))
        self.max_log_value = max(self.max_log_value, self.log_value)


class _ArmPredictor(Generic[Context]):
    """A naive Bayes classifier that shrinks each arm's outcome distribution towards that of both arms."""

    def __init__(self) -> None:
        self._row_index_by_feature: dict[Feature, int] = {}
        self._row_indices_by_context: dict[Hashable, list[int]] = defaultdict(list)
        self._feature_counts = np.zeros((1, 2))
        """The feature counts, with shape [rows, arms]. Unused rows are preallocated."""

    def predict_log_odds(self, features: Sequence[tuple[Context, Hashable]]) -> tuple[list[Context], FloatArray]:
        """Return the contexts of `features`, and the target's log-odds from each as [contexts, len(PRIOR_COUNTS)]."""
        # A context with no earlier outcome has equal likelihoods in both arms.
        context_counts = Counter(context for context, _ in features if context in self._row_indices_by_context)
        if not context_counts:
            return [], np.zeros((0, len(PRIOR_COUNTS)))
        # `row_indices` has one segment for each context, with all of its earlier outcomes.
        row_indices = [row_index for context in context_counts for row_index in self._row_indices_by_context[context]]
        segment_lengths = np.array([len(self._row_indices_by_context[context]) for context in context_counts])
        segment_starts = segment_lengths.cumsum() - segment_lengths
        feature_counts, prior_counts = self._feature_counts[row_indices], PRIOR_COUNTS[:, None, None]
        outcome_totals = feature_counts.sum(1, keepdims=True)
        arm_totals = np.add.reduceat(feature_counts, segment_starts).repeat(segment_lengths, axis=0)
        context_totals = arm_totals.sum(1, keepdims=True)
        multipliers = (feature_counts + prior_counts) / (arm_totals / context_totals * outcome_totals + prior_counts)
        # Rare outcomes are shrunk more than frequent ones, so unnormalized scores are biased towards low entropy.
        probabilities = (outcome_totals - COUNT_DISCOUNT) / context_totals
        normalizers = 1 + np.add.reduceat((multipliers - 1) * probabilities, segment_starts, axis=1)
        observed_counts = Counter(map(self._row_index_by_feature.get, features))
        row_weights = np.array([observed_counts.get(row_index, 0) for row_index in row_indices])[:, None]
        log_likelihoods = np.add.reduceat(row_weights * np.log(multipliers), segment_starts, axis=1)
        log_likelihoods -= np.array(list(context_counts.values()))[:, None] * np.log(normalizers)
        return list(context_counts), (log_likelihoods[..., 0] - log_likelihoods[..., 1]).T

    def add_features(self, features: Sequence[Feature], is_reference: bool) -> None:
        """Increment the count of each of `features` in the arm that `is_reference` selects."""
        for feature in features:
            if feature not in self._row_index_by_feature:
                if len(self._row_index_by_feature) == len(self._feature_counts):
                    self._feature_counts = np.vstack([self._feature_counts, np.zeros_like(self._feature_counts)])
                self._row_indices_by_context[feature[0]].append(len(self._row_index_by_feature))
                self._row_index_by_feature[feature] = len(self._row_index_by_feature)
            self._feature_counts[self._row_index_by_feature[feature], int(is_reference)] += 1
