"""Opens the SQLite file, and migrates its schema to the current revision."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from markprobe_analysis.store.schema import REVISION
from markprobe_analysis.store.views import create_schema_views
from markprobe_api.errors import ServiceError

PRAGMAS = ("foreign_keys = ON", "synchronous = NORMAL", "secure_delete = FAST", f"journal_size_limit = {2**26}")
FILE_PRAGMAS = ("page_size = 16384", "auto_vacuum = FULL", "journal_mode = WAL")
"""Large pages store logits faster, and auto-vacuum shrinks the file when an audit is deleted."""
WRITE_ERROR_CODES = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN}
"""The primary result codes that a full disk or a read-only directory causes."""

_MIGRATION_LOCK = threading.Lock()
"""Alembic stores its context in module globals."""


class StoreWriteError(ServiceError):
    """SQLite cannot write to the store's directory."""


class _ImmutableConnection(sqlite3.Connection):
    """A read-only connection that needs no `-shm` or `-wal` file, and does not reflect later writes."""


def open_database(path: Path) -> sa.Engine:
    """Return an engine for `path`. A missing file is created with mode 0600."""
    engine = _create_engine(path, max_overflow=-1)

    @sa.event.listens_for(engine, "checkin")
    def discard_immutable_connection(connection: object, pool_entry: sa.pool.ConnectionPoolEntry) -> None:
        if isinstance(connection, _ImmutableConnection):
            pool_entry.invalidate()

    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not path.exists():  # Closing any handle on an open database would release this process's locks on it.
            path.touch(0o600)
    except OSError as error:
        raise ServiceError(f"The store {path} cannot be created: {error.strerror}; set MARKPROBE_HOME.") from None
    if _read_revision(engine) != REVISION:
        try:
            _apply_migrations(engine, path)
        except OSError as error:  # The lock file cannot be created.
            raise _create_write_error(path, error) from None
        finally:
            engine.dispose()
    return engine


def open_unmigrated_database(path: Path) -> sa.Engine | None:
    """Return an engine that reads an older store through views, or None if `path` has no schema yet.

    It has no pool, because another process may migrate the store between two reads.
    """
    engine = _create_engine(path, poolclass=sa.NullPool)
    sa.event.listen(engine, "connect", lambda connection, _: create_schema_views(connection))
    revision = _read_revision(engine)
    if revision and revision > REVISION:
        raise _create_newer_schema_error(path)
    return engine if revision else None


@contextmanager
def open_in_place_transaction(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield a transaction that needs no free disk space. No other connection to `path` may be open.

    Its rollback journal is in memory, so a crash during the commit can corrupt the store. It is only for deleting
    from a full disk, where the write-ahead log cannot grow.
    """
    try:
        with closing(sqlite3.connect(path)) as connection:
            _set_pragmas(connection, ("locking_mode = EXCLUSIVE", *PRAGMAS, "temp_store = MEMORY"))
            _set_pragmas(connection, ("journal_mode = MEMORY", "cache_spill = OFF"))
            try:
                with connection:
                    yield connection
            finally:
                _set_pragmas(connection, ("journal_mode = WAL",))
    except sqlite3.Error as error:
        raise _convert_error(path, error) from None


def _create_engine(path: Path, **pool_options: object) -> sa.Engine:
    url = sa.URL.create("sqlite", database=str(path))
    engine = sa.create_engine(url, creator=partial(_open_connection, path), hide_parameters=True, **pool_options)

    @sa.event.listens_for(engine, "handle_error")
    def raise_service_error(context: sa.engine.ExceptionContext) -> None:
        raise _convert_error(path, context.original_exception)

    return engine


def _open_connection(path: Path) -> sqlite3.Connection:
    """Open `path`. The connection is immutable if the required `-shm` and `-wal` files cannot be created."""
    connection = sqlite3.connect(path, timeout=60, check_same_thread=False)
    try:
        _set_pragmas(connection, (*PRAGMAS, "schema_version"))
    except sqlite3.Error as error:
        connection.close()
        wal_path = Path(f"{path}-wal")
        # An immutable connection would ignore the transactions in a write-ahead log.
        if not _is_write_failure(error) or (wal_path.exists() and wal_path.stat().st_size):
            raise
        uri = f"{path.absolute().as_uri()}?immutable=1"
        return sqlite3.connect(uri, uri=True, check_same_thread=False, factory=_ImmutableConnection)
    return connection


def _set_pragmas(connection: sqlite3.Connection, pragmas: tuple[str, ...]) -> None:
    connection.executescript("".join(f"PRAGMA {pragma};" for pragma in pragmas))


def _is_write_failure(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in WRITE_ERROR_CODES


def _convert_error(path: Path, error: BaseException) -> ServiceError:
    if _is_write_failure(error):
        return _create_write_error(path, error)
    return ServiceError(f"The store {path} cannot be used: {error}.")


def _create_write_error(path: Path, error: BaseException) -> StoreWriteError:
    return StoreWriteError(
        f"The store {path} cannot be used: {error}; "
        "check that its disk has free space and that its directory is writable."
    )


def _create_newer_schema_error(path: Path) -> ServiceError:
    return ServiceError(f"The store {path} was written by a newer markprobe; upgrade this installation.")


def _read_revision(engine: sa.Engine) -> str | None:
    # Importing Alembic for this query would double the run time of `markprobe list`.
    with engine.connect() as connection:
        if not sa.inspect(connection).has_table("alembic_version"):
            return None
        return connection.scalar(sa.text("SELECT version_num FROM alembic_version"))


def _apply_migrations(engine: sa.Engine, path: Path) -> None:
    from alembic import command, config, util
    from filelock import FileLock

    with _MIGRATION_LOCK, FileLock(f"{path}.lock"), engine.connect() as connection:
        for pragma in FILE_PRAGMAS:
            connection.exec_driver_sql(f"PRAGMA {pragma}")
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        alembic_config = config.Config(attributes={"connection": connection})
        alembic_config.set_main_option("script_location", f"{__package__}:migrations")
        try:
            command.upgrade(alembic_config, "head")
        except util.CommandError:
            raise _create_newer_schema_error(path) from None
        connection.commit()
