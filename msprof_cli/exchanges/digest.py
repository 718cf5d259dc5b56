"""All that `match` wants of one rank, made in a worker: its calls in their places, and what could explain a delay."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from msprof_cli.arrays import Arrays, Ints, blocks, expand_spans, group, minima, rows_where, sums, take
from msprof_cli.columns import Columns, Names, name_column, number_column
from msprof_cli.errors import InputError
from msprof_cli.notices import notice
from msprof_cli.profile.load import digest_rank
from msprof_cli.profile.model import KeptGraph, RankSums
from msprof_cli.spelling import function_name
from msprof_cli.trace.calls import DEFAULT_GROUP, NONE, P2P_OPS, Call, Dump, StepTimes, call_table, op_of
from msprof_cli.trace.host import UserCode, user_frame
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import NEVER, NO_TIME, Intervals, Kind, PeerWaits, Trace, Work
from msprof_cli.trace.module_calls import program_sites
from msprof_cli.trace.modules import STRUCTURES
from msprof_cli.trace.pipeline import stage_pattern
from msprof_cli.trace.rank import Rank
from msprof_cli.trace.timeline import split_steps
from msprof_cli.trace.tree import FIRST_MODULE_ID
from msprof_cli.trace.waits import nearest_calls

_NOT_AN_ACTIVITY = re.compile(r"ProfilerStep#|gloo:|nccl:")
# The driver holds every rank's activity. This many rows take under a megabyte.
_MOST_ACTIVITY_ROWS = 20_000


class _NamedTimes(Columns):
    call_start: Ints = number_column(np.int64, NO_TIME)
    name: Names = name_column()
    ns: Ints = number_column(np.int64, 0)


class Activity(NamedTuple):
    """The time that a rank spent under each name, between each call and the end of the call before it."""

    host: _NamedTimes
    """A range's time includes that of the ranges inside it. Of very many rows, only the longest are kept."""
    longest_dropped_ns: int
    kernels: _NamedTimes
    """The same for kernels, but what is dropped stays in the sum, under no name."""


@dataclass(frozen=True)
class RankCalls:
    dump: Dump
    sums: dict[str, RankSums] = field(default_factory=dict)
    """By structure. There are none for a rank with no kernels in the chosen steps."""
    activity: Activity | None = None
    graph: KeptGraph | None = None


def digest_calls(rank: Rank, rank_count: int) -> RankCalls:
    trace = rank.trace
    losses = [warning for warning in trace.notices if warning.undermines]
    dump = replace(trace.dump or _kernels_as_calls(rank.work), simulated=trace.simulated, losses=losses)
    # A dump that comes with no timeline has placed its calls itself.
    if not len(dump.calls) or not (len(rank.work) or len(trace.ranges)):
        return RankCalls(dump)
    dump = _with_launched_ops(dump, rank.work)
    dump, activity = _place_calls(rank, dump), _activity_before_calls(trace, dump.calls)
    try:
        digests = digest_rank(rank, STRUCTURES, replayed_ranks=rank_count)
    except InputError:
        return RankCalls(dump, activity=activity)
    return RankCalls(dump, digests.sums, activity, digests.graph)


def _kernels_as_calls(work: Work) -> Dump:
    work = work[work.kind == Kind.COMM]
    work = work[np.argsort(work.start, kind="stable")]
    groups = work.group.values(DEFAULT_GROUP)
    calls = []
    for name, group_name, start, end in zip(
        work.name.values(), groups, work.start.tolist(), work.end.tolist(), strict=True
    ):
        api = function_name(name)
        calls.append(Call(name, api, look_up(name).collective or api, group_name, start=start, end=end))
    return Dump(call_table(calls), notices=[notice("ungrouped_kernels")] if DEFAULT_GROUP in groups else [])


def _with_launched_ops(dump: Dump, work: Work) -> Dump:
    """A call that is known only by its kernel's name takes the name of the op that launched it."""
    work = work[(work.kind == Kind.COMM) & ~work.collective.is_null()]
    if not len(work):
        return dump
    launched = dict(
        zip(zip(work.name.values(), work.start.tolist(), strict=True), work.collective.values(), strict=True)
    )
    names, apis, ops, starts = (dump.calls[column].to_pylist() for column in ("name", "api", "op", "start"))
    for row, (name, start) in enumerate(zip(names, starts, strict=True)):
        called = launched.get((name, start), "")
        is_by_kernel = apis[row] in (look_up(name).collective, function_name(name))
        # A send or a receive with no peer on record could not be paired as one.
        if is_by_kernel and look_up(called).collective not in (None, *P2P_OPS):
            apis[row] = ops[row] = op_of(called)
    calls = dump.calls
    for column, values in (("api", apis), ("op", ops)):
        place = calls.schema.get_field_index(column)
        calls = calls.set_column(place, column, pa.array(values, calls.schema.field(place).type))
    return replace(dump, calls=calls)


def _place_calls(rank: Rank, dump: Dump) -> Dump:
    """Give each call its step, module and line, by the passes that place all other work."""
    work, module_calls = rank.work, rank.attribution.calls
    numbers = rank.steps.numbers if rank.steps.source == "markers" else rank.steps.numbers[:0]
    columns: dict[str, Any] = {}
    if dump.issuers:
        thread, launch = np.array(dump.issuers).T
        step = rank.steps.at(launch)
    else:
        collectives = rows_where(work.kind == Kind.COMM)
        kernel = take(collectives, _with_same_times(work[collectives], dump.calls))
        threads, launches = program_sites(work)
        thread, launch = take(threads, kernel), take(launches, kernel, NO_TIME)
        step = take(rank.launch_step, kernel)
        if len(work):
            columns = {"waited": take(work.waited, kernel, 0)} | _awaited_peers(dump, rank.trace.peer_waits)
            dump = replace(dump, steps=_step_times(rank, numbers), stage_pattern=stage_pattern(rank, rank.launch_step))
    paths = [path if number >= FIRST_MODULE_ID else None for number, path in enumerate(module_calls.tree.paths)]
    columns |= {
        "step": np.where(step < 0, dump.calls["step"].to_numpy(), take(numbers, step, NONE)),
        "module": [paths[number] for number in module_calls.owners(thread, launch).module.tolist()],
        "site": UserCode(rank.trace.frames).stacks(thread, launch),
    }
    calls = dump.calls
    for name, values in columns.items():
        column = calls.field(name)
        calls = calls.set_column(calls.column_names.index(name), column, pa.array(values, column.type))
    return replace(dump, calls=calls, issuers=[], stage=rank.trace.stage)


def _with_same_times(rows: Intervals, calls: pa.Table) -> Ints:
    """For each call, the row that has its start and end, or -1."""
    return nearest_calls(rows.start, rows.end, calls["start"].to_numpy(), calls["end"].to_numpy())


def _awaited_peers(dump: Dump, waits: PeerWaits) -> Arrays:
    """The calls' columns. It also notes the rank's own index in their groups."""
    row = _with_same_times(waits, dump.calls)
    indexes = zip(dump.calls["group"].to_pylist(), take(waits.own_index, row).tolist(), strict=True)
    dump.own_index |= {name: index for name, index in indexes if index >= 0}
    figures = waits.columns("awaited_ns", "others_ns", "awaited_at_once")
    return {"awaited": take(waits.awaited, row, NONE)} | {
        name: take(values, row, 0) for name, values in figures.items()
    }


def _step_times(rank: Rank, numbers: Ints) -> list[StepTimes]:
    steps = split_steps(rank.work, rank.launch_step, len(rank.steps), rank.step_marks).steps
    first_work = minima(rank.launch_step, rank.work.start, len(rank.steps) + 1, NEVER)[steps.place]
    times = steps.wall_ns, steps.compute_ns, steps.exposed_comm_ns, steps.idle_ns, first_work
    return [StepTimes(*row) for row in np.column_stack([take(numbers, steps.place), *times]).tolist()]


def _activity_before_calls(trace: Trace, calls: pa.Table) -> Activity:
    start, end = calls["start"].to_numpy(), calls["end"].to_numpy()
    begun = np.maximum.accumulate(start)
    pauses = Intervals(start=np.clip(end[:-1], begun[:-1], begun[1:]), end=begun[1:])
    on_host = _NamedTimes.concat(
        _time_in_pauses(ranges, ranges.label.renamed(_activity_name), pauses, start[1:])
        for ranges in (trace.ranges, trace.frames)
    )
    longest_dropped_ns = _longest_dropped(on_host.ns)
    work = trace.work[trace.work.kind != Kind.COMM]
    kernels = _time_in_pauses(work, work.name.renamed(function_name), pauses, start[1:])
    is_named = kernels.ns > _longest_dropped(kernels.ns)
    kernels = kernels.replace(name=Names(np.where(is_named, kernels.name.codes, -1), kernels.name.texts))
    return Activity(on_host[on_host.ns > longest_dropped_ns], longest_dropped_ns, _sum_by_call_and_name(kernels))


def _activity_name(label: str) -> str | None:
    if _NOT_AN_ACTIVITY.match(label):
        return None
    return user_frame(label) or re.sub(r" (of \S+ object )?at 0x\w+", "", label)


def _time_in_pauses(spans: Intervals, names: Names, pauses: Intervals, call_start: Ints) -> _NamedTimes:
    """`pauses` are in order and do not overlap. A long span has a part in many of them."""

    def parts(block: slice) -> _NamedTimes:
        start, end = spans.start[block], spans.end[block]
        first = np.searchsorted(pauses.end, start, side="right")
        past = np.where(names[block].is_null(), first, np.searchsorted(pauses.start, end))
        span, pause = expand_spans(first, past)
        ns = np.minimum(end[span], pauses.end[pause]) - np.maximum(start[span], pauses.start[pause])
        return _sum_by_call_and_name(_NamedTimes(call_start=call_start[pause], name=names[block][span], ns=ns))

    return _sum_by_call_and_name(_NamedTimes.concat(map(parts, blocks(len(spans)))))


def _sum_by_call_and_name(times: _NamedTimes) -> _NamedTimes:
    row, first = group(times.call_start, times.name.codes)
    return times[first].replace(ns=sums(row, times.ns, len(first)))


def _longest_dropped(ns: Ints) -> int:
    return int(np.sort(ns)[-_MOST_ACTIVITY_ROWS - 1]) if len(ns) > _MOST_ACTIVITY_ROWS else 0


def time_by_name(times: _NamedTimes, call_starts: Ints) -> dict[str, int]:
    """Before the calls that have these starts, in the order of the names. What has no name is under an empty one."""
    chosen = times[np.isin(times.call_start, call_starts)]
    names, row = np.unique(chosen.name.values(""), return_inverse=True)
    return dict(zip(names.tolist(), sums(row, chosen.ns, len(names)).tolist(), strict=True))
