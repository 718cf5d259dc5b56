"""Inference on the op sequences of real model code, which record_models.py recorded with each matmul's module."""

import gzip
import json
import random
from collections import Counter
from pathlib import Path

import pytest

import msprof_cli
from support import report
from support.bare import bare, kernel_of

RUNS = json.loads(gzip.decompress(Path(__file__).with_name("models.json.gz").read_bytes()))
TRANSFORMERS = [name for name in RUNS if not name.startswith("mamba")]


def ops_of(run):
    """Each op's name, its part if it is a matmul or an attention, and whether it ran in backward."""
    return [(op, part, phase == "1") for op, part, phase in (item.split(":") for item in RUNS[run].split())]


def capture_of(folder, ops, vendor="gpu"):
    return bare(folder, [(kernel_of(op, vendor), 50 if part == "Head" else 10) for op, part, _ in ops], vendor)


def misplaced(ops, found):
    rows = zip(ops, found["path"], found["phase"], strict=True)
    return Counter(
        (part, backward, path, phase)
        for (_, part, backward), path, phase in rows
        if part and (path, phase == "backward") != (part, backward)
    )


@pytest.mark.parametrize("run", TRANSFORMERS)
@pytest.mark.sweep(20)
def test_every_matmul_is_in_its_modules_part_and_phase(tmp_path, run):
    ops = ops_of(run)
    found = msprof_cli.kernels(capture_of(tmp_path, ops, ("gpu", "ascend")[TRANSFORMERS.index(run) // 3 % 2]))
    assert misplaced(ops, found) == {}
    assert found["step"].unique().tolist() == [0, 1]


@pytest.mark.parametrize("mode", ["inference", "training", "recompute"])
@pytest.mark.parametrize("model", ["llama sdpa", "bert eager", "deepseek_v3 sdpa"])
@pytest.mark.sweep(3)
def test_each_layer_has_its_own_row_in_both_phases(tmp_path, model, mode):
    result = report("modules", capture_of(tmp_path, ops_of(f"{model} {mode}")), "--instances")
    rows = [row for row in result["tables"]["modules"] if row["name"] == "Core"]
    phases = ["forward"] if mode == "inference" else ["forward", "backward"]
    assert [(row["path"], row["phase"], row["calls"]) for row in rows] == [
        (f"Layer#{n}/Attention/Core", phase, 2) for phase in phases for n in range(3)
    ]
    assert len({(row["phase"], row["kernels"]) for row in rows}) == len(phases)


def test_a_slow_layer_shows_with_instances(tmp_path):
    ops = ops_of("llama sdpa training")
    downs = [n for n, (_, part, backward) in enumerate(ops) if part == "Layer/MLP/Down" and backward]
    # Backward runs from the last layer to the first, with two matmuls in each.
    slow = {*downs[4:6], *downs[10:12]}
    kernels = [(kernel_of(op, "gpu"), 90 if n in slow else 10) for n, (op, _, _) in enumerate(ops)]
    baseline = bare(tmp_path / "npu", [kernel_of(op, "ascend") for op, _, _ in ops], "ascend")
    result = report("calibrate", "--baseline", baseline, bare(tmp_path, kernels), "--instances")
    changed = [row for row in result["tables"]["modules"] if row["diff_ns"]]
    assert [(row["candidate_path"], row["phase"], row["diff_ns"]) for row in changed] == [
        ("Layer#0/MLP/Down", "backward", 160_000)
    ]
    assert (result["summary"]["structure"], result["summary"]["basis"]) == ("inferred", "steps")


@pytest.mark.parametrize("mode", ["inference", "training"])
def test_mamba_in_simple_ops_has_mixers_and_no_step_for_each_of_them(tmp_path, mode):
    ops = ops_of(f"mamba eager {mode}")
    found = msprof_cli.kernels(capture_of(tmp_path, ops), structure="inferred")
    assert set(found["path"][found["category"] == "convolution"]) == {"Layer/Mixer/Core"}
    assert not found["path"].str.contains("Attention|MLP").any()
    assert (found["phase"] == "backward").tolist().count(True) == pytest.approx(sum(op[2] for op in ops), rel=0.02)
    assert found["step"].nunique() == 2
    assert msprof_cli.kernels(capture_of(tmp_path, ops[: len(ops) // 2]))["step"].isna().all()


@pytest.mark.parametrize("seed", range(28))
@pytest.mark.sweep(10)
def test_a_capture_cut_anywhere_places_no_matmul_in_a_wrong_part_of_a_layer(tmp_path, seed):
    rng = random.Random(seed)
    ops = ops_of(rng.choice([run for run in TRANSFORMERS if "sdpa" in run]))
    ops = [op for op in ops * 2 if not op[0].startswith("zeros_like")]
    ops = ops[rng.randrange(len(ops) // 4) : len(ops) - rng.randrange(len(ops) // 4)]
    found = msprof_cli.kernels(capture_of(tmp_path, ops))
    assert 2 <= found["step"].nunique() <= 4
    assert {key for key in misplaced(ops, found) if key[2] not in ("(outside steps)", "(no module)")} == set()


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sweep(6)
def test_damaged_sequences_are_read_without_a_fault_and_lose_no_time(tmp_path, seed):
    rng = random.Random(seed)
    names = [kernel_of(op, "gpu") for op, _, _ in ops_of(rng.choice(list(RUNS)))]
    for _ in range(rng.randrange(1, 12)):
        start, other = rng.randrange(len(names)), rng.randrange(len(names))
        names[start : start + rng.randrange(40)] = names[other : other + rng.randrange(1, 40)]
    if seed % 3 == 0:
        telling = [name for name in names if "elementwise" not in name]
        names = rng.choices([*telling, "ncclDevKernel_SendRecv", "ncclDevKernel_AllReduce"], k=rng.randrange(1, 80))
    result = report("modules", bare(tmp_path, names), "--structure", "inferred", *["--instances"] * (seed % 2))
    assert sum(row["self_ns"] for row in result["tables"]["modules"]) == 10_000 * len(names)
