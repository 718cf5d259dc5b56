"""Putting blocks on a page. Text is rendered here; tables and charts are embedded as data for scripts to draw."""

import re
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from itertools import pairwise
from typing import Any

import jinja2
from markupsafe import Markup, escape

from msprof_cli import __version__
from msprof_cli.report import blocks
from msprof_cli.report.formatting import to_json
from msprof_cli.report.html import charts, grids, strips
from msprof_cli.report.html.grids import Widget
from msprof_cli.words import printable, shortened

# With the text and the scripts, this keeps a page under 6 MB.
_DATA_BYTES = 5_000_000
_CHART_SCRIPTS = ("axes.js", "charts.js", "strips.js")
_NOTEBOOK_PX = 720  # The frame fits a laptop's screen.
_FEW_WARNINGS = 3  # More than these would push the answer off the screen.
_MOST_ITEMS, _LONGEST_TEXT = 50, 1000  # These bound the text of a page.
_CODE = re.compile(r"`([^`]+)`")
_UNBROKEN = re.compile(r"(?<![\w.])[+-]?\d[\d.]{0,12} (?:[num]?s|[KMG]iB)\b|(?<!\S)--[a-z-]{2,24}")

# How each block is drawn, and with at most how many rows.
_WIDGETS: dict[type, tuple[Callable[[Any, int], Widget], int]] = {
    blocks.Table: (grids.table, 2048),
    blocks.TreeTable: (grids.tree_table, 2048),
    blocks.Waterfall: (charts.waterfall, 32),
    blocks.Icicle: (charts.icicle, 512),
    blocks.HeatMap: (charts.heat_map, 65_536),
    blocks.Lanes: (charts.lanes, 2048),
    blocks.Strips: (strips.strips, 32_768),
    blocks.Plot: (charts.plot, 4096),
    blocks.Curve: (charts.curve, 2048),
    blocks.Trend: (charts.trend, 2048),
}


def render_html(recipe: str, content: Sequence[blocks.Block], warnings: Sequence[str]) -> Iterator[str]:
    layout = [None, *_built(content)]
    shown = [block for before, block in pairwise(layout) if block and _is_shown(block, before)]
    room = _DATA_BYTES // max(sum(type(block) in _WIDGETS for block in shown), 1)
    sections = [_section(block, room) for block in shown]
    has_charts = any(section["kind"] == "chart" for section in sections)
    scripts = ["names.js", "places.js", "export.js", "grids.js", *(_CHART_SCRIPTS if has_charts else ()), "page.js"]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = lambda value: shortened(printable(str(value)), _LONGEST_TEXT)
    environment.filters["prose"] = _prose
    return environment.get_template("page.html").generate(
        recipe=recipe,
        version=__version__,
        warnings=warnings,
        sections=sections,
        most_items=_MOST_ITEMS,
        few_warnings=_FEW_WARNINGS,
        style=_asset("page.css"),
        script=Markup("\n").join(map(_asset, scripts)),
    )


def notebook_html(page: str) -> str:
    """The page in a frame whose sandbox keeps its style and script away from the notebook. Its corner resizes it."""
    return (
        f'<div style="height: {_NOTEBOOK_PX}px; resize: vertical; overflow: hidden; padding-bottom: 12px">'
        f'<iframe title="msprof-cli report" sandbox="allow-scripts allow-downloads" srcdoc="{escape(page)}"'
        ' style="width: 100%; height: 100%; border: 0"></iframe></div>'
    )


def _prose(text: str) -> Markup:
    """Backticks mark code. A line must not break between a number and its sign or unit, nor inside a flag."""
    with_code = _CODE.sub(r"<code>\1</code>", str(escape(text)))
    return Markup(_UNBROKEN.sub(r'<span class="unbroken">\g<0></span>', with_code))


def _built(layout: Sequence[blocks.Block]) -> list[blocks.Block]:
    return [part for block in layout for part in (block.build() if isinstance(block, blocks.OnPage) else [block])]


def _is_shown(block: blocks.Block, before: blocks.Block | None) -> bool:
    match block:
        case blocks.Facts() | blocks.Items():
            return bool(block.items)
        case blocks.Text(in_html=False):
            return False
        case blocks.Text(tone="muted"):
            return not isinstance(before, blocks.Table) or before.in_html
        case blocks.Verdict() | blocks.Text() | blocks.Waterfall():
            return True
        case blocks.Table(in_html=False) | blocks.OnPage():
            return False
        case blocks.Icicle():
            return len(block.rows) > 1
    return not block.rows.empty


def _section(block: blocks.Block, room: int) -> dict[str, Any]:
    if type(block) not in _WIDGETS:
        return {"kind": type(block).__name__.lower(), "block": block}
    draw, most = _WIDGETS[type(block)]
    while True:
        widget = draw(block, most)
        # Only a "<" could end the script element that holds the data.
        data = to_json(widget.data).replace("<", r"\u003c")
        if len(data.encode()) <= room or most == 1:
            return widget._asdict() | {"block": block, "data": Markup(data)}
        most //= 2


def _asset(name: str) -> Markup:
    return Markup(files(__package__).joinpath(name).read_text(encoding="utf-8"))
