"""The shape of the source: imports run one way, with no circle, and a class's name means one thing."""

import ast
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter

import pytest

from support import ROOT

_BASE = {"__init__", "arguments", "arrays", "atomic", "build", "catalogue", "columns", "errors", "findings", "limits"}
_BASE |= {"notices", "schema", "spelling", "words"}
_READING = _BASE | {"trace", "executor", "readers"}
_ENGINES = _READING | {"simulator", "replay", "profile", "compare", "rules", "exchanges"}
MAY_IMPORT = {
    **dict.fromkeys((*_BASE, "executor", "trace", "report"), _BASE),
    "capture": set(),
    "readers": _READING,
    "simulator": _READING - {"executor"},
    "replay": _BASE | {"trace"},
    "profile": _READING | {"simulator", "replay"},
    "compare": _READING | {"simulator", "profile"},
    "rules": _READING | {"replay", "profile", "compare"},
    "exchanges": _READING | {"replay", "profile", "rules"},
    "cli": _BASE | {"report"},
    "__main__": {"cli", "errors"},
    "recipes": _ENGINES | {"report", "cli"},
}


@cache
def sources():
    """Each module's syntax tree, by its name within msprof_cli."""
    paths = [*(ROOT / "msprof_cli").rglob("*.py"), *(ROOT / "recipes").rglob("*.py")]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("msprof_cli.") for path in paths]
    return {name: ast.parse(path.read_text("utf-8")) for name, path in zip(names, paths, strict=True)}


def imported_names(module):
    """Also those inside functions, and those for the type checker alone."""
    for node in ast.walk(sources()[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ["msprof_cli", *module.split(".")[: -node.level]] if node.level else []
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)


def imports_of(module):
    found = set()
    for name in imported_names(module):
        top, *parts = name.split(".")
        if top == "msprof_cli":
            guesses = [parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]]
            found.add(next(guess for guess in map(".".join, guesses) if guess in sources()))
    return found


def part_of(module):
    return module.partition(".")[0]


@pytest.mark.parametrize("part", sorted({part_of(module) for module in sources()} - {"__init__"}))
def test_each_part_imports_only_what_lies_below_it(part):
    imported = {(module, other) for module in sources() if part_of(module) == part for other in imports_of(module)}
    assert {pair for pair in imported if part_of(pair[1]) not in MAY_IMPORT[part] | {part}} == set()


def test_there_is_no_circle_of_imports():
    # The top package hands out the public names lazily, so it names the modules above it for type checkers.
    graph = {module: imports_of(module) for module in sources() if module != "__init__"}
    assert len(list(TopologicalSorter(graph).static_order())) == len(sources())


def test_no_two_classes_share_a_name():
    classes = (node for tree in sources().values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    uses = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in uses.items() if count > 1] == []


def test_no_recipe_imports_another():
    """What they share lies in the core, or in the files at the top of recipes/."""

    def recipe_of(module):
        parts = module.split(".")
        return parts[1] if parts[0] == "recipes" and len(parts) > 2 else None

    in_recipes = [module for module in sources() if part_of(module) == "recipes"]
    imported = {(module, other) for module in in_recipes for other in imports_of(module)}
    assert {(module, other) for module, other in imported if recipe_of(other) not in (None, recipe_of(module))} == set()


def test_only_a_rank_is_attributed():
    assert [module for module in sources() if "msprof_cli.trace.attribution.attribute" in imported_names(module)] == [
        "trace.rank"
    ]


def test_readers_and_passes_use_no_pandas():
    in_workers = [module for module in sources() if part_of(module) in ("readers", "trace", "columns")]
    assert [module for module in in_workers if any(name.startswith("pandas") for name in imported_names(module))] == []
