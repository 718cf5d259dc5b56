"""replay, check and fit."""

import itertools
import math
import random

import numpy as np
import pytest

from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.simulator.cost.demand import Demands, demand_of
from msprof_cli.simulator.cost.estimates import kernel_ns, roofline_ns
from msprof_cli.simulator.kernel import Kernel, Tensor
from support import SAMPLES, public, report, run
from support.simulator import (
    matmul,
    simulate_model,
    write_kernels,
    write_matmuls,
)


def error(table, chip="910B2"):
    return report("simulate", "check", table, "--chip", chip)["summary"]["mean_abs_error"]


def tiled_us(m, n, k):
    """A made-up chip that works in whole tiles and waves, which our model does not."""
    waves = math.ceil(math.ceil(m / 128) * math.ceil(n / 256) / 24)
    compute = waves * 2 * min(128, max(m, 16)) * 256 * k / 12e6
    return 8 + max(compute, 2 * (m * k + n * k + 3 * m * n) / 1e6)


@pytest.mark.parametrize(
    "shapes",
    [
        *itertools.product([(32, 48), (48, 32)], [(48, 80), (80, 48)], [(32, 80)]),
        ((3, 2, 16, 16), (3, 5, 16, 16), (5, 2, 16, 16)),
    ],
)
def test_a_matmuls_sizes_are_found_whatever_its_layout(shapes):
    assert matmul(*shapes).sizes == (32, 80, 48)


@pytest.mark.parametrize(
    ("capture", "chip", "documented"),
    [("qwen3_tables/rank_2_ascend_pt", "910B4", 0.196), ("alexnet_db_level1", "910B2", 0.296)],
)
def test_the_documented_errors_on_public_captures(capture, chip, documented):
    summary = report("simulate", "check", public(f"ascend/{capture}"), "--chip", chip)["summary"]
    assert summary["mean_abs_error"] == pytest.approx(documented, abs=0.001)
    assert summary["unmodelled_share"] < 0.02


def test_a_fit_to_one_rank_suits_another(tmp_path):
    seen, unseen = (public(f"ascend/qwen3_tables/rank_{rank}_ascend_pt") for rank in (0, 2))
    run("simulate", "fit", seen, "--chip", "910B4", "-o", tmp_path / "fitted.toml")
    assert error(unseen, tmp_path / "fitted.toml") < 0.18


@pytest.mark.parametrize(
    ("op_type", "order"), [("Conv2D", "xwy"), ("Conv2DBackpropInput", "wyx"), ("Conv2DBackpropFilter", "xyw")]
)
@pytest.mark.parametrize(
    "shapes",
    [
        {"x": (2, 32, 9, 9), "w": (48, 32, 3, 3), "y": (2, 48, 7, 7)},
        {"x": (2, 2, 9, 9, 16), "w": (18, 3, 16, 16), "y": (2, 3, 7, 7, 16)},
    ],
)
def test_a_convolution_and_its_gradients_are_one_matmul_whatever_the_layout(op_type, order, shapes):
    *inputs, output = (Tensor(shapes[name], "fp16") for name in order)
    demand = demand_of(Kernel(op_type, tuple(inputs), (output,)))
    assert (demand.sizes, demand.flops) == ((2 * 7 * 7, 48, 32 * 9), 2 * (2 * 7 * 7) * 48 * (32 * 9))


def test_a_larger_matmul_is_never_much_quicker():
    chip, chance = load_chip("910B2"), random.Random(0)
    for _ in range(300):
        # Under 16 rows, the real chip can be slower than at 16.
        sizes = [round(2 ** chance.uniform(least, 14)) for least in (4, 0, 0)]
        doubled = [[size * (2 if at == side else 1) for at, size in enumerate(sizes)] for side in range(3)]
        work = Demands.of([matmul((m, k), (k, n), (m, n)) for m, n, k in (sizes, *doubled)])
        times = roofline_ns(chip, work)
        assert (times[1:] > 0.99 * times[0]).all()
        assert (times > work.flops / 353_900).all()


@pytest.mark.parametrize("op_type", ["Add", "Cast", "Gelu", "Transpose"])
def test_a_tensor_far_larger_than_l2_moves_no_quicker_than_memory(op_type):
    tensor = Tensor((2**31,), "bf16")
    assert 2 * tensor.nbytes / kernel_ns(load_chip("910B2"), Kernel(op_type, (tensor,), (tensor,))) < 1759


def test_check_averages_over_kernels_and_sets_aside_what_it_cannot_cost(tmp_path):
    shapes = "--shape", "64,512", "--shape", "512,256"
    us = report("simulate", "op", "matmul", "--chip", "A3", *shapes)["summary"]["duration_ns"] / 1000
    kernels = [("MatMulV3", "AI_CORE", us * factor, "64,512;256,512", "64,256") for factor in (1, 2, 0.5)]
    kernels += [("Sort", "AI_VECTOR_CORE", us, "8", "8"), ("Add", "AI_CPU", us / 2, "8;8", "8")]
    summary = report("simulate", "check", write_kernels(tmp_path / "k.csv", kernels), "--chip", "A3")["summary"]
    assert (summary["kernels"], summary["unmodelled_kernels"]) == (3, 2)
    assert summary["in_range_share"] == pytest.approx(1 / 3)
    assert (summary["mean_abs_error"], summary["unmodelled_share"]) == pytest.approx((0.5, 0.3), abs=1e-3)


def test_check_finds_no_error_in_a_noiseless_simulation_and_says_that_it_is_one(tmp_path):
    simulate_model(tmp_path, "--noise", 0, "--mode", "training", "--layers", 1, model="qwen3-30b-a3b")
    found = report("simulate", "check", tmp_path, "--chip", "910B2")
    assert found["summary"]["mean_abs_error"] < 1e-3
    assert found["summary"]["unmodelled_kernels"] == 0
    assert "simulated" in found["warnings"][0]


def test_replay_puts_the_planted_kernels_first():
    first, second = report("simulate", "replay", SAMPLES / "demo/npu", "--chip", "A3")["tables"]["kernels"][:2]
    assert (first["op_type"], first["ratio"]) == ("SwiGlu", pytest.approx(20, rel=0.05))
    assert (second["op_type"], second["core"]) == ("RotaryPositionEmbedding", "AI_CPU")


def test_fit_carries_over_to_unseen_shapes_and_fades_far_from_them(tmp_path):
    chance, sides = random.Random(0), (256, 512, 1024, 2048, 4096, 7168, 8192, 16384)
    shapes = chance.sample(list(itertools.product([2**at for at in range(15)], sides, sides)), 400)
    rows = [(*shape, round(tiled_us(*shape) * chance.lognormvariate(0, 0.03), 2)) for shape in shapes]
    seen, unseen = write_matmuls(tmp_path / "seen.csv", rows[:200]), write_matmuls(tmp_path / "unseen.csv", rows[200:])
    fitted = tmp_path / "fitted.toml"
    summary = report("simulate", "fit", seen, "--chip", "910B2", "-o", fitted)["summary"]
    assert error(seen, fitted) == pytest.approx(summary["after_error"], abs=1e-4)
    assert error(unseen) > 0.2
    checked = report("simulate", "check", unseen, "--chip", fitted)["summary"]
    assert checked["mean_abs_error"] < 0.08
    assert checked["mean_abs_error"] == pytest.approx(summary["unseen_error"], abs=0.02)
    assert checked["in_range_share"] == pytest.approx(0.8, abs=0.08)
    correction = load_chip(fitted).corrections["matmul 16-bit"]
    assert correction.factors(np.array([[2.0**28, 2.0**28, 2.0**28]])) == pytest.approx(1, abs=1e-3)


def test_fit_takes_one_kernel_and_warns(tmp_path):
    table = write_matmuls(tmp_path / "k.csv", [(8, 256, 256, 20)])
    assert "Under 20" in run("simulate", "fit", table, "--chip", "910B2", "-o", tmp_path / "c.toml").stderr
    assert error(table, tmp_path / "c.toml") < error(table)


@pytest.mark.parametrize("command", ["replay", "check", "fit"])
def test_reports_show_and_write(tmp_path, command):
    shown = run("simulate", command, SAMPLES / "demo/npu", "--chip", "A3", "-o", tmp_path / "r.html").stdout
    assert "A3" in shown
    assert max(map(len, shown.splitlines())) <= 80
    assert "Predicted against measured" in (tmp_path / "r.html").read_text()


def test_captures_without_shapes_are_refused():
    assert "Level1" in run("simulate", "check", SAMPLES / "demo/gpu", "--chip", "A100", status=3).stderr
    assert "Level1" in run("simulate", "check", public("ascend/alexnet_db_level0"), "--chip", "A3", status=3).stderr
