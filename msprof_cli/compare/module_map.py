"""The user's map of modules, which overrides matching."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rapidfuzz.process import extractOne

from msprof_cli.compare.settings import read_settings
from msprof_cli.errors import InputError
from msprof_cli.trace.tree import FIRST_MODULE_ID, Tree

MAP_VERSION = 1
_EXAMPLE = 'Under [modules], write lines such as: "Block/GroupedMLP" = "Block/GmmExperts"'


class MapEntry(NamedTuple):
    text: str
    modules: tuple[set[int], set[int]]


@dataclass(frozen=True)
class Overrides:
    pinned: list[tuple[int, int]] = field(default_factory=list)
    """Entries that name one module on each side, wherever those lie."""
    repeated: list[MapEntry] = field(default_factory=list)
    """Entries that name several, and so apply under matched parents."""
    unmatched: tuple[set[int], set[int]] = field(default_factory=lambda: (set(), set()))


@dataclass(frozen=True)
class ModuleMap:
    path: Path
    entries: dict[str, str]

    def resolve(self, trees: Sequence[Tree]) -> Overrides:
        overrides = Overrides()
        for key, value in self.entries.items():
            left = self._modules(trees[0], key, "baseline")
            if not value:
                overrides.unmatched[0].update(left)
            elif len(right := self._modules(trees[1], value, "candidate")) == len(left) == 1:
                overrides.pinned.append((*left, *right))  # type: ignore[arg-type]
            else:
                overrides.repeated.append(MapEntry(key, (left, right)))
        for tree, modules in zip(trees, zip(*overrides.pinned, strict=True), strict=False):
            if twice := [module for module in modules if modules.count(module) > 1]:
                raise InputError(self.path, f"it maps {tree.paths[twice[0]]} twice", "Modules match one to one.")
        return overrides

    def _modules(self, tree: Tree, ending: str, side: str) -> set[int]:
        """A whole path names one module; anything else names each module whose path ends so."""
        ending = ending.strip().strip("/")
        if tree.ids.get(ending, 0) >= FIRST_MODULE_ID:
            return {tree.ids[ending]}
        paths = list(enumerate(tree.paths))[FIRST_MODULE_ID:]
        for spell in (str, str.casefold):
            if found := {module for module, path in paths if spell(f"/{path}").endswith(spell(f"/{ending}"))}:
                return found
        nearest = extractOne(ending, (tree.paths if "/" in ending else tree.names)[FIRST_MODULE_ID:])
        remedy = f"The nearest is {nearest[0]!r}. " if nearest else ""
        raise InputError(self.path, f"the {side} has no module {ending!r}", f"{remedy}Baseline names go on the left.")


def read_map(path: Path) -> ModuleMap:
    settings = read_settings(path, MAP_VERSION)
    if unknown := settings.keys() - {"modules"}:
        raise InputError(path, f"it has the unknown key {min(unknown)!r}", _EXAMPLE)
    if not isinstance(settings.get("modules"), dict):
        raise InputError(path, "it has no [modules] table", _EXAMPLE)
    return ModuleMap(path, dict(_entries(settings["modules"], "", path)))


def _entries(table: dict[str, Any], prefix: str, path: Path) -> Iterator[tuple[str, str]]:
    """TOML reads an unquoted model.layers as a table within a table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _entries(value, f"{prefix}{key}.", path)
        elif isinstance(value, str) or value is False:
            yield prefix + key, (value or "").strip()
        else:
            raise InputError(path, f"the value of {prefix + key!r} is neither a module's name nor false", _EXAMPLE)
