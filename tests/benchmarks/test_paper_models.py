"""The paper's tests on real models."""

from itertools import product

import pytest
from click.testing import CliRunner

import markprobe
from benchmarks import reproduce
from benchmarks.cached_model import MODELS, CachedModel
from benchmarks.paired_dip import LOGIT_TRANSFORMS

T5_MODEL = MODELS[2]


@pytest.mark.parametrize("model_name", [*(pytest.param(name, marks=pytest.mark.slow) for name in MODELS[:2]), T5_MODEL])
def test_paired_dip_measures_a_weak_watermark_within_140_requests(model_name):
    cached_model = CachedModel(model_name)
    assert cached_model.run_test("paired-dip", seed=7).outcome == "clear"
    report = cached_model.run_audit(
        "kgw:gamma=0.25,delta=0.5,key=4441", tests=["paired-dip"], seed=7, verdict_only=True
    )
    scheme = report.scheme
    assert (scheme.delta, scheme.gamma) == (pytest.approx(0.5, rel=0.1), pytest.approx(0.25, abs=0.05))
    assert report.usage.requests <= 140


@pytest.mark.slow
@pytest.mark.parametrize(("model_name", "dtype"), [*product(MODELS, ["float32", "bfloat16"]), (T5_MODEL, "float16")])
def test_uncached_audits_distinguish_watermarked_from_unwatermarked(model_name, dtype):
    options = {"tests": "paired-dip,unigram", "dtype": dtype, "seed": 8}
    assert markprobe.audit(f"hf/{model_name}", **options).verdict == "not_detected"
    scheme = markprobe.audit(f"hf/{model_name}", watermark="kgw:gamma=0.25,delta=2", **options).scheme
    assert (scheme.delta, scheme.gamma) == (pytest.approx(2, rel=0.1), pytest.approx(0.25, abs=0.05))


@pytest.mark.slow
def test_fixed_green_list_is_detected_despite_padded_tokens():
    result = CachedModel(T5_MODEL, "bfloat16").run_test(
        "unigram", "unigram:delta=2,gamma=0.5", transform_logits=LOGIT_TRANSFORMS["padded"], alpha=0.00007, seed=4101
    )
    assert (result.outcome, result.details["delta"]) == ("found", pytest.approx(2, rel=0.1))


def test_descriptive_tests_detect_a_watermark_but_not_a_seed_change():
    options = {"tests": "rng-divergence,mean-adjacent", "samples": 72}
    with markprobe.Client() as client:
        baseline = client.audit(f"hf/{T5_MODEL}", seed=1, **options)
        reseeded_report = client.audit(f"hf/{T5_MODEL}", seed=2, baseline=baseline, **options)
        watermarked_report = client.audit(
            f"hf/{T5_MODEL}", seed=3, baseline=baseline, watermark="kgw:delta=10", **options
        )
    assert [test.changed for test in reseeded_report.tests] == [False, False]
    assert [test.changed for test in watermarked_report.tests] == [True, True]
    assert watermarked_report.verdict == "inconclusive"


@pytest.mark.slow
def test_reproduce_writes_the_tables_and_figures(tmp_path):
    result = CliRunner().invoke(reproduce.main, ["--model", T5_MODEL, "--repeats", "1", "--out", str(tmp_path)])
    assert result.exit_code == 0
    assert {path.name for path in tmp_path.iterdir()} == {"tables.md", "figure-1.png", "figure-2.png"}
    # Columns of table 2: δ, the published p-value and dip, then the measured p-value and dip.
    rows = [line.strip("| ").split(" | ") for line in result.output.splitlines() if line.count("|") == 7]
    measurements_by_delta = {int(row[0]): (float(row[3]), float(row[4])) for row in rows[2:13]}
    assert measurements_by_delta[0][0] > 0.05 > measurements_by_delta[10][0]
    assert measurements_by_delta[10][1] > 5 * measurements_by_delta[0][1]
    assert "δ = 2.0" in result.output
