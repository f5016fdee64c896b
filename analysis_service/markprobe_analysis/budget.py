"""Budget limits on requests, tokens and cost: their defaults, their enforcement and the quote."""

import math
from dataclasses import dataclass

from markprobe_api.errors import UsageError
from markprobe_api.v1.analysis_pb2 import Quote
from markprobe_api.v1.audit_pb2 import Budget, TargetInfo, Usage

DEFAULT_REMOTE_BUDGET = Budget(max_requests=2_500, max_total_tokens=1_000_000)
DEFAULT_LOCAL_BUDGET = Budget(max_requests=1_000_000, max_total_tokens=1_000_000_000)


@dataclass(frozen=True)
class Charge:
    """The requests and tokens that count against a budget."""

    request_count: int = 0
    input_token_count: int = 0
    output_token_count: int = 0

    def add_usage(self, request_count: int, input_token_count: int, output_token_count: int) -> "Charge":
        """Return a new charge with the three counts added. Each count may be negative."""
        return Charge(
            self.request_count + request_count,
            self.input_token_count + input_token_count,
            self.output_token_count + output_token_count,
        )

    def get_usage_fields(self) -> dict[str, int]:
        """Return the counts by the field names of `Usage`, which the store's columns also use."""
        return {
            "requests": self.request_count,
            "input_tokens": self.input_token_count,
            "output_tokens": self.output_token_count,
        }


@dataclass(frozen=True)
class SharedBudget:
    """A group's limits, and the usage that is charged to its other audits or reserved for them."""

    group_id: str
    limits: Budget
    other_request_count: int
    other_token_count: int
    other_cost: float

    def describe_exceeded_limit(self, charge: Charge, target: TargetInfo) -> str | None:
        """Return a lower-case clause that names the limit which adding `charge` exceeds, or None."""
        if self.limits.HasField("max_cost") and not (target.local or target.HasField("prices")):
            raise UsageError(
                "A shared max_cost requires the prices of each remote target when its audit is created; "
                f"{target.name!r} has no prices."
            )
        cost = compute_cost(target, charge.input_token_count, charge.output_token_count) or 0
        for limit_name, total_usage, unit in (
            ("max_requests", self.other_request_count + charge.request_count, "requests"),
            (
                "max_total_tokens",
                self.other_token_count + charge.input_token_count + charge.output_token_count,
                "tokens",
            ),
            ("max_cost", self.other_cost + cost, "in cost"),
        ):
            if 0 < (limit := getattr(self.limits, limit_name)) < total_usage:
                return (
                    f"the budget was exhausted at the shared limit of {limit:,} {unit}; "
                    f"resume {self.group_id} with a higher --{limit_name.replace('_', '-')}"
                )
        return None


def get_charged_token_counts(usage: Usage) -> tuple[int, int]:
    """Return the input and output token counts to charge for `usage`: its upper bounds, if they are set."""
    return max(usage.input_tokens, usage.max_input_tokens), max(usage.output_tokens, usage.max_output_tokens)


def resolve_budget(overrides: Budget, target: TargetInfo, current_budget: Budget | None = None) -> Budget:
    """Return `overrides` merged into `current_budget` or the target's default budget, after validating the result."""
    budget = Budget()
    budget.CopyFrom(current_budget or (DEFAULT_LOCAL_BUDGET if target.local else DEFAULT_REMOTE_BUDGET))
    budget.MergeFrom(overrides)
    validate_limits(budget)
    if budget.HasField("max_cost") and not target.HasField("prices"):
        raise UsageError("max_cost requires the target's prices when the audit is created; pass --prices.")
    return budget


def validate_limits(budget: Budget) -> None:
    """Raise `UsageError` unless each limit that is set in `budget` is positive and finite."""
    for field, limit in budget.ListFields():
        if not 0 < limit < math.inf:
            raise UsageError(f"{field.name} must be finite and above 0, got {limit}.")


def compute_cost(target: TargetInfo, input_token_count: float, output_token_count: float) -> float | None:
    """Return the cost of `input_token_count` and `output_token_count`, or None if `target` has no prices."""
    if not target.HasField("prices"):
        return None
    return (
        input_token_count * target.prices.input_per_million + output_token_count * target.prices.output_per_million
    ) / 1e6


def describe_exceeded_limit(
    charge: Charge, budget: Budget, target: TargetInfo, *, is_upper_bound: bool = False
) -> str | None:
    """Return a lower-case clause that names the limit which `charge` exceeds, or None if it is within `budget`.

    `is_upper_bound` means that `charge` includes responses whose usage was untrusted.
    """
    cost = compute_cost(target, charge.input_token_count, charge.output_token_count) or 0
    if charge.request_count > budget.max_requests:
        limit_text, option = f"{budget.max_requests:,} requests", "--max-requests"
    elif charge.input_token_count + charge.output_token_count > budget.max_total_tokens:
        limit_text, option = f"{budget.max_total_tokens:,} tokens", "--max-total-tokens"
    elif budget.HasField("max_cost") and cost > budget.max_cost:
        limit_text, option = f"{budget.max_cost:g} in cost", "--max-cost"
    else:
        return None
    if is_upper_bound and charge.request_count <= budget.max_requests:
        limit_text += ", with the worst case charged for each response whose usage was absent or implausible"
    return f"the budget was exhausted at the limit of {limit_text}; resume the audit with a higher {option}"


def build_quote(budget: Budget, target: TargetInfo, typical_request_count: int, typical_token_count: int) -> Quote:
    """Return an audit's maximum usage, with a warning for each limit below the typical usage of `not_detected`."""
    quote = Quote(most=budget, usual_requests=typical_request_count, usual_tokens=typical_token_count)
    quote.warnings.extend(
        f"{option} {limit:,} is too low to reach not_detected, which typically requires {typical_count:,}."
        for option, limit, typical_count in (
            ("--max-requests", budget.max_requests, typical_request_count),
            ("--max-total-tokens", budget.max_total_tokens, typical_token_count),
        )
        if limit < typical_count
    )
    if target.HasField("prices"):
        max_token_price = max(target.prices.input_per_million, target.prices.output_per_million) / 1e6
        quote.most.max_cost = min(budget.max_total_tokens * max_token_price, budget.max_cost or math.inf)
        quote.typical_cost = typical_token_count * max_token_price
        if 0 < budget.max_cost < quote.typical_cost:
            quote.warnings.append(
                f"--max-cost {budget.max_cost:g} may be too low to reach not_detected, "
                f"which can require {quote.typical_cost:.3g}."
            )
    return quote
