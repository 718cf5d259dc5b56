"""Where a reading does not fit, the claim is withdrawn, and a part that is only slow keeps its place."""

import random

import pytest

import msprof_cli
from support import report
from support.bare import bare
from support.orders import OP_TYPES, words_of
from support.scene import AUTOGRAD, Scene
from support.scene_files import kineto

LAYER = "norm matmul attention matmul add norm matmul activation matmul add "
MLP_BACKWARD = "matmul*2 activation matmul*2 norm_backward add "
ATTENTION_BACKWARD = "matmul*2 attention_backward matmul*2 norm_backward add "
FORWARD = f"lookup {LAYER * 6} norm matmul loss "


def found_in(folder, order, durations=None):
    names = [OP_TYPES.get(word, word) for word in words_of(order)]
    kernels = list(zip(names, durations or [10] * len(names), strict=True))
    return msprof_cli.kernels(bare(folder, kernels, "ascend"), structure="inferred")


@pytest.mark.parametrize(
    "backward_layer",
    [
        "matmul*2 FusedOp1 matmul*2 FusedOp2 add matmul*2 FusedOp3 matmul*2 FusedOp2 add ",
        LAYER.replace("matmul", "matmul*2"),
    ],
    ids=["unknown names", "forward's names"],
)
def test_a_backward_pass_with_other_names_is_neither_head_nor_forward(tmp_path, backward_layer):
    forward, backward = len(words_of(FORWARD)), len(words_of(backward_layer)) * 6
    found = found_in(tmp_path, f"{FORWARD} {backward_layer * 6} optimizer*3 " * 3)
    assert found["step"].nunique() == 3
    for _, step in found.groupby("step"):
        layers, gradients = step[1 : forward - 3], step[forward : forward + backward]
        gradients = gradients[gradients["category"] == "matmul"]
        assert layers["path"].str.startswith("Layer").all()
        assert (gradients["path"] == "Block").mean() > 0.8
        assert (gradients["phase"] == "backward").all()


def test_a_dense_model_has_no_experts_in_its_backward(tmp_path):
    layer = MLP_BACKWARD.replace("activation", "ScatterNdUpdate") + ATTENTION_BACKWARD
    found = found_in(tmp_path, f"{FORWARD} matmul*2 norm_backward {layer * 6} optimizer " * 2)
    assert not found["path"].str.contains("MoE").any()
    assert (found["path"][found["phase"] == "forward"] == "Layer/MLP/Down").sum() == 12


def test_interleaved_microbatches_keep_only_their_cores(tmp_path):
    attention, mlp = "norm matmul attention matmul add ", "norm matmul activation matmul add "
    pieces = [
        (attention, "forward"),
        (MLP_BACKWARD, "backward"),
        (mlp, "forward"),
        (ATTENTION_BACKWARD, "backward"),
    ] * 12
    found = found_in(tmp_path, "".join(order for order, _ in pieces))
    phases = [phase for order, phase in pieces for _ in words_of(order)]
    is_claimed = found["path"] != "(no module)"
    assert (found["phase"] == phases)[is_claimed].all()
    assert (found["path"] == "Layer/Attention/Core").sum() == 24


def test_layers_that_are_all_different_are_not_claimed(tmp_path):
    order = "".join(
        f"norm matmul*{n % 3 + 1} attention matmul norm matmul*{n // 3 + 1} activation matmul " for n in range(9)
    )
    assert not found_in(tmp_path, order)["path"].str.contains("QKV|MLP").any()


@pytest.mark.parametrize(("growth", "is_claimed"), [(1.3, True), (10, False)])
def test_nor_are_layers_whose_times_are_all_far_apart(tmp_path, growth, is_claimed):
    durations = [round(10 * growth**layer) for layer in range(8) for _ in words_of(LAYER)]
    assert found_in(tmp_path, LAYER * 8, durations)["path"].str.contains("MLP").any() == is_claimed


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sweep(2)
def test_a_slow_part_or_a_slow_layer_keeps_its_place(tmp_path, seed):
    rng, order = random.Random(seed), FORWARD * 2
    usual = found_in(tmp_path / "usual", order)["path"]
    slow_part, slow_kernel = rng.choice(sorted(set(usual))), rng.randrange(len(usual))
    durations = [1000 if path == slow_part or n == slow_kernel else 10 for n, path in enumerate(usual)]
    assert found_in(tmp_path / "slow", order, durations)["path"].equals(usual)


def traced(path, down_size=512, backward_layer=None):
    scene = Scene()
    sizes = [(128, 384), None, (128, 128), None, (128, 512), None, (down_size, 128), None]
    kernels = ["nvjet_tst", "flash_fwd", "nvjet_tst", "rms_norm", "nvjet_tst", "gelu", "nvjet_tst", "rms_norm"]
    for layer in range(6):
        for kernel, size in zip(kernels, sizes, strict=True):
            dims = size and [[64, size[0]], list(size)]
            if layer == backward_layer and size == (128, 512):
                with scene.on(AUTOGRAD), scene.range("node", "MmBackward0"):
                    scene.op("aten::mm", kernel, 10, dims=dims)
            else:
                scene.op("aten::mm" if size else "aten::other", kernel, 10, dims=dims)
    rows = report("modules", kineto(path, scene), "--structure", "inferred")["tables"]["modules"]
    return sum(row["kernels"] for row in rows if row["path"] == "Layer/MLP/Up")


@pytest.mark.parametrize(("down_size", "mlps"), [(512, 6), (256, 6), (500, 6), (128, 0), (2048, 0)])
def test_recorded_shapes_must_fit_an_mlp(tmp_path, down_size, mlps):
    assert traced(tmp_path / "a", down_size) == mlps


def test_a_layer_that_the_recorded_phases_contradict_is_given_up(tmp_path):
    assert traced(tmp_path / "a", backward_layer=2) == 5


@pytest.mark.parametrize(("repeats", "blocks"), [(2, 0), (8, 8)])
def test_it_takes_several_repeats_to_make_blocks(tmp_path, repeats, blocks):
    found = found_in(tmp_path, "Conv2D Relu MaxPool " + "Conv2D BatchNorm add Relu " * repeats + "ReduceMean matmul")
    assert (found["path"] == "Block").sum() == 4 * blocks
    assert (found["path"].iloc[[0, -1]].tolist() == ["Embedding", "Head"]) == bool(blocks)


def test_a_few_repeats_among_much_else_are_no_blocks(tmp_path):
    others = ["norm", "add", "Softmax", "norm add", "add Softmax", "norm Softmax", "norm activation", "add activation"]
    order = "".join(f"matmul activation matmul {others[n]} matmul {others[n + 4]} " for n in range(4))
    assert "Block" not in set(found_in(tmp_path, order)["path"])
