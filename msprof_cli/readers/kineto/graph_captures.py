"""Pairing the kernels of a graph replay with the launches that a Kineto trace recorded while the graph was captured."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from msprof_cli.arrays import Ints, Mask, Texts, group, rows_where, take
from msprof_cli.columns import Names, name_column, number_column
from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, left_out, notice
from msprof_cli.readers.files import read_text
from msprof_cli.readers.launches import KERNEL_LAUNCH, capture_numbers
from msprof_cli.trace.kernels.lookup import Trait, look_up
from msprof_cli.trace.marks import step_label
from msprof_cli.trace.model import NO_TIME, UNKNOWN_SHAPES, AutogradLinks, HostCalls, Kind, Origin, Ranges, Trace
from msprof_cli.trace.nesting import Nest

DETAILS_FILE = "execution_details.json"
_COPY_LAUNCH = re.compile(r"Mem(cpy|set)\w*Async")
_SIZE_LABEL = re.compile(r"capture_(\d{1,9})_\w+")
_MATMUL_OP = re.compile(r"aten::(add|b|badd|_scaled_)?b?mm")
_ANY_SIZE = 2**62
_NOTABLE_UNPAIRED_SHARE = 0.05  # Fewer replayed kernels without ops hardly change a table.
_MOSTLY_CAPTURE = 2  # A trace that captured this many launches for each kernel that ran is a record of the capture.


class RecordedCalls(HostCalls):
    kernel: Names = name_column()  # ROCm names the kernel in its launch.
    ran: Mask = number_column(np.bool_, False)  # The trace has work from it, so it was not captured.


class _CapturedLaunches(RecordedCalls):
    """A graph's launches in order, with the op around each."""

    is_copy: Mask = number_column(np.bool_, False)
    op: Names = name_column()
    op_call: Ints = number_column(np.int32, -1)
    shapes: Names = name_column()


class _ListedCapture(msgspec.Struct):
    file: str
    batch_size: int


@dataclass(frozen=True)
class _CapturedGraph:
    nodes: _CapturedLaunches
    size: int
    """The tokens that it was captured for."""

    def pairing(self, kernels: Texts, is_copy: Mask) -> Ints | None:
        """For each piece of a replay, its node or -1. None if this is another graph."""
        launches = rows_where(~self.nodes.is_copy)
        if not len(launches) or len(launches) != (~is_copy).sum():
            return None
        order = _pair_kernels(self.nodes[launches], kernels[~is_copy])
        if order is None:
            return None
        node = np.full(len(kernels), -1)
        node[~is_copy] = launches[order]
        if len(self.nodes) == len(kernels):
            node[is_copy] = rows_where(self.nodes.is_copy)
        return node


def _pair_kernels(nodes: _CapturedLaunches, kernels: Texts) -> Ints | None:
    """The nth launch of each name where launches are named. Else by position, if the ops bear that out."""
    if not nodes.kernel.is_null().any():
        launched = nodes.kernel.values()
        kernel_order, launch_order = np.argsort(kernels, kind="stable"), np.argsort(launched, kind="stable")
        are_alike = (kernels[kernel_order] == launched[launch_order]).all()
        return launch_order[np.argsort(kernel_order)] if are_alike else None
    is_matmul = [look_up(kernel).category == "matmul" for kernel in kernels]
    lacks_matmul = nodes.op.where(_MATMUL_OP.fullmatch) & ~np.isin(nodes.op_call, nodes.op_call[is_matmul])
    is_other_kernel = nodes.op.where(lambda op: op.startswith("triton_")) & (nodes.op.values() != kernels)
    return None if (lacks_matmul | is_other_kernel).any() else np.arange(len(kernels))


@dataclass(frozen=True)
class Recording:
    trace: Trace
    calls: RecordedCalls

    @cached_property
    def graphs(self) -> list[_CapturedGraph]:
        calls, ranges = self.calls, self.trace.ranges
        graph, is_copy = capture_numbers(calls), calls.name.where(_COPY_LAUNCH.search)
        rows = rows_where((graph >= 0) & ~calls.ran & (is_copy | calls.name.where(KERNEL_LAUNCH.search)))
        if not len(rows):
            return []
        rows = rows[np.argsort(calls.start[rows], kind="stable")]
        ops = Nest(ranges, ranges.origin == Origin.OP)
        op = take(ops.rows, ops.innermost(calls.thread[rows], calls.start[rows]))
        label, shapes = ranges.label.take(op), ranges.input_shapes.take(op)
        nodes = _CapturedLaunches.of(calls[rows], is_copy=is_copy[rows], op=label, op_call=op, shapes=shapes)
        _, first = group(graph[rows])
        sizes = _sizes_at(ranges, nodes.start[first], _captured_size).tolist()
        members = np.split(np.arange(len(nodes)), first[1:])
        return [
            _CapturedGraph(nodes[of_graph], size or _ANY_SIZE) for of_graph, size in zip(members, sizes, strict=True)
        ]


def _captured_size(label: str) -> int:
    match = _SIZE_LABEL.fullmatch(label)
    return int(match[1]) if match else 0


def _step_tokens(label: str) -> int:
    step = step_label(label)
    if step is None or (step.prompts and not step.tokens):
        return 0
    return step.tokens or step.requests or 0


def _sizes_at(ranges: Ranges, time: Ints, size_of: Callable[[str], int]) -> Ints:
    """The size that the latest label before each time states, or 0."""
    size = take(np.array(list(map(size_of, ranges.label.texts)), np.int64), ranges.label.codes, 0)
    rows = rows_where(size > 0)
    rows = rows[np.argsort(ranges.start[rows], kind="stable")]
    return take(size[rows], np.searchsorted(ranges.start[rows], time, side="right") - 1, 0)


@dataclass(frozen=True)
class _Candidates:
    """The graphs of one recording that a replay could be. The layers of a piecewise model are several alike."""

    recording: Recording
    pairings: dict[int, Ints]
    has_sure_shapes: bool


class _Recordings:
    """The trace itself and the capture files beside it. A server writes dozens, so each is read only when needed."""

    def __init__(self, main: Recording, companions: Sequence[Path], read: Callable[[Path], Recording]) -> None:
        self._main, self._read = main, read
        self._sizes = _listed_sizes(companions)
        self._opened: dict[Path, Recording | None] = {}
        self.notices: list[Notice] = []

    def fit(self, kernels: Texts, is_copy: Mask, tokens: int) -> _Candidates | None:
        """A server replays the smallest graph that holds the step's tokens."""
        for recording in self._large_enough(tokens):
            graphs = recording.graphs
            tried = {n: graph.pairing(kernels, is_copy) for n, graph in enumerate(graphs) if graph.size >= tokens}
            pairings = {n: pairing for n, pairing in tried.items() if pairing is not None}
            if pairings:
                smallest = min(graphs[n].size for n in pairings)
                possible = [graphs[n] for n in pairings if not tokens or graphs[n].size == smallest]
                is_sure = len({tuple(graph.nodes.shapes.values("")) for graph in possible}) == 1
                pairings = {n: pairing for n, pairing in pairings.items() if graphs[n].size == smallest}
                return _Candidates(recording, pairings, is_sure and (tokens > 0 or len(self._sizes) < 2))
        return None

    def _large_enough(self, tokens: int) -> Iterator[Recording]:
        yield self._main
        for path in sorted((path for path, size in self._sizes.items() if size >= tokens), key=self._sizes.__getitem__):
            if path not in self._opened:
                self._opened[path] = None
                try:
                    self._opened[path] = self._read(path)
                except InputError as error:
                    self.notices.append(left_out(error, "graph_capture_left_out"))
            if recording := self._opened[path]:
                yield recording


def _listed_sizes(companions: Sequence[Path]) -> dict[Path, int]:
    listed: dict[str, int] = {}
    for path in companions:
        if path.name == DETAILS_FILE:
            with suppress(InputError, msgspec.DecodeError):  # It only saves time: each trace states its size too.
                entries = msgspec.json.decode(read_text(path), type=list[_ListedCapture], strict=False)
                listed = {Path(entry.file).name: entry.batch_size for entry in entries}
    return {path: listed.get(path.name, _ANY_SIZE) for path in companions if path.name != DETAILS_FILE}


def with_graph_captures(main: Recording, companions: Sequence[Path], read: Callable[[Path], Recording]) -> Trace:
    """The trace, with the ranges of the captures that it replays, on separate threads."""
    trace, work = main.trace, main.trace.work
    rows = rows_where(work.graph & (work.thread >= 0))
    if not len(rows) and sum(len(graph.nodes) for graph in main.graphs) > _MOSTLY_CAPTURE * len(work):
        return replace(trace, notices=[*trace.notices, notice("only_graph_capture")])
    if not len(rows) or not (companions or main.graphs):
        return trace
    recordings = _Recordings(main, companions, read)
    thread, launch = np.full(len(work), -1, np.int32), np.full(len(work), NO_TIME)
    is_unsure = np.zeros(len(work), np.bool_)
    first_threads, free_thread, graph = {id(main): 0}, _thread_count(main), -1
    for replay, fit in _fitted_replays(main.trace, rows, recordings):
        if id(fit.recording) not in first_threads:
            first_threads[id(fit.recording)] = free_thread
            trace = _with_ranges_of(trace, fit.recording, free_thread)
            free_thread += _thread_count(fit.recording)
        # Graphs that are alike are replayed in the order in which they were captured.
        graph = graph + 1 if graph + 1 in fit.pairings else min(fit.pairings)
        nodes, node = fit.recording.graphs[graph].nodes, fit.pairings[graph]
        replay, node = replay[node >= 0], node[node >= 0]
        thread[replay] = nodes.thread[node] + first_threads[id(fit.recording)]
        launch[replay], is_unsure[replay] = nodes.start[node], not fit.has_sure_shapes
    shapes = Names.of([UNKNOWN_SHAPES], np.where(is_unsure, 0, -1))
    work = work.replace(capture_thread=thread, capture_launch=launch, input_shapes=shapes)
    notices = trace.notices + recordings.notices
    unpaired = float((thread[rows] < 0).mean())
    if unpaired > _NOTABLE_UNPAIRED_SHARE:
        notices.append(notice("graphs_not_captured", share=unpaired))
    return replace(trace, work=work, notices=notices)


def _fitted_replays(trace: Trace, rows: Ints, recordings: _Recordings) -> Iterator[tuple[Ints, _Candidates]]:
    """The rows of each replay that has a capture, in the order of their starts."""
    work = trace.work
    rows = rows[np.lexsort((work.start[rows], work.launch[rows]))]
    _, first = group(work.launch[rows])
    tokens = _sizes_at(trace.ranges, work.launch[rows[first]], _step_tokens)
    # ROCm replays a copy or a fill as a kernel.
    is_copy = (work.kind == Kind.COPY) | work.name.where(lambda name: look_up(name).has(Trait.ROCM_COPY))
    fits: dict[tuple[bytes, int], _Candidates | None] = {}
    for replay, size in zip(np.split(rows, first[1:]), tokens.tolist(), strict=True):
        key = work.name.codes[replay].tobytes(), size
        if key not in fits:
            fits[key] = recordings.fit(work.name[replay].values(""), is_copy[replay], size)
        if fit := fits[key]:
            yield replay, fit


def _thread_count(recording: Recording) -> int:
    return int(max(recording.trace.ranges.thread.max(initial=-1), recording.calls.thread.max(initial=-1))) + 1


def _with_ranges_of(trace: Trace, recording: Recording, first_thread: int) -> Trace:
    ranges, links = recording.trace.ranges, recording.trace.links
    ranges = ranges.replace(thread=ranges.thread + first_thread)[ranges.end > NO_TIME]
    links = links.replace(thread=links.thread + first_thread, forward_thread=links.forward_thread + first_thread)
    return replace(
        trace,
        ranges=Ranges.concat([trace.ranges, ranges]),
        links=AutogradLinks.concat([trace.links, links]),
        capture_threads=(*trace.capture_threads, *range(first_thread, first_thread + _thread_count(recording))),
    )
