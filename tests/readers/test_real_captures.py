"""Public captures, against totals that were worked out by other means and against the vendor's own summaries."""

import csv
import hashlib
from collections import Counter
from functools import cache

import pytest

from support import public, report, run


def table(path, separator="\t"):
    with path.open() as file:
        return list(csv.DictReader(file, delimiter=separator))


TOTALS = table(public("expected_totals.tsv"))
WITH_WORK = [row for row in TOTALS if int(row["kernels"])]


@cache
def modules(name):
    return report("modules", public(name))["tables"]


@pytest.mark.parametrize("expected", WITH_WORK, ids=lambda row: row["file"])
@pytest.mark.sweep(8)
def test_totals_are_exact_and_every_table_adds_up_to_them(expected):
    tables, kernels = modules(expected["file"]), int(expected["kernels"])
    assert sum(rank["kernels"] for rank in tables["ranks"]) == kernels
    time = sum(rank["compute_ns"] + rank["comm_ns"] for rank in tables["ranks"])
    assert abs(time - int(expected["kernel_ns"])) <= (kernels if ".json" in expected["file"] else 0)
    time += sum(rank["copy_ns"] for rank in tables["ranks"])
    assert sum(row["self_ns"] for row in tables["modules"]) == time
    for name in ("ops", "kernels", "categories"):
        assert sum(row["total_ns"] for row in tables[name]) == time
    for step in tables["timeline"]:
        parts = [step[f"{part}_ns"] for part in ("compute", "exposed_comm", "exposed_copy", "idle")]
        assert sum(parts) == step["wall_ns"] and min(parts) >= 0
        gaps = [row for row in tables["gaps"] if (row["rank"], row["step"]) == (step["rank"], step["step"])]
        assert sum(row["idle_ns"] for row in gaps) == step["idle_ns"]


@pytest.mark.parametrize("name", [row["file"] for row in TOTALS if row not in WITH_WORK])
def test_a_capture_with_no_kernels_is_refused(name):
    assert name in run("modules", public(name), status=3).stderr


@pytest.mark.parametrize("expected", table(public("expected_modules.tsv")), ids=lambda row: row["path"][-40:])
def test_module_times(expected):
    rows = modules(expected["file"])["modules"]
    (row,) = [row for row in rows if (row["phase"], row["path"]) == ("forward", expected["path"])]
    slack = row["kernels"] if ".json" in expected["file"] else 0
    assert abs(row["compute_ns"] - int(expected["forward_self_compute_ns"])) <= slack


@pytest.mark.parametrize(
    "summary",
    [path for path in public("ascend").rglob("step_trace_time.csv") if path.with_name("kernel_details.csv").exists()],
    ids=lambda path: "/".join(path.parts[-4:-2]),
)
def test_the_split_of_each_step_agrees_with_the_vendor(summary):
    ours = {row["step"]: row for row in report("modules", summary.parents[1])["tables"]["timeline"]}
    for theirs in table(summary, ","):
        step = ours[int(theirs["Step"])]
        assert step["compute_ns"] == pytest.approx(float(theirs["Computing"]) * 1000, rel=1e-3)
        assert step["exposed_comm_ns"] == pytest.approx(float(theirs["Communication(Not Overlapped)"]) * 1000, rel=1e-3)


@pytest.mark.slow
def test_nearly_all_pytorch_kernel_time_has_a_category():
    time = Counter()
    for name in (row["file"] for row in WITH_WORK if not row["file"].startswith(("nsys/mpi", "nsys/2021"))):
        for row in modules(name)["kernels"]:
            time[row["category"]] += row["total_ns"] * (row["kind"] != "copy" and row["category"] != "graph replay")
    assert time["other"] / time.total() < 0.01


def test_reading_changes_nothing_and_leaves_nothing_behind():
    def state():
        files = public("ascend").glob("alexnet_db_*/**/*")
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in files if path.is_file()}

    before = state()
    for folder in public("ascend").glob("alexnet_db_*"):
        run("modules", folder)
    assert state() == before


def test_unlinked_backward_borrows_the_main_threads_range_and_says_so():
    found = report("modules", public("nsys/cs336_fwdbwd_2025.sqlite"))
    backward = [row for row in found["tables"]["modules"] if row["phase"] == "backward" and row["self_ns"]]
    assert backward and all("backward" in row["path"].lower() for row in backward)
    assert any("open on the main thread" in warning for warning in found["warnings"])


def test_a_capture_without_marks_gives_ops_and_kernels_and_says_how_to_get_modules():
    found = report("modules", public("kineto/resnet50_v100_2021.json.gz"))
    assert any("with_stack=True" in warning for warning in found["warnings"])
    assert "aten::conv2d" in {row["op"] for row in found["tables"]["ops"]}
