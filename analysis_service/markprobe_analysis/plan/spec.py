"""`TestSpec`: the interface between a test and the rest of the service."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from typing import ClassVar, NamedTuple

from markprobe_analysis.plan.codes import SchemeName
from markprobe_analysis.plan.comparison import Comparison
from markprobe_analysis.plan.state import AuditState, Stage, StageResult
from markprobe_api.v1.audit_pb2 import Access

StageFunction = Callable[[AuditState], Stage[StageResult | None]]


class Phase(IntEnum):
    """When a stage runs. Within a phase, stages run in registry order. Detectors stop at the first detection."""

    FAST = 1
    """Detects a strong watermark in a few requests."""
    MEDIUM = 2
    SLOW = 3
    """Requires the highest request count, usually to rule out watermarks."""
    FINAL = 4
    """Runs only if no other detector has detected a watermark, because of its cost."""
    AFTER_VERDICT = 5
    """Runs regardless of the verdict."""


class TypicalCost(NamedTuple):
    """A test's typical usage on an unwatermarked target."""

    request_count: int
    tokens_per_request: int


@dataclass(frozen=True)
class TestSpec:
    """The declaration of one test."""

    __test__: ClassVar[bool] = False

    name: str
    description: str
    """What the test detects, as a lower-case phrase."""
    access: Access.ValueType
    stages: Mapping[Phase, StageFunction]
    """Each stage function publishes its `StageResult` under `name`."""
    cost: TypicalCost
    _: KW_ONLY
    method: str = ""
    """How the test works, for the report. It follows "The NAME test", and has no final period."""
    alpha_weight: float = 0
    """The test's weight when α is split. A test with weight 0 never sets the verdict."""
    ruled_out_schemes: tuple[SchemeName, ...] = ()
    """The schemes that the test's result may list in `ruled_out`."""
    completion_cost: TypicalCost | None = None
    """Replaces `cost` for a completion target, as opposed to a chat target."""
    has_fixed_sample_count: bool = False
    """Whether `options.samples` replaces `cost.request_count`."""
    requires_key: bool = False
    """Whether the test requires the operator's key. It then runs by default whenever the probe has a key."""
    requires_reference: bool = False
    """Whether the test requires a reference. It then runs by default whenever the target has a reference."""
    comparison: Comparison | None = None
    """How the result is compared with a baseline's."""
