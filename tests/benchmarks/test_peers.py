"""The peer tests on synthetic logits. An incorrect peer implementation would bias the benchmark."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import cost
from benchmarks.peers import cache, fixed_sampling, red_green, water_probe
from benchmarks.peers.replay import Cost, PeerResult, RecordedStep, ReplaySampler
from benchmarks.peers.study import PeerStudy
from markprobe_probe.lab.engines.base import ModelInput
from tests.support.simulation import build_synthetic_recording

VOCAB_SIZE, PROMPT, KEYS = 500, (0,) * 20, range(1, 21)


def make_uniform_step(response_prefix, candidate_count):
    token_ids = np.arange(100, 100 + candidate_count)
    return RecordedStep(PROMPT, tuple(response_prefix), token_ids, np.zeros(candidate_count, "f4"))


def make_red_green_recording(digit_count):
    return [
        [make_uniform_step([prefix_id, *[digit] * digit_count], 4) for digit in range(1, 10)]
        for prefix_id in range(50, 60)
    ]


RECORDINGS = {
    red_green: make_red_green_recording(4),
    cache: [[make_uniform_step([50, *[digit] * count], 2) for count in (4, 5)] for digit in range(1, 10)],
    water_probe: [[make_uniform_step([1, 2, 3, last_id], 20)] * 2 for last_id in range(10, 34)],
    fixed_sampling: [{(1,): make_uniform_step([1], 50)}] * fixed_sampling.MAX_TOKEN_COUNT,
}


def measure_rejection_rate(peer, size_arguments, watermark, temperature=1, recording=None):
    study = PeerStudy(peer, recording or RECORDINGS[peer], VOCAB_SIZE)
    results = [study.run_trial(peer.SampleSize(*size_arguments), watermark, key, temperature) for key in KEYS]
    return np.mean([result.p_value <= 0.05 for result in results])


@pytest.mark.parametrize(
    ("peer", "size_arguments", "watermark"),
    [
        (red_green, (10, 10), "kgw:delta=4,gamma=0.5"),
        (fixed_sampling, (4, 8), "gumbel"),
        (fixed_sampling, (64, 8), "fixed:length=16"),
        (cache, (30,), "gumbel"),
        (water_probe, (8, 1), "synthid"),
        (water_probe, (12, 10), "kgw"),
    ],
)
def test_peer_detects_supported_watermark_with_few_false_alarms(peer, size_arguments, watermark):
    assert measure_rejection_rate(peer, size_arguments, watermark) >= 0.9
    assert measure_rejection_rate(peer, size_arguments, None) <= 0.15


def test_red_green_test_has_no_power_when_context_repeats():
    assert measure_rejection_rate(red_green, (10, 3), "synthid") >= 0.7
    assert measure_rejection_rate(red_green, (10, 3), "synthid", recording=make_red_green_recording(5)) <= 0.15


def test_red_green_permutation_count_allows_a_p_value_below_the_split_alpha():
    counts = np.tile([[90, 10]] + [[50, 50]] * 8, (10, 1))
    assert red_green.compute_p_value(counts, np.random.default_rng(0)) <= cost.ALPHA / len(cost.PEERS)


def test_fixed_sampling_test_rejects_unwatermarked_greedy_decoding():
    assert measure_rejection_rate(fixed_sampling, (4, 8), None, temperature=0) == 1


@pytest.mark.parametrize(
    ("watermark", "temperature"),
    [(None, 0.7), (None, 0), ("synthid", 1), ("textgrain", 0.7), ("kgw", 1), ("dual-gumbel", 1)],
)
def test_sample_counts_match_per_response_sampling(watermark, temperature):
    step = make_uniform_step([1, 2, 3, 4], 6)._replace(logits=np.linspace(0, 2, 6, dtype="f4"))
    sampler, response_count = ReplaySampler(VOCAB_SIZE, watermark, 1, temperature), 2000
    sequences = sampler.create_sequences([step] * response_count)
    sampler.extend_sequences(sequences, [step] * response_count)
    expected_counts = np.bincount([sequence.response[-1] - 100 for sequence in sequences], minlength=6)
    assert sampler.sample_counts([step], response_count)[0] == pytest.approx(expected_counts, abs=110)


@pytest.mark.parametrize(
    ("peer", "size_arguments", "request_count", "output_token_count"),
    [
        (red_green, (3, 2), 54, 54 * 6),
        (fixed_sampling, (6, 4), 6, 6 * 5),
        (cache, (5,), 10, 5 * 6 + 5 * 7),
        (water_probe, (4, 2), 48, 48 * 5),
    ],
)
def test_cost_counts_requests_and_tokens_of_sample_size(peer, size_arguments, request_count, output_token_count):
    sample_size = peer.SampleSize(*size_arguments)
    result = PeerStudy(peer, RECORDINGS[peer], VOCAB_SIZE).run_trial(sample_size, None, 1)
    assert result.cost == (request_count, request_count * len(PROMPT), output_token_count)
    assert sample_size.request_count == request_count


def test_rarefaction_curve_equals_mean_over_permutations():
    permutations = list(itertools.permutations("aaabbc"))
    expected = [np.mean([len(set(permutation[:count])) for permutation in permutations]) for count in range(1, 7)]
    assert fixed_sampling.compute_rarefaction_curve("aaabbc") == pytest.approx(expected, abs=1e-6)


def test_red_green_statistic_counts_outliers_of_one_digit():
    table = np.zeros((10, 9))
    table[:7, 2], table[:4, 5] = 1, -1
    assert red_green.compute_statistic(table.ravel()) == 7


def test_similarity_is_cosine_of_rank_differences():
    counts = np.array([[5, 3, 1], [1, 3, 5]])
    assert water_probe.compute_similarity(np.stack([counts, counts])) == pytest.approx(1)
    assert water_probe.compute_similarity(np.stack([counts, counts[::-1]])) == pytest.approx(-1)


def test_select_size_returns_smallest_size_with_power_and_false_alarm_control():
    sizes = [
        fixed_sampling.SampleSize(*size_arguments) for size_arguments in [(32, 8), (16, 8), (16, 1), (4, 8), (3, 8)]
    ]
    peer = SimpleNamespace(SAMPLE_SIZES=sizes, run_test=fixed_sampling.run_test)
    # Single tokens from 4 candidates repeat without a watermark, and 3 responses cannot yield p ≤ 0.001.
    study = PeerStudy(peer, [{(1,): make_uniform_step([1], 4)}] * 8, VOCAB_SIZE, KEYS, range(21, 41))
    assert study.select_size("gumbel", 0.04) == ((4, 8), True)
    assert study.select_size("gumbel", 0.001) == ((16, 8), True)
    assert study.select_size("kgw:delta=0", 0.04) is None


def make_stub_study(request_counts_by_watermark, false_alarm_seeds=()):
    """Return a study whose p-value is 1 / (100 × requests) at or above `request_counts_by_watermark`, else 1."""

    def run_trial(size, watermark, key, temperature=1):
        is_significant = size.request_count >= request_counts_by_watermark.get(watermark, np.inf)
        p_value = 1 / (100 * size.request_count) if is_significant or key in false_alarm_seeds else 1
        return PeerResult(p_value, Cost(size.request_count, 10 * size.request_count, 0))

    study = PeerStudy(cache, None, VOCAB_SIZE)
    study.run_trial = run_trial
    return study


def test_untuned_peers_split_alpha_and_sum_costs(monkeypatch, tmp_path):
    monkeypatch.setattr(cost, "CACHE_DIRECTORY", tmp_path)
    studies = {
        "first": make_stub_study({"gumbel": 10, "synthid": 50}),
        "second": make_stub_study({"dual-gumbel": 10}, false_alarm_seeds=[5000]),
    }
    benchmark = cost.PeerBenchmark("model", studies, range(5000, 5004))
    tuned_measurements = benchmark.measure_tuned_peers("gumbel")
    assert [(result.alpha, result.mean_cost.request_count) for result in tuned_measurements] == [
        (0.001, 10),
        (0.05, 10),
    ]
    # At α = 0.0005, the second peer requires 20 requests.
    measurement = benchmark.measure_untuned_peers("both", list(studies), "dual-gumbel")
    assert (measurement.power, measurement.mean_cost.request_count) == (1, 50 + 20)
    assert measurement.false_alarm_rates == [0.25] * 3


def test_markprobe_cost_uses_tokenizer_counts():
    codec = SimpleNamespace(
        encode_prompt=lambda messages: ModelInput(PROMPT), encode_text=lambda text, add_special_tokens: (0,) * 7
    )
    is_detected, trial_cost = cost.run_markprobe_trial(build_synthetic_recording(), codec, "gumbel", key=1)
    assert is_detected
    assert trial_cost[1:] == (trial_cost.request_count * len(PROMPT), trial_cost.request_count * 7)


def test_format_row_divides_markprobe_cost_by_peer_cost():
    def run_trials(watermark, temperature):
        return [cost.Trial(bool(watermark) or temperature == 0, Cost(50, 4990, 10))]

    measurement = cost.measure_test("peer", 0.05, (2, 3), run_trials, "gumbel")
    row = cost.format_row("gumbel", measurement, Cost(5, 900, 100))
    assert row == "| `gumbel` | peer | 0.05 | 2×3 | 50 | 5,000 | 100 | 0, 0, 100 | 0.10 | 0.20 |"
