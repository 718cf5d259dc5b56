"""What a host thread was doing at an instant: which stall held it up, and in which op and line of code it was."""

import re
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache

import numpy as np

from msprof_cli.arrays import Ints, Mask, blocks, take
from msprof_cli.columns import Names
from msprof_cli.trace.calls import frame_text, site_text
from msprof_cli.trace.marks import RangeRoles, Role
from msprof_cli.trace.model import HostCalls, Ranges, Trace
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
"""For a stall that holds up the whole process."""

_PATTERNS = {
    Cause.GARBAGE_COLLECTION: GARBAGE_COLLECTION,
    Cause.COMPILATION: r"aclopCompile\w*|cu(Module|Library)Load\w*|hipModuleLoad\w*|Lazy Function Loading"
    r"|Runtime Triggered Module Loading|.*\(dynamo_timed\)|entire_frame_compile|_compile\.compile_inner",
    Cause.DATA_LOADER: r"enumerate\(Data(Loader|Pipe)\).*|(?i:data[ _-]?load(er|ing)?|get_batch|batch-generator)",
    Cause.ALLOCATION: r"(cuda|hip)(Malloc|Free|HostAlloc|HostMalloc|HostFree|HostRegister)\w*"
    r"|cuMem(Alloc|Free|Create|Release|Map|Unmap|SetAccess)\w*|acl(rt)?(Malloc|Free|MapMem|UnmapMem)\w*",
    Cause.PROFILER: "Activity Buffer Request|Buffer Flush",
}


@lru_cache(maxsize=1 << 14)
def stall_cause(name: str) -> Cause | None:
    return next((cause for cause, pattern in _PATTERNS.items() if re.fullmatch(pattern, name[:200])), None)


def is_stall(name: str) -> bool:
    return stall_cause(name) is not None


LONG_PAUSE_NS = 2_000_000
"""No op takes the host this long to launch, so a longer gap between launches is other work."""
_PYTHON_CALL = re.compile(r"(.*)\((\d{1,9})\): (.*)")


def user_frame(label: str) -> str | None:
    """`train.py:167 in sync_loss` for a Python call in the user's own code."""
    found = _PYTHON_CALL.fullmatch(label)
    return frame_text(found[1], int(found[2]), found[3]) if found else None


class UserCode:
    def __init__(self, frames: Ranges) -> None:
        labels = frames.label.renamed(user_frame)
        self._nest = Nest(frames, labels.codes >= 0)
        self._texts, self._codes = labels.texts, labels.codes[self._nest.rows]

    def innermost(self, thread: Ints, time: Ints) -> Names:
        return Names.of(self._texts, take(self._codes, self._nest.innermost(thread, time)))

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
        stalling = ranges[ranges.label.where(is_stall)]
        self.stalls = trace.stalls
        if len(stalling):
            as_calls = HostCalls(**stalling.columns("start", "end", "thread"), name=stalling.label)
            self.stalls = HostCalls.concat([trace.stalls, as_calls])
        start, end = ranges.start, ranges.end
        instants = np.sort(np.concatenate([self.stalls.start, trace.syncs.start]))
        instants = np.append(instants, np.iinfo(np.int64).max)
        is_kept = marks.having(Role.OP, Role.FRAMEWORK_OP, Role.NODE)
        for block in blocks(len(start)):
            following = take(instants, np.searchsorted(instants[:-1], start[block]))
            is_kept[block] &= (following < end[block]) | (end[block] - start[block] >= LONG_PAUSE_NS // 2)
        self._ranges = Ranges(**ranges.columns("start", "end", "thread", "label"))[is_kept]
        self._role = marks.role[is_kept]

    def op_at(self, thread: Ints, time: Ints) -> Names:
        """The outermost op, such as aten::item, else the innermost scope."""

        def label_at(chosen: Mask) -> Names:
            nest = Nest(self._ranges, chosen)
            return self._ranges.label[nest.rows].take(nest.innermost(thread, time))

        is_op = self._role == Role.FRAMEWORK_OP
        ops = Nest(self._ranges, is_op)
        is_outermost_op = is_op.copy()
        is_outermost_op[ops.rows[ops.parent >= 0]] = False
        return label_at(is_outermost_op).filled(label_at(~is_op))
