"""Awkward module names, from a profile through the real commands to every output."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import openpyxl
import pandas as pd
import pytest
from markdown_it import MarkdownIt

from msprof_cli.report.output import ENDINGS
from support import SAMPLES, report, run
from support.outputs import AWKWARD_NAMES, SHOWN_NAMES, opened

LEAVES = "VocabParallelEmbedding RMSNorm QKVParallelLinear RotaryEmbedding MergedColumnParallelLinear SiluAndMul"
RENAMED = dict(zip([*LEAVES.split(), "LogitsProcessor"], AWKWARD_NAMES, strict=True))


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    """The sample's first Ascend rank, with seven modules renamed."""
    path = tmp_path_factory.mktemp("profile") / "ascend_pytorch_profiler_0.db"
    shutil.copyfile(next(SAMPLES.glob(f"pair/npu/*/*/{path.name}")), path)
    with closing(sqlite3.connect(path)) as database, database:
        for old, new in RENAMED.items():
            assert database.execute("UPDATE STRING_IDS SET value = ? WHERE value = ?", (new, f"Ascend{old}")).rowcount
    return path


@pytest.fixture(scope="module", params=["modules", "calibrate"])
def out(request, profile, tmp_path_factory):
    folder = tmp_path_factory.mktemp("out")
    options = ["--top", "0", *(word for ending in ENDINGS for word in ("-o", folder / f"r{ending}"))]
    options += ["--baseline", SAMPLES / "pair/gpu.sqlite"] if request.param == "calibrate" else []
    (folder / "r.txt").write_text(run(request.param, profile, *options).stdout, encoding="utf-8")
    return folder


def holds(texts, names):
    """Whether each name is one of the texts, or the end of a path among them."""
    texts = [text for text in texts if isinstance(text, str)]
    return all(any(text == name or text.endswith(f"/{name}") for text in texts) for name in names)


def cells(path):
    found = [cell for sheet in openpyxl.load_workbook(path) for row in sheet for cell in row]
    assert "f" not in {cell.data_type for cell in found}
    return [cell.value for cell in found]


def stored(path, table):
    with closing(sqlite3.connect(path)) as database:
        return [value for row in database.execute(f"SELECT * FROM {table}") for value in row]


def test_formats_for_programs_keep_them_exactly(out):
    result = json.loads((out / "r.json").read_bytes())
    assert holds([value for row in result["tables"]["modules"] for value in row.values()], AWKWARD_NAMES)
    assert holds(pd.read_parquet(out / "r.parquet").to_numpy().ravel(), AWKWARD_NAMES)
    assert holds(stored(out / "r.db", f"msprof_{result['recipe']}__modules"), AWKWARD_NAMES)


def test_the_terminal_and_markdown(out):
    shown = (out / "r.txt").read_text(encoding="utf-8")
    assert all(f"{name}  " in shown for name in SHOWN_NAMES) and "\x07" not in shown
    page = MarkdownIt("commonmark").enable("table").render((out / "r.md").read_text(encoding="utf-8"))
    texts = [(cell.text or "").strip() for cell in ElementTree.fromstring(f"<page>{page}</page>").iter("td")]
    assert holds(texts, SHOWN_NAMES)


def test_spreadsheets(out):
    assert holds(cells(out / "r.xlsx"), SHOWN_NAMES)
    with (out / "r.csv").open(encoding="utf-8", newline="") as file:
        texts = [text for row in csv.reader(file) for text in row]
    assert holds(texts, SHOWN_NAMES) and not any(text.startswith("=") for text in texts)


def test_the_page(browser, out):
    with opened(browser, out / "r.html") as page:
        assert holds(page.locator(".row .name").all_text_contents(), SHOWN_NAMES)
        assert holds([box.get_attribute("aria-label") for box in page.locator(".box").all()], SHOWN_NAMES)


def test_history(out):
    for name in AWKWARD_NAMES:
        (row,) = report("history", out / "r.db", "--module", name)["tables"]["modules"]
        assert row["path"].endswith(f"/{name}") and row["total_ns"] > 0


def test_cluster(profile, tmp_path):
    for export_type in ("db", "text"):
        for mode in ("module_statistic", "calibrate_npu_gpu"):
            options = ["-o", tmp_path, "--export_type", export_type, "--baseline_profiling_path", profile]
            run("cluster", "-m", mode, "-d", profile, *options)
    workbooks = list(tmp_path.rglob("*.xlsx"))
    assert len(workbooks) == 2 and all(holds(cells(path), SHOWN_NAMES) for path in workbooks)
    for table in ("ModuleStatistic", "CompareProfileReportRank0"):
        assert holds(stored(tmp_path / "cluster_analysis_output/cluster_analysis.db", table), AWKWARD_NAMES)
