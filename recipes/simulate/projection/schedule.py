"""When a capture's work would run, given new durations and another host.

The work keeps its order. The host keeps its pace between launches, scaled, and waits for the device where it did.
"""

import numpy as np
import pandas as pd

from msprof_cli.arrays import Floats, Ints, Mask, rows_where
from msprof_cli.trace.host import LONG_PAUSE_NS
from msprof_cli.trace.model import NO_TIME, Kind, Trace
from msprof_cli.trace.timeline import Busy

# A launch that takes longer was held back by a full queue, which is the device's doing.
_LONGEST_LAUNCH_NS = 20_000
# A queued kernel starts about this soon after the one before it.
_LONGEST_PAUSE_NS = 2_000


class Schedule:
    def __init__(self, trace: Trace, host_ratio: float) -> None:
        work = trace.work
        self._order = order = np.argsort(work.start, kind="stable")
        start, end, kind = work.start[order], work.end[order], work.kind[order]
        launch, issued = work.launch[order], work.issued[order]
        self._first, self._measured = int(start[0]), (end - start).clip(1)
        self._is_compute = kind == Kind.COMPUTE
        self._exposed = _exposed_ns(start, end, self._is_compute)
        self._lead, self._round = _host_pace(trace, launch, issued, host_ratio)
        # With no launch record, the idle time that was measured is all that is known of the host.
        gap = np.append(0, start[1:] - np.maximum.accumulate(end)[:-1]).clip(0)
        self._pause = np.where(launch == NO_TIME, gap, gap.clip(max=_LONGEST_PAUSE_NS))

    def times(self, duration: Floats) -> tuple[Ints, Ints, Ints]:
        """Each piece of work's start, end and time of issue, from its new duration."""
        duration = duration[self._order].clip(1)
        pace = duration[self._is_compute].sum() / max(self._measured[self._is_compute].sum(), 1)
        # Compute hides as much of a transfer as it did, for as long as that compute now takes.
        hidden = (self._measured - self._exposed) * pace
        exposed = np.where(
            self._is_compute, duration * self._exposed / self._measured, np.maximum(duration - hidden, 0)
        )
        slot = exposed + self._pause
        # After each wait for the device both clocks meet, so each round can be worked out from 0.
        busy, issued = (pd.Series(values).groupby(self._round).cumsum() for values in (slot, self._lead))
        end = busy + (issued - busy + slot).clip(lower=0).groupby(self._round).cummax()
        lengths = end.groupby(self._round).max()
        offset = (lengths.cumsum() - lengths).loc[self._round].to_numpy()
        ends, issues = (self._first + (offset + times.to_numpy()).astype(np.int64) for times in (end, issued))
        begins = ends - duration.astype(np.int64)
        back = np.argsort(self._order)
        return begins[back], (begins + duration.astype(np.int64))[back], issues[back]


def _exposed_ns(start: Ints, end: Ints, is_compute: Mask) -> Ints:
    """The part of each kernel that no earlier one overlaps, and of other work that no kernel does."""
    kernels = rows_where(is_compute)
    exposed: Ints = end - start - Busy(start, end, kernels).between(start, end)
    reach = np.append(NO_TIME, np.maximum.accumulate(end[kernels]))[:-1]
    exposed[kernels] = (end[kernels] - np.maximum(start[kernels], reach)).clip(0)
    return exposed


def _host_pace(trace: Trace, launch: Ints, issued: Ints, ratio: float) -> tuple[Floats, Ints]:
    """For work in the device's order: the host's own time since the launch before, and how often it has waited."""
    latest = np.maximum.accumulate(launch)
    before = np.append(NO_TIME, latest[:-1])
    is_known = (before > NO_TIME) & (launch > NO_TIME)
    before, latest = np.where(is_known, before, 0), np.where(is_known, latest, 0)

    is_held = (issued - launch > _LONGEST_LAUNCH_NS) & (launch > NO_TIME) & (not trace.format.startswith("ascend"))
    syncs = trace.syncs
    begins = np.concatenate([syncs.start, launch[is_held] + _LONGEST_LAUNCH_NS])
    ends = np.concatenate([syncs.end, issued[is_held]])
    blocked = Busy(begins, ends, np.argsort(begins, kind="stable")).between(before, latest)
    unblocked = (latest - before - blocked).clip(0)
    # A long pause is the program's own work, such as loading data, which another chip does not change.
    scaled = np.where(unblocked < LONG_PAUSE_NS, unblocked * ratio, unblocked)
    waits = np.searchsorted(np.sort(syncs.end), np.maximum.accumulate(launch), side="right")
    return scaled, waits
