"""Each limit on finding steps and their kinds, from both sides."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from msprof_cli.trace.inference.period import period_edges
from msprof_cli.trace.inference.structure import Inference
from msprof_cli.trace.model import NO_TIME
from msprof_cli.trace.step_kinds import step_kinds
from support.orders import work_of

LAYER = "norm matmul attention matmul norm matmul activation matmul "
LAYER_BACKWARD = "matmul*2 activation matmul*2 norm_backward matmul*2 attention_backward matmul*2 norm_backward "


def distinct(count, stem="op"):
    """Kernels whose names say nothing."""
    return "".join(f"{stem}{n} " for n in range(count))


def served(layers):
    return f"lookup {LAYER * layers} norm matmul sample "


def edges_of(work):
    return period_edges(Inference(work, Path("capture")))


def step_sizes(order, duration=10):
    """The number of kernels in each step that is found."""
    work = work_of(order, duration)
    edges = edges_of(work)
    return [] if edges is None else np.diff(np.searchsorted(work.start, edges)).tolist()


def test_it_takes_two_steps_to_show_a_repeat():
    assert step_sizes(served(3)) == []
    assert step_sizes(served(3) * 2) == [28, 28]


def test_a_repeat_of_three_kernels_is_no_step():
    assert step_sizes(distinct(3) * 2) == []
    assert step_sizes(distinct(10) * 2) == [10, 10]


@pytest.mark.parametrize(("rare_names", "steps"), [(3, 40), (20, 0)])
def test_only_the_rarest_kernels_are_tried_as_anchors(rare_names, steps):
    set_up = "".join(f"rare{n}*{n + 2} " for n in range(rare_names))
    assert len(step_sizes(set_up + distinct(50) * 40)) == steps


@pytest.mark.parametrize(("calls", "sizes"), [(2, [10] * 6), (7, [])])
def test_an_anchor_may_come_a_few_times_in_a_step(calls, sizes):
    assert step_sizes("".join(f"op{n}*{calls} " for n in range(5)) * 6) == sizes


def test_only_a_sample_of_many_repeats_is_compared():
    with mock.patch.object(np, "bincount", wraps=np.bincount) as count_names:
        assert step_sizes(distinct(5) * 2000) == [5] * 2000
    assert count_names.call_count < 100


def test_steps_may_differ_by_a_kernel_but_not_by_most():
    assert step_sizes(distinct(40) * 2 + distinct(41) + distinct(40) * 2) == [40, 40, 41, 40, 40]
    assert step_sizes("".join("anchor " + distinct(9, f"pass{n}op") for n in range(6)) + "anchor") == []


@pytest.mark.parametrize(("set_up_ns", "steps"), [(50, 6), (5000, 0)])
def test_steps_hold_most_of_the_time(set_up_ns, steps):
    assert len(step_sizes(distinct(25, "load") + distinct(10) * 6, [set_up_ns] + [1] * 24 + [10] * 60)) == steps


@pytest.mark.parametrize(("set_up_ns", "first_size"), [(5, 29), (200, 28)])
def test_only_a_little_work_before_the_first_step_is_part_of_it(set_up_ns, first_size):
    assert step_sizes("Fill " + served(3) * 3, [set_up_ns] + [10] * 84) == [first_size, 28, 28]


@pytest.mark.parametrize(("recorded", "edge"), [(50, 27 * 10 - 1000 + 1), (5, 27 * 10 + 1)])
def test_steps_are_cut_by_launch_where_most_launches_are_recorded(recorded, edge):
    work = work_of(served(3) * 2)
    launch = np.where(np.arange(56) < recorded, work.start - 1000, NO_TIME)
    assert edges_of(work.replace(launch=launch))[1] == edge


@pytest.mark.parametrize(("left_over", "steps"), [(1, 3), (5, 0)])
def test_little_may_be_left_after_the_last_update(left_over, steps):
    microbatch = f"lookup {LAYER * 3} norm matmul loss matmul*2 norm_backward {LAYER_BACKWARD * 3}"
    assert len(step_sizes(f"{microbatch * 2} optimizer " * 3 + microbatch * left_over)) == steps


@pytest.mark.parametrize(
    ("layers", "steps"),
    [([12, 12, 11, 12, 12], 5), ([12, 3, 12, 12, 12], 4), ([11, 12] * 4, 4)],
    ids=["a pass that lost a layer", "a small model's pass", "two models of nearly one size"],
)
def test_a_pass_of_an_odd_size_is_a_step_only_if_it_is_rare_and_nearly_whole(layers, steps):
    assert len(step_sizes("".join(map(served, layers)))) == steps


def kinds_of(*steps):
    """Each step is the time of each of its kernels."""
    work = work_of(" ".join(name for step in steps for name in step), [ns for step in steps for ns in step.values()])
    step = np.repeat(np.arange(len(steps)), list(map(len, steps)))
    whole = SimpleNamespace(is_incomplete=np.zeros(len(steps), bool), size_class=np.zeros(len(steps), int))
    return step_kinds(work, step, np.full(len(steps), "", object), whole).tolist()


@pytest.mark.parametrize(("other_ns", "kind"), [(5, "decode"), (100, "mixed")])
def test_a_short_kernel_beside_decode_attention_is_its_helper(other_ns, kind):
    assert kinds_of({"PagedAttention": 100}, {"PagedAttention": 100, "attention": other_ns}) == ["decode", kind]


@pytest.mark.parametrize(
    ("second_step", "kind"),
    [
        ({"other": 130}, "a"),
        ({"other": 500}, "b"),
        ({"matmul": 450, "other": 50}, "a"),
        ({"matmul": 1000, "optimizer": 1}, "a"),
        ({"matmul": 100, "optimizer": 10}, "b"),
    ],
)
def test_another_kind_has_an_update_or_takes_far_longer_in_other_kernels(second_step, kind):
    assert kinds_of({"matmul": 100}, second_step) == ["a", kind]


@pytest.mark.parametrize(("convolutions", "steps"), [(3, 0), (9, 6)])
def test_a_residual_block_is_no_step_but_a_cnn_is(convolutions, steps):
    repeat = "".join(f"Conv2D{'V' * n} norm " for n in range(convolutions)) + "add Relu "
    assert len(step_sizes(repeat * 6)) == steps
