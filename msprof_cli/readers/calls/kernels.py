"""Calls from a profile that tells only its communication kernels, and what a `Trace` adds to any timed call."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from msprof_cli.readers.options import ReadOptions
from msprof_cli.readers.sources import identify, not_a_profile, read_source
from msprof_cli.trace.attribution import attribute
from msprof_cli.trace.calls import DEFAULT_GROUP, NONE, Call, Dump, call_table
from msprof_cli.trace.categories import collective_of, function_name
from msprof_cli.trace.model import Kind, Trace
from msprof_cli.trace.tree import FIRST_MODULE_ID

UNGROUPED = (
    "The kernels name no group, peer or size. They are taken to be on one group of all ranks, and are paired by order."
)


def traces_in(path: Path) -> Iterator[Trace]:
    if not (source := identify(path, asked_for=True)):
        raise not_a_profile(path)
    return read_source(source, ReadOptions())


def calls_in(trace: Trace) -> list[Call]:
    rows = np.flatnonzero(trace.work["kind"] == Kind.COMM)
    if not len(rows):
        return []
    rows = rows[np.argsort(trace.work["start"].to_numpy()[rows], kind="stable")]
    attribution, work = attribute(trace), trace.work.iloc[rows]
    steps = attribution.steps
    numbers = np.append(steps.numbers if steps.source == "markers" else np.full(len(steps), NONE), NONE)
    return [
        Call(
            name,
            function_name(name),
            collective_of(name) or function_name(name),
            group if isinstance(group, str) else DEFAULT_GROUP,
            step=step,
            module=attribution.tree.paths[module] if module >= FIRST_MODULE_ID else None,
            start=start,
            end=end,
        )
        for name, group, start, end, step, module in zip(
            map(str, work["name"]),
            *(work[column].tolist() for column in ("group", "start", "end")),
            numbers[attribution.step[rows]].tolist(),
            attribution.module[rows].tolist(),
            strict=True,
        )
    ]


def read_kernels(path: Path, rank: int | None = None) -> list[Dump]:
    dumps = []
    for trace in traces_in(path):
        calls = calls_in(trace)
        dump = Dump([path], rank if trace.rank is None else trace.rank, call_table(calls), simulated=trace.simulated)
        dump.process = trace.place
        dump.warnings += [UNGROUPED] if any(call.group == DEFAULT_GROUP for call in calls) else []
        dumps.append(dump)
    return dumps
