"""The time of some work on a chip, from what any capture tells of it, with a range."""

from typing import NamedTuple

from msprof_cli.simulator.chip import Chip, MissingFigureError
from msprof_cli.simulator.cost.demand import Demand
from msprof_cli.simulator.cost.roofline import Demands, predict_ns
from msprof_cli.trace.work.formulas import sides_of

_SPREAD = 1.5


class Estimate(NamedTuple):
    """About 80% of measurements should lie between `low_ns` and `high_ns`."""

    ns: float
    low_ns: float
    high_ns: float


def estimate(chip: Chip, category: str, shape: str, dtype: str, flops: float, traffic_bytes: float) -> Estimate | None:
    """For one call, with the fields of the `efficiency` table. None where the chip has no model for it."""
    sides, precision = sides_of(shape)[0], "16-bit" if dtype in ("bf16", "fp16") else dtype
    if category == "matmul":
        kind = "matmul" if sides[0] == 1 else "matmul batched"
        demand = Demand(
            "matmul", f"{kind} {precision}", dtype, flops, traffic_bytes, (sides[0] * sides[1], *sides[2:4])
        )  # type: ignore[arg-type]
    elif category.startswith("attention"):
        demand = Demand("attention", f"attention {precision}", dtype, flops, traffic_bytes, (sides[2], sides[3], 1))
    elif category == "convolution":
        return None
    else:
        demand = Demand("vector", f"vector {precision}", dtype, 0, traffic_bytes, (max(1, int(traffic_bytes)), 1, 1))
    try:
        ns = float(predict_ns(chip, Demands.of([demand]))[0])
    except MissingFigureError:
        return None
    return Estimate(ns, ns / _SPREAD, ns * _SPREAD)
