"""The result of `markprobe coverage`."""

from typing import Literal

from pydantic import BaseModel

from markprobe_api.results.report import Estimate, Report, Usage, Verdict

Expectation = Literal["watermarked", "unmarked", "informational"]
Status = Literal["passed", "failed", "inconclusive", "not_probed", "informational"]


class VariantResult(BaseModel):
    """The result of one request variant."""

    name: str
    expect: Expectation
    status: Status
    """`not_probed` means that the target does not support the variant, rejects it or returns no usable response."""
    reason: str
    blocks_pass: bool = False
    """Whether this variant causes the run's `status` to be `failed` or `inconclusive`."""
    verdict: Verdict | None = None
    p_value: float | None = None
    """The p-value of the variant's audit. Its threshold is `Coverage.variant_alpha`."""
    relative_strength: Estimate | None = None
    """The variant's strength divided by the plain request's strength."""
    report: Report | None = None


class Coverage(BaseModel):
    """The results of all request variants, with the plain request first."""

    target: str
    status: Literal["passed", "failed", "inconclusive"]
    reason: str
    alpha: float
    """The family-wise false positive rate over all variants."""
    variant_alpha: float
    variants: list[VariantResult]
    usage: Usage

    def variant(self, name: str) -> VariantResult:
        """Return the result of the variant `name`."""
        return {result.name: result for result in self.variants}[name]
