"""Implements `AnalyzeFiles`: reports on one file, or compares a file with a baseline file. Nothing is stored."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from markprobe_analysis import plan
from markprobe_analysis.create import PACKAGE_VERSION
from markprobe_analysis.methods.precision import restore_banned_logits
from markprobe_analysis.plan.descriptive import integers, logits
from markprobe_analysis.report.compare import UPLOAD_PROMPT_FINGERPRINT, compare_reports
from markprobe_analysis.report.export import load_export
from markprobe_analysis.uploads.arrays import iterate_logit_rows, read_array
from markprobe_analysis.uploads.integers import MAX_MAGNITUDE, read_integers, validate_distinct_count
from markprobe_analysis.validation import validate_expectation
from markprobe_api import limits
from markprobe_api.errors import UsageError
from markprobe_api.files import read_text
from markprobe_api.results.export import detect_export_encoding
from markprobe_api.results.gate import attach_expectation
from markprobe_api.results.report import Report, TestResult
from markprobe_api.v1.analysis_pb2 import AnalyzeFilesRequest
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS, AuditOptions, TargetInfo


class Upload(NamedTuple):
    """A received file: its temporary path, and its client-side name, for error messages."""

    path: Path
    name: str


def analyze_files(requests: Iterable[AnalyzeFilesRequest]) -> Report:
    """Return the report on the last file of the stream, with the first as its baseline if there are two files."""
    with tempfile.TemporaryDirectory(prefix="markprobe-") as upload_directory:
        uploads, first_request = _receive_uploads(requests, Path(upload_directory))
        options = AuditOptions(alpha=first_request.alpha if first_request.HasField("alpha") else None)
        alpha = plan.resolve_options(options, TargetInfo(access=ACCESS_LOGITS)).alpha
        reports = [_analyze_upload(upload, first_request.column, alpha) for upload in uploads]
    report = reports[0] if len(reports) == 1 else compare_reports(reports[0], reports[1], uploads[0].name, alpha)
    # A file's `expectation.passed` is not trusted.
    validate_expectation(report.expectation.expected if report.expectation else "")
    return attach_expectation(report)


def _receive_uploads(
    requests: Iterable[AnalyzeFilesRequest], upload_directory: Path
) -> tuple[list[Upload], AnalyzeFilesRequest]:
    """Write the files to `upload_directory`. Returns the uploads and the first request, which has the options."""
    uploads: list[Upload] = []
    first_request = None
    for request in requests:
        first_request = first_request or request
        if request.name:
            uploads.append(Upload(upload_directory / str(len(uploads)), request.name[: limits.MAX_LABEL_CHARACTERS]))
        if not 1 <= len(uploads) <= 2:
            break
        with uploads[-1].path.open("ab") as file:
            file.write(request.data)
            if file.tell() > limits.MAX_FILE_BYTES:
                raise UsageError(f"{uploads[-1].name} is larger than {limits.MAX_FILE_BYTES // 2**30} GiB.")
    if first_request is None or not 1 <= len(uploads) <= 2:
        raise UsageError("Pass one file to analyze, or two files to compare.")
    return uploads, first_request


def _analyze_upload(upload: Upload, column: str, alpha: float) -> Report:
    path, file_name = upload
    array = read_array(path, file_name, column)
    if array is None and (encoding := detect_export_encoding(path)):
        return load_export(path, encoding, file_name)
    if array is None:
        text = _read_text_upload(upload)
        if text.lstrip().startswith("{") and '"verdict_sought"' in text:
            return _parse_report(text, file_name)
        tests = [integers.describe_integers(read_integers(text, file_name, column), UPLOAD_PROMPT_FINGERPRINT)]
    elif array.dtype.kind in "iu" and 0 < array.size == max(array.shape, default=0):
        tests = [integers.describe_integers(_count_array_integers(array, file_name), UPLOAD_PROMPT_FINGERPRINT)]
    else:
        accumulators = logits.LorenzAccumulator(), logits.DipAccumulator()
        for row_index, row in enumerate(map(restore_banned_logits, iterate_logit_rows(array, file_name))):
            for accumulator in accumulators:
                accumulator.add_vector(row_index, row)
        tests = [accumulator.build_result(UPLOAD_PROMPT_FINGERPRINT) for accumulator in accumulators]
    return _build_descriptive_report(upload, tests, alpha)


def _count_array_integers(array: NDArray[Any], file_name: str) -> Counter[int]:
    if array.nbytes > limits.MAX_TEXT_BYTES or max(int(array.max()), -int(array.min())) > MAX_MAGNITUDE:
        raise UsageError(
            f"{file_name} exceeds {limits.MAX_TEXT_BYTES // 2**20} MiB, or has an integer of more than 15 digits."
        )
    values, counts = np.unique(array, return_counts=True)
    validate_distinct_count(len(values), file_name)
    return Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))


def _parse_report(text: str, file_name: str) -> Report:
    """Parse the output of `--json`. It contains no evidence, so `verified` is always set to false."""
    try:
        return Report.model_validate_json(text).model_copy(update={"verified": False})
    except ValidationError:
        raise UsageError(
            f"{file_name} is not the intact JSON of one report; analyze the audit's export instead."
        ) from None


def _read_text_upload(upload: Upload) -> str:
    if upload.path.stat().st_size > limits.MAX_TEXT_BYTES:
        raise UsageError(
            f"{upload.name} is larger than {limits.MAX_TEXT_BYTES // 2**20} MiB, the limit for integer files."
        )
    try:
        return read_text(upload.path)
    except UsageError:
        raise UsageError(f"{upload.name} is not text, a .npy file or a safetensors file.") from None


def _build_descriptive_report(upload: Upload, tests: list[TestResult], alpha: float) -> Report:
    with upload.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    current_time = datetime.now(UTC)
    return Report(
        id=digest[:12],
        target=upload.name,
        finished=True,
        verdict="inconclusive",
        verdict_sought=False,
        reason="These tests describe a sample and give no verdict; run an audit to get a verdict.",
        alpha=alpha,
        tests=tests,
        access="text" if tests[0].name == "rng-divergence" else "logits",
        seed=0,
        created=current_time,
        updated=current_time,
        version=PACKAGE_VERSION,
        plan_version=plan.VERSION,
        evidence_sha256=digest,
    )
