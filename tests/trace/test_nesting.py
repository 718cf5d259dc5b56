"""The columnar passes, against slow and obvious versions of them."""

import random

import numpy as np
import pytest

from msprof_cli.arrays import find
from msprof_cli.trace.model import Ranges, Work
from msprof_cli.trace.nesting import Nest
from msprof_cli.trace.timeline import split_steps


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr("msprof_cli.arrays._BLOCK_ROWS", 7)


def random_ranges(rng):
    """Times are so few that many ranges tie, touch, cross or are empty."""
    spans = [sorted(rng.choices(range(40), k=2)) for _ in range(rng.randrange(40))]
    return Ranges(
        start=[start for start, _ in spans], end=[end for _, end in spans], thread=[rng.randrange(3) for _ in spans]
    )


@pytest.mark.parametrize("seed", range(40))
def test_the_innermost_range_is_the_open_one_that_started_last(seed):
    ranges = random_ranges(random.Random(seed))
    nest = Nest(ranges, np.ones(len(ranges), bool))
    instants = [(thread, time) for thread in range(-1, 4) for time in range(-1, 41)]
    places = nest.innermost(*np.array(instants).T)
    rows = list(zip(ranges.start, ranges.end, ranges.thread, strict=True))
    for (thread, time), place in zip(instants, places, strict=True):
        is_open = [(start, -end) for start, end, owner in rows if owner == thread and start <= time < end]
        assert (None if place < 0 else (nest.start[place], -nest.end[place])) == max(is_open, default=None)


@pytest.mark.parametrize("seed", range(40))
def test_a_parent_is_the_nearest_range_that_wholly_holds_its_child(seed):
    ranges = random_ranges(random.Random(seed))
    nest = Nest(ranges, np.ones(len(ranges), bool))
    depths = nest.depths()
    for child, parent in enumerate(nest.parent):
        holders = [n for n in range(child) if nest.thread[n] == nest.thread[child] and nest.end[n] >= nest.end[child]]
        assert parent == max(holders, default=-1)
        assert depths[child] == (0 if parent < 0 else depths[parent] + 1)


@pytest.mark.parametrize("spread", [1, 10**12])
def test_find_agrees_with_a_dictionary(spread):
    rng = np.random.default_rng(0)
    for _ in range(50):
        keys, wanted = (rng.integers(-2, 30, rng.integers(0, 40)) * spread for _ in range(2))
        rows = {key: row for row, key in enumerate(keys) if key >= 0}
        assert find(keys, wanted).tolist() == [rows.get(key, -1) for key in wanted]


@pytest.mark.parametrize("seed", range(40))
def test_the_split_of_wall_time_agrees_with_painting_each_nanosecond(seed):
    rng = random.Random(seed)
    starts = [(step, step * 50 + rng.randrange(50)) for step in range(3) for _ in range(rng.randrange(1, 9))]
    rows = [(step, start, start + rng.randrange(1, 25), rng.randrange(3)) for step, start in starts]
    work = Work(**dict(zip(["step", "start", "end", "kind"], zip(*rows, strict=True), strict=True)))
    timeline = split_steps(work, work.step, 3, None)

    opening = work.start.min()
    for step in range(3):
        closing = work.end[work.step <= step].max()
        painted = [min((k for _, a, b, k in rows if a <= t < b), default=3) for t in range(opening, closing)]
        parts = ["compute_ns", "exposed_comm_ns", "exposed_copy_ns", "idle_ns"]
        assert [getattr(timeline.steps, part)[step] for part in parts] == [painted.count(kind) for kind in range(4)]
        assert timeline.gap_ns[timeline.gap_step == step].sum() == painted.count(3)
        opening = closing
