"""The carryover control. A model that derives its word from a letter maps that letter to both `mango` and `Mango`.

The two spellings are unrelated inputs to a hash, so a watermark's biases do not carry over. If the target ignores
the requested spelling, the suffix's last letter changes instead, which also gives a hash unrelated biases.
"""

import math
from collections.abc import Sequence
from copy import deepcopy

import numpy as np

from markprobe_analysis.methods.agreement import AgreementResult, compute_bernoulli_log_ratio
from markprobe_analysis.methods.context_effect import compute_log_likelihoods
from markprobe_analysis.methods.context_hypotheses import compute_carryover_log_ratio
from markprobe_analysis.plan.sampling.choices import ChoiceSampler
from markprobe_analysis.plan.sampling.effect_design import EffectDesign
from markprobe_analysis.plan.sampling.groups import ContextGroup, build_requests, estimate_agreements
from markprobe_analysis.plan.state import Stage
from markprobe_analysis.plan.text_parameters import CARRYOVER, GROUPS
from markprobe_api.probe_design import CONTEXT_SUFFIX_LETTERS


def rule_out_carryover(sampler: ChoiceSampler, design: EffectDesign) -> Stage[bool]:
    """Resample the largest groups of `design` with another spelling or suffix. Return True if no bias carries over."""
    groups_by_category = {
        group.category: group for group in sorted(design.groups, key=lambda group: len(group.choices))
    }
    groups = sorted(groups_by_category.values(), key=lambda group: -len(group.choices))
    groups = groups[: max(sampler.line_count, GROUPS.min_group_count)]
    log_ratio = None
    if design.has_requested_spelling:
        log_ratio = yield from _sample_carryover(sampler, design, deepcopy(groups), is_capitalized=True)
    if log_ratio is None and design.position > 1:
        groups = deepcopy(groups)
        for group in groups:
            last_letter = sampler.rng.choice(
                [letter for letter in CONTEXT_SUFFIX_LETTERS if letter not in "".join(group.suffixes)]
            )
            group.suffixes = [suffix[:-1] + last_letter for suffix in group.suffixes]
        log_ratio = yield from _sample_carryover(sampler, design, groups, is_capitalized=False)
    return log_ratio is not None and log_ratio < 0


def _sample_carryover(
    sampler: ChoiceSampler, design: EffectDesign, groups: Sequence[ContextGroup], *, is_capitalized: bool
) -> Stage[float | None]:
    """Add choices to `groups` until the log likelihood ratio of a carryover reaches a threshold, and return it.

    The result is None if the target ignores the requested capitalization.
    """
    groups_by_category = {group.category: group for group in groups}
    start_indices = [len(group.choices) for group in groups]
    line_count, log_ratio = min(sampler.line_count, len(groups)), 0.0
    agreement = AgreementResult(*np.mean(estimate_agreements(groups) or [AgreementResult(0, 0)], axis=0))
    is_strong_effect = agreement.within_context > min(
        agreement.between_contexts + CARRYOVER.min_strong_excess_agreement,
        CARRYOVER.min_strong_agreement_ratio * agreement.between_contexts,
    )
    requested_line_count = choice_count = compliant_choice_count = 0
    while CARRYOVER.log_accept_threshold < log_ratio < CARRYOVER.log_reject_threshold:
        if requested_line_count >= CARRYOVER.max_line_count:
            break
        request_count = math.ceil(max(CARRYOVER.min_round_line_count, requested_line_count / 4) / line_count)
        requested_line_count += request_count * line_count
        requests = build_requests(sampler, groups, request_count)
        for request in requests:
            request.capitalized = is_capitalized
        for request, choices in (yield from sampler.request_choices(requests)):
            choice_count += len(choices)
            for choice in (choice for choice in choices if choice.word[0].isupper() or not is_capitalized):
                compliant_choice_count += 1
                line = request.lines[choice.line]
                groups_by_category[line.category_index].add_choice(line, choice.word, spelling_index=1)
        if 2 * compliant_choice_count < choice_count and choice_count >= CARRYOVER.min_compliance_choice_count:
            return None
        if is_strong_effect:
            log_ratio = _compute_agreement_log_ratio(agreement, groups, start_indices)
        else:
            log_ratio = _compute_effect_log_ratio(design, groups, start_indices)
    return log_ratio


def _compute_agreement_log_ratio(
    agreement: AgreementResult, groups: Sequence[ContextGroup], start_indices: Sequence[int]
) -> float:
    """Return the log likelihood ratio that a suffix's word recurs with the other spelling or suffix.

    Unlike `_compute_effect_log_ratio`, this counts a previously unobserved word as evidence.
    """
    match_fractions = []
    for group, start_index in zip(groups, start_indices, strict=True):
        for suffix_index, _, _, word_index in group.choices[start_index:]:
            if match_flags := [
                word_index == previous_word_index
                for previous_suffix_index, _, _, previous_word_index in group.choices[:start_index]
                if previous_suffix_index == suffix_index
            ]:
                match_fractions.append(sum(match_flags) / len(match_flags))
    high_probability, low_probability = (
        np.interp(fraction, (0, 1), agreement[::-1]) for fraction in CARRYOVER.carryover_fractions
    )
    return compute_bernoulli_log_ratio(sum(match_fractions), len(match_fractions), high_probability, low_probability)


def _compute_effect_log_ratio(
    design: EffectDesign, groups: Sequence[ContextGroup], start_indices: Sequence[int]
) -> float:
    new_log_likelihoods = []
    for group, start_index in zip(groups, start_indices, strict=True):
        if len(group.choices) > start_index:
            suffix_indices, _, spelling_indices, word_indices = np.array(group.choices).T
            new_log_likelihoods.append(
                compute_log_likelihoods(
                    suffix_indices,
                    word_indices,
                    len(group.suffixes),
                    start_index=start_index,
                    spelling_indices=spelling_indices,
                )
            )
    if not new_log_likelihoods:
        return 0
    return compute_carryover_log_ratio(design.unshared_log_likelihoods, np.array(new_log_likelihoods))
