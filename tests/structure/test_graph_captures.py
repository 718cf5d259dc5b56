"""Replays on NVIDIA GPUs. No public capture has one with its capture, so these follow the producers' source."""

import sqlite3

import msprof_cli
from support import report
from support.graphs import LAYERS, capture, replay, written
from support.scene import Scene
from support.scene_files import nsys


def test_a_replay_takes_the_smallest_capture_in_the_same_trace_that_holds_its_batch(tmp_path):
    steps = [*replay(1000, "step[DECODE bs=3]"), *replay(1100, "step[DECODE bs=9]"), *replay(1200, "step[DECODE bs=9]")]
    path = written(tmp_path / "a.json", [*capture(100, 16), *capture(200, 4), *steps])
    found = msprof_cli.kernels(path)
    assert found["path"].tolist() == ["Model/Linear", "Model/Norm"] * 3
    assert found["op"].tolist() == ["aten::mm", "aten::rms_norm"] * 3
    assert found["shapes"].tolist() == ["4,64"] * 2 + ["16,64"] * 4
    tables = report("modules", path)["tables"]
    assert {row["calls"] for row in tables["modules"] + tables["ops"]} == {3}


def test_shapes_are_withheld_where_the_batch_is_not_known(tmp_path):
    written(tmp_path / "a.json", replay(1000, "run"))
    for size in (4, 16):
        written(tmp_path / f"capture_traces/bs_{size}.json", capture(100, size))
    found = msprof_cli.kernels(tmp_path)
    assert (found["path"].tolist(), found["shapes"].tolist()) == (["Model/Linear", "Model/Norm"], [None, None])


def test_a_replay_of_another_graph_takes_nothing_from_the_capture(tmp_path):
    other = replay(1000, "step[DECODE bs=3]", ["rms_norm_kernel", "nvjet_tst_64"])
    result = report("modules", written(tmp_path / "a.json", [*capture(100, 4), *other]))
    assert result["summary"]["module_share"] == 0
    assert "graphs_not_captured" in [notice["code"] for notice in result["notices"]]


def test_a_damaged_capture_costs_only_the_modules(tmp_path):
    written(tmp_path / "a.json", replay(1000, "step[DECODE bs=3]"))
    path = written(tmp_path / "capture_traces/bs_4.json", capture(100, 4))
    path.write_text(path.read_text()[:200])
    result = report("modules", tmp_path)
    assert result["summary"]["device_ns"] == 16_000
    assert "bs_4.json was left out" in result["warnings"][0]


def test_nsys_follows_a_node_back_through_its_clones(tmp_path):
    scene, made = Scene(), []
    with scene.module("Model"):
        for module, _, _ in LAYERS:
            with scene.module(module):
                made.append(scene.now)
    for step in range(2):
        with scene.step(step):
            first, second = (scene.launch(kernel, 8, graph=True) for _, _, kernel in LAYERS)
            second.correlation = first.correlation
    path = nsys(tmp_path / "a", scene)
    with sqlite3.connect(path) as database:
        (thread,) = database.execute("SELECT globalTid FROM NVTX_EVENTS LIMIT 1").fetchone()
        database.executescript(
            """
            ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL ADD graphNodeId;
            UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET graphNodeId = 20 + (rowid + 1) % 2;
            CREATE TABLE CUDA_GRAPH_NODE_EVENTS (start, globalTid, graphNodeId, originalGraphNodeId);
            """
        )
        for n, time in enumerate(made):
            rows = [(time, thread, 10 + n, None), (made[-1] + 9000, thread, 20 + n, 10 + n)]
            database.executemany("INSERT INTO CUDA_GRAPH_NODE_EVENTS VALUES (?, ?, ?, ?)", rows)
    database.close()
    rows = report("modules", path)["tables"]["module_steps"]
    assert [(row["path"], row["calls"], row["compute_ns"]) for row in rows] == [
        ("Model", [1, 1], [0, 0]),
        ("Model/Linear", [1, 1], [8000, 8000]),
        ("Model/Norm", [1, 1], [8000, 8000]),
    ]
