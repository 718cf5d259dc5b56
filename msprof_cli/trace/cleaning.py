"""Leaving out the rows of a trace that cannot be right, and saying how many there were."""

from dataclasses import replace

import numpy as np
import pandas as pd

from msprof_cli.arrays import blocks, codes_of, names, rows_where, subset, texts_of
from msprof_cli.notices import counted_notices
from msprof_cli.trace.model import WORK_COLUMNS, Kind, Mask, Trace, columns_of, table
from msprof_cli.trace.stacking import concat
from msprof_cli.trace.times import NO_TIME

UNNAMED = "(unnamed)"
_LATEST = 2**62
# Over three days. Bounding durations also keeps their sums within 64 bits.
_LONGEST_NS = 2**48


def cleaned(trace: Trace) -> Trace:
    if trace.work.empty and trace.ranges.empty:
        return trace
    work, ranges = trace.work, trace.ranges
    # Kineto stamps work that it failed to time with zeros.
    timed = _has_sound_times(work) & ((work["start"] != 0) | (work["end"] != 0)).to_numpy()
    untimed = subset(work, ~timed & (work["kind"] != Kind.COPY).to_numpy())
    lost = concat([trace.lost, _placing(untimed)]) if len(untimed) else trace.lost
    work = subset(work, timed)
    doubled = _doubled(work)
    work = subset(work, ~doubled)
    nameless = codes_of(work["name"]) < 0
    if nameless.any():
        texts = texts_of(work["name"])
        work = work.assign(name=names([*texts, UNNAMED], np.where(nameless, len(texts), codes_of(work["name"]))))

    unclosed = (ranges["end"] == NO_TIME).to_numpy() & (ranges["start"] != NO_TIME).to_numpy()
    unclosed_end = NO_TIME
    if unclosed.any():
        unclosed_end = max(work["end"].to_numpy().max(initial=NO_TIME), ranges["start"].max()) + 1
        ranges = ranges.assign(end=np.where(unclosed, unclosed_end, ranges["end"]))
    sound = _has_sound_times(ranges) & (ranges["thread"] >= 0).to_numpy() & (codes_of(ranges["label"]) >= 0)

    notices = counted_notices(
        untimed_work=(~timed).sum(),
        doubled_work=doubled.sum(),
        nameless_work=nameless.sum(),
        unclosed_ranges=unclosed.sum(),
        unsound_ranges=(~sound).sum(),
    )
    return replace(
        trace,
        work=work,
        lost=lost,
        ranges=subset(ranges, sound),
        syncs=subset(trace.syncs, _has_sound_times(trace.syncs)),
        stalls=subset(trace.stalls, _has_sound_times(trace.stalls)),
        frames=subset(trace.frames, _has_sound_times(trace.frames)),
        notices=trace.notices + notices,
        unclosed_end=unclosed_end,
    )


def _placing(untimed: pd.DataFrame) -> pd.DataFrame:
    start = np.where(untimed["start"] > 0, untimed["start"], NO_TIME)
    return table(WORK_COLUMNS, start=start, end=start, **columns_of(untimed, "launch", "step", "early"))


def _doubled(work: pd.DataFrame) -> Mask:
    """Rows that repeat an earlier one, as when a file was exported twice into one place."""
    start, doubled = work["start"].to_numpy(), np.zeros(len(work), np.bool_)
    ordered = np.sort(start)
    shared = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(shared):
        rows = rows_where(np.isin(start, shared) & (work["end"].to_numpy() > start))
        doubled[rows] = work[["start", "end", "name", "device", "stream", "launch"]].iloc[rows].duplicated()
    return doubled


def _has_sound_times(rows: pd.DataFrame) -> Mask:
    start, end = rows["start"].to_numpy(), rows["end"].to_numpy()
    sound = np.empty(len(start), np.bool_)
    for block in blocks(len(start)):
        length = end[block] - start[block]
        sound[block] = (start[block] > NO_TIME) & (end[block] < _LATEST) & (start[block] <= end[block])
        sound[block] &= length < _LONGEST_NS
    return sound
