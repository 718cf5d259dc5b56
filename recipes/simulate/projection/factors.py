"""By what factor each piece of a capture's work changes on another chip. Arrays have the low, likely and high one."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from msprof_cli.arrays import Floats, Ints, Mask
from msprof_cli.errors import MsprofError
from msprof_cli.profile.roofline import MATRIX_CATEGORIES
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.comm.fabric import Exchange, Fabric
from msprof_cli.simulator.cost.estimates import Estimate, collective_range, estimate
from msprof_cli.simulator.kernel import dtype_named
from msprof_cli.trace.calls import Dump
from msprof_cli.trace.kernels.lookup import Trait, look_up, recorded_dtype

LOW, LIKELY, HIGH = range(3)
# Assumed: how far off a scaling by bandwidth may be, and how far a time that cannot even be scaled.
_SCALED_SPREAD, _UNSCALED_SPREAD = 2, 3
_OP_KEYS = ["module", "phase", "step_kind", "inner_op", "op_type", "shape", "dtype"]
_MODELLED = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")


def _scaled(figure: str, source: Chip | None, target: Chip) -> Floats:
    is_known = source is not None and figure in source.figures and figure in target.figures
    ratio, spread = (source[figure] / target[figure], _SCALED_SPREAD) if source and is_known else (1, _UNSCALED_SPREAD)
    return np.array([ratio / spread, ratio, ratio * spread])


def kernel_factors(details: pd.DataFrame, source: Chip | None, target: Chip) -> tuple[Floats, Mask]:
    """For each row of a rank's details, with whether a model gave it. An op's helper kernels change as the op does."""
    costs = np.array([_cost(row, source, target) for row in details.to_dict("records")]).reshape(-1, 3)
    op = details.groupby(_OP_KEYS, dropna=False, sort=False).ngroup().to_numpy()
    of_op = pd.DataFrame(costs).groupby(op).transform("sum").to_numpy()
    measured = details["total_ns"].groupby(op).transform("sum").clip(lower=1).to_numpy()
    is_modelled = (of_op[:, LIKELY] > 0) & (details["kind"] == "compute").to_numpy()
    factors = np.where(
        is_modelled[:, None], of_op / measured[:, None], _scaled("hardware.memory_gb_per_s", source, target)
    )
    uses_host_link = np.array([look_up(name).has(Trait.HOST_LINK) for name in details["kernel"]], bool)
    crosses = (details["kind"] == "copy") & uses_host_link
    factors[crosses.to_numpy()] = 1 / _SCALED_SPREAD, 1, _SCALED_SPREAD
    return factors, is_modelled


def _cost(row: Mapping[Any, Any], source: Chip | None, target: Chip) -> list[float]:
    """Of all the row's calls. Zeros if it has no work, or the target no model."""
    calls = row["work_calls"]
    if not calls or not row["traffic_bytes"]:
        return [0, 0, 0]
    # A chip that lacks one 16-bit type would run the other.
    dtypes = [row["dtype"], *{"bf16": ["fp16"], "fp16": ["bf16"]}.get(row["dtype"], [])]
    work = row["flops"] / calls, row["traffic_bytes"] / calls

    def on(chip: Chip | None) -> Estimate | None:
        estimates = (estimate(chip, row["category"], row["shape"], dtype, *work) for dtype in dtypes) if chip else ()
        return next(filter(None, estimates), None)

    there, here = on(target), on(source)
    if there is None:
        return [0, 0, 0]
    # Shapes do not show strides or broadcasts. What those cost a small op here may or may not recur there.
    excess = 1 if here is None or row["category"] in MATRIX_CATEGORIES else row["total_ns"] / calls / here.ns
    times = there.low_ns * min(excess, 1), there.ns * math.sqrt(excess), there.high_ns * max(excess, 1)
    return [calls * ns for ns in times]


def collective_times(
    dump: Dump | None, call: Ints, measured: Ints, source: Chip | None, target: Chip
) -> tuple[Floats, Mask]:
    """For some communication work, whose rows among the dump's calls are `call`, or -1."""
    known = np.full(len(call), np.nan)
    if dump is not None and len(dump.calls):
        calls = dump.calls.select(["op", "group", "shape", "dtype"]).take(pa.array(call.clip(0))).to_pandas()
        alike = calls.astype(object).fillna("").groupby(list(calls.columns)).indices
        for key, rows in alike.items():
            known[rows] = _collective_ns(target, dump, *key)
    is_modelled = ~np.isnan(known) & (call >= 0)
    low, high = collective_range(target)
    scaled = measured[:, None] * _scaled("server.gb_per_s", source, target)
    return np.where(is_modelled[:, None], known[:, None] * [low, 1, high], scaled), is_modelled


def _collective_ns(target: Chip, dump: Dump, op: str, group: str, shape: str, dtype: str) -> float:
    """NaN unless the capture states its size, type and group."""
    size = re.fullmatch(r"\[(\d+)\]", shape)
    kind = dtype_named(recorded_dtype(dtype.replace("BFP16", "BF16")) or dtype)
    members = dump.members.get(group) or _members_seen(dump, group)
    if not size or not kind or len(members) < 2 or op not in _MODELLED:
        return math.nan
    # HCCL counts one rank's share of these two. NCCL counts what goes in.
    is_share = op == "all_gather" or (op == "reduce_scatter" and dtype.isupper())
    elements = int(size[1]) * (len(members) if is_share else 1)
    try:
        return Fabric(target).route(Exchange(op, "dp", elements, kind), members).duration_ns
    except MsprofError:
        return math.nan


def _members_seen(dump: Dump, group: str) -> tuple[int, ...]:
    """A group that is not spelled out has at least the ranks that its links reach."""
    ends = [end for link in dump.links if link.group == group for end in (link.source, link.target)]
    return tuple(range(max(ends, default=-1) + 1))
