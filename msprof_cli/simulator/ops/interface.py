"""What an op's module is given, and what it gives back. See `registry` for how to add one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msprof_cli.errors import UsageError
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.workload.program import FrameworkCall


@dataclass(frozen=True)
class OpRequest:
    chip: Chip
    shapes: Sequence[tuple[int, ...]]
    dtype: str
    settings: Mapping[str, Any]
    """The module's `SETTINGS`, with the user's changes."""

    def require_ascend(self, op: str, families: Sequence[str]) -> None:
        if self.chip.family not in families:
            raise UsageError(f"{op} does not exist on {self.chip.name}. It needs an Ascend {', '.join(families)}.")

    def require_shapes(self, count: int, example: str) -> None:
        if len(self.shapes) != count:
            raise UsageError(f"This op takes {example}, but was given {len(self.shapes)}.")


@dataclass(frozen=True)
class Outcome:
    call: FrameworkCall
    facts: dict[str, Any] = field(default_factory=dict)
    """They go in the report's summary."""
    calibrated: bool = False
    """Whether the cost of its kernels was ever held against a measurement."""
