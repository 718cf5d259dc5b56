"""Giving each communication call its step, module and line, by the passes that place all other work."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from msprof_cli.arrays import Ints, minima, rows_where, take
from msprof_cli.notices import notice
from msprof_cli.trace.calls import DEFAULT_GROUP, NONE, Call, Dump, StepTimes, call_table
from msprof_cli.trace.host import UserCode
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.kernels.names import function_name
from msprof_cli.trace.model import NEVER, NO_TIME, Intervals, Kind, PeerWaits, Trace
from msprof_cli.trace.module_calls import program_sites
from msprof_cli.trace.pipeline import stage_pattern
from msprof_cli.trace.rank import Rank
from msprof_cli.trace.timeline import split_steps
from msprof_cli.trace.tree import FIRST_MODULE_ID
from msprof_cli.trace.waits import nearest_calls

_AWAITED = ("awaited", "awaited_ns", "others_ns", "awaited_at_once")


def placed_calls(rank: Rank) -> Dump:
    """A dump that comes with no timeline has placed its calls itself."""
    trace = rank.trace
    losses = [one for one in trace.notices if one.undermines]
    dump = replace(trace.dump or _kernels_as_calls(trace), simulated=trace.simulated, losses=losses)
    if not len(dump.calls) or (not len(trace.work) and not len(trace.ranges)):
        return dump
    if dump.issuers:
        thread, launch = np.array(dump.issuers).T
        step = rank.steps.at(launch)
    else:
        kernel = _kernel_of_each(dump.calls, trace)
        threads, launches = program_sites(trace.work)
        thread, launch = take(threads, kernel), take(launches, kernel, NO_TIME)
        step = take(rank.launch_step, kernel)
    numbers = rank.steps.numbers if rank.steps.source == "markers" else rank.steps.numbers[:0]
    module = rank.attribution.calls.owners(thread, launch).module
    paths = [
        path if number >= FIRST_MODULE_ID else None for number, path in enumerate(rank.attribution.calls.tree.paths)
    ]
    places: dict[str, Any] = {
        "step": np.where(step < 0, dump.calls["step"].to_numpy(), take(numbers, step, NONE)),
        "module": [paths[number] for number in module.tolist()],
        "site": UserCode(trace.frames).stacks(thread, launch),
    }
    if not dump.issuers and len(trace.work):
        places |= {"waited": take(trace.work.waited, kernel, 0)} | _awaited(dump, trace.peer_waits)
        dump = replace(dump, steps=_step_times(rank, numbers), stage_pattern=stage_pattern(rank, rank.launch_step))
    calls = dump.calls
    for name, values in places.items():
        column = calls.field(name)
        calls = calls.set_column(calls.column_names.index(name), column, pa.array(values, column.type))
    return replace(dump, calls=calls, issuers=[], stage=trace.stage)


def _kernels_as_calls(trace: Trace) -> Dump:
    work = trace.work[trace.work.kind == Kind.COMM]
    work = work[np.argsort(work.start, kind="stable")]
    groups = work.group.values(DEFAULT_GROUP)
    calls = []
    for name, group_name, start, end in zip(
        work.name.values(), groups, work.start.tolist(), work.end.tolist(), strict=True
    ):
        api = function_name(name)
        calls.append(Call(name, api, look_up(name).collective or api, group_name, start=start, end=end))
    return Dump(call_table(calls), notices=[notice("ungrouped_kernels")] if DEFAULT_GROUP in groups else [])


def _kernel_of_each(calls: pa.Table, trace: Trace) -> Ints:
    """The row of the work that has the call's start and end, or -1."""
    rows = rows_where(trace.work.kind == Kind.COMM)
    return take(rows, _same_times(trace.work[rows], calls))


def _same_times(rows: Intervals, calls: pa.Table) -> Ints:
    return nearest_calls(rows.start, rows.end, calls["start"].to_numpy(), calls["end"].to_numpy())


def _awaited(dump: Dump, waits: PeerWaits) -> dict[str, Ints]:
    """The calls' columns. It also notes the rank's own index in their groups."""
    row = _same_times(waits, dump.calls)
    own = zip(dump.calls["group"].to_pylist(), take(waits.own_index, row).tolist(), strict=True)
    dump.own_index |= {name: index for name, index in own if index >= 0}
    return {
        name: take(values, row, NONE if name == "awaited" else 0) for name, values in waits.columns(*_AWAITED).items()
    }


def _step_times(rank: Rank, numbers: Ints) -> list[StepTimes]:
    steps = split_steps(rank.work, rank.launch_step, len(rank.steps)).steps
    first_work = minima(rank.launch_step, rank.work.start, len(rank.steps) + 1, NEVER)[steps.place]
    columns = (
        take(numbers, steps.place),
        steps.wall_ns,
        steps.compute_ns,
        steps.exposed_comm_ns,
        steps.idle_ns,
        first_work,
    )
    return [StepTimes(*row) for row in np.column_stack(columns).tolist()]
