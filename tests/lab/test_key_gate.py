"""`--expect key` on a lab model."""

import json

import pytest

from tests.support.cli import run_cli


@pytest.mark.parametrize(("model_key", "expected_exit_code"), [(4242, 0), (1, 3)])
def test_key_gate_passes_only_if_the_key_file_matches_the_model_key(
    build_tiny_model, tmp_path, model_key, expected_exit_code
):
    (key_path := tmp_path / "key.toml").write_text("scheme='gumbel'\nkey=4242")
    ascii_only_bias = json.dumps(dict.fromkeys([0, *range(95, 260)], -100))
    result = run_cli(
        *("audit", f"hf/{build_tiny_model()[0]}", "--watermark", f"gumbel:key={model_key}", "--seed", 1, "--json"),
        *("--request-field", f"logit_bias={ascii_only_bias}", "--key-file", key_path, "--expect", "key"),
    )
    report = json.loads(result.stdout)
    assert (result.exit_code, report["expectation"]) == (
        expected_exit_code,
        {"expected": "key", "passed": expected_exit_code == 0},
    )
    assert [test["name"] for test in report["tests"]] == ["keyed-z"]
