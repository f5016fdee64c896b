"""`rank`: compares choices with the reported log-probabilities, from before or after watermarking."""

import math
from collections.abc import Sequence

from markprobe_analysis.methods.rank import RankProcess
from markprobe_analysis.methods.steps import StepProcess
from markprobe_analysis.plan.codes import ReasonCode, SchemeName
from markprobe_analysis.plan.controls.determinism import run_determinism_control
from markprobe_analysis.plan.detectors.window_claims import LONG_REASONING_REASON
from markprobe_analysis.plan.messages import describe_widths
from markprobe_analysis.plan.parameters import RANK
from markprobe_analysis.plan.sampling.choices import ChoiceResponse, ChoiceSampler
from markprobe_analysis.plan.sampling.effect_design import create_second_last_token_design
from markprobe_analysis.plan.sampling.groups import create_group
from markprobe_analysis.plan.sequential import SequentialTest
from markprobe_analysis.plan.spec import Phase, TestSpec, TypicalCost
from markprobe_analysis.plan.state import (
    AuditState,
    Confirmation,
    Reason,
    Stage,
    StageResult,
    build_inconclusive_result,
)
from markprobe_api.probe_design import SENTENCE_COUNT
from markprobe_api.results.report import Scheme, SchemeBound
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS, ACCESS_LOGPROBS
from markprobe_api.v1.evidence_pb2 import Numbers, Sample

NAME = "rank"
RULED_OUT_SCHEMES = (SchemeName.GUMBEL, SchemeName.DUAL_KEY, SchemeName.SYNTHID)

LOW_ENTROPY_REASON = Reason(
    ReasonCode.LOW_ENTROPY,
    "the target nearly always chose its most probable token, from greedy decoding or too little entropy; "
    "audit it at a higher --temperature",
)
UNCONFIRMED_REASON = Reason(
    ReasonCode.DETERMINISTIC_RESPONSES,
    "choices violate the order of the reported probabilities, but identical requests returned identical responses, "
    "as under a pinned seed or a response cache; disable it and audit again",
)
CONTEXT_FREE_BIAS_REASON = Reason(
    ReasonCode.CONTEXT_FREE_BIAS,
    "choices violate the order of the reported probabilities equally after every context, as under logit bias, "
    "a pinned seed or a context-free (Unigram) watermark; remove any bias or seed",
)


class RankTest:
    """Two e-processes with half of the test's α each: on the ranks of choices, and on steps in log-probabilities."""

    def __init__(self, state: AuditState) -> None:
        self._state, self._sampler = state, state.get_instance(ChoiceSampler)
        self._rank_process, self._step_process = RankProcess(), StepProcess()
        self._sequential_test = SequentialTest(state, NAME, process_count=2)
        self._has_window_test = "window" in state.test_alphas

    def detect_strong_watermark(self) -> Stage[None]:
        """Evaluate the first choices of the `window` test if it runs, and otherwise sample new choices."""
        self._sampler.should_request_logprobs = True
        if self._has_window_test:
            self._sampler.observers.append(self._observe_responses)
            return
        design = self._state.get_instance(create_second_last_token_design)
        while design.effective_choice_count < RANK.strong_choice_count and not self._state.is_detected:
            yield from self._observe_responses((yield from design.sample_round(is_possibly_final_round=True)))

    def detect_weak_watermark(self) -> Stage[StageResult | None]:
        """Sample a small category, whose distribution the reported log-probabilities cover almost completely."""
        if self._rank_process.choice_count:
            yield from self._sample_steps()
        # The process fits each context separately, so a group has few contexts. A second group is sampled because
        # all contexts of the first may have the same most frequent token.
        for _ in range(2):
            yield from self._sample_contexts()
        self._sampler.should_request_logprobs = False
        return None if self._state.is_detected else self._build_final_result()

    def _observe_responses(self, responses: Sequence[ChoiceResponse]) -> Stage[None]:
        """Add one round of `responses`, none of which may come from a response cache."""
        rank_process, sampler = self._rank_process, self._sampler
        for request, choices in responses:
            for choice in choices:
                if logprobs := {candidate.token: candidate.logprob for candidate in choice.candidates}:
                    line = request.lines[choice.line]
                    penalized_tokens = {candidate.token for candidate in choice.candidates if candidate.in_context}
                    context = line.category_index, line.template_id, line.suffix
                    rank_process.observe_choice(context, choice.line, logprobs, choice.token, penalized_tokens)
        sampler.should_request_logprobs = (
            bool(rank_process.choice_count) or sampler.choice_count < RANK.max_choice_count_without_logprobs
        )
        if rank_process.choice_count:
            yield self._build_partial_result()

    def _sample_contexts(self) -> Stage[None]:
        sampler, rank_process = self._sampler, self._rank_process
        group = create_group(sampler, 0, sampler.draw_base_template_id(), 1)
        line_count = min(sampler.line_count, RANK.lines_per_request)
        lines = [group.build_line(index) for index in range(max(line_count, 2))]
        initial_choice_count, min_log_value = sampler.choice_count, rank_process.log_value
        while rank_process.choice_count and not rank_process.is_confounded and not self._state.is_detected:
            request_count = RANK.choices_per_round // line_count
            requests = [sampler.build_request(sampler.rng.sample(lines, line_count)) for _ in range(request_count)]
            if self._state.target.access == ACCESS_LOGITS:
                # Only a lab model has both logits and text. It caches no response, and evaluates equal prompts once.
                for request in requests:
                    request.example_seed = requests[0].example_seed
            yield from self._observe_responses((yield from sampler.request_choices(requests)))
            min_log_value, choice_count = (
                min(min_log_value, rank_process.log_value),
                sampler.choice_count - initial_choice_count,
            )
            required_growth = RANK.min_log_growth_per_choice * (choice_count - RANK.min_choice_count) + 1
            is_futile = (
                choice_count >= RANK.min_choice_count and rank_process.log_value - min_log_value < required_growth
            )
            if is_futile or choice_count >= RANK.max_choice_count:
                return

    def _sample_steps(self) -> Stage[None]:
        """Compare numbers that differ in the last digit, each prompt once, while their log-probabilities differ."""
        step_process = self._step_process
        for sentence_index in range(SENTENCE_COUNT):
            observations = yield [
                Sample(numbers=Numbers(sentence=sentence_index, digit=digit)) for digit in RANK.digits
            ]
            distributions = [
                {candidate.token: candidate.logprob for candidate in observation.followers}
                for observation in observations
                if observation.followers
            ]
            distributions = self._sampler.rng.sample(distributions, len(distributions))
            for left_logprobs, right_logprobs in zip(distributions[::2], distributions[1::2], strict=False):
                step_process.observe_pair(left_logprobs, right_logprobs)
            yield self._build_partial_result()
            is_unshifted = step_process.shifted_token_count < RANK.min_shifted_fraction * step_process.token_count
            is_unusable = sentence_index >= 2 and not step_process.token_count
            is_futile = step_process.e_process.log_value < RANK.min_step_log_value
            if self._state.is_detected or is_unshifted or is_unusable or is_futile:
                return

    def _build_partial_result(self) -> StageResult:
        test_result = self._sequential_test.update_result([self._rank_process, self._step_process.e_process])
        test_result.details.update(
            choices=self._rank_process.choice_count, control=self._rank_process.max_control_log_value / math.log(10)
        )
        if test_result.outcome != "found":
            return StageResult(NAME, test_result)
        if self._step_process.e_process.max_log_value > self._rank_process.max_log_value:
            test_result.summary = "the log-probabilities change in equal steps between contexts, as under a green list"
            return StageResult(NAME, test_result, scheme=Scheme(family="red_green"))
        test_result.summary = (
            "in each context, tokens with lower reported probabilities were repeatedly sampled more often"
        )
        return StageResult(NAME, test_result, confirmation=Confirmation(self._confirm_detection, UNCONFIRMED_REASON))

    def _confirm_detection(self) -> Stage[bool]:
        """Run the determinism control.

        With a pinned seed, a small semantic effect can select the same tokens in every response.
        """
        self._sampler.should_request_logprobs = False
        return run_determinism_control(self._state, self._state.get_instance(create_second_last_token_design))

    def _build_final_result(self) -> StageResult:
        rank_process, test_result = self._rank_process, self._sequential_test.result
        if not rank_process.choice_count:
            return self._build_unusable_result(ReasonCode.NO_LOGPROBS, "the target returned no log-probabilities")
        if self._sampler.has_long_reasoning:
            return build_inconclusive_result(test_result, LONG_REASONING_REASON)
        if rank_process.top_choice_count > RANK.max_top_choice_fraction * rank_process.choice_count:
            return build_inconclusive_result(test_result, LOW_ENTROPY_REASON)
        if rank_process.is_confounded:
            return build_inconclusive_result(test_result, CONTEXT_FREE_BIAS_REASON)
        if rank_process.ranked_choice_count < RANK.min_ranked_choice_count:
            return self._build_unusable_result(
                ReasonCode.NO_LOGPROBS,
                f"only {rank_process.ranked_choice_count} choices had usable log-probabilities, expected at least "
                f"{RANK.min_ranked_choice_count}",
            )
        widths = self._sampler.get_covered_widths(1)
        if not widths:
            clause = (
                "the target changed the text around the context suffix, so its log-probabilities cover no context width"
            )
            return self._build_unusable_result(ReasonCode.CONTEXT_NOT_COVERED, clause)
        test_result.outcome = "clear"
        test_result.summary = f"{rank_process.choice_count} choices followed the order of the reported probabilities"
        bound = f"{describe_widths(widths)}, applied to every token after the log-probabilities are reported"
        return StageResult(
            NAME, test_result, ruled_out=[SchemeBound(scheme=scheme, bound=bound) for scheme in RULED_OUT_SCHEMES]
        )

    def _build_unusable_result(self, reason_code: ReasonCode, clause: str) -> StageResult:
        """Return the result for unusable log-probabilities. The `window` test, if it runs, decides the verdict."""
        test_result = self._sequential_test.result
        test_result.outcome, test_result.summary = (
            "described" if self._has_window_test else "unsure",
            f"{clause}; use the window test",
        )
        return StageResult(NAME, test_result, reason_code)


SPEC = TestSpec(
    name=NAME,
    description="choices that violate the reported log-probabilities, and weak green lists",
    method=(
        "compares the model's word choices with the probabilities that it reports. Under a watermark, different "
        "low-probability words are consistently oversampled in each context"
    ),
    access=ACCESS_LOGPROBS,
    stages={
        Phase.FAST: lambda state: state.get_instance(RankTest).detect_strong_watermark(),
        Phase.MEDIUM: lambda state: state.get_instance(RankTest).detect_weak_watermark(),
    },
    cost=TypicalCost(100, 280),
    completion_cost=TypicalCost(330, 130),
    alpha_weight=4,
    ruled_out_schemes=RULED_OUT_SCHEMES,
)
