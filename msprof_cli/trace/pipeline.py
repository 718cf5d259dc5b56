"""Which stage of a pipeline each rank runs: as the job recorded it, or from the pattern of its sends and receives."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import groupby
from math import gcd

import numpy as np

from msprof_cli.arrays import Ints, Mask, rows_where
from msprof_cli.trace.calls import P2P_OPS, StagePattern
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import NEVER, Kind
from msprof_cli.trace.ops import op_names
from msprof_cli.trace.rank import Rank

_ALL_TO_ALL = re.compile("all_?to_?all", re.IGNORECASE)


def is_message(rank: Rank) -> Mask:
    """For each communication call: whether it is a send or a receive. NCCL runs an all-to-all through those too."""
    work, attribution = rank.work, rank.attribution
    rows = rows_where(work.kind == Kind.COMM)
    called = work.collective[rows].filled(work.name[rows])
    is_send_or_receive = called.where(lambda name: look_up(name).collective in P2P_OPS)
    if not is_send_or_receive.any():
        return is_send_or_receive
    return is_send_or_receive & ~op_names(attribution.marks, attribution.ops.outer[rows]).where(_ALL_TO_ALL.search)


def stage_pattern(rank: Rank, step: Ints) -> StagePattern | None:
    """In the step with the most messages. None for a rank that sends none."""
    work = rank.work
    messages = rows_where(work.kind == Kind.COMM)[is_message(rank)]
    messages = messages[step[messages] >= 0]
    if not len(messages):
        return None
    busiest_step, count = Counter(step[messages].tolist()).most_common(1)[0]
    in_step = step == busiest_step
    is_matmul = work.op_type.filled(work.name).where(lambda name: look_up(name).category == "matmul")
    first_matmul = work.start[is_matmul & in_step].min(initial=NEVER)
    first_message = work.start[messages[in_step[messages]]].min()
    return StagePattern(messages_per_step=count, receives_first=bool(first_message < first_matmul))


def stages_of(stated: Mapping[int, int | None], patterns: Mapping[int, StagePattern | None]) -> dict[int, int]:
    """By rank. Empty if the job shows no pipeline. Stages from patterns are numbered among those that were captured."""
    known = {rank: stage for rank, stage in stated.items() if stage is not None}
    if len(known) == len(stated):
        return known
    if None in patterns.values():
        return {}
    ranks = sorted(patterns)
    run_sizes = [len(list(alike)) for _, alike in groupby(ranks, patterns.get)]
    first_pattern = patterns[ranks[0]]
    is_pipeline = 1 < len(run_sizes) <= len(set(patterns.values()))
    if not is_pipeline or (first_pattern and first_pattern.receives_first):
        return {}
    # Middle stages look alike, but each has as many ranks as the first.
    if ranks == list(range(len(ranks))) and gcd(*run_sizes) == run_sizes[0]:
        return {rank: rank // run_sizes[0] for rank in ranks}
    stages = np.repeat(np.arange(len(run_sizes)), run_sizes).tolist()
    return dict(zip(ranks, stages, strict=True))
