"""Transfers files to and from the analysis service, and writes output files atomically."""

import os
import secrets
import stat
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from markprobe_api import limits
from markprobe_api.errors import UsageError
from markprobe_api.results.coverage import Coverage
from markprobe_api.results.group import AuditGroup
from markprobe_api.results.report import Report
from markprobe_api.results.watch import Timeline, Watch
from markprobe_api.rpc.channel import Connection
from markprobe_api.v1 import analysis_pb2 as pb

UPLOAD_CHUNK_BYTES = 2**20

RenderableResult = Report | AuditGroup | Coverage | Watch | Timeline
REQUEST_FIELD_BY_RESULT_CLASS = {
    Report: "report_json",
    AuditGroup: "group_json",
    Coverage: "coverage_json",
    Watch: "watch_json",
}


def stream_export_lines(connection: Connection, audit_id: str) -> Iterator[str]:
    """Yield the lines of an audit's export, each with a trailing newline."""
    with connection.translate_errors():
        for response in connection.stub.ExportAudit(pb.ExportAuditRequest(id=audit_id), metadata=connection.metadata):
            yield response.line + "\n"


def analyze_files(connection: Connection, paths: Sequence[Path], column: str, alpha: float | None) -> Report:
    """Upload the one or two files in `paths`, and return their report."""
    read_errors: list[UsageError] = []

    def generate_requests() -> Iterator[pb.AnalyzeFilesRequest]:
        for path in paths:
            try:
                with path.open("rb") as file:
                    if os.fstat(file.fileno()).st_size > limits.MAX_FILE_BYTES:
                        raise OSError(0, f"it is larger than {limits.MAX_FILE_BYTES // 2**30} GiB")
                    name = os.fsencode(path).decode(errors="replace")
                    yield pb.AnalyzeFilesRequest(name=name, column=column, alpha=alpha)
                    while chunk := file.read(UPLOAD_CHUNK_BYTES):
                        yield pb.AnalyzeFilesRequest(data=chunk)
            except OSError as error:
                read_errors.append(UsageError(f"Cannot read {path}: {error.strerror}."))
                return

    try:
        with connection.translate_errors():
            response = connection.stub.AnalyzeFiles(generate_requests(), metadata=connection.metadata)
    finally:
        # gRPC reads the requests in a separate thread, and would discard an exception raised there.
        if read_errors:
            raise read_errors[0]
    return Report.model_validate_json(response.report_json)


def render_page(connection: Connection, result: RenderableResult) -> str:
    """Return a self-contained HTML page for `result`."""
    result = Watch(checks=[result]) if isinstance(result, Timeline) else result
    field_name = next(
        name for result_class, name in REQUEST_FIELD_BY_RESULT_CLASS.items() if isinstance(result, result_class)
    )
    request = pb.RenderPageRequest(**{field_name: result.model_dump_json()})
    html: str = connection.call_unary("RenderPage", request).html
    return html


def write_file(path: Path, chunks: Iterable[str], *, is_private: bool = False) -> None:
    """Replace `path` atomically, preserving its mode and group. With `is_private`, the mode is always 0600."""
    try:
        if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
            with path.open("w", encoding="utf-8", newline="") as file:
                file.writelines(chunks)
        else:
            _replace_file(path.resolve(), chunks, is_private=is_private)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def _replace_file(path: Path, chunks: Iterable[str], *, is_private: bool) -> None:
    previous_stat = path.stat() if path.exists() and not is_private else None
    temporary_path = path.with_name(f".markprobe-{secrets.token_hex(8)}")
    # The temporary file is never more permissive than the file that it replaces.
    opener = partial(os.open, mode=0o600 if is_private or previous_stat else 0o666)
    try:
        with open(temporary_path, "x", encoding="utf-8", newline="", opener=opener) as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        if previous_stat:
            _copy_permissions(previous_stat, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(source_stat: os.stat_result, path: Path) -> None:
    mode, current_stat = stat.S_IMODE(source_stat.st_mode), path.stat()
    if (current_stat.st_uid, current_stat.st_gid) != (source_stat.st_uid, source_stat.st_gid):
        try:
            os.chown(path, source_stat.st_uid if os.geteuid() == 0 else -1, source_stat.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG  # The group permissions apply only to `source_stat.st_gid`.
    path.chmod(mode)
