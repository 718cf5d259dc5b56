"""Imports run one way: data passes through readers, the model, recipes and writers, with no way back."""

import ast

import pytest

from support import ROOT

_BASE = {"errors", "limits", "atomic", "build", "schema", "__version__"}
_WORKERS = {"executor", "process_pool", "dask_cluster"}
MAY_IMPORT = {
    "capture": set(),
    **dict.fromkeys(("errors", "limits", "atomic", "build", "schema", "trace", "report"), _BASE),
    **dict.fromkeys(_WORKERS, _BASE | _WORKERS | {"readers.files"}),
    "readers": _BASE | {"trace", "report.formatting"},
    "summary": _BASE | {"trace", "readers", "executor", "report.formatting"},
    "simulator": _BASE | {"trace", "readers"},
    "cli": _BASE | {"report"},
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted({path.stem for path in (ROOT / "msprof_cli").glob("[a-z]*")} - {"py"}))
def test_each_part_imports_only_what_lies_below_it(part):
    allowed = tuple(f"msprof_cli.{name}." for name in (part, *MAY_IMPORT[part]))
    paths = [*(ROOT / "msprof_cli").glob(f"{part}.py"), *(ROOT / "msprof_cli" / part).rglob("*.py")]
    ours = [(path.name, name) for path in paths for name in imports_of(path) if name.startswith(("msprof", "recipes"))]
    assert paths and [(path, name) for path, name in ours if not f"{name}.".startswith(allowed)] == []
