"""Spans as the events of a Chrome trace. Each rank of each side is a process, and its tracks are threads."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.catalogue import cause_name
from msprof_cli.profile.spans import Spans
from msprof_cli.trace.kernels.names import short_name

Event = dict[str, Any]
_FIRST_STREAM_TRACK = 4


def rank_events(process: int, title: str, spans: Spans, kinds: Mapping[int, str], structure: str) -> Iterator[Event]:
    yield from _named(process, None, title)
    for track, name in enumerate(("Steps", f"Modules ({structure})", "Idle"), 1):
        yield from _named(process, track, name)
    steps = spans.steps.assign(name=[f"Step {step} ({kinds.get(step, '')})" for step in spans.steps["step"]])
    yield from _complete(process, steps.assign(track=1, cat="step"), ["step"])
    # A viewer nests spans that start together in the order in which they come.
    modules = spans.modules.sort_values(["start", "depth"])
    modules = modules.assign(name=modules["name"] + np.where(modules["phase"] == "backward", " (bwd)", ""))
    yield from _complete(process, modules.assign(track=2, cat="module"), ["path", "phase"])
    gaps = spans.gaps.assign(name=spans.gaps["cause"].map(cause_name))
    yield from _complete(process, gaps.assign(track=3, cat="gap"), ["cause"])

    work = spans.work.assign(kernel=spans.work["name"], lane=_lanes(spans.work))
    work = work.assign(name=work["kernel"].map(short_name), cat=np.where(work["kind"] == "copy", "copy", "kernel"))
    is_shared = work["device"].nunique() > 1
    for track, (_, rows) in enumerate(work.groupby(["device", "stream", "lane"]), _FIRST_STREAM_TRACK):
        device, stream, lane = rows[["device", "stream", "lane"]].iloc[0]
        name = f"Stream {stream}" if stream >= 0 else "Communication" if {*rows["kind"]} == {"comm"} else "Kernels"
        yield from _named(process, track, f"Device {device}, " * is_shared + name + f" (overlap {lane})" * bool(lane))
        yield from _complete(process, rows.assign(track=track), ["kernel", "category", "path", "op", "shape", "step"])


def _lanes(work: pd.DataFrame) -> list[int]:
    """Viewers drop a span that overlaps another on its track, so such work gets a track of its own."""
    ends: dict[tuple[int, int], list[int]] = {}
    lanes = []
    for device, stream, start, end in work[["device", "stream", "start", "end"]].to_numpy().tolist():
        own = ends.setdefault((device, stream), [])
        lanes.append(lane := next((lane for lane, last in enumerate(own) if last <= start), len(own)))
        own[lane : lane + 1] = [end]
    return lanes


def _named(process: int, track: int | None, name: str) -> Iterator[Event]:
    what, place = (
        ("process", {"pid": process, "tid": 0}) if track is None else ("thread", {"pid": process, "tid": track})
    )
    yield {"ph": "M", "name": f"{what}_name", **place, "args": {"name": name}}
    yield {"ph": "M", "name": f"{what}_sort_index", **place, "args": {"sort_index": track or process}}


def _complete(process: int, rows: pd.DataFrame, arguments: list[str]) -> Iterator[Event]:
    for row in rows.to_dict("records"):
        times = {"ts": row["start"] / 1000, "dur": (row["end"] - row["start"]) / 1000}
        known = {name: row[name] for name in arguments if pd.notna(row[name])}
        yield {
            "ph": "X",
            "cat": row["cat"],
            "name": row["name"],
            "pid": process,
            "tid": row["track"],
            **times,
            "args": known,
        }
