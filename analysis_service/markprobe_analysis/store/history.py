"""The check history of watched targets. Deleting an audit does not delete the checks that refer to it."""

import sqlalchemy as sa

from markprobe_analysis.store.schema import checks
from markprobe_analysis.store.store import Store

MAX_LISTED_CHECKS = 1_000


class CheckHistory:
    """The checks that are stored under one name."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._newest_first_query = (
            sa.select(checks.c.json).where(checks.c.name == name).order_by(checks.c.serial.desc())
        )

    def list_checks(self) -> list[str]:
        """Return the latest `MAX_LISTED_CHECKS` checks as JSON, in chronological order."""
        with self._store.open_read_connection() as connection:
            return list(connection.scalars(self._newest_first_query.limit(MAX_LISTED_CHECKS)))[::-1]

    def count_checks(self) -> int:
        """Return the total number of stored checks."""
        with self._store.open_read_connection() as connection:
            return connection.scalar(sa.select(sa.func.count()).where(checks.c.name == self._name)) or 0

    def get_baseline_json(self) -> str | None:
        """Return the report that the next check is compared with, or None if no check has set a baseline."""
        query = self._newest_first_query.with_only_columns(checks.c.reference).where(checks.c.reference.is_not(None))
        with self._store.open_read_connection() as connection:
            return connection.scalar(query.limit(1))

    def add_check(self, check_json: str, baseline_json: str | None) -> None:
        """Append a check. `baseline_json`, if not None, becomes the baseline of later checks."""
        with self._store.begin_transaction() as connection:
            connection.execute(checks.insert(), {"name": self._name, "json": check_json, "reference": baseline_json})


def list_latest_checks(store: Store) -> list[tuple[str, str]]:
    """Return the name of each history, with its latest check as JSON."""
    latest_serials = sa.select(sa.func.max(checks.c.serial)).group_by(checks.c.name)
    query = sa.select(checks.c.name, checks.c.json).where(checks.c.serial.in_(latest_serials)).order_by(checks.c.name)
    with store.open_read_connection() as connection:
        return [(row.name, row.json) for row in connection.execute(query)]
