import json
import re
import shlex
import shutil
import sqlite3
from contextlib import closing

import pytest

from msprof_cli.simulator.workload import timeline
from support import ROOT, SAMPLES, public, report, run
from support.simulator import assert_reads_as_its_truth, simulate_model

TRAINING = "--mode", "training", "--tp", 2, "--dp", 2, "--pp", 2, "--microbatches", 2, "--steps", 2


def query(path, sql):
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        return database.execute(sql).fetchall()


def columns(path):
    tables = [name for (name,) in query(path, "SELECT name FROM sqlite_master WHERE type = 'table'")]
    return {table: [row[1:3] for row in query(path, f"PRAGMA table_info({table})")] for table in tables}


def content(folder):
    """Every row and note, less the mark, which holds our version."""
    found = {}
    for path in folder.rglob("*.*"):
        if path.suffix == ".json":
            found[path.relative_to(folder)] = path.read_text()
            continue
        for table in columns(path):
            rows = query(path, f"SELECT * FROM {table}")
            found[path.relative_to(folder), table] = [row for row in rows if row[0] != "SIMULATED"]
    return found


def is_marked(found):
    return any("simulated" in warning for warning in found["warnings"])


@pytest.mark.parametrize("chip", ["910B2", "H100"])
@pytest.mark.parametrize(
    "options",
    [TRAINING, ("--model", "mixtral-8x7b", "--layers", 1, "--mode", "decode", "--tp", 1)],
    ids=["dense", "moe"],
)
@pytest.mark.sweep(1)
def test_every_format_reads_as_its_truth(tmp_path, monkeypatch, chip, options):
    monkeypatch.setattr(timeline, "_LAUNCHES_A_RANK", 40)  # So that each file is written in several parts.
    simulate_model(tmp_path / "native", "--chrome", tmp_path / "chrome", *options, chip=chip)
    assert is_marked(assert_reads_as_its_truth(tmp_path / "native"))
    chrome = assert_reads_as_its_truth(tmp_path / "chrome")
    assert chrome["tables"]["ranks"][0]["format"] == ("kineto" if chip == "H100" else "ascend-text")
    assert is_marked(chrome)


def test_gpu_ranks_keep_their_numbers_beyond_one_server(tmp_path):
    simulate_model(tmp_path, "--dp", 5, "--steps", 1, chip="A100")
    assert_reads_as_its_truth(tmp_path)


def test_a_chip_alone_is_enough_and_plain_sql_finds_its_truth(tmp_path):
    run("simulate", "model", "--chip", "910B2", "-o", tmp_path / "new")
    truth = json.loads((tmp_path / "new" / "truth.json").read_text())
    for rank, path in zip(truth["ranks"], sorted(tmp_path.rglob("*.db")), strict=True):
        total = "SELECT sum(endNs - startNs) FROM "
        assert query(path, total + "TASK JOIN COMPUTE_TASK_INFO USING (globalTaskId)") == [(rank["compute_ns"],)]
        assert query(path, total + "COMMUNICATION_OP") == [(rank["comm_ns"],)]


def test_work_starts_after_its_launch_and_a_stream_runs_in_order(tmp_path):
    simulate_model(tmp_path, *TRAINING)
    ends = []
    for path in tmp_path.rglob("*.db"):
        kernels = query(
            path,
            "SELECT TASK.startNs, TASK.endNs, CANN_API.endNs FROM TASK JOIN COMPUTE_TASK_INFO USING (globalTaskId) "
            "LEFT JOIN CANN_API USING (connectionId) ORDER BY 1",
        )
        assert all(launched < start < end for start, end, launched in kernels)
        assert all(kernels[at - 1][1] <= kernels[at][0] for at in range(1, len(kernels)))
        ends += query(path, "SELECT value, endNs FROM COMMUNICATION_OP JOIN STRING_IDS ON id = groupName")
    # Each group has two ranks, and they leave a call together.
    assert len(set(ends)) * 2 == len(ends) > 0


def test_idle_time_and_overlap_arise_from_the_schedule(tmp_path):
    def step(name, *options):
        simulate_model(tmp_path / name, "--tp", 1, *options)
        found = report("modules", tmp_path / name, "--jobs", 1)["tables"]
        return found["timeline"][1], found["ranks"][0]["comm_ns"] / 3

    small, _ = step("small", "--mode", "decode")
    large, comm_ns = step("large", "--mode", "training", "--batch", 16, "--dp", 2)
    assert small["idle_ns"] > 0.5 * small["wall_ns"]
    assert large["idle_ns"] < 0.1 * large["wall_ns"]
    assert 0 < large["exposed_comm_ns"] < 0.8 * comm_ns


def test_tables_and_columns_are_those_of_a_real_database(tmp_path):
    real = columns(next(public("ascend/alexnet_db_level1/rank1_ascend_pt").rglob("*.db")))
    simulate_model(tmp_path)
    ours = columns(next(tmp_path.rglob("*.db")))
    del ours["MSTX_EVENTS"]  # No public capture has one.
    assert ours == {table: real[table] for table in ours}


def test_nsys_columns_are_in_real_exports(tmp_path):
    real = [columns(path) for path in public("nsys").rglob("*.sqlite")]
    simulate_model(tmp_path, chip="A100")
    for table, ours in columns(tmp_path / "gpu.sqlite").items():
        assert {name for name, _ in ours} <= {name for export in real for name, _ in export.get(table, [])}, table


def test_the_seed_decides_the_content(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        simulate_model(tmp_path / name, "--seed", seed)
    assert content(tmp_path / "a") == content(tmp_path / "b") != content(tmp_path / "c")


def test_a_slow_module_is_slower_by_its_factor_and_alone(tmp_path):
    healthy, slow = (
        simulate_model(tmp_path / str(len(options)), "--tp", 1, *options)["ranks"][0]["self_ns"]
        for options in ((), ("--slow-module", "llamamlp=3x"))
    )
    assert slow == pytest.approx(
        {path: ns * (3 if "LlamaMLP" in path else 1) for path, ns in healthy.items()}, rel=1e-3
    )


def test_match_blames_a_late_rank_and_no_healthy_one(tmp_path):
    simulate_model(tmp_path / "late", "--tp", 4, "--late-rank", "2=30ms")
    simulate_model(tmp_path / "healthy", *TRAINING)
    assert report("match", tmp_path / "late")["tables"]["findings"][0]["ranks"] == [2]
    assert report("match", tmp_path / "healthy")["tables"]["findings"] == []


def test_a_slow_link_slows_its_own_group(tmp_path):
    ranks = simulate_model(tmp_path, "--dp", 2, "--slow-link", "2-3=4")["ranks"]
    transfer = [rank["comm_ns"] - rank["wait_ns"] for rank in ranks]
    assert transfer[0] == transfer[1]
    assert 3 < transfer[2] / transfer[0] < 4


def test_calibrate_finds_what_was_planted(tmp_path):
    planted = "--slow-module", "SiluAndMul=30", "--ai-cpu", "RotaryEmbedding"
    run(
        "simulate", "model", "--chip", "910B2", "--baseline", "A100", "--layers", 2, "--tp", 1, *planted, "-o", tmp_path
    )
    for pair in ((tmp_path / "baseline", tmp_path / "candidate"), (SAMPLES / "demo/gpu", SAMPLES / "demo/npu")):
        found = report("calibrate", "--jobs", 1, "--baseline", *pair)
        assert found["tables"]["modules"][0]["candidate_path"].endswith("/SiluAndMul")
        assert is_marked(found)
        (fallback,) = (row for row in found["tables"]["findings"] if row["kind"] == "ai_cpu")
        assert fallback["path"].endswith("/RotaryEmbedding")


def test_the_documented_command_makes_the_demo_pair(tmp_path):
    text = (ROOT / "docs" / "simulate.md").read_text().replace("\\\n", " ")
    (command,) = re.findall(r"^msprof-cli (simulate model .*) -o samples/demo --overwrite$", text, re.MULTILINE)
    shutil.copytree(SAMPLES / "demo", tmp_path, dirs_exist_ok=True)
    (tmp_path / "gpu" / "gpu.sqlite").write_text("stale")
    run(*shlex.split(command), "-o", tmp_path, "--overwrite")
    for side in ("gpu", "npu"):
        assert content(tmp_path / side) == content(SAMPLES / "demo" / side)


def test_a_folder_is_replaced_only_when_asked_and_only_our_files_go(tmp_path):
    simulate_model(tmp_path, "--tp", 4)
    (tmp_path / "notes.txt").write_text("mine")
    assert "--overwrite" in run("simulate", "model", "--chip", "A100", "-o", tmp_path, status=2).stderr
    run("simulate", "model", "--chip", "910B2", "--slow-module", "Nothing", "-o", tmp_path, "--overwrite", status=2)
    assert len(list(tmp_path.rglob("*.db"))) == 4
    simulate_model(tmp_path, "--overwrite", chip="A100")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gpu.sqlite", "notes.txt", "truth.json"]


def test_a_real_profile_is_never_replaced(tmp_path):
    (tmp_path / "gpu.sqlite").write_text("real")
    run("simulate", "model", "--chip", "A100", "-o", tmp_path, "--overwrite", status=2)
    assert (tmp_path / "gpu.sqlite").read_text() == "real"
