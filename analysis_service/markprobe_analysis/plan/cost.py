"""The cost estimate of an audit, before any request is made."""

from typing import NamedTuple

from markprobe_analysis.plan.registry import TESTS
from markprobe_api.v1.audit_pb2 import AuditOptions, TargetInfo


class CostEstimate(NamedTuple):
    """The typical usage of an audit that ends in `not_detected`. A lower limit is likely to stop the audit."""

    request_count: int
    token_count: int


def estimate_cost(options: AuditOptions, target: TargetInfo) -> CostEstimate:
    """Estimate the cost of a `not_detected` verdict on `target`, given resolved `options`.

    Each response is assumed to use all of `target.extra_output_tokens`, which includes the reasoning budget.
    """
    total_request_count = total_token_count = 0
    for spec in (TESTS[name] for name in options.tests):
        cost = spec.cost if target.chat else spec.completion_cost or spec.cost
        request_count = (spec.has_fixed_sample_count and options.samples) or cost.request_count
        total_request_count += request_count
        total_token_count += request_count * (
            cost.tokens_per_request + target.extra_input_tokens + target.extra_output_tokens
        )
    return CostEstimate(total_request_count, total_token_count)
