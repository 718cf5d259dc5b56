"""The XML of a sheet's rows. openpyxl makes an object of each cell, which takes a minute for a job of 1,024 ranks."""

import re
from collections.abc import Iterator, Sequence
from typing import Any
from xml.sax.saxutils import escape

import numpy as np
import pandas as pd
from openpyxl.utils import get_column_letter

from msprof_cli.report.formatting import is_missing
from msprof_cli.report.json_text import to_json
from msprof_cli.words import printable, shortened

# Excel counts UTF-16 units, of which a character may take two.
_CELL_UNITS = 32_767
# Excel reads _x0041_ as "A".
_LIKE_AN_ESCAPE = re.compile("_(?=x[0-9A-Fa-f]{4}_)")
_BLOCK_ROWS = 1 << 14


def cell_value(value: Any) -> bool | int | float | str | None:
    if isinstance(value, np.generic):
        value = value.item()
    if is_missing(value):
        return None
    if isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple | np.ndarray):
        value = ", ".join(map(str, value))
    text = printable(to_json(value) if isinstance(value, dict) else str(value))
    text = _LIKE_AN_ESCAPE.sub("_x005F_", text)
    return shortened(text, _CELL_UNITS if text.isascii() else _CELL_UNITS // 2)


def rows_xml(rows: pd.DataFrame, styles: Sequence[int]) -> Iterator[bytes]:
    """From the sheet's second row on. `styles` has the workbook's number for each column's style."""
    openings = (f'<c r="{get_column_letter(n)}{{0}}" s="{style}"{{{n}}}' for n, style in enumerate(styles, 1))
    template = '<row r="{0}">' + "".join(openings) + "</row>"
    for first in range(0, len(rows), _BLOCK_ROWS):
        block = rows.iloc[first : first + _BLOCK_ROWS]
        numbers = range(first + 2, first + 2 + len(block))
        yield "".join(map(template.format, numbers, *(_column_xml(column) for _, column in block.items()))).encode()


def _column_xml(column: "pd.Series[Any]") -> list[str]:
    """Each distinct value is spelled once, where values can be told apart: 1 equals True, and a list has no hash."""
    if column.dtype == object and pd.api.types.infer_dtype(column) not in ("string", "empty"):
        return list(map(_cell_xml, column))
    codes, distinct = pd.factorize(column)
    return list(np.array([*map(_cell_xml, distinct.tolist()), _cell_xml(None)], object)[codes])


def _cell_xml(value: Any) -> str:
    """What follows a cell's place and style. A number is a number, and text is never a formula."""
    match plain := cell_value(value):
        case None | "":
            return "/>"
        case str():
            return f' t="inlineStr"><is><t xml:space="preserve">{escape(plain)}</t></is></c>'
        case bool():
            return f' t="b"><v>{plain:d}</v></c>'
    return f"><v>{plain!r}</v></c>"
