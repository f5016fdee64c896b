"""Reads and writes audits. Every write is one atomic transaction."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from google.protobuf.field_mask_pb2 import FieldMask
from pydantic import ValidationError

from markprobe_analysis.budget import Charge, SharedBudget
from markprobe_analysis.store import groups
from markprobe_analysis.store.database import (
    StoreWriteError,
    open_database,
    open_in_place_transaction,
    open_unmigrated_database,
)
from markprobe_analysis.store.schema import audits, baselines, group_members, observations, records, reports
from markprobe_api import limits
from markprobe_api.errors import MarkprobeError, NotFoundError, ServiceError
from markprobe_api.results.report import Report
from markprobe_api.v1.analysis_pb2 import Audit, AuditGroup, AuditSummary, GetAuditGroupResponse
from markprobe_api.v1.evidence_pb2 import Observation

READ_BATCH_SIZE = 16
MAX_PAGE_CHARACTERS = limits.MAX_MESSAGE_BYTES // 8
"""The maximum total length of the labels and target names in one page, which must fit in one message."""
_MUTABLE_FIELDS = FieldMask(paths=["update_time", "stopped", "budget_exhausted", "discarded"])
"""The fields of `Audit` that a run changes. They are stored in the column `audits.state`."""

# These statements run for every request of an audit, so they are built once.
_UPDATE_AUDIT = audits.update().where(
    audits.c.id == sa.bindparam("audit_id"), audits.c.writer == sa.bindparam("fencing_token")
)
_UPSERT_REPORT = reports.insert().prefix_with("OR REPLACE")
_INSERT_OBSERVATION = observations.insert()


class StoredAudit(NamedTuple):
    """An audit, the usage charged against its budget, and its latest report."""

    audit: Audit
    charge: Charge
    report_json: str


class Reservation(NamedTuple):
    """A transaction in which an audit reserves budget."""

    shared_budget: SharedBudget | None
    save_charge: Callable[[Charge, int], None]
    """Stores the audit's new charge and its margin in tokens."""


class Store:
    """One SQLite file, which several threads and processes may share.

    If a full disk or a read-only directory prevents migration, reads still work and each write retries the migration.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        try:
            self._engine, self._is_migrated = open_database(path), True
        except StoreWriteError:
            if (engine := open_unmigrated_database(path)) is None:
                raise
            self._engine, self._is_migrated = engine, False

    def close(self) -> None:
        """Close all pooled connections."""
        self._engine.dispose()

    def open_read_connection(self) -> sa.Connection:
        """Return a connection for queries, which needs no write access."""
        return self._engine.connect()

    @contextmanager
    def begin_transaction(self) -> Iterator[sa.Connection]:
        """Yield a connection in a transaction. Threads block on a lock, which avoids SQLite's polling busy handler."""
        with self._lock:
            if not self._is_migrated:
                self._engine, self._is_migrated = open_database(self._path), True
            with self._engine.begin() as connection:
                yield connection

    def create_audit(self, audit: Audit, report: Report) -> None:
        """Insert an audit that has no evidence yet."""
        row = {"id": audit.id, "target": audit.target.name, "created_ns": audit.create_time.ToNanoseconds()}
        row["labels"] = json.dumps(report.labels)
        with self.begin_transaction() as connection:
            connection.execute(audits.insert(), row | _build_summary_columns(audit, report))
            connection.execute(records.insert(), {"audit": audit.id, "message": audit.SerializeToString()})
            connection.execute(_UPSERT_REPORT, {"audit": audit.id, "json": report.model_dump_json()})
            if audit.group_id:
                groups.insert_member(connection, audit)

    def get_audit(self, audit_id: str) -> StoredAudit:
        """Return the audit `audit_id`. Raises `NotFoundError` if it does not exist."""
        query = sa.select(audits, records.c.message, reports.c.json).select_from(audits.join(records).join(reports))
        with self.open_read_connection() as connection:
            row = connection.execute(query.where(audits.c.id == audit_id)).first()
        if row is None:
            raise _create_not_found_error(audit_id)
        audit, mutable_state = Audit.FromString(row.message), Audit.FromString(row.state)
        _MUTABLE_FIELDS.MergeMessage(mutable_state, audit, replace_message_field=True, replace_repeated_field=True)
        charge = Charge(row.charged_requests, row.charged_input_tokens, row.charged_output_tokens)
        return StoredAudit(audit, charge, row.json)

    def get_report(self, audit_id: str) -> Report:
        """Return an audit's latest report."""
        return parse_stored_report(audit_id, self.get_audit(audit_id).report_json)

    def update_audit(self, audit: Audit) -> None:
        """Replace an audit's row in the table `records`."""
        with self.begin_transaction() as connection:
            connection.execute(
                records.update().where(records.c.audit == audit.id), {"message": audit.SerializeToString()}
            )

    def list_audits(
        self, page_size: int, cursor: int | None = None, target: str = ""
    ) -> tuple[list[AuditSummary], int | None]:
        """Return the newest audits whose serial number is below `cursor`, and the next page's cursor or None."""
        summary_columns = "id", "target", "finished", "verdict", "p_value", "requests", "scheme", "cost"
        query = (
            sa.select(
                *audits.c[("serial", "created_ns", "labels")], group_members.c.group_id, *audits.c[summary_columns]
            )
            .outerjoin(group_members, group_members.c.audit == audits.c.id)
            .order_by(audits.c.serial.desc())
        )
        if cursor is not None:
            query = query.where(audits.c.serial < cursor)
        if target:
            query = query.where(audits.c.target == target)
        summaries: list[AuditSummary] = []
        character_count = 0
        with self.open_read_connection() as connection, connection.execute(query.limit(page_size + 1)) as rows:
            for serial, created_ns, labels_json, group_id, *column_values in rows:
                if len(summaries) == page_size or character_count > MAX_PAGE_CHARACTERS:
                    return summaries, cursor
                summary = AuditSummary(group_id=group_id, **dict(zip(summary_columns, column_values, strict=True)))
                summary.create_time.seconds, summary.create_time.nanos = divmod(created_ns, 10**9)
                if labels_json and labels_json != "{}":
                    summary.labels.update(json.loads(labels_json))
                summaries.append(summary)
                cursor, character_count = serial, character_count + len(labels_json or "") + len(summary.target)
        return summaries, None

    def get_baseline_id(self, name: str) -> str | None:
        """Return the ID of the audit that was last saved as the baseline `name`, or None."""
        with self.open_read_connection() as connection:
            return connection.scalar(sa.select(baselines.c.audit).where(baselines.c.name == name))

    def read_evidence(self, audit_id: str) -> Iterator[Observation]:
        """Iterate lazily over an audit's observations in sample order."""
        return map(Observation.FromString, self.read_serialized_evidence(audit_id))

    def read_serialized_evidence(self, audit_id: str) -> Iterator[bytes]:
        """Yield the stored bytes of an audit's observations in sample order, in batches of `READ_BATCH_SIZE` rows."""
        query = (
            sa.select(observations.c.number, observations.c.message)
            .where(observations.c.audit == audit_id, observations.c.number > sa.bindparam("last_number"))
            .order_by(observations.c.number)
            .limit(READ_BATCH_SIZE)
        )
        last_number = -1
        while True:
            with self.open_read_connection() as connection:
                rows = connection.execute(query, {"last_number": last_number}).all()
            if not rows:
                return
            yield from (row.message for row in rows)
            last_number = rows[-1].number

    def delete_audit(self, audit_id: str) -> None:
        """Delete an audit. The deletion cascades to its record, report, observations and baseline names."""
        try:
            with self.begin_transaction() as connection:
                row_count = connection.execute(audits.delete().where(audits.c.id == audit_id)).rowcount
        except StoreWriteError:
            with self._lock:
                self._engine.dispose()
                with open_in_place_transaction(self._path) as raw_connection:
                    row_count = raw_connection.execute("DELETE FROM audits WHERE id = ?", (audit_id,)).rowcount
        if not row_count:
            raise _create_not_found_error(audit_id)

    def acquire_writer(self, audit_id: str) -> "AuditWriter":
        """Return the audit's exclusive writer. Any earlier writer, in any process, fails at its next write."""
        with self.begin_transaction() as connection:
            connection.execute(audits.update().where(audits.c.id == audit_id).values(writer=audits.c.writer + 1))
            fencing_token = connection.scalar(sa.select(audits.c.writer).where(audits.c.id == audit_id))
            group_id = connection.scalar(sa.select(group_members.c.group_id).where(group_members.c.audit == audit_id))
            if group_id:
                target_name = connection.execute(sa.select(audits.c.target).where(audits.c.id == audit_id)).scalar()
                groups.update_error_message(connection, group_id, target_name or "", "")
        if fencing_token is None:
            raise _create_not_found_error(audit_id)
        return AuditWriter(self, audit_id, fencing_token, group_id)

    def create_group(self, group: AuditGroup) -> None:
        """Insert a group that has no audits yet."""
        with self.begin_transaction() as connection:
            groups.insert_group(connection, group)

    def get_group(self, group_id: str) -> GetAuditGroupResponse:
        """Return a group with its audits and their total charge. Raises `NotFoundError` for an unknown `group_id`."""
        with self.open_read_connection() as connection:
            return groups.select_group(connection, group_id)

    def update_group(self, group: AuditGroup) -> None:
        """Replace a group."""
        with self.begin_transaction() as connection:
            groups.update_group(connection, group)

    def set_group_error(self, group_id: str, target_name: str, error_message: str) -> None:
        """Store the error message of one target of a group. `acquire_writer` clears it."""
        with self.begin_transaction() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            groups.update_error_message(connection, group_id, target_name, error_message)

    def delete_group(self, group_id: str) -> list[str]:
        """Delete a group and its audits. Returns the IDs of the audits."""
        with self.begin_transaction() as connection:
            return groups.delete_group(connection, group_id)


class AuditWriter:
    """Writes one audit's evidence and charges, while `fencing_token` equals the column `audits.writer`."""

    def __init__(self, store: Store, audit_id: str, fencing_token: int, group_id: str | None) -> None:
        self._store, self._audit_id, self._fencing_token = store, audit_id, fencing_token
        self._group_id = group_id

    @contextmanager
    def begin_reservation(self) -> Iterator[Reservation]:
        """Yield a transaction in which the other audits of the group cannot change the shared budget."""
        with self._store.begin_transaction() as connection:
            group_id = self._group_id
            shared_budget = groups.lock_shared_budget(connection, group_id, self._audit_id) if group_id else None
            yield Reservation(shared_budget, partial(self._update_row, connection, columns={}))

    def save_progress(
        self,
        audit: Audit,
        report: Report,
        charge: Charge,
        margin_tokens: int,
        serialized_observations: Mapping[int, bytes],
    ) -> None:
        """Store new observations, keyed by sample number, with the resulting report and charge."""
        with self._store.begin_transaction() as connection:
            if report.finished and audit.options.save_baseline and not report.baseline_rejection:
                self._save_baseline(connection, audit.options.save_baseline)
            self._update_row(connection, charge, margin_tokens, _build_summary_columns(audit, report))
            connection.execute(_UPSERT_REPORT, {"audit": self._audit_id, "json": report.model_dump_json()})
            if serialized_observations:
                rows = [
                    {"audit": self._audit_id, "number": number, "message": message}
                    for number, message in serialized_observations.items()
                ]
                connection.execute(_INSERT_OBSERVATION, rows)

    def _save_baseline(self, connection: sa.Connection, name: str) -> None:
        """Save the baseline `name` only for an unfinished row, so reopening cannot overwrite a newer baseline."""
        query = sa.select(sa.literal(name), audits.c.id).where(audits.c.id == self._audit_id, ~audits.c.finished)
        connection.execute(baselines.insert().prefix_with("OR REPLACE").from_select(["name", "audit"], query))

    def _update_row(
        self, connection: sa.Connection, charge: Charge, margin_tokens: int, columns: dict[str, Any]
    ) -> None:
        parameters = {f"charged_{name}": count for name, count in charge.get_usage_fields().items()} | columns
        parameters |= {"audit_id": self._audit_id, "fencing_token": self._fencing_token}
        if not connection.execute(_UPDATE_AUDIT, parameters).rowcount:
            raise MarkprobeError(f"Audit {self._audit_id} has been resumed elsewhere, or deleted.")
        if self._group_id:
            groups.update_member(connection, self._audit_id, charge, margin_tokens)


def parse_stored_report(audit_id: str, report_json: str) -> Report:
    """Parse a report from the store. Raises `ServiceError` if it is corrupt."""
    try:
        return Report.model_validate_json(report_json)
    except ValidationError:
        raise ServiceError(
            f"The stored report of audit {audit_id} is corrupt; restore the store from a backup, or remove the audit "
            f"with `markprobe delete {audit_id}`."
        ) from None


def _build_summary_columns(audit: Audit, report: Report) -> dict[str, Any]:
    mutable_state = Audit()
    _MUTABLE_FIELDS.MergeMessage(audit, mutable_state)
    return {
        "state": mutable_state.SerializeToString(),
        "finished": report.finished,
        "verdict": report.verdict,
        "p_value": report.p_value,
        "requests": report.usage.requests,
        "scheme": report.scheme.family if report.scheme else None,
        "cost": report.usage.cost,
    }


def _create_not_found_error(audit_id: str) -> NotFoundError:
    return NotFoundError(f"There is no audit {audit_id[:100]!r}; `markprobe list` shows the stored audits.")
