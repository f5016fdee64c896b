"""Renders self-contained HTML pages. All text is escaped, and the pages forbid scripts and external requests."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import jinja2
from pydantic import BaseModel, ValidationError

from markprobe_analysis.report import figures
from markprobe_analysis.report.verify import reject_malformed_details
from markprobe_api.errors import UsageError
from markprobe_api.results import summary
from markprobe_api.results.coverage import Coverage
from markprobe_api.results.group import AuditGroup, MemberReport, UnstartedAudit
from markprobe_api.results.report import Report
from markprobe_api.results.watch import EVENT_TITLES, Watch
from markprobe_api.v1.analysis_pb2 import RenderPageRequest

RESULT_CLASSES: dict[str, type[BaseModel]] = {
    "report": Report,
    "group": AuditGroup,
    "coverage": Coverage,
    "watch": Watch,
}
"""The result class by page name. The page NAME has the request field `NAME_json` and the template `NAME.html`."""


def render_page(request: RenderPageRequest) -> str:
    """Return the HTML page of the result in `request`."""
    field_name = request.WhichOneof("subject")
    if field_name is None:
        raise UsageError(f"RenderPage requires one of {', '.join(f'{name}_json' for name in RESULT_CLASSES)}.")
    page_name = field_name.removesuffix("_json")
    try:
        result = RESULT_CLASSES[page_name].model_validate_json(getattr(request, field_name))
    except ValidationError:
        raise UsageError(f"{field_name} is not the JSON of a markprobe {page_name} result.") from None
    with reject_malformed_details(f"The {page_name}"):
        return _ENVIRONMENT.get_template(f"{page_name}.html").render({page_name: result})


def _format_utc(timestamp: datetime) -> str:
    return f"{timestamp.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _format_number(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, float):
        return f"{value:.6g}" if 0.999 < value < 1 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)


def _format_cost(cost: float | None) -> str | None:
    return None if cost is None else f"{cost:.4g}"


def _format_verdict_counts(audits: Iterable[MemberReport | UnstartedAudit]) -> str:
    """Return the number of audits per verdict, such as `2 watermarked, 1 error`."""
    counts = Counter("error" if audit.status == "error" else summary.get_status(audit) for audit in audits)
    return ", ".join(f"{count} {status.replace('_', ' ')}" for status, count in counts.most_common())


def _escape_control_characters(value: Any) -> Any:
    """Replace non-printable characters, such as bidirectional overrides, with their escape sequences."""
    if type(value) is not str:
        return value
    return "".join(
        character if character.isprintable() or character in "\n\t" else ascii(character)[1:-1] for character in value
    )


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("markprobe_analysis.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_escape_control_characters,
    extensions=["jinja2.ext.do"],
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(
    format_utc=_format_utc,
    format_number=_format_number,
    format_cost=_format_cost,
    format_verdict_counts=_format_verdict_counts,
)
_ENVIRONMENT.globals.update(figures=figures, summary=summary, event_titles=EVENT_TITLES, version=version("markprobe"))
