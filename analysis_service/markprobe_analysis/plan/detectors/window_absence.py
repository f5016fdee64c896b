"""The `window` test's evidence against a watermark, from its two designs."""

import numpy as np

from markprobe_analysis.methods import context_hypotheses as hypotheses
from markprobe_analysis.plan.sampling.effect_design import EffectDesign
from markprobe_analysis.plan.sampling.groups import estimate_between_agreement
from markprobe_analysis.plan.text_parameters import WINDOW


class AbsenceEvidence:
    """Combines the evidence of both designs by context width.

    A context of two or more tokens contains the varied letter of either design. A one-token context contains only
    the varied letter of `last_token_design`.
    """

    def __init__(self, second_last_token_design: EffectDesign, last_token_design: EffectDesign) -> None:
        self._second_last_token_design, self._last_token_design = second_last_token_design, last_token_design
        self.are_green_lists_ruled_out = False
        """Whether a logit test ruled out green lists, so that `last_token_design` must rule out only strong schemes."""

    @property
    def last_token_bound(self) -> float:
        """The smallest effect size to rule out for a one-token context."""
        return WINDOW.strong_effect_size if self.are_green_lists_ruled_out else WINDOW.green_list_effect_size

    @property
    def wide_context_bound(self) -> float:
        """The smallest effect size to rule out for a wider context, including that of a diluted watermark."""
        agreement = estimate_between_agreement(
            [*self._second_last_token_design.groups, *self._last_token_design.groups]
        )
        return min(hypotheses.compute_diluted_effect_size(agreement), WINDOW.green_list_effect_size)

    @property
    def last_token_margin(self) -> float:
        """The log evidence, minus its threshold, that the unexplained effect is below `last_token_bound`."""
        return (
            compute_log_absence_evidence(self._last_token_design, self.last_token_bound) - WINDOW.log_absence_threshold
        )

    @property
    def wide_context_margin(self) -> float:
        """The log evidence, minus its threshold, that a wider context's effect is below `wide_context_bound`."""
        effect_size_bound = self.wide_context_bound
        log_value = compute_log_absence_evidence(self._second_last_token_design, effect_size_bound)
        # An effect of the last token alone is not evidence for a wider context, so its e-value is averaged with 1.
        log_value += float(
            np.logaddexp(compute_log_absence_evidence(self._last_token_design, effect_size_bound), 0) - np.log(2)
        )
        return log_value - WINDOW.log_absence_threshold

    @property
    def is_last_token_ruled_out(self) -> bool:
        """Whether a one-token context is ruled out."""
        return self.last_token_margin >= 0

    @property
    def is_wide_context_ruled_out(self) -> bool:
        """Whether contexts of two or more tokens are ruled out."""
        return self.wide_context_margin >= 0


def compute_log_absence_evidence(design: EffectDesign, effect_size_bound: float) -> float:
    """Return the log e-value against an effect size of `effect_size_bound` or more in `design`."""
    return hypotheses.compute_absence_evidence(design.unexplained_log_likelihoods, effect_size_bound)
