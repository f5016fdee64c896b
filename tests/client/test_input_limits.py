"""Malformed input raises a usage error, and log lines are excluded from stdout."""

import asyncio
import json
import socket

import pytest
import structlog

import markprobe
from tests.support import fakes
from tests.support.cli import run_cli

AUDIT_ARGUMENTS = ["audit", "python/tests.support.fakes:generate_integer", "--dry-run"]
OVERSIZED_VALUES = [
    *(pytest.param("[" * depth + "]" * depth, "nested too deeply", id=f"depth-{depth}") for depth in (300, 900, 9_000)),
    *(
        pytest.param("9" * digit_count, "more than 100 digits", id=f"digits-{digit_count}")
        for digit_count in (500, 5_000)
    ),
]


@pytest.mark.parametrize(("value", "message"), OVERSIZED_VALUES)
@pytest.mark.parametrize("option", ["--config", "--request-file", "--request-field"])
def test_oversized_value_is_a_usage_error(tmp_path, option, value, message):
    toml_text = f'[targets.bot]\nmodel = "openai/m"\nrequest_fields.a = {value}'
    (path := tmp_path / "input").write_text(toml_text if option == "--config" else f'{{"a": {value}}}')
    result = run_cli(*AUDIT_ARGUMENTS, option, f"a={value}" if option == "--request-field" else path)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_logits_processor_instance_is_rejected_with_a_factory_hint(embedded_client):
    class Processor:
        def __call__(self, input_ids, scores):
            return scores

    with pytest.raises(markprobe.UsageError, match="watermark=lambda: "):
        embedded_client.audit(fakes.generate_integer, watermark=Processor())


def test_printed_report_is_a_short_summary(embedded_client):
    report = embedded_client.audit(fakes.generate_integer, samples=50, **fakes.INTEGER_AUDIT_OPTIONS)
    text = str(report.model_copy(update={"target": "bot\x1b[2J"}))
    assert text.splitlines()[:2] == ["bot\\x1b[2J: no verdict sought", report.reason]
    assert report.id in text
    assert len(text) < 500


def log_to_stdout(messages):
    structlog.PrintLogger().warning("application log line")
    return "7"


def test_logging_of_a_python_target_is_excluded_from_json_output():
    result = run_cli("audit", f"python/{__name__}:log_to_stdout", "--tests", "rng-divergence", "--samples", 2, "--json")
    assert json.loads(result.stdout)["finished"]
    assert "application log line" in result.stderr


def test_failed_triton_replica_is_logged_but_not_to_stdout(capsys, caplog):
    from markprobe_api.settings import TargetSettings
    from markprobe_probe.targets.base import TransientError
    from markprobe_probe.targets.triton.replica_pool import ReplicaPool

    async def fail_replica(port):
        pool = ReplicaPool("m", TargetSettings(model="triton/m", base_url=f"127.0.0.1:{port},localhost:{port}"))
        pool._exclude_replica(pool.replicas[0], TransientError("The replica is unavailable."))
        await pool.aclose()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(fail_replica(listener.getsockname()[1]))
    assert (capsys.readouterr().out, "The replica is unavailable." in caplog.text) == ("", True)
