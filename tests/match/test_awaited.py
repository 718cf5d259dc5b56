"""A late rank that is named from its peers' waits, whether or not it was captured."""

import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from support import public, report, run
from support.hccl import US, hccl_job
from support.match import only_finding


def named(result):
    return [(row["ranks"], row["certain"]) for row in result["tables"]["findings"]]


def waits(result):
    return {row["rank"]: row["wait_ns"] for row in result["tables"]["ranks"]}


@pytest.mark.parametrize(("job", "late"), [("alexnet_db_level1", 6), ("alexnet_text_level1", 5)])
def test_real_jobs_name_a_rank_that_was_not_captured(job, late):
    result = report("match", public(f"ascend/{job}"))
    assert named(result) == [([late], True)]
    assert only_finding(public(f"ascend/{job}")).case == "not_captured"
    # The profiler's own transit is just under 4 ms.
    assert all(3.7e6 < row["transfer_ns"] < 5e6 for row in result["tables"]["ranks"])
    timeline = report("modules", public(f"ascend/{job}"), "--ranks", 1)["tables"]["timeline"]
    assert timeline[0]["peer_wait_ns"] == pytest.approx(waits(result)[1], rel=0.05)


def test_without_sub_tasks_the_profilers_summaries_tell_waiting_from_transfer(tmp_path):
    for job, kept in (("alexnet_text_level1", "*.csv communication.json"), ("alexnet_db_level1", "*.db")):
        output = public(f"ascend/{job}/rank1_ascend_pt/ASCEND_PROFILER_OUTPUT")
        (tmp_path / job).mkdir()
        for file in (file for pattern in kept.split() for file in output.glob(pattern)):
            shutil.copyfile(file, tmp_path / job / file.name)
        for file in (tmp_path / job).glob("ascend_*.db"):
            with closing(sqlite3.connect(file)) as database, database:
                database.execute("UPDATE COMMUNICATION_TASK_INFO SET size = -1, dstRank = 4294967295")
        (step,) = report("modules", tmp_path / job)["tables"]["timeline"]
        assert 0.9 < step["peer_wait_ns"] / step["exposed_comm_ns"] < 0.97


def late(rank):
    return lambda step, own: 8000 * US * (own == rank)


def test_a_peers_number_is_local_to_its_group(tmp_path):
    members = [3, 11, 19, 27, 35]
    recorded = report("match", hccl_job(tmp_path / "a", [11], members, late(27), groups_recorded=True))
    assert named(recorded) == [([27], True)]
    assert waits(recorded) == {11: 4 * 8000 * US}
    assert named(report("match", hccl_job(tmp_path / "b", [3, 19], members, late(27)))) == [([27], True)]
    alone = report("match", hccl_job(tmp_path / "c", [11], members, late(27)))
    assert named(alone) == [([], False)]
    figures = only_finding(tmp_path / "c").figures
    assert (figures["who"].figures["index"], figures["delay_ns"]) == (members.index(27), 8000 * US)


def test_a_neighbour_in_a_ring_may_only_pass_a_delay_on(tmp_path):
    folder = hccl_job(tmp_path, [5, 6], list(range(8)), late(1), ring=True)
    assert named(report("match", folder)) == [([4], False)]
    assert "or for a rank behind" in run("match", folder).stdout


def test_jitter_and_one_late_step_of_many_name_nobody(tmp_path):
    for seed in range(4):
        chance = random.Random(seed)
        delays = {(step, rank): chance.randrange(3000 * US) for step in range(6) for rank in range(8)}
        delays[0, 5] = 12_000 * US
        folder = hccl_job(tmp_path / str(seed), [0, 1], list(range(8)), lambda *key, own=delays: own[key], steps=6)
        assert named(report("match", folder)) == []


def test_replayed_tasks_count_once_on_their_links():
    result = report("match", public("cases/replayed_links/npu"))
    assert {row["transfers"] for row in result["tables"]["links"]} == {30}
    assert named(result) == [([2], True)]


def test_a_gate_does_not_pass_while_a_dump_is_unread():
    folder = public("cases/culprit_dump_cut/dumps")
    assert "could not be read" in run("match", folder, "--fail-on-findings", status=3).stderr
    assert "The files of rank 3 could not be read" in " ".join(run("match", folder).stdout.split())
