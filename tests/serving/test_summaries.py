"""op_statistic.csv and cuda_gpu_kern_sum, as people save them; and the Markdown for a bug report."""

import shutil
import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from support import SAMPLES, public, report, run

STATISTICS = [
    ["Device_id", "OP Type", "Core Type", "Count", "Total Time(us)", "Min Time(us)", "Avg Time(us)", "Max Time(us)"],
    ["0", "MatMulV3", "AI_CORE", "7", "1400.25", "100.5", "200.036", "400.125"],
    ["0", "Cumsum", "AI_CPU", "2", "600.5", "300.25", "300.25", "300.25"],
]


def kernels(path):
    rows = report("modules", path)["tables"]["kernels"]
    return {row["name"]: (row["calls"], row["total_ns"], row["min_ns"], row["max_ns"]) for row in rows}


def categories(path):
    rows = report("modules", path)["tables"]["categories"]
    return pd.DataFrame(rows).groupby("category")[["calls", "total_ns"]].sum().to_dict()


@pytest.mark.parametrize(
    "save",
    [
        lambda rows: "\n".join(map(",".join, rows)),
        lambda rows: "\ufeffMy run\r\n\r\n" + "\r\n".join(map(",".join, rows)) + "\r\n,,,,,,,\r\n",
        lambda rows: "\n".join(";".join(row).replace(".", ",") for row in rows),
        lambda rows: "\n".join(["\t".join(rows[0]).upper(), *map("\t".join, rows[1:])]),
        lambda rows: "\n".join(map(",".join, [*rows, ["", "Total", "", "9", "2000.75", "", "", ""]])),
    ],
)
def test_op_statistics_as_people_save_them(tmp_path, save):
    (tmp_path / "pasted.csv").write_text(save(STATISTICS), "utf-8", newline="")
    expected = {"MatMulV3": (7, 1_400_250, 100_500, 400_125), "Cumsum": (2, 600_500, 300_250, 300_250)}
    assert kernels(tmp_path / "pasted.csv") == expected
    assert [row["kind"] for row in report("advise", tmp_path)["tables"]["findings"]] == ["ai_cpu"]


@pytest.mark.parametrize(("separator", "marks"), [("\t", ",."), (";", ".,")])
def test_other_columns_show_that_a_mark_groups_thousands(tmp_path, separator, marks):
    rows = ["Total Time (ns)|Instances|Avg (ns)|Min (ns)|Max (ns)|Name", "9,000|1,000|9.0|8|10|gemm"]
    text = "\n".join(rows).translate(str.maketrans(",.|", marks + separator))
    (tmp_path / "sums.csv").write_text(text)
    assert kernels(tmp_path / "sums.csv") == {"gemm": (1000, 9000, 8, 10)}


@pytest.mark.parametrize(("count", "said"), [("many", "line 2"), ("1.5", "line 2"), ("1e300", "limit on rows")])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_bad_count_is_refused(tmp_path, count, said):
    rows = [STATISTICS[0], [*STATISTICS[1][:3], count, *STATISTICS[1][4:]]]
    (tmp_path / "op_statistic.csv").write_text("\n".join(map(",".join, rows)))
    assert said in run("modules", tmp_path, status=3).stderr


def test_real_statistics_agree_with_their_kernel_table():
    summary, table = report("modules", public("models/qwen3_statistics")), public("ascend/qwen3_tables")
    assert summary["summary"]["device_ns"] == pytest.approx(231.29e6, abs=5000)
    whole = report("modules", table, "--ranks", 0)["tables"]["categories"]
    expected = {row["category"]: row["total_ns"] for row in whole if row["category"] != "communication"}
    assert {row["category"]: row["total_ns"] for row in summary["tables"]["categories"]} == pytest.approx(
        expected, 1e-4
    )


@pytest.mark.parametrize(("unit", "ns"), [("ns", 1), ("ms", 1_000_000)])
def test_the_kernel_summary_of_nsys_gives_the_categories_of_its_export(tmp_path, unit, ns):
    export = shutil.copy(SAMPLES / "pair/gpu.sqlite", tmp_path)
    query = """SELECT sum(end - start), count(*), value FROM CUPTI_ACTIVITY_KIND_KERNEL
        JOIN StringIds ON id = demangledName GROUP BY value"""
    with closing(sqlite3.connect(export)) as database:
        rows = [f'0.0,{total / ns:.6f},{count},0,0,"{name}"' for total, count, name in database.execute(query)]
    heading = f"Time (%),Total Time ({unit}),Instances,Avg ({unit}),Med ({unit}),Name"
    summary = tmp_path / "report_cuda_gpu_kern_sum.csv"
    summary.write_text("\n".join(["Processing [gpu.sqlite] with [cuda_gpu_kern_sum.py]... ", heading, *rows, "", ""]))
    assert categories(summary) == categories(export)
    assert report("inspect", tmp_path)["summary"]["format"] == "nsys"


def test_a_summary_compares_by_shares_and_is_never_gated(tmp_path):
    (tmp_path / "op_statistic.csv").write_text("\n".join(map(",".join, STATISTICS)))
    sides = "calibrate", "--baseline", SAMPLES / "pair/gpu.sqlite", tmp_path
    result = report(*sides, "-o", tmp_path / "page.html")
    shares = {row["category"]: row["candidate_share"] for row in result["tables"]["shares"]}
    assert (result["summary"]["comparable"], shares["matmul"]) == (False, pytest.approx(1400.25 / 2000.75))
    assert "longer" not in run(*sides).stdout
    run(*sides, "--max-ratio", 100, "--allow-different-work", status=3)
    run("timeline", tmp_path, "-o", tmp_path / "timeline.json", status=3)


@pytest.mark.parametrize("command", [["modules"], ["advise"], ["calibrate", "--baseline", SAMPLES / "demo/gpu"]])
def test_markdown_fits_a_screen_and_names_no_host_or_folder(tmp_path, command):
    folder = shutil.copytree(SAMPLES / "demo/npu", tmp_path / "npu")
    last = max(folder.glob("*_ascend_pt"))
    for database in last.rename(folder / "secrethost_77_20260101000000000_ascend_pt").rglob("*.db"):
        database.write_bytes(b"damaged")
    text = run(*command, folder, "--skip-bad-ranks", "--format", "markdown").stdout
    assert len(text.splitlines()) <= 50 and "Warnings" in text
    assert "secrethost" not in text and tmp_path.name.replace("_", "") not in text.replace("\\_", "")
