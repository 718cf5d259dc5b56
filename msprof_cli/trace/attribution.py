"""Giving each piece of device work its module, phase, op and step."""

from dataclasses import dataclass

import numpy as np

from msprof_cli.trace.arrays import sums
from msprof_cli.trace.backward import link_nodes
from msprof_cli.trace.marks import MarkOptions, Marks, read_marks
from msprof_cli.trace.model import Ints, Mask, Trace
from msprof_cli.trace.module_calls import ModuleCalls
from msprof_cli.trace.ops import Ops, find_ops
from msprof_cli.trace.steps import Steps, marked_steps, steps_from_calls
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT, Tree


@dataclass(frozen=True)
class Attribution:
    """The arrays have an item for each row of the trace's work."""

    marks: Marks
    calls: ModuleCalls
    steps: Steps
    module: Ints
    """A number in `tree`, whatever the step."""
    backward: Mask
    borrowed: Mask
    step: Ints
    """A place in `steps`, or -1."""
    ops: Ops

    @property
    def tree(self) -> Tree:
        return self.calls.tree


def attribute(trace: Trace, options: MarkOptions | None = None, *, instances: bool = False) -> Attribution:
    work = trace.work
    marks = read_marks(trace.ranges, options or MarkOptions())
    steps = marked_steps(trace, marks)
    calls = ModuleCalls(trace, marks, link_nodes(trace, marks), steps, instances=instances)
    owners = calls.owners(work["thread"].to_numpy(), work["launch"].to_numpy())
    if not len(steps):
        steps = steps_from_calls(_root_call_starts(calls, owners.module, (work["end"] - work["start"]).to_numpy()))
    ops = find_ops(trace, marks, calls.nest, owners.call)
    return Attribution(marks, calls, steps, owners.module, owners.backward, owners.borrowed, steps.of_work(work), ops)


def _root_call_starts(calls: ModuleCalls, module: Ints, duration: Ints) -> Ints:
    """The calls of the root module that holds most of the time inside modules, if one does."""
    tree = calls.tree
    totals = sums(module, duration, len(tree))
    for child in range(len(tree) - 1, FIRST_MODULE_ID - 1, -1):
        if tree.parents[child] != ROOT:
            totals[tree.parents[child]] += totals[child]
    roots = tree.children[ROOT]
    heaviest = [root for root in roots if totals[root] * 2 > totals[roots].sum()]
    starts: Ints = calls.nest.start[np.isin(calls.module, heaviest) & ~calls.recomputed]
    return starts
