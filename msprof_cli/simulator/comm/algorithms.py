"""The cost formulas of HCCL's collective algorithms."""

import math
from typing import NamedTuple

from msprof_cli.errors import UsageError

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")


class Effort(NamedTuple):
    """A collective takes `steps` in a row. It sends `sent` buffers over one link, and reduces `reduced` of them."""

    steps: int
    sent: float
    reduced: float = 0


def check_algorithm(op: str, algorithm: str) -> None:
    if (op == "all_to_all") != (algorithm == "pairwise"):
        raise UsageError(f"{op} cannot use {algorithm}: all_to_all uses pairwise, and nothing else does.")


def effort(op: str, algorithm: str, ranks: int) -> Effort:
    check_algorithm(op, algorithm)
    others, doublings = (ranks - 1) / ranks, math.ceil(math.log2(ranks))
    if algorithm == "pairwise":
        return Effort(ranks - 1, others)
    if op == "broadcast" and algorithm in ("ring", "rhd"):
        steps = ranks - 1 if algorithm == "ring" else doublings
        return Effort(steps, steps)
    if algorithm == "mesh":
        half = Effort(1, 1 / ranks, others)
    elif algorithm == "rhd" and ranks.bit_count() > 1:
        # Ranks beyond a power of two first fold into a partner. HCCL gives the formula for AllReduce; this is half.
        volume = 2 - 2.0 ** (1 - doublings)
        half = Effort(doublings, volume, volume)
    else:
        half = Effort(ranks - 1 if algorithm == "ring" else doublings, others, others)
    # These two scatter the buffer and then gather it. The others are one such half.
    repeats = 2 if op in ("all_reduce", "broadcast") else 1
    return Effort(repeats * half.steps, repeats * half.sent, half.reduced if "reduce" in op else 0)


def bus_factor(op: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines it."""
    others = (ranks - 1) / ranks
    return {"all_reduce": 2 * others, "broadcast": 1.0}.get(op, others)
