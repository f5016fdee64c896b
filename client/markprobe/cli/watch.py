"""The command `markprobe watch`."""

import itertools
import json
import math
import re
import sys
import time
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from markprobe.cli.files import html_option, write_page
from markprobe.cli.help import SectionedCommand
from markprobe.cli.json_output import print_json
from markprobe.cli.junit import JUnitCase, junit_option, write_junit, write_junit_on_error
from markprobe.cli.options import audit_options, config_option, json_option, make_verdict_expect_option, open_client
from markprobe.escaping import escape_control_characters
from markprobe.gate import ExitCode
from markprobe_api.errors import ServiceError, UsageError
from markprobe_api.results.summary import describe_expectation

if TYPE_CHECKING:
    from markprobe.client import Client
    from markprobe.results import Quote
    from markprobe_api.results.watch import Timeline

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
SECONDS_PER_YEAR = 365 * SECONDS_PER_UNIT["d"]
EXIT_CODES = {
    "mark_gone": ExitCode.WATERMARK_REMOVED,
    "mark_weaker": ExitCode.WATERMARK_WEAKENED,
    "mark_appeared": ExitCode.WATERMARK_ADDED,
    "expectation_unmet": ExitCode.EXPECTATION_NOT_MET,
    "model_changed": ExitCode.MODEL_CHANGED,
    "could_not_check": ExitCode.INCONCLUSIVE,
}
"""The exit code of each outcome, in decreasing order of severity."""
JUNIT_STATUSES = {ExitCode.SUCCESS: "passed", ExitCode.INCONCLUSIVE: "inconclusive"}
"""The JUnit status of each exit code. Any other exit code has the status `failed`."""
EVENT_SYMBOLS = {
    "mark_gone": "G",
    "mark_weaker": "W",
    "mark_appeared": "A",
    "model_changed": "M",
    "could_not_check": "?",
}
MAX_TIMELINE_LENGTH = 60
EXAMPLE_COMMANDS = """\
markprobe watch --expect watermarked --variants stream,json --junit watch.xml
markprobe watch support --every 6h --html timeline.html
markprobe watch support --dry-run"""


def _parse_duration(_: Any, __: Any, text: str | None) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]+\.?[0-9]*) ?([smhdw])", text.strip().lower())
    if not match or not 0.1 <= (duration_seconds := float(match[1]) * SECONDS_PER_UNIT[match[2]]) <= SECONDS_PER_YEAR:
        raise click.BadParameter(
            f"expected a duration of at most one year with a unit, such as 30s, 15m, 6h or 1d, got {text!r}."
        )
    return duration_seconds


@click.command("watch", cls=SectionedCommand, epilog=EXAMPLE_COMMANDS)
@click.argument("targets", metavar="[TARGET]...", nargs=-1)
@click.option(
    "--every",
    "interval_seconds",
    metavar="TIME",
    callback=_parse_duration,
    help="Repeat at this interval, such as 6h or 1d.",
)
@click.option(
    "--count", "max_round_count", type=click.IntRange(1), metavar="N", help="With --every: stop after this many rounds."
)
@click.option(
    "--checks-per-year",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="The number of scheduled runs per year.  [default: 365, or derived from --every]",
)
@click.option("--baseline", metavar="NAME|ID|FILE", help="Compare with this audit instead of the last event's.")
@click.option("--min-strength", type=float, metavar="RATIO", help="Alert below this relative strength.  [default: 0.9]")
@click.option("--reset", is_flag=True, help="Make the target's current state the baseline.")
@click.option("--name", help="The name of the check history.  [default: the target, and its deployment]")
@make_verdict_expect_option("Fail on every check until the target is in this state.")
@click.option("--variants", metavar="NAMES", help="Also check these request variants, separated by commas.")
@click.option("--dry-run", is_flag=True, help="Show the next check's maximum usage, and send no request.")
@audit_options
@json_option
@html_option
@junit_option
@config_option
def watch_targets(
    targets: tuple[str, ...],
    interval_seconds: float | None,
    max_round_count: int | None,
    dry_run: bool,
    as_json: bool,
    html_path: Path | None,
    junit_path: Path | None,
    config_path: Path | None,
    **options: Any,
) -> None:
    """Report changes in targets since their last check.

    Without a TARGET, checks every target in markprobe.toml. --alpha is the probability of any false positive per
    year and target, 0.01 by default, shared by its variants. Budget limits apply to each audit; a check runs
    up to three.

    Exit codes: 0 no change, 1 error, 2 usage error, 3 expectation not met, 4 could not check, 5 watermark added,
    6 watermark removed, 7 watermark weakened, 8 model changed.
    """
    from markprobe_api.results.watch import Watch

    client = open_client(config_path)
    targets = tuple(dict.fromkeys(targets or client.settings.targets))
    if not targets:
        raise UsageError("Pass a TARGET, or add one to markprobe.toml.")
    if len(targets) > 1 and (options["name"] or options["baseline"]):
        raise UsageError(f"--name and --baseline require exactly one target, got {len(targets)}.")
    if max_round_count and not interval_seconds:
        raise UsageError("--count requires --every.")
    if interval_seconds:
        options["checks_per_year"] = options["checks_per_year"] or math.ceil(SECONDS_PER_YEAR / interval_seconds)
    if dry_run:
        _print_quotes([client.watch(target, dry_run=True, **options) for target in targets], as_json)
        return
    outcomes: set[str] = set()
    for round_number in itertools.count(1):
        start_time, checks = time.monotonic(), []
        for target_number, target in enumerate(targets, 1):
            with write_junit_on_error(junit_path, "watch", target):
                target_checks = _check_target(client, target, options)
            checks += target_checks
            if target_number < len(targets) and not as_json:
                _print_checks(target_checks)
        result = Watch(checks=checks)
        try:
            if not as_json:
                _print_checks(target_checks)
            elif interval_seconds:
                click.echo(json.dumps(result.model_dump(mode="json")))
            else:
                print_json(result)
        finally:  # Printing exits if stdout is a closed pipe.
            write_junit(junit_path, "watch", [_build_junit_case(check) for check in checks])
            write_page(client, result, html_path)
        outcomes |= {outcome for check in checks for outcome in _list_outcomes(check)}
        if not interval_seconds or round_number == max_round_count:
            break
        options["reset"] = False
        time.sleep(max(0, start_time + interval_seconds - time.monotonic()))
    sys.exit(_select_exit_code(outcomes))


def _select_exit_code(outcomes: Collection[str]) -> ExitCode:
    return next((exit_code for outcome, exit_code in EXIT_CODES.items() if outcome in outcomes), ExitCode.SUCCESS)


def _build_junit_case(check: "Timeline") -> JUnitCase:
    status = JUNIT_STATUSES.get(_select_exit_code(_list_outcomes(check)), "failed")
    expectation_messages = [describe_expectation(check.expectation)] if check.expectation else []
    return JUnitCase(
        check.name, status, " ".join([f"{check.get_title().capitalize()}.", *expectation_messages, check.reason])
    )


def _list_outcomes(check: "Timeline") -> list[str]:
    """Return the keys of `EXIT_CODES` that apply. A transition to the expected state is not a failure."""
    if not check.expectation:
        return [check.event]
    if check.expectation.passed:
        return [] if check.event in ("mark_appeared", "mark_gone") else [check.event]
    return [check.event, "could_not_check" if check.expectation.passed is None else "expectation_unmet"]


def _print_quotes(quotes: list["Quote"], as_json: bool) -> None:
    from markprobe.cli import terminal

    if as_json:
        print_json({"checks": [quote._asdict() for quote in quotes]})
        return
    for quote in quotes:
        terminal.print_quote(quote)


def _check_target(client: "Client", target: str, options: dict[str, Any]) -> list["Timeline"]:
    """Return the checks of the plain request and of each variant."""
    from markprobe.cli import terminal
    from markprobe_api.results.watch import Timeline

    try:
        with terminal.show_progress() as on_progress:
            result = client.watch(target, on_progress=on_progress, **options)
    except ServiceError as error:
        name = options["name"] or target
        return [Timeline(name=name, time=datetime.now(UTC), event="could_not_check", reason=str(error))]
    return [result] if isinstance(result, Timeline) else result.checks


def _print_checks(checks: list["Timeline"]) -> None:
    click.echo("\n".join(escape_control_characters(line) for check in checks for line in _format_check(check)))


def _format_check(check: "Timeline") -> list[str]:
    timeline = "".join(
        EVENT_SYMBOLS.get(past_check.event, "#" if past_check.verdict == "watermarked" else ".")
        for past_check in [*check.earlier, check][-MAX_TIMELINE_LENGTH:]
    )
    audits_line = f"  audits    {' '.join(check.audits)}"
    return [
        f"{check.time:%Y-%m-%d %H:%M} UTC  {check.name}: {check.get_title()}",
        f"  {check.reason}",
        *([f"  since     {check.alert.since:%Y-%m-%d %H:%M} UTC"] if check.alert else []),
        *([f"  {describe_expectation(check.expectation)}"] if check.expectation else []),
        f"  timeline  {timeline}",
        *([audits_line] if check.audits else []),
    ]
