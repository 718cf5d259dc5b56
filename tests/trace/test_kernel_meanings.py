"""The lookup of names, the flaws and the counts of work, with each of their limits from both sides."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from msprof_cli.columns import Names
from msprof_cli.spelling import short_name
from msprof_cli.trace.kernels.flaws import find_flaws, throttled_ns
from msprof_cli.trace.kernels.formulas import sides_of, stored_matmul_sizes
from msprof_cli.trace.kernels.letters import Letter
from msprof_cli.trace.kernels.lookup import Trait, look_up, recorded_dtype
from msprof_cli.trace.kernels.work import kernel_work, op_work
from msprof_cli.trace.model import ClockChanges
from support.orders import work_of


def test_each_letter_is_one_character_that_stands_for_itself_in_a_pattern():
    alphabet = "".join(Letter)
    assert [name for name, letter in Letter.__members__.items() if name != letter.name] == ["ADAPTER"]
    assert len(alphabet) == len(Letter)
    assert [re.findall(letter, alphabet) for letter in Letter] == [[letter] for letter in Letter]


def test_one_lookup_says_all_that_a_name_means():
    gemm = look_up("nvjet_tst_128x256_64x4_2x1_v_bz_TNT")
    assert (gemm.category, gemm.role, gemm.simple_op, gemm.dtype) == ("matmul", Letter.MATMUL, Letter.MATMUL, "bf16")
    assert gemm.category_under("aten::convolution") == "convolution"
    assert gemm.dtype_given("FLOAT;DT_BF16") == recorded_dtype("float") == "fp32"
    mean = look_up("aclnnMean_ReduceMeanAiCore_ReduceMean", op_type="ReduceMean")
    assert (mean.category, mean.role, mean.simple_op) == ("reduction", Letter.REDUCTION, Letter.MEAN)
    assert look_up("Memcpy HtoD").has(Trait.UPLOAD) and not look_up("Memcpy DtoH").has(Trait.UPLOAD)


@pytest.mark.parametrize(("other_names", "is_kept"), [(50_000, True), (100_000, False)])
def test_the_lookup_remembers_a_large_models_names_but_not_all_names_ever(other_names, is_kept):
    first = look_up("the first")
    for n in range(other_names):
        look_up(f"kernel_{n}")
    assert (look_up("the first") is first) == is_kept


@pytest.mark.parametrize(
    ("name", "near", "far", "is_read"),
    [
        ("{}_bf16", 200, 2000, lambda meaning: meaning.dtype == "bf16"),
        ("kernel<{}, Gelu>", 1000, 10_000, lambda meaning: meaning.category == "activation"),
        ("gemm<{}, GroupProblemShape>", 700, 7000, lambda meaning: meaning.role == Letter.EXPERT_MATMUL),
        ("Matmul{}Aicpu", 20, 300, lambda meaning: meaning.has(Trait.FUSED_COLLECTIVE_TWIN)),
        ("kernel<{}, End>", 100, 1000, lambda meaning: short_name(meaning.name).endswith("End>")),
    ],
)
def test_only_the_start_of_a_very_long_name_is_read(name, near, far, is_read):
    assert is_read(look_up(name.format("x" * near)))
    assert not is_read(look_up(name.format("x" * far)))


def flaws_of(work):
    return find_flaws(SimpleNamespace(work=work, multiprocessors=None, cube=(20, 1800)), work.duration)


@pytest.mark.parametrize(
    ("ns", "blocks", "core", "saving_ns"),
    [
        (100_000, 5, "AI_CORE", 75_000),
        (100_000, 5, "AI_VECTOR_CORE", 87_500),
        (100_000, 15, "AI_CORE", 0),
        (5000, 5, "AI_CORE", 0),
    ],
)
def test_a_long_kernel_on_few_cores_would_gain_from_the_others(ns, blocks, core, saving_ns):
    assert flaws_of(work_of("matmul", ns, blocks=blocks, core=Names.of([core]))).saving_ns.tolist() == [saving_ns]


@pytest.mark.parametrize(
    ("order", "flaw"),
    [
        ("matmul Mul Add Softmax Cast matmul", "attention"),
        ("matmul Add*30 Softmax matmul", None),
        ("matmul Softmax Cast*30 matmul", None),
        ("Mul Slice*2 Neg ConcatD Mul Add", "rotary"),
        ("Mul Slice*20 Neg ConcatD Mul Add", None),
        ("Cast Pows ReduceMean Fill Add Rsqrt Mul Cast Mul", "RMSNorm"),
        ("Square ReduceMean Adds Sqrt RealDiv", "RMSNorm"),
        ("Muls Pows Muls Add Muls Tanh Adds Mul", "GELU"),
        ("Swish matmul Mul matmul", "SwiGLU"),
    ],
)
def test_a_short_run_of_simple_ops_is_named_after_the_fused_one(order, flaw):
    assert flaws_of(work_of(order)).flaw.texts == ((flaw,) if flaw else ())


@pytest.mark.parametrize(("mhz", "expected"), [(1980, (0, None)), (1000, (500, 1000))])
def test_a_clock_that_only_wavers_is_not_throttled(mhz, expected):
    work = work_of("matmul*2", 1000)
    trace = SimpleNamespace(work=work, clock=ClockChanges(start=[0, 1000], mhz=[2000, mhz]))
    assert throttled_ns(trace, work.duration, np.zeros(2, int)) == expected


def test_a_side_that_no_tensor_can_have_is_dropped():
    assert sides_of(f"{10**9},8;{10**30},4") == [(10**9, 8), (4,)]


@pytest.mark.parametrize(("depth", "sizes"), [(60, (1, 8, 128, 60)), (500, None)])
def test_a_tiled_matrix_is_padded_by_less_than_a_tile(depth, sizes):
    assert stored_matmul_sizes([(8, depth), (8, 4, 16, 16), (8, 128)], is_batched=False) == sizes


@pytest.mark.parametrize(("mask", "share"), [("", 1), ("64,64", 0.5)])
def test_a_square_mask_halves_an_attention_kernels_flops(mask, share):
    inputs, outputs = f"2,4,64,32;2,4,64,32;2,4,64,32;;;;{mask}", "2,4,64,8;2,4,64,8;;2,4,64,32"
    work = kernel_work("FlashAttentionScore", "attention", inputs, outputs, "DT_BF16;" * 6 + "BOOL", "FLOAT;" * 4)
    assert work.flops == 4 * 2 * 4 * 64 * 64 * 32 * share


def test_only_a_convolution_that_is_not_transposed_is_counted():
    def work(transposed):
        return op_work("aten::convolution", "convolution", "1,3,8,8;4,3,3,3", f";;;1,1;0,0;1,1;{transposed}", "fp32")

    assert work("False").flops == 2 * (4 * 6 * 6) * (3 * 3 * 3)
    assert work("True") is None
