"""Chart blocks as Plotly figures."""

import html
import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.report.blocks import Column, HeatMap, Icicle, Lanes, Plot, Trend, Waterfall
from msprof_cli.report.formatting import counted, duration, format_value, is_missing, printable, shortened
from msprof_cli.report.html.grids import heaviest_branches
from msprof_cli.report.html.widget import Widget, left_out
from msprof_cli.schema import unit_of

_INK, _GRID, _BLUE, _RED, _GREEN, _GREY = "#1f2937", "#e8ebf0", "#4a6fa5", "#d1495b", "#2a9d8f", "#a3acb9"
_TONES = {"plain": _BLUE, "good": _GREEN, "bad": _RED, "muted": _GREY}
_SERIES = [_BLUE, "#e08e2b", _GREEN, _RED, "#8663b5", "#8c6a4f", "#d574b4", "#5fb0d6", "#9aa83a", "#556070"]
_DIVERGING = [[0, "#4db6a9"], [0.5, "#f1f3f6"], [1, "#e56b7a"]]
_SEQUENTIAL = [[0, "#f1f5fb"], [1, "#5f8bc9"]]
_LINE_PX = 25
_ICICLE_PX, _TWO_LINES_PX = 400, 36
_MOST_LINES = 48
_MOST_LABELLED = 16
_MOST_TICKS = 8


def waterfall(block: Waterfall, most: int) -> Widget:
    parts = list(block.parts)
    if len(parts) > most:
        parts[most - 1 :] = [(f"{len(parts) - most + 1:,} more", sum(ns for _, ns in parts[most - 1 :]))]
    bars = [block.start, *parts, block.end]
    levels = np.cumsum([block.start[1], *(ns for _, ns in parts)])
    scale, suffix = _scale("_ns", max(levels.max(), block.end[1]))
    trace = {
        "type": "waterfall",
        "orientation": "h",
        "measure": ["absolute", *["relative"] * len(parts), "absolute"],
        "x": [ns / scale for _, ns in bars],
        "y": list(range(len(bars))),
        "text": [duration(ns, signed=0 < n < len(bars) - 1) for n, (_, ns) in enumerate(bars)],
        "textposition": "outside",
        "cliponaxis": False,
        "hovertext": [_plain(label, 200) for label, _ in bars],
        "hoverinfo": "text",
        "connector": {"line": {"color": _GREY, "width": 1}},
        **{
            kind: {"marker": {"color": colour}}
            for kind, colour in (("increasing", _RED), ("decreasing", _GREEN), ("totals", _BLUE))
        },
    }
    layout = {"xaxis": _axis(ticksuffix=suffix), "yaxis": _lines_axis([label for label, _ in bars])}
    hint, span = block.hint, np.ptp(levels)
    if 0 < span < levels.min() / 4:  # From zero, the parts would be slivers.
        layout["xaxis"]["range"] = [(levels.min() - 0.6 * span) / scale, (levels.max() + 0.1 * span) / scale]
        hint += " The axis does not start at zero."
    figure = _figure([trace], _LINE_PX * len(bars) + 40, layout | {"margin": _margin(r=60)}, hint=hint)
    return figure._replace(narrow=True)


def icicle(block: Icicle, most: int) -> Widget:
    rows = heaviest_branches(block.rows, block.rows["size_ns"].astype(float).fillna(0), most)
    note = left_out(len(rows), len(block.rows), "modules, the largest")
    if len(roots := block.rows[block.rows["depth"] == 0]) > 1:  # Plotly would join them under a black box.
        whole = roots.filter(like="_ns").sum().to_frame().T.assign(name="all", depth=-1)
        rows = pd.concat([whole, rows])
    sizes = rows["size_ns"].astype(float).fillna(0).to_numpy()
    parents = _parents(rows["depth"].tolist())
    in_children = np.bincount(parents + 1, sizes, len(sizes) + 1)[1:]
    texts = hovers = [duration(size) for size in sizes.tolist()]
    marker: dict[str, Any] = {"colors": sizes, "colorscale": _SEQUENTIAL, "cmin": 0, "cmax": sizes.max() * 1.3}
    if "diff_ns" in rows:
        diffs = rows["diff_ns"].astype(float).fillna(0).to_numpy()
        texts = [duration(diff, signed=True) for diff in diffs.tolist()]
        before, after = (rows[key].map(partial(format_value, key)) for key in ("baseline_ns", "candidate_ns"))
        hovers = [f"{a} to {b} ({diff})" for a, b, diff in zip(before, after, texts, strict=True)]
        # The root holds every difference, so a linear scale would leave the leaves pale.
        shades = np.sign(diffs) * np.sqrt(np.abs(diffs) / (np.abs(diffs).max() or 1))
        marker = {"colors": shades, "colorscale": _DIVERGING, "cmin": -1, "cmax": 1}
    # Plotly hides a label that does not fit, so a low box gets only its name.
    is_tall = sizes * _ICICLE_PX >= _TWO_LINES_PX * sizes.max()
    trace = {
        "type": "icicle",
        "ids": [f"n{position}" for position in range(len(rows))],
        "parents": [f"n{parent}" if parent >= 0 else "" for parent in parents],
        "labels": [_plain(name) for name in rows["name"]],
        "values": np.maximum(sizes - in_children, 0),
        "branchvalues": "remainder",
        "text": np.where(is_tall, texts, ""),
        "textinfo": "label+text",
        "hovertext": hovers,
        "hoverinfo": "label+text",
        "textfont": {"color": _INK, "size": 12},
        "marker": marker | {"showscale": False, "line": {"color": "#fff", "width": 1}},
        "maxdepth": 8,
        "leaf": {"opacity": 1},
    }
    layout = {"uniformtext": {"minsize": 9, "mode": "hide"}, "margin": _margin(t=22, l=0, r=0, b=0)}
    hint = "Height is time, children included. " + "Red is slower and green faster. " * ("diff_ns" in rows)
    return _figure([trace], _ICICLE_PX, layout, note, f"{hint}Click to zoom.")


def _parents(depths: Sequence[int]) -> Any:
    """Each row's parent in a pre-order list, or -1."""
    parents, trail = [], list[int]()
    for position, depth in enumerate(depths):
        while trail and depths[trail[-1]] >= depth:
            trail.pop()
        parents.append(trail[-1] if trail else -1)
        trail.append(position)
    return np.array(parents, dtype=np.int64)


def heat_map(block: HeatMap, most: int) -> Widget:
    key = block.value.key
    centre = 1 if unit_of(key) == "ratio" else 0
    values = block.rows[key].astype(float).replace([np.inf, -np.inf], np.nan).to_numpy()
    x, x_names, x_note = _strongest(block.rows[block.x.key], values - centre, max(most // 32, 1), "columns")
    y, y_names, y_note = _strongest(block.rows[block.y.key], values - centre, max(most // len(x_names), 1), "rows")
    cells, kept = np.full((len(y_names), len(x_names)), np.nan), (x >= 0) & (y >= 0)
    cells[y[kept], x[kept]] = values[kept]
    scale, suffix = _scale(key, np.abs(np.nan_to_num(cells)).max())
    trace = {
        "type": "heatmap",
        "x": _distinct(x_names),
        "y": _distinct(y_names),
        "z": (cells / scale).round(4),
        "xgap": int(len(x_names) <= 128),
        "ygap": int(len(y_names) <= 128),
        "hoverongaps": False,
        "hovertemplate": f"{_plain(block.x.label)} %{{x}}<br>{_plain(block.y.label)} %{{y}}<br>"
        f"<b>%{{z:.3~r}}{suffix}</b><extra></extra>",
        "colorbar": {"title": {"text": _plain(block.value.label)}, "ticksuffix": suffix, "thickness": 12},
        **_colours(cells / scale, centre if centre or block.value.signed else None),
    }
    if len(x_names) <= _MOST_LABELLED and len(y_names) <= _MOST_LINES:
        texts = [[format_value(key, cell, signed=block.value.signed) for cell in line] for line in cells.tolist()]
        trace |= {"text": texts, "texttemplate": "%{text}", "textfont": {"color": _INK, "size": 11}}
    layout = {
        "xaxis": _axis(block.x.label, type="category", showgrid=False, nticks=33),
        "yaxis": _axis(block.y.label, type="category", showgrid=False, autorange="reversed"),
    }
    return _figure([trace], max(min(len(y_names), _MOST_LINES) * 22 + 70, 170), layout, x_note + y_note)


def _colours(cells: Any, centre: int | None) -> dict[str, Any]:
    if centre is not None:
        return {"colorscale": _DIVERGING, "zmid": centre}
    # On a scale that spans the values alone, noise would look like a slow rank.
    highest = np.nanmax(cells, initial=0)
    return {"colorscale": _SEQUENTIAL, "zmin": np.nanmin(cells, initial=0.8 * highest), "zmax": highest}


def _strongest(labels: "pd.Series[Any]", values: Any, most: int, what: str) -> tuple[Any, list[Any], str]:
    """Each row's place (or -1) among the `most` labels with the largest values, those labels in order, and a note."""
    codes, names = pd.factorize(labels, sort=labels.dtype.kind in "iuf", use_na_sentinel=False)
    kept = pd.Series(np.abs(values)).fillna(0).groupby(codes).max().nlargest(most).index.sort_values()
    note = left_out(len(kept), len(names), f"{what}, those that stand out")
    return kept.get_indexer(pd.Index(codes)), names[kept].tolist(), note


def _distinct(names: Sequence[Any]) -> list[str]:
    """Labels for an axis, which would merge two that were shortened to the same text."""
    texts = pd.Series([_plain(name, keep_end=True) for name in names])
    return [text + "\u200b" * repeat for text, repeat in zip(texts, texts.groupby(texts).cumcount(), strict=True)]


def lanes(block: Lanes, most: int) -> Widget:
    rows = block.rows.reset_index(drop=True)
    faulty = (rows["tone"] == "bad").to_numpy(dtype=float, na_value=0)
    places, names, note = _strongest(rows["lane"], faulty, max(most // 32, 1), "lanes")
    in_lanes = rows.assign(y=places, faulty=faulty)[places >= 0]
    rows = in_lanes.nlargest(most, "faulty").sort_values(["y", "position"])
    spacious = len(names) <= _MOST_LABELLED and rows["position"].nunique() <= _MOST_LABELLED
    rows = rows.assign(x=rows["position"] + _side_steps(rows))
    # Partners that made the same call share one label.
    is_named = ~rows.duplicated(["link", "label"]) | rows["link"].isna() | (rows["faulty"] > 0)
    events = {
        "x": rows["x"].tolist(),
        "y": rows["y"].tolist(),
        "mode": "markers+text" if spacious else "markers",
        "text": [_plain(label, 20) for label in rows["label"].astype(object).where(is_named)],
        "textposition": "top right",
        "textfont": {"size": 10},
        "cliponaxis": False,
        "hovertext": [
            f"<b>{_plain(label)}</b><br>{_plain(detail, 160)}"
            for label, detail in zip(rows["label"], rows["detail"], strict=True)
        ],
        "hoverinfo": "text",
        "marker": {
            "color": [_TONES.get(tone, _BLUE) for tone in rows["tone"]],
            "symbol": ["x" if tone == "bad" else "circle" for tone in rows["tone"]],
            "size": 12 if len(names) <= _MOST_LABELLED else 8,
        },
    }
    line_px = 34 if spacious else 24 if len(names) <= _MOST_LABELLED else 14
    layout = {
        "xaxis": _axis(visible=False, range=[rows["position"].min() - 0.2, rows["position"].max() + 1]),
        "yaxis": _lines_axis(names) | {"showgrid": True},
        "margin": _margin(b=0),
    }
    note += left_out(len(rows), len(in_lanes), "events on those lanes")
    hint = "In order from left to right; a line joins partners. Red is at fault, blue went well, and grey did not."
    return _figure([_links(rows), events], line_px * len(names) + 10, layout, note, hint)


def _side_steps(rows: pd.DataFrame) -> "pd.Series[float]":
    """How far right each event moves, so that links that cross the same lanes do not look like one."""
    steps = pd.Series(0.0, rows.index)
    for _, column in rows.groupby("position"):
        ends: list[int] = []  # The last lane taken in each track.
        for _, linked in column.groupby("link", sort=False, dropna=False, observed=True):
            track = next((n for n, end in enumerate(ends) if end < linked["y"].min()), len(ends))
            ends[track : track + 1] = [linked["y"].max()]
            steps[linked.index] = track
        steps[column.index] *= min(0.08, 0.4 / len(ends))
    return steps


def _links(rows: pd.DataFrame) -> dict[str, Any]:
    """One line through the events of each link. A null lifts the pen."""
    x, y = [], []
    for _, linked in rows.groupby("link", observed=True):
        x += [*linked["x"].tolist(), None]
        y += [*linked["y"].tolist(), None]
    return {"x": x, "y": y, "mode": "lines", "line": {"color": "#c3cad5", "width": 1.2}, "hoverinfo": "skip"}


def plot(block: Plot, most: int) -> Widget:
    points = block.rows[[block.x.key, block.y.key]].astype(float).to_numpy()
    drawable = block.rows[(np.isfinite(points) & (points > 0)).all(axis=1)]
    rows = drawable.iloc[:: math.ceil(len(drawable) / most) or 1].sort_values(block.x.key)
    series = (rows[block.series].map(_plain) if block.series else pd.Series("", rows.index)).astype(str)
    if not block.lines and series.nunique() > len(_SERIES):
        series = series.where(series.isin(series.value_counts().index[: len(_SERIES) - 1]), "(others)")
    traces = [_series(block, str(name), members) for name, members in rows.groupby(series)]
    xs, ys = (rows[column.key].astype(float).tolist() for column in (block.x, block.y))
    if block.diagonal and xs:
        xs = ys = [min(xs + ys), max(xs + ys)]
        line = {"color": _GREY, "dash": "dash", "width": 1}
        traces.append({"x": xs, "y": ys, "mode": "lines", "line": line, "showlegend": False, "hoverinfo": "skip"})
    layout = {"xaxis": _log_axis(block.x, xs), "yaxis": _log_axis(block.y, ys), "showlegend": bool(block.series)}
    note = left_out(len(rows), len(drawable), "points, evenly picked")
    if unplaced := len(block.rows) - len(drawable):
        note += f"Not drawn: {counted(unplaced, 'point')} with no value above zero. "
    return _figure(traces, 420, layout, note)._replace(narrow=True)


def _series(block: Plot, name: str, rows: pd.DataFrame) -> dict[str, Any]:
    def hover(row: dict[Any, Any]) -> str:
        figures = (f"{_plain(axis.label)}: {format_value(axis.key, row[axis.key])}" for axis in (block.x, block.y))
        return "<br>".join([f"<b>{_plain(row[block.label], 100) if block.label else name}</b>", *figures])

    return {
        "name": name,
        "x": rows[block.x.key].tolist(),
        "y": rows[block.y.key].tolist(),
        "mode": "lines+markers" if block.lines else "markers",
        "marker": {"size": 7, "opacity": 0.8},
        "hovertext": [hover(row) for row in rows.to_dict("records")],
        "hoverinfo": "text",
    }


def trend(block: Trend, most: int) -> Widget:
    rows = block.rows.tail(most)
    values = rows[[line.key for line in block.lines]].astype(float)
    scale, suffix = _scale(block.lines[0].key, np.nan_to_num(values).max())
    about = [
        "<br>".join(filter(None, (_plain(label, 120) for label in row))) for row in rows[list(block.labels)].values
    ]
    traces = [
        {
            "name": _plain(line.label),
            "y": (values[line.key] / scale).tolist(),
            "mode": "lines+markers",
            "hovertext": [
                f"<b>{format_value(line.key, value)}</b><br>{text}"
                for value, text in zip(values[line.key], about, strict=True)
            ],
            "hoverinfo": "text",
        }
        for line in block.lines
    ]
    ticks = list(range(0, len(rows), math.ceil(len(rows) / _MOST_TICKS)))
    texts = [_plain(label) for label in rows[block.labels[0]].iloc[ticks]]
    layout = {
        "xaxis": _axis(tickvals=ticks, ticktext=texts, showgrid=False),
        "yaxis": _axis(ticksuffix=suffix, rangemode="tozero"),
        "showlegend": len(traces) > 1,
    }
    return _figure(traces, 260, layout, left_out(len(rows), len(block.rows), "points, the latest"))


def _log_axis(column: Column, values: Sequence[float]) -> dict[str, Any]:
    low, high = min(values, default=1), max(values, default=1)
    if unit_of(column.key) == "bytes":
        ticks = [2.0**power for power in range(0, 60, 1 if high < low * 256 else 2 if high < low * 2**20 else 5)]
    else:
        steps = (1,) if high > low * 1000 else (1, 2, 5) if high > low * 4 else (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
        powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 1)
        ticks = [step * 10.0**power for power in powers for step in steps]
    texts = [re.sub(r"\.0+(?!\d)", "", format_value(column.key, tick)) for tick in ticks]
    return _axis(column.label, type="log", tickvals=ticks, ticktext=texts)


def _lines_axis(labels: Sequence[Any]) -> dict[str, Any]:
    texts = [_plain(label, keep_end=True) for label in labels]
    return _axis(tickvals=list(range(len(labels))), ticktext=texts, range=[len(labels) - 0.5, -0.5], showgrid=False)


def _axis(title: str = "", **settings: Any) -> dict[str, Any]:
    shared = {"automargin": True, "gridcolor": _GRID, "zeroline": False, "ticklabelstandoff": 6}
    return shared | {"title": {"text": _plain(title), "standoff": 10}} | settings


def _scale(key: str, largest: float) -> tuple[float, str]:
    """What to divide a column by for display, and the unit that then follows it."""
    if unit_of(key) == "ns":
        return next(
            unit for unit in ((1e9, " s"), (1e6, " ms"), (1e3, " us"), (1, " ns")) if max(largest, 1) >= unit[0]
        )
    return {"percent": (0.01, "%"), "ratio": (1, "x"), "bytes": (2**20, " MiB")}.get(unit_of(key), (1, ""))


def _plain(value: object, longest: int = 56, *, keep_end: bool = False) -> str:
    """Plotly reads some HTML in its labels, so names are escaped."""
    text = "" if is_missing(value) else printable(str(value))
    return html.escape(shortened(text, longest, keep_end=keep_end), quote=False)


def _margin(**sides: int) -> dict[str, int]:
    return {"l": 10, "r": 10, "t": 10, "b": 30} | sides


def _figure(
    traces: list[dict[str, Any]], height: int, layout: dict[str, Any], note: str = "", hint: str = ""
) -> Widget:
    shared = {
        "height": height,
        "margin": _margin(),
        "font": {"family": "-apple-system, Segoe UI, Helvetica, Arial, sans-serif", "size": 12, "color": _INK},
        "colorway": _SERIES,
        "showlegend": False,
        "hovermode": "closest",
    }
    return Widget("chart", {"data": traces, "layout": shared | layout}, note, hint)
