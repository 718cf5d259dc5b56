"""Which stage of a pipeline each rank runs: as the job recorded it, or from the pattern of its sends and receives."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import groupby
from math import gcd

import numpy as np

from msprof_cli.arrays import Mask, rows_where, take
from msprof_cli.trace.attribution import Attribution
from msprof_cli.trace.calls import P2P_OPS
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import Kind, Work
from msprof_cli.trace.ops import op_names

_ALL_TO_ALL = re.compile("all_?to_?all", re.IGNORECASE)


def is_message(work: Work, found: Attribution) -> Mask:
    """For each communication call: whether it is a send or a receive. NCCL runs an all-to-all through those too."""
    rows = rows_where(work.kind == Kind.COMM)
    called = work.collective[rows].filled(work.name[rows])
    is_exchange = op_names(found.marks, found.ops.outer[rows]).where(_ALL_TO_ALL.search)
    return called.where(lambda name: look_up(name).collective in P2P_OPS) & ~is_exchange


def stage_sign(work: Work, found: Attribution) -> str | None:
    """What tells the first stage, the middle ones and the last apart. None for a rank that sends no messages.

    A stage that is not the first receives before it multiplies, and a middle one has two neighbours.
    """
    messages = rows_where(work.kind == Kind.COMM)[is_message(work, found)]
    messages = messages[found.step[messages] >= 0]
    if not len(messages):
        return None
    step, count = Counter(found.step[messages].tolist()).most_common(1)[0]
    kernels = work.op_type.filled(work.name)
    is_matmul = take(np.array([look_up(name).category == "matmul" for name in kernels.texts]), kernels.codes, False)
    start = work.start
    first_matmul = start[is_matmul & (found.step == step)].min(initial=np.iinfo(np.int64).max)
    return f"{count} {start[messages[found.step[messages] == step]].min() < first_matmul}"


def stages_of(stated: Mapping[int, int | None], signs: Mapping[int, str | None]) -> dict[int, int]:
    """By rank. Empty if the job shows no pipeline. Stages from signs are numbered among those that were captured."""
    known = {rank: stage for rank, stage in stated.items() if stage is not None}
    if len(known) == len(stated) or None in signs.values():
        return known if len(known) == len(stated) else {}
    ranks = sorted(signs)
    blocks = [(sign, len(list(alike))) for sign, alike in groupby(ranks, signs.get)]
    if len(blocks) < 2 or len(blocks) > len(set(signs.values())) or not str(blocks[0][0]).endswith("False"):
        return {}
    # Middle stages look alike, but each has as many ranks as the first.
    sizes = [size for _, size in blocks]
    if ranks == list(range(len(ranks))) and gcd(*sizes) == sizes[0]:
        return {rank: rank // sizes[0] for rank in ranks}
    return dict(zip(ranks, np.repeat(np.arange(len(blocks)), sizes).tolist(), strict=True))
