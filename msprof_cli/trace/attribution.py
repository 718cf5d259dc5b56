"""Giving each piece of device work its step, op and module. Only `Rank` calls this."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from msprof_cli.arrays import Ints, Mask, Texts, rows_where, sums
from msprof_cli.trace import opening
from msprof_cli.trace.collectives import serves_the_model
from msprof_cli.trace.inference.period import period_edges
from msprof_cli.trace.inference.structure import Inference
from msprof_cli.trace.kernels.letters import MATMULS, Letter
from msprof_cli.trace.marks import OWN_RANGES, MarkOptions, RangeRoles, Role, read_marks
from msprof_cli.trace.model import Kind, Trace
from msprof_cli.trace.module_calls import (
    ModuleCalls,
    Owners,
    link_nodes,
    program_sites,
    replayed_calls,
    with_captured_owners,
)
from msprof_cli.trace.modules import INFERRED, MARKS, Modules
from msprof_cli.trace.ops import Ops, find_ops, op_names
from msprof_cli.trace.own_ranges import tiles_the_work, with_own_ranges
from msprof_cli.trace.recorded import Recorded, read_recorded
from msprof_cli.trace.scopes import SCOPE_NAMES, Scopes, find_scopes
from msprof_cli.trace.serving import Batches, in_drafts, labelled_batches, with_draft_apart
from msprof_cli.trace.step_kinds import labelled_kinds
from msprof_cli.trace.steps import Steps, marked_steps, steps_between, steps_from_calls, steps_to_updates
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT, Tree, rolled_up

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
    replayed_calls: tuple[Ints, Ints]
    """Each call of a module that a graph replay repeats, and a piece of work in it."""
    scopes: Scopes | None
    """Where the kernels' names give the modules, and no range does."""
    recorded: Recorded
    inference: Inference
    batches: Batches
    """As a server's labels give them."""
    is_draft: Mask

    def markers(self) -> list[str]:
        return sorted([*self.marks.markers(), SCOPE_NAMES]) if self.scopes else self.marks.markers()


class _Marked(NamedTuple):
    marks: RangeRoles
    calls: ModuleCalls
    at_launch: Owners
    owners: Owners


def attribute(trace: Trace, options: MarkOptions) -> Attribution:
    work = trace.work
    marks = read_marks(trace.ranges, options)
    has_marks = any(meaning.role == Role.MODULE for meaning in marks.meanings)
    scopes = None if has_marks else find_scopes(trace)
    is_free = not (has_marks or scopes or options.module_pattern or options.domains)
    marks, calls, at_launch, owners = (is_free and _by_own_ranges(trace, marks)) or _by_marks(trace, marks)
    ops = find_ops(trace, marks, calls.nest, owners.call, program_sites(work))
    recorded = read_recorded(trace, marks, owners, ops, scopes)
    inference = Inference(work, trace.path, recorded)
    marked = marked_steps(trace, marks)
    steps = marked if len(marked) else _unmarked_steps(trace, marks, calls, at_launch, inference)
    kinds, replayed = labelled_kinds(trace, marks, steps), replayed_calls(work, calls, at_launch.call, owners.call)
    served = labelled_batches(trace, marks, steps), in_drafts(trace, marks, work.launch)
    return Attribution(marks, calls, marked, steps, kinds, ops, owners, replayed, scopes, recorded, inference, *served)


def _by_marks(trace: Trace, marks: RangeRoles) -> _Marked:
    calls = ModuleCalls(trace, marks, link_nodes(trace, marks))
    at_launch = calls.owners(trace.work.thread, trace.work.launch)
    return _Marked(marks, calls, at_launch, with_captured_owners(trace.work, calls, at_launch))


def _by_own_ranges(trace: Trace, marks: RangeRoles) -> _Marked | None:
    own = with_own_ranges(trace.ranges, marks)
    marked = own and _by_marks(trace, own)
    return marked if marked and tiles_the_work(trace.work, marked.owners) else None


def marked_modules(trace: Trace, attribution: Attribution, step: Ints, *, instances: bool) -> Modules:
    work, calls, owners, recorded = trace.work, attribution.calls, attribution.owners, attribution.recorded
    if attribution.scopes:
        tree, module, called, call_step = attribution.scopes.modules(step, instances=instances)
        return Modules(MARKS, tree, module, recorded.backward, recorded.recomputed, called, call_step)
    if instances:
        calls = calls.with_instances(attribution.marked_steps)
        owners = with_captured_owners(work, calls, calls.owners(work.thread, work.launch))
    is_forward = _is_forward_call(trace, calls)
    replayed_call, replayed_work = attribution.replayed_calls
    called = np.concatenate([calls.module[is_forward], calls.module[replayed_call]])
    call_step = np.concatenate([attribution.steps.at(calls.nest.start[is_forward]), step[replayed_work]])
    return Modules(MARKS, calls.tree, owners.module, owners.backward, recorded.recomputed, called, call_step, calls)


def inferred_modules(attribution: Attribution, step: Ints, *, instances: bool) -> Modules:
    return with_draft_apart(
        *_inferred_with_calls(attribution.inference, step, instances=instances), attribution.is_draft
    )


def with_opaque_modules_opened(marked: Modules, inference: Inference, step: Ints, *, instances: bool) -> Modules:
    if len(marked.tree) == FIRST_MODULE_ID or not opening.may_hide_layers(marked, inference):
        return marked
    return opening.opened(marked, *_inferred_with_calls(inference, step, instances=instances), inference.work.duration)


def _inferred_with_calls(inference: Inference, step: Ints, *, instances: bool) -> tuple[Modules, Ints]:
    """Also a piece of work in each call."""
    found = inference.modules(step, instances=instances)
    call_step = step[found.call_work]
    modules = Modules(INFERRED, found.tree, found.module, found.backward, found.recomputed, found.called, call_step)
    return modules, found.call_work


def model_collectives(trace: Trace, attribution: Attribution, step: Ints) -> Mask:
    """The collectives that are known to serve the model, rather than to average its gradients."""
    work, recorded = trace.work, attribution.recorded
    is_models = np.zeros(len(work), np.bool_)
    rows = rows_where(work.kind == Kind.COMM)
    if len(rows) and recorded.backward.any():
        nodes = op_names(attribution.marks, attribution.calls.node_at(work.thread[rows], work.launch[rows]))
        is_matmul = attribution.inference.has_role(MATMULS) & ~recorded.in_optimizer
        is_models[rows] = serves_the_model(work, step, recorded.backward, nodes, is_matmul)
    return is_models


def _is_forward_call(trace: Trace, calls: ModuleCalls) -> Mask:
    """Not so a call that runs in backward, or one that was only recorded while a graph was captured."""
    return ~np.isin(calls.nest.thread, trace.capture_threads) & ~calls.in_backward & (calls.stated_phase <= 0)


def _unmarked_steps(
    trace: Trace, marks: RangeRoles, calls: ModuleCalls, at_launch: Owners, inference: Inference
) -> Steps:
    """From the calls of the root module if those cover the work, and else from the period of the kernels."""
    work, recorded = trace.work, inference.recorded
    # A program may open a range of its own any number of times in a step.
    root = None if OWN_RANGES in marks.markers() else _main_root(calls.tree, at_launch.module, work.duration)
    is_root_call = (calls.module == root) & _is_forward_call(trace, calls)
    replayed_ns = work.duration.sum(where=work.graph & (at_launch.module < FIRST_MODULE_ID))
    misses_steps = is_root_call.sum() < 2 or replayed_ns > _NOTABLE_REPLAYS * work.duration.sum()
    if misses_steps and len(work) and not trace.is_summary:
        edges = period_edges(inference)
        if edges is not None:
            return steps_between(edges, "period")
    starts = np.sort(calls.nest.start[is_root_call])
    if len(starts) < 2:
        return steps_from_calls(starts)
    is_compute = work.kind == Kind.COMPUTE
    updates = rows_where(
        is_compute & ~recorded.backward & (recorded.in_optimizer | inference.has_role(Letter.OPTIMIZER))
    )
    return steps_to_updates(starts, work.launch[recorded.backward], work.launch[updates])


def _main_root(tree: Tree, module: Ints, duration: Ints) -> int | None:
    """The root module that holds most of the time inside modules, if one does."""
    totals = rolled_up(tree.parents, sums(module, duration, len(tree)))
    roots = tree.children[ROOT]
    return next((root for root in roots if totals[root] * 2 > totals[roots].sum()), None)
