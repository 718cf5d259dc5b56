"""A chip: named figures, each with its source."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from msprof_cli.errors import InputError
from msprof_cli.simulator.cost.residuals import Correction, Spread
from msprof_cli.simulator.data import load

FAMILIES = ("A2", "A3", "310P", "950", "GPU")


class Bounds(NamedTuple):
    least: float
    most: float
    whole: bool = False
    step: float = 1e-3
    """A fit adds this before it takes a logarithm, since a figure may be 0."""


def _sections() -> dict[str, dict[str, Any]]:
    """Each key has the name of its range, or that and its default."""
    sections = dict(load("chip_figures")["sections"])
    for group in load("vector_kernels"):
        sections["vector"] = sections["vector"] | {f"{group}_us": ["extra_us", 0], f"{group}_factor": ["factor", 1]}
    return {name: keys or sections[PARENTS[name]] for name, keys in sections.items()}


PARENTS: dict[str, str] = load("chip_figures")["parents"]
SECTIONS = _sections()
KERNEL_FAMILIES = ("matmul", "attention", "vector", *PARENTS)
_RANGES = {name: Bounds(**entry) for name, entry in load("chip_figures")["ranges"].items()}
_ENTRIES = {f"{section}.{key}": entry for section, keys in SECTIONS.items() for key, entry in keys.items()}
BOUNDS = {name: _RANGES[entry if isinstance(entry, str) else entry[0]] for name, entry in _ENTRIES.items()}
DEFAULTS = {name: float(entry[1]) for name, entry in _ENTRIES.items() if not isinstance(entry, str)}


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
    spreads: Mapping[str, Spread] = field(default_factory=dict)
    used: set[str] = field(default_factory=set, compare=False)
    """The figures that have been asked for, so that a report can say what it rests on."""

    @property
    def is_ascend(self) -> bool:
        return self.family != "GPU"

    def __getitem__(self, figure: str) -> float:
        """The chip's own value; failing that, the one in the parent section, or the default."""
        if figure in self.figures:
            self.used.add(figure)
            return self.figures[figure].value
        section, key = figure.split(".")
        inherited = f"{PARENTS.get(section)}.{key}"
        if inherited in BOUNDS:
            return self[inherited]
        if figure not in DEFAULTS:
            raise MissingFigureError(self.name, figure)
        return DEFAULTS[figure]

    def ns(self, figure: str) -> int:
        """A figure given in microseconds."""
        return math.floor(self[figure] * 1000 + 0.5)

    def with_figures(self, values: Mapping[str, float], source: str) -> "Chip":
        return replace(self, figures={**self.figures, **{key: Figure(value, source) for key, value in values.items()}})
