"""State that persists across checks: an unresolved `mark_gone` or `mark_weaker`, and whether `expect` is met."""

from collections.abc import Sequence

from markprobe_api.results.report import ExpectationResult
from markprobe_api.results.watch import Alert, Check

EXPECTED_VERDICTS = {"watermarked": "watermarked", "unmarked": "not_detected"}


def get_open_alert(checks: Sequence[Check], min_strength: float) -> Alert | None:
    """Return the alert that is open after the chronological `checks`. A missing `alert` is derived from events."""
    alert, previous_strength = None, None
    for check in checks:
        if "alert" in check.model_fields_set:
            alert = check.alert
        elif check.event == "mark_gone" and not (alert and alert.event == "mark_gone"):
            alert = Alert(event="mark_gone", since=check.time)
        elif check.event == "mark_weaker" and not (alert and alert.event == "mark_weaker"):
            alert = Alert(event="mark_weaker", since=check.time, previous_strength=previous_strength)
        elif alert and _is_alert_resolved(alert, check, min_strength):
            alert = None
        if check.strength and check.event != "could_not_check":
            previous_strength = check.strength
    return alert


def evaluate_expectation(check: Check, expected: str) -> ExpectationResult:
    """Compare the state after `check` with `expected`, a key of `EXPECTED_VERDICTS`."""
    has_passed: bool | None = check.verdict == EXPECTED_VERDICTS[expected]
    if expected == "watermarked" and check.alert and check.event != "could_not_check":
        has_passed = False
    elif check.verdict in (None, "inconclusive") or (has_passed and check.event == "could_not_check"):
        has_passed = None
    return ExpectationResult(expected=expected, passed=has_passed)


def _is_alert_resolved(alert: Alert, check: Check, min_strength: float) -> bool:
    if check.event in ("first", "mark_appeared"):
        return True
    if check.event not in ("unchanged", "model_changed") or check.verdict != "watermarked":
        return False
    if alert.event == "mark_gone":
        return True
    previous_strength, current_strength = alert.previous_strength, check.strength
    if not (previous_strength and current_strength and previous_strength.measure == current_strength.measure):
        return False
    return current_strength.value >= min_strength * previous_strength.value
