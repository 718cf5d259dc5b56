"""`cluster -m all` against its input files, read plainly, and against some values that msprof-analyze 26.2.0 wrote."""

import csv
import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest

from support import ROOT, SAMPLES, imported_by, public, run

OUTPUT, RESULT = "ASCEND_PROFILER_OUTPUT", "cluster_analysis_output"
STEPS, CALLS, MATRIX = "cluster_step_trace_time.csv", "cluster_communication.json", "cluster_communication_matrix.json"
PIPELINE = "3985310405473756128"
"""The group of ranks 0 and 2 in qwen3_tables."""


def copy_of(name, tmp_path):
    large = shutil.ignore_patterns("kernel_details.csv", "trace_view.json", "*mem*")
    job = shutil.copytree(public(f"ascend/{name}"), tmp_path / "job #1", ignore=large, copy_function=shutil.copyfile)
    for folder in [job, *job.rglob("*/")]:
        folder.chmod(0o755)
    return job


def cluster(job, out, *options, status=0):
    return run("cluster", "-d", job, "-o", out, *options, status=status)


def written(out, name):
    with (out / RESULT / name).open() as file:
        return json.load(file) if name.endswith(".json") else list(csv.DictReader(file))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sql(path, query):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(query).fetchall()


def result(out, query):
    return sql(out / RESULT / "cluster_analysis.db", query)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    cluster(public("ascend/qwen3_tables"), out := tmp_path_factory.mktemp("qwen"), "--jobs", 2)
    return out


def test_step_times_of_ranks_and_stages(qwen):
    rows = {row["Index"]: row for row in written(qwen, STEPS)}
    assert list(rows) == ["0", "1", "2", "3", "(0, 1)", "(2, 3)"]
    for rank, indexes in enumerate(["000", "100", "010", "110"]):
        with public(f"ascend/qwen3_tables/rank_{rank}_ascend_pt/{OUTPUT}/step_trace_time.csv").open() as file:
            (own,) = csv.DictReader(file)
        del own["Device_id"]
        row = rows[str(rank)]
        assert list(row) == ["Step", "Type", "Index", *list(own)[1:], "DP Index", "PP Index", "TP Index"]
        assert [float(row[key]) for key in own] == list(map(float, own.values()))
        assert row["DP Index"] + row["PP Index"] + row["TP Index"] == indexes
    stage = rows["(2, 3)"]
    assert (stage["Type"], stage["DP Index"]) == ("stage", "NA")
    assert (stage["Computing"], stage["Communication"]) == (rows["3"]["Computing"], rows["2"]["Communication"])


def test_each_call_is_kept_and_added_up_by_group(qwen):
    own = json.loads(public(f"ascend/qwen3_tables/rank_2_ascend_pt/{OUTPUT}/communication.json").read_text())["step13"]
    groups = written(qwen, CALLS).values()
    found = {name: ranks["2"] for group in groups for name, ranks in group["step13"].items() if "2" in ranks}
    calls = {name: call for name, call in (own["p2p"] | own["collective"]).items() if "@" in name}
    assert {name: call for name, call in found.items() if not name.startswith("Total")} == calls
    # All the rank's sends are in one group, so the profiler's own total is that group's.
    total, expected = found[f"Total Op Info@{PIPELINE}"], own["p2p"]["Total Op Info"]
    assert total["Communication Time Info"] == pytest.approx(expected["Communication Time Info"])
    for key in ("Transit Size(MB)", "Transit Time(ms)"):
        hccs = [call["Communication Bandwidth Info"]["HCCS"][key] for call in (total, expected)]
        assert hccs[0] == pytest.approx(hccs[1])


def test_the_matrix_and_the_groups_have_the_jobs_rank_numbers(qwen):
    links = written(qwen, MATRIX)["(0, 2)"]["step13"]
    assert links[f"batchsendrecv-top1@{PIPELINE}"]["2-0"] == {
        "Transport Type": "HCCS",
        "Transit Time(ms)": 0.40092,
        "Transit Size(MB)": 8.388608,
        "Op Name": "hcom_batchSendRecv__128_3_1",
        "Bandwidth(GB/s)": 20.9234,
    }
    assert links[f"Total Op Info@{PIPELINE}"] == links[f"batchsendrecv-total@{PIPELINE}"]
    groups = written(qwen, "communication_group.json")
    assert groups["p2p"] == [[0, 2], [1, 3]]
    row = {"type": "p2p", "rank_set": [0, 2], "group_name": PIPELINE, "group_id": "group_name_19", "pg_name": "pp"}
    assert row in groups["comm_group_parallel_info"]


def test_database_form(tmp_path):
    job, out = copy_of("alexnet_db_level1", tmp_path), tmp_path / "out"
    before = contents(job)
    run("cluster", "-m", "module_statistic", "-d", SAMPLES / "pair/npu", "-o", out)
    modules = result(out, "SELECT * FROM ModuleStatistic")
    cluster(job, out, "-m", "communication_matrix")
    assert "12 links whose ranks are unknown" in cluster(job, out, "--export_type", "text").stderr
    assert contents(job) == before and result(out, "SELECT * FROM ModuleStatistic") == modules

    own = job / f"rank1_ascend_pt/{OUTPUT}/analysis.db"
    ((step, *figures),) = sql(own, "SELECT * FROM StepTraceTime")
    assert result(out, "SELECT * FROM ClusterStepTraceTime")[1:] == [(step, "rank", "1", *figures, 0, 0, 0)]
    calls = result(out, "SELECT hccl_op_name, elapsed_time FROM ClusterCommunicationTime WHERE rank_id = 1")
    assert calls[:-1] == sql(own, "SELECT hccl_op_name, elapse_time FROM CommAnalyzerTime")
    assert result(out, "SELECT rankId, hostName FROM RankDeviceMap NATURAL JOIN HostInfo") == [
        (0, "ubuntu"),
        (1, "ubuntu"),
    ]
    assert result(out, "SELECT type, rank_set FROM CommunicationGroupMapping") == [("collective", "(0,1)")]

    def total(table, where):
        (row,) = result(out, f"SELECT * FROM ClusterCommunication{table} WHERE hccl_op_name LIKE 'Total%' AND {where}")
        return pytest.approx(row[4:])

    assert total("Time", "rank_id = 1") == (0, 98.5901898, 4.0217603, 3.8415368, 3.6583931, 90.7268928, 0.4763, 0.4885)
    packet = "rank_id = 1 AND package_size = 8.404992"
    assert total("Bandwidth", packet) == ("HCCS", 427.596096, 28.7885753, 14.853, 0, 8.404992, 12, 7.9245183)
    assert total("Matrix", "src_rank > dst_rank") == (0, "HCCS", "", 61.210624, 4.0091201, 15.267845)
    assert len(written(out, "CommMatrixSum/cluster_communication_matrix.csv")) == 28


@pytest.mark.parametrize(("mode", "own"), [("communication_time", CALLS), ("communication_matrix", MATRIX)])
def test_a_mode_writes_its_part_in_the_input_folder(tmp_path, mode, own):
    job = copy_of("alexnet_text_level1", tmp_path)
    for _ in range(2):
        run("cluster", "-m", mode, "-d", job)
    assert {path.name for path in (job / RESULT).iterdir()} == {own, STEPS, "communication_group.json"}
    assert list(written(job, own)) == ["(0, 1)"] and "DP Index" not in written(job, STEPS)[0]


@pytest.mark.parametrize("name", ["alexnet_text_level1", "alexnet_db_level1"])
def test_filters(tmp_path, name):
    job = public(f"ascend/{name}")
    assert "no step 7" in cluster(job, tmp_path, "--step_id", 7, status=3).stderr
    assert "no folder of rank 5" in cluster(job, tmp_path, "--rank_list", "0,5", status=3).stderr
    cluster(job, tmp_path, "--rank_list", 1, "--step_id", 50)
    if "text" in name:
        assert list(written(tmp_path, CALLS)) == ["(1,)"]
    else:
        assert result(tmp_path, "SELECT DISTINCT step, rank_id FROM ClusterCommunicationTime") == [("step50", 1)]


def test_a_table_that_a_spreadsheet_saved(tmp_path, qwen):
    job = copy_of("qwen3_tables", tmp_path)
    for path in job.rglob("step_trace_time.csv"):
        text = path.read_text().replace(",", ";").replace(".", ",")
        path.write_text(f"\ufeffsep=;\n{text};;;;;;;;;;\n", newline="\r\n")
    cluster(job, tmp_path)
    for row, expected in zip(written(tmp_path, STEPS), written(qwen, STEPS), strict=True):
        for key, text in expected.items():
            assert row[key] == text or float(row[key]) == pytest.approx(float(text), rel=1e-14)


def test_without_communication_there_are_step_times_and_no_stale_files(tmp_path):
    cluster(job := copy_of("alexnet_text_level1", tmp_path), tmp_path)
    for path in job.rglob("communication*.json"):
        path.unlink()
    assert "Level1" in cluster(job, tmp_path).stderr
    assert {path.name for path in (tmp_path / RESULT).iterdir()} == {STEPS, "communication_group.json"}


def test_the_latest_capture_of_a_rank_is_used(tmp_path):
    job = copy_of("alexnet_text_level1", tmp_path)
    later = shutil.copytree(job / "rank0_ascend_pt", job / "a_1_20260102000000000_ascend_pt")
    assert "two captures of rank 0" in cluster(job, tmp_path, status=3).stderr
    (job / "rank0_ascend_pt").rename(job / "b_1_20260101000000000_ascend_pt")
    (later / OUTPUT / "step_trace_time.csv").write_text("Step,Computing,Communication,Free\n51,1,2,3\nEnd\n")
    assert "The latest" in cluster(job, tmp_path).stderr
    assert [(row["Step"], row["Bubble"]) for row in written(tmp_path, STEPS)] == [("51", ""), ("50", "0.0")]


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("communication.json", lambda data: data[:-40], "cut short"),
        ("communication.json", lambda data: data.replace(b'(ms)": 0,', b'(ms)": "x",'), "Expected `float`"),
        ("communication_matrix.json", lambda data: b"[]", "Expected `object`"),
        ("communication_matrix.json", lambda data: data.replace(b'"1-0"', b'"x"'), "not a link"),
        ("step_trace_time.csv", lambda data: data.replace(b"8878.", b"x."), "Computing holds"),
        ("step_trace_time.csv", lambda data: b"", "no column Step"),
        ("../profiler_metadata.json", lambda data: b'{"parallel_group_info": 3}', "parallel_group_info"),
        ("analysis.db", lambda data: data[:9000], "damaged"),
        ("analysis.db", "UPDATE CommAnalyzerTime SET wait_time = 'x'", "text where a number belongs"),
        ("analysis.db", "UPDATE CommAnalyzerMatrix SET src_rank = NULL", "not between two ranks"),
        ("analysis.db", "ALTER TABLE StepTraceTime DROP COLUMN free", "lacks the column free"),
    ],
)
def test_a_damaged_file_is_named_and_nothing_is_written(tmp_path, file, damage, cause):
    job = copy_of("alexnet_db_level1" if file.endswith(".db") else "alexnet_text_level1", tmp_path)
    path = (job / "rank1_ascend_pt" / OUTPUT / file).resolve()
    sql(path, damage) if isinstance(damage, str) else path.write_bytes(damage(path.read_bytes()))
    said = cluster(job, tmp_path, status=3).stderr
    assert str(path) in said and cause in said and not (tmp_path / RESULT).exists()


def test_folders_that_cannot_be_used(tmp_path):
    assert "no Ascend rank folder with analysis.db" in cluster(SAMPLES / "pair/npu", tmp_path, status=3).stderr
    assert "not a folder" in cluster(SAMPLES / "pair/gpu.sqlite", tmp_path, status=3).stderr
    job = copy_of("alexnet_text_level1", tmp_path)
    (job / "rank1_ascend_pt/profiler_info_1.json").unlink()
    assert "rank is unknown" in cluster(job, tmp_path, status=3).stderr
    shutil.rmtree(job / "rank1_ascend_pt")
    (job / "other").symlink_to(public("ascend/alexnet_db_level1/rank1_ascend_pt"))
    assert "only text for rank 0, and only databases for rank 1" in cluster(job, tmp_path, status=3).stderr


def test_the_error_for_each_other_mode_names_the_command_in_the_manual(tmp_path):
    section = (ROOT / "docs/cluster.md").read_text().split("## The other modes")[1].split("\n## ")[0]
    seen = 0
    for theirs, ours in re.findall(r"^\| (`.*`) \| `(.*)` \|$", section, re.MULTILINE):
        for words in map(str.split, re.findall(r"`(.*?)`", theirs)):
            command = ["cluster", *words] if words[0] == "-m" else words
            assert f"`msprof-cli {ours}`" in run(*command, "-d", tmp_path, status=2).stderr
            seen += words[0] == "-m"
    assert seen == 27 - 5


def test_databases_are_joined_without_loading_pandas(tmp_path):
    loaded = imported_by("cluster", "-d", public("ascend/alexnet_db_level1"), "-o", tmp_path)
    assert "sqlite3" in loaded and not any("pandas" in name for name in loaded)
