"""`window`: tests whether a word choice depends on the last tokens more than their semantics explain.

The second-last token is compared with a control outside the context, on the same lines. The last token has no such
control, since unwatermarked models also depend on it. At that position, only the shape of the dependence is evidence of
a watermark.
"""

import math
from dataclasses import dataclass

from markprobe_analysis.methods import context_hypotheses as hypotheses
from markprobe_analysis.plan.codes import ReasonCode, SchemeName
from markprobe_analysis.plan.controls.carryover import rule_out_carryover
from markprobe_analysis.plan.controls.determinism import run_determinism_control
from markprobe_analysis.plan.controls.entropy import EntropyControl
from markprobe_analysis.plan.detectors import paired_dip
from markprobe_analysis.plan.detectors.window_absence import AbsenceEvidence, compute_log_absence_evidence
from markprobe_analysis.plan.detectors.window_claims import (
    LONG_REASONING_REASON,
    NAME,
    RULED_OUT_SCHEMES,
    UNCONFIRMED_REASON,
    EffectCoverage,
    add_bounds,
    build_final_result,
)
from markprobe_analysis.plan.estimators.strength import estimate_strength
from markprobe_analysis.plan.sampling.choices import ChoiceResponse, ChoiceSampler
from markprobe_analysis.plan.sampling.effect_design import (
    DistinctLetterDesign,
    EffectDesign,
    PhraseDesign,
    create_second_last_token_design,
)
from markprobe_analysis.plan.sampling.groups import estimate_between_agreement
from markprobe_analysis.plan.sampling.shape_design import ShapeDesign, build_green_list_scheme, is_distinct_green_list
from markprobe_analysis.plan.sequential import SequentialTest
from markprobe_analysis.plan.spec import Phase, TestSpec, TypicalCost
from markprobe_analysis.plan.state import AuditState, Confirmation, InconclusiveError, Stage, StageResult
from markprobe_analysis.plan.text_parameters import BIAS_SHAPE, CHOICES, GROUPS, WINDOW
from markprobe_api.probe_design import CONTEXT_SUFFIX_LETTERS
from markprobe_api.v1.audit_pb2 import ACCESS_TEXT


@dataclass
class SignatureEvidence:
    """The e-value of one watermark signature, multiplied by its `alpha_fraction` of the test's α."""

    alpha_fraction: float
    summary: str
    log_value: float = -math.inf
    max_log_value: float = -math.inf

    def update_evidence(self, log_evidence: float) -> None:
        """Set `log_value` from the unweighted `log_evidence`, and update `max_log_value`."""
        self.log_value = log_evidence + math.log(self.alpha_fraction)
        self.max_log_value = max(self.max_log_value, self.log_value)


class WindowTest:
    """Samples each design only while its evidence can change the verdict."""

    def __init__(self, state: AuditState) -> None:
        self._state, self._sampler = state, state.get_instance(ChoiceSampler)
        self._second_last_token_design = state.get_instance(create_second_last_token_design)
        self._last_token_design = EffectDesign(self._sampler, 1)
        self._signatures = (
            SignatureEvidence(
                WINDOW.alpha_fractions[0],
                "word choices depend strongly on a letter inside the context window and not on one outside it, "
                "as under a keyed hash",
            ),
            SignatureEvidence(
                WINDOW.alpha_fractions[1],
                "the last token almost fully determines a choice among many words, as under a keyed hash of that token",
            ),
            SignatureEvidence(
                WINDOW.alpha_fractions[2],
                "the last token adds one constant bias to some words and none to the others, as under a green list",
            ),
        )
        self._step_evidence, self._winner_take_all_evidence, self._mixture_evidence = self._signatures
        self._sequential_test = SequentialTest(state, NAME)
        self._is_winner_take_all_ruled_out: bool | None = None
        self._is_confirmed: bool | None = None
        self._absence_evidence = AbsenceEvidence(self._second_last_token_design, self._last_token_design)
        self._entropy_control = state.get_instance(EntropyControl)
        self._is_min_hash_plausible = False

    def detect_strong_watermark(self) -> Stage[None]:
        """Sample the second-last token while a strong effect is plausible."""
        design = self._second_last_token_design
        while not self._state.is_detected and design.effective_choice_count < WINDOW.max_choice_count:
            responses = yield from self._sample_second_last_token()
            for observer in self._sampler.observers:
                yield from observer(responses)
            min_log_evidence = WINDOW.min_strong_log_growth * (
                design.effective_choice_count - WINDOW.warm_up_choice_count
            )
            if hypotheses.compute_excess_evidence(design.unshared_log_likelihoods, 1) < min_log_evidence:
                return

    def decide_verdict(self) -> Stage[StageResult | None]:
        """Detect a moderate watermark, or rule out the schemes that the evidence excludes."""
        if self._is_confirmed is False:
            return None
        logits_result = self._state.get_progress().results.get(paired_dip.NAME)
        ruled_out_schemes = {scheme_bound.scheme for scheme_bound in logits_result.ruled_out} if logits_result else ()
        self._absence_evidence.are_green_lists_ruled_out = SchemeName.GREEN_LIST in ruled_out_schemes
        self._second_last_token_design.min_group_count = self._last_token_design.min_group_count = (
            GROUPS.min_absence_group_count
        )
        for run_step in (
            self._require_randomness,
            self._detect_moderate_watermark,
            lambda: self._sample_last_token(WINDOW.initial_last_token_choice_count),
            self._rule_out_wide_contexts,
            self._test_min_hash,
            lambda: self._sample_last_token(WINDOW.mixture_last_token_choice_count),
            self._test_green_list_mixture,
            self._sample_last_token,
            self._test_repeat_masking,
        ):
            yield from run_step()
            if self._state.is_detected:
                return None
        self._require_short_reasoning()
        return build_final_result(
            self._build_result(self._second_last_token_design), self._sampler, self._get_coverage()
        )

    def _require_randomness(self) -> Stage[None]:
        if not (yield from self._entropy_control.check_randomness()):
            yield from self._test_deterministic_target()
            if not self._state.is_detected:
                raise InconclusiveError(*(yield from self._entropy_control.diagnose_determinism()))

    def _require_short_reasoning(self) -> None:
        if not self._state.is_detected and self._sampler.has_long_reasoning:
            raise InconclusiveError(ReasonCode.REASONING, f"no watermark was found, but {LONG_REASONING_REASON.clause}")

    def _confirm_detection(self, design: EffectDesign) -> Stage[bool]:
        """Run the determinism and carryover controls on `design`, and cache the result."""
        if self._is_confirmed is None:
            has_passed_determinism_control = yield from run_determinism_control(self._state, design)
            self._is_confirmed = has_passed_determinism_control and (
                yield from rule_out_carryover(self._sampler, design)
            )
        return self._is_confirmed

    def _sample_second_last_token(self, *, is_near_absence_threshold: bool = False) -> Stage[list[ChoiceResponse]]:
        design = self._second_last_token_design
        responses = yield from design.sample_round(
            is_possibly_final_round=is_near_absence_threshold or self._step_evidence.log_value > 0
        )
        log_evidence = hypotheses.compute_step_evidence(design.unshared_log_likelihoods, design.control_log_likelihoods)
        self._step_evidence.update_evidence(log_evidence)
        yield self._build_result(design)
        return responses

    def _test_deterministic_target(self) -> Stage[None]:
        """Test for Gumbel sampling or a low-temperature tournament, which are deterministic given the context."""
        design = self._second_last_token_design
        while not self._state.is_detected and design.effective_choice_count < WINDOW.max_deterministic_choice_count:
            if compute_log_absence_evidence(design, WINDOW.strong_effect_size) >= WINDOW.log_futility_threshold:
                break
            if estimate_between_agreement(design.groups) > WINDOW.degenerate_agreement:
                break
            yield from self._sample_second_last_token()
        if not self._state.is_detected:
            yield from self._test_winner_take_all()

    def _can_sample(self, design: EffectDesign) -> bool:
        max_choice_count = WINDOW.max_choice_count + WINDOW.max_choices_per_line * self._sampler.line_count
        return not self._state.is_detected and design.effective_choice_count < max_choice_count

    def _detect_moderate_watermark(self) -> Stage[None]:
        """Sample the second-last token while the effect of a green list is plausible."""
        design = self._second_last_token_design
        while self._can_sample(design):
            if compute_log_absence_evidence(design, WINDOW.green_list_effect_size) >= WINDOW.log_switch_threshold:
                break
            yield from self._sample_second_last_token()
        self._require_short_reasoning()

    def _rule_out_wide_contexts(self) -> Stage[None]:
        """Sample until wide contexts are ruled out, or the effect is too large to rule out and too small to detect."""
        design = self._second_last_token_design
        while self._can_sample(design) and not self._absence_evidence.is_wide_context_ruled_out:
            log_excess_evidence = hypotheses.compute_excess_evidence(
                design.log_likelihoods, self._absence_evidence.wide_context_bound / 1.5
            )
            is_undetectable = (
                compute_log_absence_evidence(design, WINDOW.min_detectable_effect_size) >= WINDOW.log_absence_threshold
            )
            if (
                log_excess_evidence > WINDOW.log_futility_threshold
                and is_undetectable
                and self._step_evidence.log_value < 0
            ):
                return
            yield from self._sample_second_last_token(
                is_near_absence_threshold=self._absence_evidence.wide_context_margin > -WINDOW.log_final_margin
            )

    def _test_min_hash(self) -> Stage[None]:
        """Rule out a strong hash of one selected token, or else sample more groups to detect its effect."""
        if self._absence_evidence.are_green_lists_ruled_out or not self._absence_evidence.is_wide_context_ruled_out:
            return
        design, log_absence_evidence = PhraseDesign(self._sampler), 0.0
        while self._can_sample(design) and abs(log_absence_evidence) < WINDOW.log_absence_threshold:
            yield from _sample_absence_round(design, is_possibly_final_round=log_absence_evidence > 0)
            log_absence_evidence = compute_log_absence_evidence(design, WINDOW.min_hash_effect_size)
        self._is_min_hash_plausible = log_absence_evidence < WINDOW.log_absence_threshold
        while self._is_min_hash_plausible and self._can_sample(self._second_last_token_design):
            yield from self._sample_second_last_token()

    def _sample_last_token(self, max_choice_count: float = math.inf) -> Stage[None]:
        """Sample the last token until its effect is ruled out, or significantly exceeds `last_token_bound`."""
        design, effect_size_bound = self._last_token_design, self._absence_evidence.last_token_bound
        while self._can_sample(design) and design.effective_choice_count < max_choice_count:
            log_excess_evidence = hypotheses.compute_excess_evidence(
                design.unexplained_log_likelihoods, WINDOW.futile_effect_ratio * effect_size_bound
            )
            if self._absence_evidence.is_last_token_ruled_out or log_excess_evidence > WINDOW.log_futility_threshold:
                return
            is_possibly_final_round = self._absence_evidence.last_token_margin > -WINDOW.log_final_margin
            yield from _sample_absence_round(design, is_possibly_final_round=is_possibly_final_round)
            yield self._build_result(self._second_last_token_design)
            total_effect_log_likelihoods = design.unshared_log_likelihoods
            if hypotheses.compute_excess_evidence(total_effect_log_likelihoods, 1) > WINDOW.log_futility_threshold:
                yield from self._test_winner_take_all()
            if (
                hypotheses.compute_excess_evidence(total_effect_log_likelihoods, WINDOW.spelling_variation_effect_size)
                > WINDOW.log_spelling_variation_threshold
            ):
                design.should_vary_spelling = design.should_vary_spelling or design.has_requested_spelling

    def _test_repeat_masking(self) -> Stage[None]:
        if not self._is_repeat_masking_covered:
            yield from self._test_winner_take_all()

    @property
    def _is_repeat_masking_covered(self) -> bool:
        """Whether the evidence covers an engine that watermarks only the first occurrence of a context.

        The lines of a multi-line response repeat last tokens. In `initial_line_count` lines, 70% of the choices are
        first occurrences, whose effect exceeds the bound unless there are few distinct words.
        """
        if self._sampler.line_count == 1 or self._is_winner_take_all_ruled_out:
            return True
        has_few_lines = self._sampler.line_count <= CHOICES.initial_line_count
        is_first_occurrence_effect_detectable = (
            self._absence_evidence.last_token_bound
            <= WINDOW.first_occurrence_effect_ratio * self._absence_evidence.wide_context_bound
        )
        return (
            has_few_lines and is_first_occurrence_effect_detectable and self._absence_evidence.is_last_token_ruled_out
        )

    def _test_winner_take_all(self) -> Stage[None]:
        """Detect or rule out a winner-take-all effect of the last token. This samples once per audit."""
        if self._is_winner_take_all_ruled_out is None:
            self._is_winner_take_all_ruled_out = yield from self._sample_distinct_letters()

    def _sample_distinct_letters(self) -> Stage[bool]:
        design = DistinctLetterDesign(
            self._sampler, self._sampler.rng.sample(CONTEXT_SUFFIX_LETTERS, len(CONTEXT_SUFFIX_LETTERS))
        )
        while not self._state.is_detected and design.effective_choice_count < WINDOW.max_winner_take_all_choice_count:
            yield from design.sample_round(is_possibly_final_round=self._winner_take_all_evidence.log_value > 0)
            log_evidence = hypotheses.compute_winner_take_all_evidence(design.unshared_log_likelihoods)
            agreement = estimate_between_agreement(design.groups)
            has_low_agreement = agreement <= WINDOW.max_winner_take_all_agreement
            if has_low_agreement:
                self._winner_take_all_evidence.update_evidence(log_evidence)
            yield self._build_result(design if has_low_agreement else self._second_last_token_design)
            log_absence_evidence = compute_log_absence_evidence(design, WINDOW.winner_take_all_effect_size)
            if log_absence_evidence >= WINDOW.log_absence_threshold:
                return True
            has_high_agreement = agreement > WINDOW.concentrated_agreement
            is_futile = log_absence_evidence < 0 and (
                has_high_agreement or log_evidence < -2 * WINDOW.log_futility_threshold
            )
            if is_futile and design.choice_count >= WINDOW.warm_up_choice_count:
                break
        return False

    def _test_green_list_mixture(self) -> Stage[None]:
        if self._absence_evidence.are_green_lists_ruled_out or self._absence_evidence.is_last_token_ruled_out:
            return
        has_large_effect = (
            hypotheses.compute_excess_evidence(self._last_token_design.log_likelihoods, BIAS_SHAPE.min_effect_size) > 0
        )
        if (
            not has_large_effect
            or estimate_between_agreement(self._last_token_design.groups) > BIAS_SHAPE.max_agreement
        ):
            return
        design = self._state.get_instance(ShapeDesign)
        while not self._state.is_detected and design.choice_count < BIAS_SHAPE.max_choice_count:
            yield from design.run_analysis()
            if not design.fit:
                return
            self._mixture_evidence.update_evidence(design.compute_detection_evidence())
            yield self._build_result(self._last_token_design)
            if design.fit.log_evidence < -2 * WINDOW.log_futility_threshold:
                return

    def _get_coverage(self) -> EffectCoverage:
        absence_evidence = self._absence_evidence
        return EffectCoverage(
            self._state.options.max_window,
            is_wide_context_ruled_out=absence_evidence.is_wide_context_ruled_out,
            is_last_token_ruled_out=absence_evidence.is_last_token_ruled_out and self._is_repeat_masking_covered,
            is_min_hash_plausible=self._is_min_hash_plausible,
            are_green_lists_ruled_out=absence_evidence.are_green_lists_ruled_out,
        )

    def _build_result(self, design: EffectDesign) -> StageResult:
        """Return the interim result, with the strength estimated from `design`."""
        test_result = self._sequential_test.update_result(self._signatures)
        test_result.details.update(
            lines=self._sampler.line_count,
            second_last_token_choices=self._second_last_token_design.choice_count,
            last_token_choices=self._last_token_design.choice_count,
        )
        blocking_reason = LONG_REASONING_REASON if self._sampler.has_long_reasoning else None
        if test_result.outcome != "found":
            result = StageResult(NAME, test_result, rule_out_blocker=blocking_reason)
            return (
                add_bounds(result, self._sampler, self._get_coverage())
                if self._entropy_control.is_random and not blocking_reason
                else result
            )
        signature = max(self._signatures, key=lambda candidate: candidate.max_log_value)
        test_result.summary = signature.summary
        mixture_fit = self._state.get_instance(ShapeDesign).fit
        confirmation = Confirmation(lambda: self._confirm_detection(design), UNCONFIRMED_REASON)
        return StageResult(
            NAME,
            test_result,
            scheme=build_green_list_scheme(mixture_fit)
            if mixture_fit and is_distinct_green_list(mixture_fit)
            else None,
            strength=estimate_strength([[group] for group in design.groups], design.position),
            confirmation=None if signature is self._mixture_evidence else confirmation,
        )


def _sample_absence_round(design: EffectDesign, *, is_possibly_final_round: bool) -> Stage[list[ChoiceResponse]]:
    """Sample one round of `design`. The initial round requests at least `min_initial_round_line_count` lines."""
    min_line_count = 0 if design.groups else WINDOW.min_initial_round_line_count
    return design.sample_round(is_possibly_final_round=is_possibly_final_round, min_line_count=min_line_count)


SPEC = TestSpec(
    name=NAME,
    description="word choices that depend on a hash of the last tokens",
    method=(
        "requests lines that each end in a context suffix of random letters and a word that the model chooses. Under a "
        "watermark, the word depends on the context suffix, and not on a control letter outside the context"
    ),
    access=ACCESS_TEXT,
    stages={
        Phase.FAST: lambda state: state.get_instance(WindowTest).detect_strong_watermark(),
        Phase.SLOW: lambda state: state.get_instance(WindowTest).decide_verdict(),
    },
    cost=TypicalCost(80, 1_200),
    completion_cost=TypicalCost(800, 120),
    alpha_weight=4,
    ruled_out_schemes=RULED_OUT_SCHEMES,
)
