"""`markprobe show GROUP` reports the error that ended each target's last run."""

import json

import pytest

from markprobe_api import limits
from markprobe_api.errors import UsageError
from markprobe_api.v1 import analysis_pb2 as pb
from tests.support.cli import run_cli
from tests.support.vendors import HttpResponse, ModelOutput, VendorServer


@pytest.fixture
def failing_server(home_directory, monkeypatch):
    """A server that returns status 401. The target `rejected` uses it, and the target `keyless` cannot be opened."""
    with VendorServer(lambda call: HttpResponse(401, {"error": {"message": "Invalid key."}})) as server:
        table_body = f'model = "openai/m"\nbase_url = "{server.url}"\n'
        config_path = home_directory / "markprobe.toml"
        config_path.write_text(
            f'[targets.rejected]\n{table_body}[targets.keyless]\n{table_body}api_key_env = "UNSET_API_KEY"\n'
        )
        monkeypatch.setenv("MARKPROBE_CONFIG", str(config_path))
        yield server


def run_group_audit(*arguments):
    return run_cli("audit", "--all", "--tests", "rng-divergence", "--samples", 20, *arguments)


def test_show_prints_the_same_table_and_errors_as_audit(failing_server):
    audit_result = run_group_audit()
    group_id = audit_result.stdout.partition(":")[0]
    show_result = run_cli("show", group_id)
    assert audit_result.stdout.startswith(f"{group_id}: 2 error\n")
    assert "Error: rejected: The endpoint rejected the credentials" in audit_result.stderr
    assert (show_result.stdout, show_result.stderr) == (audit_result.stdout, audit_result.stderr)
    assert run_cli("show", group_id, "--expect", "watermarked").exit_code == 1


def test_next_run_of_an_audit_clears_only_its_error(failing_server):
    group = json.loads(run_group_audit("--json").stdout)
    failing_server.model = lambda call: ModelOutput("7")
    run_cli("audit", "--resume", group["audits"][0]["id"], "--max-requests", 10)
    resumed_audit, unstarted_audit = json.loads(run_cli("show", group["id"], "--json").stdout)["audits"]
    assert (resumed_audit["finished"], resumed_audit["status"], resumed_audit["error"]) == (False, "inconclusive", None)
    assert unstarted_audit == group["audits"][1]


def test_service_truncates_the_message_and_rejects_an_unknown_target(embedded_client):
    analysis = embedded_client.select_services("a/b").analysis
    group_id = analysis.call_unary("CreateAuditGroup", pb.CreateAuditGroupRequest(group={"targets": ["a"]})).group.id
    request = pb.SetAuditGroupErrorRequest(id=group_id, target="a", error_message="x" * 5_000)
    analysis.call_unary("SetAuditGroupError", request)
    assert embedded_client.get_group(group_id).get_audit("a").error == "x" * limits.MAX_LABEL_CHARACTERS
    request.target = "b"
    with pytest.raises(UsageError, match="target must be one of the targets"):
        analysis.call_unary("SetAuditGroupError", request)
