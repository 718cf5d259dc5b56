"""`match` finds, numbers and attributes as `modules` does."""

import json
from xml.etree import ElementTree

import pytest

from support import report, run
from support.match import GLOO, findings
from support.scene import Scene
from support.scene_files import kineto, nsys

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


def rank_scene(*, is_late):
    scene = Scene()
    for step in range(6):
        with scene.step(step), scene.module("Model"):
            scene.leaf("Linear", 900 if is_late else 100)
            with scene.module("Sync"):
                scene.op("c10d::allreduce_", ALL_REDUCE, 50 if is_late else 850, kind="comm")
            scene.synchronise()
    return scene


@pytest.mark.parametrize("write", [nsys, kineto])
def test_ranks_in_file_names_are_numbers_not_text(tmp_path, write):
    for rank in range(12):
        write(tmp_path / f"rank{rank}", rank_scene(is_late=rank == 2))
    result = report("match", tmp_path, "--jobs", 1)
    assert findings(result) == [("late_rank", [2])]
    assert "The most, 800 us, is in Linear" in result["tables"]["findings"][0]["details"][0]


def test_module_marks_made_with_record_function_are_read(tmp_path):
    for rank in range(2):
        path = kineto(tmp_path / f"rank{rank}", rank_scene(is_late=False), rank)
        trace = json.loads(path.read_text())
        for event in trace["traceEvents"]:
            if event["cat"] == "python_function":
                event |= {"cat": "user_annotation", "name": event["name"].removeprefix("nn.").removesuffix("_0")}
        path.write_text(json.dumps(trace))
    assert {call["module"] for call in report("match", tmp_path)["tables"]["calls"]} == {"Model/Sync"}


@pytest.mark.parametrize(("options", "status"), [((), 0), (("--fail-on-findings",), 1)])
@pytest.mark.parametrize(("name", "failures"), [("dead_rank", 1), ("healthy", 0)])
def test_a_finding_is_a_failed_test_case_whatever_the_exit_status(tmp_path, name, failures, options, status):
    run("match", GLOO / name, "-o", tmp_path / "x.xml", *options, status=status * failures)
    assert len(ElementTree.parse(tmp_path / "x.xml").findall(".//testcase/failure")) == failures


def test_modules_sends_a_dump_to_match():
    assert "`msprof-cli match` reads those" in run("modules", GLOO / "dead_rank", status=3).stderr
