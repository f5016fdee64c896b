"""The example that plots the detection rate against a watermark's strength."""

import pytest
from click.testing import CliRunner

from examples import detectability
from tests.support.random_models import save_random_model


def test_sweep_detects_a_custom_processor_with_every_key_and_not_at_strength_zero(tmp_path):
    save_random_model(tmp_path, "tiny", "cpu")
    factory = detectability.load_factory("examples.detectability:GreenListProcessor")
    reports = detectability.run_sweep(f"hf/{tmp_path}", factory, [0, 3], key_count=2, tests="paired-dip")
    assert [[report.verdict for report in reports[strength]] for strength in (0, 3)] == [
        ["not_detected"] * 2,
        ["watermarked"] * 2,
    ]
    for report in reports[3]:
        assert (report.scheme.delta, report.scheme.gamma) == pytest.approx((3, 1 / 3), rel=0.1)
    assert len({report.evidence_sha256 for report in reports[3]}) == 2
    # The Clopper-Pearson lower bound for 2 detections in 2 audits is the square root of 0.025.
    assert detectability.estimate_detection_rate(reports[3]) == pytest.approx((1, 0.025**0.5, 1))
    rate_axes, _ = detectability.plot_sweep(reports).axes
    assert rate_axes.lines[0].get_xydata().tolist() == [[0, 0], [3, 1]]


def test_unknown_processor_is_a_usage_error():
    result = CliRunner().invoke(detectability.main, ["--processor", "absent_module:Processor"])
    assert (result.exit_code, "absent_module" in result.stderr) == (2, True)
