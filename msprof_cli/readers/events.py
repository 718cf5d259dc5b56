"""The events of a Chrome trace as columns, for the Kineto and Ascend readers alike."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from msprof_cli.arrays import Ints, Mask, counts, factorize, find, group
from msprof_cli.columns import Columns, Names, id_column, name_column, number_column
from msprof_cli.readers.chrome import ChromeTrace, timestamps
from msprof_cli.readers.values import INT32_MAX, as_floats, operand_shapes
from msprof_cli.trace.host import GARBAGE_COLLECTION
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import NO_TIME, AutogradLinks, ClockChanges, HostCalls, Need, Origin, Ranges

_NULL = msgspec.Raw(b"null")
_FLOWS = frozenset({"fwdbwd", "async_npu"})
_UNUSED = frozenset({"gpu_user_annotation", "Trace", "python_function"})
_MODULE_PREFIX = "nn.Module: "
NO_MODEL = 0xFFFFFFFF
"""Ascend's model id for a task that is in no graph."""
_NEEDS_SCALARS = re.compile("attention|convolution")
_CALL_PREFIXES = ("gloo:", "c10d::", "record_param_comms")
_LONGEST_US = 1e15  # A longer duration, in nanoseconds and added to a start, would not fit in 64 bits.
_MOST_BYTES = 2**50  # A damaged size is cut to this, so that sums of sizes fit in 64 bits.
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
    own_index: Any = msgspec.field(default=-1, name="src rank")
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


class EventSpans(HostCalls):
    """Complete events, from the host and the device alike."""

    category: Names = name_column()
    link: Ints = id_column()  # The correlation id or connection id.
    detail: Names = name_column()  # By the kind of event: its task type, domain, group, input types or kernel.
    device: Ints = number_column(np.int16, -1)
    stream: Ints = number_column(np.int32, -1)
    collective: Names = name_column()
    sequence: Ints = number_column(np.int32, -1)
    backward: Mask = number_column(np.bool_, False)
    in_model: Mask = number_column(np.bool_, False)  # It is a task of an Ascend graph.
    own_index: Ints = id_column()
    peer: Ints = id_column()
    size: Ints = id_column()
    blocks: Ints = number_column(np.int32, 0)
    graph_id: Ints = id_column()
    node_id: Ints = id_column()
    input_shapes: Names = name_column()
    scalars: Names = name_column()


class _Instants(Columns):
    category: Names = name_column()
    thread: Ints = number_column(np.int32, -1)
    start: Ints = number_column(np.int64, NO_TIME)


class _FlowEnds(_Instants):
    id: Ints = id_column()
    opens: Mask = number_column(np.bool_, False)


class Flows(Columns):
    category: Names = name_column()
    from_thread: Ints = number_column(np.int32, -1)
    from_start: Ints = number_column(np.int64, NO_TIME)
    to_thread: Ints = number_column(np.int32, -1)
    to_start: Ints = number_column(np.int64, NO_TIME)


class MemoryEvents(_Instants):
    size: Ints = number_column(np.int64, 0)  # It is negative where a block is freed.
    address: Ints = id_column()
    allocated: Ints = number_column(np.int64, -1)
    reserved: Ints = number_column(np.int64, -1)
    device_type: Ints = id_column()
    device: Ints = id_column()


@dataclass(frozen=True)
class Events:
    spans: EventSpans
    flows: Flows
    threads: list[Thread]
    """What the numbers in the `thread` columns stand for."""
    frames: Ranges
    call_arguments: dict[int, dict[str, Any]]
    """By row of `spans`, the arguments of each event that is about a communication call."""
    clock: ClockChanges
    memory: MemoryEvents


class _EventsOfPiece(NamedTuple):
    """The events of one piece of a file. Its `thread` columns and its rows count from its own start."""

    spans: EventSpans
    frames: Ranges
    flow_ends: _FlowEnds
    memory: MemoryEvents
    clock: ClockChanges
    call_arguments: dict[int, dict[str, Any]]
    threads: list[tuple[object, object]]
    names: dict[tuple[str, str | None], str]
    """By pid and tid. A process has no tid."""


def read_events(files: Sequence[ChromeTrace], needs: Need) -> Events:
    threads: _Numbering = defaultdict(count().__next__)
    spans, frames, ends, memory, clocks = [], [], [], [], []
    call_arguments: dict[int, dict[str, Any]] = {}
    names: dict[tuple[str, str | None], str] = {}
    span_count = 0
    event_type, convert = _WholeEvent if needs else _Event, partial(_as_batch, needs)
    for batch in chain.from_iterable(file.batches(event_type, convert) for file in files):
        numbers = np.array([threads[thread] for thread in batch.threads], np.int32)
        spans.append(batch.spans.replace(thread=numbers[batch.spans.thread]))
        frames.append(batch.frames.replace(thread=numbers[batch.frames.thread]))
        ends.append(batch.flow_ends.replace(thread=numbers[batch.flow_ends.thread]))
        memory.append(batch.memory.replace(thread=numbers[batch.memory.thread]))
        clocks.append(batch.clock)
        call_arguments |= {span_count + row: arguments for row, arguments in batch.call_arguments.items()}
        span_count += len(batch.spans)
        names |= batch.names
    described = [
        Thread(str(tid), names.get((str(pid), str(tid)), ""), names.get((str(pid), None), ""), str(pid))
        for pid, tid in threads
    ]
    flows, clock = _pair_flows(_FlowEnds.concat(ends)), ClockChanges.concat(clocks)
    return Events(
        EventSpans.concat(spans),
        flows,
        described,
        Ranges.concat(frames),
        call_arguments,
        clock[clock.mhz > 0],
        MemoryEvents.concat(memory),
    )


def _as_batch(needs: Need, events: list[Any]) -> _EventsOfPiece:
    complete, flow_ends, python_calls, memory_events, clock_events = [], [], [], [], []
    names: dict[tuple[str, str | None], str] = {}
    wants_frames, wants_memory = Need.FRAMES in needs, Need.MEMORY in needs
    for event in events:
        if event.ph == "X":
            if event.cat not in _UNUSED or (event.name or "").startswith((_MODULE_PREFIX, GARBAGE_COLLECTION)):
                complete.append(event)
            elif wants_frames and event.cat == "python_function":
                python_calls.append(event)
        elif event.cat in _FLOWS and event.ph in ("s", "f"):
            flow_ends.append(event)
        elif not event.args:
            continue
        elif event.ph == "C" and event.args.mhz:
            clock_events.append(event)
        elif wants_memory and event.name == "[memory]":
            memory_events.append(event)
        elif event.ph == "M" and event.name in ("process_name", "thread_name"):
            names[str(event.pid), str(event.tid) if event.name == "thread_name" else None] = str(event.args.name)

    call_arguments = {}
    if Need.CALLS in needs:
        for row, event in enumerate(complete):
            if _is_about_a_call(event):
                call_arguments[row] = msgspec.to_builtins(event.args or _NO_ARGUMENTS)
    threads: _Numbering = defaultdict(count().__next__)
    spans = _spans(complete, threads, needs)
    frames, ends, memory, clock = Ranges(), _FlowEnds(), MemoryEvents(), ClockChanges()
    if python_calls:
        frames = Ranges(**_times(python_calls, threads), label=_texts([call.name for call in python_calls]))
    if flow_ends:
        opens = [event.ph == "s" for event in flow_ends]
        ends = _FlowEnds.of(_instants(flow_ends, threads), id=_integers(flow_ends, "id"), opens=opens)
    if memory_events:
        memory = _memory_events(memory_events, threads)
    if clock_events:
        clock = ClockChanges(
            start=timestamps([event.ts for event in clock_events]), mhz=_integers(clock_events, "args.mhz")
        )
    return _EventsOfPiece(spans, frames, ends, memory, clock, call_arguments, list(threads), names)


def _is_about_a_call(event: _Event) -> bool:
    name = event.name or ""
    return look_up(name).is_communication if event.cat in ("kernel", "Kernel") else name.startswith(_CALL_PREFIXES)


def _texts(values: list[str | None]) -> Names:
    codes, distinct = factorize(np.fromiter(values, object, len(values)))
    return Names.of(distinct, codes)


def _integers(records: Sequence[object], field: str, *fallbacks: str) -> Ints:
    """From each record, the first of these fields that holds a number, or -1. NumPy takes 7, 7.0 and "7" alike."""
    try:
        numbers = np.fromiter(map(attrgetter(field), records), np.int64, len(records))
    except (TypeError, ValueError, OverflowError):
        matches = [re.fullmatch(r"(\d{1,19})(\.0)?", str(value)) for value in map(attrgetter(field), records)]
        numbers = np.array([int(match[1]) % 2**63 if match else -1 for match in matches], np.int64)
    return np.where(numbers == -1, _integers(records, *fallbacks), numbers) if fallbacks else numbers


def _instants(events: list[_Event], threads: _Numbering) -> _Instants:
    return _Instants(
        category=_texts([event.cat for event in events]),
        thread=[threads[event.pid, event.tid] for event in events],
        start=timestamps([event.ts for event in events]),
    )


def _times(events: list[_Event], threads: _Numbering) -> dict[str, Any]:
    """The columns of `HostIntervals`."""
    start, microseconds = timestamps([event.ts for event in events]), as_floats([event.dur for event in events])
    is_timed = (np.abs(microseconds) < _LONGEST_US) & (start != NO_TIME)
    duration = np.rint(np.where(is_timed, microseconds, 0) * 1000).astype(np.int64)
    thread = [threads[event.pid, event.tid] for event in events]
    return {"start": start, "end": np.where(is_timed, start + duration, NO_TIME), "thread": thread}


def _spans(events: list[_Event], threads: _Numbering, needs: Need) -> EventSpans:
    arguments: list[Any] = [event.args or _NO_ARGUMENTS for event in events]
    details = [a.task_type or a.domain or a.group or a.input_types or a.kernel or None for a in arguments]
    details = [detail[0] if type(detail) is list else detail for detail in details]
    model, peer = _integers(arguments, "model"), _integers(arguments, "peer")
    spans = EventSpans(
        **_times(events, threads),
        category=_texts([event.cat for event in events]),
        name=_texts([event.name for event in events]),
        link=_integers(arguments, "correlation", "connection_id", "correlation_id"),
        detail=_texts([detail if type(detail) is str else None for detail in details]),
        device=_integers(arguments, "device"),
        stream=_integers(arguments, "stream", "physical_stream", "ascend_stream"),
        collective=_texts([a.collective if type(a.collective) is str else None for a in arguments]),
        sequence=_integers(arguments, "sequence"),
        backward=_integers(arguments, "forward_thread") > 0,
        in_model=(model != -1) & (model != NO_MODEL),
    )
    if (peer != -1).any():
        spans = spans.replace(peer=peer, own_index=_integers(arguments, "own_index"), size=_integers(arguments, "size"))
    if Need.COUNTERS in needs:
        spans = spans.replace(blocks=[_blocks(a.grid) if a.grid else 0 for a in arguments])
    if Need.GRAPH_IDS in needs:
        # Kineto gives graph 0 for a kernel that is in none.
        graph, node = _integers(arguments, "graph"), _integers(arguments, "node")
        graph_id = np.select([graph > 0, spans.in_model], [graph, model], -1)
        spans = spans.replace(graph_id=graph_id, node_id=np.where(graph > 0, node, -1))
    if Need.WORK in needs:
        shapes = [operand_shapes(a.dims) if a.dims else None for a in arguments]
        wanted = zip(arguments, spans.name.where(_NEEDS_SCALARS.search), strict=True)
        scalars = [_scalars(a.concrete_inputs) if is_wanted else None for a, is_wanted in wanted]
        spans = spans.replace(input_shapes=_texts(shapes), scalars=_texts(scalars))
    return spans


def _blocks(grid: Any) -> int:
    is_sound = type(grid) is list and all(type(side) is int and side > 0 for side in grid[:3])
    return min(prod(grid[:3]), INT32_MAX) if is_sound else 0


def _scalars(recorded: Any) -> str | None:
    return ";".join(re.sub(r"[][ ]", "", str(value)) for value in recorded) if type(recorded) is list else None


def _memory_events(events: list[Any], threads: _Numbering) -> MemoryEvents:
    size = np.nan_to_num(as_floats([str(event.args.change) for event in events])).clip(-_MOST_BYTES, _MOST_BYTES)
    figures = {name: _integers(events, f"args.{name}") for name in ("address", "allocated", "reserved", "device_type")}
    return MemoryEvents.of(_instants(events, threads), **figures, size=size, device=_integers(events, "args.device_id"))


def _pair_flows(ends: _FlowEnds) -> Flows:
    ends = ends[ends.id >= 0]
    _, unrepeated = group(ends.category.codes, ends.id, ends.opens, ends.thread, ends.start)
    ends = ends[unrepeated]
    flow, first = group(ends.category.codes, ends.id)
    # An id that is used twice does not say which start goes with which end.
    is_whole = (counts(flow[ends.opens], len(first)) == 1) & (counts(flow[~ends.opens], len(first)) == 1)
    opens = ends.opens & is_whole[flow]
    opening, closing = ends[opens], ends[find(np.where(ends.opens, -1, flow), flow[opens])]
    return Flows(
        category=opening.category,
        from_thread=opening.thread,
        from_start=opening.start,
        to_thread=closing.thread,
        to_start=closing.start,
    )


def op_ranges(spans: EventSpans) -> Ranges:
    """PyTorch's events, which torch_npu writes in the same way."""
    is_module = spans.category.is_in("python_function") & ~spans.name.is_in(GARBAGE_COLLECTION)
    origin = np.where(is_module, Origin.MODULE_CALL, Origin.OP)
    return Ranges.of(spans, label=spans.name, origin=origin, input_dtypes=spans.detail)


def autograd_links(flows: Flows) -> AutogradLinks:
    flows = flows[flows.category.is_in("fwdbwd")]
    return AutogradLinks(
        forward_thread=flows.from_thread, forward_start=flows.from_start, thread=flows.to_thread, start=flows.to_start
    )
