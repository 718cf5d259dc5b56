"""The manual is true of the product.

Each page's examples run in order, in a folder with a copy of samples/:

- `sh` fences must exit 0. Commands that cannot run here go in `bash` fences.
- `python` fences run if they use msprof_cli, unless they belong in a user's job (msprof_cli.capture).
- A `toml` fence whose first line is `# NAME.toml` is saved under that name.
- A `console` fence whose command reads a sample must show what it prints. A line of `...` stands for lines left out.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent
from urllib.parse import unquote

import pytest

from msprof_cli.limits import LIMITS
from support import ROOT, SAMPLES, public, run
from support.columns import columns
from support.reference import reference

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md")), *sorted(SAMPLES.rglob("README.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
SHELL_SYNTAX = re.compile(r"[|&;<>$`*?]|^(?!msprof-cli )")
PUBLIC_FILES = {"diagnosis.md": ["kineto/qwen_h100.json.gz", "kineto/qwen_mi300.json.gz"]}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def text_of(page):
    return page.read_text(encoding="utf-8")


def run_shell(script):
    """In this process where the commands are plain, to save starting Python for each."""
    lines = [line for line in script.replace("\\\n", " ").splitlines() if line.strip() and not line.startswith("#")]
    if any(SHELL_SYNTAX.search(re.sub(r"'[^']*'", "", line)) for line in lines):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=os.environ | {"PATH": path}, check=True)
    else:
        for line in lines:
            run(*shlex.split(line, comments=True)[1:])


def check_transcript(transcript):
    command, *shown = transcript.splitlines()
    arguments = shlex.split(command)[2:]
    if not any(Path(argument).exists() for argument in arguments):
        return
    printed = run(*arguments, status=1 if "The gate failed." in shown else 0).stdout
    printed = "".join(f"{line.rstrip()}\n" for line in printed.splitlines())
    pattern = "".join(r"(?:.*\n)*?" if line == "..." else re.escape(line) + "\n" for line in shown)
    assert re.fullmatch(pattern, printed), f"{command} now prints:\n{printed}"


@each_page
def test_the_examples_work(page, tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path / "samples")
    for name in PUBLIC_FILES.get(page.name, ()):
        shutil.copy(public(name), tmp_path)
    monkeypatch.chdir(tmp_path)
    for _, language, body in FENCE.findall(text_of(page)):
        body = dedent(body)
        if language == "sh":
            run_shell(body)
        elif language == "python" and "msprof_cli" in body and "msprof_cli.capture" not in body:
            exec(compile(body, page.name, "exec"), {"__name__": "example"})
        elif language == "toml" and (named := re.match(r"# (\S+\.toml)\n", body)):
            Path(named[1]).write_text(body, encoding="utf-8")
        elif language == "console" and body.startswith("$ msprof-cli "):
            check_transcript(body)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", text_of(page))):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_shows_the_demo_and_lists_every_page():
    readme = text_of(ROOT / "README.md")
    demo = re.search(r"^demo:.*\n\t\$\(BIN\)/(.*)", text_of(ROOT / "Makefile"), re.MULTILINE)[1]
    assert f"```console\n$ {demo}\n" in readme
    assert set(re.findall(r"^\| \[[\w-]+\]\(docs/(.*?)\)", readme, re.MULTILINE)) == {p.name for p in DOCS.glob("*.md")}


def test_the_reference_is_current():
    assert text_of(DOCS / "reference.md") == reference(), "Run: make reference"
    assert text_of(DOCS / "columns.md") == columns(), "Run: make reference"


def sections(text, level):
    """The text before the first heading of that level, and each such heading's text."""
    before, *rest = re.split(rf"^{'#' * level} (.*)\n", text, flags=re.MULTILINE)
    return before, dict(zip(rest[::2], rest[1::2], strict=True))


def test_the_limits_are_listed_with_their_defaults():
    section = sections(text_of(DOCS / "compatibility.md"), 2)[1]["Limits on input"]
    rows = re.findall(r"^\| `(.*?)` \| ([\d,]+) ?(\w*) \|", section, re.MULTILINE)
    listed = {name: int(n.replace(",", "")) << {"": 0, "MiB": 20, "GiB": 30}[unit] for name, n, unit in rows}
    assert listed == {name: limit.default for name, limit in LIMITS.items()}
