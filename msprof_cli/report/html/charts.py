"""Chart blocks as data for charts.js: which marks fit on the page, their values, and their texts."""

import math
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.report.blocks import Curve, HeatMap, Icicle, Lanes, Plot, Trend, Waterfall
from msprof_cli.report.formatting import format_value, records
from msprof_cli.report.html.grids import Widget, heaviest_branches, known_names, left_out, shown_name
from msprof_cli.schema import unit_of
from msprof_cli.words import counted, duration

_SERIES_COLOURS = 10  # The page's palette has no more.
_FEW_COLUMNS = 16  # These can be read without zooming.
_MARKS_A_LINE = 32  # Of the marks that a chart may have, each lane or column gets room for at least this many.
# Beside the whole step, changes of less than this share would be slivers. They are then drawn by themselves.
_SLIVER_SHARE = 0.25
_PALEST_BOX, _SHADE_RANGE = 0.1, 0.7  # Text stays legible on every box.
_PALE_SHARE = 0.8  # On a scale that spans the values alone, noise would look like a slow rank.
_LANE_MARGIN, _SIDE_STEP = 0.4, 0.08  # In positions. An event that steps aside stays nearest to its own position.
_PLOT_PX, _TREND_PX, _CURVE_PX = 420, 240, 280
_DRAG = "Drag to zoom."


def waterfall(block: Waterfall, most: int) -> Widget:
    parts = list(block.parts)
    if len(parts) > most:
        rest = parts[most - 1 :]
        parts[most - 1 :] = [(f"{len(rest):,} more", sum(ns for _, ns in rest))]
    (first, before), (last, after) = block.start, block.end
    levels = np.cumsum([before, *(ns for _, ns in parts)], dtype=float)
    is_slight = 0 < np.ptp([*levels, after]) < _SLIVER_SHARE * min(*levels, after)
    zero = before if is_slight else 0
    bars = [_change(level - zero, ns) for level, (_, ns) in zip(levels[:-1], parts, strict=True)]
    names = [name for name, _ in parts]
    hint = block.hint
    if is_slight:
        bars, names = [*bars, _change(0, after - before) | {"tone": "plain"}], [*names, "in all"]
        hint = f"The bars show only the change, from {duration(before)} to {duration(after)}. {hint}"
    else:
        start, end = ({"from": 0, "to": ns, "text": duration(ns), "tone": "plain"} for ns in (before, after))
        bars, names = [start, *bars, end], [first, *names, last]
    edges = [bar[edge] for bar in bars for edge in ("from", "to")]
    x, y = {"unit": "ns", "range": [min(edges), max(edges)]}, {"names": [shown_name(name) for name in names]}
    return Widget("chart", {"kind": "bars", "bars": bars, "x": x, "y": y}, hint=hint.strip(), narrow=True)


def _change(level: float, ns: float) -> dict[str, Any]:
    return {"from": level, "to": level + ns, "text": duration(ns, signed=True), "tone": "bad" if ns > 0 else "good"}


def icicle(block: Icicle, most: int) -> Widget:
    rows = heaviest_branches(block.rows, block.rows["size_ns"].astype(float).fillna(0), most)
    sizes = rows["size_ns"].astype(float).fillna(0)
    signed = "diff_ns" in rows
    if signed:
        diffs = rows["diff_ns"].astype(float).fillna(0)
        texts = diffs.map(lambda ns: duration(ns, signed=True))
        tips = _texts_of(rows, "baseline_ns") + " to " + _texts_of(rows, "candidate_ns") + " (" + texts + ")"
        # The root holds every difference, so a linear scale would leave the leaves pale.
        shades: Any = np.sign(diffs) * np.sqrt(diffs.abs() / (diffs.abs().max() or 1))
    else:
        texts = tips = sizes.map(duration)
        shades = _PALEST_BOX + _SHADE_RANGE * sizes / (sizes.max() or 1)
    if "includes" in rows:
        texts, tips = ((column + " " + rows["includes"]).str.strip() for column in (texts, tips))
    boxes = rows[["depth"]].assign(name=rows["name"].map(shown_name), size=sizes, text=texts, tip=tips, shade=shades)
    if "known_as" in rows:
        boxes["label"] = [names[0] for names in known_names(rows)]
    total = block.rows.loc[block.rows["depth"] == 0, "diff_ns" if signed else "size_ns"].sum()
    whole = f"All modules ({duration(total, signed=signed)})"
    note = left_out(len(rows), len(block.rows), "modules, the largest")
    colours = "Plain red is slower, and striped green faster. " if signed else ""
    hint = f"Height is time, children included. {colours}Click a box to zoom in, or a last box for its kernels."
    return Widget("chart", {"kind": "icicle", "boxes": records(boxes), "whole": whole, "signed": signed}, note, hint)


def heat_map(block: HeatMap, most: int) -> Widget:
    key, signed = block.value.key, block.value.signed
    centre = 1 if unit_of(key) == "ratio" else 0
    values = block.rows[key].astype(float).replace([np.inf, -np.inf], np.nan).to_numpy()
    x, x_names, x_note = _strongest(block.rows[block.x.key], values - centre, most // _MARKS_A_LINE, "columns")
    y, y_names, y_note = _strongest(block.rows[block.y.key], values - centre, most // len(x_names), "rows")
    kept = (x >= 0) & (y >= 0)
    cells = np.full((len(y_names), len(x_names)), np.nan)
    cells[y[kept], x[kept]] = values[kept]
    two_sided = signed or centre == 1
    high = np.nanmax(cells, initial=centre)
    low = np.nanmin(cells, initial=centre if two_sided else _PALE_SHARE * high)
    palest = centre if two_sided else low
    reach = max(high - palest, palest - low) or 1
    ends = [{"text": format_value(key, end, signed=signed), "shade": (end - palest) / reach} for end in (low, high)]
    data = {
        "kind": "cells",
        "shades": ((cells - palest) / reach).round(2),
        "texts": [[format_value(key, cell, signed=signed) for cell in line] for line in cells.tolist()],
        "signed": two_sided,
        "colourKey": {"title": shown_name(block.value.label), "ends": ends},
        "x": {"title": shown_name(block.x.label), "names": x_names},
        "y": {"title": shown_name(block.y.label), "names": y_names},
    }
    return Widget("chart", data, x_note + y_note, _DRAG if len(x_names) > _FEW_COLUMNS else "")


def _strongest(labels: "pd.Series[Any]", values: Any, most: int, what: str) -> tuple[Any, list[str], str]:
    """Each row's place (or -1) among the `most` labels with the largest values, those labels in order, and a note."""
    codes, names = pd.factorize(labels, sort=labels.dtype.kind in "iuf", use_na_sentinel=False)
    strengths = pd.Series(np.abs(values)).fillna(0).groupby(codes).max()
    kept = strengths.nlargest(max(most, 1)).index.sort_values()
    note = left_out(len(kept), len(names), f"{what}, those that stand out")
    return kept.get_indexer(pd.Index(codes)), [shown_name(name) for name in names[kept]], note


def lanes(block: Lanes, most: int) -> Widget:
    rows = block.rows.reset_index(drop=True)
    faulty = (rows["tone"] == "bad").to_numpy(dtype=float, na_value=0)
    places, names, note = _strongest(rows["lane"], faulty, most // _MARKS_A_LINE, "lanes")
    in_lanes = rows.assign(y=places, faulty=faulty)[places >= 0]
    rows = in_lanes.nlargest(most, "faulty").sort_values(["y", "position"])
    labels = rows["label"].astype(object).map(shown_name)
    # Partners that made the same call share one label.
    is_named = ~rows.duplicated(["link", "label"]) | rows["link"].isna() | (rows["faulty"] > 0)
    awaited = rows.get("awaits", [[]] * len(rows))
    dots = rows[["y", "tone", "link"]].assign(
        awaits=[[names.index(lane) for lane in others if lane in names] for others in awaited],
        x=rows["position"] + _side_steps(rows),
        label=labels.where(is_named, ""),
        tip=labels + "\n" + rows["detail"].astype(object).map(shown_name),
    )
    has_arcs = any(dots["awaits"])
    x = {
        "range": [rows["position"].min() - (1 if has_arcs else _LANE_MARGIN), rows["position"].max() + 1],
        "hidden": True,
    }
    note += left_out(len(rows), len(in_lanes), "events on those lanes")
    hint = "In order from left to right. A line joins partners."
    if has_arcs:
        hint += " A dashed one leads from a call that waits to the rank that it waits for."
    legend = {tone: shown_name(words) for tone, words in block.legend.items() if tone in set(dots["tone"])}
    data = {"kind": "lanes", "dots": records(dots), "legend": legend, "x": x, "y": {"names": names}}
    return Widget("chart", data, note, hint)


def _side_steps(rows: pd.DataFrame) -> "pd.Series[float]":
    """How far right each event moves, so that links that cross the same lanes do not look like one."""
    steps = pd.Series(0.0, rows.index)
    for _, column in rows.groupby("position"):
        ends: list[int] = []  # The last lane taken in each track.
        for _, linked in column.groupby("link", sort=False, dropna=False, observed=True):
            track = next((n for n, end in enumerate(ends) if end < linked["y"].min()), len(ends))
            ends[track : track + 1] = [linked["y"].max()]
            steps[linked.index] = track
        steps[column.index] *= min(_SIDE_STEP, _LANE_MARGIN / len(ends))
    return steps


def plot(block: Plot, most: int) -> Widget:
    points = block.rows[[block.x.key, block.y.key]].astype(float).to_numpy()
    drawable = block.rows[(np.isfinite(points) & (points > 0)).all(axis=1)]
    rows = drawable.iloc[:: math.ceil(len(drawable) / most) or 1].sort_values(block.x.key)
    names = rows[block.series].astype(object).map(shown_name) if block.series else pd.Series("", rows.index)
    series = names
    if not block.lines and names.nunique() > _SERIES_COLOURS:
        commonest = names.value_counts().index[: _SERIES_COLOURS - 1]
        series = names.where(names.isin(commonest), "(others)")
    tips = rows[block.label].astype(object).map(shown_name) if block.label else names
    for column in (block.x, block.y):
        tips = tips.astype(object) + f"\n{shown_name(column.label)}: " + _texts_of(rows, column.key)
    dots = pd.DataFrame({"x": rows[block.x.key], "y": rows[block.y.key], "series": series, "tip": tips})
    x, y = ({"title": shown_name(axis.label), "unit": unit_of(axis.key), "log": True} for axis in (block.x, block.y))
    data = {"kind": "points", "dots": records(dots), "series": sorted(set(series)), "x": x, "y": y, "height": _PLOT_PX}
    data |= {"joined": block.lines, "diagonal": block.diagonal, "legend": bool(block.series)}
    data["bounds"] = [{"name": shown_name(name), "points": points} for name, points in block.bounds.items()]
    note = left_out(len(rows), len(drawable), "points, evenly picked")
    if unplaced := len(block.rows) - len(drawable):
        note += f"Not drawn: {counted(unplaced, 'point')} with no value above zero. "
    return Widget("chart", data, note, _DRAG, narrow=True)


def trend(block: Trend, most: int) -> Widget:
    rows = block.rows.tail(most)
    about = ["\n".join(map(shown_name, row)) for row in rows[list(block.labels)].to_numpy()]
    dots = []
    for line in block.lines:
        for place, value in enumerate(rows[line.key].astype(float)):
            tip = f"{format_value(line.key, value)}\n{about[place]}"
            dots.append({"x": place, "y": value, "series": shown_name(line.label), "tip": tip})
    x = {"names": [shown_name(name) for name in rows[block.labels[0]]]}
    y = {"unit": unit_of(block.lines[0].key), "fromZero": True}
    series = [shown_name(line.label) for line in block.lines]
    data = {"kind": "points", "dots": dots, "series": series, "x": x, "y": y, "height": _TREND_PX}
    data |= {"joined": True, "legend": len(series) > 1}
    return Widget("chart", data, left_out(len(rows), len(block.rows), "points, the latest"))


def curve(block: Curve, most: int) -> Widget:
    rows = block.rows.reset_index(drop=True)
    # Of each run of rows the highest is kept, so that thinning loses no peak.
    run = rows.index // (math.ceil(len(rows) / most) or 1)
    rows = rows.loc[rows[block.lines[0].key].astype(float).fillna(0).groupby(run).idxmax()]
    dots = [
        {"x": x, "y": y, "series": line.label, "tip": f"{format_value(line.key, y)}\n{format_value(block.x.key, x)}"}
        for line in block.lines
        for x, y in rows[[block.x.key, line.key]].astype(float).to_numpy().tolist()
    ]
    x, y = {"title": block.x.label, "unit": unit_of(block.x.key)}, {"unit": unit_of(block.lines[0].key)}
    data = {"kind": "points", "dots": dots, "series": [line.label for line in block.lines], "height": _CURVE_PX}
    data |= {"x": x, "y": y | {"fromZero": True}, "joined": True, "legend": True, "bare": True}
    data |= {"marks": [[float(at), text] for at, text in block.marks[:most]], "peak": block.peak}
    return Widget("chart", data, "", _DRAG)


def _texts_of(rows: pd.DataFrame, key: str) -> "pd.Series[Any]":
    return pd.Series([format_value(key, value) for value in rows[key].tolist()], rows.index, dtype=object)
