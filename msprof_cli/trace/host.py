"""Where a host thread was at an instant: in which op, and at which line of the user's code."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from msprof_cli.arrays import Names, blocks, codes_of, filled, names, renamed, subset, take, texts_of, where_text
from msprof_cli.trace.calls import frame_text, site_text
from msprof_cli.trace.marks import RangeRoles, Role
from msprof_cli.trace.model import Ints, Trace, stall_table
from msprof_cli.trace.nesting import Nest
from msprof_cli.trace.stacking import concat
from msprof_cli.trace.stalls import is_stall

LONG_PAUSE_NS = 2_000_000
"""No op takes the host this long to launch, so a longer gap between launches is other work."""
_PYTHON_CALL = re.compile(r"(.*)\((\d{1,9})\): (.*)")


def user_frame(label: str) -> str | None:
    """`train.py:167 in sync_loss` for a Python call in the user's own code."""
    found = _PYTHON_CALL.fullmatch(label)
    return frame_text(found[1], int(found[2]), found[3]) if found else None


class UserCode:
    def __init__(self, frames: pd.DataFrame) -> None:
        labels = renamed(frames["label"], user_frame)
        self._nest = Nest(frames, codes_of(labels) >= 0)
        self._texts, self._codes = texts_of(labels), codes_of(labels)[self._nest.rows]

    def innermost(self, thread: Ints, time: Ints) -> Names:
        return names(self._texts, take(self._codes, self._nest.innermost(thread, time)))

    def stacks(self, thread: Ints, time: Ints) -> list[str | None]:
        def outwards(frame: int) -> Iterator[str]:
            while frame >= 0:
                yield self._texts[self._codes[frame]]
                frame = self._nest.parent[frame]

        return [site_text(outwards(frame)) for frame in self._nest.innermost(thread, time).tolist()]


class HostRecord:
    """The few ranges that can explain an idle device, so that the many others need not be kept."""

    def __init__(self, trace: Trace, marks: RangeRoles) -> None:
        ranges = trace.ranges
        self.stalls, is_stalling = trace.stalls, where_text(ranges["label"], is_stall)
        if is_stalling.any():
            own = subset(ranges, is_stalling)
            self.stalls = concat([trace.stalls, stall_table(own.assign(name=own["label"]))])

        start, end = ranges["start"].to_numpy(), ranges["end"].to_numpy()
        instants = np.sort(np.concatenate([self.stalls["start"].to_numpy(), trace.syncs["start"].to_numpy()]))
        instants = np.append(instants, np.iinfo(np.int64).max)
        is_kept = marks.having(Role.OP, Role.FRAMEWORK_OP, Role.NODE)
        for block in blocks(len(start)):
            following = take(instants, np.searchsorted(instants[:-1], start[block]))
            is_kept[block] &= (following < end[block]) | (end[block] - start[block] >= LONG_PAUSE_NS // 2)
        self._ranges, self._role = subset(ranges[["start", "end", "thread", "label"]], is_kept), marks.role[is_kept]

    def op_at(self, thread: Ints, time: Ints) -> Names:
        """The outermost op, such as aten::item, else the innermost scope."""
        is_op = self._role == Role.FRAMEWORK_OP
        ops = Nest(self._ranges, is_op)
        is_op[ops.rows[ops.parent >= 0]] = False
        label = self._ranges["label"]
        nests = Nest(self._ranges, is_op), Nest(self._ranges, self._role != Role.FRAMEWORK_OP)
        found = (take(codes_of(label)[nest.rows], nest.innermost(thread, time)) for nest in nests)
        return filled(*(names(texts_of(label), codes) for codes in found))
