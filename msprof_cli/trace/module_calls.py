"""Giving each module range its path, and finding the module that owns an instant on a thread."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from msprof_cli import limits
from msprof_cli.arrays import Ints, Mask, code_type, group, maxima, places_in_groups, rows_where, take
from msprof_cli.trace.backward import Nodes
from msprof_cli.trace.marks import RangeRoles, Role, module_name
from msprof_cli.trace.model import NO_TIME, Trace, Work
from msprof_cli.trace.nesting import Nest
from msprof_cli.trace.steps import Steps
from msprof_cli.trace.tree import FIRST_MODULE_ID, NO_MODULE_ID, ROOT, Tree


@dataclass(frozen=True)
class Owners:
    module: Ints
    call: Ints
    """The module range open on the thread itself, or -1."""
    backward: Mask
    borrowed: Mask
    """Backward work with no link, charged to the range open on the main thread."""


class ModuleCalls:
    def __init__(self, trace: Trace, marks: RangeRoles, nodes: Nodes) -> None:
        self.nest = Nest(trace.ranges, marks.having(Role.MODULE))
        self._nodes = nodes
        self._path: Path = trace.path
        self._labels = [meaning.text for meaning in marks.meanings]
        self._label = marks.meaning[self.nest.rows]
        self.depth = self.nest.depths()
        limits.enforce("depth", deepest := int(self.depth.max(initial=0)), trace.path)
        self.depth = self.depth.astype(code_type(deepest))  # NumPy sorts narrow keys by radix.
        self._forward_call = self.nest.innermost(nodes.forward_thread, nodes.forward_start)

        node = nodes.nest.innermost(self.nest.thread, self.nest.start)
        self._autograd_threads = self._find_autograd_threads(trace, marks)
        self.recomputed: Mask = node >= 0
        """Calls that activation checkpointing repeats inside an autograd node."""
        self._main_thread = _commonest(self.nest.thread[~np.isin(self.nest.thread, self._autograd_threads)])
        self._name_calls(np.broadcast_to(np.int32(-1), len(self.nest)))

    def with_instances(self, steps: Steps) -> "ModuleCalls":
        """The same calls, with siblings of one name kept apart as `Layer#0`, `Layer#1` and so on."""
        numbered = copy.copy(self)
        numbered._name_calls(self._number_siblings(steps))
        return numbered

    def _name_calls(self, ordinal: Ints) -> None:
        self.tree = Tree()
        self.module: Ints = np.full(len(self.nest), NO_MODULE_ID, np.int32)
        self._ordinal = ordinal
        nodes = self._nodes
        node = nodes.nest.innermost(self.nest.thread, self.nest.start)
        # A recomputed call lacks its ancestors, so it is grafted where its node's forward op says that it belongs.
        grafted = self.recomputed & (take(self.nest.start, self.nest.parent, NO_TIME) < take(nodes.nest.start, node))
        self._name_levels(rows_where(~self.recomputed), grafted, node)
        self._name_levels(rows_where(self.recomputed), grafted, node)

    def owners(self, thread: Ints, time: Ints) -> Owners:
        call = self.nest.innermost(thread, time)
        module = take(self.module, call, NO_MODULE_ID)
        node = self._nodes.nest.innermost(thread, time)
        on_autograd_thread = np.isin(thread, self._autograd_threads)

        inside = rows_where(node >= 0)
        inside = inside[self._nodes.forward_thread[node[inside]] >= 0]
        follows_link = inside[take(self.nest.start, call[inside], NO_TIME) < self._nodes.nest.start[node[inside]]]
        module[follows_link] = take(self.module, self._forward_call[node[follows_link]], NO_MODULE_ID)

        borrowed = on_autograd_thread & (call < 0)
        borrowed[inside] = False
        rows = rows_where(borrowed)
        lent = self.nest.innermost(np.full(len(rows), self._main_thread), time[rows])
        module[rows], borrowed[rows] = take(self.module, lent, NO_MODULE_ID), lent >= 0
        return Owners(module, call, (node >= 0) | on_autograd_thread, borrowed)

    def _find_autograd_threads(self, trace: Trace, marks: RangeRoles) -> list[int]:
        """Threads so named, and threads that run nodes but no forward op that a node points to, and no step."""
        forward = {*pd.unique(self._nodes.forward_thread[self._forward_start_outside_nodes()])}
        forward |= {*pd.unique(trace.ranges.thread[marks.having(Role.STEP, Role.STEP_LABEL)])}
        outside_nodes = self._nodes.nest.innermost(self.nest.thread, self.nest.start) < 0
        forward |= {_commonest(self.nest.thread[outside_nodes])}
        running = {*pd.unique(self._nodes.nest.thread)} - forward if forward - {-1} else set()
        return sorted({int(thread) for thread in running} | trace.autograd_threads)

    def _forward_start_outside_nodes(self) -> Mask:
        return self._nodes.nest.innermost(self._nodes.forward_thread, self._nodes.forward_start) < 0

    def _number_siblings(self, steps: Steps) -> Ints:
        """Each call's place among the calls of that name in its parent (in its step, for a root), or -1 if alone."""
        parent = self.nest.parent
        pair, first = group(self._label, take(self._label, parent))
        name = pd.factorize(np.array([self._name(call) for call in first], object))[0][pair]
        step = np.where(parent < 0, steps.at(self.nest.start), -1)
        family = group(parent, step, name)[0]
        ordinal = places_in_groups(family)
        ordinal[(parent < 0) & ((step < 0) | self.recomputed)] = 0
        kin, first = group(take(name, parent), name)
        return np.where(maxima(kin, ordinal.astype(np.int64), len(first), 0)[kin] > 0, ordinal, -1)

    def _name(self, call: int) -> str:
        parent = self.nest.parent[call]
        return module_name(self._labels[self._label[call]], self._labels[self._label[parent]] if parent >= 0 else None)

    def _name_levels(self, calls: Ints, grafted: Mask, node: Ints) -> None:
        calls = calls[np.argsort(self.depth[calls], kind="stable")]
        for level in np.split(calls, np.flatnonzero(np.diff(self.depth[calls])) + 1):
            parent_call = self.nest.parent[level]
            graft = grafted[level]
            parent_call[graft] = self._forward_call[node[level[graft]]]
            parent = take(self.module, parent_call, ROOT)
            same, first = group(parent, self._label[level], take(self._label, parent_call), self._ordinal[level], graft)
            limits.enforce("modules", len(first), self._path)
            added = [
                self._graft(call, above, above_call) if grafted[call] else self._add(call, above)
                for call, above, above_call in zip(
                    *(a[first].tolist() for a in (level, parent, parent_call)), strict=True
                )
            ]
            self.module[level] = np.array(added, np.int32)[same]
            limits.enforce("modules", len(self.tree), self._path)

    def _add(self, call: int, parent: int) -> int:
        ordinal = self._ordinal[call]
        return self.tree.add(parent, self._name(call) + (f"#{ordinal}" if ordinal >= 0 else ""))

    def _graft(self, call: int, module: int, forward_call: int) -> int:
        """The forward twin of a recomputed call: around the node's forward op, or a child of what is around it."""
        label = self._labels[self._label[call]]
        while forward_call >= 0:
            around = int(self.module[forward_call])
            name = module_name(label, self._labels[self._label[forward_call]])
            if (twin := self.tree.ids.get(self.tree.path_under(around, name))) is not None:
                return twin
            if self._name(forward_call) == self._name(call):
                return around
            forward_call = self.nest.parent[forward_call]
        return self._add(call, ROOT if module == NO_MODULE_ID or self._name(call) in self.tree.ids else module)


def _commonest(threads: Ints) -> int:
    return int(np.bincount(threads).argmax()) if len(threads) else -1


def program_sites(work: Work) -> tuple[Ints, Ints]:
    """The thread and time at which the model's own code asked for each piece of work."""
    thread, launch = work.thread, work.launch
    is_captured = work.capture_thread >= 0
    if not is_captured.any():
        return thread, launch
    return np.where(is_captured, work.capture_thread, thread), np.where(is_captured, work.capture_launch, launch)


def with_captured_owners(work: Work, calls: ModuleCalls, live: Owners) -> Owners:
    """A kernel that was captured in no module stays in the module around its graph's launch."""
    if not (work.capture_thread >= 0).any():
        return live
    captured = calls.owners(*program_sites(work))
    module = np.where(captured.module >= FIRST_MODULE_ID, captured.module, live.module)
    return Owners(module, captured.call, captured.backward | live.backward, captured.borrowed)


def replayed_calls(work: Work, calls: ModuleCalls, live_call: Ints, captured_call: Ints) -> tuple[Ints, Ints]:
    """Each replay calls its modules again. Returns the module of each such call, and a piece of work in it."""
    launch, nest = work.launch, calls.nest
    rows = rows_where((work.capture_thread >= 0) & (work.thread >= 0))
    call = captured_call[rows]
    all_calls, all_rows = [call[:0]], [rows[:0]]
    while len(rows):
        # The modules around a graph's launch are running, and count themselves.
        is_inside = take(calls.depth, call) > take(calls.depth, live_call[rows])
        rows, call = rows[is_inside], call[is_inside]
        first = group(launch[rows], call)[1]
        all_calls.append(call[first])
        all_rows.append(rows[first])
        rows, call = rows[first], nest.parent[call[first]]
    call, rows = np.concatenate(all_calls), np.concatenate(all_rows)
    first = group(launch[rows], call)[1]
    first = first[~calls.recomputed[call[first]]]
    return calls.module[call[first]], rows[first]


def op_calls(work: Work, op: Ints) -> Ints:
    """`op`, with a number of its own for each replay of a captured op."""
    is_replayed: Mask = (work.capture_thread >= 0) & (op >= 0)
    if not is_replayed.any():
        return op
    numbers = op.copy()
    numbers[is_replayed] = op.max() + 1 + group(work.launch[is_replayed], op[is_replayed])[0]
    return numbers
