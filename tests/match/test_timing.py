"""Late ranks and slow links, in simulated profiles and in real captures that have neither."""

import json
import random
import sqlite3
from contextlib import closing

import pytest

from support import SAMPLES, public, report, run
from support.match import findings

NCCL = "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
VLLM = "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 4>(vllm::RankData*, vllm::RankSignals)"


def simulated(folder, options):
    run("simulate", "model", "--chip", "910B3", "--layers", "2", "--steps", "4", *options.split(), "-o", folder)
    return report("match", folder)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--tp 4 --noise 0.1", []),
        ("--tp 2 --pp 2 --microbatches 2 --mode training", []),
        ("--tp 4 --late-rank 2", [("late_rank", [2])]),
        ("--tp 2 --dp 2 --mode training --late-rank 3", [("late_rank", [3])]),
        ("--tp 4 --slow-link 1-2", [("slow_link", [1, 2])]),
        ("--tp 2 --dp 2 --mode training --slow-link 1-3 --late-rank 0", [("late_rank", [0]), ("slow_link", [1, 3])]),
    ],
)
@pytest.mark.sweep(3)
def test_simulated_ascend_databases(tmp_path, options, expected):
    result = simulated(tmp_path / "job", options)
    assert findings(result) == expected
    assert result["summary"]["unmatched"] == 0
    assert "simulated" in result["warnings"][0]


def write_traces(folder, arrive, transfer_us, *, kernel=NCCL, clocks=(0, 0, 0, 0), first_steps=(0, 0, 0, 0)):
    """Eight steps of one collective. A rank arrives `arrive(step, rank)` us into a step, and all leave together."""
    events, now = [[] for _ in clocks], 1e6
    metadata = (
        {"Collective name": "allgather", "In msg nelems": 64, "Process Group Name": "0"} if kernel == NCCL else {}
    )
    for step in range(8):
        starts = [now + 1000 + arrive(step, rank) for rank in range(len(clocks))]
        end = max(starts) + transfer_us
        for rank, start in enumerate(starts):
            spans = [("user_annotation", f"ProfilerStep#{step}", now, {}), ("kernel", kernel, start, metadata)]
            events[rank] += [
                {"ph": "X", "cat": kind, "name": name, "ts": ts + clocks[rank], "dur": end - ts, "args": args}
                for kind, name, ts, args in spans
                if step >= first_steps[rank]
            ]
        now = end
    for rank, own in enumerate(events):
        info = {"rank": rank, "world_size": 4, "pg_config": [{"pg_name": "0", "ranks": [0, 1, 2, 3]}]}
        (folder / f"rank{rank}.json").write_text(json.dumps({"distributedInfo": info, "traceEvents": own}))
    return folder


def split_of(result, rank):
    return {(row["wait_ns"], row["transfer_ns"]) for row in result["tables"]["calls"] if row["rank"] == rank}


def test_ranks_that_enter_the_capture_apart_on_different_clocks_are_not_slow(tmp_path):
    """meta-pytorch/attention-gym#487: a 30 us all-gather read as 10 ms."""
    write_traces(tmp_path, lambda step, rank: 10_000 * ((step, rank) == (0, 3)), 30, clocks=(0, 700, -400, 250))
    result = report("match", tmp_path)
    assert findings(result) == []
    assert split_of(result, 0) == {(10_000_000, 30_000), (0, 30_000)}
    assert split_of(result, 3) == {(0, 30_000)}


def test_a_late_peer_is_told_from_a_slow_link(tmp_path_factory):
    """vllm-project/vllm#52777: the all-reduce takes 5 ms on rank 0 either way."""
    clocks = (0, -9000, 9000, 0)
    late = report("match", write_traces(tmp_path_factory.mktemp("a"), lambda _, r: 4900 * (r == 1), 100, clocks=clocks))
    assert (findings(late), split_of(late, 0)) == ([("late_rank", [1])], {(4_900_000, 100_000)})
    slow = report("match", write_traces(tmp_path_factory.mktemp("b"), lambda *_: 0, 5000, clocks=clocks))
    assert (findings(slow), split_of(slow, 0)) == ([], {(0, 5_000_000)})


def test_vllms_own_reduce_kernels_are_matched_by_order_with_no_bandwidth(tmp_path):
    """AMD-AGI/TraceLens#547: they carry no group and no size."""
    result = report("match", write_traces(tmp_path, lambda _, rank: 500 * (rank == 2), 20, kernel=VLLM))
    assert (result["summary"]["exchanges"], findings(result)) == (8, [("late_rank", [2])])
    assert {(row["pairing"], row["shape"]) for row in result["tables"]["calls"]} == {("inferred", None)}
    assert result["tables"]["links"] == []
    assert "paired by order" in result["warnings"][0]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sweep(2)
def test_jitter_is_no_finding(tmp_path, seed):
    rng = random.Random(seed)
    assert findings(report("match", write_traces(tmp_path, lambda *_: rng.expovariate(1 / 300), 50))) == []


def test_ranks_that_began_recording_at_different_steps_are_lined_up(tmp_path):
    result = report("match", write_traces(tmp_path, lambda step, _: 100 * step, 50, first_steps=(0, 2, 0, 1)))
    assert findings(result) == []
    assert {(row["exchange"], row["step"]) for row in result["tables"]["calls"]} == {(n, n) for n in range(8)}
    assert "No rank is blamed" in result["warnings"][0]


def test_two_of_eight_real_ascend_ranks():
    folder = public("ascend/alexnet_db_level1")
    result = report("match", folder)
    assert findings(result) == [("late_rank", [6])]
    assert result["warnings"] == ["There are no Ascend profiles of ranks 2-7: what they did is unknown."]
    assert (result["summary"]["world_size"], result["summary"]["unmatched"]) == (8, 0)
    for rank in (0, 1):
        (file,) = folder.rglob(f"ascend_pytorch_profiler_{rank}.db")
        with closing(sqlite3.connect(f"{file.as_uri()}?immutable=1", uri=True)) as database:
            (total,) = database.execute("SELECT sum(endNs - startNs) FROM COMMUNICATION_OP").fetchone()
        assert sum(result["tables"]["ranks"][rank][part] for part in ("wait_ns", "transfer_ns")) == total


def test_real_communication_json():
    result = report("match", public("ascend/alexnet_text_level1"))
    assert (result["summary"]["exchanges"], result["summary"]["unmatched"], findings(result)) == (
        4,
        0,
        [("late_rank", [5])],
    )


def test_an_nsys_export_says_what_is_inferred():
    result = report("match", SAMPLES / "pair/gpu.sqlite")
    assert (result["summary"]["ranks"], result["summary"]["unmatched"], findings(result)) == ([0, 1], 0, [])
    assert {row["pairing"] for row in result["tables"]["calls"]} == {"inferred"}
    assert any("paired by order" in warning for warning in result["warnings"])
