"""torch_npu's Flight Recorder dumps, written as its source lays them out."""

import pytest

from support import report
from support.match import certain_ranks, findings, hccl_entry, only_finding, write_recorder

BATCH = "_batch_isend_irecv"
HUNG = {"state": "scheduled"}


def matched(folder, ranks, first_record=0):
    write_recorder(folder, ranks, {"group_name_0": range(len(ranks))}, first_record)
    (folder / "trace_0_py_traceback").write_text("stacks\n")
    return report("match", folder, "--jobs", "1")


def pipeline(*, batched=False, stages=4):
    """Three steps, in which the inner stages have two messages and the outer ones have one."""
    logs = {}
    for rank in range(stages):
        count, logs[rank] = 0, []
        for _ in range(3):
            for function in ["recv"] * (rank > 0) + ["send"] * (rank < stages - 1):
                count += batched
                looks = {"p2p": not batched, "line": 20, "shape": (rank + (function == "send"), 16)}
                logs[rank].append(hccl_entry(BATCH if batched else function, 0, count, **looks))
            count += 1
            logs[rank].append(hccl_entry("all_reduce", 0, count))
    return logs


def then(log, function, **looks):
    p2p = function in ("send", "recv")
    return [*log, hccl_entry(function, 0, log[-1]["collective_seq_id"] + (not p2p), p2p=p2p, **HUNG, **looks)]


def without_frames(logs):
    return {rank: [one | {"frames": None} for one in log] for rank, log in logs.items()}


@pytest.mark.parametrize("batched", [False, True])
def test_a_healthy_pipeline_has_no_finding(tmp_path, batched):
    logs = pipeline(batched=batched)
    result = matched(tmp_path / "whole", logs)
    assert (findings(result), result["summary"]["exchanges"], result["warnings"]) == ([], 3, [])
    assert findings(matched(tmp_path / "json", without_frames(logs))) == []
    assert findings(matched(tmp_path / "ring", {rank: log[-4:] for rank, log in logs.items()}, 50)) == []


def test_messages_are_paired_in_a_group_of_two(tmp_path):
    assert matched(tmp_path, pipeline(stages=2))["summary"]["exchanges"] == 6


@pytest.mark.parametrize("batched", [False, True])
def test_the_op_is_read_from_the_stack(tmp_path, batched):
    logs = {
        rank: then(log, "broadcast" if rank == 2 else "all_reduce") for rank, log in pipeline(batched=batched).items()
    }
    result = matched(tmp_path, logs)
    assert findings(result) == [("op_mismatch", [2])]
    call = only_finding(tmp_path).figures["call"].figures
    assert (call["api"], call["sequence"]) == ("broadcast", 4)


def test_later_releases_name_their_entries(tmp_path):
    names = {BATCH: "hccl:UNKNOWN", "all_reduce": "hccl:all_reduce"}
    logs = {rank: log if rank == 1 else then(log, "all_reduce") for rank, log in pipeline(batched=True).items()}
    for one in (one for log in logs.values() for one in log):
        one["profiling_name"] = names[one.pop("frames")[0]["name"]]
    assert certain_ranks(matched(tmp_path, logs)) == [1]


@pytest.mark.parametrize("function", [None, "all_to_all_single", "_all_gather_into_tensor_uneven"])
def test_shapes_are_not_compared_where_they_may_differ(tmp_path, function):
    assert findings(matched(tmp_path, {rank: [hccl_entry(function, 0, 1, shape=(rank,))] for rank in range(3)})) == []


def test_another_shape_is_found(tmp_path):
    logs = {rank: [hccl_entry("all_reduce", 0, 1, shape=(8 + (rank == 1),))] for rank in range(3)}
    assert findings(matched(tmp_path, logs)) == [("shape_mismatch", [1])]


@pytest.mark.parametrize("function", ["recv", BATCH])
@pytest.mark.parametrize("first", ["recv", "all_reduce"])
def test_stages_that_wait_in_messages_are_not_blamed(tmp_path, function, first):
    logs = pipeline(batched=function == BATCH)
    logs |= {0: then(logs[0], first), 1: then(logs[1], function), 3: then(logs[3], function)}
    result = matched(tmp_path, logs)
    assert (findings(result), certain_ranks(result)) == ([("never_joined", [2])], [2])


@pytest.mark.parametrize("waiting", [(0, 1, 2, 3), (0, 1)])
def test_a_wait_for_an_unknown_peer_is_uncertain_unless_one_rank_is_left(tmp_path, waiting):
    result = matched(
        tmp_path, {rank: then(log, "recv") if rank in waiting else log for rank, log in pipeline().items()}
    )
    assert (len(findings(result)), certain_ranks(result)) == (1, [])


def test_numbers_that_batches_may_have_shifted_give_no_certain_blame(tmp_path):
    logs = {rank: then(log, "all_reduce") for rank, log in pipeline(batched=True).items()}
    ring = {rank: log[-4:] for rank, log in logs.items()}
    for result in (matched(tmp_path / "json", without_frames(logs)), matched(tmp_path / "ring", ring, 50)):
        assert (len(findings(result)), certain_ranks(result)) == (1, [])
