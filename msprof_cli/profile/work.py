"""The shape, FLOPs and bytes of each row of a rank's details."""

from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.arrays import Arrays, Ints, counts, rows_where
from msprof_cli.trace.kernels.formulas import STREAMING, OpWork
from msprof_cli.trace.kernels.work import kernel_work, op_work
from msprof_cli.trace.model import UNKNOWN_SHAPES

_DESCRIBING = (
    "kind",
    "category",
    "op_type",
    "inner_op",
    "dtype",
    "own_dtypes",
    "op_shapes",
    "op_scalars",
    "input_shapes",
    "output_shapes",
    "output_dtypes",
)


def work_columns(rows: Arrays, detail: Ints, op_call: Ints) -> Arrays:
    """An op's work counts once for each call, with its main kernel. Its helpers have its shape, and no work."""
    described = zip(*(rows[name] for name in _DESCRIBING), strict=True)
    works = [_work_of(dict(zip(_DESCRIBING, values, strict=True))) for values in described]
    is_main = np.array(list(map(_is_main, works, rows["category"])), np.bool_)
    by_op = is_main & pd.isna(rows["output_shapes"])
    times = np.where(by_op, 0, rows["calls"] * is_main)
    if by_op.any():
        main = rows_where(by_op[detail])
        first_detail = np.full(int(op_call.max()) + 1, -1, np.int32)
        first_detail[op_call[main[::-1]]] = detail[main[::-1]]
        times = times + counts(first_detail, len(works))
    return {
        "shape": np.array([work and work.shape for work in works], object),
        "work_calls": times,
        "flops": times * np.array([work.flops if work else 0.0 for work in works]),
        "traffic_bytes": times * np.array([work.traffic_bytes if work else 0.0 for work in works]),
    }


def _work_of(row: dict[str, Any]) -> OpWork | None:
    if row["kind"] != "compute" or row["input_shapes"] == UNKNOWN_SHAPES:
        return None
    if row["output_shapes"]:
        recorded = (row[name] or "" for name in ("input_shapes", "output_shapes", "own_dtypes", "output_dtypes"))
        return kernel_work(row["op_type"] or "", row["category"], *recorded)
    if row["op_shapes"] and row["inner_op"] and row["dtype"]:
        return op_work(row["inner_op"], row["category"], row["op_shapes"], row["op_scalars"] or "", row["dtype"])
    return None


def _is_main(work: OpWork | None, category: str) -> bool:
    return work is not None and (work.family == STREAMING or category.startswith(work.family))
