"""`aclnnSum`: the element-wise sum of a list of tensors, in CANN's two phases."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from msprof_cli.errors import UsageError
from msprof_cli.simulator.kernel import Kernel, Tensor, dtype_named
from msprof_cli.simulator.ops.interface import OpRequest, Outcome
from msprof_cli.simulator.workload.program import FrameworkCall

SHAPES = [(1024, 1024), (1024, 1024)]
DTYPE = "fp32"
SETTINGS = {"copies": 1}

Array = npt.NDArray[Any]
# These are the real op's constants.
_DTYPES = ("fp16", "fp32", "int8", "int32", "uint8")
_MOST_SIDES = 8
_INPUTS_A_KERNEL = 16
_MOST_INPUTS = 10_000  # This limit is ours: each input may add kernels to the report.


class AclnnStatus(IntEnum):
    SUCCESS = 0
    PARAM_NULLPTR = 161001
    PARAM_INVALID = 161002
    RUNTIME_ERROR = 361001
    INNER = 561000
    INNER_CREATE_EXECUTOR = 561101
    INNER_NULLPTR = 561103


@dataclass(frozen=True)
class SumExecutor:
    kernels: list[Kernel]
    tensors: Sequence[Array]
    out: Array


class SumPlan(NamedTuple):
    status: AclnnStatus
    workspace_bytes: int = 0
    executor: SumExecutor | None = None


def _broadcast_shape(tensors: Sequence[Tensor]) -> tuple[int, ...] | None:
    sides = max(len(tensor.shape) for tensor in tensors)
    columns = zip(*((1,) * (sides - len(tensor.shape)) + tensor.shape for tensor in tensors), strict=True)
    choices = [set(column) - {1} or {1} for column in columns]
    return None if any(len(choice) > 1 for choice in choices) else tuple(choice.pop() for choice in choices)


def _refusal(tensors: Sequence[Tensor], out: Tensor) -> str | None:
    """The first of the real op's checks that fails."""
    if not tensors:
        return "the list is empty"
    dtypes = dict.fromkeys(tensor.dtype for tensor in (*tensors, out))
    if unsupported := [dtype for dtype in dtypes if dtype not in _DTYPES]:
        return f"{unsupported[0]} is not one of {', '.join(_DTYPES)}"
    if len(dtypes) > 1:
        return "the tensors differ in type"
    if any(len(tensor.shape) > _MOST_SIDES for tensor in (*tensors, out)):
        return f"a tensor has more than {_MOST_SIDES} dimensions"
    shape = _broadcast_shape(tensors)
    if shape is None:
        return "the inputs do not broadcast together"
    return None if shape == out.shape else f"the output's shape is not {shape}"


def _batches(count: int) -> list[int]:
    """How many inputs each AccumulateNV2 takes. Each takes the last of the list, and puts its result at the end."""
    full, rest = divmod(count - 1, _INPUTS_A_KERNEL - 1)
    return [_INPUTS_A_KERNEL] * full + ([rest + 1] if rest else [])


def _kernels(tensors: Sequence[Tensor], out: Tensor, strided: Sequence[bool]) -> list[Kernel]:
    """`strided` has an entry for each input, and one for the output."""
    if not out.elements:
        return []
    whole = Tensor(out.shape or (1,), out.dtype)
    wide = whole._replace(dtype="fp32" if out.dtype == "fp16" else out.dtype)
    kernels = []
    for tensor, is_strided in zip(tensors, strided, strict=False):
        if is_strided:
            kernels.append(Kernel("AsStrided", (tensor,), (tensor,)))
        if tensor.elements != whole.elements:
            kernels.append(Kernel("BroadcastTo", (tensor,), (whole,)))
        if wide != whole:
            kernels.append(Kernel("Cast", (whole,), (wide,)))
    kernels += [Kernel("AccumulateNV2", (wide,) * inputs, (wide,)) for inputs in _batches(len(tensors))]
    if wide != whole:
        kernels.append(Kernel("Cast", (wide,), (whole,)))
    if strided[-1] or not kernels:
        kernels.append(Kernel("ViewCopy" if strided[-1] else "TensorMove", (whole,), (whole,)))
    return kernels


def _workspace_bytes(kernels: Sequence[Kernel]) -> int:
    """An upper bound: every result but the last is a temporary, and CANN reuses some of them."""
    return sum(kernel.outputs[0].nbytes for kernel in kernels[:-1])


def aclnn_sum_get_workspace_size(tensors: Sequence[Array | None] | None, out: Array | None) -> SumPlan:
    """The first phase, which checks and plans. None stands for a null pointer."""
    arrays = [tensor for tensor in tensors or () if tensor is not None]
    if tensors is None or len(arrays) < len(tensors) or out is None:
        return SumPlan(AclnnStatus.PARAM_NULLPTR)
    *inputs, output = (Tensor(a.shape, dtype_named(a.dtype.name) or a.dtype.name) for a in (*arrays, out))
    if _refusal(inputs, output) or not out.flags.writeable:
        return SumPlan(AclnnStatus.PARAM_INVALID)
    kernels = _kernels(inputs, output, [not array.flags.c_contiguous for array in (*arrays, out)])
    return SumPlan(AclnnStatus.SUCCESS, _workspace_bytes(kernels), SumExecutor(kernels, arrays, out))


def aclnn_sum(executor: SumExecutor | None) -> AclnnStatus:
    """The second phase, which fills the output. It adds in the kernels' order, and integers wrap."""
    if executor is None:
        return AclnnStatus.PARAM_NULLPTR
    wide = np.float32 if executor.out.dtype == np.float16 else executor.out.dtype
    pending = list(executor.tensors)
    with np.errstate(over="ignore", invalid="ignore"):
        for inputs in _batches(len(pending)):
            pending[-inputs:] = [reduce(lambda total, part: np.add(total, part, dtype=wide), pending[-inputs:])]
        executor.out[...] = pending[0]
    return AclnnStatus.SUCCESS


def simulate(request: OpRequest) -> Outcome:
    request.require_ascend("aclnnSum", ("A2", "A3", "310P", "950"))
    if not 1 <= len(request.shapes) * request.settings["copies"] <= _MOST_INPUTS:
        raise UsageError(f"Shapes times copies must be from 1 to {_MOST_INPUTS:,}.")
    tensors = [Tensor(shape, request.dtype) for shape in request.shapes] * request.settings["copies"]
    out = Tensor(_broadcast_shape(tensors) or (), request.dtype)
    if cause := _refusal(tensors, out):
        raise UsageError(f"aclnnSum would return {AclnnStatus.PARAM_INVALID:d} (ACLNN_ERR_PARAM_INVALID): {cause}.")
    kernels = _kernels(tensors, out, [False] * (len(tensors) + 1))
    facts = {
        "status": 0,
        "inputs": len(tensors),
        "output_shape": list(out.shape),
        "workspace_bytes": _workspace_bytes(kernels),
    }
    return Outcome(FrameworkCall("custom::sum", "aclnnSum", kernels), facts)
