"""The time of some work on a chip, with a range."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from msprof_cli.simulator.chip import Chip, MissingFigureError
from msprof_cli.simulator.comm.fabric import Route
from msprof_cli.simulator.cost.correction import Floats
from msprof_cli.simulator.cost.demand import demand_of_work
from msprof_cli.simulator.cost.roofline import kernel_demands, kernel_ns, predict_ns
from msprof_cli.simulator.cost.spread import range_factors
from msprof_cli.simulator.cost.work import Demands, precision_of
from msprof_cli.simulator.kernel import Kernel

# HCCL's formulas against the one published table of AllReduce times: a tenth of it lies beyond each of these.
_FORMULA_RANGE = 0.83, 2.7
_ASSUMED_LINK_FACTOR = 1.2


class Estimate(NamedTuple):
    """About 80% of measurements should lie between `low_ns` and `high_ns`."""

    ns: float
    low_ns: float
    high_ns: float

    def rounded(self) -> tuple[int, int, int]:
        return round(self.ns), round(self.low_ns), round(self.high_ns)


def ranged_ns(chip: Chip, work: Demands) -> tuple[Floats, Floats, Floats]:
    """Each demand's time, and the low and high ends of its range."""
    probe = replace(chip, used=set())
    ns = predict_ns(probe, work)
    chip.used.update(probe.used)
    assumed = any(chip.figures[name].is_assumed for name in probe.used)
    factors = range_factors(chip.spreads.get(work.family), ns, work.places, precision_of(work.dtype), assumed=assumed)
    return ns, ns / factors, ns * factors


def estimate(chip: Chip, category: str, shape: str, dtype: str, flops: float, traffic_bytes: float) -> Estimate | None:
    """For one call, with the fields of the `efficiency` table. None where the chip has no model for it."""
    demand = demand_of_work(category, shape, dtype, flops, traffic_bytes, pads_channels=chip.is_ascend)
    if demand is None:
        return None
    try:
        return Estimate(*(float(column[0]) for column in ranged_ns(chip, Demands.of([demand]))))
    except MissingFigureError:
        return None


def kernel_estimate(chip: Chip, kernel: Kernel) -> Estimate:
    """The time is that of `kernel_ns`, and so are the errors that it raises."""
    ns = kernel_ns(chip, kernel)
    middle, _, high = ranged_ns(chip, kernel_demands(kernel))
    factor = float(high[0] / middle[0])
    return Estimate(ns, ns / factor, ns * factor)


def _has_assumed(chip: Chip, *sections: str) -> bool:
    return any(figure.is_assumed for name, figure in chip.figures.items() if name.split(".")[0] in sections)


def collective_range(chip: Chip) -> tuple[float, float]:
    """The factors that give the ends of the range for a collective of any kind. `route_estimate` knows more."""
    wider = _ASSUMED_LINK_FACTOR if _has_assumed(chip, "server", "network", "collective") else 1
    return _FORMULA_RANGE[0] / wider, _FORMULA_RANGE[1] * wider


def route_estimate(chip: Chip, route: Route) -> Estimate:
    exchange, ns = route.exchange, route.duration_ns
    if exchange.is_point_to_point:
        queue_pairs = route.legs[0].link.queue_pairs.per_connection
        family, place = "transport", (exchange.size_bytes, exchange.size_bytes * exchange.entries, queue_pairs, 1)
    elif route.legs[0].is_fitted:
        family, place = "all_reduce", (exchange.size_bytes, len(route.members), 1, 1)
    else:
        low, high = collective_range(chip)
        return Estimate(ns, ns * low, ns * high)
    assumed = _has_assumed(chip, "network" if route.legs[0].link.is_rdma else "server")
    factor = range_factors(chip.spreads.get(family), np.array([ns]), np.array([place]), "any", assumed=assumed)[0]
    return Estimate(ns, ns / float(factor), ns * float(factor))
