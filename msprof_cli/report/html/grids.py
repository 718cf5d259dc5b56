"""Tables and trees as data for grids.js: each cell's text and, for numbers, the value to sort by."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import pandas as pd
from rich.cells import cell_len

from msprof_cli.catalogue import read_chapter
from msprof_cli.report.blocks import Column, Table, TreeTable, top_rows
from msprof_cli.report.formatting import format_value, is_missing
from msprof_cli.schema import unit_of
from msprof_cli.words import printable

# These two bound the size of a page.
_LONGEST_NAME, _DETAILS_A_ROW = 2000, 8
# These widths, in characters, tell whether two tables fit side by side.
_NUMBER_WIDTH, _HALF_PAGE = 11, 88
_NUMERIC = ("integer", "floating", "mixed-integer-float")


class Widget(NamedTuple):
    """What page.js draws."""

    kind: Literal["grid", "chart"]
    data: dict[str, Any]
    note: str = ""
    """What was left out to keep the page small."""
    hint: str = ""
    """How to read it."""
    narrow: bool = False
    """Whether half of the page's width is enough."""
    more: str = "The JSON report has every row."
    """Where to find what was left out."""


def left_out(shown: int, total: int, what: str) -> str:
    return f"This page holds {shown:,} of {total:,} {what}. " if shown < total else ""


def table(block: Table, most: int) -> Widget:
    rows = top_rows(replace(block, whole=False), most)
    data: dict[str, Any] = grid_data(rows, block.columns)
    data["whole"] = block.whole
    if block.depth:
        data["depths"] = rows[block.depth].tolist()
    width = sum(
        _NUMBER_WIDTH if c["numbers"] else max(map(cell_len, [c["label"], *c["texts"]])) for c in data["columns"]
    )
    return Widget("grid", data, left_out(len(rows), len(block.rows), "rows"), block.hint, narrow=width <= _HALF_PAGE)


def tree_table(block: TreeTable, most: int) -> Widget:
    rows = heaviest_branches(block.rows, _weights(block.rows, block.columns), most)
    details = block.details[block.details["row"].isin(rows.index)].reset_index(drop=True)
    kept = _weights(details, block.detail_columns).nlargest(most * _DETAILS_A_ROW).index.sort_values()
    details = details.loc[kept]
    data = grid_data(rows, block.columns) | {
        "depths": rows["depth"].tolist(),
        "details": grid_data(details, block.detail_columns)
        | {"owners": rows.index.get_indexer(pd.Index(details["row"]))},
    }
    if "known_as" in rows:
        data["knownAs"] = known_names(rows)
    note = left_out(len(rows), len(block.rows), "rows, the largest")
    note += left_out(len(details), len(block.details), "rows of detail, the largest")
    return Widget("grid", data, note, "Open an underlined row to see its kernels. A heading sorts.")


def known_names(rows: pd.DataFrame) -> list[list[str]]:
    return [[shown_name(name) for name in names] for names in rows["known_as"]]


def heaviest_branches(tree: pd.DataFrame, weights: "pd.Series[float]", most: int) -> pd.DataFrame:
    """The heaviest rows of a tree and their ancestors, indexed by their positions in it."""
    return top_rows(Table("", tree.assign(weight=weights.to_numpy()), [], depth="depth", weight="weight"), most)


def _weights(rows: pd.DataFrame, columns: Sequence[Column]) -> "pd.Series[float]":
    """Each row's largest time."""
    times = sorted({column.key for column in columns if unit_of(column.key) == "ns"})
    return rows[times].fillna(0).astype(float).abs().max(axis=1).fillna(0)


def grid_data(rows: pd.DataFrame, columns: Sequence[Column]) -> dict[str, Any]:
    return {"count": len(rows), "columns": [_column(rows, column) for column in columns]}


def _column(rows: pd.DataFrame, column: Column) -> dict[str, Any]:
    values = rows[column.key]
    texts = [shown_name(format_value(column.key, value, signed=column.signed)) for value in values.tolist()]
    numeric = pd.api.types.infer_dtype(values, skipna=True) in _NUMERIC
    data = {
        "label": printable(column.label),
        "meaning": read_chapter("headings").get(column.label.lower(), ""),
        "unit": unit_of(column.key),
        "signed": column.signed,
        "bar": column.bar and numeric,
        "keepEnd": column.keep_end,
        "texts": texts,
        "numbers": values.tolist() if numeric else None,
    }
    if column.whole:
        wholes = map(shown_name, rows[column.whole].tolist())
        data["wholes"] = [whole if whole != text else "" for whole, text in zip(wholes, texts, strict=True)]
    return data


def shown_name(value: object) -> str:
    """A name of absurd length loses its middle."""
    text, half = "" if is_missing(value) else printable(str(value)), _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[:half]}…{text[-half:]}"
