"""The two files that a user writes for a comparison: a budget of limits, and a map that overrides matching.

Both are TOML with a version, and take their keys in any letter case.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import translate
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from rapidfuzz.process import extractOne

from msprof_cli.errors import InputError
from msprof_cli.profile.model import Profile
from msprof_cli.readers.files import read_toml
from msprof_cli.trace.tree import FIRST_MODULE_ID, Tree, path_fits

BUDGET_VERSION = 1
MAP_VERSION = 1
_BUDGET_KEYS = (
    "A budget has floor_us; [step] with max_ratio, metric and per_rank; [[module]] and [[category]], each with "
    "pattern, max_ratio and floor_us; and [memory] with max_gib and max_ratio."
)
_MAP_EXAMPLE = 'Under [modules], write lines such as: "Block/GroupedMLP" = "Block/GmmExperts"'

Metric = Literal["both", "device", "wall"]
Ratio = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
Floor = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


def _read_settings(path: Path, newest_version: int) -> dict[str, Any]:
    settings = _with_plain_keys(read_toml(path), path)
    stated = str(settings.pop("version", newest_version)).strip()
    if not re.fullmatch(r"[1-9]\d{0,8}(\.0)?", stated):
        cause = f"its version is {stated!r}, not a whole number from 1"
        raise InputError(path, cause, f"Write: version = {newest_version}")
    version = int(float(stated))
    if version > newest_version:
        raise InputError(path, f"it has version {version}, from a newer msprof-cli", "Upgrade msprof-cli.")
    return settings


def _with_plain_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    plain = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(plain) < len(table):
        raise InputError(path, f"two of the keys {', '.join(table)} differ only in spelling", "Keep one of them.")
    return plain


class StepLimit(msgspec.Struct, forbid_unknown_fields=True):
    max_ratio: Ratio
    metric: Metric | None = None
    per_rank: bool | None = None
    floor_us: Floor | None = None


class PartLimit(msgspec.Struct, forbid_unknown_fields=True):
    pattern: str
    max_ratio: Ratio
    floor_us: Floor | None = None

    def matches_path(self, path: str) -> bool:
        return path_fits(self.pattern, path)

    def matches_category(self, name: str) -> bool:
        return bool(re.match(translate(self.pattern.strip()), name, re.IGNORECASE))


class MemoryLimit(msgspec.Struct, forbid_unknown_fields=True):
    max_ratio: Ratio | None = None
    max_gib: Ratio | None = None

    def __post_init__(self) -> None:
        if not (self.max_ratio or self.max_gib):
            raise ValueError("[memory] needs max_gib or max_ratio")


class Limits(msgspec.Struct, forbid_unknown_fields=True):
    floor_us: Floor = 0
    per_rank: bool | None = None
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
    settings = _read_settings(path, BUDGET_VERSION)
    for key, value in settings.items():
        # One limit may be written as [module] as well as [[module]].
        tables = [value] if isinstance(value, dict) else value
        if isinstance(tables, list):
            settings[key] = [_tidy_limit(table, path) for table in tables]
    try:
        limits = msgspec.convert(settings, Limits, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(path, f"it is not a valid budget: {error}", _BUDGET_KEYS) from error
    if not (limits.on_time or limits.memory):
        raise InputError(path, "it sets no limit", _BUDGET_KEYS)
    return Budget(path, limits)


def _tidy_limit(table: Any, path: Path) -> Any:
    if isinstance(table, dict):
        table = _with_plain_keys(table, path)
        if "metric" in table:
            table["metric"] = str(table["metric"]).lower()
    return table


class MapEntry(NamedTuple):
    text: str
    modules: tuple[set[int], set[int]]


@dataclass(frozen=True)
class Overrides:
    """A map's entries, as the numbers of the modules that they name."""

    pinned: list[tuple[int, int]] = field(default_factory=list)
    """An entry that names one module on each side matches them wherever they lie."""
    repeated: list[MapEntry] = field(default_factory=list)
    """An entry that names several modules applies under each pair of matched parents."""
    unmatched: set[int] = field(default_factory=set)
    """These modules of the baseline are never matched."""


@dataclass(frozen=True)
class ModuleMap:
    path: Path
    entries: dict[str, str]

    def resolve(self, trees: Sequence[Tree]) -> Overrides:
        overrides = Overrides()
        for baseline_name, candidate_name in self.entries.items():
            left = self._find_modules(trees[0], baseline_name, "baseline")
            if not candidate_name:
                overrides.unmatched.update(left)
                continue
            right = self._find_modules(trees[1], candidate_name, "candidate")
            if len(left) == len(right) == 1:
                overrides.pinned.append((left.pop(), right.pop()))
            else:
                overrides.repeated.append(MapEntry(baseline_name, (left, right)))
        for side, tree in enumerate(trees):
            modules = [pair[side] for pair in overrides.pinned]
            for module in modules:
                if modules.count(module) > 1:
                    raise InputError(self.path, f"it maps {tree.paths[module]} twice", "Modules match one to one.")
        return overrides

    def _find_modules(self, tree: Tree, ending: str, side: str) -> set[int]:
        """A whole path names one module; anything else names each module whose path ends so."""
        ending = ending.strip().strip("/")
        if tree.ids.get(ending, 0) >= FIRST_MODULE_ID:
            return {tree.ids[ending]}
        paths = list(enumerate(tree.paths))[FIRST_MODULE_ID:]
        for spell in (str, str.casefold):
            found = {module for module, path in paths if spell(f"/{path}").endswith(spell(f"/{ending}"))}
            if found:
                return found
        nearest = extractOne(ending, (tree.paths if "/" in ending else tree.names)[FIRST_MODULE_ID:])
        remedy = f"The nearest is {nearest[0]!r}. " if nearest else ""
        raise InputError(self.path, f"the {side} has no module {ending!r}", f"{remedy}Baseline names go on the left.")


def read_map(path: Path) -> ModuleMap:
    settings = _read_settings(path, MAP_VERSION)
    unknown = settings.keys() - {"modules"}
    if unknown:
        raise InputError(path, f"it has the unknown key {min(unknown)!r}", _MAP_EXAMPLE)
    if not isinstance(settings.get("modules"), dict):
        raise InputError(path, "it has no [modules] table", _MAP_EXAMPLE)
    return ModuleMap(path, dict(_map_entries(settings["modules"], "", path)))


def _map_entries(table: dict[str, Any], prefix: str, path: Path) -> Iterator[tuple[str, str]]:
    """TOML reads an unquoted model.layers as a table within a table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _map_entries(value, f"{prefix}{key}.", path)
        elif isinstance(value, str) or value is False:
            yield prefix + key, (value or "").strip()
        else:
            raise InputError(path, f"the value of {prefix + key!r} is neither a module's name nor false", _MAP_EXAMPLE)


def has_named_modules(module_map: ModuleMap | None, budget: Budget | None, profiles: Sequence[Profile]) -> bool:
    """Whether the profiles have every module that the map and the budget name."""
    trees = [profile.tree for profile in profiles]
    try:
        if module_map:
            module_map.resolve(trees)
    except InputError:
        return False
    paths = [path for tree in trees for path in tree.paths]
    return all(any(map(limit.matches_path, paths)) for limit in (budget.limits.module if budget else ()))
