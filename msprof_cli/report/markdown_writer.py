"""Markdown that fits a pull request."""

import re
from collections.abc import Iterator

from pandas.api.types import is_numeric_dtype

from msprof_cli.report.blocks import Facts, Items, Table, Text, Verdict, top_rows
from msprof_cli.report.formatting import format_value
from msprof_cli.report.model import Report
from msprof_cli.words import counted, printable, shortened

_LONGEST_CELL = 160
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?= )")


def _escape(text: str) -> str:
    escaped = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKUP.sub(r"\\\g<0>", escaped)


def _table(table: Table, top: int) -> Iterator[str]:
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


def render_markdown(report: Report, top: int) -> Iterator[str]:
    for block in report.blocks():
        match block:
            case Verdict(text):
                lines = [f"## {_escape(text)}"]
            case Text(text):
                lines = [_escape(text)]
            case Facts(items):
                lines = [f"- **{_escape(label)}**: {_escape(value)}" for label, value in items]
            case Items(title, items) if items:
                lines = [f"### {_escape(title)}\n"]
                for number, item in enumerate(items, 1):
                    lines += [f"{number}. {_escape(item.headline)}", *(f"    - {_escape(d)}" for d in item.details)]
            case Table() if len(block.rows):
                lines = list(_table(block, top))
            case _:
                continue
        yield "\n".join(lines) + "\n\n"
    if report.warnings:
        yield "### Warnings\n\n" + "".join(f"- {_escape(warning)}\n" for warning in report.warnings)
