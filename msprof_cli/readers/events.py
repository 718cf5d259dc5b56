"""The events of a Chrome trace as columns, for the Kineto and Ascend readers alike."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from msprof_cli.readers.chrome import ChromeTrace, timestamps
from msprof_cli.readers.legacy.arrays import Names, names, where_text
from msprof_cli.readers.legacy.model import CLOCK_COLUMNS, Ints, table
from msprof_cli.readers.legacy.stacking import concat
from msprof_cli.readers.shapes import operand_shapes
from msprof_cli.trace.host import GARBAGE_COLLECTION
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import NO_TIME, Need

_NULL = msgspec.Raw(b"null")
_FLOWS = frozenset({"fwdbwd", "async_npu"})
_UNUSED = frozenset({"gpu_user_annotation", "Trace", "python_function"})
MODULE_PREFIX = "nn.Module: "
NO_MODEL = 0xFFFFFFFF
"""Ascend's model id for a task that is in no graph."""
_NEEDS_SCALARS = re.compile("attention|convolution")
_CALL_PREFIXES = ("gloo:", "c10d::", "record_param_comms")
_Numbering = dict[tuple[object, object], int]


class _Arguments(msgspec.Struct, gc=False, omit_defaults=True):
    name: Any = None
    device: Any = -1
    correlation: Any = -1
    connection_id: Any = -1
    correlation_id: Any = -1
    domain: Any = None
    sequence: Any = msgspec.field(default=-1, name="Sequence number")
    forward_thread: Any = msgspec.field(default=-1, name="Fwd thread id")
    input_types: Any = msgspec.field(default=None, name="Input type")
    task_type: Any = msgspec.field(default=None, name="Task Type")
    model: Any = msgspec.field(default=-1, name="Model Id")
    group: Any = msgspec.field(default=None, name="Process Group Name")
    collective: Any = msgspec.field(default=None, name="Collective name")
    kernel: Any = None
    stream: Any = -1
    physical_stream: Any = msgspec.field(default=-1, name="Physic Stream Id")
    ascend_stream: Any = msgspec.field(default=-1, name="Stream Id")
    own_rank: Any = msgspec.field(default=-1, name="src rank")
    peer: Any = msgspec.field(default=-1, name="dst rank")
    size: Any = msgspec.field(default=-1, name="size(Byte)")
    mhz: Any = msgspec.field(default=None, name="MHz")


class _AllArguments(_Arguments, gc=False):
    """Slower to decode, and only for a command that has some `Need`."""

    graph: Any = msgspec.field(default=-1, name="graph id")
    node: Any = msgspec.field(default=-1, name="graph node id")
    dims: Any = msgspec.field(default=None, name="Input Dims")
    concrete_inputs: Any = msgspec.field(default=None, name="Concrete Inputs")
    external_id: Any = msgspec.field(default=None, name="External id")
    group_id: Any = msgspec.field(default=None, name="Process Group ID")
    group_ranks: Any = msgspec.field(default=None, name="Process Group Ranks")
    source: Any = msgspec.field(default=None, name="Src Rank")
    target: Any = msgspec.field(default=None, name="Dst Rank")
    elements_in: Any = msgspec.field(default=None, name="In msg nelems")
    elements_out: Any = msgspec.field(default=None, name="Out msg nelems")
    dtype: Any = None
    grid: Any = None
    change: Any = msgspec.field(default=0, name="Bytes")
    address: Any = msgspec.field(default=-1, name="Addr")
    allocated: Any = msgspec.field(default=-1, name="Total Allocated")
    reserved: Any = msgspec.field(default=-1, name="Total Reserved")
    device_type: Any = msgspec.field(default=0, name="Device Type")
    device_id: Any = msgspec.field(default=-1, name="Device Id")


_NO_ARGUMENTS = _AllArguments()


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | float | str | None = None
    tid: int | float | str | None = None
    ts: msgspec.Raw = _NULL
    dur: float | str | None = None
    id: Any = -1
    args: _Arguments | None = None


class _WholeEvent(_Event, gc=False):
    args: _AllArguments | None = None


class Thread(NamedTuple):
    tid: str
    name: str
    process_name: str
    pid: str


@dataclass(frozen=True)
class Events:
    spans: pd.DataFrame
    """Complete events. `link` is the correlation or connection id, and `detail` one text that depends on the kind."""
    flows: pd.DataFrame
    """A row for each flow, with the thread and time of its `from_` and `to_` ends."""
    threads: list[Thread]
    """What the numbers in the `thread` columns stand for."""
    frames: pd.DataFrame
    """Python calls, like `spans`."""
    call_arguments: dict[int, dict[str, Any]]
    """By row of `spans`, the arguments of each event that is about a communication call."""
    clock: pd.DataFrame
    allocations: pd.DataFrame
    """Kineto's memory events, if they were asked for."""


def read_events(files: Sequence[ChromeTrace], needs: Need) -> Events:
    threads: _Numbering = defaultdict(count().__next__)
    spans, ends = [_spans([], threads, needs)], [_flow_ends([], threads)]
    frames, call_arguments, rows = [_spans([], threads, Need.NOTHING)], dict[int, dict[str, Any]](), 0
    process_names, thread_names = {}, {}
    wants_frames, wants_memory = Need.FRAMES in needs, Need.MEMORY in needs
    allocations, clock = [_allocations([], threads)], []
    for batch in chain.from_iterable(file.batches(_WholeEvent if needs else _Event) for file in files):
        complete, flow_ends, python_calls, memory_events = [], [], [], []
        for event in batch:
            if event.ph == "X":
                if event.cat not in _UNUSED or (event.name or "").startswith((MODULE_PREFIX, GARBAGE_COLLECTION)):
                    complete.append(event)
                elif wants_frames and event.cat == "python_function":
                    python_calls.append(event)
            elif event.cat in _FLOWS and event.ph in ("s", "f"):
                flow_ends.append(event)
            elif event.ph == "C" and event.args and event.args.mhz:
                clock.append(event)
            elif wants_memory and event.name == "[memory]" and event.args:
                memory_events.append(event)
            elif event.ph == "M" and event.args:
                if event.name == "process_name":
                    process_names[str(event.pid)] = str(event.args.name)
                elif event.name == "thread_name":
                    thread_names[str(event.pid), str(event.tid)] = str(event.args.name)
        if Need.CALLS in needs:
            about_calls = ((row, event) for row, event in enumerate(complete, rows) if _is_about_a_call(event))
            call_arguments |= {row: msgspec.to_builtins(event.args or _NO_ARGUMENTS) for row, event in about_calls}
        rows += len(complete)
        spans.append(_spans(complete, threads, needs))
        frames += [_spans(python_calls, threads, Need.NOTHING)] if python_calls else []
        ends.append(_flow_ends(flow_ends, threads))
        allocations += [_allocations(memory_events, threads)] if memory_events else []
    described = [
        Thread(str(tid), thread_names.get((str(pid), str(tid)), ""), process_names.get(str(pid), ""), str(pid))
        for pid, tid in threads
    ]
    others = concat(frames), call_arguments, _clock(clock), concat(allocations)
    return Events(concat(spans), _pair_flows(concat(ends)), described, *others)


def _is_about_a_call(event: _Event) -> bool:
    name = event.name or ""
    return look_up(name).is_communication if event.cat in ("kernel", "Kernel") else name.startswith(_CALL_PREFIXES)


def _texts(values: list[Any]) -> Names:
    codes, distinct = pd.factorize(np.fromiter(values, object, len(values)))
    return names([str(value) for value in distinct], codes)


def _integers(values: list[Any]) -> Ints:
    """-1 for whatever is not a number. NumPy takes 7, 7.0 and "7" alike."""
    try:
        return np.fromiter(values, np.int64, len(values))
    except (TypeError, ValueError, OverflowError):
        whole = [re.fullmatch(r"(\d{1,19})(\.0)?", str(value)) for value in values]
        return np.array([int(found[1]) % 2**63 if found else -1 for found in whole], np.int64)


def _place(events: list[_Event], threads: _Numbering) -> dict[str, Any]:
    return {
        "cat": _texts([event.cat for event in events]),
        "thread": np.array([threads[event.pid, event.tid] for event in events], np.int32),
        "start": timestamps([event.ts for event in events]),
    }


def _spans(events: list[_Event], threads: _Numbering, needs: Need) -> pd.DataFrame:
    columns = _place(events, threads)
    arguments: list[Any] = [event.args or _NO_ARGUMENTS for event in events]
    microseconds = pd.to_numeric(np.array([event.dur for event in events], object), errors="coerce").astype(float)
    timed = np.abs(microseconds) < 1e15
    duration = np.rint(np.where(timed, microseconds, 0) * 1000).astype(np.int64)
    links = [
        a.correlation if a.correlation != -1 else a.connection_id if a.connection_id != -1 else a.correlation_id
        for a in arguments
    ]
    details = [a.task_type or a.domain or a.group or a.input_types or a.kernel or None for a in arguments]
    details = [detail[0] if type(detail) is list else detail for detail in details]
    streams = [
        a.stream if a.stream != -1 else a.physical_stream if a.physical_stream != -1 else a.ascend_stream
        for a in arguments
    ]
    models = _integers([a.model for a in arguments])
    columns |= {
        "end": np.where(timed & (columns["start"] != NO_TIME), columns["start"] + duration, NO_TIME),
        "name": _texts([event.name for event in events]),
        "link": _integers(links),
        "detail": _texts([detail if type(detail) is str else None for detail in details]),
        "device": _integers([a.device for a in arguments]).astype(np.int16),
        "stream": _integers(streams).astype(np.int32),
        "collective": _texts([a.collective if type(a.collective) is str else None for a in arguments]),
        "sequence": _integers([a.sequence for a in arguments]).astype(np.int32),
        "backward": _integers([a.forward_thread for a in arguments]) > 0,
        "in_model": ~np.isin(models, (-1, NO_MODEL)),
    }
    has_peers = any(a.peer != -1 for a in arguments)
    for name in ("own_rank", "peer", "size"):
        columns[name] = _integers([getattr(a, name) for a in arguments]) if has_peers else np.full(len(events), -1)
    if Need.COUNTERS in needs:
        columns["blocks"] = np.array([_blocks(a.grid) if a.grid else 0 for a in arguments], np.int32)
    if Need.GRAPH_IDS in needs:
        # Kineto gives graph 0 for a kernel that is in none.
        graphs, nodes = _integers([a.graph for a in arguments]), _integers([a.node for a in arguments])
        columns["graph_id"] = np.where(graphs > 0, graphs, np.where(columns["in_model"], models, -1))
        columns["node_id"] = np.where(graphs > 0, nodes, -1)
    if Need.WORK in needs:
        columns["input_shapes"] = _texts([operand_shapes(a.dims) if a.dims else None for a in arguments])
        wanted = where_text(columns["name"], _NEEDS_SCALARS.search)
        scalars = (_scalars(a.concrete_inputs) if own else None for a, own in zip(arguments, wanted, strict=True))
        columns["scalars"] = _texts(list(scalars))
    return pd.DataFrame(columns, copy=False)


def _blocks(grid: Any) -> int:
    is_sound = type(grid) is list and all(type(side) is int and side > 0 for side in grid[:3])
    return min(prod(grid[:3]), 2**31 - 1) if is_sound else 0


def _clock(events: list[Any]) -> pd.DataFrame:
    mhz = _integers([event.args.mhz for event in events])
    return table(CLOCK_COLUMNS, start=timestamps([event.ts for event in events])[mhz > 0], mhz=mhz[mhz > 0])


def _allocations(events: list[Any], threads: _Numbering) -> pd.DataFrame:
    fields = {"device": "device_id"} | {name: name for name in ("address", "allocated", "reserved", "device_type")}
    columns = {name: _integers([getattr(event.args, field) for event in events]) for name, field in fields.items()}
    change = pd.to_numeric(np.array([str(event.args.change) for event in events], object), errors="coerce")
    size = np.nan_to_num(change.astype(float)).clip(-(2**50), 2**50).astype(np.int64)
    return pd.DataFrame(_place(events, threads) | columns | {"size": size}, copy=False)


def _scalars(recorded: Any) -> str | None:
    return ";".join(re.sub(r"[][ ]", "", str(value)) for value in recorded) if type(recorded) is list else None


def _flow_ends(events: list[_Event], threads: _Numbering) -> pd.DataFrame:
    ids = [event.id for event in events]
    opens = np.array([event.ph == "s" for event in events], np.bool_)
    return pd.DataFrame(_place(events, threads) | {"id": _integers(ids), "opens": opens}, copy=False)


def _pair_flows(ends: pd.DataFrame) -> pd.DataFrame:
    # An id that is used twice does not say which start goes with which end.
    ends = ends[ends["id"] >= 0].drop_duplicates().drop_duplicates(["cat", "id", "opens"], keep=False)
    opening, closing = (ends[ends["opens"] == opens].set_index(["cat", "id"]) for opens in (True, False))
    return opening.add_prefix("from_").join(closing.add_prefix("to_"), how="inner").reset_index()
