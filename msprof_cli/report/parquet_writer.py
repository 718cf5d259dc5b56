"""One table as Parquet, with the rest of the report's answer in the file's metadata."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from msprof_cli.report.formatting import is_missing
from msprof_cli.report.json_text import to_json
from msprof_cli.report.model import SCHEMA, Report
from msprof_cli.words import printable


def write_parquet(report: Report, rows: pd.DataFrame, path: Path) -> None:
    about = {"schema": SCHEMA, "recipe": report.recipe, "summary": report.summary, "warnings": report.warnings}
    table = pa.table({str(key): _array(rows[key]) for key in rows}, metadata={"msprof_cli": to_json(about)})
    with path.open("wb") as file:
        pq.write_table(table, file)


def _array(values: "pd.Series[Any]") -> Any:
    try:
        return pa.array(values.mask(values.abs() == float("inf")) if values.dtype.kind == "f" else values)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):  # Values of several kinds share only text.
        return pa.array([None if is_missing(value) else printable(str(value)) for value in values.tolist()])
