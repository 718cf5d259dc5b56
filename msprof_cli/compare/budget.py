"""Budget files: limits on the step, on modules, on kernel categories and on memory."""

import re
from dataclasses import dataclass
from fnmatch import translate
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from msprof_cli.compare.settings import plain_keys, read_settings
from msprof_cli.errors import InputError

BUDGET_VERSION = 1
_KEYS = (
    "A budget has floor_us; [step] with max_ratio, metric and per_rank; [[module]] and [[category]], each with "
    "pattern, max_ratio and floor_us; and [memory] with max_gib and max_ratio."
)

Metric = Literal["device", "wall"]
Ratio = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
Floor = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class StepLimit(msgspec.Struct, forbid_unknown_fields=True):
    max_ratio: Ratio
    metric: Metric | None = None
    per_rank: bool = False
    floor_us: Floor | None = None


class PartLimit(msgspec.Struct, forbid_unknown_fields=True):
    pattern: str
    max_ratio: Ratio
    floor_us: Floor | None = None

    def matches_path(self, path: str) -> bool:
        return bool(re.match(f"(?s:.*/)?{translate(self.pattern.strip())}", path, re.IGNORECASE))


class MemoryLimit(msgspec.Struct, forbid_unknown_fields=True):
    max_ratio: Ratio | None = None
    max_gib: Ratio | None = None

    def __post_init__(self) -> None:
        if not (self.max_ratio or self.max_gib):
            raise ValueError("[memory] needs max_gib or max_ratio")


class Limits(msgspec.Struct, forbid_unknown_fields=True):
    floor_us: Floor = 0
    per_rank: bool = False
    step: list[StepLimit] = []
    module: list[PartLimit] = []
    category: list[PartLimit] = []
    memory: list[MemoryLimit] = []

    @property
    def on_time(self) -> bool:
        return bool(self.step or self.module or self.category)


@dataclass(frozen=True)
class Budget:
    path: Path
    limits: Limits

    def floor_ns(self, limit: StepLimit | PartLimit) -> float:
        return 1000 * (self.limits.floor_us if limit.floor_us is None else limit.floor_us)


def read_budget(path: Path) -> Budget:
    def tidied(table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        return {key: str(value).lower() if key == "metric" else value for key, value in plain_keys(table, path).items()}

    # One limit may be written as [module] as well as [[module]].
    settings = {
        key: list(map(tidied, [value] if isinstance(value, dict) else value))
        if isinstance(value, dict | list)
        else value
        for key, value in read_settings(path, BUDGET_VERSION).items()
    }
    try:
        limits = msgspec.convert(settings, Limits, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(path, f"it is not a valid budget: {error}", _KEYS) from error
    if not (limits.on_time or limits.memory):
        raise InputError(path, "it sets no limit", _KEYS)
    return Budget(path, limits)
