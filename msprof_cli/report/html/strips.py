"""Strips as data for strips.js. Spans go as columns of numbers, since there are thousands of them."""

import pandas as pd

from msprof_cli.report.blocks import Strips
from msprof_cli.report.html.grids import Widget, grid_data, left_out, shown_name
from msprof_cli.words import duration

_SPANS_A_DETAIL = 16  # A row of detail takes about as many bytes as this many spans.


def strips(block: Strips, most: int) -> Widget:
    rows = block.rows.assign(length=block.rows["end"] - block.rows["start"])
    rows["busy"] = rows.get("busy", rows["length"]).fillna(rows["length"])
    rows["line"], lines = _lines(rows)
    spans = _join_short_spans(rows, most).sort_values(["line", "start"], kind="stable")
    name, names = pd.factorize(spans["name"].astype(object).map(shown_name))
    tone, tones = pd.factorize(spans["tone"])
    details = block.details.head(most // _SPANS_A_DETAIL)
    data = {
        "kind": "strips",
        "spans": {key: spans[key].astype("int64").tolist() for key in ("line", "start", "length", "busy", "key")}
        | {"name": name.tolist(), "tone": tone.tolist()},
        "names": list(names),
        "tones": list(tones),
        "lines": lines,
        "details": grid_data(details, block.detail_columns) | {"keys": details["key"].tolist()},
        "x": {"unit": "ns", "range": [0, int(rows["end"].max())]},
        "y": {"names": [line["label"] for line in lines]},
    }
    note = left_out(len(spans), len(rows), "spans: the shortest are joined to their neighbours")
    note += left_out(len(details), len(block.details), "rows of kernels, the largest")
    hint = f"{block.hint} Drag to zoom.".strip()
    return Widget("chart", data, note, hint, more="msprof-cli timeline writes them all.")


def _lines(rows: pd.DataFrame) -> tuple["pd.Series[int]", list[dict[str, object]]]:
    """Each row's line, and the lines: a heading for each strip, and then its tracks' levels."""
    lines: list[dict[str, object]] = []
    line = pd.Series(0, rows.index)
    for number, (heading, strip) in enumerate(rows.groupby("strip", sort=False)):
        lines.append({"strip": number, "label": "", "heading": shown_name(heading)})
        for label, track in strip.groupby("track", sort=False):
            for n, (_, level) in enumerate(track.groupby("level")):
                line[level.index] = len(lines)
                total = f"{shown_name(label)}: {duration(level['busy'].sum())} in all"
                lines.append({"strip": number, "label": "" if n else shown_name(label), "total": total})
    return line, lines


def _join_short_spans(rows: pd.DataFrame, most: int) -> pd.DataFrame:
    """At most `most` spans. Short ones that start close together become one, as long as their sum."""
    spans, slots = rows, 4 * most
    while len(spans) > most and slots:
        width = rows["end"].max() / slots
        short = rows[rows["length"] < width]
        joined = short.groupby(["line", "tone", (short["start"] // width).rename("slot")]).agg(
            start=("start", "min"),
            length=("length", "sum"),
            busy=("busy", "sum"),
            name=("name", "first"),
            key=("key", "first"),
            count=("key", "size"),
        )
        is_many = joined["count"] > 1
        names = joined["name"].astype(object).mask(is_many, joined["count"].astype(str) + " short spans")
        joined = joined.assign(name=names, key=joined["key"].mask(is_many, -1)).reset_index()
        spans, slots = pd.concat([rows[rows["length"] >= width], joined]), slots // 2
    return spans.nlargest(most, "length")
