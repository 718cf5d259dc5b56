"""What an idle gap is put down to. Each limit is tried from both sides."""

from pathlib import Path

import numpy as np
import pytest

from msprof_cli.columns import Names
from msprof_cli.trace.host import Cause, HostRecord
from msprof_cli.trace.idle import idle_causes
from msprof_cli.trace.marks import MarkOptions, read_marks
from msprof_cli.trace.model import HostCalls, Ranges, Trace, Work
from msprof_cli.trace.rank import Rank
from msprof_cli.trace.timeline import split_steps
from support.scene import US

MAIN, QUEUE = 0, 1


def causes_of_gap(*, launched_us, issued_us, started_us):
    """Microseconds by cause. The device falls idle at time 0, and the times are those of its next kernel."""
    start, launch, issued = (np.array([-10, us]) * US for us in (started_us, launched_us, issued_us))
    work = Work(start=start, end=start + 10 * US, launch=launch, issued=issued, thread=MAIN, issuer=QUEUE)
    timeline = split_steps(work, np.zeros(2, int), 1, None)
    idle = idle_causes(Trace(Path("run"), "ascend-db", 0, work), timeline, HostCalls())
    parts = [(piece.cause, piece.ns.sum()) for piece in idle.pieces] + [(idle.cause[0], idle.ns[0])]
    return {Cause(cause): ns / US for cause, ns in parts if ns}


@pytest.mark.parametrize(("us", "cause"), [(1000, Cause.LAUNCH_BOUND), (4000, Cause.HOST_WORK)])
def test_a_long_pause_before_a_launch_is_other_work_of_the_host(us, cause):
    assert causes_of_gap(launched_us=us, issued_us=us, started_us=us) == {cause: us}


def test_only_a_slow_passage_through_the_task_queue_is_blamed_on_it():
    assert causes_of_gap(launched_us=50, issued_us=150, started_us=150) == {Cause.LAUNCH_BOUND: 150}
    slow = causes_of_gap(launched_us=50, issued_us=450, started_us=450)
    assert slow == {Cause.LAUNCH_BOUND: 50, Cause.TASK_QUEUE: 400}


def test_only_work_that_starts_long_after_it_was_issued_is_held_up_by_the_device():
    assert causes_of_gap(launched_us=50, issued_us=50, started_us=1050) == {Cause.LAUNCH_BOUND: 1050}
    held = causes_of_gap(launched_us=50, issued_us=50, started_us=4050)
    assert held == {Cause.LAUNCH_BOUND: 50, Cause.BETWEEN_KERNELS: 4000}


@pytest.mark.parametrize(("us", "op"), [(500, None), (1500, "aten::sort")])
def test_only_a_long_op_can_explain_a_pause(us, op):
    ranges = Ranges(start=[0], end=[us * US], thread=MAIN, label=Names.of(["aten::sort"]))
    host = HostRecord(Trace(Path("run"), "kineto", 0, ranges=ranges), read_marks(ranges, MarkOptions()))
    assert host.op_at(np.array([MAIN]), np.array([US]), np.array([US])).values().tolist() == [op]


@pytest.mark.parametrize(
    ("earlier_us", "later_held_us", "is_steady"), [(10, 0, False), (200, 0, True), (10, 3000, True)]
)
def test_a_first_step_that_is_queued_behind_unrecorded_work_is_in_no_mean(earlier_us, later_held_us, is_steady):
    """Unless recorded work was running before it, or a later step is held up too."""
    launch = np.array([10, 300, 50_010, 50_300, 100_010, 100_300]) * US
    start = launch + np.array([0, 5000, 0, later_held_us, 0, 0]) * US
    end = start + np.array([earlier_us, 20_000] * 3) * US
    work = Work(start=start, end=end, launch=launch, issued=launch, thread=MAIN, name=Names.of(["a", "b"] * 3))
    opening = np.arange(3) * 50_000 * US
    labels = Names.of(f"ProfilerStep#{step}" for step in range(3))
    marks = Ranges(start=opening, end=opening + 50_000 * US, thread=MAIN, label=labels)
    assert Rank(Trace(Path("run"), "kineto", 0, work, ranges=marks)).is_steady.tolist() == [is_steady, True, True]
