"""Time that kernels lose in ways that show only one by one or in their order, and so not in sums."""

import re
import tomllib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from msprof_cli.arrays import Ints, maxima, rows_where, sums, take
from msprof_cli.columns import Names
from msprof_cli.trace.kernels.categories import category_of
from msprof_cli.trace.model import Kind, Trace, Work

FEW_BLOCKS = "few blocks"
# A shorter kernel is mostly its start-up, which more blocks would not shorten.
_LONG_KERNEL_NS = 20_000
_THROTTLED_BELOW = 0.95


class Flaws(NamedTuple):
    """For each piece of work."""

    flaw: Names
    saving_ns: Ints

    @classmethod
    def none(cls, count: int) -> "Flaws":
        return cls(Names.constant(None, count), np.broadcast_to(np.int64(0), count))


@cache
def _rules() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("flaws.toml").read_text("utf-8"))


def find_flaws(trace: Trace, duration: Ints) -> Flaws:
    """A kernel has at most one. An unfused run is named after the op that replaces it."""
    found = [*_few_blocks(trace, duration), *_unfused_runs(trace.work, duration)]
    if not found:
        return Flaws.none(len(duration))
    flaw, saving = np.full(len(duration), -1, np.int8), np.zeros(len(duration), np.int64)
    for number, (_, rows, saved) in enumerate(found):
        flaw[rows], saving[rows] = number, saved
    return Flaws(Names.of([name for name, _, _ in found], flaw), saving)


def _few_blocks(trace: Trace, duration: Ints) -> Iterator[tuple[str, Ints, Ints]]:
    work, cores = trace.work, trace.multiprocessors or (trace.cube and trace.cube[0])
    blocks = work.blocks
    if cores and blocks.max(initial=0) > 0:
        # Ascend has two vector cores for each cube.
        share = blocks / (cores * (1 + work.core.where(("AI_VECTOR_CORE", "MIX_AIV").__contains__)))
        is_long = (duration >= _LONG_KERNEL_NS) & (work.kind == Kind.COMPUTE)
        rows = rows_where(is_long & (share > 0) & (share <= 0.5))
        yield FEW_BLOCKS, rows, (duration[rows] * (1 - share[rows])).astype(np.int64)


def _unfused_runs(work: Work, duration: Ints) -> Iterator[tuple[str, Ints, Ints]]:
    kernels = work.op_type.filled(work.name)
    types = {*work.op_type.texts}
    letters = "".join(_letter(text, text in types) for text in kernels.texts)
    runs = {name: run["pattern"] for name, run in _rules()["runs"].items() if {*run["needs"]} <= {*letters}}
    if not runs:
        return
    order = rows_where(work.kind == Kind.COMPUTE)
    order = order[np.lexsort((work.start[order], work.stream[order]))]
    sequence = np.frombuffer(letters.encode(), np.uint8)[kernels.codes[order]]
    order, sequence = order[sequence != ord("-")], sequence[sequence != ord("-")]
    for name, pattern in runs.items():
        spans = np.array([found.span() for found in re.finditer(pattern.encode(), sequence.tobytes())]).reshape(-1, 2)
        if len(spans):
            lengths = spans[:, 1] - spans[:, 0]
            run = np.repeat(np.arange(len(spans)), lengths)
            places = np.arange(len(run)) + (spans[:, 1] - np.cumsum(lengths))[run]
            is_small = sequence[places] != ord("M")
            rows, run = order[places[is_small]], run[is_small]
            # A fused kernel passes over the data once, like the run's longest. Attention does so in its matmuls.
            kept = 0 if name == "attention" else maxima(run, duration[rows], len(spans), 0)
            saved = 1 - kept / sums(run, duration[rows], len(spans)).clip(1)
            yield name, rows, (duration[rows] * saved[run]).astype(np.int64)


def _letter(kernel: str, is_op_type: bool) -> str:
    """A dash for a kernel that may stand anywhere in a run, and a dot for one that ends it."""
    category, rules = category_of(kernel, Kind.COMPUTE, kernel if is_op_type else None), _rules()
    if category in rules["small"]["categories"]:
        fitting = (letter for letter, like in rules["of_name"].items() if re.search(like, kernel[:2000], re.IGNORECASE))
        return next(fitting, ".")
    own = next((letter for letter, name in rules["of_category"].items() if name == category), ".")
    return "-" if category == "fill" else own


def throttled_ns(trace: Trace, duration: Ints, step: Ints) -> tuple[int, int | None]:
    """What the compute kernels in steps lost to a clock below the capture's highest, and the lowest that they met."""
    mhz = trace.clock.mhz
    if not len(mhz) or mhz.min() > _THROTTLED_BELOW * mhz.max():
        return 0, None
    order = np.argsort(trace.clock.start, kind="stable")
    rows = rows_where((trace.work.kind == Kind.COMPUTE) & (step >= 0))
    sample = np.searchsorted(trace.clock.start[order], trace.work.start[rows], "right") - 1
    own = take(mhz[order], sample, mhz.max())
    is_slow = own <= _THROTTLED_BELOW * mhz.max()
    lost = duration[rows][is_slow] * (1 - own[is_slow] / mhz.max())
    return int(lost.sum()), int(own.min()) if is_slow.any() else None
