"""Flight Recorder dumps of hung NCCL jobs: two real ones, and simulated ones with other groups and culprits."""

import json
import random
import shutil

import pytest

from support import public, report
from support.match import certain_ranks, entry, findings, write_recorder
from support.match_nccl import random_hang, write_job


@pytest.mark.parametrize(("name", "kind"), [("gpu_error_1st", "stalled"), ("lock_gil_1st", "never_joined")])
def test_a_real_hang_is_laid_to_the_injected_ranks(name, kind):
    folder = public("nccl_hangs") / name
    injected = json.loads((folder / "truth.json").read_text())["fault"]["ranks"]
    assert findings(report("match", folder, "--jobs", "1")) == [(kind, injected)]


@pytest.mark.parametrize(
    ("lost", "expected"),
    [
        ([9], [("never_joined", [14]), ("missing_rank", [9])]),
        ([9, 14], [("missing_rank", [9, 14])]),
        ([3], [("never_joined", [9, 14])]),
    ],
)
def test_a_real_hang_of_which_some_dumps_are_lost(tmp_path, lost, expected):
    ignore = shutil.ignore_patterns(*(f"_dump_{rank}" for rank in lost))
    shutil.copytree(public("nccl_hangs/lock_gil_1st"), tmp_path / "run", ignore=ignore)
    assert findings(report("match", tmp_path / "run", "--jobs", "1")) == expected


@pytest.mark.parametrize("seed", range(6))
def test_a_simulated_hang_is_laid_to_its_culprits(tmp_path, seed):
    groups, logs, culprits = random_hang(random.Random(seed))
    assert culprits
    for keep in (None, 40):
        folder = write_job(tmp_path / str(keep), groups, logs, keep=keep)
        blamed = [rank for _, ranks in findings(report("match", folder, "--jobs", "1")) for rank in ranks]
        assert sorted(blamed) == sorted(culprits)


def test_two_groups_at_the_same_count_blame_no_other_rank(tmp_path):
    groups, logs, culprits = random_hang(random.Random(525))
    result = report("match", write_job(tmp_path / "run", groups, logs, keep=None), "--jobs", "1")
    assert set() < {*certain_ranks(result)} <= culprits


def test_a_simulated_hang_is_found_in_hccl_dumps_too(tmp_path):
    groups, logs, culprits = random_hang(random.Random(0))
    result = report("match", write_job(tmp_path / "run", groups, logs, keep=40, hccl=True), "--jobs", "1")
    assert {*certain_ranks(result)} == culprits


def test_ring_buffers_that_dropped_different_calls_blame_nobody(tmp_path):
    ranks = {
        rank: [entry("nccl:all_reduce", "0", n, state="completed") for n in range(50 + rank, 60)] for rank in range(4)
    }
    result = report("match", write_recorder(tmp_path, ranks, {"0": range(4)}, first_record=50))
    assert findings(result) == []
    assert result["summary"]["exchanges"] == 9
