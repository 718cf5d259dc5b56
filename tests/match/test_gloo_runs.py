"""Real 4-rank runs, against the notes that the job itself kept."""

import json
import shutil

import pytest

from support import report, run
from support.match import GLOO, exchanges, findings, only_finding

KINDS = {
    "dead_rank": "dead_rank",
    "skip_collective": "skipped_call",
    "order_swap_hang": "call_order",
    "order_swap_silent": "call_order",
    "shape_mismatch": "shape_mismatch",
    "dtype_mismatch": "dtype_mismatch",
    "nan_spread": "overflow",
    "ddp_straggler": "late_rank",
}
# Flight Recorder holds no values and no durations, and as JSON no call sites.
NO_EVIDENCE = {"fr_pickle": {"nan_spread", "ddp_straggler"}}
NO_EVIDENCE["fr_json"] = NO_EVIDENCE["fr_pickle"] | {"order_swap_silent"}


def truth(name):
    return json.loads((GLOO / name / "truth.json").read_text())


@pytest.mark.parametrize(("name", "count"), [("healthy", 78), ("healthy_tricky", 26)])
def test_every_recorded_exchange_is_paired_with_exactly_its_members(name, count):
    recorded = [exchange for exchange in truth(name)["exchanges"] if exchange["calls"][0]["node"]]
    expected = [sorted((one["step"], call["rank"], call["node"]) for call in one["calls"]) for one in recorded]
    result = report("match", GLOO / name / "msprobe")
    assert len(expected) == count
    assert exchanges(result) == sorted(expected)
    assert result["summary"]["unmatched"] == 0
    assert findings(result) == result["warnings"] == []

    directions = {(row["step"], row["rank"], row["name"], row["direction"]) for row in result["tables"]["calls"]}
    for one in recorded:
        for call in one["calls"]:
            outward = call["api"] in ("broadcast", "scatter")
            root, member = ("send", "receive") if outward else ("receive", "send")
            due = {"send": "send", "recv": "receive", "peer": "send_receive", "root": root, "member": member}
            assert (one["step"], call["rank"], call["node"], due[call["role"]]) in directions


@pytest.mark.parametrize(
    "dumps",
    ["healthy/fr_pickle", "healthy/fr_json", "healthy/kineto", "healthy_tricky/fr_pickle", "healthy_tricky/fr_json"],
)
def test_a_healthy_run_has_no_finding(dumps):
    result = report("match", GLOO / dumps, "--fail-on-findings")
    assert findings(result) == []
    assert result["summary"]["exchanges"] >= 10
    assert result["summary"]["unmatched"] == 0


@pytest.mark.parametrize("name", KINDS)
def test_the_planted_rank_is_the_only_finding(name):
    fault = truth(name)["fault"]
    result = report("match", GLOO / name / ("kineto" if name == "ddp_straggler" else "msprobe"))
    assert findings(result) == [(KINDS[name], [fault["rank"]])]
    assert "step" not in fault or result["tables"]["findings"][0]["step"] == fault["step"]


@pytest.mark.parametrize("form", NO_EVIDENCE)
@pytest.mark.parametrize("name", KINDS)
def test_flight_recorder_names_the_same_rank_or_none(name, form):
    named = [ranks for _, ranks in findings(report("match", GLOO / name / form))]
    assert named == ([] if name in NO_EVIDENCE[form] else [[truth(name)["fault"]["rank"]]])


def test_nan_is_traced_from_its_op_to_every_rank():
    finding = only_finding(GLOO / "nan_spread")
    assert finding.call == truth("nan_spread")["fault"]["origin_node"]
    hops = [(hop.figures["source"], hop.figures["ranks"]) for hop in finding.consequences]
    assert hops == [(2, [3]), (2, [0]), (3, [1])]


def test_the_late_rank_is_told_with_its_delay_and_what_it_did():
    fault, result = truth("ddp_straggler")["fault"], report("match", GLOO / "ddp_straggler")
    finding = only_finding(GLOO / "ddp_straggler")
    assert any(fault["function"] in name for name in finding.evidence[0].figures["ranges"])
    assert finding.figures["delay_ns"] / 1e9 == pytest.approx(fault["delay_s"], abs=0.005)
    waits = {row["rank"]: row["wait_ns"] / 1e9 / fault["profiled_steps"] for row in result["tables"]["ranks"]}
    assert waits == pytest.approx({rank: (rank != fault["rank"]) * fault["delay_s"] for rank in range(4)}, abs=0.005)


@pytest.mark.parametrize("dumps", ["healthy/msprobe", "healthy/fr_pickle", "healthy/kineto", "ddp_straggler/fr_json"])
@pytest.mark.parametrize("lost", ["[0]", "[3]", "[13]"])
def test_a_capture_of_some_ranks_blames_nobody(tmp_path, dumps, lost):
    shutil.copytree(GLOO / dumps, tmp_path / "part", ignore=shutil.ignore_patterns(f"rank{lost}*", f"trace_{lost}*"))
    result = report("match", tmp_path / "part")
    assert len(result["summary"]["ranks"]) == 6 - len(lost)
    assert findings(result) == []


def test_a_rank_that_began_dumping_later_is_not_blamed(tmp_path):
    shutil.copytree(GLOO / "healthy/msprobe", tmp_path / "run")
    shutil.rmtree(tmp_path / "run/step0/rank1")
    result = report("match", tmp_path / "run")
    assert findings(result) == []
    assert result["warnings"] == ["The dumps of rank 1 lack step 0."]
    whole = exchanges(report("match", GLOO / "healthy/msprobe"))
    assert [one for one in exchanges(result) if one[0][0] == 1] == [one for one in whole if one[0][0] == 1]


def test_choosing_steps_and_ranks():
    dumps = GLOO / "dtype_mismatch/msprobe"
    assert findings(report("match", dumps, "--steps", "0")) == []
    assert findings(report("match", dumps, "--ranks", "0,2-3")) == []
    assert findings(report("match", dumps, "--ranks", "0-2", "--steps", "1")) == [("dtype_mismatch", [1])]
    assert "--steps" in run("match", dumps, "--steps", "7", status=3).stderr
    assert "--ranks" in run("match", dumps, "--ranks", "7", status=3).stderr


def test_ranks_in_different_calls_are_not_said_to_be_in_one():
    hang = only_finding(GLOO / "order_swap_hang").consequences[0]
    assert (hang.name, hang.figures["ranks"]) == ("hang.says", [0, 1, 2, 3])
