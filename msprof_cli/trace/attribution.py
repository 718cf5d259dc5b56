"""Giving each piece of device work its module, phase, op and step."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints, Mask, Texts, counts, rows_where, sums, take
from msprof_cli.trace.inference.period import period_edges
from msprof_cli.trace.inference.structure import Inference
from msprof_cli.trace.marks import MarkOptions, RangeRoles, read_marks
from msprof_cli.trace.model import NO_TIME, Trace
from msprof_cli.trace.module_calls import (
    ModuleCalls,
    Owners,
    link_nodes,
    program_sites,
    replayed_calls,
    with_captured_owners,
)
from msprof_cli.trace.ops import Ops, find_ops
from msprof_cli.trace.step_kinds import labelled_kinds, step_kinds
from msprof_cli.trace.steps import Completeness, Steps, check_steps, marked_steps, steps_between, steps_from_calls
from msprof_cli.trace.tree import FIRST_MODULE_ID, NO_MODULE_ID, OUTSIDE_ID, ROOT, Tree, rolled_up

Structure = Literal["marks", "inferred"]
MARKS: Structure = "marks"
INFERRED: Structure = "inferred"
_NOTABLE_REPLAYS = 0.01


@dataclass(frozen=True)
class Attribution:
    """`module`, `backward`, `borrowed` and `step` have an item for each row of the trace's work."""

    marks: RangeRoles
    calls: ModuleCalls
    inference: Inference
    steps: Steps
    kinds: Texts
    """Of each step."""
    completeness: Completeness
    step: Ints
    """A place in `steps`, or -1."""
    ops: Ops
    borrowed: Mask
    structure: Structure
    tree: Tree
    module: Ints
    backward: Mask
    called: Ints
    """For each forward call of a module: the module,"""
    call_step: Ints

    def steps_with_work(self) -> Mask:
        return counts(self.step, len(self.steps)) > 0

    def within(self, chosen: Mask) -> "Attribution":
        """With all work that is not in the chosen steps outside steps."""
        inside = take(chosen, self.step, False)
        found = replace(self, call_step=np.where(take(chosen, self.call_step, False), self.call_step, -1))
        if inside.all():
            return found
        step, module = np.where(inside, self.step, -1), np.where(inside, self.module, OUTSIDE_ID)
        return replace(found, step=step, module=module, backward=self.backward & inside)

    def inferred(self, *, instances: bool) -> "Attribution":
        """With the same steps and ops, but with modules and phases from the order of the kernels alone."""
        own = self.inference.modules(instances=instances)
        found = replace(self, structure=INFERRED, tree=own.tree, module=own.module, backward=own.backward)
        return replace(found, called=own.called, call_step=self.step[own.call_work])

    def module_at(self, thread: Ints, time: Ints, *, ahead: bool = False) -> Ints:
        """Where the host was. An inferred module is that of the work that it launched last, or `ahead`, next."""
        if self.structure == MARKS or not len(time):
            return self.calls.owners(thread, time).module
        launch = self.inference.work.launch
        order = np.argsort(launch, kind="stable")
        place = np.searchsorted(launch[order], time, side="right") - (not ahead)
        last = take(order, place.clip(max=len(order) - 1))
        module = take(self.module, np.where(take(launch, last, NO_TIME) > NO_TIME, last, -1), NO_MODULE_ID)
        return np.where(module == OUTSIDE_ID, NO_MODULE_ID, module)


def attribute(trace: Trace, options: MarkOptions | None = None, *, instances: bool = False) -> Attribution:
    """With the modules of the marks."""
    options = options or MarkOptions()
    work, inference = trace.work, Inference(trace.work, trace.path)
    marks = read_marks(trace.ranges, options)
    steps = marked_steps(trace, marks)
    calls = ModuleCalls(trace, marks, link_nodes(trace, marks))
    if instances:
        calls = calls.with_instances(steps)
    is_run = ~np.isin(calls.nest.thread, trace.capture_threads) & ~calls.recomputed
    live = calls.owners(work.thread, work.launch)
    owners = with_captured_owners(work, calls, live)
    if not len(steps):
        steps = _unmarked_steps(inference, calls, is_run, live)
    step = steps.of_work(work)
    labelled = labelled_kinds(trace, marks, steps)
    completeness = check_steps(trace, steps, step, pd.factorize(labelled)[0])
    kinds = step_kinds(work, step, labelled, completeness)

    replayed, replayed_work = replayed_calls(work, calls, live.call, owners.call)
    called = np.concatenate([calls.module[is_run], replayed])
    call_step = np.concatenate([steps.at(calls.nest.start[is_run]), step[replayed_work]])
    ops = find_ops(trace, marks, calls.nest, owners.call, program_sites(work))
    modules = MARKS, calls.tree, owners.module, owners.backward, called, call_step
    return Attribution(marks, calls, inference, steps, kinds, completeness, step, ops, owners.borrowed, *modules)


def _unmarked_steps(inference: Inference, calls: ModuleCalls, is_run: Mask, live: Owners) -> Steps:
    work = inference.work
    duration = work.duration
    root_calls = rows_where(np.isin(calls.module, _main_root(calls.tree, live.module, duration)) & is_run)
    # A step that is replayed whole does not call the root module.
    replays = duration.sum(where=work.graph & (live.module < FIRST_MODULE_ID))
    misses_steps = len(root_calls) < 2 or replays > _NOTABLE_REPLAYS * duration.sum()
    edges = period_edges(inference) if misses_steps and len(work) else None
    return steps_from_calls(calls.nest.start[root_calls]) if edges is None else steps_between(edges, "period")


def _main_root(tree: Tree, module: Ints, duration: Ints) -> list[int]:
    """The root module that holds most of the time inside modules, if one does."""
    totals = rolled_up(tree.parents, sums(module, duration, len(tree)))
    roots = tree.children[ROOT]
    return [root for root in roots if totals[root] * 2 > totals[roots].sum()]
