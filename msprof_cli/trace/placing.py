"""Giving each communication call its step, module and line, by the passes that place all other work."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from msprof_cli.notices import notice
from msprof_cli.trace.arrays import find, group, rows_where, take, values_of
from msprof_cli.trace.attribution import attribute
from msprof_cli.trace.calls import DEFAULT_GROUP, NONE, Call, Dump, call_table
from msprof_cli.trace.categories import collective_of, function_name
from msprof_cli.trace.host import UserCode
from msprof_cli.trace.model import NO_TIME, Ints, Kind, Trace
from msprof_cli.trace.replays import program_sites
from msprof_cli.trace.tree import FIRST_MODULE_ID


def placed_calls(trace: Trace) -> Dump:
    """A dump that comes with no timeline has placed its calls itself."""
    losses = [one for one in trace.notices if one.undermines]
    dump = replace(trace.dump or _kernels_as_calls(trace), simulated=trace.simulated, losses=losses)
    if not len(dump.calls) or (trace.work.empty and trace.ranges.empty):
        return dump
    found = attribute(trace)
    if dump.issuers:
        thread, launch = np.array(dump.issuers).T
        step = found.steps.at(launch)
    else:
        kernel = _kernel_of_each(dump.calls, trace)
        threads, launches = program_sites(trace.work)
        thread, launch = take(threads, kernel), take(launches, kernel, NO_TIME)
        step = take(found.step, kernel)
    numbers = found.steps.numbers if found.steps.source == "markers" else found.steps.numbers[:0]
    module = found.calls.owners(thread, launch).module
    paths = [path if number >= FIRST_MODULE_ID else None for number, path in enumerate(found.tree.paths)]
    places = {
        "step": take(numbers, step, NONE),
        "module": [paths[number] for number in module.tolist()],
        "site": UserCode(trace.frames).stacks(thread, launch),
    }
    calls = dump.calls
    for name, values in places.items():
        column = calls.field(name)
        calls = calls.set_column(calls.column_names.index(name), column, pa.array(values, column.type))
    return replace(dump, calls=calls, issuers=[])


def _kernels_as_calls(trace: Trace) -> Dump:
    work = trace.work[trace.work["kind"] == Kind.COMM].sort_values("start", kind="stable")
    groups = values_of(work["group"], DEFAULT_GROUP)
    calls = []
    for name, group_name, start, end in zip(work["name"], groups, work["start"], work["end"], strict=True):
        api = function_name(name)
        calls.append(Call(name, api, collective_of(name) or api, group_name, start=start, end=end))
    return Dump(call_table(calls), notices=[notice("ungrouped_kernels")] if DEFAULT_GROUP in groups else [])


def _kernel_of_each(calls: pa.Table, trace: Trace) -> Ints:
    """The row of the work that has the call's start and end, or -1."""
    rows = rows_where(trace.work["kind"].to_numpy() == Kind.COMM)
    times = (np.concatenate([trace.work[edge].to_numpy()[rows], calls[edge].to_numpy()]) for edge in ("start", "end"))
    span = group(*times)[0]
    return take(rows, find(span[: len(rows)], span[len(rows) :]))
