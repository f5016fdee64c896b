"""Exports an audit as JSON Lines, and recomputes its report from an export."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message
from pydantic import ValidationError

from markprobe_analysis import plan
from markprobe_analysis.evaluator import evaluate_evidence
from markprobe_analysis.report.verify import (
    compute_evidence_digest,
    find_contradiction,
    find_option_mismatch,
    verify_stored_evidence,
)
from markprobe_analysis.store import Store, parse_stored_report
from markprobe_analysis.validation import validate_expectation, validate_request
from markprobe_api.errors import MarkprobeError, UsageError
from markprobe_api.results.export import ExportHeader, read_export
from markprobe_api.results.report import Report
from markprobe_api.v1.analysis_pb2 import Audit
from markprobe_api.v1.evidence_pb2 import Observation

MessageT = TypeVar("MessageT", bound=Message)


def export_audit(store: Store, audit_id: str) -> Iterator[str]:
    """Yield the export's lines. They are ASCII, so terminals and transcoding cannot alter a model's text."""
    audit, _, report_json = store.get_audit(audit_id)
    header = ExportHeader(audit=_convert_to_dict(audit), report=parse_stored_report(audit.id, report_json))
    verify_stored_evidence(store, audit.id, header.report)
    yield json.dumps(json.loads(header.model_dump_json()))
    for observation in store.read_evidence(audit.id):
        yield json.dumps(_convert_to_dict(observation))
    if store.get_audit(audit.id).audit.update_time != audit.update_time:
        raise MarkprobeError(f"Audit {audit.id} is running; export it once it has finished or stopped.")


def load_export(path: Path, encoding: str, file_name: str) -> Report:
    """Verify an export's evidence digest, and return its report.

    The report is recomputed from the evidence if the export has the current plan version. Older plan versions are not
    implemented, so their reports are copied from the header, with `verified=False`.
    """
    header, lines = read_export(path, encoding, file_name)
    plan_version = header.audit.get("plan_version")
    if isinstance(plan_version, int) and plan_version > plan.VERSION:
        raise UsageError(
            f"{file_name} has plan version {plan_version}, and this markprobe has version {plan.VERSION}; "
            "upgrade markprobe."
        )
    if isinstance(target := header.audit.get("target"), dict):
        target.pop("parallel_requests", None)  # A removed field, present in exports of plan version 1.
    audit = _parse_message(json.dumps(header.audit), Audit(), f"The header of {file_name}")
    observations = (
        _parse_message(line, Observation(), f"Line {line_number} of {file_name}") for line_number, line in lines
    )
    if audit.plan_version == plan.VERSION:
        report = _replay_evidence(audit, observations, file_name)
        digest = report.evidence_sha256
        # The header's copy of the baseline is outside the digest, and determines `strong_enough`.
        inconsistent_field = "strong_enough" if report.strong_enough and not header.report.strong_enough else None
    else:
        report = header.report.model_copy(update={"plan_version": audit.plan_version, "verified": False})
        digest = compute_evidence_digest(
            observation.SerializeToString(deterministic=True) for observation in observations
        )
        inconsistent_field = find_contradiction(report)
    if digest != header.report.evidence_sha256:
        raise UsageError(f"The evidence in {file_name} does not match its SHA-256: the file was truncated or edited.")
    if field_name := inconsistent_field or find_option_mismatch(audit, header.report):
        raise UsageError(
            f"In {file_name}, the report's {field_name} contradicts other header fields: the file was edited."
        )
    return report


def _replay_evidence(audit: Audit, observations: Iterator[Observation], file_name: str) -> Report:
    validate_request(audit.options, audit.target)
    validate_expectation(audit.expect)
    audit.options.CopyFrom(plan.resolve_options(audit.options, audit.target))
    try:
        return evaluate_evidence(audit, observations)
    except ValidationError:
        raise UsageError(f"The header of {file_name} is corrupt; export the audit again.") from None


def _convert_to_dict(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _parse_message(text: str, message: MessageT, description: str) -> MessageT:
    try:
        return json_format.Parse(text, message)
    except json_format.ParseError:
        raise UsageError(f"{description} is corrupt or truncated; export the audit again.") from None
