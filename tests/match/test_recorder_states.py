"""NCCL entries whose state is not what happened: calls that an abort ended, and the items of a batch."""

import pytest

from support import report
from support.match import certain_ranks, entry, findings, only_finding, write_recorder

WORLD = {"0": range(4)}


def matched(folder, ranks, first_record=0):
    return report("match", write_recorder(folder, ranks, WORLD, first_record), "--jobs", "1")


def completed(sequence, issued_s, found_s, *, retired=True):
    times = {
        "time_created_ns": issued_s * 10**9,
        "time_discovered_completed_ns": found_s * 10**9,
        "timeout_ms": 600_000,
    }
    return entry("nccl:all_reduce", "0", sequence, state="completed", retired=retired) | times


START = [completed(n, n, n) for n in (1, 2, 3)]
TIMED_OUT, WAITING = [completed(4, 10, 615)], [entry("nccl:all_reduce", "0", 4)]


@pytest.mark.parametrize(
    "ends",
    [
        (TIMED_OUT, TIMED_OUT, TIMED_OUT),
        (TIMED_OUT, WAITING, WAITING),
        ([completed(4, 300, 615)], TIMED_OUT, WAITING),
        ([*TIMED_OUT, completed(5, 200, 615)], WAITING, WAITING),
    ],
    ids=["all_aborted", "one_aborted", "aborted_before_its_own_timeout", "queued_behind_the_abort"],
)
def test_a_call_that_an_abort_ended_is_not_finished(tmp_path, ends):
    result = matched(tmp_path, {2: START} | {rank: START + end for rank, end in zip((0, 1, 3), ends, strict=True)})
    assert findings(result) == [("never_joined", [2])]
    due = only_finding(tmp_path).figures["due"].figures
    assert (due["api"], due["sequence"]) == ("all_reduce", 4)


def test_an_abort_of_all_members_is_a_hang_with_no_culprit(tmp_path):
    result = matched(tmp_path, dict.fromkeys(range(4), START + TIMED_OUT))
    assert (findings(result), certain_ranks(result)) == ([("hang", [0, 1, 2, 3])], [])


@pytest.mark.parametrize(
    "log",
    [[*START, *TIMED_OUT, completed(5, 700, 701)], [completed(n, n, 900, retired=False) for n in range(1, 6)]],
    ids=["the_rank_went_on", "no_watchdog"],
)
def test_an_end_that_was_only_found_late_is_no_abort(tmp_path, log):
    assert findings(matched(tmp_path, dict.fromkeys(range(4), log))) == []


def uneven(item, end, state="completed"):
    items = [entry(f"nccl:{item}", "0", 4, shape=(rows, 8)) for rows in range(1, 5)]
    return [*items, entry(f"nccl:{end}", "0", 4, state=state) | {"input_sizes": [], "input_dtypes": []}]


GATHER = uneven("_broadcast_oop", "ALLGATHER_coalesced")


@pytest.mark.parametrize("batch", [GATHER, uneven("_reduce_oop", "REDUCE_SCATTER_coalesced"), GATHER[:-1]])
def test_an_uneven_collective_is_healthy(tmp_path, batch):
    later = [completed(5, 9, 9)]
    assert findings(matched(tmp_path, dict.fromkeys(range(4), START + batch + later))) == []


def test_ring_buffers_that_begin_inside_a_batch_blame_nobody(tmp_path):
    assert findings(matched(tmp_path, {rank: GATHER[rank // 3 * 2 :] for rank in range(4)}, first_record=50)) == []


def test_a_hang_in_an_uneven_collective_is_found(tmp_path):
    hung = START + uneven("_broadcast_oop", "ALLGATHER_coalesced", "scheduled")
    assert findings(matched(tmp_path, {0: hung, 1: START, 2: hung, 3: hung})) == [("never_joined", [1])]
