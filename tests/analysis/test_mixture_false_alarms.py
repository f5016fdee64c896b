"""Unwatermarked targets whose last-token bias fits a green-list mixture."""

import math
from dataclasses import replace

import numpy as np
import pytest

from markprobe_analysis.methods.bias_shape import (
    MAX_GROUP_LOG_EVIDENCE,
    MISSING_COUNT,
    compute_detection_evidence,
    compute_shape_likelihoods,
    fit_green_list,
)
from tests.support.audit import run_audit
from tests.support.simulation import SimulatedModel, build_synthetic_recording

CONTEXT_COUNT, WORD_COUNT = 12, 32
BASE_LOGITS = -0.4 * np.log1p(np.arange(WORD_COUNT))
LOG_THRESHOLD = math.log(10_000)


def sample_word_counts(rng, biases):
    weights = np.exp(BASE_LOGITS + biases)
    return rng.multinomial(60, weights / weights.sum(1, keepdims=True))


def compute_fit_evidence(count_tables):
    return fit_green_list(list(map(compute_shape_likelihoods, count_tables))).log_evidence


def draw_natural_biases(rng):
    return 0.5 * rng.normal(size=(CONTEXT_COUNT, WORD_COUNT))


def test_top_k_truncation_is_no_detection_evidence():
    rng, count_tables = np.random.default_rng(0), []
    for _ in range(4):
        biases = draw_natural_biases(rng)
        is_truncated = (-BASE_LOGITS - biases).argsort().argsort() >= 10
        count_tables.append(sample_word_counts(rng, biases - 99 * is_truncated))
    assert compute_fit_evidence(count_tables) > LOG_THRESHOLD
    assert compute_detection_evidence(count_tables) < 0


@pytest.mark.parametrize(("group_count", "is_detection_expected"), [(1, False), (3, True)])
def test_green_list_detection_requires_several_groups(group_count, is_detection_expected):
    rng = np.random.default_rng(0)
    count_tables = [
        sample_word_counts(rng, 4 * (rng.random((CONTEXT_COUNT, WORD_COUNT)) < 0.25)) for _ in range(group_count)
    ]
    assert compute_fit_evidence(count_tables) > MAX_GROUP_LOG_EVIDENCE
    assert (compute_detection_evidence(count_tables) > LOG_THRESHOLD) == is_detection_expected


def test_missing_counts_remove_the_evidence_from_alliteration():
    rng, is_alliteration = np.random.default_rng(0), np.arange(WORD_COUNT) % 16 == np.arange(CONTEXT_COUNT)[:, None]
    count_tables = [sample_word_counts(rng, draw_natural_biases(rng) + 3 * is_alliteration) for _ in range(4)]
    masked_tables = [np.where(is_alliteration, MISSING_COUNT, word_counts) for word_counts in count_tables]
    assert compute_detection_evidence(count_tables) > LOG_THRESHOLD
    assert compute_detection_evidence(masked_tables) < 0


def test_audit_under_top_k_with_prompt_insensitive_logits_is_not_watermarked():
    recording, rng = build_synthetic_recording(), np.random.default_rng(0)

    def flatten_logits(table):
        category_count, draw_count, _, word_count = table.logits.shape
        prompt_effects = 0.1 * rng.normal(size=(category_count, draw_count, 1, word_count))
        logits = 10 - 0.4 * np.log1p(np.arange(word_count)) + prompt_effects
        return table._replace(logits=np.broadcast_to(logits, table.logits.shape).astype(np.float32))

    recording = replace(recording, tables={name: flatten_logits(table) for name, table in recording.tables.items()})
    model = SimulatedModel(recording, seed=2, top_k=10, spelling_bias_std=0.5)
    assert run_audit(model.generate_responses, seed=2, verdict_only=True).verdict != "watermarked"
