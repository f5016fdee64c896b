"""Defaults, sample sizes and stopping rules.

The assumptions of each null hypothesis are separate from these, next to their statistic in `methods/`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class AuditParameters:
    """Defaults and ranges of the options."""

    default_alpha: float = 0.001
    max_alpha: float = 0.1
    default_context_width: int = 8
    """`default_context_width` is at least the default context width of every inference engine."""
    max_context_width: int = 32
    """The maximum length, in tokens, of the context that the prompts can hold constant."""


@dataclass(frozen=True)
class LogitParameters:
    """Parameters shared by the tests of logits."""

    max_round_size: int = 36
    """The maximum number of logit vectors per round, all of which are in memory at the same time."""
    max_token_count: int = 65_536
    """Vocabularies above `max_token_count` are subsampled: more tokens use memory and add almost no power."""
    min_vocabulary_fraction: float = 0.9
    """Below `min_vocabulary_fraction`, the tokens without logits may be a red list, which biases the modes' masses."""
    required_delta: float = 2
    """The default δ of green-list implementations. The outcome `clear` requires that this δ is ruled out."""


@dataclass(frozen=True)
class PairedDipParameters:
    """Sample sizes of `paired-dip`."""

    interim_analyses: tuple[tuple[str, int], ...] = (
        ("near", 1),
        ("far", 1),
        ("near", 8),
        ("far", 8),
        ("near", 50),
        ("far", 20),
    )
    """The suffix pair and the prefix count of each interim analysis: 140 queries in total, with equal α."""
    nugget_alpha_fraction: float = 0.02
    """The fraction of α for the nugget tests that follow those analyses, split equally between the suffix pairs."""
    dilution_query_count: int = 48
    """`dilution_query_count` queries detect an unwatermarked replica with 10% of the requests with probability 0.99."""
    max_relative_delta_width: float = 0.06
    max_gamma_width: float = 0.05
    """Estimation stops when the interval widths are within `max_relative_delta_width` · δ and `max_gamma_width`."""


@dataclass(frozen=True)
class UnigramParameters:
    """Sample sizes of `unigram`."""

    rounds_per_analysis: int = 7
    """`rounds_per_analysis` rounds contain 252 contexts, which usually rule out δ = 2 on real models."""
    analysis_count: int = 2
    """The second analysis runs only if the first is inconclusive. α is split equally between the analyses."""


@dataclass(frozen=True)
class RankStoppingRule:
    """Sample sizes and futility bounds of `rank`."""

    strong_choice_count: int = 64
    """The choice count that is sufficient to detect Gumbel and SynthID."""
    lines_per_request: int = 3
    choices_per_round: int = 24
    min_choice_count: int = 130
    """The choice count before the futility bound applies: a green list with δ = 2 must first be estimated."""
    min_log_growth_per_choice: float = 0.02
    max_choice_count: int = 800
    max_choice_count_without_logprobs: int = 8
    """After `max_choice_count_without_logprobs` choices, log-probabilities are requested only if any were returned."""
    min_ranked_choice_count: int = 32
    """Below `min_ranked_choice_count`, the e-process cannot detect a watermark, so the test rules out no scheme."""
    max_top_choice_fraction: float = 0.9
    """Above `max_top_choice_fraction`, the sampler has insufficient entropy for a watermark to have an effect."""
    min_shifted_fraction: float = 0.12
    """A green list shifts 2γ(1 − γ) of the tokens, which is at least 0.18 for γ from 0.1 to 0.9."""
    min_step_log_value: float = -3
    """The step test stops once its log e-value is below `min_step_log_value` (an e-value of about 1/20)."""
    digits: tuple[int, ...] = (3, 4, 6, 7, 8, 9)
    """Numbers that end in 0, 1, 2 or 5 have atypical continuation distributions."""


@dataclass(frozen=True)
class DiversityStoppingRule:
    """Sample sizes of `diversity` and of the key length estimate."""

    round_size: int = 14
    max_key_length: int = 256
    """The longest sequence that the test rules out: the default of Kuditipudi et al. (2023)."""
    min_response_count: int = 56
    """A key of `max_key_length` then gives `min_expected_pair_count` pairs with equal key offsets."""
    min_expected_pair_count: int = 6
    expected_pairs_per_collision: int = 6
    """The additional expected pairs that each collision requires, since not every pair with equal offsets collides."""
    max_response_count: int = 280
    estimation_round_size: int = 96
    max_estimation_round_count: int = 4
    min_distinct_response_count: int = 8
    """A count below `min_distinct_response_count` indicates a response cache, since the detection required more."""
    max_interval_ratio: float = 1.8
    """Estimation stops when the ratio of the key length's interval bounds is below `max_interval_ratio`."""


@dataclass(frozen=True)
class DescriptiveParameters:
    """Sample sizes of the paper's tests."""

    integer_count: int = 1_000
    first_integer_round_size: int = 100
    """The size of the first round. The audit fails if that round has no integer. The paper's prompt, whose responses
    are often invalid, uses `integer_round_size` instead."""
    integer_round_size: int = 450
    dip_prompt_count: int = 140
    dip_alpha: float = 0.05
    """`dip_prompt_count` and `dip_alpha` are from section 3.3 of the paper."""
    stored_prompt_count: int = 36
    """A result stores the measurements of `stored_prompt_count` prompts, for paired comparisons."""
    min_shared_prompt_count: int = 8
    reference_token_count: int = 8
    """The number of individual logits that are stored, since fine-tuning may preserve every summary statistic."""
    lorenz_point_count: int = 48


AUDIT = AuditParameters()
LOGITS = LogitParameters()
PAIRED_DIP = PairedDipParameters()
UNIGRAM = UnigramParameters()
RANK = RankStoppingRule()
DIVERSITY = DiversityStoppingRule()
DESCRIPTIVE = DescriptiveParameters()
