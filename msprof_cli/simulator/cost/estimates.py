"""The time of a kernel or a communication call on a chip, with a range.

A kernel takes a fixed time, and the slower of arithmetic and memory, with efficiencies that depend on its size. Every
term is smooth, since rounding to tiles and waves would need the library's own choice of tiling, which we cannot know.
A rate in GB/s is also bytes per nanosecond. A figure that has a default drops out at that default.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from msprof_cli.errors import UsageError
from msprof_cli.simulator.chip import Chip, MissingFigureError
from msprof_cli.simulator.comm.fabric import Route
from msprof_cli.simulator.cost.demand import Demands, demand_of, demand_of_work, precision_of
from msprof_cli.simulator.cost.residuals import Floats, range_factors
from msprof_cli.simulator.kernel import DTYPES, Kernel

LONGEST_KERNEL_NS = 86_400 * 10**9
# The cube pads each side to 16. The tiles are the usual ones of matmul libraries.
_SMALLEST_SIDE = 16
_TILE_ROWS, _WIDEST_TILE, _TILES_SIDE_BY_SIDE = 128, 1024, 4
_FULL_TILE = _TILE_ROWS * 256
_BLOCKS_IN_L2 = 4  # Blocks of both operands and of the result share L2 with the next ones to come.
_ACTIVATION_BYTES = 2
_FLOPS_PER_NS = 1000  # At one TFLOPS.
_MIB = 2**20

_FamilyFigures = Callable[[str], float]
# HCCL's formulas against the one published table of AllReduce times: a tenth of it lies beyond each of these.
_FORMULA_RANGE = 0.83, 2.7
_ASSUMED_LINK_FACTOR = 1.2  # A judgement of how much wider the range is where a link's figures are assumed.


def _matrix_peak(chip: Chip, dtype: str) -> float:
    return chip[f"hardware.matrix_tflops_{dtype}"] * _FLOPS_PER_NS


def _memory_rate(chip: Chip, figure: _FamilyFigures) -> float:
    return chip["hardware.memory_gb_per_s"] * figure("memory_efficiency")


def _uncached_bytes(chip: Chip, figure: _FamilyFigures, moved: Floats) -> Floats:
    """Small tensors are often still in L2 from an earlier kernel; those near its size push each other out."""
    if not figure("cache_share"):
        return moved
    crowding = moved / (chip["hardware.l2_mib"] * _MIB * figure("cache_reach"))
    return moved * (1 - figure("cache_share") / (1 + crowding ** figure("cache_edge")))


def _smooth_maximum(exponent: float, *times: Floats | float) -> Floats:
    """It is the sum at an exponent of 1, and nearly the longest at 16."""
    return np.asarray(sum(time**exponent for time in times) ** (1 / exponent))


def _matmul_ns(chip: Chip, figure: _FamilyFigures, work: Demands) -> Floats:
    m, n, k = work.sizes.T
    cores, width = chip["hardware.matrix_cores"], DTYPES[work.dtype].width
    rounds = m * n / (_FULL_TILE * cores)
    padding = np.maximum(_SMALLEST_SIDE / m, 1) * np.maximum(_SMALLEST_SIDE / n, 1)
    # Starting up, and cores that are idle in the last round of tiles, cost up to one more round.
    waste = padding * (1 + figure("ramp_k") / k) * (1 + figure("idle_rounds") / (1 + rounds))
    compute = work.flops * waste / (_matrix_peak(chip, work.dtype) * figure("compute_efficiency"))

    # Each core reads the rows and columns of its own tile, so a small output, cut small, rereads more through L2.
    tile = np.clip(m * n / cores, _SMALLEST_SIDE**2, _FULL_TILE)
    tile_n = np.minimum(n, tile / np.minimum(m, np.sqrt(tile)))
    tile_m = np.minimum(m, tile / tile_n)
    through_cache = width * m * n * (k / tile_m + k / tile_n + 1)
    # Operands too large for L2 are worked on in blocks, and fetched again for each.
    refetches = np.sqrt(np.maximum(1, width * k * np.minimum(m, n) / (chip["hardware.l2_mib"] * _MIB / _BLOCKS_IN_L2)))
    # The first few tiles of rows run side by side, so none finds the weights in L2 from another.
    rereads = figure("row_rereads") * np.clip(m / _TILE_ROWS - 1, 0, _TILES_SIDE_BY_SIDE - 1)
    from_memory = _uncached_bytes(chip, figure, work.moved_bytes) * refetches
    from_memory += rereads * _uncached_bytes(chip, figure, width * n * k)
    cache_rate = _matrix_peak(chip, "fp16") / figure("flops_per_cache_byte")
    load = from_memory / _memory_rate(chip, figure) + np.maximum(through_cache - from_memory, 0) / cache_rate

    # However few the tiles, a core must walk the whole of K. With too few rows to fill the cube, its tile is wider.
    walk = k * (
        figure("ns_per_k") + figure("few_rows_ns_per_k") * (m < _SMALLEST_SIDE) * np.minimum(1, n / _WIDEST_TILE)
    )
    # More rows wake more cores. Passes before and after the product, such as to quantise, overlap with nothing.
    waking = figure("wake_us") * 1000 * m / (m + figure("wake_rows"))
    passes = (
        _ACTIVATION_BYTES * m * (k * figure("input_passes") + n * figure("output_passes")) / _memory_rate(chip, figure)
    )
    return _smooth_maximum(figure("overlap"), compute, load, walk, figure("least_us") * 1000) + waking + passes  # type: ignore[no-any-return]


def _attention_ns(chip: Chip, figure: _FamilyFigures, work: Demands) -> Floats:
    keys, traits = work.sizes[:, 1], work.traits
    # A causal mask saves nothing inside a block on the diagonal, and each query costs something however few its keys.
    diagonal = np.minimum(1, figure("block_keys") / keys)
    waste = 1 + traits["causal"] * diagonal + (1 + traits["causal"]) * figure("ramp_keys") / keys
    compute = work.flops * waste / (_matrix_peak(chip, work.dtype) * figure("compute_efficiency"))
    compute *= figure("training_factor") ** traits["training"]
    load = _uncached_bytes(chip, figure, work.moved_bytes) / _memory_rate(chip, figure)
    heads = traits["batch"] * traits["kv_heads"] * figure("ns_per_kv_head")
    return _smooth_maximum(figure("overlap"), compute, load, figure("least_us") * 1000) + heads


def _moe_ns(chip: Chip, figure: _FamilyFigures, work: Demands) -> Floats:
    rows, width, hidden = work.sizes.T
    compute = work.flops / (_matrix_peak(chip, work.dtype) * figure("compute_efficiency"))
    # A routed row is copied out and gathered back, and its gate and up projections pass through the activation.
    between = _ACTIVATION_BYTES * rows * (3 * hidden + 3 * width) * figure("routing_passes")
    rate = _memory_rate(chip, figure)
    return _smooth_maximum(figure("overlap"), compute, work.moved_bytes / rate) + between / rate  # type: ignore[no-any-return]


def _vector_ns(chip: Chip, figure: _FamilyFigures, work: Demands) -> Floats:
    # A 16-bit tensor is mostly an activation that was just written; a wider one is often a parameter's state.
    coldness, int64_us = figure("fp32_coldness"), figure("int64_us")
    warmth = 1 - coldness if work.dtype == "fp32" else 1
    uncached = work.moved_bytes - warmth * (work.moved_bytes - _uncached_bytes(chip, figure, work.moved_bytes))
    factor = figure(f"{work.group}_factor")
    weighted = uncached * factor
    if factor < 1 and "hardware.l2_mib" in chip.figures:  # Such a gain comes from L2, so it is no more than L2 holds.
        weighted = np.maximum(weighted, uncached - chip["hardware.l2_mib"] * _MIB)
    time: Floats = weighted / _memory_rate(chip, figure)
    if work.flops.any():
        time = np.hypot(time, work.flops / (chip["hardware.vector_tflops_fp32"] * _FLOPS_PER_NS))
    if figure("wake_us"):  # A small kernel runs on one core, and starts much sooner than one that needs them all.
        busy = np.minimum(1, work.moved_bytes / (figure("wake_kib") * 1024 * chip["hardware.vector_cores"]))
        time = _smooth_maximum(2, time, figure("wake_us") * 1000 * busy)
    return time + 1000 * (figure(f"{work.group}_us") + (int64_us if work.dtype == "int64" else 0))


_ROOFLINES = {
    **dict.fromkeys(["matmul", "int8_matmul", "convolution"], _matmul_ns),
    **dict.fromkeys(["attention", "decode_attention"], _attention_ns),
    "moe": _moe_ns,
    "vector": _vector_ns,
}


def roofline_ns(chip: Chip, work: Demands) -> Floats:
    def figure(key: str) -> float:
        return chip[f"{work.family}.{key}"]

    return figure("fixed_us") * 1000 + _ROOFLINES[work.family](chip, figure, work)


def predict_ns(chip: Chip, work: Demands) -> Floats:
    """The roofline, with the chip's correction for this kind of kernel if it has one."""
    correction = chip.corrections.get(work.kind)
    return roofline_ns(chip, work) * (correction.factors(work.sizes) if correction else 1)


def _kernel_demands(kernel: Kernel) -> Demands:
    demand = demand_of(kernel)
    if demand is None:
        raise ValueError(f"no cost rule fits {kernel}")
    return Demands.of([demand])


def kernel_ns(chip: Chip, kernel: Kernel) -> float:
    cost = float(predict_ns(chip, _kernel_demands(kernel))[0])
    if cost > LONGEST_KERNEL_NS:
        raise UsageError(
            f"One {kernel.op_type} of that size would take more than a day on {chip.name}. Make it smaller."
        )
    return max(1.0, cost)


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
    middle, _, high = ranged_ns(chip, _kernel_demands(kernel))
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
