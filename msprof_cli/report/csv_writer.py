"""One table as CSV."""

import csv
import io
from collections.abc import Iterator

import numpy as np
import pandas as pd

from msprof_cli.report.formatting import is_missing
from msprof_cli.report.json_text import to_json
from msprof_cli.words import printable


def _cell(value: object) -> object:
    if isinstance(value, list | tuple | dict | np.ndarray):
        return to_json(value)
    if isinstance(value, str):
        # A spreadsheet would run such text as a formula; the apostrophe is its own mark for "this is text".
        return ("'" if value.startswith(("=", "+", "-", "@")) else "") + printable(value)
    return "" if is_missing(value) else value


def render_csv(rows: pd.DataFrame) -> Iterator[str]:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows.columns)
    writer.writerows(zip(*(map(_cell, rows[key].tolist()) for key in rows), strict=True))
    yield text.getvalue()
