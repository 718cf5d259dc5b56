"""Every piece of device work as a row, for programs and notebooks."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints, take
from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, folded
from msprof_cli.profile.details import detail_rows
from msprof_cli.profile.load import Loading, rank_notices
from msprof_cli.profile.model import Selection
from msprof_cli.profile.stored import is_stored
from msprof_cli.profile.stored_options import shared_options
from msprof_cli.profile.structures import tells_more, wants_inferring
from msprof_cli.profile.sums import chosen_steps, whole_steps
from msprof_cli.profile.tables import paths_of
from msprof_cli.readers.discover import find_profile
from msprof_cli.readers.ranks import RankPlan
from msprof_cli.schema import declared
from msprof_cli.trace.attribution import INFERRED, MARKS, Attribution, attribute
from msprof_cli.trace.kernels.flaws import Flaws
from msprof_cli.trace.model import Need, Trace
from msprof_cli.trace.ops import op_shapes
from msprof_cli.trace.tree import Tree

_WORK = declared("kernels", "work")


def load_kernels(path: Path, options: Selection, loading: Loading) -> tuple[pd.DataFrame, list[Notice]]:
    if is_stored(path):
        raise InputError(path, "it is a stored report, which keeps no single kernels", "Pass the capture itself.")
    plan = RankPlan(path, find_profile(path), options.ranks)
    read = loading.read(plan, Need.WORK | Need.SHAPES | Need.GRAPH_IDS, _rows, options)
    rows = pd.concat([rows.assign(rank=rank) for rank, (rows, _) in read.results.items()], ignore_index=True)
    notices = folded({rank: own for rank, (_, own) in read.results.items()})
    return _WORK.select(rows), notices + rank_notices(plan, read)


def _rows(trace: Trace, options: Selection) -> tuple[pd.DataFrame, list[Notice]]:
    work, tree = trace.work, Tree()
    duration = work.duration
    found, details, detail = _attributed(trace, options, duration)
    details = details.assign(
        name=details["kernel"],
        kind=details["kind"].replace("comm", "communication"),
        path=paths_of(tree, tree.absorb(found.tree, options.depth)[details["module"]]),
    )
    numbers = found.steps.numbers[:0] if found.steps.source == "capture" else found.steps.numbers
    columns: dict[str, Any] = {
        "device": work.device,
        **{name: _or_null(getattr(work, name)) for name in ("stream", "graph_id", "node_id")},
        "step": _or_null(take(numbers, found.step)),
        "start_ns": work.start,
        "duration_ns": duration,
        "shapes": work.input_shapes.filled(op_shapes(trace, found.marks)).renamed(lambda text: text or None).values(),
    }
    for name in ("name", "kind", "category", "path", "phase", "op", "dtype"):
        columns[name] = np.where(details[name].isna(), np.array(None), details[name].to_numpy(object))[detail]
    rows = pd.DataFrame({name: pd.Series(values, dtype=_WORK.fields[name].dtype) for name, values in columns.items()})
    rows = rows if options.steps is None and options.kind is None else rows[found.step >= 0]
    return rows.sort_values("start_ns", kind="stable"), trace.notices + found.marks.notices


def _attributed(trace: Trace, options: Selection, duration: Ints) -> tuple[Attribution, pd.DataFrame, Ints]:
    """Under `auto`, each rank chooses its structure for itself."""
    found = attribute(trace, options.marks, instances=options.instances)
    chosen = whole_steps(found, chosen_steps(trace, found, options), options)

    def detailed(own: Attribution) -> tuple[Attribution, pd.DataFrame, Ints]:
        own = own.within(chosen)
        return own, *detail_rows(trace.work, own, duration, Flaws.none(len(duration)))

    structure = shared_options(options, []).structure
    if structure == INFERRED:
        return detailed(found.inferred(instances=options.instances))
    marked = detailed(found)
    if structure == MARKS or not wants_inferring(found.tree, marked[1]):
        return marked
    inferred = detailed(found.inferred(instances=options.instances))
    return inferred if tells_more((inferred[0].tree, inferred[1]), (found.tree, marked[1])) else marked


def _or_null(numbers: Ints) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(numbers.astype(np.int64), numbers < 0)
