import numpy as np
import pytest

from msprof_cli.simulator.ops.tensor_sum import aclnn_sum, aclnn_sum_get_workspace_size
from support import report, run

NULLPTR, INVALID = 161001, 161002
SIX = np.arange(1, 7).reshape(2, 3)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def summed(tensors, out):
    """Both phases. Gives the kernels."""
    plan = aclnn_sum_get_workspace_size(tensors, out)
    assert plan.status == 0
    assert aclnn_sum(plan.executor) == 0
    return plan.executor.kernels


def accumulated(kernels):
    return [len(kernel.inputs) for kernel in kernels if kernel.op_type == "AccumulateNV2"]


REFUSALS = {
    "null list": (None, zeros(2), NULLPTR),
    "null out": ([zeros(2)], None, NULLPTR),
    "null entry": ([zeros(2), None], zeros(2), NULLPTR),
    "null out before a bad type": ([zeros(2, dtype=float)], None, NULLPTR),
    "out too small": ([zeros(2, 3, dtype=np.int8)] * 2, zeros(1, 3, dtype=np.int8), INVALID),
    "out too large": ([zeros(1, 3)] * 2, zeros(2, 3), INVALID),
    "rank 9": ([zeros(*[1] * 9)] * 2, zeros(*[1] * 9), INVALID),
    "no broadcast": ([zeros(2, 3), zeros(4, 3)], zeros(4, 3), INVALID),
    "empty fp64": ([zeros(2, 0, dtype=float)] * 2, zeros(2, 0, dtype=float), INVALID),
    "unequal types": ([zeros(2), zeros(2, dtype=np.float16)], zeros(2), INVALID),
    "empty list": ([], zeros(2), INVALID),
    **{kind: ([SIX.astype(kind)] * 2, SIX.astype(kind), INVALID) for kind in ("float64", "int64", "int16", "bool")},
}


@pytest.mark.parametrize(("tensors", "out", "status"), REFUSALS.values(), ids=REFUSALS)
def test_the_first_phase_refuses(tensors, out, status):
    assert aclnn_sum_get_workspace_size(tensors, out) == (status, 0, None)


def test_the_second_phase_needs_an_executor():
    assert aclnn_sum(None) == NULLPTR


def test_bf16_is_refused():
    assert str(INVALID) in run("simulate", "op", "aclnnSum", "--chip", "910B2", "--dtype", "bf16", status=2).stderr


@pytest.mark.parametrize("shapes", [[(2, 0), (2, 0), (2, 0)], [(1, 3), (0, 3), (0, 3)]])
def test_an_empty_sum_needs_no_workspace_or_kernel(shapes):
    *tensors, out = (zeros(*shape) for shape in shapes)
    assert aclnn_sum_get_workspace_size(tensors, out).workspace_bytes == 0
    assert summed(tensors, out) == []


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint8])
def test_integers_add_up(dtype):
    out = zeros(2, 3, dtype=dtype)
    summed([SIX.astype(dtype), (SIX + 6).astype(dtype)], out)
    assert out.ravel().tolist() == [8, 10, 12, 14, 16, 18]


def test_integers_wrap():
    out = zeros(1, dtype=np.int8)
    summed([np.array([100], np.int8)] * 2, out)
    assert out[0] == -56


def test_one_input_is_a_copy():
    out = zeros(2, 3)
    assert [kernel.op_type for kernel in summed([SIX.astype(np.float32)], out)] == ["TensorMove"]
    assert (out == SIX).all()


@pytest.mark.parametrize(
    ("count", "batches"), [(16, [16]), (17, [16, 2]), (31, [16, 16]), (32, [16, 16, 2]), (200, [16] * 13 + [5])]
)
def test_a_kernel_takes_sixteen_inputs(count, batches):
    out = zeros(2, 3)
    assert accumulated(summed([SIX.astype(np.float32)] * count, out)) == batches
    assert (out == count * SIX).all()


def test_scalars_add_up():
    out = zeros()
    summed([np.array(1.2, np.float32), np.array(2.2, np.float32)], out)
    assert out == pytest.approx(3.4)


def test_inputs_broadcast():
    out = zeros(2, 3)
    kernels = summed([np.float32([[10], [20]]), np.float32([[1, 2, 3]])], out)
    assert out.tolist() == [[11, 12, 13], [21, 22, 23]]
    assert [kernel.op_type for kernel in kernels] == ["BroadcastTo", "BroadcastTo", "AccumulateNV2"]


def test_fp16_is_added_in_fp32():
    out = zeros(1, dtype=np.float16)
    kernels = summed([np.float16([value]) for value in (2048, 1, 1)], out)
    assert out[0] == 2050
    assert [kernel.op_type for kernel in kernels] == ["Cast"] * 3 + ["AccumulateNV2", "Cast"]


def test_random_strided_lists_agree_with_numpy():
    random = np.random.default_rng(0)
    for _ in range(50):
        shape = random.integers(1, 4, random.integers(1, 4))
        shapes = [np.where(random.random(len(shape)) < 0.3, 1, shape) for _ in range(random.integers(1, 40))]
        tensors = [random.integers(-99, 99, each[::-1], np.int32).T for each in shapes]
        out = np.zeros(np.broadcast_shapes(*map(tuple, shapes)), np.int32)
        assert len(accumulated(summed(tensors, out))) == -(-(len(tensors) - 1) // 15)
        assert (out == sum(tensors)).all()


def test_the_command_writes_the_plan_as_a_profile(tmp_path):
    found = report("simulate", "op", "sum", "--chip", "910B2", "--set", "copies=100", "-o", tmp_path)
    assert (found["summary"]["kernels"], found["summary"]["timing"]) == (14, "uncalibrated")
    (rank,) = report("modules", tmp_path)["tables"]["ranks"]
    assert (rank["kernels"], rank["compute_ns"]) == (14, found["summary"]["duration_ns"])
