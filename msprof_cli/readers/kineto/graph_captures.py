"""Pairing the kernels of a graph replay with the launches that a Kineto trace recorded while the graph was captured."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, left_out, notice
from msprof_cli.readers.files import read_text
from msprof_cli.readers.gpu import KERNEL_LAUNCH, capture_numbers
from msprof_cli.readers.legacy.arrays import (
    codes_of,
    group,
    names,
    rows_where,
    subset,
    take,
    texts_of,
    values_of,
    where_text,
)
from msprof_cli.readers.legacy.model import UNKNOWN_SHAPES, Ints, Mask, Trace
from msprof_cli.readers.legacy.nesting import Nest
from msprof_cli.readers.legacy.stacking import concat
from msprof_cli.trace.kernels.lookup import Trait, look_up
from msprof_cli.trace.marks import step_label
from msprof_cli.trace.model import NO_TIME, Kind, Origin

DETAILS_FILE = "execution_details.json"
_COPY_LAUNCH = re.compile(r"Mem(cpy|set)\w*Async")
_SIZE_LABEL = re.compile(r"capture_(\d{1,9})_\w+")
_MATMUL_OP = re.compile(r"aten::(add|b|badd|_scaled_)?b?mm")
_ANY_SIZE = 2**62

Texts = npt.NDArray[Any]


class _ListedCapture(msgspec.Struct):
    file: str
    batch_size: int


@dataclass(frozen=True)
class _Graph:
    nodes: pd.DataFrame
    """Its launches in order: thread, start, is_copy, kernel (on ROCm), and the op around each with its shapes."""
    size: int
    """The tokens that it was captured for."""

    def pairing(self, kernels: Texts, is_copy: Mask) -> Ints | None:
        """For each piece of a replay, its node or -1. None if this is another graph."""
        nodes = rows_where(~self.nodes["is_copy"].to_numpy())
        order = _paired(self.nodes.iloc[nodes], kernels[~is_copy]) if len(nodes) == (~is_copy).sum() > 0 else None
        if order is None:
            return None
        node = np.full(len(kernels), -1)
        node[~is_copy] = nodes[order]
        if len(self.nodes) == len(kernels):
            node[is_copy] = rows_where(self.nodes["is_copy"].to_numpy())
        return node


def _paired(nodes: pd.DataFrame, kernels: Texts) -> Ints | None:
    """The nth launch of each name where launches are named. Else by position, if the ops bear that out."""
    if nodes["kernel"].notna().all():
        launched = nodes["kernel"].to_numpy(object)
        ours, theirs = np.argsort(kernels, kind="stable"), np.argsort(launched, kind="stable")
        return theirs[np.argsort(ours)] if (kernels[ours] == launched[theirs]).all() else None
    op = nodes["op"].fillna("").to_numpy(object)
    is_matmul = pd.Series([look_up(kernel).category == "matmul" for kernel in kernels])
    has_matmul = is_matmul.groupby(nodes["op_call"].to_numpy()).transform("any")
    for name, kernel, found in zip(op, kernels, has_matmul, strict=True):
        if (_MATMUL_OP.fullmatch(name) and not found) or (name.startswith("triton_") and name != kernel):
            return None
    return np.arange(len(kernels))


@dataclass(frozen=True)
class Recording:
    """A trace, with its runtime calls: start, thread, name, detail, and whether each `ran` work."""

    trace: Trace
    calls: pd.DataFrame

    @cached_property
    def graphs(self) -> list[_Graph]:
        calls = self.calls.assign(graph=capture_numbers(self.calls))
        calls = calls[(calls["graph"] >= 0) & ~calls["ran"]].sort_values("start", kind="stable")
        if calls.empty:
            return []
        calls = calls.assign(is_copy=where_text(calls["name"], _COPY_LAUNCH.search))
        launches = calls[where_text(calls["name"], KERNEL_LAUNCH.search) | calls["is_copy"]]
        graphs = [nodes for _, nodes in self._described(launches).groupby(launches["graph"])]
        starts = np.array([nodes["start"].iloc[0] for nodes in graphs], np.int64)
        sizes = _sizes_at(self.trace, starts, lambda label: (found := _SIZE_LABEL.fullmatch(label)) and int(found[1]))
        return [_Graph(nodes, size or _ANY_SIZE) for nodes, size in zip(graphs, sizes.tolist(), strict=True)]

    def _described(self, nodes: pd.DataFrame) -> pd.DataFrame:
        ranges = self.trace.ranges
        ops = Nest(ranges, ranges["origin"].to_numpy() == Origin.OP)
        op = take(ops.rows, ops.innermost(nodes["thread"].to_numpy(), nodes["start"].to_numpy()))
        around = {
            name: take(np.array(texts_of(ranges[name]), object), take(codes_of(ranges[name]), op), None)
            for name in ("label", "input_shapes")
        }
        columns = {"kernel": values_of(nodes["detail"]), "op": around["label"], "shapes": around["input_shapes"]}
        return nodes[["thread", "start", "is_copy"]].assign(**columns, op_call=op)


def _sizes_at(trace: Trace, time: Ints, size_of: Callable[[str], Any]) -> Ints:
    """The size that the latest label before each time states, or 0."""
    stated = np.array([size_of(label) or 0 for label in texts_of(trace.ranges["label"])], np.int64)
    size = take(stated, codes_of(trace.ranges["label"]), 0)
    rows = rows_where(size > 0)
    rows = rows[np.argsort(trace.ranges["start"].to_numpy()[rows], kind="stable")]
    return take(size[rows], np.searchsorted(trace.ranges["start"].to_numpy()[rows], time, side="right") - 1, 0)


@dataclass(frozen=True)
class _Candidates:
    """The graphs of one recording that a replay could be. The layers of a piecewise model are several alike."""

    recording: Recording
    pairings: dict[int, Ints]
    has_sure_shapes: bool


class _Recordings:
    """The trace itself and the capture files beside it. A server writes dozens, so each is read only when needed."""

    def __init__(self, own: Recording, companions: Sequence[Path], read: Callable[[Path], Recording]) -> None:
        self._own, self._read = own, read
        self._sizes = _listed_sizes(companions)
        self._opened: dict[Path, Recording | None] = {}
        self.notices: list[Notice] = []

    def fit(self, kernels: Texts, is_copy: Mask, tokens: int) -> _Candidates | None:
        """A server replays the smallest graph that holds the step's tokens."""
        for recording in self._large_enough(tokens):
            graphs = recording.graphs
            tried = {n: graph.pairing(kernels, is_copy) for n, graph in enumerate(graphs) if graph.size >= tokens}
            if pairings := {n: pairing for n, pairing in tried.items() if pairing is not None}:
                smallest = min(graphs[n].size for n in pairings)
                possible = [graphs[n] for n in pairings if not tokens or graphs[n].size == smallest]
                is_sure = len({tuple(graph.nodes["shapes"].fillna("")) for graph in possible}) == 1
                pairings = {n: pairing for n, pairing in pairings.items() if graphs[n].size == smallest}
                return _Candidates(recording, pairings, is_sure and (tokens > 0 or len(self._sizes) < 2))
        return None

    def _large_enough(self, tokens: int) -> Iterator[Recording]:
        yield self._own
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


def with_graph_captures(own: Recording, companions: Sequence[Path], read: Callable[[Path], Recording]) -> Trace:
    """The trace, with the ranges of the captures that it replays, on threads of their own."""
    trace, work = own.trace, own.trace.work
    rows = rows_where(work["graph"].to_numpy() & (work["thread"].to_numpy() >= 0))
    if not len(rows):
        captured = sum(len(graph.nodes) for graph in own.graphs)
        return replace(trace, notices=trace.notices + [notice("only_graph_capture")] * (captured > 2 * len(work)))
    if not companions and not own.graphs:
        return trace
    recordings = _Recordings(own, companions, read)
    thread, launch = np.full(len(work), -1, np.int32), np.full(len(work), NO_TIME)
    unsure = np.zeros(len(work), np.bool_)
    first_threads, used, previous = {id(own): 0}, [own], -1
    for replay, fit in _fitted_replays(trace, rows, recordings):
        if id(fit.recording) not in first_threads:
            first_threads[id(fit.recording)] = first_threads[id(used[-1])] + _thread_count(used[-1])
            used.append(fit.recording)
        previous = previous + 1 if previous + 1 in fit.pairings else min(fit.pairings)
        nodes, node = fit.recording.graphs[previous].nodes, fit.pairings[previous]
        replay, node = replay[node >= 0], node[node >= 0]
        thread[replay] = nodes["thread"].to_numpy()[node] + first_threads[id(fit.recording)]
        launch[replay], unsure[replay] = nodes["start"].to_numpy()[node], not fit.has_sure_shapes
    shapes = names([UNKNOWN_SHAPES], np.where(unsure, 0, -1))
    trace = replace(trace, work=work.assign(capture_thread=thread, capture_launch=launch, input_shapes=shapes))
    for recording in used[1:]:
        trace = _with_ranges_of(trace, recording, first_threads[id(recording)])
    unpaired = float((thread[rows] < 0).mean())
    notices = recordings.notices + [notice("graphs_not_captured", share=unpaired)] * (unpaired > 0.05)
    return replace(trace, notices=trace.notices + notices)


def _fitted_replays(trace: Trace, rows: Ints, recordings: _Recordings) -> Iterator[tuple[Ints, _Candidates]]:
    """The rows of each replay that has a capture, in the order of their starts."""
    work = trace.work
    launch, name = work["launch"].to_numpy(), codes_of(work["name"])
    rows = rows[np.lexsort((work["start"].to_numpy()[rows], launch[rows]))]
    first = group(launch[rows])[1]
    tokens = _sizes_at(trace, launch[rows[first]], lambda label: (found := step_label(label)) and found.tokens)
    # ROCm replays a copy or a fill as a kernel of its own.
    is_copy = where_text(work["name"], lambda name: look_up(name).has(Trait.ROCM_COPY))
    is_copy |= work["kind"].to_numpy() == Kind.COPY
    kernels = np.array(texts_of(work["name"]), object)
    fits: dict[tuple[bytes, int], _Candidates | None] = {}
    for replay, size in zip(np.split(rows, first[1:]), tokens.tolist(), strict=True):
        key = name[replay].tobytes(), size
        if key not in fits:
            fits[key] = recordings.fit(kernels[name[replay]], is_copy[replay], size)
        if fit := fits[key]:
            yield replay, fit


def _thread_count(recording: Recording) -> int:
    tables = recording.trace.ranges, recording.calls
    return max(int(rows["thread"].to_numpy().max(initial=-1)) for rows in tables) + 1


def _with_ranges_of(trace: Trace, recording: Recording, first_thread: int) -> Trace:
    ranges, links = recording.trace.ranges, recording.trace.links
    ranges = subset(ranges, (ranges["end"] > NO_TIME).to_numpy())
    moved = {name: links[name] + first_thread for name in ("thread", "forward_thread")}
    return replace(
        trace,
        ranges=concat([trace.ranges, ranges.assign(thread=ranges["thread"] + first_thread)]),
        links=concat([trace.links, links.assign(**moved)]),
        capture_threads=(*trace.capture_threads, *range(first_thread, first_thread + _thread_count(recording))),
    )
