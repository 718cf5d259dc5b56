"""Build the wheel, install it with the lowest versions that pyproject.toml allows, and run the main job.

`make check-wheel` runs this. It all happens in a temporary folder, so nothing of the checkout can stand in for a file
that the wheel lacks. Any Python warning is a failure.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
INSTALLED_AS = {"msprof_cli": "msprof_cli", "recipes": "msprof_cli/recipes"}

# Each command, with the exit status that it must give. Later ones read what earlier ones write.
COMMANDS = [
    ("calibrate --baseline demo/gpu demo/npu --max-ratio 1.05 -o demo.json -o demo.html -o demo.xlsx -o results.db", 1),
    ("modules demo/npu -o baseline.json -o modules.html", 0),
    ("calibrate --baseline baseline.json demo/npu --max-ratio 1.02 --min-matched 0.9 -o gate.xml -o gate.md", 0),
    ("calibrate --baseline decode/gpu decode/npu -o decode.html", 0),
    ("advise demo/npu -o advice.html", 0),
    ("simulate serve serve.json --chip H100 --layers 2 --prompt 128", 0),
    ("modules serve.json", 0),
    ("timeline --baseline demo/gpu demo/npu -o both.json.gz", 0),
    ("simulate project demo/gpu --chip A3", 0),
    ("simulate model --chip A3 --layers 2 --late-rank 1 -o late", 0),  # In no sample does a rank wait long for another.
    ("match late", 0),
    ("history results.db", 0),
]


def lowest_versions():
    pins = []
    for requirement in PROJECT["dependencies"]:
        assert re.fullmatch(r"[\w-]+>=[\d.]+", requirement), f"Write {requirement!r} as NAME>=VERSION."
        pins.append(requirement.replace(">=", "=="))
    return pins


def constraints_besides(pins):
    """What the dependencies need in turn stays as constraints.txt pins it, so that a new release cannot fail CI."""
    pinned = {pin.partition("==")[0].lower() for pin in pins}
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line.partition("==")[0].lower() not in pinned]


def pip(environment, *arguments):
    subprocess.run([environment / "bin/pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def build_wheel(environment, source):
    """It is built from a copy of the source, whose build/ holds a file as an earlier install would leave it."""
    for package in INSTALLED_AS:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "setup.py", PROJECT["readme"]):
        shutil.copy(ROOT / name, source)
    stale = source / "build/lib/msprof_cli/since_removed.py"
    stale.parent.mkdir(parents=True)
    stale.touch()
    pip(environment, "wheel", "--no-deps", "--wheel-dir", source / "dist", source)
    (wheel,) = (source / "dist").iterdir()
    return wheel


def check_contents(wheel, source):
    expected = set()
    for package, installed in INSTALLED_AS.items():
        files = [path for path in (source / package).rglob("*") if path.is_file()]
        expected |= {f"{installed}/{path.relative_to(source / package)}" for path in files}
    with ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert not expected - packed, f"The wheel lacks {sorted(expected - packed)}."
    assert not packed - expected, f"The wheel has files that the source lacks: {sorted(packed - expected)}."


def install(environment, wheel):
    pins = lowest_versions()
    constraints = environment / "constraints.txt"
    constraints.write_text("\n".join(constraints_besides(pins)), encoding="utf-8")
    pip(environment, "install", "--no-compile", "--only-binary", ":all:", "--constraint", constraints, wheel, *pins)


def run_commands(environment, folder):
    variables = os.environ | {"PYTHONWARNINGS": "error", "MSPROF_CLI_DEBUG": "1"}
    variables.pop("PYTHONPATH", None)
    for command, status in COMMANDS:
        arguments = [environment / "bin/msprof-cli", *shlex.split(command)]
        result = subprocess.run(arguments, cwd=folder, env=variables, capture_output=True, text=True)
        assert result.returncode == status, f"`{command}` exits {result.returncode}, not {status}:\n{result.stderr}"
        # A warning in a destructor is only printed, and a crash at start-up exits 1 as a failed gate does.
        assert not re.search(r"\wWarning\b|Traceback", result.stderr), f"`{command}` prints:\n{result.stderr}"


def check_outputs(folder):
    summary = json.loads((folder / "demo.json").read_bytes())["summary"]
    assert round(summary["ratio"], 2) == 1.41, "The README gives the demo's ratio as 1.41."
    assert "SiluAndMul" in (folder / "demo.html").read_text(encoding="utf-8")
    with ZipFile(folder / "demo.xlsx") as workbook:
        assert b'name="modules"' in workbook.read("xl/workbook.xml")


def main():
    lowest_python = PROJECT["requires-python"].removeprefix(">=")
    if not sys.version.startswith(f"{lowest_python}."):
        sys.exit(f"The lowest versions are for the lowest Python. Run: make check-wheel PYTHON=python{lowest_python}")
    with TemporaryDirectory() as temporary:
        environment, source, job = (Path(temporary, name) for name in ("environment", "source", "job"))
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        wheel = build_wheel(environment, source)
        check_contents(wheel, source)
        install(environment, wheel)
        shutil.copytree(ROOT / "samples", job)
        run_commands(environment, job)
        check_outputs(job)
    print(f"{wheel.name} works with {' '.join(lowest_versions())}")


if __name__ == "__main__":
    main()
