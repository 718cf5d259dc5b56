"""The figures of the rarer findings, read through the API, and that the catalogue words each."""

import json
import math

import pandas as pd
import pytest

import msprof_cli
from msprof_cli.exchanges.links import find_slow_links
from support.match import GLOO, call, group, only_finding, op, tensor, write_msprobe

ALL_REDUCE = call("all_reduce", tensor())
US = 1000


def test_the_findings_are_the_rows_of_their_table():
    result = msprof_cli.match(GLOO / "dtype_mismatch", jobs=1)
    rows = result.tables["findings"][["kind", "ranks", "message"]].to_numpy().tolist()
    assert [[finding.kind, finding.ranks, finding.message] for finding in result.findings] == rows
    assert [row[:2] for row in rows] == [["dtype_mismatch", [1]]]


def test_a_wrong_argument_is_given_beside_the_right_one(tmp_path):
    ranks = {rank: [call("broadcast", tensor(), 2 if rank == 1 else 0)] for rank in range(3)}
    finding = only_finding(write_msprobe(tmp_path, ranks))
    figures = [finding.figures[name] for name in ("wrong", "passed", "right", "expected")]
    assert (finding.kind, figures) == ("root_mismatch", [[1], 2, [0, 2], 0])


@pytest.mark.parametrize(
    ("results", "expected"), [((3, 3, 7), ("odd_result", [2], True)), ((3, 7), ("different_results", [0, 1], False))]
)
def test_members_that_are_left_with_other_results(tmp_path, results, expected):
    ranks = {rank: [call("all_reduce", tensor(), got=tensor(result))] for rank, result in enumerate(results)}
    finding = only_finding(write_msprobe(tmp_path, ranks))
    assert (finding.case, finding.ranks, finding.certain) == expected


def test_a_rank_that_nothing_waits_for_can_die(tmp_path):
    write_msprobe(tmp_path, {0: [ALL_REDUCE], 1: [ALL_REDUCE]})
    write_msprobe(tmp_path, {0: [op("Torch.relu", tensor(), tensor())], 1: []}, step=1)
    finding = only_finding(tmp_path)
    assert (finding.kind, finding.case, finding.ranks, finding.step) == ("dead_rank", "quietly", [1], 1)


@pytest.mark.parametrize(
    ("peer", "on", "kind"), [(2, group(0, 1, 2), "peer_mismatch"), (0, group(0, 1), "group_mismatch")]
)
def test_a_receive_that_does_not_answer_its_send(tmp_path, peer, on, kind):
    def step(peer, on, hung):
        send = call("send", tensor(), 1, group=group(0, 1, 2), line=1, hung=hung)
        receive = call("recv", None, peer, group=on, line=2, got=tensor(), hung=hung)
        last = call("all_reduce", tensor(), line=3, hung=hung)
        return {0: [send], 1: [receive], 2: [last]} if hung else {0: [send, last], 1: [receive, last], 2: [last]}

    write_msprobe(tmp_path, step(0, group(0, 1, 2), hung=False))
    write_msprobe(tmp_path, step(peer, on, hung=True), step=1)
    finding = only_finding(tmp_path)
    assert (finding.kind, finding.ranks, finding.figures["caller"]) == (kind, [1], 0)


def test_only_the_first_hops_of_a_long_spread_are_listed(tmp_path):
    nan = tensor(math.nan)
    ranks = {rank: [call("recv", None, 0, got=nan)] for rank in range(1, 12)}
    ranks[0] = [op("Torch.log", tensor(-1), nan), *(call("send", nan, rank) for rank in range(1, 12))]
    *hops, total = only_finding(write_msprobe(tmp_path, ranks)).consequences
    assert ([hop.figures["ranks"] for hop in hops], total.figures) == ([[rank] for rank in range(1, 9)], {"count": 12})


def write_collectives(folder, groups, delays_us, transfers_us):
    """Six all-gathers on each group, in traces with no steps. A late rank computes for its delay before each."""
    for number, (members, transfer) in enumerate(zip(groups, transfers_us, strict=True)):
        arguments = {"Collective name": "allgather", "In msg nelems": 64, "Process Group Name": str(number)}
        arguments["Out msg nelems"] = 64 * len(members)
        end = 100 + max(delays_us.values(), default=0) + transfer
        for rank in members:
            arrival, events = 100 + delays_us.get(rank, 0), []
            for start in range(0, 6 * end, end):
                events.append({"name": "gemm", "ts": start, "dur": arrival})
                events.append({"name": "ncclDevKernel_AllGather", "ts": start + arrival, "dur": end - arrival})
                events[-1]["args"] = arguments
            info = {"rank": rank, "pg_config": [{"pg_name": str(number), "ranks": list(members)}]}
            events = [{"ph": "X", "cat": "kernel", **event} for event in events]
            (folder / f"rank{rank}.json").write_text(json.dumps({"distributedInfo": info, "traceEvents": events}))
    return folder


def test_of_many_late_ranks_the_latest_are_named(tmp_path):
    delays_us = {rank: 5000 - 100 * rank for rank in range(6)}
    findings = msprof_cli.match(write_collectives(tmp_path, [range(16)], delays_us, [50]), jobs=1).findings
    assert [(finding.case, finding.ranks) for finding in findings] == [("without_steps", [rank]) for rank in range(4)]
    delays = [finding.figures["delay_ns"] / delays_us[finding.ranks[0]] for finding in findings]
    assert delays == pytest.approx([delays[0]] * 4)
    assert findings[-1].consequences[-1].figures == {"ranks": [4, 5]}


def test_a_group_is_slow_beside_its_like(tmp_path):
    finding = only_finding(write_collectives(tmp_path, [range(3), range(3, 6), range(6, 9)], {}, [100, 400, 100]))
    assert (finding.kind, finding.ranks, finding.certain) == ("slow_link", [3, 4, 5], False)
    assert (finding.figures["typical_ns"], finding.figures["usual_ns"]) == (400 * US, 100 * US)


def slow_links(ends):
    links = pd.DataFrame(ends, columns=["source", "target"])
    return find_slow_links(links.assign(medium="HCCS", transfers=10, gb_per_s=5.0, slowdown_ratio=3.0))


def test_slow_links_that_meet_at_one_rank_are_laid_to_it():
    (finding,) = slow_links([(0, 2), (2, 0), (2, 1), (3, 2)])
    assert finding.message == "3 links of rank 2 are slow, and no others: look at its device or port."
    assert [link.figures["ranks"] for link in finding.consequences] == [[0, 2], [1, 2], [2, 3]]


def test_slow_links_beyond_the_first_few_are_counted():
    findings = slow_links([(rank, rank + 1) for rank in range(0, 12, 2)])
    assert [finding.ranks for finding in findings] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert [str(line) for line in findings[-1].evidence] == ["2 more links are slow: see the table links."]
