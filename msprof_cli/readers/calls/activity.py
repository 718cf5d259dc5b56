"""What a rank was doing during some spans of time."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.readers.calls.kernels import traces_in
from msprof_cli.readers.calls.kineto import PYTHON_CALL, spans_in
from msprof_cli.readers.calls.values import frame_text
from msprof_cli.readers.chrome import ChromeTrace
from msprof_cli.trace.categories import function_name, is_communication
from msprof_cli.trace.model import Ints, Kind

_HOST_CATEGORIES = ("python_function", "user_annotation", "cpu_op", "operator")
_NOT_AN_ACTIVITY = re.compile(r"ProfilerStep#|gloo:|nccl:")


class Activity(NamedTuple):
    """Nanoseconds by name. A host range's time includes that of the ranges inside it."""

    host: dict[str, int]
    device: dict[str, int]


def read_activity(path: Path, process: int | None, starts: Ints, ends: Ints, *, is_kineto: bool) -> Activity:
    """`starts` and `ends` are sorted spans that do not overlap."""
    if is_kineto:
        spans = list(spans_in(ChromeTrace(path)))
        host = [(_readable(span.name), span.start, span.end) for span in spans if span.category in _HOST_CATEGORIES]
        device = [
            (function_name(span.name), span.start, span.end)
            for span in spans
            if span.category == "kernel" and not is_communication(span.name)
        ]
        tables = [pd.DataFrame(rows, columns=["name", "start", "end"]) for rows in (host, device)]
    else:
        trace = next(trace for trace in traces_in(path) if process in (None, trace.place))
        tables = [trace.ranges.rename(columns={"label": "name"}), trace.work[trace.work["kind"] != Kind.COMM]]
    return Activity(*(_time_by_name(table, starts, ends) for table in tables))


def _readable(name: str) -> str:
    found = PYTHON_CALL.fullmatch(name)
    return (found and frame_text(found[1], int(found[2]), found[3])) or re.sub(r" (of \S+ object )?at 0x\w+", "", name)


def _covered_by(times: Sequence[int] | Ints, starts: Ints, ends: Ints) -> Ints:
    """How much of the spans lies before each time."""
    begun = np.searchsorted(starts, times, side="right")
    overhang = np.maximum(np.append(0, ends)[begun] - np.asarray(times), 0) * (begun > 0)
    covered: Ints = np.append(0, np.cumsum(ends - starts))[begun] - overhang
    return covered


def _time_by_name(table: pd.DataFrame, starts: Ints, ends: Ints) -> dict[str, int]:
    inside = _covered_by(table["end"].to_numpy(np.int64), starts, ends)
    inside -= _covered_by(table["start"].to_numpy(np.int64), starts, ends)
    totals = pd.Series(inside.clip(0)).groupby(table["name"].to_numpy()).sum()
    return {str(name): int(time) for name, time in totals.items() if time and not _NOT_AN_ACTIVITY.match(str(name))}
