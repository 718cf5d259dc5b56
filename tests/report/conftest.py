import pytest

from support.outputs import chromium, importable, install

DEMO = """
import click
from msprof_cli.cli.options import INPUT, report_options
from support.outputs import AWKWARD_NAMES, every_block

@click.command()
@click.argument("path", type=INPUT, required=False)
@click.option("--rows", default=0)
@report_options()
def command(path, rows):
    report = every_block([f"name {n}" for n in range(rows)] or AWKWARD_NAMES)
    report.inputs = list(path.iterdir()) if path and path.is_dir() else []
    return report
"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The command `demo`, whose report has every kind of block."""
    folder = tmp_path_factory.mktemp("site")
    install(folder, "demo_recipe", DEMO, "demo")
    with importable(folder):
        yield


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started
