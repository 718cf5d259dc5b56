"""What can keep a host thread from launching work, known by the name of its call or range."""

import re
from enum import IntEnum
from functools import lru_cache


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
