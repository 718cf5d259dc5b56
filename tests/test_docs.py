"""The manual is true of the product.

Each page's examples run in order, in a folder with a copy of samples/:

- `sh` and `python` fences must run without an error.
- A `console` fence must show what its command prints. A line of `...` stands for lines left out.
- A `toml` fence is saved under the name in its first line, `# NAME.toml`, for later commands to read.
- An `sql` fence must give rows from results.db.

`LANGUAGES_NOT_RUN` and `FENCES_NOT_RUN` list the exceptions, with reasons. Only their syntax is checked.
Any other fence fails. A Chinese page's fence that an English page has too is checked only there, to save time.
"""

import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path
from textwrap import dedent
from urllib.parse import unquote

import pytest
import yaml

from msprof_cli.limits import LIMITS
from support import ROOT, SAMPLES, public, run
from support.columns import columns
from support.reference import reference

DOCS = ROOT / "docs"
CHINESE = [ROOT / "README.zh.md", DOCS / "quickstart.zh.md", DOCS / "slowdown.zh.md"]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md")), *sorted(SAMPLES.rglob("README.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
SHELL_SYNTAX = re.compile(r"[|&;<>$`*?]|^(?!msprof-cli )")

LANGUAGES_NOT_RUN = {
    "bash": "it needs the user's hardware, files or servers, or installs something; `sh` is for commands that run here",
    "text": "it is not code",
    "yaml": "it needs a CI service",
}
IN_A_JOB = "it belongs in the user's training job"
# For each page, text that only one of its fences holds.
FENCES_NOT_RUN = {
    "capture.md": {
        "from torch.profiler import": IN_A_JOB,
        "from torch_npu import": IN_A_JOB,
        "with annotate(model) as marks:": IN_A_JOB,
    },
    "match.md": {"PrecisionDebugger": IN_A_JOB},
    "memory.md": {"_record_memory_history": IN_A_JOB},
    "simulate.md": {'base = "910B2"': "no command on the page reads it; tests/simulator/test_inputs.py loads it"},
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def text_of(page):
    return page.read_text(encoding="utf-8")


def run_shell(script):
    """In this process where the commands are plain, to save starting Python for each."""
    lines = [line for line in script.replace("\\\n", " ").splitlines() if line.strip() and not line.startswith("#")]
    assert lines, "The fence has no command."
    if any(SHELL_SYNTAX.search(re.sub(r"'[^']*'", "", line)) for line in lines):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=os.environ | {"PATH": path}, check=True)
    else:
        for line in lines:
            run(*shlex.split(line, comments=True)[1:])


def check_output(shown, printed):
    printed = "".join(f"{line.rstrip()}\n" for line in printed.splitlines())
    pattern = "".join(r"(?:.*\n)*?" if line == "..." else re.escape(line) + "\n" for line in shown)
    assert re.fullmatch(pattern, printed), f"The command now prints:\n{printed}"


def run_transcript(transcript):
    command, *shown = transcript.splitlines()
    assert command.startswith("$ msprof-cli "), f"The fence begins with no command: {command}"
    status = 1 if "The gate failed." in shown else 0
    check_output(shown, run(*shlex.split(command)[2:], status=status).stdout)


def save_toml(text):
    named = re.match(r"# (\S+\.toml)\n", text)
    assert named, f"The fence names no file:\n{text}"
    Path(named[1]).write_text(text, encoding="utf-8")


def run_sql(query):
    with closing(sqlite3.connect("results.db")) as database:
        assert database.execute(query).fetchall(), query


RUNNERS = {
    "sh": run_shell,
    "python": lambda code: exec(code, {"__name__": "example"}),
    "console": run_transcript,
    "toml": save_toml,
    "sql": run_sql,
}
SYNTAX_CHECKS = {
    "bash": lambda script: subprocess.run(["bash", "-n"], input=script, text=True, check=True),
    "python": lambda code: compile(code, "example", "exec"),
    "toml": tomllib.loads,
    "yaml": yaml.safe_load,
}


def fences(page):
    """The language and the text of each."""
    text = text_of(page)
    assert not re.search("```|~~~", FENCE.sub("", text)), "A fence is not closed, or not in the form that FENCE finds."
    return [(language, dedent(body)) for _, language, body in FENCE.findall(text)]


def fence_holding(page, text):
    found = [body for _, body in fences(page) if text in body]
    assert len(found) == 1, f"{len(found)} fences of {page.name} hold {text!r}."
    return found[0]


@each_page
def test_the_examples_work(page, tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path / "samples")
    monkeypatch.chdir(tmp_path)
    left_out = [fence_holding(page, text) for text in FENCES_NOT_RUN.get(page.name, ())]
    if page in CHINESE:
        left_out += [body for other in PAGES if other not in CHINESE for _, body in fences(other)]
    for language, body in fences(page):
        if language in SYNTAX_CHECKS:
            SYNTAX_CHECKS[language](body)
        if language not in LANGUAGES_NOT_RUN and body not in left_out:
            assert language in RUNNERS, f"Nothing runs a {language!r} fence, and no reason is given:\n{body}"
            RUNNERS[language](body)


def test_the_hang_in_the_manual_is_a_real_one():
    printed = run("match", public("nccl_hangs/lock_gil_1st"), "--jobs", 1).stdout
    for quoted in ("all_to_all #45265 on [8-15]", "Then:"):
        assert f"`{quoted}`" in text_of(DOCS / "match.md")
        assert quoted in printed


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
    listed = re.findall(r"\]\(docs/(.*?)\)", sections(readme, 2)[1]["Manual"])
    assert sorted(listed) == sorted(page.name for page in DOCS.glob("*.md"))


def test_the_reference_is_current():
    assert text_of(DOCS / "reference.md") == reference(), "Run: make reference"
    assert text_of(DOCS / "columns.md") == columns(), "Run: make reference"


def sections(text, level):
    """The text before the first heading of that level, and each such heading's text."""
    before, *rest = re.split(rf"^{'#' * level} (.*)\n", text, flags=re.MULTILINE)
    return before, dict(zip(rest[::2], rest[1::2], strict=True))


def test_the_limits_are_listed_with_their_defaults():
    section = sections(text_of(DOCS / "api.md"), 2)[1]["Limits on input"]
    rows = re.findall(r"^\| `(.*?)` \| ([\d,]+) ?(\w*) \|", section, re.MULTILINE)
    listed = {name: int(n.replace(",", "")) << {"": 0, "MiB": 20, "GiB": 30}[unit] for name, n, unit in rows}
    assert listed == {name: limit.default for name, limit in LIMITS.items()}
