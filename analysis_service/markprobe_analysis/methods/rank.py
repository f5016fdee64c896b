"""A test of whether choices violate the order of the reported probabilities in a context-dependent way.

The null hypothesis is only that a token is never more probable than one with a strictly higher reported probability,
which temperature, top-k, top-p and min-p all satisfy. Against it, the log-optimal e-value for a forecast q is q divided
by its isotonic regression, which is its reverse information projection (Grünwald, de Heide and Koolen, 2024).
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression

from markprobe_analysis.methods.betting import EProcess


@dataclass(frozen=True)
class RankParameters:
    """The betting strategy. These values affect power, never the false positive rate."""

    bet_fraction: float = 0.95
    """`bet_fraction` is below 1, so that one unexpected token cannot reduce the e-process to 0."""
    max_control_log_value: float = math.log(1000)
    """At `max_control_log_value`, a control rejects the null hypothesis for a cause other than a watermark."""
    prior_count: float = 1.5
    """The weight of the reported probabilities in the forecast that choices repeat within a context."""
    green_ratio: float = 2.85
    red_ratio: float = 0.385
    """The factors by which a green list with γ = 0.25 and δ = 2 changes a token's probability."""
    control_token_count: int = 12
    """A control bets on the `control_token_count` most frequent tokens, in addition to the reported tokens."""
    min_logprob: float = -30


PARAMETERS = RankParameters()

CountLookup = Callable[[str], tuple[float, float]]
"""Returns a token's observed count, and its expected count under the reported probabilities."""
LogprobLookup = Callable[[Collection[str]], dict[str, float]]
"""Returns the reported log-probabilities, extended to the given tokens."""


def _forecast_repetition_ratio(probability: float, observed_count: float, expected_count: float) -> float:
    """Return the probability ratio if choices repeat within a context, as under Gumbel and SynthID."""
    pseudo_count = PARAMETERS.prior_count * probability
    return (observed_count + pseudo_count) / (expected_count + pseudo_count)


def _forecast_green_list_ratio(probability: float, observed_count: float, expected_count: float) -> float:
    """Return the posterior mean probability ratio under a green list with γ = 0.25 and δ = 2."""
    green_ratio, red_ratio = PARAMETERS.green_ratio, PARAMETERS.red_ratio
    log_odds = 2 * observed_count - (green_ratio - red_ratio) * expected_count - math.log(3)
    return red_ratio + (green_ratio - red_ratio) * (1 + math.tanh(log_odds / 2)) / 2


FORECAST_FUNCTIONS = (_forecast_repetition_ratio, _forecast_green_list_ratio)


def compute_order_e_value(logprobs: Mapping[str, float], forecast: Mapping[str, float], token: str) -> float:
    """Return the e-value of `token` under `forecast`, a positive weight for each key of `logprobs`.

    Its mean is at most 1 for any sampler that preserves the order of `logprobs`; see the module's docstring.
    """
    # A sampler may break ties arbitrarily, so they are ordered in the way that is least favorable to the bet.
    sorted_tokens = sorted(forecast, key=lambda candidate: (-logprobs[candidate], -forecast[candidate]))
    projection = isotonic_regression(np.array([forecast[candidate] for candidate in sorted_tokens]), increasing=False).x
    return forecast[token] / float(projection[sorted_tokens.index(token)])


class _TokenHistory:
    """Observed and expected token counts."""

    def __init__(self) -> None:
        self.observed_counts: Counter[str] = Counter()
        self.expected_counts: dict[str, float] = defaultdict(float)

    def add_choice(self, logprobs: Mapping[str, float], token: str) -> None:
        self.observed_counts[token] += 1
        for candidate, logprob in logprobs.items():
            self.expected_counts[candidate] += math.exp(logprob)

    def get_counts(self, token: str) -> tuple[float, float]:
        return self.observed_counts[token], self.expected_counts[token]


class _ControlProcess:
    """An e-process that bets on the history of all other contexts. A hash of the context cannot increase it."""

    def __init__(self) -> None:
        self.e_process = EProcess(len(FORECAST_FUNCTIONS))
        self._scope_histories: dict[Hashable, _TokenHistory] = defaultdict(_TokenHistory)
        self._context_histories: dict[Hashable, _TokenHistory] = defaultdict(_TokenHistory)

    def observe_choice(self, scope: Hashable, context: Hashable, get_logprobs: LogprobLookup, token: str) -> None:
        """Add one choice. Its history is limited to choices with the same `scope`."""
        scope_history, context_history = self._scope_histories[scope], self._context_histories[scope, context]

        def get_other_context_counts(candidate: str) -> tuple[float, float]:
            observed_count, expected_count = scope_history.get_counts(candidate)
            context_observed_count, context_expected_count = context_history.get_counts(candidate)
            return observed_count - context_observed_count, max(expected_count - context_expected_count, 0)

        top_token_counts = scope_history.observed_counts.most_common(PARAMETERS.control_token_count)
        frequent_tokens = [
            candidate for candidate, count in top_token_counts if count > context_history.observed_counts[candidate]
        ]
        _update_e_process(self.e_process, get_logprobs(frequent_tokens), get_other_context_counts, token)
        for history in (scope_history, context_history):
            history.add_choice(get_logprobs([token]), token)


class RankProcess:
    """Bets on the choice history of each context, relative to two controls.

    Logit bias and grammars violate the order equally in every context, and a pinned seed does so in every context on
    one line. The controls bet on these. `log_value` is the uncontrolled e-process divided by the larger control (or
    by 1), so Ville's inequality still applies. It is constant once a control reaches `max_control_log_value`.
    """

    def __init__(self) -> None:
        self.uncontrolled_process = EProcess(len(FORECAST_FUNCTIONS))
        self.log_value = self.max_log_value = 0.0
        self.choice_count = 0
        self.ranked_choice_count = 0
        """The number of choices for which at least two tokens had a rank."""
        self.top_choice_count = 0
        """The number of choices of a token with the highest reported probability."""
        self._histories: dict[Hashable, _TokenHistory] = defaultdict(_TokenHistory)
        self._global_control, self._line_control = _ControlProcess(), _ControlProcess()

    @property
    def max_control_log_value(self) -> float:
        """The largest log value that either control has reached."""
        return max(self._global_control.e_process.max_log_value, self._line_control.e_process.max_log_value)

    @property
    def is_confounded(self) -> bool:
        """Whether the order is violated independently of the context."""
        return self.max_control_log_value >= PARAMETERS.max_control_log_value

    def observe_choice(
        self,
        context: Hashable,
        line_index: int,
        logprobs: Mapping[str, float],
        token: str,
        penalized_tokens: Collection[str],
    ) -> None:
        """Add one choice. `penalized_tokens`, which a repetition penalty may have reordered, have no rank."""
        self.choice_count += 1
        self.top_choice_count += logprobs.get(token) == max(logprobs.values())
        if token in penalized_tokens:
            return
        history, min_logprob = self._histories[context], min(logprobs.values())

        def get_logprobs(extra_tokens: Collection[str]) -> dict[str, float]:
            # A token that is not reported is at most as probable as the least probable reported token.
            candidates = (candidate for candidate in (*logprobs, *extra_tokens) if candidate not in penalized_tokens)
            return {candidate: logprobs.get(candidate, min_logprob) for candidate in candidates}

        ranked_logprobs = get_logprobs(history.observed_counts)
        self.ranked_choice_count += len(ranked_logprobs) > 1
        _update_e_process(self.uncontrolled_process, ranked_logprobs, history.get_counts, token)
        history.add_choice(get_logprobs([token]), token)
        self._global_control.observe_choice(None, context, get_logprobs, token)
        self._line_control.observe_choice(line_index, context, get_logprobs, token)
        if not self.is_confounded:
            control_log_value = max(self._global_control.e_process.log_value, self._line_control.e_process.log_value, 0)
            self.log_value = self.uncontrolled_process.log_value - control_log_value
            self.max_log_value = max(self.max_log_value, self.log_value)


def _update_e_process(e_process: EProcess, logprobs: Mapping[str, float], get_counts: CountLookup, token: str) -> None:
    if token not in logprobs:
        return
    forecast_inputs = {
        candidate: (math.exp(max(logprob, PARAMETERS.min_logprob)), *get_counts(candidate))
        for candidate, logprob in logprobs.items()
    }
    forecasts = (
        {
            candidate: forecast_arguments[0] * compute_ratio(*forecast_arguments)
            for candidate, forecast_arguments in forecast_inputs.items()
        }
        for compute_ratio in FORECAST_FUNCTIONS
    )
    bet_fraction = PARAMETERS.bet_fraction
    e_process.multiply_factors(
        1 - bet_fraction + bet_fraction * compute_order_e_value(logprobs, forecast, token) for forecast in forecasts
    )
