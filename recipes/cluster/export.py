"""Writing tables and files where msprof-analyze writes them."""

import csv
import io
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import pandas as pd

from msprof_cli.atomic import replacing
from msprof_cli.errors import OutputError
from msprof_cli.report.formatting import is_missing

FOLDER = "cluster_analysis_output"
DATABASE = "cluster_analysis.db"

_LOCK_WAIT_S = 120
_SQL_TYPES = {"i": "INTEGER", "f": "REAL"}

SqlTable = tuple[Mapping[str, str], Iterable[Sequence[Any]]]
"""Each column's type, and the rows."""


def write_tables(path: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    write_rows(path, {name: _sql_table(rows) for name, rows in tables.items()})


def _sql_table(rows: pd.DataFrame) -> SqlTable:
    types = {str(key): _SQL_TYPES.get(rows[key].dtype.kind, "TEXT") for key in rows}
    values = ([None if is_missing(value) else value for value in rows[key].tolist()] for key in rows)
    return types, zip(*values, strict=True)


def write_rows(path: Path, tables: Mapping[str, SqlTable | None]) -> None:
    """Replace these tables in one transaction, and leave the others. Their names and columns are our constants."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path.absolute(), timeout=_LOCK_WAIT_S)) as database, database:
            database.execute("BEGIN IMMEDIATE")
            for name, table in tables.items():
                database.execute(f'DROP TABLE IF EXISTS "{name}"')
                if table:
                    types, rows = table
                    columns = ", ".join(f'"{key}" {sql_type}' for key, sql_type in types.items())
                    database.execute(f'CREATE TABLE "{name}" ({columns})')
                    database.executemany(f'INSERT INTO "{name}" VALUES ({", ".join("?" * len(types))})', rows)
    except (OSError, sqlite3.Error) as error:
        remedy = "Choose another folder with -o, or check this one and its free space. Earlier tables are unchanged."
        raise OutputError(path, f"it cannot be written ({getattr(error, 'strerror', error)})", remedy) from error


def write_workbook(path: Path, rows: pd.DataFrame, merged: Sequence[str]) -> None:
    from msprof_cli.report.xlsx_writer import add_table, workbook

    # Scripts fill empty cells from above to undo the merging, so a missing value must not be an empty cell.
    spaces = {key: rows[key].astype(object).mask(rows[key].isna() | (rows[key] == ""), " ") for key in merged}
    with replacing(path) as scratch, workbook(scratch) as book:
        add_table(book, "Sheet1", rows.assign(**spaces), merged)


def csv_bytes(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([headings, *rows])
    return text.getvalue().encode()


def write_files(folder: Path, contents: Mapping[str, bytes | None]) -> list[Path]:
    """No file is replaced until all are written. For None an earlier file goes, as it describes another run."""
    written = {folder / name: content for name, content in contents.items() if content is not None}
    with ExitStack() as stack:
        for path, content in written.items():
            stack.enter_context(replacing(path)).write_bytes(content)
    for name in contents:
        if folder / name not in written:
            (folder / name).unlink(missing_ok=True)
    return list(written)
