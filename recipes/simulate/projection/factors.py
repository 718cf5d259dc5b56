"""By what factor each piece of a capture's work changes on another chip. Arrays have the low, likely and high one.

A factor is the target's model over the source's, so whatever both models miss stays as it was measured.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from msprof_cli.arrays import Floats, Ints, Mask
from msprof_cli.errors import MsprofError
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.comm.fabric import Exchange, Fabric
from msprof_cli.simulator.cost.estimates import Estimate, collective_range, estimate
from msprof_cli.simulator.kernel import dtype_named
from msprof_cli.trace.calls import Dump
from msprof_cli.trace.kernels.lookup import Trait, look_up, recorded_dtype

LOW, LIKELY, HIGH = range(3)
# Assumed: how far off a scaling by bandwidth may be, and how far a time that cannot even be scaled.
_SCALED_SPREAD, _UNSCALED_SPREAD = 2, 3
_RUN_TO_RUN_SPREAD = 1.02
_OP_KEYS = ["module", "phase", "step_kind", "inner_op", "op_type", "shape", "dtype"]
_MODELLED = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")


def _ranged(ratio: float, spread: float, source: Chip | None, target: Chip) -> Floats:
    if source and source.figures == target.figures:
        spread = _RUN_TO_RUN_SPREAD
    return np.array([ratio / spread, ratio, ratio * spread])


def _scaled(figure: str, source: Chip | None, target: Chip) -> Floats:
    if source is not None and figure in source.figures and figure in target.figures:
        return _ranged(source[figure] / target[figure], _SCALED_SPREAD, source, target)
    return _ranged(1, _UNSCALED_SPREAD, source, target)


def host_factors(source: Chip | None, target: Chip) -> Floats:
    """For the time that it takes to launch. A chip file can only assume its host."""
    return _ranged(target["host.op_us"] / source["host.op_us"] if source else 1, _SCALED_SPREAD, source, target)


def kernel_factors(details: pd.DataFrame, source: Chip | None, target: Chip) -> tuple[Floats, Mask]:
    """For each row of a rank's details, with whether a model gave it. An op's helper kernels change as the op does."""
    costs = np.array([_costs(row, source, target) for row in details.to_dict("records")]).reshape(-1, 4)
    op = details.groupby(_OP_KEYS, dropna=False, sort=False).ngroup().to_numpy()
    of_op = pd.DataFrame(costs).groupby(op).transform("sum").to_numpy()
    there, here = of_op[:, :3], of_op[:, 3:]
    # Where the source has no model, the measurement stands in for it.
    here = np.where(here > 0, here, details[["total_ns"]].groupby(op).transform("sum").clip(lower=1))
    is_modelled = (there[:, LIKELY] > 0) & (details["kind"] == "compute").to_numpy()
    factors = np.where(is_modelled[:, None], there / here, _scaled("hardware.memory_gb_per_s", source, target))
    uses_host_link = np.array([look_up(name).has(Trait.HOST_LINK) for name in details["kernel"]], bool)
    crosses = (details["kind"] == "copy") & uses_host_link
    factors[crosses.to_numpy()] = _ranged(1, _SCALED_SPREAD, source, target)
    return factors, is_modelled


def _costs(row: Mapping[Any, Any], source: Chip | None, target: Chip) -> list[float]:
    """Of all the row's calls: on the target with its range, then on the source. Zeros where there is no model."""
    calls = row["work_calls"]
    if not calls or not row["traffic_bytes"]:
        return [0, 0, 0, 0]
    # A chip that lacks one 16-bit type would run the other.
    dtypes = [row["dtype"], *{"bf16": ["fp16"], "fp16": ["bf16"]}.get(row["dtype"], [])]
    work = row["flops"] / calls, row["traffic_bytes"] / calls

    def on(chip: Chip | None) -> Estimate | None:
        estimates = (estimate(chip, row["category"], row["shape"], dtype, *work) for dtype in dtypes) if chip else ()
        return next(filter(None, estimates), None)

    there, here = on(target), on(source)
    if there is None:
        return [0, 0, 0, 0]
    if here is None:
        return [calls * ns for ns in (there.low_ns, there.ns, there.high_ns, 0)]
    # The two models err independently.
    spread = math.exp(math.hypot(math.log(there.high_ns / there.ns), math.log(here.high_ns / here.ns)))
    return [*(calls * _ranged(there.ns, spread, source, target)), calls * here.ns]


def collective_times(
    dump: Dump | None, call: Ints, measured: Ints, source: Chip | None, target: Chip
) -> tuple[Floats, Mask]:
    """For some communication work, whose rows among the dump's calls are `call`, or -1."""
    there, here = np.full((2, len(call)), np.nan)
    if dump is not None and len(dump.calls):
        calls = dump.calls.select(["op", "group", "shape", "dtype"]).take(pa.array(call.clip(0))).to_pandas()
        alike = calls.astype(object).fillna("").groupby(list(calls.columns)).indices
        for key, rows in alike.items():
            there[rows] = _collective_ns(target, dump, *key)
            here[rows] = _collective_ns(source, dump, *key) if source else np.nan
    is_modelled = ~np.isnan(there) & (call >= 0)
    _, spread = collective_range(target)
    # What a call took beyond all that its model allows was waiting for a peer, which other links do not change.
    transfer = np.fmin(measured, here * spread)
    likely = np.where(np.isnan(here), there, transfer * there / here)
    modelled = (measured - transfer)[:, None] + likely[:, None] * _ranged(1, spread, source, target)
    scaled = measured[:, None] * _scaled("server.gb_per_s", source, target)
    scaled[:, HIGH] = np.maximum(scaled[:, HIGH], measured)  # With no model, all of it may be waiting.
    return np.where(is_modelled[:, None], modelled, scaled), is_modelled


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
