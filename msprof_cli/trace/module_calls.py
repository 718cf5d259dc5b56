"""Finding the module that owns an instant on a thread: in forward, in backward, and in a graph's replay."""

import copy
from dataclasses import dataclass

import numpy as np

from msprof_cli import limits
from msprof_cli.arrays import Ints, Mask, code_type, counts, group, maxima, places_in_groups, rows_where, take
from msprof_cli.columns import Names, constant
from msprof_cli.trace.marks import RangeRoles, Role, module_name
from msprof_cli.trace.model import NO_TIME, Ranges, Trace, Work
from msprof_cli.trace.nesting import Nest
from msprof_cli.trace.steps import Steps
from msprof_cli.trace.tree import FIRST_MODULE_ID, NO_MODULE_ID, ROOT, Tree


@dataclass(frozen=True)
class Nodes:
    """Autograd nodes and their engine wrappers, each with the thread and start of its forward op where known."""

    nest: Nest
    forward_thread: Ints
    forward_start: Ints


def link_nodes(trace: Trace, marks: RangeRoles) -> Nodes:
    """Link each autograd node to the forward op that made it."""
    nest = Nest(trace.ranges, marks.having(Role.NODE, Role.ENGINE))
    if not len(nest):
        return Nodes(nest, nest.thread, nest.start)
    thread, start = _link_by_sequence(trace.ranges, marks, nest)

    # A link that the file states outranks one by sequence number.
    links = trace.links
    node = nest.innermost(links.thread, links.start)
    is_linked = take(nest.start, node, NO_TIME) == links.start
    thread[node[is_linked]] = links.forward_thread[is_linked]
    start[node[is_linked]] = links.forward_start[is_linked]

    # A wrapper also holds the work after its node, such as summing gradients, and takes its first node's link.
    is_engine = marks.role[nest.rows] == Role.ENGINE
    wrapped = rows_where(~is_engine & take(is_engine, nest.parent, False) & (thread >= 0))[::-1]
    thread[nest.parent[wrapped]], start[nest.parent[wrapped]] = thread[wrapped], start[wrapped]

    # A node with no link inside one that has a link, such as AccumulateGrad under a checkpoint, takes the outer one.
    while len(heirs := rows_where((thread < 0) & (take(thread, nest.parent) >= 0))):
        thread[heirs], start[heirs] = thread[nest.parent[heirs]], start[nest.parent[heirs]]
    return Nodes(nest, thread, start)


def _link_by_sequence(ranges: Ranges, marks: RangeRoles, nest: Nest) -> tuple[Ints, Ints]:
    """The thread and start of the last op with the node's sequence number to start before it.

    Many ops share a number, since the counter moves only when a node is made. Each thread has its own counter, so
    ops that checkpointing recomputes inside a node pair first with the nodes that are nested in a node too.
    """
    sequence, role = ranges.sequence, marks.role[nest.rows]
    ops = rows_where(marks.having(Role.OP, Role.FRAMEWORK_OP) & (sequence >= 0))
    is_recomputed = nest.innermost(ranges.thread[ops], ranges.start[ops]) >= 0
    has_wrapper = (role == Role.NODE) & (take(role, nest.parent) == Role.ENGINE)
    is_nested = nest.depths() > has_wrapper  # A node's own wrapper does not count as a level.

    forward_op = np.full(len(nest), -1, np.int32)
    attempts = (ops[is_recomputed], is_nested), (ops[~is_recomputed], True), (ops[is_recomputed], True)
    for candidates, may_pair in attempts:
        nodes = rows_where((forward_op < 0) & (sequence[nest.rows] >= 0) & may_pair)
        if len(nodes) and len(candidates):
            forward_op[nodes] = _latest_before(candidates, nest.rows[nodes], sequence, ranges.start)
    return take(ranges.thread, forward_op), take(ranges.start, forward_op, NO_TIME)


def _latest_before(ops: Ints, nodes: Ints, sequence: Ints, start: Ints) -> Ints:
    ops = ops[np.argsort(start[ops], kind="stable")]
    # A key has the sequence number in its high half and the place in time in its low half, so one search does.
    keys = np.sort((sequence[ops].astype(np.int64) << 32) | np.arange(len(ops)), kind="stable")
    wanted = (sequence[nodes].astype(np.int64) << 32) | np.searchsorted(start[ops], start[nodes])
    before = take(keys, np.searchsorted(keys, wanted) - 1)
    return take(ops, np.where(before >> 32 == sequence[nodes], before & 0xFFFFFFFF, -1))


@dataclass(frozen=True)
class Owners:
    module: Ints
    call: Ints
    """The module range open on the thread itself, or -1."""
    backward: Mask
    recomputed: Mask
    """Whether it lies in a call that backward repeats, and not in a node within that."""
    borrowed: Mask
    """Whether it is backward work with no link, and so is charged to the range open on the main thread."""


class ModuleCalls:
    """A call is a module range, known by its place in `nest`. `module` gives each call's number in `tree`."""

    def __init__(self, trace: Trace, marks: RangeRoles, nodes: Nodes) -> None:
        self.nest = Nest(trace.ranges, marks.having(Role.MODULE))
        self._nodes = nodes
        self._path = trace.path
        self._labels = [meaning.text for meaning in marks.meanings]
        self._label = marks.meaning[self.nest.rows]
        depth = self.nest.depths()
        deepest = int(depth.max(initial=0))
        limits.enforce("depth", deepest, trace.path)
        self.depth = depth.astype(code_type(deepest))
        self._forward_call = self.nest.innermost(nodes.forward_thread, nodes.forward_start)  # For each node.
        self._node = nodes.nest.innermost(self.nest.thread, self.nest.start)  # For each call.
        self._autograd_threads = sorted(trace.autograd_threads | self._find_backward_threads(trace, marks))
        self.stated_phase: Ints = self._inherit_phases(marks)
        """For each call, 1 if its label or an outer one says backward, 0 if forward, and else -1."""
        # A range that only backward opens, as around a custom function's collective, repeats nothing.
        is_first_run = (self._node < 0) & ~np.isin(self.nest.thread, self._autograd_threads)
        ran_forward = counts(self._label[is_first_run], len(self._labels)) > 0
        self._repeats: Mask = ~is_first_run & ran_forward[self._label] & (self.stated_phase < 0)
        self.in_backward: Mask = self._repeats | ((self._node >= 0) & (self.stated_phase < 0))
        """Calls inside an autograd node, or that activation checkpointing repeats on autograd's thread."""
        self._name_calls(constant(-1, np.int32, len(self.nest)))

    def _inherit_phases(self, marks: RangeRoles) -> Ints:
        stated = np.array([-1 if meaning.is_backward is None else meaning.is_backward for meaning in marks.meanings])
        if not (stated >= 0).any():
            return constant(-1, np.int8, len(self.nest))
        phase: Ints = stated.astype(np.int8)[self._label]
        while len(heirs := rows_where((phase < 0) & (take(phase, self.nest.parent) >= 0))):
            phase[heirs] = phase[self.nest.parent[heirs]]
        return phase

    def with_instances(self, steps: Steps) -> "ModuleCalls":
        """The same calls, with siblings of one name kept apart as `Layer#0`, `Layer#1` and so on."""
        numbered = copy.copy(self)
        numbered._name_calls(self._number_siblings(steps))
        return numbered

    def owners(self, thread: Ints, time: Ints) -> Owners:
        call = self.nest.innermost(thread, time)
        module = take(self.module, call, NO_MODULE_ID)
        node = self._nodes.nest.innermost(thread, time)
        on_autograd_thread = np.isin(thread, self._autograd_threads)

        # Work in a linked node belongs to the module of its forward op, unless a call began within the node.
        linked = rows_where(take(self._nodes.forward_thread, node) >= 0)
        follows_link = linked[take(self.nest.start, call[linked], NO_TIME) < self._nodes.nest.start[node[linked]]]
        stated_phase = take(self.stated_phase, call)
        follows_link = follows_link[stated_phase[follows_link] < 0]
        module[follows_link] = take(self.module, self._forward_call[node[follows_link]], NO_MODULE_ID)

        borrowed = on_autograd_thread & (call < 0)
        borrowed[linked] = False
        if borrowed.any():
            rows = rows_where(borrowed)
            main_thread = _commonest(self.nest.thread[~np.isin(self.nest.thread, self._autograd_threads)])
            main_call = self.nest.innermost(np.full(len(rows), main_thread), time[rows])
            module[rows], borrowed[rows] = take(self.module, main_call, NO_MODULE_ID), main_call >= 0
        backward = np.where(stated_phase < 0, (node >= 0) | on_autograd_thread, stated_phase > 0)
        recomputed = take(self._repeats, call, False)
        recomputed[recomputed] = self._node[call[recomputed]] == node[recomputed]
        return Owners(module, call, backward, recomputed, borrowed)

    def node_at(self, thread: Ints, time: Ints) -> Ints:
        """The autograd node that is open at each, as a row of the trace's ranges, or -1."""
        nest = self._nodes.nest
        return take(nest.rows, nest.innermost(thread, time))

    def _find_backward_threads(self, trace: Trace, marks: RangeRoles) -> set[int]:
        """The threads that run nodes, but no step, no forward op that a node points to, and not the most calls."""
        nodes = self._nodes
        if not len(nodes.nest):
            return set()
        is_first_run = nodes.nest.innermost(nodes.forward_thread, nodes.forward_start) < 0
        step_threads = trace.ranges.thread[marks.having(Role.STEP, Role.STEP_LABEL)]
        forward = np.union1d(nodes.forward_thread[is_first_run], step_threads).tolist()
        forward.append(_commonest(self.nest.thread[self._node < 0]))
        if max(forward) < 0:  # Nothing shows where forward ran, so it may have run on any of them.
            return set()
        return set(np.unique(nodes.nest.thread).tolist()) - set(forward)

    def _number_siblings(self, steps: Steps) -> Ints:
        """Each call's place among the calls of that name in its parent (in its step, for a root), or -1 if alone."""
        parent = self.nest.parent
        labels, first = group(self._label, take(self._label, parent))
        name = Names.of(map(self._name, first), labels).codes
        step = np.where(parent < 0, steps.at(self.nest.start), -1)
        ordinal = places_in_groups(group(parent, step, name)[0])
        ordinal[(parent < 0) & ((step < 0) | self.in_backward)] = 0
        # A name that is numbered under one parent is numbered under every parent of that name.
        names, first = group(take(name, parent), name)
        has_siblings = maxima(names, ordinal.astype(np.int64), len(first), 0)[names] > 0
        return np.where(has_siblings, ordinal, -1)

    def _name(self, call: int) -> str:
        parent = self.nest.parent[call]
        return module_name(self._labels[self._label[call]], self._labels[self._label[parent]] if parent >= 0 else None)

    def _name_calls(self, ordinal: Ints) -> None:
        """Build the tree a level at a time. Recomputed calls come last, as they are placed by the forward ones."""
        self.tree = Tree()
        self.module: Ints = np.full(len(self.nest), NO_MODULE_ID, np.int32)
        self._ordinal = ordinal
        for calls in (rows_where(~self.in_backward), rows_where(self.in_backward)):
            calls = calls[np.argsort(self.depth[calls], kind="stable")]
            for level in np.split(calls, np.flatnonzero(np.diff(self.depth[calls])) + 1):
                if len(level):
                    self._name_level(level)

    def _name_level(self, calls: Ints) -> None:
        parent_call, node = self.nest.parent[calls], self._node[calls]
        # The outermost call in a node lacks its ancestors, so it is grafted where the node's forward op ran.
        is_graft = take(self.nest.start, parent_call, NO_TIME) < take(self._nodes.nest.start, node, NO_TIME)
        is_graft = self.in_backward[calls] & (is_graft | (parent_call < 0))
        parent_call[is_graft] = self._first_run(calls[is_graft], node[is_graft])
        parent = take(self.module, parent_call, ROOT)
        alike, first = group(parent, self._label[calls], take(self._label, parent_call), self._ordinal[calls], is_graft)
        limits.enforce("modules", len(first), self._path)
        modules = np.empty(len(first), np.int32)
        for number, row in enumerate(first.tolist()):
            if is_graft[row]:
                modules[number] = self._graft(calls[row], int(parent[row]), parent_call[row])
            else:
                modules[number] = self._add(calls[row], int(parent[row]))
        self.module[calls] = modules[alike]
        limits.enforce("modules", len(self.tree), self._path)

    def _first_run(self, calls: Ints, node: Ints) -> Ints:
        """The call around each node's forward op. A reentrant checkpoint's op is itself around the call to repeat."""
        around = take(self._forward_call, node)
        thread, start = take(self._nodes.forward_thread, node), take(self._nodes.forward_start, node, NO_TIME)
        inside = self.nest.next_to_begin(thread, start)
        is_repeated = (take(self._label, inside) == self._label[calls]) & (take(self.nest.parent, inside) == around)
        is_inside_one = take(self._label, around) == self._label[calls]
        return np.where(is_repeated & ~is_inside_one & (inside >= 0), inside, around)

    def _add(self, call: int, parent: int) -> int:
        ordinal = self._ordinal[call]
        return self.tree.add(parent, self._name(call) + (f"#{ordinal}" if ordinal >= 0 else ""))

    def _graft(self, call: int, parent: int, forward_call: int) -> int:
        """The module that a recomputed call repeats: one around its node's forward op, or a child of such a one."""
        label = self._labels[self._label[call]]
        while forward_call >= 0:
            around = int(self.module[forward_call])
            path = self.tree.path_under(around, module_name(label, self._labels[self._label[forward_call]]))
            if path in self.tree.ids:
                return self.tree.ids[path]
            if self._name(forward_call) == self._name(call):
                return around
            forward_call = self.nest.parent[forward_call]
        # With no link to follow, it is the module of that name that forward calls most.
        calls = np.bincount(self.module[~self.in_backward], minlength=len(self.tree))
        namesakes = [module for module, name in enumerate(self.tree.names) if name == self._name(call)]
        if namesakes:
            return max(namesakes, key=lambda module: calls[module])
        return self._add(call, ROOT if parent == NO_MODULE_ID else parent)


def _commonest(threads: Ints) -> int:
    return int(np.bincount(threads).argmax()) if len(threads) else -1


def program_sites(work: Work) -> tuple[Ints, Ints]:
    """The thread and time at which the model asked for each piece of work. For a replay, that was at its capture."""
    is_captured = work.capture_thread >= 0
    if not is_captured.any():
        return work.thread, work.launch
    thread = np.where(is_captured, work.capture_thread, work.thread)
    return thread, np.where(is_captured, work.capture_launch, work.launch)


def with_captured_owners(work: Work, calls: ModuleCalls, live: Owners) -> Owners:
    """A kernel that was captured in no module stays in the module around its graph's launch."""
    if not (work.capture_thread >= 0).any():
        return live
    captured = calls.owners(*program_sites(work))
    module = np.where(captured.module >= FIRST_MODULE_ID, captured.module, live.module)
    return Owners(module, captured.call, captured.backward | live.backward, captured.recomputed, captured.borrowed)


def replayed_calls(work: Work, calls: ModuleCalls, live_call: Ints, captured_call: Ints) -> tuple[Ints, Ints]:
    """Each replay calls its modules again. Returns each such call, and a piece of work in it."""
    rows = rows_where((work.capture_thread >= 0) & (work.thread >= 0))
    call = captured_call[rows]
    all_calls, all_rows = [call[:0]], [rows[:0]]
    while len(rows):
        # The modules around a graph's launch really run, so their calls are already counted.
        is_inside = take(calls.depth, call) > take(calls.depth, live_call[rows])
        rows, call = rows[is_inside], call[is_inside]
        first = group(work.launch[rows], call)[1]
        all_calls.append(call[first])
        all_rows.append(rows[first])
        rows, call = rows[first], calls.nest.parent[call[first]]
    call, rows = np.concatenate(all_calls), np.concatenate(all_rows)
    first = group(work.launch[rows], call)[1]
    first = first[~calls.in_backward[call[first]]]
    return call[first], rows[first]


def op_calls(work: Work, op: Ints) -> Ints:
    """`op`, with a number of its own for each replay of a captured op."""
    is_replayed: Mask = (work.capture_thread >= 0) & (op >= 0)
    if not is_replayed.any():
        return op
    numbers = op.copy()
    numbers[is_replayed] = op.max() + 1 + group(work.launch[is_replayed], op[is_replayed])[0]
    return numbers
