"""Sample sizes and stopping rules of the tests and estimators that use word choices.

They determine cost and power. The assumptions of the p-value are in `methods/context_hypotheses.py`.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ChoiceParameters:
    """Line counts and failure limits of word-choice requests."""

    initial_line_count: int = 8
    max_line_count: int = 32
    min_usable_fraction: float = 0.7
    """If more than this fraction of lines are usable, the line count increases to `max_line_count`."""
    min_usable_fraction_at_max_lines: float = 0.5
    """Below this usable fraction, the line count reverts to `initial_line_count`.

    SmolLM2-1.7B reliably generates 8 requested lines, but only 25% of 32 requested lines.
    """
    min_choices_per_response: float = 2.5
    choice_count_tolerance: int = 4
    """If the total shortfall from `min_choices_per_response` exceeds this count, the line count drops to 1."""
    max_consecutive_refusals: int = 4
    max_consecutive_unusable_responses: int = 24
    max_consecutive_unusable_completions: int = 64
    """Replaces `max_consecutive_unusable_responses` for a base model, which follows the format less often."""
    unusable_limit_multiplier: int = 4
    """Multiplies both `max_consecutive_unusable_*` limits after the first usable choice."""
    max_reasoning_tokens_per_line: float = 0.5
    """A choice and its separator use at least two tokens, so reasoning at this rate contains at most 25% of choices."""
    max_reasoning_fraction: float = 0.1
    """If a larger fraction of responses exceeds `max_reasoning_tokens_per_line`, no scheme is ruled out."""
    dominant_format_fraction: float = 2 / 3
    min_mixed_format_response_count: int = 8
    """A format is selected once it reaches `dominant_format_fraction`, or after this many responses."""


@dataclass(frozen=True)
class GroupParameters:
    """Sizes of the context groups and sampling rounds that estimate an effect size."""

    level_count: int = 4
    min_group_count: int = 4
    """One group is insufficient for a detection, so single-line requests alternate between this many groups."""
    min_absence_group_count: int = 8
    """The minimum group count for ruling out a watermark, since each group's evidence of absence is bounded."""
    max_choice_count: int = 240
    """A group is replaced at this choice count, since further choices add little information."""
    max_distinct_letter_choice_count: int = 32
    """The choice limit of a distinct-letter group. It is low because few choices detect a winner-take-all effect."""
    warm_up_line_count: int = 12
    min_usable_fraction: float = 0.12
    """A group below this usable fraction is replaced, not counting its first `warm_up_line_count` lines.

    A watermark can cause a small model to copy one line incorrectly in every response.
    """
    min_effective_fraction: float = 0.4
    """A requested line counts as at least this fraction of a choice towards a limit on choices."""
    min_round_line_count: int = 12
    initial_round_request_count: int = 2
    round_growth: float = 0.4
    final_round_growth: float = 0.12
    """A round's size as a fraction of all earlier requests. Replaces `round_growth` if the round may be final."""


@dataclass(frozen=True)
class WindowStoppingRule:
    """Thresholds at which the `window` test switches its design or stops sampling."""

    alpha_fractions: tuple[float, float, float] = (0.8, 0.1, 0.1)
    """The fractions of α for a second-last-token step, a winner-take-all last token, and a green-list mixture."""
    green_list_effect_size: float = 0.8
    """A green list with δ = 2 has an effect size of 0.85 to 1.1 on recorded models."""
    min_hash_effect_size: float = 1.6
    """A min-hash of four tokens with δ = 4 has an effect size of 2 to 3 when three of the tokens vary."""
    strong_effect_size: float = 2.8
    """Gumbel sampling and SynthID exceed this effect size at temperatures of 0.5 and above."""
    log_absence_threshold: float = math.log(100)
    """A watermark with an effect of exactly the bound is ruled out in at most one audit in 100."""
    log_switch_threshold: float = 0.5
    """At this log evidence of absence, the test switches to the last token, which can rule out all widths."""
    log_final_margin: float = 2
    """If the log evidence of absence is within this margin of `log_absence_threshold`, the next round may be final."""
    log_futility_threshold: float = 3
    futile_effect_ratio: float = 0.8
    """An effect that significantly exceeds this fraction of its bound cannot be ruled out."""
    first_occurrence_effect_ratio: float = 2.5
    """A watermark on 70% of the choices has at least this many times the effect of a watermark on 40%."""
    log_strong_threshold: float = 1
    """The log likelihood ratio for `strong_effect_size` that a deterministic sampler requires for a detection."""
    log_deterministic_step_threshold: float = math.log(100)
    """The log evidence of a step that a detection also requires if the sampler is deterministic."""
    warm_up_choice_count: int = 100
    min_strong_log_growth: float = 0.01
    """After `warm_up_choice_count` choices, each choice must add this log evidence for `strong_effect_size`."""
    max_choice_count: int = 2_000
    max_choices_per_line: int = 350
    """Each position's limit is `max_choice_count` plus this value times the lines per response."""
    min_initial_round_line_count: int = 80
    """Fewer lines cannot reach any threshold, so this many are requested in the initial round."""
    mixture_last_token_choice_count: int = 2_000
    """After this many last-token choices, the green-list mixture is tested before further sampling."""
    initial_last_token_choice_count: int = 600
    """Last-token sampling beyond this choice count is deferred until wider contexts are tested, to reduce cost."""
    min_detectable_effect_size: float = 0.5
    max_deterministic_choice_count: int = 1_200
    """The choice limit for the second-last token if identical requests return identical responses."""
    degenerate_agreement: float = 0.6
    """Above this agreement between contexts, sampling stops because choices contain too little information."""
    winner_take_all_effect_size: float = 5.6
    """The effect-size bound at which a winner-take-all last token is ruled out."""
    max_winner_take_all_choice_count: int = 1_500
    max_winner_take_all_agreement: float = 0.25
    """The maximum between-context agreement at which winner-take-all evidence counts.

    A temperature at which a small bias determines the word also concentrates the words.
    """
    concentrated_agreement: float = 0.35
    """Above this agreement, further groups are unlikely to reduce the mean to `max_winner_take_all_agreement`."""
    log_spelling_variation_threshold: float = 2
    spelling_variation_effect_size: float = 0.35
    """Above this last-token effect size, requests use two spellings to separate semantic effects from a hash."""
    min_lowercase_fraction: float = 0.8
    """At or below this fraction of lowercase words, the target is assumed to ignore the requested spelling."""


@dataclass(frozen=True)
class BiasShapeParameters:
    """Sample sizes and thresholds of the green-list mixture fit."""

    level_count: int = 12
    lines_per_group: int = 4
    analysis_choice_counts: tuple[int, ...] = (480, 720)
    """The choices per group at each interim analysis. With fewer, the likelihood is biased against the mixture."""
    round_count_per_analysis: int = 2
    max_choice_count: int = 6_000
    max_agreement: float = 0.3
    """The maximum between-context agreement. With fewer than four frequent words, a mixture may fit by chance."""
    min_effect_size: float = 0.5
    max_gamma_bias: float = 0.125
    """Subtracted from the lower bound of γ, since the fit uses the most frequent words, which are more often green."""
    max_distinct_delta: float = 2.6
    max_distinct_gamma: float = 0.4
    """A fit above both `max_distinct_delta` and `max_distinct_gamma` is not classified as a green list.

    DiPmark, which removes half of the probability mass, gives such a fit.
    """


@dataclass(frozen=True)
class EntropyParameters:
    """Parameters of the sequential test of whether identical requests return different responses."""

    random_agreement: float = 0.55
    """The agreement between repeated requests to hosted models, for a choice among four words."""
    deterministic_agreement: float = 0.92
    """The agreement under greedy decoding. It is below 1 because batching occasionally changes a choice."""
    log_threshold: float = math.log(100)
    max_choices_per_response: int = 3
    """Limits the weight of one response, since a watermark may be enabled or disabled per response."""
    round_request_count: int = 4
    max_request_count: int = 64
    diagnosis_request_count: int = 16
    max_cached_agreement: float = 0.5
    """Below this agreement between requests with different tags, repetition is attributed to a response cache.

    A new tag bypasses a cache and yields an independent sample, but does not change greedy decoding's output.
    """
    max_shifted_agreement: float = 0.25
    """Below this agreement between positions, the seed is classified as pinned: each position uses different noise."""


@dataclass(frozen=True)
class CarryoverParameters:
    """Parameters of the sequential test of whether a detected effect carries over to another form of its lines."""

    log_accept_threshold: float = -3.5
    log_reject_threshold: float = 8
    """The log likelihood ratio for rejection. A false rejection discards a detection, so the threshold is high."""
    min_strong_excess_agreement: float = 0.4
    min_strong_agreement_ratio: float = 4
    """Either threshold selects the agreement test. With many rare words, the likelihood ratio is uninformative."""
    carryover_fractions: tuple[float, float] = (0.8, 0.05)
    """The fraction of a strong effect that carries over if the effect is semantic, and if a hash causes it."""
    min_round_line_count: int = 8
    min_compliance_choice_count: int = 16
    """If fewer than half of this many choices are capitalized, the target ignores the requested spelling."""
    max_line_count: int = 600


@dataclass(frozen=True)
class FamilyParameters:
    """Parameters of the repeated single-line requests that classify a sampling scheme."""

    request_count: int = 12
    repeat_count: int = 4
    """The repetitions of each request, in each of two sets of `request_count` requests."""
    max_resampled_request_count: int = 6
    min_resampled_request_count: int = 6
    """Requests with two distinct words are resampled. With fewer requests, a tournament may yield only two words."""
    max_between_context_agreement: float = 0.5
    max_weak_diversity_loss: float = 0.4
    """The diversity loss of a green list is below this value."""
    between_context_agreements: tuple[float, float] = (0, 0.1)
    min_strong_diversity_losses: tuple[float, float] = (0.44, 0.7)
    """Linearly interpolated over `between_context_agreements`: a tournament retains more words of a larger set.

    On recorded models, SynthID's diversity loss is usually above the threshold. That of TextSeal2, which belongs to
    no family, is below the threshold.
    """
    min_tagged_agreement: float = 0.8
    max_request_count: int = 150
    """The request limit for a paid target. A green list that requires more requests remains unclassified."""
    green_list_log_threshold: float = math.log(50)
    max_green_list_choice_count: int = 3_000


@dataclass(frozen=True)
class WidthParameters:
    """Parameters of context-width estimation, from pairs of requests that differ in one letter."""

    max_line_count: int = 8
    pairs_per_round: int = 16
    min_agreement_difference: float = 0.1
    calibration_z_score: float = 4
    max_round_count: int = 16
    hypothesis_margin: float = 0.25
    """Each hypothesis is shifted from its calibrated agreement towards the other by this fraction of the difference."""
    log_threshold: float = 4
    initial_positions: tuple[int, ...] = (5, 4)
    """The positions that are tested first, since most engines hash 4 tokens."""
    max_suffix_length: int = 12


@dataclass(frozen=True)
class StrengthParameters:
    """Sample sizes of strength estimation, which uses newly sampled groups."""

    choices_per_group: int = 12
    max_line_count: int = 16
    min_choice_count: int = 600
    min_request_count: int = 108
    """The fraction of watermarked responses can only be estimated from many responses, regardless of their length."""
    default_request_count: int = 2_500
    max_request_limit: int = 100_000
    """With `no_early_stop`, `default_request_count` replaces a `budget.max_requests` above this value."""


CHOICES = ChoiceParameters()
GROUPS = GroupParameters()
WINDOW = WindowStoppingRule()
BIAS_SHAPE = BiasShapeParameters()
ENTROPY = EntropyParameters()
CARRYOVER = CarryoverParameters()
FAMILY = FamilyParameters()
WIDTH = WidthParameters()
STRENGTH = StrengthParameters()
