"""The SDK's result types that are not part of a report."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1.audit_pb2 import Access


class Progress(NamedTuple):
    """The progress of an audit, in samples. `planned` increases when a round is added."""

    id: str
    experiment: str = ""
    done: int = 0
    """The number of completed samples."""
    planned: int = 0
    """The number of scheduled samples."""


class Quote(NamedTuple):
    """An audit's maximum usage, and its typical usage on an unwatermarked target."""

    target: str
    tests: list[str]
    max_requests: int
    max_total_tokens: int
    max_cost: float | None
    usual_requests: int
    usual_tokens: int
    warnings: list[str]
    typical_cost: float | None = None
    """The cost of `usual_tokens` at the higher of the input and output prices. None without prices."""


class GroupQuote(NamedTuple):
    """The quote of each target that can be audited, and their total under the shared limits."""

    audits: list[Quote]
    usage: Quote


class Summary(NamedTuple):
    """One row of `markprobe list`."""

    id: str
    target: str
    finished: bool
    verdict: str
    p_value: float | None
    requests: int
    created: datetime
    scheme: str | None
    """The watermark's family."""
    cost: float | None
    labels: dict[str, str]
    group_id: str | None


class RegisteredTest(NamedTuple):
    """One row of `markprobe tests`."""

    name: str
    description: str
    access: str
    requires_key: bool
    sets_verdict: bool
    typical_request_count: int


def convert_quote(message: pb.Quote, target: str, tests: list[str]) -> Quote:
    """Convert a `Quote` message."""
    return Quote(
        target=target,
        tests=tests,
        max_requests=message.most.max_requests,
        max_total_tokens=message.most.max_total_tokens,
        max_cost=message.most.max_cost if message.most.HasField("max_cost") else None,
        usual_requests=message.usual_requests,
        usual_tokens=message.usual_tokens,
        warnings=list(message.warnings),
        typical_cost=message.typical_cost if message.HasField("typical_cost") else None,
    )


def sum_typical_costs(quotes: Iterable[Quote]) -> float | None:
    """Return the total `typical_cost` of `quotes`, or None if no quote has one."""
    costs = [quote.typical_cost for quote in quotes if quote.typical_cost is not None]
    return sum(costs) if costs else None


def convert_summary(message: pb.AuditSummary) -> Summary:
    """Convert an `AuditSummary` message."""
    # `Timestamp.ToDatetime` is too slow for 10,000 rows.
    timestamp = message.create_time.seconds + message.create_time.nanos // 1000 / 1e6
    return Summary(
        id=message.id,
        target=message.target,
        finished=message.finished,
        verdict=message.verdict,
        p_value=message.p_value if message.HasField("p_value") else None,
        requests=message.requests,
        created=datetime.fromtimestamp(timestamp, UTC),
        scheme=message.scheme or None,
        cost=message.cost if message.HasField("cost") else None,
        labels=dict(sorted(message.labels.items())) if message.labels else {},
        group_id=message.group_id or None,
    )


def convert_test_description(message: pb.TestDescription) -> RegisteredTest:
    """Convert a `TestDescription` message."""
    fields: dict[str, Any] = {name: getattr(message, name) for name in RegisteredTest._fields}
    fields["access"] = Access.Name(message.access).removeprefix("ACCESS_").lower()
    return RegisteredTest(**fields)
