"""Spans as the events of a Chrome trace. Each rank of each side is a process, and its tracks are threads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.catalogue import cause_name
from msprof_cli.profile.spans import Spans
from msprof_cli.trace.kernels.names import short_name

from ..describe import path_names

Event = dict[str, Any]
_STEP_TRACK, _MODULE_TRACK, _IDLE_TRACK, _PATH_TRACK, _FIRST_STREAM_TRACK = range(1, 6)


def rank_events(process: int, title: str, spans: Spans, kinds: Mapping[int, str], structure: str) -> Iterator[Event]:
    yield from _name_events(process, None, title)
    yield from _name_events(process, _STEP_TRACK, "Steps")
    yield from _name_events(process, _MODULE_TRACK, f"Modules ({structure})")
    yield from _name_events(process, _IDLE_TRACK, "Idle")
    steps = spans.steps.assign(name=[f"Step {step} ({kinds.get(step, '')})" for step in spans.steps["step"]])
    yield from _span_events(process, _STEP_TRACK, steps.assign(cat="step"), ["step"])
    # A viewer nests spans that start together in the order in which they come.
    modules = spans.modules.sort_values(["start", "depth"])
    modules = modules.assign(name=modules["name"] + np.where(modules["phase"] == "backward", " (bwd)", ""))
    yield from _span_events(process, _MODULE_TRACK, modules.assign(cat="module"), ["path", "phase"])
    gaps = spans.gaps.assign(name=spans.gaps["cause"].map(cause_name))
    yield from _span_events(process, _IDLE_TRACK, gaps.assign(cat="gap"), ["cause"])
    if spans.path is not None:
        yield from _name_events(process, _PATH_TRACK, "Critical path")
        path = spans.path.assign(name=path_names(spans.path), cat="critical_path")
        yield from _span_events(process, _PATH_TRACK, path, ["rank", "path", "phase", "cause"])

    work = spans.work.assign(kernel=spans.work["name"], lane=_lanes(spans.work))
    work = work.assign(name=work["kernel"].map(short_name), cat=np.where(work["kind"] == "copy", "copy", "kernel"))
    has_several_devices = work["device"].nunique() > 1
    for track, (_, rows) in enumerate(work.groupby(["device", "stream", "lane"]), _FIRST_STREAM_TRACK):
        yield from _name_events(process, track, _stream_title(rows, with_device=has_several_devices))
        yield from _span_events(process, track, rows, ["kernel", "category", "path", "op", "shape", "step"])


def _stream_title(work: pd.DataFrame, *, with_device: bool) -> str:
    device, stream, lane = work[["device", "stream", "lane"]].iloc[0]
    title = f"Stream {stream}"
    if stream < 0:
        title = "Communication" if set(work["kind"]) == {"comm"} else "Kernels"
    if with_device:
        title = f"Device {device}, {title}"
    return f"{title} (overlap {lane})" if lane else title


def _lanes(work: pd.DataFrame) -> list[int]:
    """Viewers drop a span that overlaps another on its track, so such work gets a track of its own."""
    ends_by_stream: dict[tuple[int, int], list[int]] = defaultdict(list)
    lanes = []
    for device, stream, start, end in work[["device", "stream", "start", "end"]].to_numpy().tolist():
        lane_ends = ends_by_stream[device, stream]
        free_lane = next((lane for lane, last in enumerate(lane_ends) if last <= start), len(lane_ends))
        lane_ends[free_lane : free_lane + 1] = [end]
        lanes.append(free_lane)
    return lanes


def _name_events(process: int, track: int | None, name: str) -> Iterator[Event]:
    what = "process" if track is None else "thread"
    place = {"pid": process, "tid": track or 0}
    yield {"ph": "M", "name": f"{what}_name", **place, "args": {"name": name}}
    yield {"ph": "M", "name": f"{what}_sort_index", **place, "args": {"sort_index": track or process}}


def _span_events(process: int, track: int, rows: pd.DataFrame, arguments: list[str]) -> Iterator[Event]:
    for row in rows.to_dict("records"):
        event = {"ph": "X", "cat": row["cat"], "name": row["name"], "pid": process, "tid": track}
        event |= {"ts": row["start"] / 1000, "dur": (row["end"] - row["start"]) / 1000}
        yield event | {"args": {name: row[name] for name in arguments if pd.notna(row[name])}}
