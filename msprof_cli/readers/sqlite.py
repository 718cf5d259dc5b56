"""Read-only, columnar access to a profile database."""

import json
import os
import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import adbc_driver_manager
import adbc_driver_sqlite
import numpy as np
import pyarrow as pa

from msprof_cli import limits
from msprof_cli.arrays import Array, Arrays, Ints, factorize, group
from msprof_cli.columns import GrowingColumn, Names
from msprof_cli.errors import InputError
from msprof_cli.readers.files import COPY_AGAIN, reading
from msprof_cli.trace.model import NO_TIME

SQLITE_MAGIC = b"SQLite format 3\0"
_BATCH_ROWS = 1 << 15  # A few megabytes, so that the batch in hand adds little to the peak of memory.
_ARROW_FROM_BYTES = 1 << 20  # Arrow's driver reads rows faster, but must open the file again for each scan.
_PARALLEL_FROM_BYTES = 32 << 20  # A smaller file is read before threads would pay off.
_SCAN_THREADS = 4  # No format has more large tables than this.
_JOURNAL_HEADER_BYTES = 28


class Selected(NamedTuple):
    """A column of a scan: SQL that gives an integer, and what turns each batch of those into the array to keep."""

    sql: str
    convert: Callable[[Ints], Array]


def integer(column: str, missing: int = -1) -> str:
    """SQL for a column as an integer that is never NULL: the driver takes a column's type from its first rows."""
    return f"ifnull(CAST({column} AS INT),{missing})"


def typed(sql: str, dtype: type) -> Selected:
    return Selected(sql, partial(np.array, dtype=dtype))


def time(column: str) -> Selected:
    return typed(integer(column, NO_TIME), np.int64)


def key(column: str) -> Selected:
    return Selected(integer(column), _narrow)


def _narrow(ids: Ints) -> Ints:
    """Ids take 32 bits where they fit, as they nearly always do."""
    narrow = ids.astype(np.int32)
    return narrow if (narrow == ids).all() else ids.copy()


class Database:
    """Use `open_database`. In a large file each scan has a connection to itself, so scans may run in threads."""

    def __init__(self, path: Path, uri: str, connection: sqlite3.Connection) -> None:
        self.path, self._uri, self._connection = path, uri, connection
        self._size = path.stat().st_size
        self._abandoned = False
        self._lock = threading.Lock()
        self._columns: dict[str, set[str]] = {}
        self.tables = {name for (name,) in self.rows("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def rows(self, query: str, *parameters: object) -> list[Any]:
        """The rows of a small query, as tuples."""
        with self._lock:
            return self._connection.execute(query, parameters).fetchall()

    def value(self, query: str) -> Any:
        """The first cell of a query, or None if it gives no rows."""
        rows = self.rows(query)
        return rows[0][0] if rows else None

    def columns(self, table: str) -> set[str]:
        if table not in self._columns:
            self._columns[table] = {name for _, name, *_ in self.rows(f"PRAGMA table_info({table})")}
        return self._columns[table]

    def has(self, table: str, *columns: str) -> bool:
        return self.columns(table).issuperset(columns)

    def metadata(self, table: str) -> dict[str, str]:
        """A table of names and values, if it is there."""
        if not self.has(table, "name", "value"):
            return {}
        return dict(self.rows(f"SELECT name, CAST(value AS TEXT) FROM {table}"))

    def require(self, table: str, *columns: str) -> None:
        """Refuse a table that is there but lacks a column."""
        present = {name.lower() for name in self.columns(table)}
        missing = [name for name in columns if name.lower() not in present]
        if present and missing:
            raise InputError(self.path, f"table {table} lacks the column {', '.join(missing)}", COPY_AGAIN)

    def optional(self, table: str, column: str, missing: int = -1) -> str:
        """Like `integer`, for a column that some versions lack."""
        return integer(column, missing) if self.has(table, column) else str(missing)

    def keys(self, table: str, **columns: str) -> dict[str, Selected]:
        """Like `key`, for columns that some versions lack."""
        return {name: Selected(self.optional(table, column), _narrow) for name, column in columns.items()}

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

    def scan(self, table: str, where: str = "1", /, **columns: Selected) -> Arrays:
        """A missing table has no rows."""
        if table not in self.tables:
            return _converted_cells(np.empty(0, np.int64), columns)
        query = f"SELECT {', '.join(column.sql for column in columns.values())} FROM {table} WHERE {where}"
        if self._size < _ARROW_FROM_BYTES:
            cells = np.fromiter(chain.from_iterable(self._connection.execute(query)), np.int64)
            limits.enforce("rows", len(cells) // len(columns), self.path)
            return _converted_cells(cells, columns)
        growing = {name: GrowingColumn() for name in columns}
        for name, no_rows in _converted_cells(np.empty(0, np.int64), columns).items():
            growing[name].append(no_rows)  # This gives the column its type, should no batch come.
        for batch in self.batches(query):
            for name, values in zip(columns, batch.columns, strict=True):
                growing[name].append(columns[name].convert(values.to_numpy()))
        return {name: column.finished() for name, column in growing.items()}

    def together(self, *scans: Callable[[], Any]) -> list[Any]:
        """The results of independent scans, which run side by side where the file is large enough to gain."""
        if self._size < _PARALLEL_FROM_BYTES:
            return [scan() for scan in scans]
        with ThreadPoolExecutor(_SCAN_THREADS) as pool:
            try:
                futures = [pool.submit(scan) for scan in scans]
                return [future.result() for future in futures]
            except BaseException:
                self._abandoned = True
                raise


def _converted_cells(cells: Ints, columns: dict[str, Selected]) -> Arrays:
    """`cells` holds one row after another."""
    return {name: column.convert(cells[place :: len(columns)]) for place, (name, column) in enumerate(columns.items())}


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
            except OSError as error:  # This is how Arrow reports the driver's errors in mid-scan.
                raise sqlite3.DatabaseError(error) from error
    except (sqlite3.Error, adbc_driver_manager.Error, pa.ArrowInvalid, UnicodeDecodeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(path, f"the database is cut short or damaged ({reason})", COPY_AGAIN) from error


def _refuse_unfinished(path: Path, journal: Path) -> None:
    if journal.exists():
        with journal.open("rb") as file:
            if any(file.read(_JOURNAL_HEADER_BYTES)):  # A finished write zeroes this header, or deletes the journal.
                raise InputError(path, f"it is still being written, or its writer died ({journal.name})", COPY_AGAIN)


class Strings:
    """A table of (id, value). Only the ids in use are fetched: such tables also hold stacks and environments."""

    def __init__(self, database: Database, table: str) -> None:
        database.require(table, "id", "value")
        self._database, self._table = database, table

    def names(self, ids: Ints) -> Names:
        if not len(ids):
            return Names.constant(None, 0)
        codes, first = group(ids)
        distinct = ids[first].tolist()
        query = f"SELECT id, CAST(value AS TEXT) FROM {self._table} WHERE id IN (SELECT value FROM json_each(?))"
        rows = self._database.rows(query, json.dumps(distinct))
        texts = {number: text for number, text in rows if text not in ("", "N/A")}
        return Names.of(map(texts.get, distinct), codes)

    def with_names(self, rows: Arrays, *columns: str) -> dict[str, Any]:
        """The result of a scan, with the ids in these columns looked up."""
        return {name: self.names(values) if name in columns else values for name, values in rows.items()}

    def ids_like(self, *patterns: str) -> str:
        """SQL for the ids of the texts that match any of some GLOB patterns, which must not come from a file."""
        condition = " OR ".join(f"value GLOB '{pattern}'" for pattern in patterns)
        return f"(SELECT id FROM {self._table} WHERE {condition})"


class SmallIds:
    """Small numbers for a file's ids of threads or processes. Negative ids, which stand for NULL, become -1."""

    def __init__(self) -> None:
        self.numbers: dict[int, int] = {}
        self._lock = threading.Lock()

    def number(self, ids: Ints) -> Ints:
        codes, distinct = factorize(ids)
        with self._lock:
            numbers = [self.numbers.setdefault(n, len(self.numbers)) if n >= 0 else -1 for n in distinct.tolist()]
        return np.array(numbers, np.int32)[codes]

    def of(self, column: str) -> Selected:
        return Selected(integer(column), self.number)
