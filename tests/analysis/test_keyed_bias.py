"""`paired-dip` on a logit bias that is not a green list, and on noise that resembles a logit bias."""

import zlib
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from scipy.special import log_softmax

from markprobe_analysis.methods.nugget import run_nugget_test, select_token_pairs
from tests.support.low_rank import audit_logits

VOCABULARY_SIZE, HIDDEN_SIZE, SUFFIX_LENGTH = 9_000, 200, 8


def create_rng(*seed_parts):
    return np.random.default_rng(zlib.crc32(repr(seed_parts).encode()))


@cache
def create_embeddings(has_synonyms):
    """Return output embeddings. With `has_synonyms`, each token has a similar token, as in a trained model."""
    rng = create_rng("embeddings")
    embeddings = rng.standard_normal((VOCABULARY_SIZE, HIDDEN_SIZE), np.float32)
    if has_synonyms:
        embeddings[1::2] = embeddings[::2] + 0.3 * embeddings[1::2]
    return rng.permutation(embeddings) / np.float32(HIDDEN_SIZE**0.5)


@dataclass
class GaussianBiasModel:
    """Maps a context to logits. The words at `hashed_word_indices` seed a bias with standard deviation `sigma`."""

    sigma: float = 0
    hashed_word_indices: range = range(-1, 0)
    noise_sigma: float = 0
    last_word_scale: float = 0.1
    has_synonyms: bool = True
    transform_logits: object = np.asarray

    def __post_init__(self):
        self.noise_rng = create_rng("noise")

    def __call__(self, text):
        words = text.split()
        hidden_state = create_rng(words[:-SUFFIX_LENGTH]).normal(0, 0.5, HIDDEN_SIZE)
        hidden_state += create_rng(words).normal(0, 0.1, HIDDEN_SIZE)
        hidden_state += create_rng(words[-1]).normal(0, self.last_word_scale, HIDDEN_SIZE)
        logits = create_embeddings(self.has_synonyms) @ hidden_state.astype(np.float32)
        bias_rng = create_rng("key", [words[index] for index in self.hashed_word_indices])
        logits += bias_rng.normal(0, self.sigma, VOCABULARY_SIZE)
        logits += self.noise_rng.normal(0, self.noise_sigma, VOCABULARY_SIZE)
        return np.asarray(self.transform_logits(logits), np.float32)


def round_to_bfloat16(logits):
    return (logits - 20).astype(ml_dtypes.bfloat16)


@pytest.mark.parametrize(
    ("model", "expected_suffix_pair"),
    [
        (GaussianBiasModel(0.3), "near"),
        (GaussianBiasModel(2, transform_logits=round_to_bfloat16), "near"),
        (GaussianBiasModel(2, hashed_word_indices=range(-3, -2)), "far"),
    ],
    ids=["weak", "bfloat16", "third-last token"],
)
def test_gaussian_bias_is_detected_and_measured_without_additional_requests(model, expected_suffix_pair):
    report = audit_logits(model)
    assert (report.verdict, report.scheme.family, report.scheme.delta) == ("watermarked", "unknown", None)
    assert 0 < report.p_value <= report.alpha
    assert (report.usage.to_verdict.requests, report.test("paired-dip").details["endings"]) == (
        140,
        expected_suffix_pair,
    )
    strength = report.strength
    assert strength.measure == "standard deviation of the logit bias"
    assert strength.value == pytest.approx(model.sigma, rel=0.1)
    assert 0.75 * model.sigma < strength.low < strength.value < strength.high < 1.25 * model.sigma


def test_intervals_cover_sigma():
    model, rng, coverage_count = GaussianBiasModel(), np.random.default_rng(0), 0
    suffixes = (" A" * SUFFIX_LENGTH, " B" * SUFFIX_LENGTH)
    unbiased_logits = np.array([[model(f"{prefix}{suffix}") for prefix in range(12)] for suffix in suffixes])
    token_pairs = select_token_pairs([tuple(unbiased_logits)], seed=0)
    for sigma in np.geomspace(0.3, 5, 60):
        logits = unbiased_logits + rng.normal(0, sigma, (2, 1, VOCABULARY_SIZE))
        low, high = run_nugget_test(tuple(logits), token_pairs).sigma_interval
        coverage_count += low <= sigma <= high
    assert coverage_count >= 54


@pytest.mark.parametrize(
    "model",
    [
        GaussianBiasModel(last_word_scale=2, transform_logits=log_softmax),
        GaussianBiasModel(last_word_scale=2, has_synonyms=False),
        GaussianBiasModel(last_word_scale=2, noise_sigma=1),
        GaussianBiasModel(noise_sigma=0.1),
        GaussianBiasModel(0.05, last_word_scale=0),
    ],
    ids=[
        "large context effect",
        "untrained model",
        "noise exceeds neighbor distance",
        "noise exceeds effect",
        "sigma 0.05",
    ],
)
def test_context_effects_and_noise_are_not_detected(model):
    test_result = audit_logits(model, alpha=0.1).test("paired-dip")
    assert test_result.outcome != "found"
    assert test_result.p_value > 0.5


@pytest.mark.parametrize(("transform_logits", "is_rounded"), [(np.asarray, False), (round_to_bfloat16, True)])
def test_float32_is_recommended_only_for_rounded_logits(transform_logits, is_rounded):
    report = audit_logits(GaussianBiasModel(2, has_synonyms=False, transform_logits=transform_logits))
    assert (report.verdict, report.reason_code) == ("inconclusive", "noisy_logits")
    assert ("float32" in report.reason) == is_rounded


@pytest.mark.parametrize("prefix_scale", [0.001, 0.01])
def test_rounding_errors_do_not_define_neighbors(prefix_scale):
    """Logits near 0 have the smallest rounding errors, so unrelated tokens can have low variance across prefixes."""

    def compute_logits(text):
        hidden_state = create_rng(text).normal(0, prefix_scale, HIDDEN_SIZE)
        hidden_state += create_rng(text.split()[-1]).normal(0, 0.5, HIDDEN_SIZE)
        hidden_state += create_rng("shared").normal(0, 3, HIDDEN_SIZE)
        return (create_embeddings(False) @ hidden_state).astype(ml_dtypes.bfloat16).astype(np.float32)

    test_result = audit_logits(compute_logits, alpha=0.1).test("paired-dip")
    assert test_result.outcome != "found"
    assert "nugget_tests" not in test_result.details
