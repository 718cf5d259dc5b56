"""Read-only, columnar access to a profile database."""

import os
import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import adbc_driver_manager
import adbc_driver_sqlite
import numpy as np
import numpy.typing as npt
import pyarrow as pa

from msprof_cli import limits
from msprof_cli.columns import GrowingColumn
from msprof_cli.errors import InputError
from msprof_cli.readers.files import COPY_AGAIN, reading
from msprof_cli.trace.model import NO_TIME

SQLITE_MAGIC = b"SQLite format 3\0"
_BATCH_ROWS = 1 << 15
_PARALLEL_FROM_BYTES = 32 << 20
_SCAN_THREADS = 4

Columns = dict[str, npt.NDArray[Any]]
# A NumPy type, or a function that converts each batch.
Keep = type | Callable[[npt.NDArray[np.int64]], npt.NDArray[Any]]


def integer(column: str, missing: int = -1) -> str:
    """SQL for a column as an integer that is never NULL: the driver takes a column's type from its first rows."""
    return f"ifnull(CAST({column} AS INT),{missing})"


def time(column: str) -> tuple[str, Keep]:
    return integer(column, NO_TIME), np.int64


def key(column: str) -> tuple[str, Keep]:
    return integer(column), narrowed


class Database:
    """Use `open_database`. Each scan has its own connection, so scans may run in parallel threads."""

    def __init__(self, path: Path, uri: str, connection: sqlite3.Connection) -> None:
        self.path, self._uri, self._connection = path, uri, connection
        self._abandoned = False
        self._lock = threading.Lock()
        self.tables = {name for (name,) in self.rows("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def rows(self, query: str, *parameters: object) -> list[Any]:
        """The rows of a small query, as tuples."""
        with self._lock:
            return self._connection.execute(query, parameters).fetchall()

    def columns(self, table: str) -> set[str]:
        return {name for (name,) in self.rows("SELECT name FROM pragma_table_info(?)", table)}

    def metadata(self, table: str) -> dict[str, str]:
        """A table of names and values, if it is there."""
        is_there = {"name", "value"} <= self.columns(table)
        return dict(self.rows(f"SELECT name, CAST(value AS TEXT) FROM {table}")) if is_there else {}

    def require(self, table: str, *columns: str) -> None:
        """Refuse a table that is there but lacks a column."""
        present = {name.lower() for name in self.columns(table)}
        if present and (missing := [name for name in columns if name.lower() not in present]):
            raise InputError(self.path, f"table {table} lacks the column {', '.join(missing)}", COPY_AGAIN)

    def optional(self, table: str, column: str, missing: int = -1) -> str:
        """Like `integer`, for a column that some versions lack."""
        return integer(column, missing) if column in self.columns(table) else str(missing)

    def batches(self, query: str) -> Iterator[pa.RecordBatch]:
        with (
            adbc_driver_sqlite.connect(self._uri) as database,
            adbc_driver_manager.AdbcConnection(database) as connection,
            adbc_driver_manager.AdbcStatement(connection) as statement,
        ):
            statement.set_options(**{"adbc.sqlite.query.batch_rows": str(_BATCH_ROWS)})
            statement.set_sql_query(query)
            count = 0
            with pa.RecordBatchReader.from_stream(statement.execute_query()[0]) as reader:
                for batch in reader:
                    if self._abandoned:
                        raise InterruptedError
                    count += batch.num_rows
                    limits.enforce("rows", count, self.path)
                    yield batch

    def scan(self, table: str, columns: Mapping[str, tuple[str, Keep]], where: str = "1") -> Columns:
        """Integer columns, each given as its SQL and how to keep it. A missing table has no rows."""
        keepers = {name: _keeper(keep) for name, (_, keep) in columns.items()}
        read = {name: GrowingColumn() for name in columns}
        for name, keep in keepers.items():
            read[name].append(keep(np.empty(0, np.int64)))
        if table in self.tables:
            query = f"SELECT {', '.join(sql for sql, _ in columns.values())} FROM {table} WHERE {where}"
            for batch in self.batches(query):
                for (name, keep), values in zip(keepers.items(), batch.columns, strict=True):
                    read[name].append(keep(values.to_numpy()))
        return {name: column.finished() for name, column in read.items()}

    def together(self, *scans: Callable[[], Any]) -> list[Any]:
        """The results of independent scans, which run side by side where the file is large enough to gain."""
        if self.path.stat().st_size < _PARALLEL_FROM_BYTES:
            return [scan() for scan in scans]
        with ThreadPoolExecutor(_SCAN_THREADS) as pool:
            try:
                return [future.result() for future in [pool.submit(scan) for scan in scans]]
            except BaseException:
                self._abandoned = True
                raise


def _keeper(keep: Keep) -> Callable[[npt.NDArray[np.int64]], npt.NDArray[Any]]:
    return (lambda values: values.astype(keep)) if isinstance(keep, type) else keep


def narrowed(ids: npt.NDArray[np.int64]) -> npt.NDArray[Any]:
    """Ids in 32 bits where they fit, as they nearly always do."""
    return ids.astype(np.int32 if ids.min(initial=0) >= -(2**31) and ids.max(initial=0) < 2**31 else np.int64)


@contextmanager
def open_database(path: Path) -> Iterator[Database]:
    """Open a database without changing it or leaving anything beside it."""
    real = Path(os.path.realpath(path))
    log = real.with_name(real.name + "-wal")
    try:
        with reading(path), ExitStack() as stack:
            if log.exists() and log.stat().st_size:
                # Committed rows are still in the log, and SQLite cannot read those without writing a -shm file.
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "profile.db"
                shutil.copyfile(real, copy)
                shutil.copyfile(log, f"{copy}-wal")
                uri = copy.as_uri() + "?mode=ro"
            else:
                _refuse_unfinished(path, real.with_name(real.name + "-journal"))
                uri = real.as_uri() + "?mode=ro&immutable=1"
            connection = stack.enter_context(closing(sqlite3.connect(uri, uri=True, check_same_thread=False)))
            connection.text_factory = lambda data: data.decode(errors="replace")
            try:
                yield Database(path, uri, connection)
            except OSError as error:  # How Arrow reports the driver's errors in mid-scan.
                raise sqlite3.DatabaseError(error) from error
    except (sqlite3.Error, adbc_driver_manager.Error, pa.ArrowInvalid, UnicodeDecodeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(path, f"the database is cut short or damaged ({reason})", COPY_AGAIN) from error


def _refuse_unfinished(path: Path, journal: Path) -> None:
    if journal.exists():
        with journal.open("rb") as file:
            if any(file.read(28)):  # A finished write zeroes this header, or deletes the journal.
                raise InputError(path, f"it is still being written, or its writer died ({journal.name})", COPY_AGAIN)
