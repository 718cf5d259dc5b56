import csv
import json
import re
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import openpyxl
import pandas as pd
import pyarrow.parquet as pq
import pytest
from markdown_it import MarkdownIt
from openpyxl.utils.escape import unescape

from msprof_cli.report import xlsx
from msprof_cli.report.model import Check, Report
from msprof_cli.report.output import ENDINGS, write
from support import SAMPLES, run
from support.outputs import AWKWARD_NAMES, SHOWN_NAMES


@pytest.fixture(scope="module")
def out(demo, tmp_path_factory):
    """The demo's report in every format, in a folder whose name is awkward too."""
    folder = tmp_path_factory.mktemp("out") / "a #1 100% 结果?"
    printed = run("demo", *(word for ending in ENDINGS for word in ("-o", folder / f"r{ending}")))
    (folder / "r.txt").write_text(printed.stdout, encoding="utf-8")
    return folder


def test_names_are_exact_in_formats_for_programs(out):
    assert [row["name"] for row in json.loads((out / "r.json").read_bytes())["tables"]["rows"]] == AWKWARD_NAMES
    assert pd.read_parquet(out / "r.parquet")["name"].tolist() == AWKWARD_NAMES
    with closing(sqlite3.connect(out / "r.db")) as database:
        assert [name for (name,) in database.execute("SELECT name FROM msprof_demo__rows")] == AWKWARD_NAMES


def test_names_stay_text_in_the_terminal(out):
    shown = (out / "r.txt").read_text(encoding="utf-8")
    assert all(f"{number}. {name}\n" in shown for number, name in enumerate(SHOWN_NAMES, 1))
    assert "\x07" not in shown


def test_a_table_too_wide_for_the_terminal_shows_its_main_columns_and_says_so():
    lines = run("match", SAMPLES / "gloo/healthy", "--table", "calls", "--top", 2).stdout.splitlines()
    assert lines[1].split()[:4] == ["exchange", "step", "rank", "api"] and "all_reduce" in lines[2]
    assert max(map(len, lines)) <= 80
    assert "--format csv gives all" in lines[-1]


def test_names_stay_text_in_csv(out):
    with (out / "r.csv").open(encoding="utf-8") as file:
        assert [row["name"] for row in csv.DictReader(file)] == [re.sub("^=", "'=", name) for name in SHOWN_NAMES]


def test_names_stay_text_in_markdown(out):
    page = MarkdownIt().enable("table").render((out / "r.md").read_text(encoding="utf-8"))
    rows = ElementTree.fromstring(f"<body>{page}</body>").findall("table/tbody/tr")
    assert [(row[0].text, len(row[0]), len(row)) for row in rows] == [(name, 0, 3) for name in SHOWN_NAMES]


def test_names_stay_text_in_a_workbook(out):
    book = openpyxl.load_workbook(out / "r.xlsx")
    assert [cell.value for cell in book["rows"]["A"][1:]] == SHOWN_NAMES
    assert {cell.data_type for sheet in book for row in sheet for cell in row} == {"s", "n"}


def test_names_stay_text_in_junit(out):
    suite = ElementTree.parse(out / "r.xml").find("testsuite")
    assert suite.find("testcase").get("name") == SHOWN_NAMES[0]
    assert suite.findtext("system-err").split("\n") == SHOWN_NAMES


def test_a_workbook_has_numbers_formats_filters_and_colour(out):
    book = openpyxl.load_workbook(out / "r.xlsx")
    sheet = book["rows"]
    assert book.sheetnames == ["summary", "rows"]
    assert [(cell.value, cell.number_format) for cell in (sheet["C3"], sheet["E3"])] == [
        (2000, "#,##0"),
        (0.5, '0.00"x"'),
    ]
    assert sheet["E2"].value is None
    assert (sheet.freeze_panes, sheet.auto_filter.ref) == ("A2", "A1:F8")
    assert [str(rule.sqref) for rule in sheet.conditional_formatting] == ["E2:E8"]
    summary = {key.value: (value.value, value.number_format) for key, value in book["summary"]}
    assert summary["matched_share"] == (0.5, "0.0%")


def test_a_workbook_keeps_within_excels_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx, "SHEET_ROWS", 4)
    text = pd.DataFrame({"text": ["x" * 40_000, "\U0001f600" * 20_000, "#N/A"]})
    tables = {"long": pd.DataFrame({"n": range(7)}), "a/b:" + "c" * 40: text, "Summary": text[:0], "history": text[:0]}
    write(Report("demo", tables=tables), tmp_path / "r.xlsx")
    book = openpyxl.load_workbook(tmp_path / "r.xlsx")
    assert book.sheetnames[1:] == ["long", "long (2)", "long (3)", "a_b_" + "c" * 27, "Summary (2)", "history (2)"]
    assert [n for sheet in book.worksheets[1:4] for (n,) in sheet.values] == ["n", 0, 1, 2, "n", 3, 4, 5, "n", 6]
    cells = book.worksheets[4]["A"][1:]
    assert all(cell.data_type == "s" and len(cell.value.encode("utf-16-le")) <= 2 * 32_767 for cell in cells)


def test_text_that_excel_would_take_for_an_escape(tmp_path):
    write(Report("demo", tables={"rows": pd.DataFrame({"name": ["tile_x0041_"]})}), tmp_path / "r.xlsx")
    assert unescape(openpyxl.load_workbook(tmp_path / "r.xlsx")["rows"]["A2"].value) == "tile_x0041_"


def test_parquet_keeps_types_lists_and_the_summary(out):
    table = pq.ParquetFile((out / "r.parquet").open("rb")).read()
    row = {"name": "</script><b>", "depth": 0, "size_ns": 1000, "diff_ns": -1000.0, "ratio": None}
    assert table.to_pylist()[0] == row | {"kernels": ["</script><b>", "k"]}
    assert json.loads(table.schema.metadata[b"msprof_cli"])["summary"]["total_ns"] == 28_000


@pytest.mark.parametrize(
    ("statuses", "counts", "tags"),
    [
        (["pass", "fail", "fail", "error"], "4 2 1 0", ["system-out", "failure", "failure", "error"]),
        ([], "1 0 0 1", ["skipped"]),
    ],
)
def test_junit_has_a_case_for_each_check(tmp_path, statuses, counts, tags):
    write(Report("demo", checks=[Check("step", status, "why") for status in statuses]), tmp_path / "r.xml")
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == counts.split()
    assert [case[0].tag for case in suite] == tags


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_writer_takes_odd_values(tmp_path, ending):
    rows = pd.DataFrame(
        {
            "count": pd.array([1, None], dtype="Int64"),
            "flag": pd.array([True, None], dtype="boolean"),
            "kind": pd.Categorical(["a", None]),
            "ratio": [np.inf, 2.0],
            "nothing_ns": [None, None],
            "mixed": [1, "one"],
            "ranks": [np.array([1, 2]), []],
            "file": pd.Series(["not utf-8 \udcff", "nul \0"], dtype=object),
            "Odd (%) name": [{"a": 1}, None],
        }
    )
    summary = {"path": tmp_path, "name": "\udcff", "ratio": np.nan, "steps": {"used": [1, 2]}, "n": np.int64(3)}
    write(Report("demo", summary, {"odd": rows, "empty": rows[:0], "none": pd.DataFrame()}), tmp_path / f"r{ending}")
    assert [path.name for path in tmp_path.iterdir() if path.stat().st_size] == [f"r{ending}"]
