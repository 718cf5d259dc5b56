"""A report with every kind of block and value, and the servers that output tests need."""

import os
import pwd
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa

from msprof_cli.cli.main import _recipes
from msprof_cli.report import blocks
from msprof_cli.report.blocks import Column
from msprof_cli.report.model import Check, Report

AWKWARD_NAMES = ["</script><b>", "=1+1", "a|b", "[red]x", "'; --", "bell\x07", "注意力"]
# How people see them: a control character is spelled out.
SHOWN_NAMES = [name.replace("\x07", r"\x07") for name in AWKWARD_NAMES]


def every_block(names=AWKWARD_NAMES):
    """The first name is the root of a tree, and the others its children, with times of 1, 2, 3... us."""
    numbers = np.arange(1, len(names) + 1)
    rows = pd.DataFrame(
        {
            "name": names,
            "depth": np.minimum(numbers - 1, 1),
            "size_ns": numbers * 1000,
            "diff_ns": (numbers - 3) * 500.0,
            "ratio": [np.nan, *numbers[1:] / 4],
            "kernels": [[name, "k"] for name in names],
        }
    )
    name, size, ratio = Column("name", "Name"), Column("size_ns", "Time"), Column("ratio", "Ratio")
    diff = Column("diff_ns", "Difference", signed=True)
    details = pd.DataFrame(
        {"row": numbers - 1, "name": [f"kernel {n} of {names[n]}" for n in numbers - 1], "size_ns": 5}
    )
    events = rows.assign(lane=names, position=numbers % 3, label=names, link=numbers // 2, tone="bad", detail=names)
    boxes = rows.assign(size_ns=[5000 * len(names), *[4000] * (len(names) - 1)], baseline_ns=1000, candidate_ns=2000)
    spans = rows[["name"]].assign(strip=names[0], track=names[1], level=0, start=numbers - 1, end=numbers)
    layout = [
        blocks.Verdict(names[0], "bad"),
        blocks.Text(names[1]),
        blocks.Facts([(text, text) for text in names]),
        blocks.Items("Findings", [blocks.Item(text, [text]) for text in names]),
        blocks.Table("Flat", rows, [name, size, ratio, Column("diff_ns", "", signed=True, bar=True)]),
        blocks.TreeTable("Tree", rows, [name, size, diff], details, [name, size]),
        blocks.Waterfall("Waterfall", ("from", 9000), list(zip(names, rows["diff_ns"], strict=True)), ("to", 12_500)),
        blocks.OnPage(lambda: [blocks.Icicle("Icicle", boxes)]),
        blocks.HeatMap("Heat", rows.assign(rank=numbers % 1024), Column("rank", "Rank"), name, diff),
        blocks.Lanes("Lanes", events),
        blocks.Strips("Strips", spans.assign(tone="module", key=numbers), details.assign(key=numbers), [name, size]),
        blocks.Plot("Plot", rows, size, ratio, series="name", label="name", diagonal=True),
        blocks.Trend("Trend", rows, ["name"], [size]),
    ]
    checks = [Check(names[0], "pass", names[1])]
    summary = {"total_ns": 28_000, "matched_share": 0.5, "first": names[0]}
    return Report("demo", summary, {"rows": rows}, list(names), checks, view=lambda _report: layout)


def install(folder, package, source, *commands):
    """Lay out a package of one module as pip would, with an entry point for each of its `commands`."""
    (folder / f"{package}.py").write_text(source, encoding="utf-8")
    record = folder / f"{package}-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    entries = "".join(f"{command} = {package}:command\n" for command in commands)
    (record / "entry_points.txt").write_text(f"[msprof_cli.recipes]\n{entries}")


@contextmanager
def importable(folder):
    """Let the command line in this process find the recipes that are installed in `folder`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        _recipes.cache_clear()
        yield
    _recipes.cache_clear()


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@contextmanager
def opened(browser, path, width=1280, ready="body[data-drawn]"):
    """The page once its charts are drawn. It must make no request and log no error."""
    page, trouble = browser.new_page(viewport={"width": width, "height": 900}, offline=True), []
    page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda request: request.url != path.as_uri() and trouble.append(request.url))
    page.goto(path.as_uri())
    assert trouble == []
    page.wait_for_selector(ready)
    yield page
    page.close()
    assert trouble == []


@contextmanager
def postgres():
    """A server of our own that listens on a private socket alone. Yields that socket's folder."""
    pytest.importorskip("psycopg", reason="the extra `postgres` is not installed")
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        pytest.skip("no PostgreSQL server is installed")
    # Not pytest's folder: the server refuses to run as root, and a socket's path must be short.
    with tempfile.TemporaryDirectory() as folder:
        account = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)

        def call(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, **account)

        call("initdb", "--username=tester", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        call("pg_ctl", "start", "--wait", "--log=log", "-o", f"-F -c listen_addresses= -k '{folder}'")
        try:
            yield folder
        finally:
            call("pg_ctl", "stop", "--mode=immediate")


def new_database(folder):
    """The URL of an empty database on the server whose socket is in `folder`."""
    name = f"d{uuid.uuid4().hex}"
    query(f"postgresql+psycopg://tester@/postgres?host={folder}", f"CREATE DATABASE {name}")
    return f"postgresql+psycopg://tester@/{name}?host={folder}"


def query(url, sql):
    with sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT").connect() as connection:
        result = connection.exec_driver_sql(sql)
        return [tuple(row) for row in result] if result.returns_rows else None
