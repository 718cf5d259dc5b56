"""A capture's chip, and the least time in which that chip could do some work."""

import math
import re
import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.arrays import Floats
from msprof_cli.profile.model import Profile
from msprof_cli.schema import declared
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.chip_file import load_chip, shipped_chips
from msprof_cli.trace.kernels.formulas import CUBE_FLOPS_A_CYCLE
from msprof_cli.trace.tree import OUTSIDE_ID, paths_of

MATRIX_CATEGORIES = ["matmul", "convolution", "attention", "attention backward"]
ALIGNMENT = 16
EFFICIENCY_SUMS = ["calls", "total_ns", "flops", "traffic_bytes"]
_EFFICIENCY_KEYS = ["rank", "module", "phase", "category", "op", "shape", "dtype"]
# Published peaks are rounded, so rates this close are the same part's.
_SAME_RATE = 0.01
# With less of the matrix kernels' time known, an MFU would be too low by more than it could be trusted.
_NEARLY_ALL = 0.95
_WIDE_910B4, _WITH_CACHE_HITS = "910B4-1", 1.2


@dataclass(frozen=True)
class Roofline:
    chip: Chip
    name: str
    matrix_scale: float = 1
    """For a part that runs at another clock than its chip file's."""

    def _figure(self, name: str) -> float:
        figure = self.chip.figures.get(f"hardware.{name}")
        return figure.value if figure else math.nan

    def matrix_peak(self, dtype: str) -> float:
        """FLOPs in a nanosecond."""
        return 1000 * self.matrix_scale * self._figure(f"matrix_tflops_{dtype}")

    def peaks(self, rows: pd.DataFrame) -> Floats:
        """For rows with a category and a type. Ascend runs an fp32 convolution as HF32, at half the rate of fp16."""
        peaks = np.array([self.matrix_peak(str(dtype)) for dtype in rows["dtype"]])
        is_hf32 = ((rows["category"] == "convolution") & (rows["dtype"] == "fp32")).to_numpy(bool, na_value=False)
        return np.where(is_hf32 & self.chip.is_ascend, self.matrix_peak("fp16") / 2, peaks)

    @property
    def bandwidth(self) -> float:
        """Bytes in a nanosecond."""
        return self._figure("memory_gb_per_s")

    def times(self, rows: pd.DataFrame) -> tuple[Floats, Floats]:
        """For rows of details: the time for their arithmetic, and for their bytes. NaN if a peak is not published."""
        peaks = self.peaks(rows)
        on_matrix_units = rows["category"].isin(MATRIX_CATEGORIES).to_numpy()
        arithmetic = np.where(on_matrix_units, rows["flops"].to_numpy(float) / peaks, 0)
        return arithmetic, rows["traffic_bytes"].to_numpy(float) / self.bandwidth

    def ideal_ns(self, rows: pd.DataFrame) -> Floats:
        return np.maximum(*self.times(rows))


@cache
def _devices() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("devices.toml").read_text("utf-8"))


def _chip_named(device: str) -> str | None:
    """A projection's device has its chip's own name."""
    known = (chip for chip, like in _devices()["named"].items() if re.search(like, device))
    return next(known, device if device in shipped_chips() else None)


def roofline_of(ranks: pd.DataFrame, given: str | PathLike[str] | None) -> Roofline | None:
    """The chip that was given, else the one that the capture names or measures. None if its ranks disagree."""
    if given is not None:
        chip = load_chip(Path(given))
        return Roofline(chip, chip.name)
    names, cubes = ranks["device"].dropna().unique(), ranks[["cube_cores", "cube_mhz"]].dropna().drop_duplicates()
    named = {_chip_named(name) for name in names}
    if len(named) == 1 and (name := named.pop()):
        is_small_die = name == "A3" and (cubes["cube_cores"] == load_chip(_WIDE_910B4)["hardware.matrix_cores"]).any()
        name = _WIDE_910B4 if is_small_die else name
        return Roofline(load_chip(name), name)
    if len(names) > 1 or len(cubes) != 1 or not all(re.search(_devices()["measured"]["name"], name) for name in names):
        return None
    cores, mhz = map(int, cubes.iloc[0])
    tflops = cores * mhz * CUBE_FLOPS_A_CYCLE / 1e6
    parts = [load_chip(name) for name in _devices()["measured"]["parts"]]
    parts = [chip for chip in parts if chip["hardware.matrix_cores"] == cores]
    if not parts:
        return None
    # A part can run faster than its file says, but hardly slower.
    chip = next((one for one in parts if one["hardware.matrix_tflops_fp16"] <= tflops * (1 + _SAME_RATE)), parts[-1])
    # Two parts compute alike, and only a kernel that outruns the narrower one's memory tells them apart.
    rate = ranks["memory_gb_per_s"].astype(float).max()
    if chip.name == "910B4" and rate > _WITH_CACHE_HITS * chip["hardware.memory_gb_per_s"]:
        chip = load_chip(_WIDE_910B4)
    scale = tflops / chip["hardware.matrix_tflops_fp16"]
    return (
        Roofline(chip, chip.name) if abs(scale - 1) < _SAME_RATE else Roofline(chip, f"{chip.name} at {mhz} MHz", scale)
    )


def odd_sides(shape: str) -> list[str]:
    """Of a matmul's N and K, those that do not fill the matrix units' tiles."""
    sides = dict(zip("NK", map(int, shape.split(",")[2:]), strict=False))
    return [f"{name} = {side}" for name, side in sides.items() if side % ALIGNMENT]


def efficiency_rows(profile: Profile, roofline: Roofline | None) -> pd.DataFrame:
    rows = profile.details[(profile.details["module"] != OUTSIDE_ID) & (profile.details["kind"] == "compute")]
    rows = rows.sort_values("total_ns", ascending=False, kind="stable")
    rows = rows.assign(calls=np.where(rows["traffic_bytes"] > 0, rows["work_calls"], rows["inner_op_calls"]))
    figures = dict.fromkeys(EFFICIENCY_SUMS, "sum") | {"pipe": "first"}
    rows = rows.groupby(_EFFICIENCY_KEYS, as_index=False, dropna=False, sort=False).agg(figures)
    arithmetic, moving = roofline.times(rows) if roofline else np.full((2, len(rows)), np.nan)
    is_known = (rows["traffic_bytes"] > 0) & (rows["total_ns"] > 0)
    rows = rows.assign(
        ideal_ns=np.maximum(arithmetic, moving), arithmetic_ns=np.where(arithmetic > moving, arithmetic, 0)
    )
    rows[["flops", "traffic_bytes", "ideal_ns"]] = rows[["flops", "traffic_bytes", "ideal_ns"]].where(is_known, axis=0)
    rows = with_rates(rows).assign(path=paths_of(profile.tree, rows["module"]))
    rows = rows.sort_values(["rank", "total_ns"], ascending=[True, False], kind="stable", ignore_index=True)
    return declared("modules", "efficiency").select(rows)


def with_rates(rows: pd.DataFrame) -> pd.DataFrame:
    """A share over 100% means that a cache served the bytes, or that a peak or a formula is wrong. It is no result."""
    share = rows["ideal_ns"] / rows["total_ns"]
    tests = [share > 1, share.notna() & (2 * rows["arithmetic_ns"] > rows["ideal_ns"]), share.notna()]
    return rows.assign(
        tflops=(rows["flops"] / rows["total_ns"] / 1000).mask(rows["arithmetic_ns"] > rows["total_ns"]),
        gb_per_s=rows["traffic_bytes"] / rows["total_ns"],
        peak_share=share.where(share <= 1),
        bound=np.select(tests, np.array(["over peak", "compute", "memory"], object), np.array(None)),
    )


def matrix_shares(
    rows: pd.DataFrame, roofline: Roofline | None, ranks: pd.DataFrame, wall_ns: float
) -> dict[str, object]:
    """The step's FLOPs on the matrix units. The MFU needs nearly all of their kernels' work to be known."""
    matrix = rows[rows["category"].isin(MATRIX_CATEGORIES)]
    steps = matrix["rank"].map(ranks.set_index("rank")["steps_used"].map(len)) * len(ranks)
    flops = float((matrix["flops"] / steps).sum())
    is_known = flops > 0 and matrix["total_ns"][matrix["shape"].notna()].sum() >= _NEARLY_ALL * matrix["total_ns"].sum()
    mfu = None
    if roofline and is_known and wall_ns:
        peaks = roofline.peaks(matrix)
        share = float(np.sum((matrix["flops"] / steps / peaks)[matrix["flops"].notna()].to_numpy())) / wall_ns
        mfu = share if share <= 1 else None
    return {"chip": roofline and roofline.name, "flops": flops if is_known else None, "mfu_share": mfu}
