"""One rank of a capture, in the same form for every vendor: columns, integer nanoseconds, names as codes."""

from dataclasses import dataclass, field, replace
from enum import Flag, IntEnum, auto
from functools import cached_property
from pathlib import Path

import numpy as np

from msprof_cli.arrays import Ints, Mask
from msprof_cli.columns import Columns, Names, name_column, number_column
from msprof_cli.notices import Notice
from msprof_cli.trace.calls import Dump

NO_TIME = -(2**62)
NEVER = 2**62
"""Later than any time: the end of the last step, or of a block of memory that is never freed."""

UNNAMED_DOMAIN = "#"
"""It stands before the number of an NVTX domain whose name is not in the file."""
UNKNOWN_SHAPES = ""
"""The shapes of work whose op has shapes that may belong to other work."""
SUMMARY_FORMATS = ("ascend-statistics", "nsys-stats")
"""These give only each kernel's calls and total time. The order of their work is made up."""


class Kind(IntEnum):
    COMPUTE = 0
    COMM = 1
    COPY = 2


class Need(Flag):
    """What a command wants of a capture, beyond its work and ranges. A reader skips the rest."""

    NOTHING = 0
    WORK = auto()
    """The shapes, types and arguments from which a kernel's FLOPs and bytes follow."""
    SHAPES = auto()
    """The shapes of Ascend's host ops."""
    COUNTERS = auto()
    """Each kernel's blocks, and what Ascend's counters say bounds it."""
    GRAPH_IDS = auto()
    """The ids of graphs and their nodes."""
    CALLS = auto()
    """The arguments and groups of communication calls."""
    FRAMES = auto()
    """The host's Python calls."""
    MEMORY = auto()


class Origin(IntEnum):
    """How a host range was recorded. What it means (module, step, op) is decided in `marks`."""

    OP = 0
    """An operator or a `record_function` scope."""
    MODULE_CALL = 1
    """An `nn.Module:` event."""
    NVTX = 2
    MSTX = 3


class Intervals(Columns):
    start: Ints = number_column(np.int64, NO_TIME)
    end: Ints = number_column(np.int64, NO_TIME)


class HostIntervals(Intervals):
    thread: Ints = number_column(np.int32, -1)
    """A small number, which means the same thread in every table of a trace."""


class Work(Intervals):
    """Kernels, collectives and copies on the device.

    Shapes and types are written as on Ascend, with a semicolon between operands: `32,9216;4096` and `FLOAT;DT_BF16`.
    """

    kind: Ints = number_column(np.int8, Kind.COMPUTE)
    name: Names = name_column()
    op_type: Names = name_column()  # Ascend's stable name for a kernel.
    core: Names = name_column()  # The unit that ran it, such as AI_CPU.
    pipe: Names = name_column()  # The busiest pipe of that unit.
    input_dtypes: Names = name_column()
    input_shapes: Names = name_column()
    output_dtypes: Names = name_column()
    output_shapes: Names = name_column()
    group: Names = name_column()  # A collective's communicator.
    collective: Names = name_column()  # What the file says that it is. NCCL runs several through one kernel.
    device: Ints = number_column(np.int16, 0)
    stream: Ints = number_column(np.int32, -1)
    # Where and when the framework launched it, or the graph that it is part of.
    thread: Ints = number_column(np.int32, -1)
    launch: Ints = number_column(np.int64, NO_TIME)
    # Where and when a replayed kernel was launched while its graph was being captured.
    capture_thread: Ints = number_column(np.int32, -1)
    capture_launch: Ints = number_column(np.int64, NO_TIME)
    issued: Ints = number_column(np.int64, NO_TIME)  # When the host had handed it to the device.
    issuer: Ints = number_column(np.int32, -1)  # The thread that did so, where there is a task queue.
    waited: Ints = number_column(np.int64, 0)  # How long a collective is known to have waited for its peers.
    blocks: Ints = number_column(np.int32, 0)
    step: Ints = number_column(np.int32, -1)  # The file's own Step Id.
    graph: Mask = number_column(np.bool_, False)  # It is part or all of a graph replay.
    graph_id: Ints = number_column(np.int64, -1)
    node_id: Ints = number_column(np.int64, -1)  # Its node in that graph.
    early: Mask = number_column(np.bool_, False)  # It was demonstrably launched before recording began.

    @cached_property
    def duration(self) -> Ints:
        return self.end - self.start


class Ranges(HostIntervals):
    """Ops, marks and Python calls on the host."""

    label: Names = name_column()
    origin: Ints = number_column(np.int8, Origin.OP)
    domain: Names = name_column()  # Null for the default domain.
    sequence: Ints = number_column(np.int32, -1)  # Autograd's sequence number.
    backward: Mask = number_column(np.bool_, False)  # The file says that this op is an autograd node.
    input_dtypes: Names = name_column()
    input_shapes: Names = name_column()
    scalars: Names = name_column()  # An attention's or a convolution's other arguments, as in 0.;True;1,1


class AutogradLinks(Columns):
    """The starts of an autograd node and of the forward op that made it, where the file links them."""

    thread: Ints = number_column(np.int32, -1)
    start: Ints = number_column(np.int64, NO_TIME)
    forward_thread: Ints = number_column(np.int32, -1)
    forward_start: Ints = number_column(np.int64, NO_TIME)


class HostCalls(HostIntervals):
    """Calls that launch nothing, but take time."""

    name: Names = name_column()


class ClockChanges(Columns):
    """The device's clock, from each change on."""

    start: Ints = number_column(np.int64, NO_TIME)
    mhz: Ints = number_column(np.int64, 0)


class PeerWaits(Intervals):
    """A row for each collective that waited for its peers. Ranks are indexes into its group."""

    own_index: Ints = number_column(np.int32, -1)
    awaited: Ints = number_column(np.int32, -1)  # The peer that it waited longest for.
    awaited_ns: Ints = number_column(np.int64, 0)
    others_ns: Ints = number_column(np.int64, 0)  # The longest that it waited for any other peer.
    awaited_at_once: Ints = number_column(np.int32, 0)  # How many peers it greeted, if it waited before any data moved.


class MemoryCurve(Columns):
    """The bytes that PyTorch's allocator holds after each event, in the order of the host's time."""

    time: Ints = number_column(np.int64, NO_TIME)
    allocated: Ints = number_column(np.int64, 0)
    reserved: Ints = number_column(np.int64, -1)


class Allocations(HostIntervals):
    size: Ints = number_column(np.int64, 0)
    name: Names = name_column()  # The op that asked for it, where the file says.


@dataclass(frozen=True)
class Memory:
    """What a capture tells of one device's memory."""

    curve: MemoryCurve
    blocks: Allocations
    start_bytes: int
    is_relative: bool = False
    """The file has no totals, so the curve starts at 0."""
    process_bytes: int | None = None
    components: dict[str, int] = field(default_factory=dict)
    """The most that each library reserved outside the allocator."""


@dataclass(frozen=True)
class Trace:
    """Nothing changes a trace or its tables: a pass returns new columns."""

    path: Path
    format: str
    rank: int | None
    """As the file states it."""
    work: Work = field(default_factory=Work)
    """Each piece of device work, once."""
    ranges: Ranges = field(default_factory=Ranges)
    links: AutogradLinks = field(default_factory=AutogradLinks)
    syncs: HostCalls = field(default_factory=HostCalls)
    """Host calls that block until the device has caught up."""
    stalls: HostCalls = field(default_factory=HostCalls)
    """Calls of the runtime or the interpreter that can keep a thread from launching work."""
    peer_waits: PeerWaits = field(default_factory=PeerWaits)
    clock: ClockChanges = field(default_factory=ClockChanges)
    memory: Memory | None = None
    settings: tuple[str, ...] = ()
    """The environment variables that bear on speed, as NAME=value."""
    frames: Ranges = field(default_factory=Ranges)
    """Python calls, labelled as in `train.py(167): sync_loss`."""
    lost: Work = field(default_factory=Work)
    """Kernels that the file tells of but has no times for, with whatever places them in a step."""
    unlisted_ns: int = 0
    """Device time that the work lacks, by the profiler's own summary."""
    dump: Dump | None = None
    """Communication calls, where the format tells more of them than its kernels do."""
    autograd_threads: frozenset[int] = frozenset()
    """Threads that the file names as autograd's."""
    capture_threads: tuple[int, ...] = ()
    """Threads whose ranges come from another file, which was recorded while graphs were captured."""
    process: int | None = None
    place: int = 0
    """Its position among the processes of its file, in rank order."""
    world_size: int | None = None
    stage: int | None = None
    """Its stage of a pipeline, where the job recorded that."""
    epoch_ns: int = 0
    """What to add to a time to set it against another file's."""
    device_name: str | None = None
    cube: tuple[int, int] | None = None
    """An Ascend part's cube cores, and their clock in MHz."""
    multiprocessors: int | None = None
    version: str | None = None
    simulated: bool = False
    notices: list[Notice] = field(default_factory=list)
    unclosed_end: int = NO_TIME
    """The end given to ranges that were never closed."""

    @property
    def has_task_queue(self) -> bool:
        """On Ascend, a launch reaches the runtime through a queue on the host."""
        return self.format.startswith("ascend")

    @property
    def is_summary(self) -> bool:
        return self.format in SUMMARY_FORMATS

    def narrowed(self, needs: Need) -> "Trace":
        """Without its counters, frames and calls, unless those are needed."""
        work = self.work if Need.COUNTERS in needs else self.work.replace(pipe=None, blocks=0)
        frames = self.frames if Need.FRAMES in needs else Ranges()
        return replace(self, work=work, frames=frames, dump=self.dump if Need.CALLS in needs else None)
