"""Stable identifiers that reports contain. The values are public, and occur in stored reports."""

from enum import StrEnum


class ReasonCode(StrEnum):
    """Why a test or an audit has its result: the report's `reason_code`."""

    WATERMARK_DETECTED = "watermark_detected"
    SCHEMES_RULED_OUT = "schemes_ruled_out"
    NO_VERDICT_SOUGHT = "no_verdict_sought"

    UNFINISHED = "unfinished"
    BUDGET_EXHAUSTED = "budget_exhausted"

    REFUSED = "refused"
    UNUSABLE_RESPONSES = "unusable_responses"
    CONTEXT_NOT_COVERED = "context_not_covered"
    REQUESTS_FAILED = "requests_failed"
    NO_LOGPROBS = "no_logprobs"
    PARTIAL_VOCABULARY = "partial_vocabulary"
    REASONING = "reasoning"

    GREEDY_DECODING = "greedy_decoding"
    PINNED_SEED = "pinned_seed"
    RESPONSE_CACHE = "response_cache"
    DETERMINISTIC_RESPONSES = "deterministic_responses"
    """Greedy decoding, a pinned seed or a response cache, which the evidence does not distinguish."""
    LOW_ENTROPY = "low_entropy"

    AMBIGUOUS_EFFECT = "ambiguous_effect"
    ONE_TOKEN_CONTEXT_NOT_RULED_OUT = "one_token_context_not_ruled_out"
    """The production schemes are ruled out at context widths above 1, but not at width 1."""
    DIFFERS_FROM_REFERENCE = "differs_from_reference"
    CONTEXT_FREE_BIAS = "context_free_bias"
    CLUSTERED_LOGITS = "clustered_logits"
    NOISY_LOGITS = "noisy_logits"


class SchemeName(StrEnum):
    """The watermark schemes that `ruled_out` and `not_ruled_out` list. Each appears in at least one of the two."""

    GUMBEL = "gumbel"
    DUAL_KEY = "dual_key"
    SYNTHID = "synthid"
    TEXTGRAIN = "textgrain"
    GREEN_LIST = "green_list"
    MIN_HASH_GREEN_LIST = "min_hash_green_list"
    UNIGRAM = "unigram"
    FIXED_SEQUENCE = "fixed_sequence"
    DIPMARK = "dipmark"
    DILUTED = "diluted"
    """Any scheme on fewer than 40% of the tokens or responses."""
    CROSS_REQUEST_MASKING = "cross_request_masking"
    """Any scheme that masks a context that occurred in an earlier request."""
    WIDE_CONTEXT = "wide_context"
    """Any scheme whose context is wider than `max_window`."""
    PER_RESPONSE_NONCE = "per_response_nonce"
    POST_GENERATION = "post_generation"


class Measure(StrEnum):
    """The values of `Estimate.measure`. Only equal measures are compared, also with stored baselines."""

    DELTA = "delta"
    SIGMA = "standard deviation of the logit bias"
    SECOND_LAST_TOKEN_EFFECT = "fraction of choices set by the second-last token"
    LAST_TOKEN_EFFECT = "fraction of choices set by the last token"
    CHOICE_DIVERSITY_LOSS = "diversity loss of repeated choices"
    RESPONSE_COLLISION_PROBABILITY = "repeats"
