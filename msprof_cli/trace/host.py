"""What a host thread was doing at an instant: which stall held it up, and in which op and line of code it was."""

import re
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache

import numpy as np

from msprof_cli.arrays import Ints, Mask, blocks
from msprof_cli.columns import Names
from msprof_cli.trace.calls import frame_text, site_text
from msprof_cli.trace.marks import RangeRoles, Role
from msprof_cli.trace.model import NEVER, HostCalls, Ranges, Trace
from msprof_cli.trace.nesting import Nest


class Cause(IntEnum):
    """Why a device is idle. Where several hold at one instant, the first is the cause."""

    GARBAGE_COLLECTION = 0
    COMPILATION = 1
    DATA_LOADER = 2
    ALLOCATION = 3
    PROFILER = 4
    BLOCKING_CALL = 5
    TASK_QUEUE = 6
    HOST_WORK = 7
    LAUNCH_BOUND = 8
    BETWEEN_KERNELS = 9
    UNKNOWN = 10

    @property
    def label(self) -> str:
        return self.name.lower()


CAUSES = [cause.label for cause in Cause]
HOST_CAUSES = CAUSES[: Cause.BETWEEN_KERNELS]
GARBAGE_COLLECTION = "Python GC"
ANY_THREAD = -1
"""The thread of a stall that holds up the whole process."""
LONG_PAUSE_NS = 2_000_000
"""No op takes the host this long to launch, so a longer gap between launches is other work."""
_LONG_RANGE_NS = LONG_PAUSE_NS // 2  # A shorter range is under half of any long pause, so it cannot explain one.
_MOST_NAME_CHARS = 200  # A stall's name is short. The bound keeps a huge label from slowing the patterns.
_CACHED_NAMES = 1 << 14  # Ranks share their names. The bound keeps labels that never repeat from filling memory.
_PYTHON_CALL = re.compile(r"(.*)\((\d{1,9})\): (.*)")

_PATTERNS = {
    Cause.GARBAGE_COLLECTION: GARBAGE_COLLECTION,
    Cause.COMPILATION: r"aclopCompile\w*|cu(Module|Library)Load\w*|hipModuleLoad\w*|Lazy Function Loading"
    r"|Runtime Triggered Module Loading|.*\(dynamo_timed\)|entire_frame_compile|_compile\.compile_inner",
    Cause.DATA_LOADER: r"enumerate\(Data(Loader|Pipe)\).*|(?i:data[ _-]?load(er|ing)?|get_batch|batch-generator)",
    Cause.ALLOCATION: r"(cuda|hip)(Malloc|Free|HostAlloc|HostMalloc|HostFree|HostRegister)\w*"
    r"|cuMem(Alloc|Free|Create|Release|Map|Unmap|SetAccess)\w*|acl(rt)?(Malloc|Free|MapMem|UnmapMem)\w*",
    Cause.PROFILER: "Activity Buffer Request|Buffer Flush",
}


@lru_cache(maxsize=_CACHED_NAMES)
def stall_cause(name: str) -> Cause:
    for cause, pattern in _PATTERNS.items():
        if re.fullmatch(pattern, name[:_MOST_NAME_CHARS]):
            return cause
    return Cause.UNKNOWN


def is_stall(name: str) -> bool:
    return stall_cause(name) != Cause.UNKNOWN


def user_frame(label: str) -> str | None:
    """`train.py:167 in sync_loss` for a Python call in the user's own code."""
    match = _PYTHON_CALL.fullmatch(label)
    return frame_text(match[1], int(match[2]), match[3]) if match else None


class UserCode:
    """The Python calls of the user's own code, without those of libraries."""

    def __init__(self, frames: Ranges) -> None:
        labels = frames.label.renamed(user_frame)
        self._nest = Nest(frames, ~labels.is_null())
        self._labels = labels[self._nest.rows]

    def innermost(self, thread: Ints, time: Ints, until: Ints) -> Names:
        return self._labels.take(self._nest.innermost(thread, time, until))

    def stacks(self, thread: Ints, time: Ints) -> list[str | None]:
        return [site_text(self._outwards(frame)) for frame in self._nest.innermost(thread, time).tolist()]

    def _outwards(self, frame: int) -> Iterator[str]:
        while frame >= 0:
            yield self._labels.texts[self._labels.codes[frame]]
            frame = self._nest.parent[frame]


class HostRecord:
    """The few ranges that can explain an idle device, so that the many others need not be kept."""

    def __init__(self, trace: Trace, marks: RangeRoles) -> None:
        ranges = HostCalls(**trace.ranges.columns("start", "end", "thread"), name=trace.ranges.label)
        is_stalling = ranges.name.where(is_stall)
        self.stalls = HostCalls.concat([trace.stalls, ranges[is_stalling]]) if is_stalling.any() else trace.stalls
        # An op is kept if it is long, or if a stall or a blocking call begins in it.
        instants = np.sort(np.concatenate([self.stalls.start, trace.syncs.start, [NEVER]]))
        is_kept = marks.having(Role.OP, Role.FRAMEWORK_OP, Role.NODE)
        for block in blocks(len(ranges)):
            start, end = ranges.start[block], ranges.end[block]
            next_instant = instants[np.searchsorted(instants[:-1], start)]
            is_kept[block] &= (next_instant < end) | (end - start >= _LONG_RANGE_NS)
        self._ranges = ranges[is_kept]
        self._role = marks.role[is_kept]

    def op_at(self, thread: Ints, time: Ints, until: Ints) -> Names:
        """The outermost op, such as aten::item, else the innermost scope. It must be open from `time` to `until`."""
        is_op = self._role == Role.FRAMEWORK_OP
        ops = Nest(self._ranges, is_op)
        is_outermost = is_op.copy()
        is_outermost[ops.rows[ops.parent >= 0]] = False
        scope = self._name_at(~is_op, thread, time, until)
        return self._name_at(is_outermost, thread, time, until).filled(scope)

    def _name_at(self, chosen: Mask, thread: Ints, time: Ints, until: Ints) -> Names:
        nest = Nest(self._ranges, chosen)
        return self._ranges.name[nest.rows].take(nest.innermost(thread, time, until))
