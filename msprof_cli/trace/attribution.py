"""Giving each piece of device work its module, phase, op and step."""

from dataclasses import dataclass, replace

import numpy as np

from msprof_cli.trace.arrays import counts, sums, take
from msprof_cli.trace.backward import link_nodes
from msprof_cli.trace.marks import MarkOptions, RangeRoles, read_marks
from msprof_cli.trace.model import Ints, Mask, Trace
from msprof_cli.trace.module_calls import ModuleCalls
from msprof_cli.trace.ops import Ops, find_ops
from msprof_cli.trace.steps import Steps, marked_steps, steps_from_calls
from msprof_cli.trace.tree import OUTSIDE_ID, ROOT, Tree, rolled_up


@dataclass(frozen=True)
class Attribution:
    """The arrays have an item for each row of the trace's work."""

    marks: RangeRoles
    calls: ModuleCalls
    steps: Steps
    module: Ints
    """A number in `tree`."""
    backward: Mask
    borrowed: Mask
    step: Ints
    """A place in `steps`, or -1."""
    ops: Ops

    @property
    def tree(self) -> Tree:
        return self.calls.tree

    def steps_with_work(self) -> Mask:
        return counts(self.step, len(self.steps)) > 0

    def within(self, chosen: Mask) -> "Attribution":
        """With all work that is not in the chosen steps outside steps."""
        inside = take(chosen, self.step, False)
        if inside.all():
            return self
        step, module = np.where(inside, self.step, -1), np.where(inside, self.module, OUTSIDE_ID)
        return replace(self, step=step, module=module, backward=self.backward & inside)


def attribute(trace: Trace, options: MarkOptions | None = None, *, instances: bool = False) -> Attribution:
    work = trace.work
    marks = read_marks(trace.ranges, options or MarkOptions())
    steps = marked_steps(trace, marks)
    calls = ModuleCalls(trace, marks, link_nodes(trace, marks), steps, instances=instances)
    owners = calls.owners(work["thread"].to_numpy(), work["launch"].to_numpy())
    if not len(steps):
        duration = (work["end"] - work["start"]).to_numpy()
        steps = steps_from_calls(_root_call_starts(calls, owners.module, duration))
    ops = find_ops(trace, marks, calls.nest, owners.call)
    return Attribution(marks, calls, steps, owners.module, owners.backward, owners.borrowed, steps.of_work(work), ops)


def _root_call_starts(calls: ModuleCalls, module: Ints, duration: Ints) -> Ints:
    """The calls of the root module that holds most of the time inside modules, if one does."""
    tree = calls.tree
    totals = rolled_up(tree.parents, sums(module, duration, len(tree)))
    roots = tree.children[ROOT]
    heaviest = [root for root in roots if totals[root] * 2 > totals[roots].sum()]
    starts: Ints = calls.nest.start[np.isin(calls.module, heaviest) & ~calls.recomputed]
    return starts
