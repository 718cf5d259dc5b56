"""A product of two matrices."""

from msprof_cli.errors import UsageError
from msprof_cli.simulator.kernel import Kernel, Tensor
from msprof_cli.simulator.ops.interface import OpRequest, Outcome
from msprof_cli.simulator.workload.program import FrameworkCall

SHAPES = [(4096, 4096), (4096, 4096)]
DTYPE = "bf16"
SETTINGS: dict[str, int] = {}

_DTYPES = ("bf16", "fp16", "fp32", "fp8", "int8")


def simulate(request: OpRequest) -> Outcome:
    request.require_shapes(2, "two shapes, --shape M,K --shape K,N")
    left, right = request.shapes
    if len(left) != 2 or len(right) != 2 or left[1] != right[0] or 0 in left + right:
        raise UsageError(f"{left} and {right} cannot be multiplied. Give --shape M,K --shape K,N, with no side of 0.")
    if request.dtype not in _DTYPES:
        raise UsageError(f"A matmul takes one of {', '.join(_DTYPES)}.")
    a, b, out = (Tensor(shape, request.dtype) for shape in (left, right, (left[0], right[1])))
    call = FrameworkCall("aten::mm", "aclnnMm", [Kernel("MatMulV2", (a, b), (out,))])
    # The A3 borrows the 910B's fitted figures, and only 16-bit floats were measured.
    figure = request.chip.figures.get("matmul.compute_efficiency")
    fitted = figure is not None and not figure.is_assumed and request.chip.family != "A3"
    calibrated = fitted and request.dtype in ("bf16", "fp16")
    return Outcome(call, {"output_shape": list(out.shape), "flops": 2 * a.elements * right[1]}, calibrated)
