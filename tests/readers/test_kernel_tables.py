"""Ascend kernel tables, as the profiler writes them and as spreadsheets save them again."""

import csv
import io
import re
import shutil

import pytest

from support import public, report, run
from support.scene import repeated
from support.scene_files import kernel_table


def forward(scene):
    scene.op("aten::mm", "MatMulV2", 1234.567)
    scene.op("c10d::allreduce_", "hcom_allReduce__123_0_1", 9.25, kind="comm")


@pytest.fixture
def path(tmp_path):
    return kernel_table(tmp_path / "kernel_details", repeated(forward))


def rewritten(text, separator=",", cell=str):
    saved = io.StringIO()
    csv.writer(saved, delimiter=separator).writerows(map(cell, row) for row in csv.reader(io.StringIO(text)))
    return saved.getvalue()


def test_a_table_alone_gives_kernels_and_steps(path):
    steps = report("modules", path)["tables"]["timeline"]
    assert [(row["step"], row["compute_ns"], row["exposed_comm_ns"]) for row in steps] == [
        (step, 1_234_567, 9250) for step in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: rewritten(text, "\t", str.strip),
        lambda text: rewritten(text, ";", lambda cell: re.sub(r"(?<=\d)\.(?=\d)", ",", cell)),
        lambda text: text.replace("1234.567", '"1,234.567"'),
        lambda text: text.partition("\n")[0].upper() + "\n" + text.partition("\n")[2],
        lambda text: "Run 7, before the fix\n\n" + text.replace("\n", "\n,,,,,,,\n\n"),
        lambda text: text.replace("\n", ",a note\n", 2),
    ],
    ids=["windows", "tabs", "decimal commas", "thousands", "capitals", "title and empty rows", "ragged rows"],
)
@pytest.mark.sweep(3)
def test_a_table_saved_again_gives_the_same_result(path, saved):
    clean = report("modules", path)
    path.write_bytes(saved(path.read_text()).encode())
    assert report("modules", path) == clean


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (lambda text: re.sub(r"\d{16}\.\d+\t", "1.78E+15", text), "scientific notation"),
        (lambda text: text.replace("Duration(us)", "Length"), "no column Duration(us)"),
        (lambda text: text[:-50], "cut short"),
        (lambda text: text.replace('"', "").replace("MatMulV2", '"MatMulV2', 1), "never closed"),
    ],
)
def test_a_table_that_has_lost_something_is_refused(path, saved, cause):
    path.write_text(saved(path.read_text()))
    assert cause in run("modules", path, status=3).stderr


def test_start_times_cut_to_fifteen_digits_are_not_taken_in_silence(path):
    path.write_text(re.sub(r"(\d{15})\d\.\d+\t", r"\g<1>0", path.read_text()))
    assert "rounded" in report("modules", path)["warnings"][0]


def test_a_database_is_preferred_to_the_text_beside_it(tmp_path):
    for form in ("db", "text"):
        source = public(f"ascend/alexnet_{form}_level1/rank0_ascend_pt")
        shutil.copytree(source, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    assert [row["format"] for row in report("modules", tmp_path)["tables"]["ranks"]] == ["ascend-db"]
