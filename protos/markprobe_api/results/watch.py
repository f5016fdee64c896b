"""The results of `markprobe watch`: the output of its `--json`, and the SDK's return values."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from markprobe_api.results.report import Estimate, ExpectationResult, Verdict

Event = Literal["mark_gone", "mark_weaker", "mark_appeared", "model_changed", "could_not_check", "first", "unchanged"]
AlertEvent = Literal["mark_gone", "mark_weaker"]

EVENT_TITLES: dict[Event, str] = {
    "mark_gone": "the watermark is gone",
    "mark_weaker": "the watermark is weaker",
    "mark_appeared": "a watermark appeared",
    "model_changed": "the model changed",
    "could_not_check": "could not check",
    "first": "first check",
    "unchanged": "no change",
}
"""The title of each event, in decreasing order of severity."""


class Alert(BaseModel):
    """A removed or weakened watermark that no later check has measured as restored."""

    event: AlertEvent
    since: datetime
    previous_strength: Estimate | None = None
    """For `mark_weaker`: the strength before the event."""


class Check(BaseModel):
    """The result of one check of a target."""

    time: datetime
    event: Event
    reason: str
    verdict: Verdict | None = None
    strength: Estimate | None = None
    audits: list[str] = []
    """The IDs of the check's audits. There are several if an event required confirmation."""
    reference: str | None = None
    """The ID of the baseline audit, which `audits` were compared with."""
    alert: Alert | None = None
    expectation: ExpectationResult | None = None
    deployment: str | None = None
    """The URL's path and a digest of the settings that select the deployment. Null for a named history."""

    def get_title(self) -> str:
        """Return the event's title, followed or replaced by any alert from an earlier check."""
        if not self.alert or self.alert.event == self.event:
            return EVENT_TITLES[self.event]
        alert_title = f"the watermark is still {self.alert.event.removeprefix('mark_')}"
        if self.event == "could_not_check":
            return f"could not check; at the last result {EVENT_TITLES[self.alert.event].replace(' is ', ' was ')}"
        return alert_title if self.event == "unchanged" else f"{EVENT_TITLES[self.event]}, and {alert_title}"


class Timeline(Check):
    """The latest check of a target, with its history."""

    name: str
    earlier: list[Check] = []
    """The previous checks, in chronological order."""


class Watch(BaseModel):
    """The latest check of each watched target and request variant."""

    checks: list[Timeline]
