"""Which steps lost work, and which just do more or less of it. Each limit is tried from both sides."""

from pathlib import Path

import numpy as np
import pytest

from msprof_cli.columns import Names
from msprof_cli.trace.model import Trace, Work
from msprof_cli.trace.steps import check_steps, steps_between

STEP_NS = 10**9


def gemms(count, ns=10_000):
    return [("gemm", ns)] * count


def checked(*kernels_of_steps):
    """Each step is a list of kernels, each a name and a duration."""
    rows = [(step, name, ns) for step, kernels in enumerate(kernels_of_steps) for name, ns in kernels]
    step, names, duration = map(np.array, zip(*rows, strict=True))
    start = step * STEP_NS + duration.cumsum() - duration
    work = Work(start=start, end=start + duration, launch=start, name=Names.of(names.tolist()))
    steps = steps_between(np.arange(len(kernels_of_steps) + 1) * STEP_NS, "markers")
    return check_steps(Trace(Path("run"), "kineto", 0, work), steps, step, np.zeros(len(steps), int))


@pytest.mark.parametrize(("sizes", "classes"), [([60, 60, 80, 100, 150], [0] * 5), ([100, 100, 150], [0, 0, 1])])
def test_a_size_stands_out_only_if_at_least_half_of_the_steps_share_the_usual_one(sizes, classes):
    assert checked(*map(gemms, sizes)).size_class.tolist() == classes


@pytest.mark.parametrize(("neighbours", "size_class"), [((98, 99), 1), ((90, 95), 0)])
def test_steps_that_differ_by_a_few_kernels_share_a_size(neighbours, size_class):
    assert checked(*map(gemms, [100, 100, *neighbours, 150])).size_class[-1] == size_class


@pytest.mark.parametrize(("size", "size_class", "lost"), [(105, 0, 0), (115, 1, 0), (95, 0, 0), (85, 0, 15)])
def test_a_step_far_above_the_usual_size_does_more_and_one_far_below_lost_kernels(size, size_class, lost):
    last = checked(gemms(100), gemms(100), gemms(size))
    assert (last.size_class[-1], last.lost[-1]) == (size_class, lost)


@pytest.mark.parametrize(("samplers", "size_class", "lost"), [(2, 0, 50), (10, -1, 0)])
def test_a_short_step_with_much_work_that_no_other_does_is_not_incomplete(samplers, size_class, lost):
    last = checked(gemms(100), gemms(100), gemms(50 - samplers) + [("sample", 10_000)] * samplers)
    assert (last.size_class[-1], last.lost[-1]) == (size_class, lost)


@pytest.mark.parametrize(("whole_kernels", "is_incomplete"), [(50, True), (200, False)])
def test_one_lost_kernel_spoils_only_a_step_that_has_few(whole_kernels, is_incomplete):
    only = checked(gemms(whole_kernels) + gemms(1, ns=0))
    assert (only.lost[0], only.lost_ns[0], only.is_incomplete[0]) == (1, 10_000, is_incomplete)


@pytest.mark.parametrize(("usual_ns", "lost"), [(2000, 0), (5000, 1), (2001, 1)])
def test_no_duration_is_a_loss_unless_rounding_to_microseconds_explains_it(usual_ns, lost):
    assert checked(gemms(5, usual_ns) + gemms(1, ns=0)).lost.tolist() == [lost]
