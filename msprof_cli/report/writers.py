"""A report as JSON, CSV, Parquet, Markdown or JUnit XML. The larger formats have files of their own."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from math import inf
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_numeric_dtype

from msprof_cli.report.blocks import Block, Facts, Items, Table, Text, Verdict, top_rows
from msprof_cli.report.formatting import format_value, is_missing, records, to_json
from msprof_cli.report.model import SCHEMA, Report
from msprof_cli.words import counted, printable, shortened

_ROWS_AT_ONCE = 10_000  # This bounds the memory for a large table's text.
_LONGEST_CELL = 160  # A kernel's name can be pages long, and a pull request's comment has a limit.
_SCREEN_LINES, _FEW_ITEMS, _FEW_ROWS, _FEW_WARNINGS = 42, 3, 6, 4
_FOLDERS = re.compile(r"(?<![^\s(\[\'\"=])~?/(?:[\w.@+-]{1,255}/)+")
_CAPTURE_NAME = re.compile(r"(?<![\w.@-])[\w.@-]{1,255}(?:_ascend_pt\b|\.pt\.trace\.json(?:\.gz)?)")
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?= )")
_JUNIT_TAGS = {"fail": "failure", "error": "error"}


def render_json(report: Report) -> Iterator[str]:
    """One row a line keeps a stored report readable in a diff."""
    yield f'{{"schema":{SCHEMA},"recipe":{to_json(report.recipe)},\n"summary":{to_json(report.summary)},\n'
    yield f'"warnings":{to_json(report.warnings)},\n'
    yield f'"notices":{to_json([msgspec.structs.asdict(notice) for notice in report.notices])},\n'
    if report.checks:
        yield f'"checks":{to_json([asdict(check) for check in report.checks])},\n'
    yield '"tables":{'
    for position, (name, rows) in enumerate(report.tables.items()):
        yield f"{',' if position else ''}\n{to_json(name)}:["
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            batch = records(rows.iloc[first : first + _ROWS_AT_ONCE])
            yield (",\n" if first else "\n") + ",\n".join(map(to_json, batch))
        yield "]"
    yield "}}\n"


def _csv_cell(value: object) -> object:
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
    writer.writerows(zip(*(map(_csv_cell, rows[key].tolist()) for key in rows), strict=True))
    yield text.getvalue()


def write_parquet(report: Report, rows: pd.DataFrame, path: Path) -> None:
    """One table, with the rest of the report's answer in the file's metadata."""
    import pyarrow.parquet as pq

    about = {"schema": SCHEMA, "recipe": report.recipe, "summary": report.summary, "warnings": report.warnings}
    table = pa.table({str(key): _arrow_column(rows[key]) for key in rows}, metadata={"msprof_cli": to_json(about)})
    with path.open("wb") as file:
        pq.write_table(table, file)


def _arrow_column(values: "pd.Series[Any]") -> Any:
    try:
        return pa.array(values.mask(values.abs() == float("inf")) if values.dtype.kind == "f" else values)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):  # Values of several kinds share only text.
        return pa.array([None if is_missing(value) else printable(str(value)) for value in values.tolist()])


def _escape(text: str) -> str:
    """Markdown is for pasting in public, so it loses folders, and the names of captures, which hold their hosts'."""
    text = _CAPTURE_NAME.sub("(a capture)", _FOLDERS.sub("", text))
    escaped = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKUP.sub(r"\\\g<0>", escaped)


def _markdown_table(table: Table, top: int) -> Iterator[str]:
    rows = top_rows(table, top)
    columns = [column for column in table.columns if not column.bar]
    yield f"### {_escape(table.title)}\n"
    yield "| " + " | ".join(_escape(column.label) for column in columns) + " |"
    yield "|" + "|".join("--:" if is_numeric_dtype(rows[column.key]) else "---" for column in columns) + "|"
    for row in rows.to_dict("records"):
        texts = [format_value(column.key, row[column.key], signed=column.signed) for column in columns]
        cells = [_escape(shortened(text, _LONGEST_CELL)) for text in texts]
        indent = "&emsp;" * row[table.depth] if table.depth else ""
        yield f"| {indent}" + " | ".join(cells) + " |"
    if hidden := len(table.rows) - len(rows):
        yield f"\nand {counted(hidden, 'more row')}"


def render_markdown(report: Report, top: int | None) -> Iterator[str]:
    """Without `top` it is a summary for a bug report: what fits a screen, from the top."""
    warnings = report.warnings if top is not None else report.warnings[:_FEW_WARNINGS]
    room = _SCREEN_LINES - len(warnings) if top is None else inf
    for block in report.blocks():
        text = "\n".join(_markdown_block(block, top)) + "\n\n"
        if text.strip() and (text.count("\n") <= room or not isinstance(block, Table | Text)):
            room -= text.count("\n")
            yield text
    if warnings:
        yield "### Warnings\n\n" + "".join(f"- {_escape(warning)}\n" for warning in warnings)
    if more := len(report.warnings) - len(warnings):
        yield f"- and {more:,} more\n"


def _markdown_block(block: Block, top: int | None) -> list[str]:
    brief = block.brief if top is None and isinstance(block, Facts | Items | Table) else None
    match block:
        case _ if brief == 0:
            return []
        case Verdict(text):
            return [f"## {_escape(text)}"]
        case Text(text):
            return [_escape(text)]
        case Facts(items):
            return [f"- **{_escape(label)}**: {_escape(value)}" for label, value in items[:brief]]
        case Items(title, items) if items:
            shown = items if top is not None else items[:_FEW_ITEMS]
            lines = [f"### {_escape(title)}\n"]
            for number, item in enumerate(shown, 1):
                lines.append(f"{number}. {_escape(item.headline)}")
                lines += [f"    - {_escape(detail)}" for detail in item.details]
            if len(items) > len(shown):
                lines.append(f"\nand {len(items) - len(shown):,} more")
            return lines
        case Table() if len(block.rows):
            return list(_markdown_table(block, _FEW_ROWS if top is None else top))
    return []


def render_junit(report: Report) -> Iterator[str]:
    """The checks, which CI systems then show as test results."""
    name = printable(f"msprof-cli.{report.recipe}")
    statuses = Counter(check.status for check in report.checks)
    counts = {
        "tests": str(len(report.checks) or 1),
        "failures": str(statuses["fail"]),
        "errors": str(statuses["error"]),
    }
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", counts, name=name, skipped=str(int(not report.checks)))
    for check in report.checks:
        case = SubElement(suite, "testcase", classname=name, name=printable(check.name))
        message = printable(check.message)
        if check.status == "pass":
            SubElement(case, "system-out").text = message
        else:
            SubElement(case, _JUNIT_TAGS[check.status], message=message).text = message
    if not report.checks:
        # An empty suite would look like a pass.
        case = SubElement(suite, "testcase", classname=name, name="gate")
        SubElement(case, "skipped", message="No gate was asked for.")
    if report.warnings:
        SubElement(suite, "system-err").text = "\n".join(map(printable, report.warnings))
    indent(root)
    yield f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'
