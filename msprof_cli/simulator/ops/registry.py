"""The ops of `simulate op`.

An op is a module with `SHAPES`, `DTYPE` and `SETTINGS` (its defaults) and `simulate(request)`, which checks the request
as the real op would and names the kernels. A new type of kernel also needs a line in `cost.demand.RULES`.
"""

from types import ModuleType

from msprof_cli.errors import UsageError
from msprof_cli.simulator.ops import exponential, matmul, tensor_sum

OPS = {"exponential": exponential, "sum": tensor_sum, "matmul": matmul}
_VENDOR_NAMES = {"npu_sim_exponential": "exponential", "aclnnsum": "sum", "aclnnmatmul": "matmul"}


def find_op(name: str) -> tuple[str, ModuleType]:
    wanted = name.strip("_ ").lower()
    wanted = _VENDOR_NAMES.get(wanted, wanted)
    if wanted not in OPS:
        raise UsageError(f"There is no op {name!r}. Give one of {', '.join(OPS)}.")
    return wanted, OPS[wanted]
