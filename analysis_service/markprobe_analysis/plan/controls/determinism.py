"""The determinism control. Without sampling noise, the semantics of a letter can determine a choice.

Only a strong effect that is absent at the control letter is then evidence of a watermark.
"""

from markprobe_analysis.methods.context_hypotheses import compute_excess_evidence, compute_step_evidence
from markprobe_analysis.plan.controls.entropy import EntropyControl
from markprobe_analysis.plan.sampling.effect_design import EffectDesign
from markprobe_analysis.plan.state import AuditState, Stage
from markprobe_analysis.plan.text_parameters import WINDOW


def run_determinism_control(state: AuditState, design: EffectDesign) -> Stage[bool]:
    """Return whether `design` has a strong effect that exceeds its control's, or the target's sampling is random."""
    # While both log evidence values are positive, sampling `design` requires fewer requests than the entropy control.
    if (yield from _sample_until_decided(design, min_log_value=0)):
        return True
    if (yield from state.get_instance(EntropyControl).check_randomness()):
        return True
    return (yield from _sample_until_decided(design, -WINDOW.log_futility_threshold))


def _sample_until_decided(design: EffectDesign, min_log_value: float) -> Stage[bool]:
    """Return True once effect and step evidence reach their thresholds, or False if one drops to `min_log_value`."""
    while True:
        log_likelihoods = design.unshared_log_likelihoods
        strong_effect_evidence = compute_excess_evidence(log_likelihoods, WINDOW.strong_effect_size)
        step_evidence = WINDOW.log_deterministic_step_threshold
        if design.position > 1:
            step_evidence = compute_step_evidence(log_likelihoods, design.control_log_likelihoods)
        if (
            strong_effect_evidence > WINDOW.log_strong_threshold
            and step_evidence >= WINDOW.log_deterministic_step_threshold
        ):
            return True
        is_at_choice_limit = design.effective_choice_count >= WINDOW.max_deterministic_choice_count
        if is_at_choice_limit or min(strong_effect_evidence, step_evidence) <= min_log_value:
            return False
        yield from design.sample_round(is_possibly_final_round=True)
