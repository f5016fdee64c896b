"""`rng-divergence`: the target's distribution of random integers, compared with a baseline's."""

from collections import Counter
from dataclasses import asdict

from markprobe_analysis.methods.divergence import compare_distributions
from markprobe_analysis.plan.comparison import Comparison, ComparisonResult, compute_prompt_digest
from markprobe_analysis.plan.messages import describe_mismatch
from markprobe_analysis.plan.parameters import DESCRIPTIVE
from markprobe_analysis.plan.spec import Phase, TestSpec, TypicalCost
from markprobe_analysis.plan.state import AuditState, Stage, StageResult
from markprobe_api.errors import TargetError
from markprobe_api.results.report import TestResult
from markprobe_api.v1.audit_pb2 import ACCESS_TEXT
from markprobe_api.v1.evidence_pb2 import Integers, Sample

NAME = "rng-divergence"


def sample_integers(state: AuditState) -> Stage[StageResult]:
    """Request `options.samples` integers, or `DESCRIPTIVE.integer_count` by default."""
    sample_count, is_paper_prompt = state.options.samples or DESCRIPTIVE.integer_count, state.options.paper_prompt
    prompt_digest = compute_prompt_digest("paper" if is_paper_prompt else state.target.chat)
    integer_counts: Counter[int] = Counter()
    request_count = 0
    while request_count < sample_count:
        is_full_round = request_count or is_paper_prompt
        max_round_size = DESCRIPTIVE.integer_round_size if is_full_round else DESCRIPTIVE.first_integer_round_size
        observations = yield [
            Sample(integers=Integers()) for _ in range(min(max_round_size, sample_count - request_count))
        ]
        request_count += len(observations)
        integer_counts.update(observation.integer for observation in observations if observation.HasField("integer"))
        if not integer_counts:
            hint = "omit --paper-prompt" if is_paper_prompt else f"choose --tests without {NAME}"
            raise TargetError(
                f"The target returned no integer from 1 to 100 in {request_count} responses, and "
                f"{describe_mismatch(observations[-1])}; {hint}."
            )
        result = describe_integers(integer_counts, prompt_digest)
        result.details["unusable"] = request_count - integer_counts.total()
        yield StageResult(NAME, result)
    return StageResult(NAME, result)


def describe_integers(integer_counts: Counter[int], prompt_digest: str) -> TestResult:
    """Return the result for one sample of integers."""
    details = {
        "samples": integer_counts.total(),
        "prompts": prompt_digest,
        "counts": sorted(map(list, integer_counts.items())),
    }
    result = TestResult(name=NAME, outcome="described", details=details)
    result.summary = _summarize_result(result)
    return result


def _summarize_result(result: TestResult) -> str:
    return f"{result.details['samples']:,} integers, {len(result.details['counts']):,} of them distinct"


def _compare_results(baseline_result: TestResult, result: TestResult) -> ComparisonResult:
    baseline_counts, integer_counts = dict(baseline_result.details["counts"]), dict(result.details["counts"])
    details = {"baseline_counts": baseline_result.details["counts"]}
    if len(baseline_counts) == len(integer_counts) == 1 and baseline_counts.keys() != integer_counts.keys():
        skip_reason = "each sample repeats one integer, as under a response cache, and is equivalent to a single draw"
        return ComparisonResult(skip_reason=skip_reason, details=details)
    divergence = compare_distributions(baseline_counts, integer_counts)
    test_fields = {"statistic": divergence.ks_statistic, "p_value": divergence.ks_pvalue}
    return ComparisonResult(divergence.pvalue, details=details | asdict(divergence), test_fields=test_fields)


SPEC = TestSpec(
    name=NAME,
    description="a change in the distribution of random integers since a baseline",
    method="requests many random integers and records their distribution, for comparison with a baseline",
    access=ACCESS_TEXT,
    stages={Phase.AFTER_VERDICT: sample_integers},
    cost=TypicalCost(DESCRIPTIVE.integer_count, 60),
    has_fixed_sample_count=True,
    comparison=Comparison(_compare_results, _summarize_result),
)
