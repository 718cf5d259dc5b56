"""The pieces from which a recipe lays out its report. All text is plain: each writer escapes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd

from msprof_cli.schema import declared

Tone = Literal["plain", "good", "bad", "muted"]


@dataclass(frozen=True)
class Verdict:
    """The answer, in a sentence."""

    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Text:
    text: str
    tone: Tone = "plain"
    in_html: bool = True


@dataclass(frozen=True)
class Facts:
    """Short labelled values."""

    items: Sequence[tuple[str, str]]
    brief: int | None = None
    """As for a `Table`."""
    leads: bool = False
    """They are part of the answer, and a page sets them right under the verdict."""


@dataclass(frozen=True)
class Item:
    headline: str
    details: Sequence[str] = ()
    tone: Tone = "plain"


@dataclass(frozen=True)
class Items:
    """A numbered list, such as findings."""

    title: str
    items: Sequence[Item]
    brief: int | None = None
    """As for a `Table`."""
    unfolded: int | None = None
    """How many a page shows before it folds the rest away."""


@dataclass(frozen=True)
class Column:
    """`key` names a column of the rows, and its ending gives the unit.

    A `signed` column shows + or -, with growth as bad. A `bar` column is drawn instead of printed.
    Text that is too long loses its start if `keep_end` is set (as suits a path), else its end.
    """

    key: str
    label: str
    signed: bool = False
    bar: bool = False
    keep_end: bool = False
    whole: str | None = None
    """The column with the names of which these are short forms. A page shows them on request."""


def declared_columns(recipe: str, table: str, *names: str) -> list[Column]:
    """Under their declared headings."""
    fields = declared(recipe, table).fields
    return [Column(name, fields[name].heading or name) for name in names]


@dataclass(frozen=True)
class Table:
    """Rows in their final order. `--top` cuts them unless `whole` is set.

    With `depth`, the name of an integer column, the rows are a tree in pre-order and the first column is indented.
    With `weight` too, `--top` keeps the rows that are heaviest in that column, and their ancestors.
    """

    title: str
    rows: pd.DataFrame
    columns: Sequence[Column]
    whole: bool = False
    depth: str | None = None
    weight: str | None = None
    in_html: bool = True
    """Unset it where a chart or a `TreeTable` shows the same rows better. A muted `Text` after it goes with it."""
    narrowest: int = 8
    """How far a terminal may cut its text columns, before it rather prints the columns in several bands."""
    brief: int | None = None
    """How many rows a terminal shows unless `--top` is given. With 0 it leaves the block out."""
    hint: str = ""
    """How to read it, for a page."""


# The blocks below appear in HTML only.


@dataclass(frozen=True)
class Waterfall:
    """From `start` to `end` by signed `parts`; each is a label and nanoseconds."""

    title: str
    start: tuple[str, float]
    parts: Sequence[tuple[str, float]]
    end: tuple[str, float]
    hint: str = ""


@dataclass(frozen=True)
class Icicle:
    """A tree in pre-order, with columns name, depth and size_ns (children included).

    A comparison adds diff_ns, for colour, and baseline_ns and candidate_ns, which are printed in place of the size.
    A column `includes` says what a figure holds beyond the module's own, and `known_as` is as for a `TreeTable`.
    """

    title: str
    rows: pd.DataFrame


@dataclass(frozen=True)
class TreeTable:
    """A sortable, searchable tree in pre-order, with a `depth` column and the name in the first of `columns`.

    A row opens to the `details` whose `row` column holds its position. With a column `known_as`, which lists the names
    by which the rest of the page calls each row, those names become links to it.
    """

    title: str
    rows: pd.DataFrame
    columns: Sequence[Column]
    details: pd.DataFrame
    detail_columns: Sequence[Column]


@dataclass(frozen=True)
class HeatMap:
    """Long rows: `x` and `y` name the label columns."""

    title: str
    rows: pd.DataFrame
    x: Column
    y: Column
    value: Column


@dataclass(frozen=True)
class Lanes:
    """Events on lanes, with columns lane, position, label, link, tone and detail. A shared link joins events.

    An event's tone is `bad` if it is at fault, `waiting`, `odd` if something is wrong with it, `plain` if all went
    well, and else `muted`. `legend` has the words for each tone. A column `awaits` may list the lanes that an
    event waits for.
    """

    title: str
    rows: pd.DataFrame
    legend: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Strips:
    """Spans in time, with columns strip, track, level, start, end, name, tone and key.

    Each strip has a heading and its own tracks, in the order of the rows, and a track has a line for each level. The
    tone is `module`, `compute`, `comm`, `copy` or `idle`. Modules with one key, from 0 up, stand for each other, and
    open to the `details` with that key. Other spans have the key -1. A column `busy` may give the part of a span in
    which the device worked.
    """

    title: str
    rows: pd.DataFrame
    details: pd.DataFrame
    detail_columns: Sequence[Column]
    hint: str = ""


@dataclass(frozen=True)
class Plot:
    """Points on logarithmic axes, coloured by the `series` column. `diagonal` draws y = x."""

    title: str
    rows: pd.DataFrame
    x: Column
    y: Column
    series: str | None = None
    label: str | None = None
    lines: bool = False
    diagonal: bool = False
    bounds: Mapping[str, Sequence[tuple[float, float]]] = field(default_factory=dict)
    """Named lines to draw behind the points."""


@dataclass(frozen=True)
class Trend:
    """A line for each of `lines` over rows in order. `labels` name the columns that describe a row, briefest first."""

    title: str
    rows: pd.DataFrame
    labels: Sequence[str]
    lines: Sequence[Column]


@dataclass(frozen=True)
class Curve:
    """A line for each of `lines`, over the numbers in `x`."""

    title: str
    rows: pd.DataFrame
    x: Column
    lines: Sequence[Column]
    marks: Sequence[tuple[float, str]] = ()
    """Labelled places along `x`."""
    peak: tuple[float, float, str] | None = None
    """A labelled point."""


@dataclass(frozen=True)
class OnPage:
    """Blocks that are worked out only when a page is written."""

    build: Callable[[], Sequence["Block"]]


Chart = Waterfall | Icicle | HeatMap | Lanes | Strips | Plot | Trend | Curve
Block = Verdict | Text | Facts | Items | Table | TreeTable | Chart | OnPage


def top_rows(table: Table, top: int) -> pd.DataFrame:
    """The rows that `--top` keeps; 0 keeps all."""
    rows = table.rows.reset_index(drop=True)
    if table.whole or not top or len(rows) <= top:
        return rows
    if table.depth is None or table.weight is None:
        return rows.head(top)
    heaviest = set(rows[table.weight].abs().nlargest(top).index)
    keep, wanted_depth = [], 0
    for position, depth in reversed(list(enumerate(rows[table.depth]))):
        if position in heaviest or depth < wanted_depth:
            keep.append(position)
            wanted_depth = depth
    return rows.iloc[keep[::-1]]
