"""The report on a terminal, or as plain text in a pipe. Names never pass through rich's markup."""

import sys
from collections import defaultdict
from dataclasses import replace

import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype
from rapidfuzz.distance import Prefix
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text as Styled

from msprof_cli.report.blocks import Column, Facts, Items, Table, Text, Tone, Verdict, top_rows
from msprof_cli.report.formatting import format_value, is_missing
from msprof_cli.report.model import Report
from msprof_cli.schema import unit_of
from msprof_cli.words import counted, printable

_STYLES: dict[Tone, str] = {"plain": "", "good": "green", "bad": "red", "muted": "dim"}
_GAP = "  "
_BAR_WIDTH = 8  # A bar this wide leaves room for the figures in 80 columns.
_NARROWEST_TEXT = 20  # Narrower prose would have a word a line.


def print_report(report: Report, top: int, *, briefly: bool = False) -> None:
    """`briefly` holds each block to its own `brief` length."""
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    started = False
    for block in report.blocks():
        brief = block.brief if briefly and isinstance(block, Facts | Items | Table) else None
        match block:
            case _ if brief == 0:
                continue
            case Verdict(text, tone):
                lines = _wrap(console, "", text, f"bold {_STYLES[tone]}")
            case Text(text, tone):
                lines = _wrap(console, "", text, _STYLES[tone])
            case Facts(items) if items:
                items = items[:brief]
                width = max(cell_len(printable(label)) for label, _ in items) + len(_GAP)
                lines = []
                for label, value in items:
                    lines += _wrap(console, set_cell_size(printable(label), width), value, "")
            case Items(title, items) if items:
                lines = _wrap(console, "", title, "bold")
                for number, item in enumerate(items[:brief], 1):
                    lines += _wrap(console, f"{number}. ", item.headline, _STYLES[item.tone])
                    lines += [line for detail in item.details for line in _wrap(console, "   ", detail, "dim")]
                hidden = len(items) - len(items[:brief])
                lines += _more(hidden, f"{hidden:,} more")
            case Table() if len(block.rows):
                lines = _table(console, replace(block, whole=False) if brief else block, brief or top)
            case _:
                continue
        # On a closed pipe rich itself would exit with 1, which means a failed gate.
        with console.capture() as rendered:
            console.print(Styled("\n").join([Styled(), *lines] if started else lines))
        sys.stdout.write(rendered.get())
        sys.stdout.flush()  # Or rich would, at the end of the next capture.
        started = True


def _wrap(console: Console, lead: str, text: str, style: str) -> list[Styled]:
    lines = Styled(printable(text), style).wrap(console, max(console.width - cell_len(lead), _NARROWEST_TEXT))
    for line in lines:
        line.rstrip()
    return [Styled.assemble((" " * cell_len(lead) if n else lead, "dim"), line) for n, line in enumerate(lines)]


def _table(console: Console, table: Table, top: int) -> list[Styled]:
    rows = top_rows(table, top)
    texts = [_cells(rows, column) for column in table.columns]
    if table.depth:
        texts[0] = [guide + name for guide, name in zip(_guides(rows[table.depth].tolist()), texts[0], strict=True)]
    numeric = [is_numeric_dtype(rows[column.key]) and not is_bool_dtype(rows[column.key]) for column in table.columns]
    labels = [printable(column.label) for column in table.columns]
    widths = [max(map(cell_len, [label, *cells])) for label, cells in zip(labels, texts, strict=True)]
    flexible = [n for n, fixed in enumerate(numeric) if not fixed]
    shrunk = _shrink(widths, flexible, console.width - len(_GAP) * (len(widths) - 1), table.narrowest)
    numbers = ["#", *map(str, range(1, len(rows) + 1))]
    if shrunk:
        widths, bands = shrunk, [list(range(len(widths)))]
    else:
        room = max(console.width - len(numbers[-1]) - len(_GAP), table.narrowest)
        widths = [min(width, room) if n in flexible else width for n, width in enumerate(widths)]
        bands = _bands(widths, room)

    lines: list[Styled] = []
    for band in bands:
        part = [Styled() if shrunk else Styled.assemble((n.rjust(len(numbers[-1])), "dim"), _GAP) for n in numbers]
        for n in band:
            column = table.columns[n]
            styles = ["dim", *(_sign_style(value) if column.signed else "" for value in rows[column.key])]
            cells = texts[n] if column.keep_end else _tell_apart(texts[n], widths[n])
            for line, text, style in zip(part, [labels[n], *cells], styles, strict=True):
                line.append(_fit(text, widths[n], right=numeric[n] and not column.bar, keep_end=column.keep_end), style)
                line.append(_GAP)
        lines += [Styled(), *part] if lines else part
    for line in lines:
        line.rstrip()
    hidden = len(table.rows) - len(rows)
    return [*_wrap(console, "", table.title, "bold"), *lines, *_more(hidden, counted(hidden, "more row"))]


def _more(hidden: int, words: str) -> list[Styled]:
    return [Styled(f"and {words} (--top 0 shows all)", "dim")] if hidden else []


def _cells(rows: pd.DataFrame, column: Column) -> list[str]:
    if not column.bar:
        return [format_value(column.key, value, signed=column.signed) for value in rows[column.key].tolist()]
    values = rows[column.key].astype(float).fillna(0)
    if unit_of(column.key) == "ns":
        values = values.round()  # What is shown as 0 has no bar.
    lengths = (values.abs() / (values.abs().max() or 1) * _BAR_WIDTH).round().astype(int)
    return [("█" if value > 0 else "░") * length for value, length in zip(values, lengths, strict=True)]


def _sign_style(value: float) -> str:
    if is_missing(value) or not value:
        return ""
    return _STYLES["bad" if value > 0 else "good"]


def _guides(depths: list[int]) -> list[str]:
    """The lines that draw a tree to the left of its rows."""
    guides, continuing = [], set[int]()
    for depth in reversed(depths):
        trunk = "".join("│ " if level in continuing else "  " for level in range(1, depth))
        branch = "├ " if depth in continuing else "└ "
        guides.append(trunk + branch if depth else "")
        continuing = {level for level in continuing if level < depth} | {depth}
    return guides[::-1]


def _shrink(widths: list[int], flexible: list[int], room: int, narrowest: int) -> list[int] | None:
    """Cap the widest text columns so that the table fits, if it can. Numbers are never cut."""
    for cap in range(max(min(max(widths), room), narrowest), narrowest - 1, -1):
        capped = [min(width, cap) if n in flexible else width for n, width in enumerate(widths)]
        if sum(capped) <= room:
            return capped
    return None


def _bands(widths: list[int], room: int) -> list[list[int]]:
    """The columns of a table that is too wide, in groups that fit and are printed one under another."""
    bands: list[list[int]] = []
    left = 0
    for n, width in enumerate(widths):
        if not bands or width > left:
            bands.append([])
            left = room
        bands[-1].append(n)
        left -= width + len(_GAP)
    return bands


def _tell_apart(names: list[str], width: int) -> list[str]:
    """Names that would be cut to the same text lose their shared middle instead."""
    alike = defaultdict(set)
    for name in names:
        alike[set_cell_size(name, width - 1)].add(name)
    head, lead = width // 4, width // 8
    twins = [group for group in alike.values() if len(group) > 1]
    shared = {name: Prefix.similarity(min(group), max(group)) for group in twins for name in group}
    return [
        f"{name[:head]}…{name[shared[name] - lead :]}"
        if cell_len(name) > width and shared.get(name, 0) > head + lead
        else name
        for name in names
    ]


def _fit(text: str, width: int, *, right: bool, keep_end: bool) -> str:
    if cell_len(text) > width:
        kept = set_cell_size(text[::-1] if keep_end else text, width - 1)
        return "…" + kept[::-1] if keep_end else kept + "…"
    padding = " " * (width - cell_len(text))
    return padding + text if right else text + padding
