"""The result of one audit."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict

from markprobe_api.results.summary import format_html_card, format_summary

Verdict = Literal["watermarked", "not_detected", "inconclusive"]
SchemeFamily = Literal["red_green", "gumbel", "tournament", "fixed_sequence", "unknown"]
Interval = tuple[float, float]
BaselineRejection = Literal["expectation_not_met", "inconclusive", "not_measured"]


class Estimate(BaseModel):
    """A measured value with its 95% interval."""

    model_config = ConfigDict(
        ser_json_inf_nan="strings"
    )  # JSON has no infinity, and null could not be deserialized as a float.

    value: float
    low: float
    high: float
    measure: str
    """The measured quantity. Only estimates with equal `measure` are comparable."""


class Scheme(BaseModel):
    """The watermark's family and parameters, with 95% intervals. Undetermined parameters are null."""

    model_config = Estimate.model_config

    family: SchemeFamily = "unknown"
    context_width: int | None = None
    context_width_interval: tuple[int, int] | None = None
    delta: float | None = None
    delta_interval: Interval | None = None
    gamma: float | None = None
    gamma_interval: Interval | None = None
    key_length: int | None = None
    key_length_interval: tuple[int, int] | None = None
    masks_repeats: bool | None = None
    """Whether the watermark is skipped for a context that repeats within a response."""


class SchemeBound(BaseModel):
    """A watermark scheme, and the part of its parameter range that a statement covers."""

    model_config = ConfigDict(frozen=True)

    scheme: str
    bound: str | None = None
    """For example `δ ≥ 0.5, context width 1 to 8`. Null means the full parameter range."""


class TestResult(BaseModel):
    """The result of one test."""

    __test__: ClassVar[bool] = False  # Prevents pytest from collecting this class in users' suites.

    name: str
    statistic: float | None = None
    p_value: float | None = None
    outcome: Literal["found", "clear", "unsure", "described"] = "unsure"
    """`described` is the outcome of tests that never affect the verdict."""
    summary: str = ""
    """A lower-case clause for use in the report's `reason`."""
    changed: bool | None = None
    details: dict[str, Any] = {}


class UsageCounts(BaseModel):
    """Counts of completed requests and their tokens."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    choices: int = 0
    """The number of observed choices. One response may contain several."""


class Usage(UsageCounts):
    """The total usage of an audit."""

    to_verdict: UsageCounts | None = None
    cost: float | None = None


def sum_usage(usages: Sequence[Usage]) -> Usage:
    """Return the total of `usages`. `cost` is the sum of the known costs, or None if there are none."""
    counts: dict[str, Any] = {name: sum(getattr(usage, name) for usage in usages) for name in UsageCounts.model_fields}
    costs = [usage.cost for usage in usages if usage.cost is not None]
    return Usage(**counts, cost=sum(costs) if costs else None)


class ResponseSummary(BaseModel):
    """A summary of the target's responses."""

    outcomes: dict[str, int] = {}
    """Counts of `ok`, `unusable`, `refused`, `empty`, `truncated` and `failed`."""
    models: dict[str, int] = {}
    providers: dict[str, int] = {}
    examples: list[str] = []


class ExpectationResult(BaseModel):
    """The result of `--expect`."""

    expected: str
    passed: bool | None
    """Null if the evidence neither meets nor contradicts the expectation."""


class Example(BaseModel):
    """One of the audit's prompts, without the operator's system prompt, and the target's response to it."""

    prompt: str
    response: str


class Report(BaseModel):
    """An audit's verdict, estimates, test results and usage."""

    id: str
    target: str
    finished: bool
    """False while the audit runs, and after it was interrupted or exhausted its budget. It can then be resumed."""
    verdict: Verdict
    verdict_sought: bool
    """False if only descriptive tests were requested."""
    expectation: ExpectationResult | None = None
    reason: str
    reason_code: str | None = None
    """A stable identifier for `reason`, such as `greedy_decoding`. Null in reports of plan version 1."""
    ruled_out: list[SchemeBound] = []
    not_ruled_out: list[SchemeBound] = []
    """Like `ruled_out`, empty if `verdict` is `watermarked` or `verdict_sought` is false."""
    p_value: float | None = None
    alpha: float
    strength: Estimate | None = None
    relative_strength: Estimate | None = None
    """`strength` divided by the baseline's strength."""
    min_strength: float | None = None
    strong_enough: bool | None = None
    """Whether `min_strength` is met; null if it is unset or the comparison is inconclusive."""
    variety_lost: Estimate | None = None
    changed: bool | None = None
    scheme: Scheme | None = None
    tests: list[TestResult] = []
    usage: Usage = Usage()
    replies: ResponseSummary = ResponseSummary()
    method: str | None = None
    """A paragraph that describes the tests that ran."""
    example: Example | None = None
    request_sha256: str | None = None
    """The SHA-256 of the fields from the request file and the options, without secrets. Null if there are none."""
    access: Literal["text", "logprobs", "logits"]
    seed: int
    settings: dict[str, str] = {}
    labels: dict[str, str] = {}
    baseline: str | None = None
    baseline_rejection: BaselineRejection | None = None
    """The reason that a finished audit was not saved as `save_baseline`. Null if saved, or if the option is unset."""
    created: datetime
    updated: datetime
    version: str
    plan_version: int = 1
    """The version of the plan that evaluated the evidence. Reports of plan version 1 may lack this field."""
    verified: bool = True
    """False if `analyze` copied the verdict from a file instead of recomputing it. Such a report passes no gate."""
    evidence_sha256: str

    def __str__(self) -> str:
        return format_summary(self)

    def _repr_html_(self) -> str:
        return format_html_card(self)

    def test(self, name: str) -> TestResult | None:
        """Return the result of the test `name`, or None if it did not run."""
        return next((test for test in self.tests if test.name == name), None)
