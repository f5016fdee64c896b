"""CLI audits through a real Triton server and both services, each in a separate process."""

import pytest

from deploy.processes import find_free_address
from tests.support.stack import (
    MODEL,
    Stack,
    create_triton,
    get_model_statistics,
    get_shared_triton,
    run_audit_command,
    run_cli,
)

PAIRED_DIP_ARGUMENTS = ["--tests", "paired-dip", "--seed", "11"]
KGW_ARGUMENTS = ["--watermark", "kgw:gamma=0.25,delta=2"]


def assert_detects_kgw_without_false_positive(**cli_options):
    watermarked_report = run_audit_command("lab", *PAIRED_DIP_ARGUMENTS, *KGW_ARGUMENTS, **cli_options)
    unwatermarked_report = run_audit_command("lab", *PAIRED_DIP_ARGUMENTS, **cli_options)

    assert (watermarked_report["verdict"], unwatermarked_report["verdict"]) == ("watermarked", "not_detected")
    assert watermarked_report["scheme"]["delta"] == pytest.approx(2, rel=0.1)
    assert watermarked_report["scheme"]["gamma"] == pytest.approx(0.25, abs=0.05)


def assert_one_line_error(result, expected_exit_code, *expected_substrings):
    assert (result.returncode, result.stdout) == (expected_exit_code, ""), result.stderr
    assert len(result.stderr.strip().splitlines()) == 1, result.stderr
    assert all(substring in result.stderr for substring in expected_substrings), result.stderr


def test_paired_dip_detects_kgw(stack, tmp_path):
    assert_detects_kgw_without_false_positive(home_directory=tmp_path, client_arguments=stack.client_arguments)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["openai-community/gpt2", "google/flan-t5-small"])
def test_paired_dip_detects_kgw_on_other_architectures(model, tmp_path):
    with Stack(tmp_path, [create_triton(tmp_path, model)]) as stack:
        assert_detects_kgw_without_false_positive(home_directory=tmp_path, client_arguments=stack.client_arguments)


def test_logits_only_model_supports_only_logit_tests(stack, tmp_path):
    report = run_audit_command(
        "user-logits", "--seed", "11", home_directory=tmp_path, client_arguments=stack.client_arguments
    )

    assert (report["verdict"], [test["name"] for test in report["tests"]]) == ("watermarked", ["paired-dip"])
    assert report["scheme"]["delta"] == pytest.approx(3, rel=0.1)
    result = run_cli(
        "audit", "user-logits", "--tests", "window", home_directory=tmp_path, client_arguments=stack.client_arguments
    )
    assert_one_line_error(result, 2, "returns only logits")


@pytest.mark.slow
@pytest.mark.parametrize(
    "target_arguments", [["user-chat"], ["lab", "--access", "text", "--watermark", "synthid"]], ids=str
)
def test_watermark_is_detected_with_text_access(target_arguments, stack, tmp_path):
    report = run_audit_command(
        *target_arguments,
        "--verdict-only",
        "--seed",
        "11",
        home_directory=tmp_path,
        client_arguments=stack.client_arguments,
    )
    assert report["verdict"] == "watermarked"


@pytest.mark.slow
def test_audit_is_load_balanced_across_replicas(tmp_path):
    with create_triton(tmp_path, MODEL) as second_replica:
        replica_addresses = f"{get_shared_triton().address},{second_replica.address}"
        report = run_audit_command(
            "triton/lab",
            "--base-url",
            replica_addresses,
            *PAIRED_DIP_ARGUMENTS,
            *KGW_ARGUMENTS,
            home_directory=tmp_path,
        )

        assert report["verdict"] == "watermarked"
        # `inference_count` includes one info request.
        assert get_model_statistics(second_replica).inference_count == pytest.approx(
            report["usage"]["requests"] / 2, abs=4
        )


@pytest.mark.parametrize("service_name", ["probe", "analysis"])
def test_error_names_unreachable_service(service_name, stack, tmp_path):
    client_arguments = stack.client_arguments | {service_name: find_free_address()}
    result = run_cli("audit", "lab", *PAIRED_DIP_ARGUMENTS, home_directory=tmp_path, client_arguments=client_arguments)
    assert_one_line_error(result, 1, f"{service_name} service", client_arguments[service_name])


def test_error_names_unreachable_triton(tmp_path):
    address = find_free_address()
    result = run_cli("audit", "triton/lab", "--base-url", address, home_directory=tmp_path)
    assert_one_line_error(result, 1, f"Cannot connect to Triton at {address}")


def test_invalid_watermark_is_usage_error(stack, tmp_path):
    result = run_cli(
        "audit", "lab", "--watermark", "kgw:gamma=2", home_directory=tmp_path, client_arguments=stack.client_arguments
    )
    assert_one_line_error(result, 2, "gamma")
