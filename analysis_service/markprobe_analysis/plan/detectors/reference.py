"""`reference`: a two-sample test of the target's responses against those of an unwatermarked reference.

The test for a difference is exact. If the arms differ only in the request field that enables a watermark, a difference
is a detection. Otherwise it is reported as a change, and a detection requires a blind test's result or a green-list
mixture in the log-odds.
"""

import math
from dataclasses import dataclass, replace

from markprobe_analysis.methods.arm_prediction import DELTAS, ArmEProcess
from markprobe_analysis.methods.arm_shape import compute_mixture_evidence
from markprobe_analysis.methods.betting import compute_anytime_pvalue
from markprobe_analysis.plan.codes import ReasonCode, SchemeName
from markprobe_analysis.plan.detectors.window_claims import LONG_REASONING_REASON
from markprobe_analysis.plan.sampling.arm_design import ArmDesign
from markprobe_analysis.plan.sequential import SequentialTest
from markprobe_analysis.plan.spec import Phase, TestSpec, TypicalCost
from markprobe_analysis.plan.state import (
    AuditState,
    InconclusiveError,
    Reason,
    Stage,
    StageResult,
    build_inconclusive_result,
)
from markprobe_api.results.report import Scheme, SchemeBound
from markprobe_api.v1.audit_pb2 import ACCESS_TEXT

NAME = "reference"


@dataclass(frozen=True)
class ReferenceStoppingRule:
    """Sample sizes and stopping rules. They affect cost and power, not the false positive rate."""

    min_round_request_count: int = 4
    min_round_line_count: int = 16
    round_growth_fraction: float = 0.08
    """The size of a round, as a fraction of the number of previous requests."""
    min_final_round_request_count: int = 2
    final_round_growth_fraction: float = 0.03
    log_final_margin: float = 3
    """Within `log_final_margin` of the threshold, the two `final_round` parameters apply."""
    log_repetition_threshold: float = math.log(10)
    max_repeated_request_count: int = 400
    """Categories repeat until the Bayes factor against the smallest δ reaches `log_repetition_threshold`, or until
    `max_repeated_request_count` requests give no evidence of a difference."""
    log_equivalence_threshold: float = math.log(100)
    max_line_count: int = 9_600
    max_request_count: int = 1_200
    """`max_line_count` and `max_request_count` reserve part of the default budget for the blind tests."""
    min_arm_choice_count: int = 4
    """With fewer than `min_arm_choice_count` choices, an arm's responses may be error messages."""
    max_unusable_arm_request_count: int = 200
    max_agreement: float = 0.85
    min_agreement_pair_count: int = 1_000
    """A green list is undetectable if the agreement over `min_agreement_pair_count` pairs exceeds `max_agreement`."""

    shape_choice_counts: tuple[int, ...] = (1_200, 1_700, 2_400, 3_200, 4_200, 5_500, 7_500, 10_000, 14_000)
    """The numbers of choices at which the shape of a difference is evaluated."""
    max_shape_round_request_count: int = 200
    max_shape_request_count: int = 10_000
    log_shape_futility_threshold: float = -8

    def compute_round_size(self, request_count: int, line_count: int, log_margin: float) -> int:
        """Return the size of the round after `request_count` requests, at `log_margin` below the threshold."""
        min_request_count, growth_fraction = self.min_round_request_count, self.round_growth_fraction
        if 0 < log_margin <= self.log_final_margin:
            min_request_count, growth_fraction = self.min_final_round_request_count, self.final_round_growth_fraction
        return max(min_request_count, self.min_round_line_count // line_count, round(growth_fraction * request_count))


STOPPING_RULE = ReferenceStoppingRule()

CHANGED_REASON = Reason(
    ReasonCode.DIFFERS_FROM_REFERENCE,
    "the target differs from the reference, but the difference matches no watermark scheme and may result from "
    "sampling settings, precision or a system prompt; pass the field that disables the watermark in --reference-field",
)
LOW_ENTROPY_REASON = Reason(
    ReasonCode.LOW_ENTROPY,
    "the target matches the reference, but the entropy of its choices is too low to detect a green list; use a "
    "higher --temperature",
)
UNDECIDED_REASON = Reason(
    ReasonCode.AMBIGUOUS_EFFECT,
    "no difference from the reference was detected, but the evidence is insufficient to rule out a green list",
)


class DifferenceEvidence(ArmEProcess):
    """The e-process over both prompts. Only the prompt with distinct categories can rule out a green list."""

    def __init__(self) -> None:
        super().__init__()
        self._repeated_log_factors: dict[int, float] | None = None
        """`log_equivalence_factors` after the last round with repeated categories."""

    @property
    def should_repeat_categories(self) -> bool:
        """Whether the next round uses the prompt with repeated categories."""
        return self._repeated_log_factors is None

    @property
    def ruled_out_delta(self) -> int | None:
        """The smallest δ that is ruled out both by all responses and by those with distinct categories."""
        ruled_out_deltas = [
            delta
            for delta, repeated_log_factor in (self._repeated_log_factors or {}).items()
            if self.log_equivalence_factors[delta] - max(repeated_log_factor, 0)
            >= STOPPING_RULE.log_equivalence_threshold
        ]
        return min(ruled_out_deltas, default=None)

    def finish_round(self, request_count: int) -> None:
        """Update `should_repeat_categories` after `request_count` requests in all rounds."""
        is_equivalent = self.log_equivalence_factors[min(DELTAS)] >= STOPPING_RULE.log_repetition_threshold
        is_futile = request_count >= STOPPING_RULE.max_repeated_request_count and self.log_value <= 0
        if self.should_repeat_categories and (is_equivalent or is_futile):
            self._repeated_log_factors = self.log_equivalence_factors


@dataclass
class ShapeEvidence:
    """The log likelihood ratio of a green-list mixture, and its running maximum."""

    log_value: float = 0
    max_log_value: float = 0


class ReferenceTest:
    """Tests for a difference before the blind tests, and for its shape after them."""

    def __init__(self, state: AuditState) -> None:
        self._state, self._design = state, ArmDesign(state)
        self._log_threshold = -math.log(state.test_alphas[NAME])
        self._sequential_test = SequentialTest(state, NAME)
        self._difference_evidence, self._shape_evidence = DifferenceEvidence(), ShapeEvidence()

    @property
    def _is_changed(self) -> bool:
        return self._difference_evidence.max_log_value >= self._log_threshold

    @property
    def _has_two_usable_arms(self) -> bool:
        return min(self._design.choice_counts) >= STOPPING_RULE.min_arm_choice_count

    def run_difference_test(self) -> Stage[StageResult]:
        """Sample both arms until they differ, or until a weak green list is ruled out."""
        design, evidence = self._design, self._difference_evidence
        try:
            while not self._should_stop_sampling():
                yield self._build_result()
                log_margin = self._log_threshold - evidence.log_value
                round_size = STOPPING_RULE.compute_round_size(design.request_count, design.line_count, log_margin)
                responses = yield from design.sample_difference_round(
                    round_size, should_repeat_categories=evidence.should_repeat_categories
                )
                for response in responses:
                    evidence.add_response(response)
                evidence.finish_round(design.request_count)
                # A strong green list can make every multi-line response of a small model unusable.
                design.should_request_single_lines = self._is_changed and not self._has_two_usable_arms
        except InconclusiveError as error:
            # The error may be specific to the reference, so the blind tests still run.
            clause = f"in the comparison with the reference, {error.reason.clause}"
            return self._build_result(Reason(error.reason.code, clause))
        if self._is_changed or not evidence.ruled_out_delta:
            return self._build_result(LOW_ENTROPY_REASON if self._has_low_entropy() else UNDECIDED_REASON)
        if design.has_long_reasoning:
            return self._build_result(LONG_REASONING_REASON)
        return self._build_ruled_out_result(evidence.ruled_out_delta)

    def run_shape_test(self) -> Stage[StageResult | None]:
        """After a difference without a detection, sample until the mixture evidence crosses either threshold."""
        design = self._design
        if not (self._is_changed and self._has_two_usable_arms):
            return None
        try:
            for choice_count in STOPPING_RULE.shape_choice_counts:
                while (remaining_choice_count := choice_count - sum(design.choice_counts)) > 0:
                    if design.request_count >= STOPPING_RULE.max_shape_request_count:
                        return self._build_result()
                    request_count = math.ceil(remaining_choice_count * design.request_count / sum(design.choice_counts))
                    request_count = min(request_count, STOPPING_RULE.max_shape_round_request_count)
                    yield from design.sample_shape_round(request_count)
                log_value = compute_mixture_evidence(design.count_independent_words())
                self._shape_evidence = ShapeEvidence(log_value, max(log_value, self._shape_evidence.max_log_value))
                if not STOPPING_RULE.log_shape_futility_threshold < log_value < self._log_threshold:
                    break
                yield self._build_result()
        except InconclusiveError:
            return self._build_result()
        return self._build_result()

    def _should_stop_sampling(self) -> bool:
        request_count, line_count = self._design.request_count, self._design.requested_line_count
        if self._is_changed:
            return self._has_two_usable_arms or request_count >= STOPPING_RULE.max_unusable_arm_request_count
        if request_count >= STOPPING_RULE.max_request_count or line_count >= STOPPING_RULE.max_line_count:
            return True
        if self._difference_evidence.log_value > 0:
            return False
        return self._difference_evidence.ruled_out_delta == min(DELTAS) or self._has_low_entropy()

    def _has_low_entropy(self) -> bool:
        word_counts_by_line = [count_table.sum(1) for count_table in self._design.count_words()]
        pair_count = sum(word_counts.sum() * (word_counts.sum() - 1) // 2 for word_counts in word_counts_by_line)
        agreement_count = sum((word_counts * (word_counts - 1) // 2).sum() for word_counts in word_counts_by_line)
        return (
            pair_count >= STOPPING_RULE.min_agreement_pair_count
            and agreement_count > STOPPING_RULE.max_agreement * pair_count
        )

    def _build_result(self, undecided_reason: Reason | None = None) -> StageResult:
        """Return the current result. `undecided_reason` makes it inconclusive unless the arms differ."""
        test_result = self._sequential_test.update_result([self._difference_evidence]).model_copy(deep=True)
        is_switch = self._state.target.reference.is_watermark_switch and self._design.has_same_models_and_providers
        target_choice_count, reference_choice_count = self._design.choice_counts
        test_result.details.update(
            change_p_value=test_result.p_value,
            is_changed=self._is_changed,
            is_switch=is_switch,
            target_choices=target_choice_count,
            reference_choices=reference_choice_count,
        )
        if not self._is_changed:
            return (
                build_inconclusive_result(test_result, undecided_reason)
                if undecided_reason
                else StageResult(NAME, test_result)
            )
        # With a baseline, the report's `changed` refers to the baseline.
        test_result.changed = None if self._state.baseline else True
        if is_switch and self._has_two_usable_arms:
            test_result.summary = "word choices differ from those of the same endpoint with its watermark disabled"
            return StageResult(NAME, test_result)
        # A difference is evidence of a watermark only if it fits a green-list mixture.
        test_result.p_value = max(
            test_result.details["change_p_value"], compute_anytime_pvalue(self._shape_evidence.max_log_value)
        )
        test_result.details["two_level_log10_evidence"] = self._shape_evidence.log_value / math.log(10)
        if self._shape_evidence.max_log_value < self._log_threshold:
            return replace(build_inconclusive_result(test_result, CHANGED_REASON), rule_out_blocker=CHANGED_REASON)
        test_result.summary = (
            "compared with the reference, the target adds one constant bias to the log-odds of a subset of the words, "
            "as under a green list"
        )
        return StageResult(NAME, test_result, scheme=Scheme(family="red_green"))

    def _build_ruled_out_result(self, delta: float) -> StageResult:
        result = self._build_result()
        assert result.test
        result.test.outcome, result.test.changed = "clear", None if self._state.baseline else False
        result.test.summary = f"word choices match those of the reference more closely than δ ≥ {delta:g} would allow"
        bound_text = f"δ ≥ {delta:g}, γ 0.25 to 0.5, if the reference is unwatermarked"
        return replace(
            result, ruled_out=[SchemeBound(scheme=scheme, bound=bound_text) for scheme in SPEC.ruled_out_schemes]
        )


SPEC = TestSpec(
    name=NAME,
    description="any difference from an unwatermarked reference, also under Unigram and weak green lists",
    access=ACCESS_TEXT,
    stages={
        Phase.FAST: lambda state: state.get_instance(ReferenceTest).run_difference_test(),
        Phase.FINAL: lambda state: state.get_instance(ReferenceTest).run_shape_test(),
    },
    cost=TypicalCost(300, 1_200),
    completion_cost=TypicalCost(1_200, 110),
    method=(
        "sends each request at random to the target or to a reference, and tests whether the text of a response "
        "predicts its source"
    ),
    alpha_weight=20,
    ruled_out_schemes=(SchemeName.GREEN_LIST, SchemeName.UNIGRAM),
    requires_reference=True,
)
