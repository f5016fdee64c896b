"""No secret is written to a file or an output stream, and file modes are preserved."""

import json
import logging
import stat

import pytest

from markprobe.files import write_file
from tests.support.cli import run_cli
from tests.support.vendors import HttpResponse, ModelOutput, VendorServer

INTEGER_ARGUMENTS = ["--tests", "rng-divergence", "--samples", 4, "--concurrency", 1]


def get_file_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_secrets_are_sent_but_never_written(home_directory, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("KEY", "SECRET-variable")
    (output_directory := tmp_path / "output").mkdir()
    (request_path := tmp_path / "request.json").write_text(
        json.dumps({"extra_headers": {"X-Tenant": "SECRET-file-header"}, "extra_query": {"q": "SECRET-file-query"}})
    )

    def echo_request(call):
        return f"{call.path} {call.headers} {call.body} SECRET-user SECRET-password"

    with VendorServer(lambda call: ModelOutput("7", extra_fields={"model": echo_request(call)})) as vendor_server:
        target_arguments = [
            "openai/m",
            "--base-url",
            vendor_server.url.replace("//", "//SECRET-user:SECRET-password@") + "?t=SECRET-url",
        ]
        target_arguments += [
            "--api-key-env",
            "KEY",
            "--header",
            "X-Gateway:SECRET-header",
            "--request-file",
            request_path,
        ]
        target_arguments += [
            "--request-field",
            'api_key="SECRET-field"',
            "--request-field",
            'a={"b":[{"token":"SECRET-nested"}]}',
        ]
        target_arguments += INTEGER_ARGUMENTS
        results = [run_cli("audit", *target_arguments, "--max-requests", 2, "--json")]
        audit_id = json.loads(results[0].stdout)["id"]
        written_contents = [path.read_bytes() for path in (home_directory / "resume").iterdir()]
        results += [
            run_cli("audit", "--resume", audit_id),
            run_cli(
                "audit",
                *target_arguments,
                "--resume",
                audit_id,
                "--max-requests",
                9,
                "--html",
                output_directory / "a.html",
            ),
            run_cli("export", audit_id, "-o", output_directory / "export.jsonl"),
            run_cli("watch", *target_arguments, "--json"),
        ]
        vendor_server.model = lambda call: HttpResponse(400, {"error": {"message": echo_request(call)}})
        results += [
            run_cli("audit", *target_arguments),
            run_cli("watch", *target_arguments, "--html", output_directory / "watch.html"),
        ]
    assert [result.exit_code for result in results] == [4, 2, 0, 0, 0, 1, 4]
    assert "the request field api_key" in results[1].stderr
    call = vendor_server.calls[0]
    assert (call.headers["x-tenant"], call.body["api_key"]) == ("SECRET-file-header", "SECRET-field")
    assert call.path.endswith("?t=SECRET-url&q=SECRET-file-query")
    assert not call.body.keys() & {"extra_headers", "extra_query"}
    state_files = [path for path in home_directory.rglob("*") if path.is_file() and path.stat().st_size]
    written_contents += [path.read_bytes() for path in (*state_files, *output_directory.iterdir())]
    written_contents += [result.output.encode() for result in results] + [caplog.text.encode()]
    assert [content for content in written_contents if b"SECRET" in content] == []
    assert {get_file_mode(path) for path in state_files} == {0o600}


def test_secret_field_echoed_by_a_python_target_is_redacted(embedded_client):
    report = embedded_client.audit(
        lambda _, api_key: f"7 {api_key}", request_fields={"api_key": "SECRET-field"}, tests="diversity", max_requests=4
    )
    assert set(report.replies.examples) == {"7 [hidden]"}


def test_secret_in_an_older_resume_file_is_removed_on_resume(home_directory, embedded_client):
    options = {"request_fields": {"api_key": "SECRET-field"}, "tests": "rng-divergence", "samples": 4}
    report = embedded_client.audit(lambda _, api_key: "7", max_requests=2, **options)
    resume_state = json.loads((path := home_directory / "resume" / f"{report.id}.json").read_text())
    resume_state["spec"]["settingsJson"] = json.dumps({"request_fields": options["request_fields"]})
    path.write_text(json.dumps(resume_state | {"withheld": {"headers": [], "base_url": False}}))
    assert embedded_client.audit(resume=report.id, max_requests=4).finished
    assert "SECRET" not in path.read_text()


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_export_preserves_the_mode_of_the_replaced_file(embedded_client, tmp_path, mode):
    (path := tmp_path / "export.jsonl").touch()
    path.chmod(mode)
    report = embedded_client.audit(lambda _: "7", tests="rng-divergence", samples=2)
    embedded_client.export(report.id, path)
    assert (get_file_mode(path), report.id in path.read_text()) == (mode, True)


def test_interrupted_write_preserves_the_file_and_exposes_no_temporary_file(tmp_path):
    (path := tmp_path / "export.jsonl").write_text("old")
    path.chmod(0o600)

    def generate_lines():
        yield "new"
        assert [get_file_mode(file_path) for file_path in tmp_path.iterdir()] == [0o600, 0o600]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_file(path, generate_lines())
    assert [file_path.read_text() for file_path in tmp_path.iterdir()] == ["old"]
