"""The kernels of a real capture or a table of times, grouped by shape, beside what a chip should take for them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints, Mask, group
from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, notice
from msprof_cli.readers.ascend.folders import ASCEND
from msprof_cli.readers.discover import find_profile
from msprof_cli.readers.formats import ReadOptions
from msprof_cli.readers.registry import read_source
from msprof_cli.simulator.chip import Chip, MissingFigureError
from msprof_cli.simulator.cost.demand import RULES, Demand, Demands, demand_of
from msprof_cli.simulator.cost.estimates import LONGEST_KERNEL_NS, ranged_ns
from msprof_cli.simulator.cost.residuals import Floats
from msprof_cli.simulator.kernel import MOST_ELEMENTS, Kernel, Tensor, dtype_named
from msprof_cli.trace.model import Kind, Need, Trace

from .timings import is_timings, read_timings

_KEY = ["op_type", "core", "input_shapes", "input_dtypes", "output_shapes", "output_dtypes"]
_SIDES = re.compile(r"(\d{1,14}(,\d{1,14}){0,15})?")
_ANOTHER_CHIP = "Choose another chip, or give that figure in a chip file."
_WITH_SHAPES = "Capture on Ascend at ProfilerLevel.Level1 or above, and pass its folder or its kernel_details.csv."


@dataclass(frozen=True)
class Measured:
    shapes: pd.DataFrame
    """A row for each distinct kernel: the key's columns, calls, total_ns and median_ns."""
    demands: Sequence[Demand | str]
    """For each row of `shapes`, what it asks of a chip, or why that is unknown."""
    shape_of: Ints
    """For each kernel in `duration_ns`, its row of `shapes`."""
    duration_ns: Ints
    source: Path
    inputs: list[Path]
    simulated: bool
    notices: list[Notice]

    def groups(self, wanted: "pd.Series[bool]") -> list[tuple[list[int], Demands]]:
        """The wanted rows of `shapes` that can be costed together."""
        groups: dict[tuple[str, ...], dict[int, Demand]] = defaultdict(dict)
        for row, (demand, is_wanted) in enumerate(zip(self.demands, wanted, strict=True)):
            if is_wanted and isinstance(demand, Demand):
                groups[demand.family, demand.kind, demand.dtype][row] = demand
        return [(list(rows), Demands.of(list(rows.values()))) for rows in groups.values()]

    def predict(self, chip: Chip, *, ai_cpu: bool) -> pd.DataFrame:
        """`shapes`, with family, predicted_ns and its range, or the reason why there is none.

        With `ai_cpu`, the AI CPU's kernels are costed as if they had run on the AI cores.
        """
        reasons = np.array([demand if isinstance(demand, str) else None for demand in self.demands], object)
        wanted = ai_cpu | (self.shapes["core"].str.upper() != "AI_CPU")
        reasons[~wanted.to_numpy()] = "it ran on the AI CPU"
        predicted, low, high = np.full((3, len(reasons)), np.nan)
        families = np.full(len(reasons), None, object)
        lacks_figure = np.zeros(len(reasons), np.bool_)
        for rows, work in self.groups(wanted):
            try:
                predicted[rows], low[rows], high[rows] = ranged_ns(chip, work)
                families[rows] = work.family
            except MissingFigureError as error:
                reasons[rows] = f"{chip.name} lacks {error.figure}"
                lacks_figure[rows] = True
        absurd = predicted > LONGEST_KERNEL_NS
        predicted[absurd], families[absurd], reasons[absurd] = np.nan, None, "it would take more than a day"
        if np.isnan(predicted).all():
            common = pd.Series(reasons).value_counts().index[0]
            remedy = _ANOTHER_CHIP if common in reasons[lacks_figure] else _WITH_SHAPES
            raise InputError(self.source, f"none of its kernels can be costed (mostly: {common})", remedy)
        return self.shapes.assign(family=families, predicted_ns=predicted, low_ns=low, high_ns=high, reason=reasons)

    def errors(self, costed: pd.DataFrame) -> Floats:
        """predicted / measured - 1 for each kernel; NaN where there is no prediction."""
        return costed["predicted_ns"].to_numpy(float)[self.shape_of] / self.duration_ns - 1  # type: ignore[no-any-return]

    def in_range(self, costed: pd.DataFrame) -> Mask:
        low, high = (costed[end].to_numpy(float)[self.shape_of] for end in ("low_ns", "high_ns"))
        return (low <= self.duration_ns) & (self.duration_ns <= high)


def read_measured(profile: Path) -> Measured:
    return _read_table(profile) if is_timings(profile) else _read_capture(profile)


def _shapes(keys: Sequence[tuple[str | None, ...]], shape_of: Ints, duration_ns: Ints) -> pd.DataFrame:
    times = pd.Series(duration_ns).groupby(shape_of).agg(calls="size", total_ns="sum", median_ns="median")
    return pd.DataFrame(keys, columns=_KEY, dtype="string").fillna({"core": "", "output_shapes": ""}).join(times)


def _read_table(path: Path) -> Measured:
    timings = read_timings(path)
    keys = [(timing.op, "", timing.sizes, timing.demand.dtype, "", "") for timing in timings]
    demands = {key: timing.demand for key, timing in zip(keys, timings, strict=True)}
    rows = {key: row for row, key in enumerate(demands)}
    shape_of, duration_ns = np.array([rows[key] for key in keys]), np.array([timing.ns for timing in timings])
    shapes = _shapes(list(demands), shape_of, duration_ns)
    return Measured(shapes, list(demands.values()), shape_of, duration_ns, path, [path], False, [])


def _read_capture(profile: Path) -> Measured:
    known: dict[tuple[str | None, ...], int] = {}
    rows, durations, notices, simulated = [], [], [], False
    run = find_profile(profile)
    if run.sources[0].format.family != ASCEND:
        raise InputError(run.sources[0].path, "a GPU profile does not hold the shapes of its kernels", _WITH_SHAPES)
    for trace in (trace for source in run.sources for trace in read_source(source, ReadOptions(Need.WORK))):
        trace_rows, trace_durations = _kernels(trace, known)
        rows.append(trace_rows)
        durations.append(trace_durations)
        notices += trace.notices
        instant = int((trace.work.kind == Kind.COMPUTE).sum()) - len(trace_rows)
        if instant:
            notices.append(notice("instant_kernels", path=str(trace.path), count=instant))
        simulated |= trace.simulated
    if not known:
        raise InputError(profile, "it has no compute kernel that took any time", _WITH_SHAPES)
    if simulated:
        notices.append(notice("simulated_times"))
    shape_of, duration_ns = np.concatenate(rows), np.concatenate(durations)
    shapes = _shapes(list(known), shape_of, duration_ns)
    demands = [_demand(key[0] or "", *key[2:]) for key in known]
    return Measured(shapes, demands, shape_of, duration_ns, profile, run.files(), simulated, notices)


def _kernels(trace: Trace, known: dict[tuple[str | None, ...], int]) -> tuple[Ints, Ints]:
    """Each kernel's row among the `known` shapes, which grow, and its duration."""
    work = trace.work[(trace.work.kind == Kind.COMPUTE) & (trace.work.duration > 0)]
    columns = work.columns("name", *_KEY).values()
    groups, firsts = group(*(column.codes for column in columns))
    rows = []
    for name, op_type, *rest in zip(*(column[firsts].values() for column in columns), strict=True):
        rows.append(known.setdefault((op_type or str(name).rsplit("_", 1)[-1], *rest), len(known)))
    return np.array(rows, np.int32)[groups], work.duration


def _demand(op_type: str, *texts: str | None) -> Demand | str:
    input_shapes, input_dtypes, output_shapes, output_dtypes = texts
    if output_shapes is None and input_shapes and op_type.startswith("ApplyAdam"):
        output_shapes = ";".join(input_shapes.split(";")[:3])  # It updates the weights and both moments in place.
    if input_shapes is None or output_shapes is None or input_dtypes is None:
        return "no shapes or types were recorded"
    if op_type.lower() not in RULES:
        return "no rule for this op"
    inputs = _tensors(input_shapes, input_dtypes)
    outputs = _tensors(output_shapes, output_dtypes or input_dtypes)
    demand = demand_of(Kernel(op_type, inputs, outputs)) if inputs and outputs else None
    return demand or "its shapes or types fit no rule"


def _tensors(shapes: str, dtypes: str) -> tuple[Tensor, ...] | None:
    """An empty slot is a scalar or an unused argument, whose type does not matter."""
    types, tensors = dtypes.split(";"), []
    for at, text in enumerate(re.sub(r'["\s]', "", shapes).split(";")):
        dtype = dtype_named(types[min(at, len(types) - 1)]) or (None if text else "uint8")
        if dtype is None or not _SIDES.fullmatch(text):
            return None
        tensors.append(Tensor(tuple(int(side) for side in text.split(",") if side), dtype))
    return tuple(tensors) if all(tensor.elements <= MOST_ELEMENTS for tensor in tensors) else None


def unmodelled_table(costed: pd.DataFrame) -> pd.DataFrame:
    lacking = costed[costed["predicted_ns"].isna()]
    table = lacking.groupby(["op_type", "reason"])[["calls", "total_ns"]].sum().reset_index()
    table["time_share"] = table["total_ns"] / costed["total_ns"].sum()
    return table.sort_values("total_ns", ascending=False, ignore_index=True)


def shapes_table(costed: pd.DataFrame) -> pd.DataFrame:
    """The kernels that have a prediction. `measured_ns` is the median of a shape's calls."""
    rows = costed[costed["predicted_ns"].notna()]
    return pd.DataFrame(
        {
            **{column: rows[column] for column in ("family", *_KEY[:-1], "calls")},
            "measured_ns": rows["median_ns"].round().astype("int64"),
            **{column: rows[column].round().astype("int64") for column in ("predicted_ns", "low_ns", "high_ns")},
            "ratio": rows["median_ns"] / rows["predicted_ns"],
            "total_ns": rows["total_ns"],
            "diff_ns": (rows["total_ns"] - rows["calls"] * rows["predicted_ns"]).round().astype("int64"),
        }
    )
