"""A profile's device work, piece by piece."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd

from msprof_cli.arrays import Arrays, rows_where, take
from msprof_cli.notices import Notice, folded, sentences
from msprof_cli.profile.baselines import adopt_options
from msprof_cli.profile.details import describe_launches
from msprof_cli.profile.load import RankDigests, digest_rank, read_ranks
from msprof_cli.profile.model import phase_names, stack_ranks
from msprof_cli.profile.peers import merge_ranks
from msprof_cli.profile.request import AnyPath, ProfileOptions, request_from
from msprof_cli.profile.structures import choose_structure
from msprof_cli.schema import declared
from msprof_cli.trace.kernels.flaws import Flaws
from msprof_cli.trace.model import Need
from msprof_cli.trace.modules import STRUCTURES, Structure
from msprof_cli.trace.ops import op_shapes
from msprof_cli.trace.rank import Rank
from msprof_cli.trace.tree import Tree, paths_of

_DESCRIBED = ("kernel", "kind", "category", "op", "dtype")


@dataclass(frozen=True)
class _RankWork:
    """A row for each piece of work, in the order of their starts. A number that is not known is -1."""

    columns: Arrays
    modules: dict[Structure, Arrays]
    digests: RankDigests
    notices: list[Notice]


def kernels(profile: AnyPath, **options: Unpack[ProfileOptions]) -> pd.DataFrame:
    """A row for each piece of device work, with the module, op and step that `modules` gives it.

    With `steps`, only the work of those steps. Warnings about the capture are in `attrs["warnings"]`.
    """
    selection, loading = request_from(options)
    selection = adopt_options(selection, [])
    needs = Need.WORK | Need.SHAPES | Need.GRAPH_IDS
    read = read_ranks(Path(profile), selection, loading, needs, partial(_digest_work, depth=selection.depth))
    ranks = read.results
    structure = choose_structure(
        selection.structure, lambda name: [merge_ranks({rank: ranks[rank].digests.sums[name] for rank in ranks})]
    )
    rows = stack_ranks({rank: work.columns | work.modules[structure] for rank, work in ranks.items()})
    for name in ("stream", "graph_id", "node_id", "step"):
        rows[name] = rows[name].astype("Int64").mask(rows[name] < 0)
    rows["kind"] = rows["kind"].replace("comm", "communication")
    rows = rows.rename(columns={"kernel": "name"})
    fields = declared("kernels", "work").fields
    rows = rows[list(fields)].astype({name: field.dtype for name, field in fields.items()})
    for name in rows.select_dtypes(object).columns:
        rows[name] = rows[name].where(rows[name].notna(), None)
    rows.attrs["warnings"] = sentences(folded({rank: work.notices for rank, work in ranks.items()}) + read.notices())
    return rows


def _digest_work(rank: Rank, depth: int | None) -> _RankWork:
    work, marks = rank.work, rank.attribution.marks
    rows = rows_where(rank.step >= 0) if rank.options.chooses_steps else np.arange(len(work))
    rows = rows[np.argsort(work.start[rows], kind="stable")]
    shapes = work.input_shapes.filled(op_shapes(rank.trace, marks)).renamed(lambda text: text or None)
    launches = describe_launches(rank, Flaws.none(len(work)))
    columns = {
        **work[rows].columns("device", "stream", "graph_id", "node_id"),
        **{name: launches.described[name][launches.group[rows]] for name in _DESCRIBED},
        "step": take(rank.shown_step_numbers, rank.step[rows]),
        "start_ns": work.start[rows],
        "duration_ns": work.duration[rows],
        "shapes": shapes[rows].values(),
    }
    by_structure = {}
    for structure in STRUCTURES:
        modules, tree = rank.modules(structure, instances=rank.options.instances), Tree()
        module = tree.absorb(modules.tree, modules.tree.is_below(depth))[modules.module[rows]]
        by_structure[structure] = {"path": paths_of(tree, module), "phase": phase_names(modules.backward[rows])}
    return _RankWork(columns, by_structure, digest_rank(rank, STRUCTURES), rank.trace.notices + marks.notices)
