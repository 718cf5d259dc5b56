"""A run against a reference run."""

import json
import shutil

import pytest

from support import report, run
from support.match import GLOO, findings

HEALTHY = GLOO / "healthy/msprobe"


def altered(folder, step, rank, name, factor):
    """A copy in which the first input of one record is larger."""
    shutil.copytree(HEALTHY, folder / "run")
    file = folder / f"run/step{step}/rank{rank}/dump.json"
    content = json.loads(file.read_text())
    for figure in ("Max", "Min", "Mean", "Norm"):
        content["data"][name]["input_args"][0][figure] *= factor
    file.write_text(json.dumps(content))
    return folder / "run"


def test_a_run_against_itself_has_index_0_throughout():
    result = report("match", HEALTHY, "--baseline", HEALTHY)
    assert {row["precision_index"] for row in result["tables"]["calls"]} == {0}
    assert {row["partner_precision_index"] for row in result["tables"]["calls"]} == {0}
    assert findings(result) == result["warnings"] == []


@pytest.mark.parametrize(
    ("step", "rank", "call"),
    [(0, 1, "all_reduce.1"), (1, 2, "all_reduce.0"), (1, 0, "send.0"), (0, 0, "broadcast.0"), (1, 3, "gather.0")],
)
def test_one_altered_input_is_traced_to_its_rank_and_call(tmp_path, step, rank, call):
    name = f"Distributed.{call}.forward"
    result = report("match", altered(tmp_path, step, rank, name, 1.25), "--baseline", HEALTHY)
    assert findings(result) == [("divergence", [rank])]
    assert (result["tables"]["findings"][0]["step"], result["tables"]["findings"][0]["call"]) == (step, name)
    differing = [row for row in result["tables"]["calls"] if row["precision_index"]]
    assert [(row["rank"], row["name"], row["precision_index"]) for row in differing] == [
        (rank, name, pytest.approx(1 - 1 / 1.25))
    ]


def test_the_tolerance_decides(tmp_path):
    arguments = "match", altered(tmp_path, 0, 1, "Distributed.all_reduce.1.forward", 1.005), "--baseline", HEALTHY
    assert findings(report(*arguments)) == []
    assert findings(report(*arguments, "--tolerance", "0.001")) == [("divergence", [1])]
    run(*arguments, "--tolerance", "2", status=2)


def test_a_baseline_that_cannot_be_compared_exits_3(tmp_path):
    assert "no msprobe dump" in run("match", HEALTHY, "--baseline", GLOO / "healthy/fr_json", status=3).stderr
    assert "no msprobe dump" in run("match", GLOO / "healthy/fr_json", "--baseline", HEALTHY, status=3).stderr
    shutil.copytree(HEALTHY / "step0", tmp_path / "step9")
    assert "no record in common" in run("match", HEALTHY, "--baseline", tmp_path, status=3).stderr
