"""`--resume` accepts only the deployment for which the audit was created."""

import json
import shlex

import pytest

from tests.support import fakes
from tests.support.cli import run_cli
from tests.support.served import TOKEN, run_services
from tests.support.vendors import ModelOutput, VendorServer

INTEGER_ARGUMENTS = ["--tests", "rng-divergence", "--samples", 4, "--concurrency", 1]


@pytest.fixture
def vendor_server():
    with VendorServer(lambda call: ModelOutput("7")) as server:
        yield server


def start_audit(*arguments):
    return json.loads(run_cli("audit", *arguments, *INTEGER_ARGUMENTS, "--json").stdout)["id"]


def build_target_arguments(
    vendor_server, model="openai/m", path="/a/v1", query="d=a", route="a", provider="a", api_key="old"
):
    return [
        *(model, "--base-url", f"{vendor_server.url}{path}?{query}&api_key={api_key}"),
        *("--header", f"X-Route:{route}", "--header", f"X-Api-Key:{api_key}"),
        *("--request-field", f'provider={{"only":["{provider}"]}}', "--request-field", f'api_key="{api_key}"'),
    ]


@pytest.mark.parametrize("max_requests", [2, 9], ids=["unfinished", "finished"])
def test_resume_rejects_a_different_deployment_and_accepts_a_rotated_key(vendor_server, max_requests):
    resume_arguments = [
        "--resume",
        start_audit(*build_target_arguments(vendor_server), "--max-requests", max_requests),
        "--max-requests",
        9,
    ]
    call_count = len(vendor_server.calls)
    override_cases = [{"model": "openai/other"}, {"path": "/b/v1"}, {"query": "d=b"}, {"route": "b"}, {"provider": "b"}]
    target_argument_lists = [build_target_arguments(vendor_server, **overrides) for overrides in override_cases] + [
        [*build_target_arguments(vendor_server), "--api", "responses"]
    ]
    for target_arguments in target_argument_lists:
        result = run_cli("audit", *target_arguments, *resume_arguments)
        assert (result.exit_code, "another target" in result.stderr) == (2, True), target_arguments
    assert len(vendor_server.calls) == call_count
    assert run_cli("audit", *build_target_arguments(vendor_server, api_key="new"), *resume_arguments).exit_code == 0


def test_finished_audit_without_a_resume_file_is_compared_by_its_public_settings(vendor_server, home_directory):
    target_arguments = ["openai/m", "--base-url", f"{vendor_server.url}/a/v1"]
    audit_id = start_audit(*target_arguments)
    (home_directory / "resume" / f"{audit_id}.json").unlink(missing_ok=True)
    argument_lists = [
        [],
        target_arguments,
        ["openai/m", "--base-url", f"{vendor_server.url}/b/v1"],
        [*target_arguments, "--header", "X-Route:b"],
    ]
    assert [run_cli("audit", *arguments, "--resume", audit_id).exit_code for arguments in argument_lists] == [
        0,
        0,
        2,
        2,
    ]


def test_resume_rejects_a_different_base_url_in_the_environment(vendor_server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{vendor_server.url}/a/v1")
    audit_id = start_audit("openai/m", "--max-requests", 2)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{vendor_server.url}/b/v1")
    assert run_cli("audit", "--resume", audit_id, "--max-requests", 9).exit_code == 2


def run_printed_command(result):
    return run_cli(*shlex.split(result.stdout.partition("To resume: markprobe ")[2]))


def test_printed_command_resumes_on_a_stack_that_shares_the_store(home_directory):
    with run_services(home_directory) as stack_client:
        addresses = stack_client.settings.model_dump(include={"probe", "analysis"})
        (home_directory / "stack.json").write_text(json.dumps({**addresses, "token": TOKEN}))
        result = run_cli("audit", "bot", *INTEGER_ARGUMENTS, "--max-requests", 2)
        assert (result.exit_code, run_printed_command(result).exit_code) == (4, 0)


def test_printed_command_includes_the_settings_file(tmp_path):
    (config_path := tmp_path / "my settings.toml").write_text(
        '[targets.bot]\nmodel = "python/tests.support.fakes:generate_integer"'
    )
    result = run_cli("--config", config_path, "audit", "bot", *INTEGER_ARGUMENTS, "--max-requests", 2)
    assert (result.exit_code, run_printed_command(result).exit_code) == (4, 0)


@pytest.mark.parametrize(
    "content", ["", "[]", '{"spec": {"settingsJson": "[]"}, "withheld": {}}', "[" * 5_000], ids=len
)
def test_corrupt_resume_file_is_a_usage_error(embedded_client, home_directory, content):
    report = embedded_client.audit(fakes.generate_integer, samples=4, max_requests=2, **fakes.INTEGER_AUDIT_OPTIONS)
    (home_directory / "resume" / f"{report.id}.json").write_text(content)
    result = run_cli("audit", "--resume", report.id)
    assert (result.exit_code, "is empty, corrupt or unreadable" in result.stderr) == (2, True)
