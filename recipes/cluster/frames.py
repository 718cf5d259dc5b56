"""Writing data frames as msprof-analyze's tables and workbooks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from msprof_cli.atomic import replacing
from msprof_cli.report.formatting import is_missing

from .export import SqlTable, write_rows

_SQL_TYPES = {"i": "INTEGER", "f": "REAL"}


def write_tables(path: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    write_rows(path, {name: _sql_table(rows) for name, rows in tables.items()})


def _sql_table(rows: pd.DataFrame) -> SqlTable:
    types = {str(key): _SQL_TYPES.get(rows[key].dtype.kind, "TEXT") for key in rows}
    values = ([None if is_missing(value) else value for value in rows[key].tolist()] for key in rows)
    return types, zip(*values, strict=True)


def write_workbook(path: Path, rows: pd.DataFrame, merged: Sequence[str]) -> None:
    from msprof_cli.report.xlsx_writer import add_table, workbook

    # Scripts fill empty cells from above to undo the merging, so a missing value must not be an empty cell.
    spaces = {key: rows[key].astype(object).mask(rows[key].isna() | (rows[key] == ""), " ") for key in merged}
    with replacing(path) as scratch, workbook(scratch) as book:
        add_table(book, "Sheet1", rows.assign(**spaces), merged)
