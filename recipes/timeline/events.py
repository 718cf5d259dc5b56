"""Spans as the events of a Chrome trace. Each rank of each side is a process, and its tracks are threads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.catalogue import cause_name
from msprof_cli.profile.spans import Spans
from msprof_cli.spelling import short_name
from msprof_cli.trace.host import HOST_CAUSES

from ..describe import path_names

Event = dict[str, Any]
_STEP_TRACK, _MODULE_TRACK, _IDLE_TRACK, _PATH_TRACK, _FIRST_HOST_TRACK = range(1, 6)
# The kind of work that each cause on a critical path stands for.
_WORK_CAUSES = {"compute": "compute", "copy": "copy", "transfer": "comm", "peer_wait": "comm"}


def rank_events(
    process: int, rank: int, title: str, spans: Spans, kinds: Mapping[int, str], structure: str
) -> Iterator[Event]:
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

    work = spans.work.assign(kernel=spans.work["name"], lane=_lanes(spans.work, ["device", "stream"]))
    work = work.assign(name=work["kernel"].map(short_name), cat=np.where(work["kind"] == "copy", "copy", "kernel"))
    work["host_start"] = work["start"] - work["host_lead_ns"]
    ops = _host_ops(work)
    for (track, lane), rows in ops.groupby(["track", "lane"]):
        yield from _name_events(process, track, _with_lane(f"Host thread {rows['number'].iloc[0]}", lane))
        yield from _span_events(process, track, rows, ["step"])

    work["track"] = work.groupby(["device", "stream", "lane"]).ngroup() + ops["track"].nunique() + _FIRST_HOST_TRACK
    has_several_devices = work["device"].nunique() > 1
    for track, rows in work.groupby("track"):
        yield from _name_events(process, track, _stream_title(rows, with_device=has_several_devices))
        yield from _span_events(process, track, rows, ["kernel", "category", "path", "op", "shape", "step"])
    if spans.path is not None:
        yield from _arrows(process, spans.path[spans.path["rank"] == rank], work, ops)


def _host_ops(work: pd.DataFrame) -> pd.DataFrame:
    """The ops that launched the work. A timeline starts at 0, so what the host did before that is left out."""
    ops = work[work["thread"] >= 0].drop_duplicates(["thread", "host_start"]).sort_values("host_start")
    ops = ops.assign(start=ops["host_start"].clip(lower=0), end=ops["host_start"] + ops["host_ns"])
    ops = ops[ops["end"] > 0]
    ops = ops.assign(name=ops["op"].fillna("launch"), cat="host", number=ops.groupby("thread", sort=False).ngroup() + 1)
    ops["lane"] = _lanes(ops, ["thread"])
    return ops.assign(track=ops.groupby(["number", "lane"]).ngroup() + _FIRST_HOST_TRACK)


def _arrows(process: int, path: pd.DataFrame, work: pd.DataFrame, ops: pd.DataFrame) -> Iterator[Event]:
    """From each stretch of the critical path to the next, between the ops and kernels that they pass through."""
    work = work.sort_values("start")
    stops = [stop for span in path.sort_values("start").to_dict("records") if (stop := _stop(span, work, ops))]
    for number, ((_, source), (target, _)) in enumerate(pairwise(stops)):
        if source.start < target.start:
            arrow = {"cat": "critical_path", "name": "critical path", "id": process << 32 | number, "pid": process}
            yield arrow | {"ph": "s", "tid": source.track, "ts": source.start / 1000}
            yield arrow | {"ph": "f", "bp": "e", "tid": target.track, "ts": target.start / 1000}


class _Place(NamedTuple):
    track: int
    start: int


def _stop(span: Mapping[Any, Any], work: pd.DataFrame, ops: pd.DataFrame) -> tuple[_Place, _Place] | None:
    """Where the path enters a stretch and leaves it: its first and last kernel, or the op that it leads to."""
    if span["cause"] in HOST_CAUSES:
        rows = ops.iloc[: ops["start"].searchsorted(span["end"])].tail(1)
    elif span["cause"] in _WORK_CAUSES:
        first, past = work["start"].searchsorted([span["start"], span["end"]])
        rows = work.iloc[first:past]
        rows = rows[rows["kind"] == _WORK_CAUSES[span["cause"]]]
    else:
        return None
    places = [_Place(*place) for place in rows[["track", "start"]].to_numpy().tolist()]
    return (places[0], places[-1]) if places else None


def _with_lane(title: str, lane: object) -> str:
    return f"{title} (overlap {lane})" if lane else title


def _stream_title(work: pd.DataFrame, *, with_device: bool) -> str:
    device, stream, lane = work[["device", "stream", "lane"]].iloc[0]
    title = f"Stream {stream}"
    if stream < 0:
        title = "Communication" if set(work["kind"]) == {"comm"} else "Kernels"
    if with_device:
        title = f"Device {device}, {title}"
    return _with_lane(title, lane)


def _lanes(spans: pd.DataFrame, track_keys: list[str]) -> list[int]:
    """Viewers drop a span that overlaps another on its track, so it gets a track of its own."""
    ends_by_track: dict[tuple[int, ...], list[int]] = defaultdict(list)
    lanes = []
    for *track, start, end in spans[[*track_keys, "start", "end"]].to_numpy().tolist():
        lane_ends = ends_by_track[tuple(track)]
        free_lane = next((lane for lane, last in enumerate(lane_ends) if last <= start), len(lane_ends))
        lane_ends[free_lane : free_lane + 1] = [end]
        lanes.append(free_lane)
    return lanes


def _name_events(process: int, track: Any, name: str) -> Iterator[Event]:
    what = "process" if track is None else "thread"
    place = {"pid": process, "tid": int(track or 0)}
    yield {"ph": "M", "name": f"{what}_name", **place, "args": {"name": name}}
    yield {"ph": "M", "name": f"{what}_sort_index", **place, "args": {"sort_index": int(track or process)}}


def _span_events(process: int, track: Any, rows: pd.DataFrame, arguments: list[str]) -> Iterator[Event]:
    for row in rows.to_dict("records"):
        event = {"ph": "X", "cat": row["cat"], "name": row["name"], "pid": process, "tid": int(track)}
        event |= {"ts": row["start"] / 1000, "dur": (row["end"] - row["start"]) / 1000}
        yield event | {"args": {name: row[name] for name in arguments if pd.notna(row[name])}}
