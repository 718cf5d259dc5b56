"""A script that times the slow shapes alone, to send to a vendor. The profile's names are only data in it."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from pprint import pformat
from typing import Any

import pandas as pd

from msprof_cli.atomic import replacing
from msprof_cli.errors import UsageError
from msprof_cli.findings import Finding
from msprof_cli.profile.weights import MeanStep
from msprof_cli.rules.kernel_names import short
from msprof_cli.trace.kernels.formulas import BACKWARD_PRODUCTS, FORWARD_PRODUCTS, sides_of

_MOST_SHAPES = 12
_TORCH_TYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_SIDE_COUNTS = {"matmul": 4, "attention": 5, "attention backward": 5}
_KEYS = ["category", "shape", "dtype"]
_ON_SHAPES = ("slow_shape", "misaligned", "inefficient_shape")
# A causal mask halves the work, so under this share of the full FLOPs there was one.
_CAUSAL_BELOW = 0.75


def check_script_name(path: Path | None) -> None:
    if path is not None and path.suffix.lower() != ".py":
        raise UsageError(f"--repro writes a Python script, so its name must end in .py, not {path.name}.")


def write_script(path: Path, step: MeanStep, findings: Sequence[Finding]) -> None:
    """The shapes that findings name come first, and then those that take longest."""
    rows = step.details.dropna(subset=["shape", "dtype"]).astype(dict.fromkeys(_KEYS, object))
    rows = rows[rows["category"].isin(_SIDE_COUNTS) & rows["dtype"].isin(_TORCH_TYPES)]
    rows = rows.sort_values("total_ns", ascending=False)
    figures = dict.fromkeys(("total_ns", "work_calls", "flops"), "sum") | {"kernel": "first"}
    rows = rows.groupby(_KEYS, as_index=False).agg(figures).query("work_calls > 0")
    named = {shape for finding in findings for shape in _shapes_of(finding)}
    rows = rows.assign(is_named=rows["shape"].isin(named)).sort_values(["is_named", "total_ns"], ascending=False)
    cases = list(filter(None, map(_case, rows.head(_MOST_SHAPES).to_dict("records"))))
    template = files(__package__).joinpath("repro.py.txt").read_text("utf-8")
    with replacing(path) as scratch:
        scratch.write_text(
            template.replace("CASES = []", f"CASES = {pformat(cases, 1, 118, sort_dicts=False)}"), "utf-8"
        )


def _shapes_of(finding: Finding) -> list[str]:
    work: pd.DataFrame | None = finding.cure.work if finding.cure and finding.kind in _ON_SHAPES else None
    return work["shape"].dropna().tolist() if work is not None and "shape" in work else []


def _case(row: dict[Any, Any]) -> dict[str, object] | None:
    (sides, *_), category = sides_of(row["shape"]), row["category"]
    if len(sides) != _SIDE_COUNTS[category]:
        return None
    case: dict[str, object] = {"op": category, "sides": sides, "dtype": _TORCH_TYPES[row["dtype"]]}
    if category != "matmul":
        batch, heads, queries, keys, size = sides
        products = FORWARD_PRODUCTS if category == "attention" else BACKWARD_PRODUCTS
        full_flops = 2 * products * batch * heads * queries * keys * size
        case["causal"] = bool(row["flops"] / row["work_calls"] < _CAUSAL_BELOW * full_flops)
    return case | {"seen_us": round(row["total_ns"] / row["work_calls"] / 1000, 2), "kernel": short(row["kernel"])}
