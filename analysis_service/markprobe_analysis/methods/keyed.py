"""The z-test of Kirchenbauer et al. (2023), for any sum of keyed scores."""

import math
from dataclasses import dataclass

from scipy import special


@dataclass(frozen=True)
class KeyedResult:
    """The result of `run_keyed_test`."""

    statistic: float
    """The standardized sum of the scores, z."""
    pvalue: float
    token_count: int

    @property
    def effect_size(self) -> float:
        """The mean excess score per token, in null standard deviations."""
        return self.statistic / math.sqrt(self.token_count)

    def compute_effect_size_bound(self, test_alpha: float) -> float:
        """Return an approximate upper confidence bound on `effect_size`, with coverage 1 - `test_alpha`."""
        return (self.statistic - float(special.ndtri(test_alpha))) / math.sqrt(self.token_count)


def run_keyed_test(score_sum: float, null_mean: float, null_variance: float, token_count: int) -> KeyedResult:
    """Test whether `score_sum`, a sum of `token_count` independent non-negative scores, exceeds its null mean.

    The null hypothesis is that the tokens are independent of the key, so that the sum has mean `null_mean` and
    variance `null_variance`. All arguments are scalars; the last three must be positive.

    The statistic is that of Kirchenbauer et al. (2023), section 3. The normal tail is too light for Gumbel's
    exponential scores (Fernandez et al., 2023), so the one-sided p-value comes from the gamma distribution with the
    same mean and variance. It is exact for exponential scores and conservative for Bernoulli scores.
    """
    rate = null_mean / null_variance
    pvalue = float(special.gammaincc(null_mean * rate, max(score_sum, 0) * rate))
    return KeyedResult((score_sum - null_mean) / math.sqrt(null_variance), pvalue, token_count)
