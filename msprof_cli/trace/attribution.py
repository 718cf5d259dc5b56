"""Giving each piece of device work its step, op and module. Only `Rank` calls this."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from msprof_cli.arrays import Ints, Mask, Texts, sums
from msprof_cli.trace.inference.period import period_edges
from msprof_cli.trace.inference.structure import Inference
from msprof_cli.trace.marks import MarkOptions, RangeRoles, read_marks
from msprof_cli.trace.model import Trace
from msprof_cli.trace.module_calls import (
    ModuleCalls,
    Owners,
    link_nodes,
    program_sites,
    replayed_calls,
    with_captured_owners,
)
from msprof_cli.trace.ops import Ops, find_ops
from msprof_cli.trace.recorded import Recorded, read_recorded
from msprof_cli.trace.step_kinds import labelled_kinds
from msprof_cli.trace.steps import Steps, marked_steps, steps_between, steps_from_calls
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT, Tree, rolled_up

Structure = Literal["marks", "inferred"]
"""Where modules come from: the host's ranges, or the order of the kernels."""
MARKS: Structure = "marks"
INFERRED: Structure = "inferred"
STRUCTURES = MARKS, INFERRED

# With more of the time in graph replays outside modules, some step was replayed without a call of the root module.
_NOTABLE_REPLAYS = 0.01


@dataclass(frozen=True)
class Attribution:
    """All that needs the host's ranges. Those are a trace's largest table, and can go once this is made."""

    marks: RangeRoles
    calls: ModuleCalls
    marked_steps: Steps
    """There are none in a capture that does not mark its steps."""
    steps: Steps
    labelled_kinds: Texts
    """For each step, the kind that a server's label gives it, or an empty text."""
    ops: Ops
    owners: Owners
    """The marked module of each piece of work."""
    recorded: Recorded
    inference: Inference
    replayed_calls: tuple[Ints, Ints]
    """Each call of a module that a graph replay repeats, and a piece of work in it."""


@dataclass(frozen=True)
class Modules:
    """The modules of a rank's work, under one structure."""

    structure: Structure
    tree: Tree
    module: Ints
    """For each piece of work, its number in the tree."""
    backward: Mask
    recomputed: Mask
    called: Ints
    """For each forward call, the module that was called."""
    call_step: Ints
    """For each forward call, its step."""
    calls: ModuleCalls | None = None
    """The host's ranges, where those give the modules."""


def attribute(trace: Trace, options: MarkOptions) -> Attribution:
    work = trace.work
    marks = read_marks(trace.ranges, options)
    calls = ModuleCalls(trace, marks, link_nodes(trace, marks))
    at_launch = calls.owners(work.thread, work.launch)
    owners = with_captured_owners(work, calls, at_launch)
    ops = find_ops(trace, marks, calls.nest, owners.call, program_sites(work))
    recorded = read_recorded(trace, marks, owners, ops)
    inference = Inference(work, trace.path, recorded)
    marked = marked_steps(trace, marks)
    steps = marked if len(marked) else _unmarked_steps(trace, inference, calls, at_launch)
    return Attribution(
        marks,
        calls,
        marked,
        steps,
        labelled_kinds(trace, marks, steps),
        ops,
        owners,
        recorded,
        inference,
        replayed_calls(work, calls, at_launch.call, owners.call),
    )


def marked_modules(trace: Trace, attribution: Attribution, step: Ints, *, instances: bool) -> Modules:
    work, calls, owners = trace.work, attribution.calls, attribution.owners
    if instances:
        calls = calls.with_instances(attribution.marked_steps)
        owners = with_captured_owners(work, calls, calls.owners(work.thread, work.launch))
    is_forward = _is_forward_call(trace, calls)
    replayed_call, replayed_work = attribution.replayed_calls
    called = np.concatenate([calls.module[is_forward], calls.module[replayed_call]])
    call_step = np.concatenate([attribution.steps.at(calls.nest.start[is_forward]), step[replayed_work]])
    return Modules(
        MARKS, calls.tree, owners.module, owners.backward, attribution.recorded.recomputed, called, call_step, calls
    )


def inferred_modules(inference: Inference, step: Ints, *, instances: bool) -> Modules:
    inferred = inference.modules(step, instances=instances)
    call_step = step[inferred.call_work]
    return Modules(
        INFERRED, inferred.tree, inferred.module, inferred.backward, inferred.recomputed, inferred.called, call_step
    )


def _is_forward_call(trace: Trace, calls: ModuleCalls) -> Mask:
    """Not so a call that backward repeats, or one that was only recorded while a graph was captured."""
    return ~np.isin(calls.nest.thread, trace.capture_threads) & ~calls.recomputed


def _unmarked_steps(trace: Trace, inference: Inference, calls: ModuleCalls, at_launch: Owners) -> Steps:
    """From the calls of the root module if those cover the work, and else from the period of the kernels."""
    work = trace.work
    root = _main_root(calls.tree, at_launch.module, work.duration)
    is_root_call = (calls.module == root) & _is_forward_call(trace, calls)
    replayed_ns = work.duration.sum(where=work.graph & (at_launch.module < FIRST_MODULE_ID))
    misses_steps = is_root_call.sum() < 2 or replayed_ns > _NOTABLE_REPLAYS * work.duration.sum()
    if misses_steps and len(work):
        edges = period_edges(inference)
        if edges is not None:
            return steps_between(edges, "period")
    return steps_from_calls(calls.nest.start[is_root_call])


def _main_root(tree: Tree, module: Ints, duration: Ints) -> int | None:
    """The root module that holds most of the time inside modules, if one does."""
    totals = rolled_up(tree.parents, sums(module, duration, len(tree)))
    roots = tree.children[ROOT]
    return next((root for root in roots if totals[root] * 2 > totals[roots].sum()), None)
