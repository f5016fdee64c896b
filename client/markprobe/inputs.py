"""Reads an audit's input files: prefixes and a baseline."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from markprobe_api import limits
from markprobe_api.errors import UsageError
from markprobe_api.files import read_text
from markprobe_api.results.export import detect_export_encoding, read_export
from markprobe_api.results.report import Report


def read_prefixes(path: Path) -> list[str]:
    """Return the non-empty lines of `path`, stripped."""
    prefixes = [prefix for line in read_text(path, limits.MAX_MESSAGE_BYTES).split("\n") if (prefix := line.strip())]
    if not prefixes:
        raise UsageError(f"{path} contains no prefixes; write one per line.")
    return prefixes


def read_baseline(
    baseline: str | Path | Report | None, analyze_export: Callable[[Path], Report] | None
) -> tuple[str, Report | None]:
    """Return a baseline's name and report. The report is None if the analysis service must look up the name.

    Pass `analyze_export` if a gate depends on the baseline. A file must then be an export, which is verified.
    """
    if isinstance(baseline, Report):
        return baseline.id, baseline
    # Unlike `Path.is_file`, this does not raise for a name that exceeds the file name limit.
    if not (isinstance(baseline, Path) or os.path.isfile(baseline or "")):  # noqa: PTH113
        return baseline or "", None
    path = Path(baseline or "")
    if encoding := detect_export_encoding(path):
        if analyze_export:
            return path.name, _verify_export(path, analyze_export)
        return path.name, read_export(path, encoding, str(path))[0].report
    try:
        report = Report.model_validate_json(read_text(path))
    except ValidationError:
        raise UsageError(f"{path} is not a markprobe report or export.") from None
    if analyze_export:
        raise UsageError(
            f"{path} is a report without evidence, so it cannot be the baseline of --min-strength or watch; pass the "
            "file that `markprobe export ID` writes."
        )
    return path.name, report


def _verify_export(path: Path, analyze_export: Callable[[Path], Report]) -> Report:
    report = analyze_export(path)
    if not report.verified:
        warnings.warn(
            f"The baseline {path} has plan version {report.plan_version}: its evidence matches its SHA-256, but its "
            "results are copied from the file and cannot be recomputed. Export a new audit as the baseline.",
            stacklevel=2,
        )
    return report
