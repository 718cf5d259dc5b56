"""A workbook: a summary sheet, then a sheet for each table.

openpyxl makes an object of each cell, which takes a minute for a job of 1,024 ranks. So it only lays out the sheets,
and the XML of their rows is written here.
"""

import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pandas as pd
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.formatting.rule import ColorScaleRule
from openpyxl.styles import Alignment, Font, PatternFill
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.cell_range import CellRange, MultiCellRange

from msprof_cli.report.blocks import Verdict
from msprof_cli.report.formatting import is_missing, to_json
from msprof_cli.report.model import Report
from msprof_cli.schema import Unit, unit_of
from msprof_cli.words import printable, shortened

# These are Excel's own limits.
SHEET_ROWS, _NAME_LENGTH, _RESERVED_NAME = 1_048_576, 31, "history"
_SHEET_CELLS = 16_000_000  # A zip member of 2 GiB would need a form that some spreadsheets refuse.

_NUMBER_FORMATS: dict[Unit, str] = {"ns": "#,##0", "bytes": "#,##0", "percent": "0.0%", "ratio": '0.00"x"'}
# A column's width suits its first rows, with a margin for the filter's arrow, and leaves others on the screen.
_ROWS_FOR_WIDTH, _MARGIN, _WIDEST = 200, 4, 60
_HEADING_FONT, _HEADING_FILL = Font("Calibri", 11, bold=True, color="FFFFFF"), PatternFill("solid", fgColor="2F4562")
_KEEP_END = Alignment(horizontal="right", indent=1)  # Of a path that is too long, the last name matters most.
# Excel counts UTF-16 units, of which a character may take two.
_CELL_UNITS = 32_767
# Excel reads _x0041_ as "A".
_LIKE_AN_ESCAPE = re.compile("_(?=x[0-9A-Fa-f]{4}_)")
_BLOCK_ROWS = 1 << 14  # This bounds the memory for a sheet's XML.


def write_xlsx(report: Report, path: Path) -> None:
    with workbook(path) as book:
        _add_summary(book, report)
        for name, rows in report.tables.items():
            add_table(book, name, rows)


class Book(Workbook):
    def __init__(self) -> None:
        super().__init__(write_only=True)
        self.bodies: dict[Any, Iterable[bytes]] = {}


@contextmanager
def workbook(path: Path) -> Iterator[Book]:
    """A workbook that is saved when the block ends."""
    book, packed = Book(), io.BytesIO()
    try:
        yield book
        book.save(packed)
    finally:
        # Sheets stream to temporary files. Left open on a full disk, they would print tracebacks at exit.
        for sheet in book:
            with suppress(Exception):
                sheet.close()
            with suppress(Exception):
                sheet._writer.close()  # type: ignore[attr-defined]
    path.write_bytes(_with_bodies(packed, {sheet.path.lstrip("/"): body for sheet, body in book.bodies.items()}))


def _with_bodies(packed: io.BytesIO, bodies: Mapping[str, Iterable[bytes]]) -> memoryview:
    filled = io.BytesIO()
    with ZipFile(packed) as layout, ZipFile(filled, "w", ZIP_DEFLATED, compresslevel=2) as book:
        for name in layout.namelist():
            before, end_of_rows, after = layout.read(name).partition(b"</sheetData>")
            with book.open(name, "w") as part:
                part.writelines(itertools.chain([before], bodies.get(name, ()), [end_of_rows, after]))
    return filled.getbuffer()


def add_table(book: Book, name: str, rows: pd.DataFrame, merged: Sequence[str] = ()) -> None:
    """A table that is too long for one sheet goes on in further ones.

    A column in `merged` has one cell for neighbouring rows that agree in it and in those listed before it.
    """
    longest = min(SHEET_ROWS - 1, _SHEET_CELLS // max(rows.shape[1], 1))
    for first in range(0, max(len(rows), 1), longest):
        _add_sheet(book, name, rows.iloc[first : first + longest], merged)


def _add_summary(book: Workbook, report: Report) -> None:
    sheet = _new_sheet(book, "summary", ["field", "value"], [32, _WIDEST])
    entries = [
        ("recipe", report.recipe),
        *(("verdict", block.text) for block in report.blocks() if isinstance(block, Verdict)),
        *_flattened(report.summary),
        *((f"check: {check.name}", f"{check.status}: {check.message}") for check in report.checks),
        *(("warning", warning) for warning in report.warnings),
    ]
    for key, value in entries[: SHEET_ROWS - 1]:
        shown = _cell(sheet, value, _NUMBER_FORMATS.get(unit_of(key)))
        shown.alignment = Alignment(horizontal="left")
        sheet.append([_cell(sheet, key), shown])


def _flattened(summary: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in summary.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _add_sheet(book: Book, name: str, rows: pd.DataFrame, merged: Sequence[str]) -> None:
    keys = [str(key) for key in rows.columns]
    sheet = _new_sheet(book, name, keys, _column_widths(rows))
    if merged:  # Excel cannot sort merged cells, so these get no filter.
        rows, sheet.merged_cells = _merge(rows, merged)
    elif keys:
        sheet.auto_filter.ref = f"A1:{get_column_letter(len(keys))}{len(rows) + 1}"
    for number, key in enumerate(keys, 1):
        if unit_of(key) == "ratio" and len(rows):
            letter = get_column_letter(number)
            scale = ColorScaleRule("num", 0.5, "8FD19E", "num", 1, "FFFFFF", "num", 2, "F1948A")  # type: ignore[no-untyped-call, unused-ignore]
            sheet.conditional_formatting.add(f"{letter}2:{letter}{len(rows) + 1}", scale)
    book.bodies[sheet] = _rows_xml(rows, [_style_of(sheet, key) for key in keys])


def _style_of(sheet: Any, key: str) -> int:
    sample = _cell(sheet, 0, _NUMBER_FORMATS.get(unit_of(key)))
    if key.endswith("path"):
        sample.alignment = _KEEP_END
    return int(sample.style_id)


def _merge(rows: pd.DataFrame, keys: Sequence[str]) -> tuple[pd.DataFrame, MultiCellRange]:
    """The rows with repeated values left out, and the ranges that those values span."""
    starts, ranges = np.zeros(len(rows), bool), []
    for key in keys:
        starts |= np.diff(pd.factorize(rows[key])[0], prepend=-2) != 0
        column = list(rows.columns).index(key) + 1
        for first, past in itertools.pairwise([*np.flatnonzero(starts).tolist(), len(rows)]):
            if past - first > 1:
                ranges.append(CellRange(min_col=column, max_col=column, min_row=first + 2, max_row=past + 1))
        rows = rows.assign(**{key: rows[key].astype(object).where(starts)})
    return rows, MultiCellRange(ranges)


def _column_widths(rows: pd.DataFrame) -> list[int]:
    def width(value: object) -> int:
        return len(f"{value:,.2f}" if isinstance(value, int | float) else str(value))

    sample = rows.head(_ROWS_FOR_WIDTH)
    return [min(max(map(width, [key, *sample[key].tolist()])) + _MARGIN, _WIDEST) for key in rows]


def _new_sheet(book: Workbook, name: str, header: Iterable[str], widths: Iterable[int]) -> Any:
    sheet = book.create_sheet(_sheet_name(name, book.sheetnames))
    sheet.freeze_panes = "A2"
    for number, width in enumerate(widths, 1):
        sheet.column_dimensions[get_column_letter(number)].width = width
    cells = [_cell(sheet, key) for key in header]
    for heading in cells:
        heading.font, heading.fill = _HEADING_FONT, _HEADING_FILL
    sheet.append(cells)
    return sheet


def _sheet_name(wanted: str, existing: Iterable[str]) -> str:
    taken = {_RESERVED_NAME, *(name.lower() for name in existing)}
    base = re.sub(r"[\[\]:*?/\\']", "_", printable(wanted)) or "table"
    endings = itertools.chain([""], (f" ({number})" for number in itertools.count(2)))
    names = (base[: _NAME_LENGTH - len(ending)] + ending for ending in endings)
    return next(name for name in names if name.lower() not in taken)


def _cell(sheet: Any, value: Any, number_format: str | None = None) -> Any:
    """A cell in which a number is a number, and text is never a formula."""
    cell: Any = WriteOnlyCell(sheet, _cell_value(value))  # type: ignore[arg-type, unused-ignore]
    if isinstance(cell.value, str):
        cell.data_type = "s"
    elif number_format:
        cell.number_format = number_format
    return cell


def _cell_value(value: Any) -> bool | int | float | str | None:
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


def _rows_xml(rows: pd.DataFrame, styles: Sequence[int]) -> Iterator[bytes]:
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
    plain = _cell_value(value)
    match plain:
        case None | "":
            return "/>"
        case str():
            return f' t="inlineStr"><is><t xml:space="preserve">{escape(plain)}</t></is></c>'
        case bool():
            return f' t="b"><v>{plain:d}</v></c>'
    return f"><v>{plain!r}</v></c>"
