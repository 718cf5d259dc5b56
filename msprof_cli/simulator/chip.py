"""A chip: named figures, each with its source."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from msprof_cli.errors import InputError
from msprof_cli.simulator.cost.correction import Correction

FAMILIES = ("A2", "A3", "310P", "950", "GPU")


class Bounds(NamedTuple):
    least: float
    most: float
    whole: bool = False


_COUNT, _AMOUNT, _DELAY = Bounds(1, 1e6, whole=True), Bounds(1e-3, 1e7), Bounds(0, 1e6)
_EFFICIENCY, _SHARE = Bounds(1e-3, 1), Bounds(0, 0.95)
_LINK = {"gb_per_s": _AMOUNT, "efficiency": _EFFICIENCY, "latency_us": _DELAY, "issue_us": _DELAY, "gap_us": _DELAY}
SECTIONS: dict[str, dict[str, Bounds]] = {
    "hardware": {
        "matrix_cores": _COUNT,
        "vector_cores": _COUNT,
        **{f"matrix_tflops_{dtype}": _AMOUNT for dtype in ("bf16", "fp16", "fp32", "fp8", "int8")},
        "vector_tflops_fp32": _AMOUNT,
        "memory_gib": _AMOUNT,
        "memory_gb_per_s": _AMOUNT,
        "l2_mib": _AMOUNT,
    },
    "matmul": {
        "fixed_us": _DELAY,
        "compute_efficiency": _EFFICIENCY,
        "memory_efficiency": _EFFICIENCY,
        "cache_share": _SHARE,
        "flops_per_cache_byte": _AMOUNT,
        "ramp_k": _DELAY,
        "ns_per_k": _DELAY,
        "overlap": Bounds(1, 16),
    },
    "attention": {"fixed_us": _DELAY, "compute_efficiency": _EFFICIENCY, "memory_efficiency": _EFFICIENCY},
    "vector": {"fixed_us": _DELAY, "memory_efficiency": _EFFICIENCY, "cache_share": _SHARE},
    "server": {"devices": _COUNT, "lanes": _COUNT, **_LINK},
    "network": _LINK,
    "collective": {"fixed_us": _DELAY, "reduce_gb_per_s": _AMOUNT, "copy_gb_per_s": _AMOUNT},
    "host": {"op_us": Bounds(1, 1e6), "launch_us": Bounds(1, 1e6)},
}
BOUNDS = {f"{section}.{key}": bounds for section, keys in SECTIONS.items() for key, bounds in keys.items()}


class MissingFigureError(InputError):
    """The chip has no value for a figure that the work needs."""

    def __init__(self, chip: str, figure: str) -> None:
        section, key = figure.split(".")
        remedy = f"Give {key} under [{section}] in a chip file, which may take the rest from a `base` chip."
        super().__init__(f"chip {chip}", f"it has no figure for {figure}", remedy)
        self.figure = figure


class Figure(NamedTuple):
    value: float
    source: str

    @property
    def is_assumed(self) -> bool:
        return self.source.lower().startswith("assumed")


@dataclass(frozen=True)
class Chip:
    name: str
    family: str
    figures: Mapping[str, Figure]
    path: Path = field(compare=False)
    corrections: Mapping[str, Correction] = field(default_factory=dict)
    used: set[str] = field(default_factory=set, compare=False)
    """The figures that have been asked for, so that a report can say what it rests on."""

    @property
    def is_ascend(self) -> bool:
        return self.family != "GPU"

    def __getitem__(self, figure: str) -> float:
        if figure not in self.figures:
            raise MissingFigureError(self.name, figure)
        self.used.add(figure)
        return self.figures[figure].value

    def ns(self, figure: str) -> int:
        """A figure given in microseconds."""
        return math.floor(self[figure] * 1000 + 0.5)

    def with_figures(self, values: Mapping[str, float], source: str) -> "Chip":
        return replace(self, figures={**self.figures, **{key: Figure(value, source) for key, value in values.items()}})
