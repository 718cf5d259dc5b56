"""`msprof_cli.kernels`, against the files themselves and against what a scene was built from."""

import csv
import gzip
import json
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

import msprof_cli
from msprof_cli.schema import declared
from support import SAMPLES, public, run
from support.declared import fits
from support.scene import flat, repeated
from support.scene_files import WRITERS, altered, nsys


def training(scene):
    with scene.module("Model"):
        scene.leaf("Linear", 5, backward=7)
        scene.op("c10d::allreduce_", "hcom_allReduce_", 20, kind="comm")
    scene.launch("Memcpy", 1, kind="copy")


@pytest.mark.parametrize("write", WRITERS)
def test_each_piece_of_work_is_one_row_in_its_module_and_step(tmp_path, write):
    scene = repeated(training)
    rows = msprof_cli.kernels(write(tmp_path / "run", scene))
    kinds = {"comm": "communication"}
    expected = [(work.start, work.end - work.start, kinds.get(work.kind, work.kind)) for work in scene.work]
    assert list(rows[["start_ns", "duration_ns", "kind"]].itertuples(index=False, name=None)) == expected
    assert rows["step"].tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert rows["op"].tolist()[:4] == ["aten::linear", "c10d::allreduce_", None, "aten::mm"]
    assert rows.groupby(["phase", "path"])["duration_ns"].sum().to_dict() == scene.truth


def test_the_options_of_modules_apply():
    rows = msprof_cli.kernels(SAMPLES / "pair/npu", ranks=[1], steps="2-3", depth=1, jobs=1)
    assert (set(rows["rank"]), set(rows["step"])) == ({1}, {2, 3})
    assert set(rows["path"]) == {"Qwen3ForCausalLM", "(no module)"}


def test_the_columns_are_as_declared():
    rows, fields = msprof_cli.kernels(SAMPLES / "pair/gpu.sqlite"), declared("kernels", "work").fields
    assert list(rows) == list(fields)
    assert all(
        fits(value, fields[name]) for row in json.loads(rows.to_json(orient="records")) for name, value in row.items()
    )


def test_a_real_nsys_export_gives_the_streams_that_sql_does():
    path = public("nsys/emitnvtx_nccl_before.sqlite")
    with closing(sqlite3.connect(f"file:{path}?mode=ro&immutable=1", uri=True)) as database:
        expected = Counter(database.execute("SELECT start, end - start, streamId FROM CUPTI_ACTIVITY_KIND_KERNEL"))
    rows = msprof_cli.kernels(path).query("kind != 'copy'")
    assert Counter(rows[["start_ns", "duration_ns", "stream"]].itertuples(index=False, name=None)) == expected


def test_a_real_kineto_trace_gives_the_shapes_of_the_op_with_the_kernels_external_id():
    path = public("kineto/qwen_h100.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    ops = {event["args"]["External id"]: event for event in events if event.get("cat") == "cpu_op"}
    expected = Counter()
    for kernel in (event for event in events if event.get("cat") == "kernel"):
        op = ops.get(kernel["args"].get("External id"))
        if op and op["name"] in ("aten::mm", "aten::addmm"):
            shapes = ";".join(",".join(map(str, sides)) for sides in op["args"]["Input Dims"])
            expected[kernel["name"], kernel["args"]["stream"], shapes] += 1
    rows = msprof_cli.kernels(path).query("category == 'matmul' and op == 'aten::linear'")
    assert expected and Counter(rows[["name", "stream", "shapes"]].itertuples(index=False, name=None)) == expected


def test_a_real_kernel_table_gives_its_own_shapes_and_types_and_the_warnings():
    folder = public("ascend/qwen3_tables")
    with (folder / "rank_2_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv").open() as file:
        listed = [row for row in csv.DictReader(file) if row["Input Data Types"].startswith("INT64")]
    rows = msprof_cli.kernels(folder)
    found = rows.query("rank == 2 and dtype == 'int64'")
    assert listed and Counter(found["name"]) == Counter(row["Name"] for row in listed)
    assert {row["Input Shapes"].strip('"') for row in listed} - {"", ";"} <= set(found["shapes"])
    assert any("ranks 1, 3" in warning for warning in rows.attrs["warnings"])


def test_ascends_two_exports_of_one_capture_agree():
    """At Level0 the kernels have no shapes, and the database keeps those of the ops in the wrong column."""
    level0, level1 = (msprof_cli.kernels(public(f"ascend/alexnet_db_level{n}"), ranks=[0]) for n in (0, 1))
    assert "32,9216;4096,9216;4096" in set(level1["shapes"])
    assert level0["stream"][level0["kind"] == "compute"].notna().all()
    assert any(shapes.startswith("4096;32,9216;9216,4096") for shapes in level0["shapes"].dropna())


def test_nsys_gives_the_ids_of_graphs_and_the_sizes_in_op_labels(tmp_path):
    script = """
        ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL ADD graphNodeId;
        UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET graphNodeId = (5 << 32) + 1 WHERE rowid = 2;
        UPDATE NVTX_EVENTS SET text = text || ', sizes = [[4, 8], [[2], [3]], []], input_op_ids = [(5,0)]'
            WHERE text LIKE 'aten::%'
    """
    rows = msprof_cli.kernels(altered(nsys(tmp_path / "run", flat(2, Linear=5)), script))
    assert rows["node_id"].fillna(-1).tolist() == [-1, (5 << 32) + 1]
    assert set(rows["shapes"]) == {"4,8;2|3;"}


def test_a_stored_baseline_is_refused(tmp_path):
    run("modules", SAMPLES / "pair/npu", "-o", tmp_path / "baseline.json")
    with pytest.raises(msprof_cli.InputError, match="keeps no single kernels"):
        msprof_cli.kernels(tmp_path / "baseline.json")
