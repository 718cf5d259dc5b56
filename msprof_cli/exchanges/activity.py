"""What a rank was doing during some spans of time."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints
from msprof_cli.columns import Names
from msprof_cli.readers.formats import ReadOptions, Source
from msprof_cli.readers.registry import read_source
from msprof_cli.trace.host import user_frame
from msprof_cli.trace.kernels.names import function_name
from msprof_cli.trace.model import Intervals, Kind, Need, Ranges

_NOT_AN_ACTIVITY = re.compile(r"ProfilerStep#|gloo:|nccl:")


class Activity(NamedTuple):
    """Nanoseconds by name. A host range's time includes that of the ranges inside it."""

    host: dict[str, int]
    device: dict[str, int]


def read_activity(source: Source, place: int, starts: Ints, ends: Ints) -> Activity:
    """`starts` and `ends` are sorted spans that do not overlap."""
    traces = read_source(source, ReadOptions(Need.FRAMES | Need.CALLS))
    trace = next(trace for trace in traces if trace.place == place)
    host = Ranges.concat([trace.ranges, trace.frames])
    device = trace.work[trace.work.kind != Kind.COMM]
    return Activity(
        _time_by_name(host, host.label.renamed(_readable), starts, ends),
        _time_by_name(device, device.name.renamed(function_name), starts, ends),
    )


def _readable(name: str) -> str:
    return user_frame(name) or re.sub(r" (of \S+ object )?at 0x\w+", "", name)


def _covered_by(times: Sequence[int] | Ints, starts: Ints, ends: Ints) -> Ints:
    """How much of the spans lies before each time."""
    begun = np.searchsorted(starts, times, side="right")
    overhang = np.maximum(np.append(0, ends)[begun] - np.asarray(times), 0) * (begun > 0)
    covered: Ints = np.append(0, np.cumsum(ends - starts))[begun] - overhang
    return covered


def _time_by_name(table: Intervals, labels: Names, starts: Ints, ends: Ints) -> dict[str, int]:
    inside = _covered_by(table.end, starts, ends)
    inside -= _covered_by(table.start, starts, ends)
    totals = pd.Series(inside.clip(0)).groupby(labels.values()).sum()
    return {str(name): int(time) for name, time in totals.items() if time and not _NOT_AN_ACTIVITY.match(str(name))}
