"""One rank of a capture, in the same form for every vendor: columns, integer nanoseconds, names as categories."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from msprof_cli.columns import Columns, Names
from msprof_cli.notices import Notice
from msprof_cli.readers.legacy.memory import Memory
from msprof_cli.trace import model
from msprof_cli.trace.calls import Dump
from msprof_cli.trace.model import NO_TIME
from msprof_cli.trace.model import Kind as Kind
from msprof_cli.trace.model import Need as Need
from msprof_cli.trace.model import Origin as Origin

Ints = npt.NDArray[np.signedinteger[Any]]
Mask = npt.NDArray[np.bool_]

NO_MODULE = "(no module)"
OUTSIDE_STEPS = "(outside steps)"
UNNAMED_DOMAIN = "#"
"""Before the number of an NVTX domain whose name is not in the file."""


TEXT = "category"
# Shapes are written as on Ascend, with a semicolon between operands: 32,9216;4096,9216;4096
SHAPE_COLUMNS = ("input_shapes", "output_shapes", "output_dtypes")
UNKNOWN_SHAPES = ""
"""For work whose op has shapes that may not be its own."""
# Each column's type, and its value where a format does not give it.
WORK_COLUMNS: dict[str, tuple[Any, Any]] = {
    "start": (np.int64, NO_TIME),
    "end": (np.int64, NO_TIME),
    "kind": (np.int8, Kind.COMPUTE),
    "name": (TEXT, None),
    "op_type": (TEXT, None),  # Ascend's stable name for a kernel.
    "core": (TEXT, None),  # The unit that ran it, such as AI_CPU.
    "pipe": (TEXT, None),  # The busiest pipe of that unit.
    "input_dtypes": (TEXT, None),  # FLOAT;DT_BF16
    "group": (TEXT, None),  # A collective's communicator.
    "collective": (TEXT, None),  # What the file says that it is. NCCL runs several through one kernel.
    "device": (np.int16, 0),
    "stream": (np.int32, -1),
    "thread": (np.int32, -1),  # The thread and time at which the framework launched it, or its graph.
    "launch": (np.int64, NO_TIME),
    "capture_thread": (np.int32, -1),  # The same for a replayed kernel, when its graph was captured.
    "capture_launch": (np.int64, NO_TIME),
    "issued": (np.int64, NO_TIME),  # When the host had handed it to the device.
    "issuer": (np.int32, -1),  # The thread that did so, where there is a task queue.
    "waited": (np.int64, 0),  # How long a collective is known to have waited for its peers.
    "blocks": (np.int32, 0),
    "step": (np.int32, -1),  # The file's own Step Id.
    "graph": (np.bool_, False),  # Part or all of a graph replay.
    "graph_id": (np.int64, -1),
    "node_id": (np.int64, -1),  # Its node in that graph.
    "early": (np.bool_, False),  # Demonstrably launched before recording began.
    **dict.fromkeys(SHAPE_COLUMNS, (TEXT, None)),
}
RANGE_COLUMNS: dict[str, tuple[Any, Any]] = {
    "start": (np.int64, NO_TIME),
    "end": (np.int64, NO_TIME),
    "thread": (np.int32, -1),
    "label": (TEXT, None),
    "origin": (np.int8, Origin.OP),
    "domain": (TEXT, None),  # Null for the default domain.
    "sequence": (np.int32, -1),  # Autograd's sequence number.
    "backward": (np.bool_, False),  # The file says that this op is an autograd node.
    "input_dtypes": (TEXT, None),
    "input_shapes": (TEXT, None),
    "scalars": (TEXT, None),  # An attention's or a convolution's other arguments, as in 0.;True;1,1
}
# The starts of a forward op and of the autograd node that it made, where the file links them.
LINK_COLUMNS: dict[str, tuple[Any, Any]] = {
    "forward_thread": (np.int32, -1),
    "forward_start": (np.int64, NO_TIME),
    "thread": (np.int32, -1),
    "start": (np.int64, NO_TIME),
}
# Host calls that launch nothing, but take time.
STALL_COLUMNS: dict[str, tuple[Any, Any]] = {
    "start": (np.int64, NO_TIME),
    "end": (np.int64, NO_TIME),
    "thread": (np.int32, -1),
    "name": (TEXT, None),
}
# The device's clock, from each change on.
CLOCK_COLUMNS: dict[str, tuple[Any, Any]] = {"start": (np.int64, NO_TIME), "mhz": (np.int64, 0)}
# A row for each collective that waited for its peers. Ranks are indexes into its group.
PEER_WAIT_COLUMNS: dict[str, tuple[Any, Any]] = {
    "start": (np.int64, NO_TIME),
    "end": (np.int64, NO_TIME),
    "own_index": (np.int32, -1),
    "awaited": (np.int32, -1),  # The peer that it waited longest for,
    "awaited_ns": (np.int64, 0),
    "others_ns": (np.int64, 0),  # and the longest that it waited for any other.
    "awaited_at_once": (np.int32, 0),  # How many peers it greeted before any data moved, if that was the wait.
}


def table(schema: dict[str, tuple[Any, Any]], **given: Any) -> pd.DataFrame:
    """A table of the model. A column that is left out, or given as one number, takes no memory."""
    length = len(given.get("start", ()))
    nulls = constant_text(None, length)
    columns = {}
    for name, (kind, default) in schema.items():
        values = given.pop(name, default)
        if kind == TEXT:
            columns[name] = nulls if values is None else values
        else:
            columns[name] = np.broadcast_to(np.asarray(values, kind), length)
    return pd.DataFrame(columns | given, copy=False)


@lru_cache(maxsize=64)
def constant_text(text: str | None, length: int) -> "pd.Categorical[Any]":
    codes = np.broadcast_to(np.int8(-1 if text is None else 0), length)
    return pd.Categorical.from_codes(codes, pd.Index([] if text is None else [text], dtype=object), validate=False)


# Made once, since a table with no rows still takes a millisecond.
_NO_WORK, _NO_RANGES, _NO_LINKS, _NO_STALLS = map(table, (WORK_COLUMNS, RANGE_COLUMNS, LINK_COLUMNS, STALL_COLUMNS))
_NO_CLOCK, NO_PEER_WAITS = table(CLOCK_COLUMNS), table(PEER_WAIT_COLUMNS)


@dataclass(frozen=True)
class Trace:
    """`work` has a row for each piece of device work, once. Threads are small numbers, the same in every table.

    Nothing changes a trace or its tables: a pass returns new columns.
    """

    path: Path
    format: str
    rank: int | None
    """As the file states it."""
    work: pd.DataFrame = field(default_factory=lambda: _NO_WORK)
    ranges: pd.DataFrame = field(default_factory=lambda: _NO_RANGES)
    links: pd.DataFrame = field(default_factory=lambda: _NO_LINKS)
    syncs: pd.DataFrame = field(default_factory=lambda: _NO_STALLS)
    """Host calls that block until the device has caught up."""
    stalls: pd.DataFrame = field(default_factory=lambda: _NO_STALLS)
    """Calls of the runtime or the interpreter that `stalls.is_stall` knows."""
    peer_waits: pd.DataFrame = field(default_factory=lambda: NO_PEER_WAITS)
    clock: pd.DataFrame = field(default_factory=lambda: _NO_CLOCK)
    memory: Memory | None = None
    settings: tuple[str, ...] = ()
    """Those that bear on speed, as NAME=value."""
    frames: pd.DataFrame = field(default_factory=lambda: _NO_RANGES)
    """Python calls, labelled as in `train.py(167): sync_loss`."""
    lost: pd.DataFrame = field(default_factory=lambda: _NO_WORK)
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
    """Among the processes of its file, in rank order."""
    world_size: int | None = None
    stage: int | None = None
    """In its pipeline, where the job recorded that."""
    epoch_ns: int = 0
    """What to add to a time to set it against another file's."""
    device_name: str | None = None
    cube: tuple[int, int] | None = None
    """An Ascend part's cube cores and their clock in MHz."""
    multiprocessors: int | None = None
    version: str | None = None
    simulated: bool = False
    notices: list[Notice] = field(default_factory=list)
    unclosed_end: int = NO_TIME
    """The end given to ranges that were never closed."""

    def narrowed(self, needs: Need) -> "Trace":
        """Without its counters and frames, unless those are needed."""
        work = self.work
        if Need.COUNTERS not in needs:
            kept = columns_of(work, *work.columns.drop(["pipe", "blocks"]))
            work = table(WORK_COLUMNS, **kept)
        return replace(self, work=work, frames=self.frames if Need.FRAMES in needs else _NO_RANGES)


def columns_of(rows: pd.DataFrame, *names: str) -> dict[str, Any]:
    """Those of the named columns that the rows have, as `table` takes them."""
    return {name: rows[name].values for name in names if name in rows}


def stall_table(calls: pd.DataFrame) -> pd.DataFrame:
    return table(STALL_COLUMNS, **columns_of(calls, *STALL_COLUMNS))


def to_columns(trace: Any) -> model.Trace:
    if isinstance(trace, model.Trace):
        return trace

    def convert(kind: Any, rows: pd.DataFrame) -> Any:
        columns: dict[str, Any] = {}
        for name in kind._declared.keys() & set(rows.columns):
            values: Any = rows[name].values
            is_text = isinstance(values, pd.Categorical)
            columns[name] = Names(values.codes, tuple(values.categories.tolist())) if is_text else values
        return kind(**columns)

    fields = vars(trace).copy()
    for name, empty in vars(model.Trace(trace.path, "", None)).items():
        if isinstance(empty, Columns):
            fields[name] = convert(type(empty), fields[name])
    if memory := trace.memory:
        tables = {
            "curve": convert(model.MemoryCurve, memory.curve),
            "blocks": convert(model.Allocations, memory.blocks),
        }
        fields["memory"] = model.Memory(**vars(memory) | tables)
    return model.Trace(**fields)
