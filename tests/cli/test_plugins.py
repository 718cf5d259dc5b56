"""Other packages' recipes, found through the entry point."""

import json
import os
import subprocess
import sys

import pytest

from msprof_cli.report.output import ENDINGS
from support import ROOT, SAMPLES, report, run
from support.outputs import importable, install

FILE_SIZES = '''
import click
from msprof_cli.cli.options import INPUT, report_options

@click.command()
@click.argument("path", type=INPUT)
@report_options()
def command(path):
    """Show the size of a file."""
    import pandas as pd
    from msprof_cli.report.model import Report

    rows = pd.DataFrame({"name": [path.name], "size_bytes": [path.stat().st_size]})
    return Report("file-sizes", {"files": 1}, {"files": rows}, inputs=[path])
'''
BROKEN = {
    "raises": "raise RuntimeError('no licence')",
    "exits": "raise SystemExit(0)",
    "unparsable": "def (",
    "lacking": "import a_package_that_is_absent",
    "empty": "",
    "wrong": "command = 42",
}


def test_an_outside_recipe_gets_every_writer(tmp_path):
    install(tmp_path, "file_sizes", FILE_SIZES, "file-sizes")
    (tmp_path / "some.bin").write_bytes(bytes(2048))
    outputs = [word for ending in ENDINGS for word in ("-o", f"out/r{ending}")]
    finished = subprocess.run(
        [sys.executable, "-m", "msprof_cli", "file-sizes", "some.bin", *outputs],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "2 KiB" in finished.stdout
    written = {path.suffix: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert set(written) == set(ENDINGS)
    assert json.loads(written[".json"])["tables"] == {"files": [{"name": "some.bin", "size_bytes": 2048}]}
    assert all(b"some.bin" in written[ending] for ending in (".csv", ".md", ".html", ".parquet", ".db"))


@pytest.fixture(scope="module")
def broken_plugins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for name, source in BROKEN.items():
        install(folder, f"plugin_{name}", source, name)
    install(folder, "plugin_usurper", FILE_SIZES, "modules", "file-sizes")
    with importable(folder):
        yield


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_recipe_says_why(broken_plugins, name):
    assert f"The recipe '{name}' cannot be loaded" in run(name, "--anything", status=4).stderr


def test_broken_recipes_break_nothing_else(broken_plugins):
    assert all(name in run("--help").stdout for name in [*BROKEN, "calibrate", "Show the size of a file."])
    assert report("file-sizes", __file__)["summary"] == {"files": 1}
    assert report("modules", SAMPLES / "pair/npu")["recipe"] == "modules"


def test_the_example_in_the_manual(tmp_path):
    source = (ROOT / "docs/api.md").read_text().split("## Plug-ins")[1].split("```python\n")[1].split("```")[0]
    install(tmp_path, "short_kernels", source, "short-kernels")
    with importable(tmp_path):
        rows = report("short-kernels", SAMPLES / "pair/npu", "--ranks", "1", "--under", "7")["tables"]["kernels"]
    assert {row["name"]: row["calls"] for row in rows} == {
        "aclnnAdd_AddAiCore_Add": 20,
        "aclnnRmsNorm_CastAiCore_Cast": 40,
    }
