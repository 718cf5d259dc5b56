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
import numpy.typing as npt
import pandas as pd

from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.chip_file import load_chip, shipped_chips
from msprof_cli.trace.kernels.formulas import CUBE_FLOPS_A_CYCLE

MATRIX_CATEGORIES = ["matmul", "convolution", "attention", "attention backward"]
ALIGNMENT = 16
_SAME_RATE = 0.01

Floats = npt.NDArray[np.float64]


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

    @property
    def bandwidth(self) -> float:
        """Bytes in a nanosecond."""
        return self._figure("memory_gb_per_s")

    def times(self, rows: pd.DataFrame) -> tuple[Floats, Floats]:
        """For rows of details: the time for their arithmetic, and for their bytes. NaN if a peak is not published."""
        peaks = np.array([self.matrix_peak(str(dtype)) for dtype in rows["dtype"]])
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
    scale = tflops / chip["hardware.matrix_tflops_fp16"]
    return (
        Roofline(chip, chip.name) if abs(scale - 1) < _SAME_RATE else Roofline(chip, f"{chip.name} at {mhz} MHz", scale)
    )


def odd_sides(shape: str) -> list[str]:
    """Of a matmul's N and K, those that do not fill the matrix units' tiles."""
    sides = dict(zip("NK", map(int, shape.split(",")[2:]), strict=False))
    return [f"{name} = {side}" for name, side in sides.items() if side % ALIGNMENT]
