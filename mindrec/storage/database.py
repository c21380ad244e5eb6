"""Connections to the two databases that can hold a store: SQLite and PostgreSQL."""

import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from mindrec.errors import ConfigError, ModelError, needing_extra
from mindrec.storage import tables
from mindrec.storage.free_space import MAX_PAGES, logged_pages, zero_free_space
from mindrec.storage.read_only import ReadOnlyConnection

CONNECT_SECONDS = 3
LOCK_SECONDS = 10
READER_SECONDS = 0.1  # for which the writers are held off while a checkpoint waits for a reader
SILENCE_SECONDS = 10  # after which a connection counts as broken
# Identifies the PostgreSQL lock under which the tables are created. Any number would do.
_SETUP_LOCK = 0x6D696E64726563
# SQLite's write-ahead log is emptied into the file once it is larger than this.
LOG_BYTES = 4_000_000
# In a URL's `options`, which PgBouncer would refuse or drop. A backslash escapes a space there.
_SEARCH_PATH = re.compile(r"(?<!\S)(?:-c\s*|--)search[_-]path=((?:\\.|\S)*)", re.IGNORECASE)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class StoreError(ModelError):
    """The store can't be reached, read or written just now."""


class Overtaken(StoreError):
    """Another process changed a read-only store while it was read."""


def rereading(read: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a function that reads a store start again when it is `Overtaken`."""

    @wraps(read)
    def repeated(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        deadline = time.monotonic() + LOCK_SECONDS
        while True:
            try:
                return read(*arguments, **options)
            except Overtaken:
                if time.monotonic() > deadline:
                    raise

    return repeated


def require_unchanged(connection: sa.Connection, *, has_failed: bool = False) -> None:
    """Raises `Overtaken` unless what a connection has read so far can be trusted."""
    raw = None if connection.invalidated else connection.connection.dbapi_connection
    if isinstance(raw, ReadOnlyConnection) and raw.is_overtaken(has_failed=has_failed):
        raise Overtaken("another process kept changing the read-only store: try again") from None


class Address:
    """A PostgreSQL URL whose password is left out when it is printed or pickled."""

    def __init__(self, text: str) -> None:
        # No message repeats the text: in a malformed URL, the password can be anywhere.
        example = "postgresql://user:password@host/database"
        try:
            url = sa.make_url(str(text).strip())
        except (sa.exc.ArgumentError, ValueError):
            raise ConfigError(f"the store must be a URL such as {example}") from None
        if url.get_backend_name() not in ("postgresql", "postgres"):
            raise ConfigError(
                f"the store must be a URL such as {example}: leave it out for SQLite in the folder"
            )
        if "@" in "".join([url.host or "", url.database or "", *url.query]):
            raise ConfigError("the store's URL has an @ too many: write one in a password as %40")
        self.url = url.set(drivername="postgresql")

    def __str__(self) -> str:
        url = self.url._replace(password=None)
        return url.difference_update_query(["password", "sslpassword"]).render_as_string()

    __repr__ = __str__

    def __reduce__(self) -> tuple[Any, ...]:
        return Address, (str(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class Database:
    """Runs transactions in a SQLite file or a PostgreSQL database, and reports failures alike."""

    def __init__(self, place: Path | Address) -> None:
        self.place = place
        self._inode: int | None = None
        self._engine = _sqlite(place) if isinstance(place, Path) else _postgresql(place)
        self._settings = None if isinstance(place, Path) else _local_settings(place)

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[sa.Connection]:
        """Opens a transaction. One that only reads sees the database as of a single moment."""
        try:
            self._notice_a_replaced_file()
            with self._engine.connect() as connection:
                try:
                    self._begin(connection, write=write)
                    yield connection
                except Exception:  # rows that a writer has torn can cause any error
                    require_unchanged(connection, has_failed=True)
                    raise
                require_unchanged(connection)
                connection.commit()
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            raise self._failure(error) from None

    def create_tables(self, connection: sa.Connection) -> None:
        """Creates the missing tables, in turn with any other process that is starting."""
        if isinstance(self.place, Address):
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SETUP_LOCK)))
        tables.metadata.create_all(connection)

    def upsert(self, table: sa.Table, only_if_later: str | None = None) -> sa.Executable:
        """Returns an insert that replaces a row with the same key.

        With `only_if_later`, a row stays if its value in that column is the greater one.
        """
        insert = (sqlite if isinstance(self.place, Path) else postgresql).insert(table)
        names = [each.name for each in table.c if not each.primary_key]
        names = [name for name in names if tables.IS_FIXED not in table.c[name].info]
        values = {name: insert.excluded[name] for name in names}
        condition = None
        if only_if_later:
            condition = table.c[only_if_later] <= insert.excluded[only_if_later]
        return insert.on_conflict_do_update(
            index_elements=list(table.primary_key), set_=values, where=condition
        )

    def wipe_deleted_rows(self) -> None:
        """Removes what is left of deleted rows in SQLite's files, while others go on writing.

        PostgreSQL's own vacuum reuses their room in time.
        """
        if isinstance(self.place, Address):
            return
        try:
            with self._engine.connect() as writer:
                deadline = time.monotonic() + LOCK_SECONDS
                while not (self._zero_free_space(writer, self.place) and self._empty_log(writer)):
                    if time.monotonic() > deadline:
                        raise StoreError(f"another process keeps {self.place} busy: try again")
                    time.sleep(READER_SECONDS)
        except sa.exc.DBAPIError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        """Closes the idle connections."""
        self._engine.dispose()

    def _begin(self, connection: sa.Connection, *, write: bool) -> None:
        if self._settings is not None:
            level = "READ COMMITTED" if write else "REPEATABLE READ"
            connection.execution_options(isolation_level=level)
            connection.execute(self._settings)
            return
        if write:
            self._checkpoint_if_due(connection)
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")

    def _checkpoint_if_due(self, connection: sa.Connection) -> None:
        """Copies a long write-ahead log into the file, while it holds off all writers.

        SQLite's automatic checkpoints run beside other connections' writes, and up to 3.51.2 that
        can corrupt the file.
        """
        try:
            if Path(f"{self.place}-wal").stat().st_size <= LOG_BYTES:
                return
        except FileNotFoundError:
            return
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        self._checkpoint()
        # Only a write that begins after the checkpoint starts the log afresh.
        connection.rollback()

    def _checkpoint(self, seconds: float = 0) -> bool:
        """Copies the log into the file, and says whether readers let it copy all in this time.

        Another connection must hold off the writers: none can checkpoint within a transaction.
        """
        deadline = time.monotonic() + seconds
        with self._engine.connect() as connection:
            while True:
                result = connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").one()
                is_busy, logged, copied = result
                is_whole = not is_busy and copied == logged
                if is_whole or time.monotonic() >= deadline:
                    return is_whole
                time.sleep(0.002)

    def _zero_free_space(self, writer: sa.Connection, path: Path) -> bool:
        """Zeroes the unused space in all pages, unless a long read by someone else is in the way.

        Writers wait only at the start, and at the end for the pages that they wrote meanwhile.
        """
        page_bytes, pages, auto_vacuum = (
            writer.exec_driver_sql(f"PRAGMA {name}").scalar_one()
            for name in ("page_size", "page_count", "auto_vacuum")
        )
        # In such a file, a page's first byte doesn't tell its kind. Windows has no `pread`.
        if auto_vacuum or 2 * pages > MAX_PAGES or os.name != "posix":
            writer.exec_driver_sql("VACUUM")
            return True
        with self._engine.connect() as reader:
            writer.exec_driver_sql("BEGIN IMMEDIATE")
            is_whole = self._checkpoint(READER_SECONDS)
            # While a read that began after a whole checkpoint lasts, SQLite leaves the file alone.
            reader.exec_driver_sql("BEGIN")
            pages = reader.exec_driver_sql("PRAGMA page_count").scalar_one()
            writer.rollback()
            if not is_whole:
                return False
            zero_free_space(path, range(1, pages + 1), page_bytes)
            writer.exec_driver_sql("BEGIN IMMEDIATE")
            written_meanwhile = logged_pages(path, page_bytes)
        if not self._checkpoint(READER_SECONDS):
            writer.rollback()
            return False
        zero_free_space(path, sorted(written_meanwhile), page_bytes)
        # Any commit makes the other connections drop their copies of pages, which are not zeroed.
        writer.exec_driver_sql("PRAGMA user_version = 0")
        writer.commit()
        return True

    def _empty_log(self, writer: sa.Connection) -> bool:
        """Cuts the write-ahead log to nothing, unless a long read by someone else is in the way."""
        # Truncating holds off the writers until all reads end, so it looks for a long one first.
        writer.exec_driver_sql("BEGIN IMMEDIATE")
        is_whole = self._checkpoint(READER_SECONDS)
        writer.rollback()
        return is_whole and not writer.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()

    def _notice_a_replaced_file(self) -> None:
        """Reconnects after a restore or a deletion, since writes to the old file would be lost."""
        if isinstance(self.place, Path):
            inode = self.place.stat().st_ino if self.place.exists() else None
            if inode != self._inode:
                self._engine.dispose()
                self._inode = inode

    def _failure(self, error: sa.exc.SQLAlchemyError) -> StoreError:
        cause = getattr(error, "orig", error)
        # The later lines of PostgreSQL's messages may quote a row.
        reason = str(cause).partition("\n")[0]
        if type(cause) is sqlite3.DatabaseError:
            return StoreError(
                f"{self.place} is damaged ({reason}): restore it, or delete it to go on with the "
                "facts as they were at the last save"
            )
        return StoreError(f"can't use the store {self.place}: {reason}")


def _sqlite(path: Path) -> sa.Engine:
    """Uses a write-ahead log, with which readers and the writer never wait for each other."""
    path = path.absolute()

    def for_writing() -> sqlite3.Connection:
        connection = sqlite3.connect(
            path, LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        _use_write_ahead_log(connection)
        connection.executescript(
            "PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
            f"PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {LOG_BYTES}"
        )
        return connection

    if all(os.access(each, os.W_OK) for each in (path.parent, path) if each.exists()):
        engine = sa.create_engine(
            "sqlite://", creator=for_writing, poolclass=sa.QueuePool, hide_parameters=True
        )
        # Many rows go into one statement. Row by row, a server's writer would give up the GIL for
        # each, and hold up the requests to get it back.
        engine.dialect.use_insertmanyvalues_wo_returning = True
        return engine
    # A new connection each time, because the folder's owner may write in between.
    read_only = partial(ReadOnlyConnection, path, LOCK_SECONDS)
    return sa.create_engine(
        "sqlite://", creator=read_only, poolclass=sa.NullPool, hide_parameters=True
    )


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Retries, because SQLite fails without waiting if two processes switch a new file at once."""
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


def _postgresql(address: Address) -> sa.Engine:
    """Keeps no state in a session, since a pooler may run each transaction in another one."""
    defaults = {
        "connect_timeout": str(CONNECT_SECONDS),
        "tcp_user_timeout": str(1000 * SILENCE_SECONDS),
        "keepalives_idle": str(SILENCE_SECONDS),
    }
    query = defaults | dict(address.url.query)
    if options := _SEARCH_PATH.sub("", _options_of(address)).strip():
        query["options"] = options
    else:
        query.pop("options", None)
    url = address.url.set(drivername="postgresql+psycopg", query=query)
    with needing_extra("postgres"):
        engine = sa.create_engine(
            url, pool_pre_ping=True, hide_parameters=True, connect_args={"prepare_threshold": None}
        )

    @sa.event.listens_for(engine, "do_connect")
    def connect(dialect: Any, _: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
        connection = dialect.connect(*arguments, **options | {"client_encoding": "UTF8"})
        encoding = connection.info.parameter_status("server_encoding")
        if encoding in ("UTF8", "SQL_ASCII"):  # the second stores any bytes as they come
            return connection
        connection.close()
        connection = dialect.connect(*arguments, **options | {"client_encoding": encoding})
        tables.NARROW_CODECS[dialect] = connection.info.encoding
        return connection

    return engine


def _options_of(address: Address) -> str:
    return " ".join(address.url.normalized_query.get("options", ()))


def _local_settings(address: Address) -> sa.Select:
    """Returns the statement that sets up a PostgreSQL transaction."""
    # A writer whose machine freezes must not hold up the others for ever.
    settings = {"lock_timeout": f"{LOCK_SECONDS}s", "idle_in_transaction_session_timeout": "120s"}
    for escaped in _SEARCH_PATH.findall(_options_of(address)):
        settings["search_path"] = re.sub(r"\\(.)", r"\1", escaped)
    return sa.select(*(sa.func.set_config(name, value, True) for name, value in settings.items()))
