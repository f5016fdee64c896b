"""E-processes (Shafer, 2021; Ramdas et al., 2023), whose tests are valid at any stopping time."""

import math
from collections.abc import Iterable

MAX_LOG_VALUE = 690
"""`math.exp(-690)` is about 1e-300, so no p-value underflows to 0."""


class EProcess:
    """The mean of `strategy_count` products of betting factors, each starting at 1.

    If every factor has conditional mean at most 1 under the null hypothesis, the process ever reaches 1/α with
    probability at most α (Ville, 1939).
    """

    def __init__(self, strategy_count: int) -> None:
        self._log_products = [0.0] * strategy_count
        self.log_value = 0.0
        self.max_log_value = 0.0

    def multiply_factors(self, factors: Iterable[float]) -> None:
        """Multiply each strategy's product by its factor. `factors` has `strategy_count` positive values."""
        log_products = [
            log_product + math.log(factor) for log_product, factor in zip(self._log_products, factors, strict=True)
        ]
        self._log_products, max_log_product = log_products, max(log_products)
        self.log_value = max_log_product + math.log(
            sum(math.exp(log_product - max_log_product) for log_product in log_products) / len(log_products)
        )
        self.max_log_value = max(self.max_log_value, self.log_value)


def compute_anytime_pvalue(max_log_value: float, process_count: int = 1) -> float:
    """Return the p-value of the largest value that any of `process_count` e-processes reached (Ville, Bonferroni)."""
    return min(1.0, process_count * math.exp(-min(max_log_value, MAX_LOG_VALUE)))
