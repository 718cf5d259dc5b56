"""Leaving out the rows of a trace that cannot be right, and saying how many there were."""

import numpy as np
import pandas as pd

from msprof_cli.trace.arrays import codes_of, names, subset, texts_of
from msprof_cli.trace.model import NO_TIME, Mask, Trace

UNNAMED = "(unnamed)"
_LATEST = 2**62
# Over three days. Bounding durations also keeps their sums within 64 bits.
_LONGEST_NS = 2**48


def cleaned(trace: Trace) -> Trace:
    """The same object, so that its reader does not keep the earlier tables alive."""
    work, ranges, warnings = trace.work, trace.ranges, list(trace.warnings)

    def note(count: int, what: str) -> None:
        if count:
            warnings.append(f"{what}: {count:,}.")

    # Kineto stamps work that it failed to time with zeros.
    sound = _has_sound_times(work) & ((work["start"] != 0) | (work["end"] != 0)).to_numpy()
    note(int((~sound).sum()), "Device rows left out for a missing time or a negative duration")
    work = subset(work, sound)

    nameless = codes_of(work["name"]) < 0
    note(int(nameless.sum()), f"Device rows with no name, counted as {UNNAMED}")
    if nameless.any():
        texts = texts_of(work["name"])
        work = work.assign(name=names([*texts, UNNAMED], np.where(nameless, len(texts), codes_of(work["name"]))))

    unclosed = (ranges["end"] == NO_TIME).to_numpy() & (ranges["start"] != NO_TIME).to_numpy()
    note(int(unclosed.sum()), "Ranges that were never closed, taken to last until the capture ends")
    if unclosed.any():
        trace.unclosed_end = max(work["end"].to_numpy().max(initial=NO_TIME), ranges["start"].max()) + 1
        ranges = ranges.assign(end=np.where(unclosed, trace.unclosed_end, ranges["end"]))
    sound = _has_sound_times(ranges) & (ranges["thread"] >= 0).to_numpy() & (codes_of(ranges["label"]) >= 0)
    note(int((~sound).sum()), "Host ranges left out for a missing name or time, or a negative duration")
    trace.work, trace.ranges, trace.warnings = work, subset(ranges, sound), warnings
    trace.syncs = subset(trace.syncs, _has_sound_times(trace.syncs))
    return trace


def _has_sound_times(rows: pd.DataFrame) -> Mask:
    start, end = rows["start"].to_numpy(), rows["end"].to_numpy()
    sound: Mask = (start > NO_TIME) & (end < _LATEST) & (start <= end) & (end - start < _LONGEST_NS)
    return sound
