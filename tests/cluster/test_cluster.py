"""`cluster` against what msprof-analyze wrote for the same command lines, and the truth where that was wrong."""

import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from msprof_cli.recipes.cluster.export import write_rows
from support import SAMPLES, public, report, run

PAIR = SAMPLES / "pair"
TRUTH = json.loads((PAIR / "truth.json").read_text())
PEER = json.loads(Path(__file__).with_name("msprof_analyze.json").read_text())
STATISTIC = ["cluster", "-m", "module_statistic", "-d", PAIR / "npu"]
CALIBRATE = ["cluster", "-m", "calibrate_npu_gpu", "-d", PAIR / "npu", "--baseline_profiling_path", PAIR / "gpu.sqlite"]
RATIO, DIFF = "(NPU/GPU) Module Time Ratio", "(NPU-GPU,us) Module Time Diff"
# Another thread launches this op while a module is open. The truth has it in no module, and msprof-analyze in that one.
STRAY = "aclnnInplaceFillScalar"


def tables(folder):
    with closing(sqlite3.connect(folder / "cluster_analysis_output/cluster_analysis.db")) as database:
        names = [name for (name,) in database.execute("SELECT name FROM sqlite_master")]
        return {name: pd.read_sql(f"SELECT * FROM {name}", database) for name in names}


def peer(table):
    return pd.DataFrame(PEER[table], columns=PEER["tables"][table])


def paths(rows, side):
    return (rows[f"({side}) Parent Module"] + "/" + rows[f"({side}) Module"]).str.lstrip("/")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("out") / "a #1 100% 结果?"
    for export_type in ("db", "text"):
        run(*STATISTIC, "-o", folder, "--export_type", export_type, "--force", "--parallel_mode", "concurrent")
        run(*CALIBRATE, "-o", folder, "--export_type", export_type, "--dump_intermediate_results")
    return folder


def test_the_same_files_tables_and_headers(out):
    assert {name: list(rows) for name, rows in tables(out).items()} == PEER["tables"]
    root = out / "cluster_analysis_output"
    files = {path.relative_to(root).as_posix() for path in root.rglob("*.*")}
    assert files == {"cluster_analysis.db", *PEER["workbooks"]}
    for name, header in PEER["workbooks"].items():
        sheets = pd.read_excel(root / name, sheet_name=None)
        assert {title: list(rows) for title, rows in sheets.items()} == {"Sheet1": header}


def test_module_statistic_has_its_figures_and_what_it_drops(out):
    keys, sums = ["rankID", "parentModule", "module", "opName", "kernelList"], ["totalKernelDuration(ns)", "opCount"]
    ours = tables(out)["ModuleStatistic"]
    inside = ours[ours["module"] != "(no module)"].set_index(keys).sort_index()
    theirs = peer("ModuleStatistic").groupby(keys)[sums].sum().drop(STRAY, level="opName")
    pd.testing.assert_frame_equal(inside[sums], theirs)
    assert ours["avgKernelDuration(ns)"].tolist() == pytest.approx((ours[sums[0]] / ours["opCount"]).tolist())
    assert {STRAY, "aclnnArgMax"} == set(ours.loc[ours["module"] == "(no module)", "opName"])


@pytest.mark.parametrize("rank", [0, 1])
def test_calibration_has_its_figures_where_they_are_right(out, rank):
    def by_op(rows, side):
        rows = rows[rows[f"({side}) Op Name"].str.strip().str.len() > 0]
        return rows.set_index([paths(rows, side), f"({side}) Op Name"]).filter(like=f"({side})")

    ours, theirs = tables(out)[table := f"CompareProfileReportRank{rank}"], peer(table)
    expected = by_op(theirs, "NPU").drop(STRAY, level=1)
    found = by_op(ours, "NPU").loc[expected.index]
    for column in ("Op Count", "Total Kernel Duration(us)"):
        assert found[f"(NPU) {column}"].tolist() == pytest.approx(expected[f"(NPU) {column}"].tolist())
    times = expected["(NPU) Total Kernel Duration(us)"]
    assert found["(NPU) Total Kernel Duration(%)"].tolist() == [f"{us / times.sum():.2%}" for us in times]
    # With two processes in the file it counts each GPU kernel twice, and it misses the module around aten::silu.
    expected = by_op(theirs, "GPU").drop("aten::silu", level=1)
    found = by_op(ours, "GPU").loc[expected.index]
    assert found["(GPU) Kernel List"].tolist() == expected["(GPU) Kernel List"].tolist()
    for column in ("(GPU) Op Count", "(GPU) Total Kernel Duration(us)"):
        assert (2 * found[column]).tolist() == pytest.approx(expected[column].astype(float).tolist())


@pytest.mark.parametrize("rank", [0, 1])
def test_calibration_matches_one_to_one_and_allows_for_the_steps(out, rank):
    rows = tables(out)[f"CompareProfileReportRank{rank}"]
    rows = rows.assign(gpu=paths(rows, "GPU"), npu=paths(rows, "NPU")).drop_duplicates(["gpu", "npu"])
    matched = rows[rows["Match Type"].notna() & (rows["npu"] != "(no module)")]
    assert len(matched) == 11 and set(matched["Match Type"]) == {"rule"}
    for row in matched.to_dict("records"):
        assert [row["gpu"], row["npu"]] in TRUTH["pairs"]
        gpu, npu = (TRUTH[side][rank][f"forward:{row[side]}"] / TRUTH["steps"][side] for side in ("gpu", "npu"))
        assert (row[RATIO], row[DIFF]) == (f"{npu / gpu:.2f}", pytest.approx((npu - gpu) * 5 / 1000))
    (alone,) = rows[rows["gpu"].isna()].to_dict("records")
    assert alone["(NPU) Module"] == "FormatCast" and pd.isna(alone[RATIO])


def test_filling_merged_cells_from_above_gives_the_database_rows(out):
    path = out / "cluster_analysis_output/CalibrateNpuGpu/compare_profile_report_0.xlsx"
    columns = ["(GPU) Parent Module", "(GPU) Module", "(NPU) Parent Module", "(NPU) Module", RATIO]
    filled = pd.read_excel(path, dtype=str)[columns].ffill().replace(" ", "")
    assert filled.values.tolist() == tables(out)["CompareProfileReportRank0"][columns].fillna("").values.tolist()
    # The two ops of the slowest module come first.
    assert {"B2:B3", "D2:D3", "R2:R3"} <= set(map(str, openpyxl.load_workbook(path).active.merged_cells.ranges))


def test_filters_and_a_second_run_in_the_input_folder(tmp_path):
    npu = shutil.copytree(PAIR / "npu", tmp_path / "npu")
    run("cluster", "-m", "module_statistic", "-d", npu, "--rank_list", "all", "--step_id", "-1")
    whole = tables(npu)["ModuleStatistic"]
    run("cluster", "-m", "module_statistic", "-d", npu, "--rank_list", "1", "--step_id", "2")
    part = tables(npu)["ModuleStatistic"]
    assert set(part["rankID"]) == {1}
    assert (part["opCount"] * 5).tolist() == whole.loc[whole["rankID"] == 1, "opCount"].tolist()


def test_one_npu_step_is_compared_with_a_mean_gpu_step(tmp_path, out):
    run(*CALIBRATE, "-o", tmp_path, "--rank_list", "1", "--step_id", "4")
    ((name, rows),) = tables(tmp_path).items()
    assert float(rows[RATIO][0]) == pytest.approx(float(tables(out)[name][RATIO][0]), rel=0.05)


def test_real_backward_work_adds_up_to_the_kernels(tmp_path):
    profile = public("kineto/norm_train_mi300.json.gz")
    run("cluster", "-m", "module_statistic", "-d", profile, "-o", tmp_path)
    rows, found = tables(tmp_path)["ModuleStatistic"], Counter()
    for module, ns in zip(rows["module"], rows["totalKernelDuration(ns)"], strict=True):
        found["backward" if module.startswith("[Backward]") else "forward"] += ns
    modules = pd.DataFrame(report("modules", profile)["tables"]["modules"])
    assert found == (modules["compute_ns"] + modules["comm_ns"]).groupby(modules["phase"]).sum().to_dict()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["-m", "hccl_sum", "--top_num", "5"], "msprof-cli match"),
        (["--export_type", "notebook"], "msprof-cli match"),
        (["-m", "compute_op_sum"], "msprof-cli modules DIR --table kernels"),
        (["-m", "module_statistic", "--export_type", "notebook"], "-o report.html"),
        (["-m", "module_statistic", "--typo"], "--typo"),
        (["-m", "calibrate_npu_gpu"], "--baseline_profiling_path"),
    ],
)
def test_what_we_lack_is_wrong_usage(tmp_path, arguments, advice):
    assert advice in run("cluster", "-d", PAIR / "npu", "-o", tmp_path, *arguments, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_an_agent_gets_one_json_object(tmp_path):
    reply = json.loads(run(*STATISTIC, "-o", tmp_path, "--agent").stdout)
    assert reply == {"status": "success", "code": 0, "message": {}, "suggestion": "", "log_path": None}
    reply = json.loads(run("cluster", "-m", "module_statistic", "-d", tmp_path / "absent", "--agent", status=3).stdout)
    assert (reply["status"], reply["code"]) == ("error", 3) and "absent" in reply["message"]["error"]


def test_an_agent_gets_the_cause_and_the_remedy_apart(tmp_path):
    reply = json.loads(run("cluster", "-m", "slow_rank", "-d", tmp_path, "--agent", status=2).stdout)
    assert reply["suggestion"] == "The nearest command is `msprof-cli match DIR`."
    absent = tmp_path / "two\nlines"
    reply = json.loads(run("cluster", "-m", "module_statistic", "-d", absent, "--agent", status=3).stdout)
    assert reply["message"]["error"].startswith(f"{absent}: ") and "lines" not in reply["suggestion"]


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (path := tmp_path / "cluster_analysis_output/cluster_analysis.db").parent.mkdir()
    path.write_text("my notes")
    assert "not a database" in run(*STATISTIC, "-o", tmp_path, status=3).stderr
    assert path.read_text() == "my notes"


def test_insights_note_goes_with_the_table_that_it_rebuilt(tmp_path):
    path = tmp_path / "cluster_analysis.db"
    note = {"status_info": ({"key": "TEXT", "value": "TEXT"}, [("Cluster files parsing status", "FINISH")])}
    for replaced, keeps_note in (("ModuleStatistic", True), ("ClusterBaseInfo", False)):
        write_rows(path, note)
        write_rows(path, {replaced: ({"key": "TEXT"}, [("x",)])})
        with closing(sqlite3.connect(path)) as database:
            assert (("status_info",) in database.execute("SELECT name FROM sqlite_master")) == keeps_note
