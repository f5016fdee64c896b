"""Temporary views that give an older store the current schema, without writing to its file or copying it."""

import sqlite3

from markprobe_analysis.store.schema import metadata

_REPORT_FIELD_TEMPLATE = (
    "(SELECT json_extract(json, '{}') FROM main.reports WHERE audit = source.id AND json_valid(json))"
)
_BACKFILL_EXPRESSIONS = {
    "audits.scheme": _REPORT_FIELD_TEMPLATE.format("$.scheme.family"),
    "audits.cost": _REPORT_FIELD_TEMPLATE.format("$.usage.cost"),
    "audits.labels": _REPORT_FIELD_TEMPLATE.format("$.labels"),
}
"""The values that the migrations give to added columns. Any other missing column reads as null."""


def create_schema_views(connection: sqlite3.Connection) -> None:
    """Shadow each table that is missing or lacks a column. SQLite resolves a name in `temp` before `main`."""
    connection.execute("PRAGMA temp_store = MEMORY")
    for name, table in metadata.tables.items():
        stored_columns = {row[1] for row in connection.execute(f"PRAGMA main.table_info({name})")}
        missing_columns_sql = ", ".join(
            f'{_BACKFILL_EXPRESSIONS.get(f"{name}.{column.name}", "NULL")} AS "{column.name}"'
            for column in table.columns
            if column.name not in stored_columns
        )
        if not stored_columns:
            connection.execute(f"CREATE TEMP VIEW {name} AS SELECT {missing_columns_sql} WHERE 0")
        elif missing_columns_sql:
            connection.execute(f"CREATE TEMP VIEW {name} AS SELECT *, {missing_columns_sql} FROM main.{name} AS source")
