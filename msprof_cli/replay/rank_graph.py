"""Some steps of one rank as nodes and edges, with what each node's own time is spent on. This runs in a worker.

The host's events follow one another, and each launch leads to its work, on Ascend through the task queue. A blocking
call waits for the device. Time that no edge explains is the node's own, so unchanged the graph gives what was measured.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from msprof_cli.arrays import Arrays, Ints, Mask, group, maxima, minima, rows_where, take
from msprof_cli.replay import lanes
from msprof_cli.replay.graph import Link
from msprof_cli.trace.host import ANY_THREAD, LONG_PAUSE_NS, Cause, stall_cause
from msprof_cli.trace.model import NEVER, NO_TIME, HostCalls, Kind, Work
from msprof_cli.trace.timeline import Busy

_USUAL_PAUSE_NS = 1_000  # A queued kernel starts about this soon after the one before it.
_USUAL_LATENCY_NS = 5_000  # And one that finds the device idle, about this soon after its launch.
_MOST_LATENCY_NS = 100_000  # Work that starts later than this after its launch waited for something else.
_LEEWAY_FACTOR = 100  # Times that were rounded, or taken on two clocks, are off by less than this part of a wait.
_LONG_WAIT_NS, _DRY_FACTOR = 1_000_000, 20  # Work seldom ends by chance in the last twentieth of so long a pause.
_FULL_QUEUE = 256  # Runtimes hold a thousand launches or more, and some of those have no work that we see.
_LONGEST_LAUNCH_NS = 20_000  # A launch that takes longer while the queue is full was held back by the device.


class Spent(IntEnum):
    """What the device is busy with. The numbers go on from those of `Cause`, which say why it is not."""

    COMPUTE = len(Cause)
    COPY = len(Cause) + 1
    TRANSFER = len(Cause) + 2
    PEER_WAIT = len(Cause) + 3


CAUSE_NAMES = [*(cause.label for cause in Cause), *(spent.name.lower() for spent in Spent)]


class Window(NamedTuple):
    """Steps that follow one another."""

    rows: Ints
    """Their work, as rows of the rank's."""
    step: Ints
    """For each of those, its step's place in the arrays below."""
    numbers: Ints
    opening: int
    closing: Ints
    mark_end: Ints


@dataclass(frozen=True)
class RankGraph:
    """`work` is a place among the windows' rows, one window after another. `step` is the capture's own number."""

    time: Ints
    """When each node ended."""
    edges: Arrays
    """source, target, slack and link."""
    pieces: Arrays
    """The nodes' own times: node, ns, cause, work and step. Those of collectives are not here, but in `calls`."""
    calls: Arrays
    """Each collective or message: arrival and node, which are its start and end; duration, waited, work and step."""
    steps: Arrays
    """step, idle_ns, and the nodes opening and closing."""
    work: Arrays
    """For each piece of work, the nodes of its `end` and of its `issue` to the device, which may be -1."""


def build_graph(
    work: Work, windows: list[Window], syncs: HostCalls, stalls: HostCalls, *, has_task_queue: bool = False
) -> RankGraph:
    builder = _Builder()
    for window in windows:
        _WindowBuilder(builder, work, window, has_task_queue).build(syncs, stalls)
    return builder.finished()


class _Builder:
    def __init__(self) -> None:
        self.node_count = self.work_count = 0
        self._tables: dict[str, list[Arrays]] = {
            name: [] for name in ("nodes", "edges", "pieces", "calls", "steps", "work")
        }

    def add(self, table: str, **columns: Ints | int) -> None:
        self._tables[table].append(dict(zip(columns, np.broadcast_arrays(*columns.values()), strict=True)))

    def nodes(self, time: Ints) -> Ints:
        self.add("nodes", time=time)
        self.node_count += len(time)
        return np.arange(self.node_count - len(time), self.node_count)

    def finished(self) -> RankGraph:
        def table(name: str) -> Arrays:
            parts = self._tables[name]
            columns = {column: np.concatenate([part[column] for part in parts]) for column in parts[0]}
            return {column: values.astype(_TYPES.get(column, np.int32)) for column, values in columns.items()}

        return RankGraph(table("nodes")["time"], *map(table, ("edges", "pieces", "calls", "steps", "work")))


_TYPES = dict.fromkeys(("time", "slack", "ns", "duration", "waited", "idle_ns"), np.int64) | {
    "link": np.int8,
    "cause": np.int8,
}


class _EdgesInto:
    """The edges into some nodes, each with the time from which it let the node's own part begin."""

    def __init__(self, nodes: Ints, begin: Ints) -> None:
        self.nodes, self.begin = nodes, begin
        self.ready = np.full(len(nodes), NO_TIME)
        self._edges: list[tuple[Ints, Ints, Ints, Link]] = []

    def wait(self, places: Ints, source: Ints | int, ready: Ints | int, link: Link = Link.ORDER) -> None:
        ready = np.minimum(ready, self.begin[places])
        np.maximum.at(self.ready, places, ready)
        self._edges.append((places, np.broadcast_to(source, len(places)), ready, link))

    def write(self, builder: _Builder) -> None:
        for places, source, ready, link in self._edges:
            builder.add("edges", source=source, target=self.nodes[places], slack=self.ready[places] - ready, link=link)


class _ThreadEvents(NamedTuple):
    """What a thread does, with the work that it is about."""

    time: Ints
    thread: Ints
    work: Ints
    awaited: Ints
    """The work for which it had to wait, or -1."""


class _WindowBuilder:
    def __init__(self, builder: _Builder, all_work: Work, window: Window, has_task_queue: bool) -> None:
        self._builder, self._window, self._has_task_queue = builder, window, has_task_queue
        work = all_work[window.rows]
        # Work with no launch on record stays behind the work that ran before it.
        by_start = np.argsort(work.start, kind="stable")
        launch = work.launch[by_start]
        launch = launch[np.maximum.accumulate(np.where(launch == NO_TIME, 0, np.arange(len(launch))))]
        self._order = by_start[np.argsort(launch, kind="stable")]
        self._work, self._launch = work[self._order], np.sort(launch)
        self._origin = int(builder.nodes(np.array([window.opening]))[0])
        self._ends = builder.nodes(self._work.end)

    def build(self, syncs: HostCalls, stalls: HostCalls) -> None:
        issue_node, issue, mark_nodes = self._add_host(syncs, stalls)
        lane = lanes.lanes_of(self._work)
        self._add_device(lane, issue_node, issue)
        self._add_steps(lane, mark_nodes)
        back = np.argsort(self._order)
        self._builder.add("work", end=self._ends[back], issue=issue_node[back])
        self._builder.work_count += len(back)

    def _about(self, work: Ints) -> dict[str, Ints]:
        """The columns that say which work a row is about."""
        place = self._order[work]
        return {"work": place + self._builder.work_count, "step": self._window.numbers[self._window.step[place]]}

    def _add_pieces(self, nodes: Ints, ns: Ints, cause: Ints | int, work: Ints) -> None:
        rows = rows_where(ns > 0)
        causes = np.broadcast_to(cause, len(ns))[rows]
        self._builder.add("pieces", node=nodes[rows], ns=ns[rows], cause=causes, **self._about(work[rows]))

    def _add_host(self, syncs: HostCalls, stalls: HostCalls) -> tuple[Ints, Ints, Ints]:
        """Returns the node and the time at which each piece of work was issued, and the node of each mark's end."""
        work, marks = self._work, self._window.mark_end
        issue_node, issue, mark_nodes = np.full(len(work), -1), np.full(len(work), NO_TIME), np.full(len(marks), -1)
        launched = rows_where((work.launch != NO_TIME) & (work.thread >= 0))
        if not len(launched):
            return issue_node, issue, mark_nodes
        is_queued = (work.issuer >= 0) & (work.issuer != work.thread)
        # A call that outlasts its work, as a copy to the host does, launches it and then waits for it.
        blocks = (work.issued >= work.end) & ~work.graph & ~is_queued
        handed_over = np.minimum(np.maximum(work.issued, work.launch), work.start)
        call_time = np.where(is_queued | blocks, np.minimum(work.launch, work.start), handed_over)
        call, first = group(work.thread[launched], work.launch[launched])  # A graph's work has one launch.
        first = launched[first]
        nothing = np.full(len(first), -1)
        launches = _ThreadEvents(
            minima(call, call_time[launched], len(first), NEVER), work.thread[first], first, nothing
        )
        blocked = launched[blocks[launched]]
        returns = _ThreadEvents(work.issued[blocked], work.thread[blocked], blocked, blocked)

        # Forward and backward take turns on two threads, which is as if one thread ran both.
        model_threads = np.unique(work.thread[launched[work.kind[launched] != Kind.COPY]])
        main_thread = int(np.append(model_threads, work.thread[launched[0]])[0])
        marked = rows_where((marks > NO_TIME) & (marks <= self._window.closing))
        mark_ends = self._events_at(marks[marked], np.full(len(marked), main_thread))
        parts = launches, returns, mark_ends, *self._blocking_calls(syncs, np.unique(work.thread[launched]))
        events = _ThreadEvents(*map(np.concatenate, zip(*parts, strict=True)))
        is_slow_call = np.append((work.issued - work.launch > _LONGEST_LAUNCH_NS) | is_queued, False)
        may_be_held = is_slow_call[np.where(np.arange(len(events.time)) < len(first), events.work, -1)]
        chain = np.where(np.isin(events.thread, model_threads), main_thread, events.thread)
        nodes = self._add_chains(events, chain, may_be_held, stalls, Cause.LAUNCH_BOUND)
        issue_node[launched], issue[launched] = nodes[call], launches.time[call]
        mark_nodes[marked] = nodes[len(first) + len(blocked) :][: len(marked)]

        queued = launched[is_queued[launched]]
        if len(queued):
            task, first = group(issue_node[queued], work.issued[queued])
            first = queued[first]
            time = np.maximum(minima(task, handed_over[queued], len(first), NEVER), issue[first])
            tasks = _ThreadEvents(time, work.issuer[first], first, np.full(len(first), -1))
            asked = issue_node[first], issue[first]
            nodes = self._add_chains(
                tasks, tasks.thread, np.ones(len(first), np.bool_), stalls, Cause.TASK_QUEUE, asked
            )
            issue_node[queued], issue[queued] = nodes[task], time[task]
        return issue_node, issue, mark_nodes

    def _events_at(self, time: Ints, thread: Ints) -> _ThreadEvents:
        last_launched = (np.searchsorted(self._launch, time, "right") - 1).clip(0)
        return _ThreadEvents(time, thread, last_launched, np.full(len(time), -1))

    def _blocking_calls(self, syncs: HostCalls, threads: Ints) -> tuple[_ThreadEvents, _ThreadEvents]:
        """Their starts and their ends. Each waits for the last to end by then of the work launched so far."""
        window = self._window
        earliest = min(window.opening, self._launch[self._launch > NO_TIME][0])
        syncs = syncs[np.isin(syncs.thread, threads) & (syncs.start >= earliest) & (syncs.end <= window.closing[-1])]
        awaited = lanes.last_to_end(self._work, syncs.end, np.searchsorted(self._launch, syncs.start, "right"))
        starts = self._events_at(syncs.start, syncs.thread)
        return starts, starts._replace(time=syncs.end, awaited=awaited)

    def _add_chains(
        self,
        events: _ThreadEvents,
        chain: Ints,
        may_be_held: Mask,
        stalls: HostCalls,
        cause: Cause,
        asked: tuple[Ints, Ints] | None = None,
    ) -> Ints:
        """The events of a chain follow one another. `asked` has the node and the time that each waits for too."""
        work, time, everything = self._work, events.time, np.arange(len(events.time))
        waits = _EdgesInto(self._builder.nodes(time), time)
        order = np.lexsort((events.awaited < 0, time, chain))
        follows = np.append(False, chain[order[1:]] == chain[order[:-1]])
        previous = order[rows_where(follows) - 1]
        waits.wait(order[follows], waits.nodes[previous], time[previous])
        waits.wait(order[~follows], self._origin, self._window.opening)
        if asked:
            waits.wait(everything, *asked)

        # With its queue full, the host goes at the device's pace.
        backlog = events.work - np.searchsorted(np.sort(work.end), time)
        held = rows_where(may_be_held & (backlog >= _FULL_QUEUE) & (time - waits.ready > _LONGEST_LAUNCH_NS))
        released_by = lanes.last_to_end(work, time[held], events.work[held])
        held, released_by = held[released_by >= 0], released_by[released_by >= 0]
        waits.wait(held, self._ends[released_by], time[held] - _USUAL_LATENCY_NS)

        if asked is None:
            self._wait_unrecorded(waits, events)

        blocked = rows_where(events.awaited >= 0)
        waits.wait(blocked, self._ends[events.awaited[blocked]], work.end[events.awaited[blocked]], Link.BLOCKING)
        waits.write(self._builder)
        rest_ns = self._add_stalls(waits, events, stalls)
        causes = np.where(rest_ns >= LONG_PAUSE_NS, Cause.HOST_WORK, cause) if cause == Cause.LAUNCH_BOUND else cause
        self._add_pieces(waits.nodes, rest_ns, np.where(events.awaited >= 0, Cause.BLOCKING_CALL, causes), events.work)
        return waits.nodes

    def _wait_unrecorded(self, waits: _EdgesInto, events: _ThreadEvents) -> None:
        """A long pause that ends just after the device has run dry was a wait for it, in a call not on record."""
        work, pause_ns = self._work, events.time - waits.ready
        paused = rows_where((pause_ns >= _LONG_WAIT_NS) & (events.awaited < 0))
        time, launched = events.time[paused], np.searchsorted(self._launch, waits.ready[paused], "right")
        awaited = lanes.last_to_end(work, time, launched)
        computes_until = np.maximum.accumulate(np.where(work.kind == Kind.COMPUTE, work.end, NO_TIME))
        ended = take(work.end, awaited, NO_TIME)
        is_dry = (awaited >= 0) & (take(computes_until, launched - 1, NO_TIME) <= ended)
        is_dry &= ended >= time - pause_ns[paused] // _DRY_FACTOR
        waits.wait(paused[is_dry], self._ends[awaited[is_dry]], ended[is_dry], Link.BLOCKING)

    def _add_stalls(self, waits: _EdgesInto, events: _ThreadEvents, stalls: HostCalls) -> Ints:
        """Each cause gets the part of the events' own time that the earlier ones leave. Returns the rest."""
        cause = take(np.array([stall_cause(name) for name in stalls.name.texts], np.int64), stalls.name.codes)
        # A collection holds the interpreter's lock, whichever thread runs it.
        threads = np.append(events.thread, ANY_THREAD)
        rows = rows_where(np.isin(stalls.thread, threads) | (cause == Cause.GARBAGE_COLLECTION))
        rows = rows[np.argsort(stalls.start[rows], kind="stable")]
        explained_ns = np.zeros(len(events.time), np.int64)
        for number in np.unique(cause[rows]).tolist():
            stalled_ns = Busy(stalls.start, stalls.end, rows[cause[rows] <= number]).between(waits.ready, events.time)
            self._add_pieces(waits.nodes, stalled_ns - explained_ns, number, events.work)
            explained_ns = stalled_ns
        rest_ns: Ints = events.time - waits.ready - explained_ns
        return rest_ns

    def _add_device(self, lane: Ints, issue_node: Ints, issue: Ints) -> None:
        """A collective has one more node, at which the rank arrives at it."""
        work, ends, everything = self._work, self._ends, np.arange(len(self._work))
        is_call = work.kind == Kind.COMM
        calls, begins = rows_where(is_call), ends.copy()
        begins[calls] = self._builder.nodes(work.start[calls])
        before, after = lanes.in_lane_order(work, lane)
        # Of work that overlaps on its lane, only the part after the work before it counts.
        start = work.start.copy()
        overlapping = ~is_call[after]
        start[after[overlapping]] = np.maximum(start[after], work.end[before])[overlapping]
        waits = _EdgesInto(begins, start)
        waits.wait(everything, self._origin, self._window.opening)
        is_beside = work.end[before] > start[after]
        waits.wait(after[~is_beside], ends[before[~is_beside]], work.end[before[~is_beside]])
        self._wait_beside(waits, rows_where(is_call & np.isin(everything, after[is_beside])), lane)
        awaited, waiting = lanes.forks_and_joins(work, lane)
        waits.wait(waiting, ends[awaited], work.end[awaited])

        # Work that started later than all that explains waited for whatever ended last.
        explained = np.maximum(waits.ready, issue + _USUAL_LATENCY_NS)
        late = rows_where(start - explained > _USUAL_LATENCY_NS)
        # After a long wait, an end that is on record a little later than the start is still its cause.
        leeway_ns = (start - explained)[late] // _LEEWAY_FACTOR
        just_after = lanes.last_to_end(work, start[late] + leeway_ns, late)
        awaited = np.where(just_after >= 0, just_after, lanes.last_to_end(work, start[late], late))
        is_cause = take(work.end, awaited, NO_TIME) > explained[late]
        waits.wait(late[is_cause], ends[awaited[is_cause]], work.end[awaited[is_cause]])

        issued = rows_where(issue_node >= 0)
        soonest = issue[issued] + _USUAL_LATENCY_NS
        latest = np.clip(start[issued] - _USUAL_PAUSE_NS, issue[issued], issue[issued] + _MOST_LATENCY_NS)
        waits.wait(issued, issue_node[issued], np.where(soonest > waits.ready[issued], latest, soonest), Link.LAUNCH)
        waits.write(self._builder)

        was_queued = work.issued != NO_TIME
        if self._has_task_queue:  # With no runtime call, a task may still have sat in the host's queue.
            was_queued &= (work.issuer >= 0) | work.graph
        pause = np.where(was_queued, Cause.BETWEEN_KERNELS, Cause.UNKNOWN)
        self._add_pieces(begins, start - waits.ready, pause, everything)
        spent = np.where(work.kind == Kind.COPY, Spent.COPY, Spent.COMPUTE)
        self._add_pieces(ends, np.where(is_call, 0, work.end - start), spent, everything)
        times = {"duration": work.duration[calls], "waited": work.waited[calls]}
        self._builder.add("calls", arrival=begins[calls], node=ends[calls], **times, **self._about(calls))

    def _wait_beside(self, waits: _EdgesInto, calls: Ints, lane: Ints) -> None:
        """A call that begins while an earlier one of its lane still runs follows the last call that began there."""
        work = self._work
        order = rows_where(work.kind == Kind.COMM)
        order = order[np.lexsort((work.start[order], lane[order]))]
        previous = np.full(len(lane), -1)
        previous[order[1:]] = np.where(lane[order[1:]] == lane[order[:-1]], order[:-1], -1)
        calls = calls[previous[calls] >= 0]
        waits.wait(calls, waits.nodes[previous[calls]], work.start[previous[calls]])

    def _add_steps(self, lane: Ints, mark_nodes: Ints) -> None:
        """A step closes with its last work on any lane, or with its mark."""
        window, work, step = self._window, self._work, self._window.step[self._order]
        waits = _EdgesInto(self._builder.nodes(window.closing), window.closing)
        openings = np.append(self._origin, waits.nodes[:-1])
        everything = np.arange(len(openings))
        waits.wait(everything, openings, np.append(window.opening, window.closing[:-1]))
        cell, first = group(step, lane)
        last = rows_where(work.end == maxima(cell, work.end, len(first), NO_TIME)[cell])
        waits.wait(step[last], self._ends[last], work.end[last])
        marked = rows_where(mark_nodes >= 0)
        waits.wait(marked, mark_nodes[marked], window.mark_end[marked])
        waits.write(self._builder)
        last_work = maxima(step, np.arange(len(step)), len(openings), 0)
        self._add_pieces(waits.nodes, window.closing - waits.ready, Cause.UNKNOWN, last_work)
        opening = np.append(window.opening, window.closing[:-1])
        busy_ns = Busy(work.start, work.end, np.argsort(work.start, kind="stable")).between(opening, window.closing)
        idle_ns = window.closing - opening - busy_ns
        self._builder.add("steps", step=window.numbers, idle_ns=idle_ns, opening=openings, closing=waits.nodes)
