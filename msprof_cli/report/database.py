"""Appending a report to a SQL database: one row for the run, its labels, and each table's rows."""

import re
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from msprof_cli import __version__
from msprof_cli.errors import InputError, OutputError
from msprof_cli.report.connection import MYSQL_DIALECTS, PREFIX, describe, parse_url, transaction
from msprof_cli.report.formatting import is_missing, to_json
from msprof_cli.report.model import Report
from msprof_cli.schema import Field, declared
from msprof_cli.words import printable

VERSION = 1

_FIXED = sa.MetaData()
_RUN_ID = sa.String(32)
# MySQL's plain types hold 64 KB of text, ignore letter case, and drop the fraction of a second that orders the runs.
_TEXT = sa.Text().with_variant(mysql.LONGTEXT(charset="utf8mb4", collation="utf8mb4_bin"), *MYSQL_DIALECTS)
_MOMENT = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), *MYSQL_DIALECTS)
SCHEMA = sa.Table(f"{PREFIX}schema", _FIXED, sa.Column("version", sa.Integer, nullable=False))
RUNS = sa.Table(
    f"{PREFIX}runs",
    _FIXED,
    sa.Column("run_id", _RUN_ID, primary_key=True),
    sa.Column("created_at", _MOMENT, nullable=False),  # UTC
    sa.Column("recipe", _TEXT, nullable=False),
    sa.Column("tool_version", _TEXT, nullable=False),
    sa.Column("exit_status", sa.Integer, nullable=False),
    *(sa.Column(name, _TEXT, nullable=False) for name in ("summary", "warnings", "checks")),  # JSON
)
LABELS = sa.Table(
    f"{PREFIX}labels",
    _FIXED,
    sa.Column("run_id", _RUN_ID, sa.ForeignKey(RUNS.c.run_id, ondelete="CASCADE"), nullable=False, index=True),
    sa.Column("key", _TEXT, nullable=False),
    sa.Column("value", _TEXT, nullable=False),
)

_KEY_COLUMNS = ("run_id", "row_index")
_LONGEST_NAME = 63  # PostgreSQL cuts a longer name.
_ROWS_AT_ONCE = 10_000  # This bounds the memory for a large table.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# Each type can hold the values of those before it.
_TYPES: dict[type, Any] = {bool: sa.Boolean(), int: sa.BigInteger(), float: sa.Double(), str: _TEXT}
_KINDS = {"boolean": bool, "integer": int, "floating": float, "mixed-integer-float": float}


def has_schema(connection: sa.Connection) -> bool:
    """Whether any run was stored here. A newer schema is refused."""
    if not sa.inspect(connection).has_table(SCHEMA.name):
        return False
    version = connection.scalar(sa.select(sa.func.max(SCHEMA.c.version)))
    if version is None:  # MySQL keeps the empty tables of a first run that failed.
        return False
    if version != VERSION:
        cause = f"its schema has version {version}, and msprof-cli {__version__} knows only version {VERSION}"
        raise InputError(describe(connection.engine.url), cause, "Upgrade msprof-cli.")
    return True


def stored_table(connection: sa.Connection, recipe: str, name: str) -> sa.Table | None:
    """The table that holds all runs' rows of one of a recipe's tables, if there is one yet."""
    stored = _table_name(recipe, name)
    if not sa.inspect(connection).has_table(stored):
        return None
    return sa.Table(stored, sa.MetaData(), autoload_with=connection, resolve_fks=False)


def append_to_url(report: Report, url: str | sa.URL, labels: Mapping[str, str]) -> None:
    run_id = uuid.uuid4().hex
    with transaction(parse_url(url), writing=True) as connection:
        if not has_schema(connection):
            _FIXED.create_all(connection)
            connection.execute(SCHEMA.insert().values(version=VERSION))
        # MySQL commits at each CREATE or ALTER, so all of those come before the run's first row.
        tables = {name: rows for name, rows in report.tables.items() if len(rows)}
        kinds = {name: _prepare_table(connection, report.recipe, name, rows) for name, rows in tables.items()}
        connection.execute(
            RUNS.insert().values(
                run_id=run_id,
                created_at=datetime.now(UTC).replace(tzinfo=None),
                recipe=report.recipe,
                tool_version=__version__,
                exit_status=report.exit_status,
                summary=to_json(report.summary),
                warnings=to_json(report.warnings),
                checks=to_json([asdict(check) for check in report.checks]),
            )
        )
        for key, value in labels.items():
            connection.execute(LABELS.insert().values(run_id=run_id, key=_text(key), value=_text(value)))
        for name, rows in tables.items():
            _append_rows(connection, _table_name(report.recipe, name), rows, kinds[name], run_id)


def _columns(rows: pd.DataFrame) -> "dict[str, pd.Series[Any]]":
    return {_identifier(str(key)): rows[key] for key in rows}


def _prepare_table(connection: sa.Connection, recipe: str, name: str, rows: pd.DataFrame) -> dict[str, type]:
    """Create or alter a table so that it can hold the rows, and return the kind of each column to fill."""
    fields = declared(recipe, name).fields
    # A column of nulls that is not declared, as a plug-in's, shows no type and waits for a run that fills it.
    kinds_or_none = {key: _kind_of(values, fields.get(key)) for key, values in _columns(rows).items()}
    kinds = {key: kind for key, kind in kinds_or_none.items() if kind}
    table = stored_table(connection, recipe, name)
    if table is None:
        _create(connection, _table_name(recipe, name), kinds)
        return kinds
    return {key: _make_room(connection, table, key, kind) for key, kind in kinds.items()}


def _append_rows(
    connection: sa.Connection, name: str, rows: pd.DataFrame, kinds: Mapping[str, type], run_id: str
) -> None:
    columns = _columns(rows)
    typed = [sa.column(key, _TYPES[kind]) for key, kind in kinds.items()]
    insert = sa.table(name, *map(sa.column, _KEY_COLUMNS), *typed).insert()
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        span = range(first, min(first + _ROWS_AT_ONCE, len(rows)))
        values = [_convert(columns[key].iloc[first : span.stop], kind) for key, kind in kinds.items()]
        batch = zip([run_id] * len(span), span, *values, strict=True)
        connection.execute(insert, [dict(zip((*_KEY_COLUMNS, *kinds), row, strict=True)) for row in batch])


def _create(connection: sa.Connection, name: str, kinds: Mapping[str, type]) -> None:
    table = sa.Table(
        name,
        sa.MetaData(),
        sa.Column("run_id", _RUN_ID, sa.ForeignKey(RUNS.c.run_id, ondelete="CASCADE"), primary_key=True),
        sa.Column("row_index", sa.Integer, primary_key=True, autoincrement=False),
        *(sa.Column(key, _TYPES[kind]) for key, kind in kinds.items()),
    )
    table.create(connection)


def _make_room(connection: sa.Connection, table: sa.Table, key: str, kind: type) -> type:
    """Add or widen a column so that it can hold `kind`, and return the kind that it now has."""
    dialect = connection.dialect
    name, column = map(dialect.identifier_preparer.quote, (table.name, key))
    sql_type = _TYPES[kind].compile(dialect)
    if key not in table.c:
        connection.exec_driver_sql(f"ALTER TABLE {name} ADD {column} {sql_type}")
        return kind
    order, stored = list(_TYPES), _stored_kind(table.c[key].type)
    if stored in order[order.index(kind) :]:
        return stored
    if dialect.name == "postgresql":
        value = f"{column}::int" if stored is bool else column
        connection.exec_driver_sql(f"ALTER TABLE {name} ALTER {column} TYPE {sql_type} USING {value}::{sql_type}")
    elif dialect.name in MYSQL_DIALECTS:
        connection.exec_driver_sql(f"ALTER TABLE {name} MODIFY {column} {sql_type}")
    elif dialect.name != "sqlite":  # There, any column holds any value.
        cause = f"the run was not stored, since {table.name}.{key} cannot hold its values"
        raise OutputError(describe(connection.engine.url), cause, f"Change that column's type to {sql_type}.")
    return kind


def _stored_kind(sql_type: sa.types.TypeEngine[Any]) -> type:
    """MySQL describes a column of flags as one of tiny integers, and its doubles as decimals."""
    if isinstance(sql_type, mysql.TINYINT):
        return bool
    return float if isinstance(sql_type, sa.Double) else sql_type.python_type


def _kind_of(values: "pd.Series[Any]", field: Field | None) -> type | None:
    """The declared type, unless the values need a wider one."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    kinds = [field.scalar] if field else []
    if values.notna().any():
        kinds.append(_KINDS.get(pd.api.types.infer_dtype(values, skipna=True), str))
    return max(kinds, key=list(_TYPES).index, default=None)


def _convert(values: "pd.Series[Any]", kind: type) -> list[Any]:
    convert = _text if kind is str else kind
    return [None if is_missing(value) else convert(value) for value in values.tolist()]


def _text(value: object) -> str:
    if isinstance(value, list | tuple | dict | np.ndarray):
        return to_json(value)
    return _UNSTORABLE.sub(lambda match: printable(match[0]), str(value))


def _table_name(recipe: str, name: str) -> str:
    return _identifier(f"{PREFIX}{recipe}__{name}".replace("-", "_").replace(" ", "_"))


def _identifier(name: str) -> str:
    """A name that every database takes as it is. One that has to change gets a checksum, to keep it distinct."""
    if re.fullmatch(r"[a-z_][a-z0-9_]*", name) and len(name) <= _LONGEST_NAME and name not in _KEY_COLUMNS:
        return name
    checksum = f"_{zlib.crc32(name.encode(errors='replace')):08x}"
    return re.sub(r"[^a-z0-9]+", "_", name.lower())[: _LONGEST_NAME - len(checksum)] + checksum
