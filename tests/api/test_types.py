"""What a user's type checker makes of the public names."""

import re
import shutil
import subprocess
import sys

import pytest

import msprof_cli
from support import ROOT

RECIPES = ["advise", "calibrate", "history", "inspect", "kernels", "match", "memory", "modules", "timeline"]
MISTAKES = {
    "msprof_cli.calibrat": "attr-defined",
    "msprof_cli.modules('profile', dept=2)": "call-arg",
    "msprof_cli.calibrate('gpu', 'npu').tabels": "attr-defined",
}


@pytest.mark.parametrize("layout", ["installed", "checkout"])
def test_the_recipes_have_their_types(tmp_path, layout):
    pytest.importorskip("mypy")
    script = tmp_path / "script.py"
    script.write_text("\n".join(["import msprof_cli", *MISTAKES, *(f"reveal_type(msprof_cli.{r})" for r in RECIPES)]))
    if layout == "installed":
        shutil.copytree(ROOT / "msprof_cli", tmp_path / "msprof_cli")
        shutil.copytree(ROOT / "recipes", tmp_path / "msprof_cli/recipes")
    # Without the stubs of pandas and the other libraries, this takes a tenth of the time.
    quick = ["--no-site-packages", "--follow-imports=silent", f"--cache-dir={tmp_path / 'cache'}"]
    folder = tmp_path if layout == "installed" else ROOT
    said = subprocess.run([sys.executable, "-m", "mypy", *quick, script], cwd=folder, capture_output=True, text=True)
    assert re.findall(r"error: .*\[(.*)\]$", said.stdout, re.MULTILINE) == list(MISTAKES.values())
    assert said.stdout.count('Revealed type is "def (') == len(RECIPES)


def test_every_public_name_loads():
    assert [getattr(msprof_cli, name).__name__ for name in msprof_cli.__all__] == msprof_cli.__all__
    assert not hasattr(msprof_cli, "calibrat")


def test_importing_the_package_loads_no_pandas():
    subprocess.run([sys.executable, "-c", "import sys, msprof_cli; sys.exit('pandas' in sys.modules)"], check=True)
