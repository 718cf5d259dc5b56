"""Time that kernels lose in ways that show only one by one or in their order, and so not in sums.

A long kernel may use few of the cores, the clock may drop, or a run of small kernels may do one fused kernel's job:
power, mean, add, root and multiply, one after another, are an RMSNorm.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from msprof_cli.arrays import Floats, Ints, maxima, rows_where, sums, take
from msprof_cli.columns import Names, constant
from msprof_cli.trace.kernels.letters import SCALING, Letter, any_of, has_any, up_to
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import Kind, Trace, Work

FEW_BLOCKS = "few blocks"
_LONG_KERNEL_NS = 20_000  # A shorter kernel is mostly its start-up, which more blocks would not shorten.
_MAX_SHARE_OF_CORES = 0.5  # With more of the cores in use, a finer tiling seldom pays.
_VECTOR_CORES_PER_CUBE = 2  # As Ascend's chips are built.
_THROTTLED_BELOW = 0.95  # A healthy clock wavers by a few per cent of its highest.
_MAX_BEFORE_SOFTMAX = 6  # Attention scales, masks and casts its scores. A longer run does something else.
_MAX_AFTER_SOFTMAX = 4  # It then casts them, drops some out and transposes them.
_MAX_ROTARY_SLICES = 2  # One for each half of a head.


class _UnfusedRun(NamedTuple):
    needs: tuple[str, ...]
    """A capture that lacks any of these sets of letters is not searched."""
    pattern: str


_SCALE = any_of(SCALING)
_SUBTRACT = any_of(Letter.SUBTRACT, Letter.ADD)
_BEFORE_MATMUL = f"(?={Letter.MATMUL})"
# By the name of the fused op that replaces the run.
_UNFUSED_RUNS = {
    "attention": _UnfusedRun(
        (Letter.MATMUL, Letter.SOFTMAX),
        Letter.MATMUL
        + up_to(_MAX_BEFORE_SOFTMAX, any_of(SCALING, Letter.ADD, Letter.MASK, Letter.CAST, Letter.LAYOUT))
        + Letter.SOFTMAX
        + up_to(_MAX_AFTER_SOFTMAX, any_of(SCALING, Letter.DROPOUT, Letter.CAST, Letter.LAYOUT))
        + _BEFORE_MATMUL,
    ),
    "RMSNorm": _UnfusedRun(
        (Letter.POWER, Letter.MEAN),
        f"{Letter.CAST}?{Letter.POWER}{Letter.MEAN}{Letter.ADD}{Letter.ROOT}{_SCALE}"
        f"{Letter.CAST}?{_SCALE}?{Letter.CAST}?",
    ),
    # Its middle is an RMSNorm's, so it comes after that and takes those kernels over.
    "LayerNorm": _UnfusedRun(
        (Letter.POWER, Letter.MEAN),
        f"{Letter.CAST}?{Letter.MEAN}{_SUBTRACT}{Letter.POWER}{Letter.MEAN}{_SUBTRACT}?{Letter.ADD}{Letter.ROOT}{_SCALE}"
        f"{Letter.CAST}?(?:{_SCALE}{Letter.ADD}?)?{Letter.CAST}?",
    ),
    "softmax": _UnfusedRun(
        (Letter.EXP, Letter.REDUCTION),
        f"{Letter.MAXIMUM}{_SUBTRACT}{Letter.EXP}{Letter.REDUCTION}{Letter.DIVIDE}",
    ),
    "rotary": _UnfusedRun(
        (Letter.NEGATE, Letter.CONCAT),
        f"{_SCALE}{up_to(_MAX_ROTARY_SLICES, Letter.LAYOUT)}{Letter.NEGATE}{Letter.LAYOUT}?{Letter.CONCAT}"
        f"{_SCALE}{Letter.ADD}",
    ),
    "GELU": _UnfusedRun(
        (Letter.POWER, Letter.TANH),
        f"{_SCALE}{Letter.POWER}{_SCALE}{Letter.ADD}{_SCALE}{Letter.TANH}{Letter.ADD}{_SCALE}",
    ),
    "SwiGLU": _UnfusedRun((Letter.ACTIVATION, SCALING), f"{Letter.ACTIVATION}{Letter.MATMUL}?{_SCALE}{_BEFORE_MATMUL}"),
}


class Flaws(NamedTuple):
    """For each piece of work, its flaw and the time that mending it would save."""

    flaw: Names
    saving_ns: Ints

    @classmethod
    def none(cls, count: int) -> "Flaws":
        return cls(Names.constant(None, count), constant(0, np.int64, count))


class _FlawedRows(NamedTuple):
    flaw: str
    rows: Ints
    saved_share: Floats


def find_flaws(trace: Trace, duration: Ints) -> Flaws:
    """A kernel has at most one flaw: the last that is found."""
    flawed = [*_with_few_blocks(trace, duration), *_in_unfused_runs(trace.work, duration)]
    if not flawed:
        return Flaws.none(len(duration))
    flaw, saving_ns = np.full(len(duration), -1, np.int8), np.zeros(len(duration), np.int64)
    for number, (_, rows, saved_share) in enumerate(flawed):
        flaw[rows] = number
        saving_ns[rows] = duration[rows] * saved_share
    return Flaws(Names.of([kernels.flaw for kernels in flawed], flaw), saving_ns)


def _with_few_blocks(trace: Trace, duration: Ints) -> Iterator[_FlawedRows]:
    work, cores = trace.work, trace.multiprocessors
    if not cores and trace.cube:
        cores = trace.cube[0]
    if not cores or work.blocks.max(initial=0) <= 0:
        return
    on_vector_cores = work.core.where(lambda core: core in ("AI_VECTOR_CORE", "MIX_AIV"))
    share = work.blocks / np.where(on_vector_cores, _VECTOR_CORES_PER_CUBE * cores, cores)
    is_long = (duration >= _LONG_KERNEL_NS) & (work.kind == Kind.COMPUTE)
    rows = rows_where(is_long & (share > 0) & (share <= _MAX_SHARE_OF_CORES))
    yield _FlawedRows(FEW_BLOCKS, rows, 1 - share[rows])


def _in_unfused_runs(work: Work, duration: Ints) -> Iterator[_FlawedRows]:
    kernels, op_types = work.op_type.filled(work.name), set(work.op_type.texts)
    letters = "".join(look_up(text, op_type=text if text in op_types else None).simple_op for text in kernels.texts)
    possible = [name for name, run in _UNFUSED_RUNS.items() if all(has_any(letters, need) for need in run.needs)]
    if not possible:
        return
    order = rows_where(work.kind == Kind.COMPUTE)
    order = order[np.lexsort((work.start[order], work.stream[order]))]
    text = np.frombuffer(letters.encode(), np.uint8)[kernels.codes[order]]
    # A fill may stand anywhere in a run.
    is_fill = text == ord(Letter.FILL)
    order, text = order[~is_fill], text[~is_fill]
    for name in possible:
        spans = np.array([match.span() for match in re.finditer(_UNFUSED_RUNS[name].pattern.encode(), text.tobytes())])
        if not len(spans):
            continue
        lengths = spans[:, 1] - spans[:, 0]
        run = np.repeat(np.arange(len(spans)), lengths)
        places = np.arange(len(run)) + (spans[:, 1] - np.cumsum(lengths))[run]
        is_small = text[places] != ord(Letter.MATMUL)
        rows, run = order[places[is_small]], run[is_small]
        # A fused kernel passes over the data once, like the run's longest. Attention does so in its matmuls.
        fused_ns = 0 if name == "attention" else maxima(run, duration[rows], len(spans), 0)
        saved_share = 1 - fused_ns / sums(run, duration[rows], len(spans)).clip(1)
        yield _FlawedRows(name, rows, saved_share[run])


def throttled_ns(trace: Trace, duration: Ints, step: Ints) -> tuple[int, int | None]:
    """What the compute kernels in steps lost to a clock below the capture's highest, and the lowest that they met."""
    mhz = trace.clock.mhz
    if not len(mhz) or mhz.min() > _THROTTLED_BELOW * mhz.max():
        return 0, None
    order = np.argsort(trace.clock.start, kind="stable")
    rows = rows_where((trace.work.kind == Kind.COMPUTE) & (step >= 0))
    sample = np.searchsorted(trace.clock.start[order], trace.work.start[rows], "right") - 1
    kernel_mhz = take(mhz[order], sample, mhz.max())
    is_slow = kernel_mhz <= _THROTTLED_BELOW * mhz.max()
    lost_ns = duration[rows][is_slow] * (1 - kernel_mhz[is_slow] / mhz.max())
    return int(lost_ns.sum()), int(kernel_mhz.min()) if is_slow.any() else None
