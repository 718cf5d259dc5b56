"""A replayed kernel has two launches: that of its graph, and the one that was recorded when the graph was captured."""

import numpy as np

from msprof_cli.arrays import Ints, Mask, group, rows_where, take
from msprof_cli.trace.model import Work
from msprof_cli.trace.module_calls import ModuleCalls, Owners
from msprof_cli.trace.tree import FIRST_MODULE_ID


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
