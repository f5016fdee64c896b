"""Integrity checks for a stored report. None of them runs the plan, so they apply to every plan version.

The digest covers the serialized observations. A field that is added to `Observation` is absent from older evidence, so
it leaves older digests unchanged; a released field must never be removed, renumbered or given another type.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from markprobe_analysis.store import Store
from markprobe_api.errors import ServiceError, UsageError
from markprobe_api.results.report import Report
from markprobe_api.v1.analysis_pb2 import Audit


def compute_evidence_digest(serialized_observations: Iterable[bytes]) -> str:
    """Return the SHA-256 of the per-observation SHA-256 digests. The observations must be in sample order."""
    digest = hashlib.sha256()
    for serialized_observation in serialized_observations:
        digest.update(hashlib.sha256(serialized_observation).digest())
    return digest.hexdigest()


def verify_stored_evidence(store: Store, audit_id: str, report: Report) -> None:
    """Raise `ServiceError` unless the stored evidence has the digest `report.evidence_sha256`."""
    if compute_evidence_digest(store.read_serialized_evidence(audit_id)) == report.evidence_sha256:
        return
    # A running audit may have stored more evidence, and a new digest, during the read.
    if store.get_report(audit_id).evidence_sha256 == report.evidence_sha256:
        raise ServiceError(f"The stored evidence of audit {audit_id} does not match its SHA-256: the store is corrupt.")


def find_option_mismatch(audit: Audit, report: Report) -> str | None:
    """Return the name of a field that `report` copies from `audit` and whose two values differ."""
    options = audit.options
    expected_values = {
        "id": audit.id,
        "target": audit.target.name,
        "alpha": options.alpha,
        "min_strength": options.min_strength if options.HasField("min_strength") else None,
        "baseline": options.baseline or None,
    }
    return next((name for name, value in expected_values.items() if getattr(report, name) != value), None)


def find_contradiction(report: Report) -> str | None:
    """Return the name of a field that contradicts other fields of `report`. A consistent edit is not detectable."""
    outcomes = {test.outcome for test in report.tests if test.name != "keyed-z"}
    if (report.verdict == "watermarked") != ("found" in outcomes):
        return "verdict"
    if report.verdict == "not_detected" and "clear" not in outcomes:
        return "verdict"
    if report.strength and not report.strength.low <= report.strength.value <= report.strength.high:
        return "strength"
    return None


@contextmanager
def reject_malformed_details(description: str) -> Iterator[None]:
    """Convert errors from reading a user-supplied report into `UsageError`, since `details` has no schema."""
    try:
        yield
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise UsageError(
            f"{description} contains malformed test results ({type(error).__name__}); export it again."
        ) from None
