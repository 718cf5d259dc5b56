"""Writing tables where msprof-analyze writes them."""

import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import pandas as pd

from msprof_cli.atomic import replacing
from msprof_cli.errors import OutputError
from msprof_cli.report.formatting import is_missing

FOLDER = "cluster_analysis_output"
DATABASE = "cluster_analysis.db"

_LOCK_WAIT_S = 120
_SQL_TYPES = {"i": "INTEGER", "f": "REAL"}


def write_tables(path: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    """Replace these tables in one transaction, and leave the others. Their names and columns are our constants."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path.absolute(), timeout=_LOCK_WAIT_S)) as database, database:
            database.execute("BEGIN IMMEDIATE")
            for name, rows in tables.items():
                columns = ", ".join(f'"{key}" {_SQL_TYPES.get(rows[key].dtype.kind, "TEXT")}' for key in rows)
                values = ([None if is_missing(value) else value for value in rows[key].tolist()] for key in rows)
                database.execute(f'DROP TABLE IF EXISTS "{name}"')
                database.execute(f'CREATE TABLE "{name}" ({columns})')
                places = ", ".join("?" * len(rows.columns))
                database.executemany(f'INSERT INTO "{name}" VALUES ({places})', zip(*values, strict=True))
    except (OSError, sqlite3.Error) as error:
        remedy = "Choose another folder with -o, or check this one and its free space. Earlier tables are unchanged."
        raise OutputError(path, f"it cannot be written ({getattr(error, 'strerror', error)})", remedy) from error


def write_workbook(path: Path, rows: pd.DataFrame, merged: Sequence[str]) -> None:
    from msprof_cli.report.xlsx_writer import add_table, workbook

    # Scripts fill empty cells from above to undo the merging, so a missing value must not be an empty cell.
    spaces = {key: rows[key].astype(object).mask(rows[key].isna() | (rows[key] == ""), " ") for key in merged}
    with replacing(path) as scratch, workbook(scratch) as book:
        add_table(book, "Sheet1", rows.assign(**spaces), merged)
