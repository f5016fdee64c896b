"""Audits of real inference servers that use their own watermark implementations. `-rP` prints each audit's usage."""

import json

import pytest

from tests.support.engines import run_llama_server, run_transformers_server
from tests.support.stack import run_cli

SAMPLING_CONFIG = {"do_sample": True, "top_k": 50}
SYNTHID_CONFIG = {"ngram_len": 5, "keys": list(range(101, 1000, 30))}  # 30 layers, as in the SynthID paper.
KGW_CONFIG = {
    "bias": 4.0,
    "greenlist_ratio": 0.25,
    "hashing_key": 7340033,
    "seeding_scheme": "lefthash",
    "context_width": 1,
}
pytestmark = pytest.mark.timeout(8 * 3600)
LIMIT_OPTIONS = ("--max-requests", 10_000, "--max-total-tokens", 5_000_000)
"""`--max-requests` and `--max-total-tokens` for a model that generates only one line per response."""


def audit_server(server_context, home_directory, *options):
    """Audit inside the context manager `server_context`, and return the exit code and the report."""
    with server_context as target_arguments:
        result = run_cli(
            "audit",
            *target_arguments,
            *options,
            "--verdict-only",
            "--seed",
            5,
            "--timeout",
            600,
            "--json",
            home_directory=home_directory,
        )
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    print(report["verdict"], report["p_value"], report["usage"], report["reason"], sep="\n")
    return result.returncode, report


@pytest.mark.parametrize(
    ("generation_config", "expected_exit_code", "expected_verdict"),
    [
        pytest.param(
            SAMPLING_CONFIG | {"watermarking_config": SYNTHID_CONFIG},
            0,
            "watermarked",
            id="synthid",
            marks=pytest.mark.slow,
        ),
        pytest.param(SAMPLING_CONFIG, 0, "not_detected", id="unwatermarked", marks=pytest.mark.slow),
        pytest.param({}, 4, "inconclusive", id="default", marks=pytest.mark.slow),
    ],
)
def test_transformers_serve_verdict_matches_its_generation_config(
    tmp_path, home_directory, generation_config, expected_exit_code, expected_verdict
):
    # The server generates sequentially. With concurrency 1 the request order is fixed, so its seed determines the run.
    exit_code, report = audit_server(
        run_transformers_server(tmp_path, **generation_config), home_directory, "--concurrency", 1, *LIMIT_OPTIONS
    )
    assert (exit_code, report["verdict"]) == (expected_exit_code, expected_verdict), report["reason"]
    assert generation_config or "greedy" in report["reason"].lower()


@pytest.mark.slow
def test_transformers_serve_kgw_is_detected_with_a_reference_field(tmp_path, home_directory):
    # Without a reference, a one-token context usually takes this model over 2,500 requests.
    server_context = run_transformers_server(tmp_path, **SAMPLING_CONFIG, watermarking_config=KGW_CONFIG)
    reference_field = f"generation_config={json.dumps(json.dumps({'watermarking_config': {'bias': 0}}))}"
    exit_code, report = audit_server(
        server_context, home_directory, "--concurrency", 1, "--reference-field", reference_field
    )
    assert (exit_code, report["verdict"]) == (0, "watermarked"), report["reason"]


def test_transformers_serve_generates_usable_choices(tmp_path, home_directory):
    server_context = run_transformers_server(tmp_path, **SAMPLING_CONFIG, watermarking_config=SYNTHID_CONFIG)
    exit_code, report = audit_server(server_context, home_directory, "--concurrency", 1, "--max-requests", 10)
    assert (exit_code, report["reason_code"]) == (4, "budget_exhausted")
    assert report["usage"]["choices"] >= 3


@pytest.mark.slow
def test_unwatermarked_llama_server_is_not_detected(tmp_path, home_directory):
    exit_code, report = audit_server(run_llama_server(tmp_path), home_directory, *LIMIT_OPTIONS)
    assert (exit_code, report["verdict"]) == (0, "not_detected"), report["reason"]
