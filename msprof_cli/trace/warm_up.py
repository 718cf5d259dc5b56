"""Which steps stand for a run: neither a warm-up, nor a step whose start is unknown."""

import numpy as np

from msprof_cli.arrays import Array, Ints, Mask, Texts, counts, rows_where, sums
from msprof_cli.trace.marks import DECODE, LABELLED_KINDS
from msprof_cli.trace.model import Kind, Work

MUCH_SLOWER = 1.5
"""Like steps of a noisy host differ by a third. A step that takes this many times the usual did something else."""
# A leading step that spends this share of a usual step's time in compiling is a warm-up, however long it is.
_NOTABLE_COMPILING = 0.1
# A later step with this share of a leading step's excess shows that the stall comes again.
_RECURRING_SHARE = 0.5
# An autotuning step runs the kernels that hold this much of a usual step. A prefill has other matmuls than a decode.
_NEARLY_ALL = 0.95


def find_warm_up(wall_ns: Array, device_ns: Array, like: Texts, compile_ns: Array) -> Mask:
    """For one rank's steps, in order. Each is set against the later steps with the same `like`."""
    is_warm_up = np.zeros(len(wall_ns), np.bool_)
    for kind in set(like):
        steps = rows_where(like == kind)
        if len(steps) < 2:
            continue
        wall, device = wall_ns[steps], device_ns[steps]
        usual_ns = np.median(wall[len(steps) // 2 :])
        leading = _leading_excess(compile_ns[steps], _NOTABLE_COMPILING * usual_ns)
        # A server's kernels take as long as its requests make them, and before a prefill it may wait for one.
        if kind == DECODE:
            leading = max(leading, _leading_excess(wall - device, (MUCH_SLOWER - 1) * usual_ns))
        elif kind not in LABELLED_KINDS:
            leading = max(leading, _leading_excess(wall, (MUCH_SLOWER - 1) * usual_ns))
        is_warm_up[steps[:leading]] = True
    # A cold first step can run other kernels than any later one. What gives it away is that it mostly waits.
    if len(like) > 1 and like[0] not in (*LABELLED_KINDS, *like[1:]):
        is_warm_up[0] = wall_ns[0] - device_ns[0] > device_ns[0] + MUCH_SLOWER * wall_ns[1:].max()
    return is_warm_up


def _leading_excess(times: Array, least_ns: float) -> int:
    """How many of the first steps, at most half, exceed the later ones by `least_ns` in a way that none repeats."""
    half = len(times) // 2
    excess = times - np.median(times[half:])
    leading = int(np.argmin(np.append(excess[:half] > least_ns, False)))
    while leading and excess[leading:].max() >= _RECURRING_SHARE * excess[leading - 1]:
        leading -= 1
    return leading


def with_tuning_steps_alike(work: Work, step: Ints, kinds: Texts, places: Ints) -> Texts:
    """The kinds of the steps at `places`. A lone leading step that does the usual work and more gets the usual kind."""
    like = kinds[places]
    names, repeats = np.unique(like, return_counts=True)
    usual = names[repeats.argmax()]
    first_usual = int(np.argmax(like == usual))
    if usual in LABELLED_KINDS or not first_usual:
        return like
    kernel = np.where(work.kind == Kind.COMPUTE, work.name.codes, -1)
    size = len(work.name.texts)
    usual_ns = sums(kernel, work.duration, size + 1, np.isin(step, places[like == usual]))[:-1]
    for kind in set(like[:first_usual]) & set(names[repeats == 1]) - set(LABELLED_KINDS):
        is_run = counts(kernel[np.isin(step, places[like == kind])], size) > 0
        if usual_ns[is_run].sum() >= _NEARLY_ALL * usual_ns.sum():
            like[like == kind] = usual
    return like


def find_steady(like: Array, is_warm_up: Mask, has_start: Mask) -> Mask:
    """The steps that make the means. One with an unknown start serves only where no other of its `like` does."""
    is_timed = has_start & ~is_warm_up
    return is_timed | (~is_warm_up & ~np.isin(like, list(set(like[is_timed]))))
