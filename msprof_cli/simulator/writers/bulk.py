"""Writing many rows at once, through Arrow: strings built from columns, and the tables of a SQLite file."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import adbc_driver_manager
import adbc_driver_sqlite
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa
from sqlalchemy.dialects import sqlite
from sqlalchemy.schema import CreateIndex, CreateTable, ExecutableDDLElement

from msprof_cli import __version__
from msprof_cli.arrays import Ints
from msprof_cli.simulator.data import load

SIMULATED = {"SIMULATED": f"msprof-cli {__version__}"}
_TYPES: dict[str, Any] = {"": sa.INTEGER, "TEXT": sa.TEXT, "NUMERIC": sa.NUMERIC, "REAL": sa.REAL, "KEY": sa.INTEGER}


def join_text(shape: tuple[int, ...], *parts: Any) -> pa.Array:
    """A string for each cell of `shape`, with the parts end to end.

    A part is one text, a list with a text for each column, numbers that broadcast, or what this function returned.
    """
    columns = []
    for part in parts:
        if isinstance(part, list):
            part = pa.array(part, pa.string()).take(np.tile(np.arange(shape[1]), shape[0]))
        elif not isinstance(part, str | pa.Array):
            part = pa.array(np.broadcast_to(part, shape).ravel()).cast(pa.string())
        columns.append(part)
    return pc.binary_join_element_wise(*columns, "")


def microseconds(nanoseconds: Any) -> pa.Array:
    """Exact decimals, which floats would not give."""
    whole, rest = np.divmod(nanoseconds, 1000)
    return join_text(whole.shape, whole, ".", pc.utf8_lpad(join_text(rest.shape, rest), 3, "0"))


def concatenate(strings: pa.Array) -> Any:
    """Their bytes, end to end."""
    whole = pc.binary_join(pa.ListArray.from_arrays([0, len(strings)], strings), "")
    return whole[0].as_buffer()


@cache
def _creation(schema: str, name: str) -> list[str]:
    """The statements that create a table and its indexes."""
    declaration = load(schema)[name]
    parts = (column.partition(":") for column in declaration["columns"].split())
    columns = (sa.Column(key, _TYPES[kind], primary_key=kind == "KEY") for key, _, kind in parts)
    table = sa.Table(name, sa.MetaData(), *columns)
    indexes = (sa.Index(index, *table.c[tuple(keys)]) for index, keys in declaration.get("indexes", {}).items())
    statements: list[ExecutableDDLElement] = [CreateTable(table, if_not_exists=True)]
    statements += (CreateIndex(index, if_not_exists=True) for index in indexes)
    return [str(ddl.compile(dialect=sqlite.dialect())) for ddl in statements]


class Tables:
    """Use `appending`. As in real files, a table exists only once it has a row."""

    def __init__(self, connection: adbc_driver_manager.AdbcConnection, schema: str) -> None:
        self._connection, self._schema = connection, schema

    def execute(self, sql: str) -> None:
        with adbc_driver_manager.AdbcStatement(self._connection) as statement:
            statement.set_sql_query(sql)
            statement.execute_update()

    def insert(self, table: str, **columns: Any) -> None:
        """Numbers broadcast against each other, and masked ones are NULL. Text is a list or an Arrow array."""
        columns |= load(self._schema)[table].get("constants", {})
        numbers = {name: values for name, values in columns.items() if not isinstance(values, list | pa.Array)}
        lengths = [len(values) for name, values in columns.items() if name not in numbers]
        # Where every number is a scalar, the texts say how many rows there are.
        shape = np.broadcast_shapes(*map(np.shape, numbers.values())) or (max(lengths, default=1),)
        if 0 in shape:
            return
        for name, values in numbers.items():
            nulls = np.broadcast_to(values.mask, shape).ravel() if np.ma.is_masked(values) else None
            columns[name] = pa.array(np.broadcast_to(np.asarray(values, np.int64), shape).ravel(), mask=nulls)
        for ddl in _creation(self._schema, table):
            self.execute(ddl)
        with adbc_driver_manager.AdbcStatement(self._connection) as statement:
            options = {"adbc.ingest.target_table": table, "adbc.ingest.mode": "adbc.ingest.mode.append"}
            statement.set_options(**options)
            statement.bind_stream(pa.table(columns).__arrow_c_stream__())
            statement.execute_update()


class StringPool:
    """Gives each distinct string one id."""

    def __init__(self, first_id: int = 0) -> None:
        self.next_id = first_id
        self._ids: dict[str, int] = {}

    def __getitem__(self, text: str) -> int:
        if text not in self._ids:
            self._ids[text] = self.next_id
            self.next_id += 1
        return self._ids[text]

    def of(self, texts: Iterable[str]) -> Ints:
        return np.array([self[text] for text in texts], np.int64)

    def write(self, tables: Tables, table: str) -> None:
        tables.insert(table, id=list(self._ids.values()), value=list(self._ids))


@contextmanager
def appending(path: Path, schema: str) -> Iterator[Tables]:
    """`schema` names the data file that declares the tables."""
    try:
        with (
            adbc_driver_sqlite.connect(path.absolute().as_uri()) as database,
            adbc_driver_manager.AdbcConnection(database) as connection,
        ):
            tables = Tables(connection, schema)
            # The file is a scratch copy until the whole profile is done, so it needs no journal.
            tables.execute("PRAGMA journal_mode = OFF")
            tables.execute("PRAGMA synchronous = OFF")
            connection.set_autocommit(False)
            yield tables
            connection.commit()
    except (adbc_driver_manager.OperationalError, adbc_driver_manager.InternalError) as error:
        raise OSError(str(error)) from error
