"""Helpers that tests share."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from msprof_cli.cli.main import main
from msprof_cli.schema import table_names
from support.declared import check_declared

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "samples"
PUBLIC_DATA = ROOT.parent / "shared" / "data"


def public(relative):
    """A public capture. Those are kept beside the project, so the test is skipped where they are absent."""
    if not PUBLIC_DATA.is_dir():
        pytest.skip("the public captures in ../shared/data are absent", allow_module_level=True)
    return PUBLIC_DATA / relative


def run(*arguments, status=0):
    """Run the command line in this process, and check its exit status."""
    result = CliRunner().invoke(main, [str(a) for a in arguments], env={"MSPROF_CLI_DEBUG": "", "COLUMNS": "80"})
    assert result.exit_code == status, result.output[:2000]
    assert "Traceback" not in result.stderr
    return result


def report(*arguments, status=0):
    """The JSON report of a command. Every one that a test asks for is held to the declarations of its tables."""
    result = json.loads(run(*arguments, "--format", "json", status=status).stdout)
    if table_names(result["recipe"]):
        check_declared(result)
    return result


def imported_by(*arguments):
    """The modules that the command loads, in a process of its own."""
    command = [sys.executable, "-X", "importtime", "-m", "msprof_cli", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}
