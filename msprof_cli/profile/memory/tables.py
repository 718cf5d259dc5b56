"""One rank's memory as tables, from a profile or a snapshot."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from msprof_cli.arrays import Arrays, Ints, aggregated, maxima, rows_where, take
from msprof_cli.notices import Notice
from msprof_cli.trace.model import NEVER, MemoryCurve
from msprof_cli.trace.modules import Structure

UNKNOWN = "unknown"
BEFORE_CAPTURE = "(before the capture)"
# A page is about this many points wide for the highs, and as many for the lows.
_CURVE_STRETCHES = 200


@dataclass(frozen=True)
class RankMemory:
    facts: dict[str, int | None]
    """Its row of `ranks`."""
    at_peak: dict[Structure, Arrays]
    tables: dict[str, Arrays]
    """The rest of its tables. A number that is not known is -1."""
    notices: list[Notice]


def by_purpose(purposes: Sequence[str], sizes: Sequence[int], peak: int) -> Arrays:
    totals = Counter({UNKNOWN: peak - sum(sizes)})
    for purpose, size in zip(purposes, sizes, strict=True):
        totals[purpose] += size
    rows = dict((+totals).most_common())
    return {"purpose": np.array([*rows], object), "size_bytes": np.array([*rows.values()], np.int64)}


def with_older(blocks: Arrays, peak: int) -> Arrays:
    """By holder, the largest first. What no recorded block explains was allocated before the capture."""
    older_bytes = max(peak - blocks["size_bytes"].sum(), 0)
    older = {"path": BEFORE_CAPTURE, "phase": None, "op": None, "blocks": -1, "size_bytes": older_bytes}
    rows, _ = aggregated(blocks, ["path", "phase", "op"], {"blocks": "sum", "size_bytes": "sum"})
    rows = {name: np.append(column, np.array([older[name]], column.dtype)) for name, column in rows.items()}
    order = np.argsort(-rows["size_bytes"], kind="stable")
    return {name: column[order] for name, column in rows.items()}


def by_step(curve: MemoryCurve, step: Ints, numbers: Ints) -> Arrays:
    events = rows_where(step >= 0)
    places, row = np.unique(step[events], return_inverse=True)
    first_event = events[np.unique(row, return_index=True)[1]]
    last_event = maxima(row, events.astype(np.int64), len(places), 0)
    return {
        "step": take(numbers, places),
        "start_ns": curve.time[first_event] - curve.time[0],
        "peak_bytes": maxima(row, curve.allocated[events], len(places), -NEVER),
        "end_bytes": curve.allocated[last_event],
    }


def thin_curve(curve: MemoryCurve) -> Arrays:
    """The highest and the lowest point of each stretch of time, and the last."""
    time = curve.time - curve.time[0]
    stretch = time // (time[-1] // _CURVE_STRETCHES + 1)
    kept = [np.array([len(curve) - 1])]
    for height in (curve.allocated, -curve.allocated):
        order = np.lexsort((height, stretch))
        kept.append(order[np.unique(stretch[order], return_index=True)[1]])
    rows = np.unique(np.concatenate(kept))
    return {"time_ns": time[rows], "allocated_bytes": curve.allocated[rows], "reserved_bytes": curve.reserved[rows]}
