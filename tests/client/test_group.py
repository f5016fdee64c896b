"""Several targets in one audit command, under one shared budget."""

import json
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import markprobe
from markprobe_analysis.service import STORE_FILE_NAME
from markprobe_analysis.session import EvidenceSession
from markprobe_analysis.store import Store
from markprobe_api import limits
from markprobe_api.v1 import analysis_pb2 as pb
from markprobe_api.v1.audit_pb2 import ACCESS_TEXT, TargetInfo
from tests.support import fakes
from tests.support.cli import run_cli
from tests.support.fakes import INTEGER_AUDIT_OPTIONS
from tests.support.vendors import HttpResponse, ModelOutput, VendorServer

INTEGER_ARGUMENTS = ["--tests", "rng-divergence", "--samples"]
TARGETS = ["python/tests.support.fakes:generate_integer", "python/tests.support.fakes:generate_integer_slowly"]


@pytest.fixture
def vendor_servers(home_directory, monkeypatch):
    """Three servers, configured as targets `a`, `b` and `c` with prices of 1, 2 and 3 per million tokens."""
    with ExitStack() as exit_stack:
        servers = {
            target_name: exit_stack.enter_context(VendorServer(lambda call: ModelOutput("7"))) for target_name in "abc"
        }
        toml_tables = [
            f'[targets.{target_name}]\nmodel = "openai/m"\nbase_url = "{server.url}"\n'
            f"prices = {{input = {price}, output = {price}}}\n"
            for price, (target_name, server) in enumerate(servers.items(), 1)
        ]
        (config_path := home_directory / "markprobe.toml").write_text("".join(toml_tables))
        monkeypatch.setenv("MARKPROBE_CONFIG", str(config_path))
        yield servers


def measure_usage(vendor_servers):
    """Return the usage that the servers counted, by limit name."""
    token_counts = [server.usage["input_tokens"] + server.usage["output_tokens"] for server in vendor_servers.values()]
    return {
        "max_requests": sum(len(server.calls) for server in vendor_servers.values()),
        "max_total_tokens": sum(token_counts),
        "max_cost": sum(price * token_count for price, token_count in enumerate(token_counts, 1)) / 1e6,
    }


def test_targets_run_concurrently():
    barrier = threading.Barrier(3, timeout=60)
    functions = [lambda _, response=response: (barrier.wait(), response)[1] for response in "123"]
    group = markprobe.audit(functions, samples=1, **INTEGER_AUDIT_OPTIONS)
    assert [audit.replies.examples for audit in group.audits] == [["1"], ["2"], ["3"]]
    assert (group.status, group.usage.requests) == ("passed", 3)


@pytest.mark.parametrize(
    ("limit_name", "limit"), [("max_requests", 40), ("max_total_tokens", 4_000), ("max_cost", 0.008)]
)
def test_shared_limit_is_enforced_across_a_resume_and_can_be_increased(vendor_servers, limit_name, limit):
    group = markprobe.audit(list(vendor_servers), samples=60, **INTEGER_AUDIT_OPTIONS, **{limit_name: limit})
    assert 0.7 * limit < measure_usage(vendor_servers)[limit_name] <= limit
    assert group.status == "inconclusive"
    assert any("shared limit" in audit.reason for audit in group.audits)
    markprobe.audit(resume=group.id)
    assert measure_usage(vendor_servers)[limit_name] <= limit
    group = markprobe.audit(resume=group.id, **{limit_name: 1_000 * limit})
    assert (group.status, group.usage.requests, measure_usage(vendor_servers)["max_requests"]) == ("passed", 180, 180)


def test_reservations_of_other_audits_do_not_stop_an_audit_within_the_budget(vendor_servers):
    for server in vendor_servers.values():
        server.get_latency_seconds = lambda call: 0.02
    # While any request is in flight, its `OVERRUN_TOKENS` reservation leaves no budget for another request.
    group = markprobe.audit(
        list(vendor_servers), samples=5, max_total_tokens=limits.OVERRUN_TOKENS, **INTEGER_AUDIT_OPTIONS
    )
    assert (group.status, group.usage.requests) == ("passed", 15)


def test_failed_targets_do_not_stop_other_targets_and_are_retried_on_resume(
    vendor_servers, monkeypatch, home_directory
):
    with (home_directory / "markprobe.toml").open("a") as file:
        file.write(f'[targets.d]\nmodel = "openai/m"\nbase_url = "{vendor_servers["a"].url}"\napi_key_env = "KEY_D"\n')
    vendor_servers["b"].model = lambda call: HttpResponse(401, {"error": {"message": "Invalid key."}})
    result = run_cli("audit", "--all", *INTEGER_ARGUMENTS, 4, "--json")
    group = json.loads(result.stdout)
    assert (result.exit_code, group["usage"]["requests"]) == (1, 8)
    assert [audit["status"] for audit in group["audits"]] == ["passed", "error", "passed", "error"]
    assert (group["audits"][3]["id"], "--api-key-env" in group["audits"][3]["error"]) == (None, True)
    assert "Error: b: " in result.stderr

    vendor_servers["b"].model = vendor_servers["a"].model
    monkeypatch.setenv("KEY_D", "key")
    result = run_cli("audit", "--resume", group["id"], "--json")
    assert (result.exit_code, json.loads(result.stdout)["usage"]["requests"], len(vendor_servers["c"].calls)) == (
        0,
        16,
        4,
    )
    assert json.loads(run_cli("show", group["id"], "--json").stdout) == json.loads(result.stdout)


def test_limit_is_enforced_after_a_kill_and_a_resume(vendor_servers, embedded_client):
    release_event, blocked_calls = threading.Event(), []

    def block_after_five_calls(server, call):
        if len(server.calls) >= 5:
            blocked_calls.append(call)
            release_event.wait(120)
        return 0

    for server in vendor_servers.values():
        server.get_latency_seconds = lambda call, server=server: block_after_five_calls(server, call)
    command = [sys.executable, "-m", "markprobe", "audit", "--all", *INTEGER_ARGUMENTS, "50", "--max-requests", "60"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            fakes.wait_until(lambda: len(blocked_calls) == 12, 180)
        finally:
            process.kill()
            release_event.set()
    [group_id] = {summary.group_id for summary in embedded_client.list()}
    group = embedded_client.audit(resume=group_id)
    fakes.wait_until(lambda: measure_usage(vendor_servers)["max_requests"] >= 60)
    assert (measure_usage(vendor_servers)["max_requests"], group.usage.requests) == (60, 48)


def test_deleting_or_resuming_one_audit_does_not_free_shared_budget(embedded_client):
    group = embedded_client.audit(TARGETS, samples=20, max_requests=10, **INTEGER_AUDIT_OPTIONS)
    retained_audit, deleted_audit = sorted(group.audits, key=lambda audit: audit.usage.requests)
    embedded_client.delete(deleted_audit.id)
    assert (
        embedded_client.audit(resume=retained_audit.id, max_requests=100).usage.requests
        == retained_audit.usage.requests
    )
    assert embedded_client.audit(resume=group.id).usage.requests == retained_audit.usage.requests
    embedded_client.delete(group.id)
    assert embedded_client.list() == list((embedded_client.settings.home / "resume").iterdir()) == []


def test_reservations_through_separate_store_connections_respect_the_limit(embedded_client, home_directory):
    analysis_client, target_names = embedded_client.select_services("a/b").analysis, list("abcd")
    options = {"tests": ["rng-divergence"], "budget": {"max_requests": 100}}
    request = pb.CreateAuditGroupRequest(group={"targets": target_names, "options": options})
    group_id = analysis_client.call_unary("CreateAuditGroup", request).group.id

    def count_granted_attempts(target_name):
        target = TargetInfo(name=target_name, access=ACCESS_TEXT)
        request = pb.CreateAuditRequest(options=options, target=target, group_id=group_id)
        audit_id = analysis_client.call_unary("CreateAudit", request).audit.id
        store = Store(home_directory / STORE_FILE_NAME)
        session = EvidenceSession(store, pb.Open(id=audit_id))
        reserve_request = pb.StreamEvidenceRequest(reserve={"attempts": [{"number": 0}]})
        granted_count = sum(session.handle_request(reserve_request).granted for _ in range(60))
        store.close()
        return granted_count

    with ThreadPoolExecutor(len(target_names)) as executor:
        assert sum(executor.map(count_granted_attempts, target_names)) == 100


def test_printed_command_resumes_the_group_and_list_shows_its_id():
    result = run_cli("audit", *TARGETS, *INTEGER_ARGUMENTS, 4, "--max-requests", 4)
    assert (result.exit_code, [line.split()[0] for line in result.stdout.splitlines()[3:5]]) == (4, TARGETS)
    arguments = shlex.split(result.stdout.rpartition(": markprobe ")[2])
    assert run_cli("list").stdout.count(arguments[2]) == 2
    assert run_cli(*arguments).exit_code == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"alpha": 0.01}, "--alpha cannot change"),
        ({"target": TARGETS[:1]}, "different targets"),
        ({"access": "text"}, "another target"),
    ],
)
def test_resume_rejects_changed_options_or_targets(embedded_client, overrides, message):
    group = embedded_client.audit(TARGETS, samples=4, max_requests=2, **INTEGER_AUDIT_OPTIONS)
    with pytest.raises(markprobe.UsageError, match=message):
        embedded_client.audit(resume=group.id, **overrides)


def test_unmet_expectation_raises_with_the_group(embedded_client):
    with pytest.raises(markprobe.ExpectationError, match="generate_integer_slowly") as error_info:
        embedded_client.audit(TARGETS, samples=2, expect="watermarked", **INTEGER_AUDIT_OPTIONS)
    assert [audit.status for audit in error_info.value.group.audits] == ["inconclusive"] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--all"], "add one to markprobe.toml"),
        (["--all", TARGETS[0]], "cannot be combined"),
        ([*TARGETS, "--save-baseline", "a"], "one target only"),
        ([*TARGETS, "--tests", "dips"], "try dip"),
        ([*TARGETS, "--max-cost", 1], "--prices"),
        ([*TARGETS, "--max-requests", 0], "above 0"),
    ],
)
def test_group_level_usage_error_has_exit_code_2(arguments, message):
    result = run_cli("audit", *arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_dry_run_sums_target_costs_under_the_shared_limit(vendor_servers, embedded_client):
    quote = json.loads(run_cli("audit", "--all", "--dry-run", "--max-requests", 50, "--json").stdout)
    assert [audit["target"] for audit in quote["audits"]] == list(vendor_servers)
    assert (quote["usage"]["max_requests"], quote["usage"]["max_cost"]) == (50, pytest.approx(6))
    assert "--max-requests 50 is too low" in quote["usage"]["warnings"][0]
    max_cost = 4 * quote["audits"][0]["usual_tokens"] / 1e6  # Above the cost of each target, below their sum.
    cost_quote = markprobe.audit(list(vendor_servers), dry_run=True, max_cost=max_cost)
    assert [warning.split()[0] for warning in cost_quote.usage.warnings] == ["--max-cost"]
    assert (measure_usage(vendor_servers)["max_requests"], embedded_client.list()) == (0, [])


def test_dry_run_shows_the_typical_cost(vendor_servers, embedded_client):
    quote = embedded_client.audit(list(vendor_servers), dry_run=True)
    unit_cost = quote.audits[0].usual_tokens / 1e6
    assert [audit.typical_cost / unit_cost for audit in (*quote.audits, quote.usage)] == pytest.approx([1, 2, 3, 6])
    assert run_cli("audit", "--all", "--dry-run").stdout.endswith(f"which cost up to {6 * unit_cost:.3g}.\n")
    for run_command in (embedded_client.coverage, embedded_client.watch):
        variants_quote = run_command("b", variants="stream", dry_run=True)
        assert variants_quote.typical_cost == pytest.approx(2 * variants_quote.usual_tokens / 1e6)
    assert embedded_client.audit(TARGETS, dry_run=True).usage.typical_cost is None
