"""A rank's idle time by cause: for each step, and for each place in the program."""

import numpy as np
import pandas as pd

from msprof_cli.arrays import Arrays, Ints, aggregated, counts, sums
from msprof_cli.trace.attribution import Attribution
from msprof_cli.trace.host import CAUSES, Cause, HostRecord, UserCode
from msprof_cli.trace.idle import Idle
from msprof_cli.trace.model import Ranges
from msprof_cli.trace.ops import op_names
from msprof_cli.trace.timeline import Timeline
from msprof_cli.trace.tree import NO_MODULE_ID, OUTSIDE_ID

_WHERE = ["op", "call", "site"]
PLACE_KEYS = ["rank", "module", "cause", *_WHERE]
_LABELS = np.array(CAUSES, object)


def gap_rows(idle: Idle, timeline: Timeline, numbers: Ints) -> pd.DataFrame:
    size = len(numbers) * len(Cause)
    total = sums(timeline.gap_step * len(Cause) + idle.cause, idle.ns, size)
    for piece in idle.pieces:
        total += sums(timeline.gap_step[piece.gap] * len(Cause) + piece.cause, piece.ns, size)
    step, cause = np.divmod(np.flatnonzero(total), len(Cause))
    return pd.DataFrame({"rank": 0, "step": numbers[step], "cause": _LABELS[cause], "idle_ns": total[total > 0]})


def place_rows(idle: Idle, timeline: Timeline, found: Attribution, host: HostRecord, frames: Ranges) -> pd.DataFrame:
    """A stall is where the host was. The rest is in the module of the work that the device waited for."""
    module = found.module[timeline.gap_work]
    module[module == OUTSIDE_ID] = NO_MODULE_ID
    cell, size = module * len(Cause) + idle.cause, len(found.tree) * len(Cause)
    total = sums(cell, idle.ns, size)
    module, cause = np.divmod(np.flatnonzero(total), len(Cause))
    rows: Arrays = {"module": module, "cause": _LABELS[cause], **dict.fromkeys(_WHERE, np.full(len(module), None))}
    rows |= {"gaps": counts(cell, size)[total > 0], "idle_ns": total[total > 0]}

    pieces = [piece for piece in idle.pieces if len(piece.gap)]
    if not pieces:
        return pd.DataFrame({"rank": 0} | rows)
    ns, thread, time = (np.concatenate([getattr(piece, name) for piece in pieces]) for name in ("ns", "thread", "time"))
    lengths = [len(piece.gap) for piece in pieces]
    is_queued = np.repeat([piece.is_queued for piece in pieces], lengths)
    awaited = timeline.gap_work[np.concatenate([piece.gap for piece in pieces])]
    op = op_names(found.marks, found.ops.outer[awaited]).values()
    columns = {
        "module": found.module_at(thread, time),
        "cause": _LABELS[np.repeat([piece.cause for piece in pieces], lengths)],
        "op": np.where(is_queued, op, host.op_at(thread, time).values()),
        "call": np.concatenate([np.full(len(one.gap), None) if one.call is None else one.call for one in pieces]),
        "site": UserCode(frames).innermost(thread, time).values() if len(frames) else np.full(len(ns), None),
    }
    columns |= {"gaps": np.ones(len(ns), np.int64), "idle_ns": ns}
    both = {name: np.concatenate([rows[name], columns[name]]) for name in rows}
    return pd.DataFrame({"rank": 0} | aggregated(both, PLACE_KEYS[1:], {"gaps": "sum", "idle_ns": "sum"})[0])


def summed_places(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.groupby(PLACE_KEYS, as_index=False, dropna=False, sort=False).sum()
