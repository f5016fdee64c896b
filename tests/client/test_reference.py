"""docs/reference.md, the CLI and the SDK list the same interface."""

from pathlib import Path

from markprobe.cli import COMMANDS
from markprobe.cli.audit import audit_targets
from markprobe.options import TARGET_KEYWORDS, Options
from markprobe_api.results.report import Report
from markprobe_api.settings import Settings

REFERENCE_TEXT = (Path(__file__).parents[2] / "docs/reference.md").read_text(encoding="utf-8")


def test_reference_lists_every_command_option_setting_and_field():
    options = [parameter.opts[0] for parameter in audit_targets.params[1:]]
    names = [*COMMANDS, *options, *Settings.model_fields, *Report.model_fields]
    assert [name for name in names if f"`{name}" not in REFERENCE_TEXT and f"`[{name}." not in REFERENCE_TEXT] == []


def test_every_audit_option_is_an_sdk_keyword():
    cli_only_names = {
        "targets",
        "all_targets",
        "csv_path",
        "junit_path",
        "dry_run",
        "resume",
        "as_json",
        "html_path",
        "config_path",
    }
    assert {parameter.name for parameter in audit_targets.params} - cli_only_names <= {
        *Options.model_fields,
        *TARGET_KEYWORDS,
    }
