"""Runs a complete audit with `grpcurl`, which discovers the API through server reflection."""

import json
import subprocess

from tests.support.stack import find_executable

TARGET_SPEC = {"name": "lab", "watermark": "kgw:gamma=0.25,delta=2"}


def run_grpcurl(server, method, body, token):
    headers = ["-H", f"authorization: Bearer {token}"] if token else []
    command = [find_executable("grpcurl"), "-plaintext", *headers, "-d", json.dumps(body), server.address]
    return subprocess.run([*command, f"markprobe_api.v1.{method}"], capture_output=True, text=True)


def test_grpcurl_runs_audit(stack):
    def call_rpc(server, method, **body):
        result = run_grpcurl(server, method, body, stack.token)
        assert result.returncode == 0, result.stderr
        return result.stdout

    describe_response = json.loads(call_rpc(stack.probe, "ProbeService/DescribeTarget", target=TARGET_SPEC))
    create_response = call_rpc(
        stack.analysis, "AnalysisService/CreateAudit", options={"tests": ["paired-dip"]}, **describe_response
    )
    audit_id = json.loads(create_response)["audit"]["id"]
    assert "samples_done" in call_rpc(stack.probe, "ProbeService/RunAudit", id=audit_id, target=TARGET_SPEC)
    report = json.loads(call_rpc(stack.analysis, "AnalysisService/GetAudit", id=audit_id))["report"]
    assert report["verdict"] == "watermarked"


def test_grpcurl_is_rejected_without_token(stack):
    assert "Unauthenticated" in run_grpcurl(stack.analysis, "AnalysisService/ListAudits", {}, None).stderr
