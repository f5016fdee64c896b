"""`markprobe tests`."""

from pathlib import Path

import click

from markprobe.cli.json_output import print_json
from markprobe.cli.options import config_option, json_option, open_client
from markprobe.cli.table import format_table


@click.command("tests")
@json_option
@config_option
def list_tests(as_json: bool, config_path: Path | None) -> None:
    """List the tests, with their requirements and the schemes that they detect.

    REQUESTS is the typical request count on an unwatermarked target. Select tests with `markprobe audit --tests NAMES`.
    """
    tests = open_client(config_path).list_tests()
    if as_json:
        print_json({"tests": [test._asdict() for test in tests]})
        return
    rows = [
        (
            test.name,
            f"{test.access}, key" if test.requires_key else test.access,
            "yes" if test.sets_verdict else "no",
            f"{test.typical_request_count:,}",
            test.description,
        )
        for test in tests
    ]
    click.echo("\n".join(format_table(("TEST", "REQUIRES", "SETS VERDICT", "REQUESTS", "DETECTS"), rows)))
