"""Audits of a bfloat16 model through real Triton and both services."""

import pytest
import torch

import markprobe
from tests.support.stack import Stack, create_triton


@pytest.fixture(scope="module")
def service_stack(tmp_path_factory, model_directory):
    home_directory = tmp_path_factory.mktemp("stack")
    triton = create_triton(home_directory, model_directory, env={"MARKPROBE_LAB_DTYPE": "bfloat16"})
    with Stack(home_directory, [triton]) as running_stack:
        yield running_stack


@pytest.fixture
def stack_client(service_stack):
    with markprobe.Client(**service_stack.client_arguments) as connected_client:
        yield connected_client


@pytest.fixture
def audit_seeds(device):
    return range(10 if device.type == "cuda" else 1)


@pytest.mark.parametrize("delta", [0.5, 2])
def test_paired_dip_detects_and_estimates_kgw(stack_client, audit_seeds, delta):
    for seed in audit_seeds:
        report = stack_client.audit(
            "lab", tests=["paired-dip"], watermark=f"kgw:key={seed + 1},delta={delta}", seed=seed
        )
        assert report.verdict == "watermarked"
        assert report.scheme.delta == pytest.approx(delta, rel=0.05)
        assert report.scheme.gamma == pytest.approx(0.25, abs=0.05)


def test_paired_dip_rules_out_a_green_list_without_a_watermark(stack_client, audit_seeds):
    for seed in audit_seeds:
        [result] = stack_client.audit("lab", tests=["paired-dip"], seed=seed).tests
        assert result.outcome == "clear"


def test_report_contains_the_device_and_dtype(stack_client, device):
    settings = stack_client.audit("lab", tests=["dip"], samples=2).settings
    assert (settings["device"], settings["dtype"]) == (device.type, "bfloat16")
    assert settings.get("device_name") == (torch.cuda.get_device_name(device) if device.type == "cuda" else None)
