"""Pairing and blame that the real runs do not show."""

import math

from msprof_cli.catalogue import phrase
from support import report
from support.match import call, entry, findings, group, matched, only_finding, op, tensor, write_recorder

ALL_REDUCE = call("all_reduce", tensor())


def receives(result):
    return [(row["peer"], row["pairing"]) for row in result["tables"]["calls"] if row["direction"] == "receive"]


def test_a_receive_from_any_source_is_settled_by_the_summaries(tmp_path):
    ranks = {rank: [call("send", tensor(rank), 0)] for rank in (1, 2)}
    result = matched(tmp_path, {0: [call("recv", None, got=tensor(value)) for value in (2, 1)], **ranks})
    assert receives(result) == [(2, "exact"), (1, "exact")]
    assert findings(result) == result["warnings"] == []


def test_it_is_marked_where_two_senders_fit(tmp_path):
    ranks = {rank: [call("send", tensor(), 0)] for rank in (1, 2)}
    result = matched(tmp_path, {0: [call("recv", None, got=tensor())] * 2, **ranks})
    assert receives(result)[0][1] == "ambiguous"
    assert {peer for peer, _ in receives(result)} == {1, 2}
    assert "More than one sender fits" in result["warnings"][0]


def test_tags_that_the_backend_ignored_are_no_fault(tmp_path):
    result = matched(tmp_path, {0: [call("send", tensor(), 1, tag=1)], 1: [call("recv", None, 0, tag=2, got=tensor())]})
    assert (result["summary"]["exchanges"], findings(result)) == (1, [])


def test_tags_that_hang_the_job_are_a_finding(tmp_path):
    result = matched(
        tmp_path, {0: [call("send", tensor(), 1, tag=1, hung=True)], 1: [call("recv", None, 0, tag=2, hung=True)]}
    )
    assert findings(result) == [("deadlock", [0, 1])]
    assert only_finding(tmp_path).figures["why"] == phrase("unmatched.other_tag", rank=1, tag=2)


def test_uneven_all_to_all_is_no_shape_mismatch(tmp_path):
    def exchange(sent):
        sizes = [{"type": "int", "value": size} for size in sent]
        return [call("all_to_all_single", None, tensor(shape=(sum(sent),)), input_split_sizes=sizes, got=tensor())]

    result = matched(tmp_path, {0: exchange([1, 2]), 1: exchange([3, 4])})
    assert (result["summary"]["exchanges"], findings(result)) == (1, [])


def test_the_root_and_the_rest_may_call_from_different_lines(tmp_path):
    ranks = {rank: [call("broadcast", tensor(), 0, line=10 if rank else 20)] * 3 for rank in range(3)}
    assert findings(matched(tmp_path, ranks)) == []


def test_two_ranks_that_differ_are_both_named_where_nothing_can_choose(tmp_path):
    result = matched(tmp_path, {0: [ALL_REDUCE], 1: [call("all_reduce", tensor(shape=(4, 2)))]})
    (finding,) = result["tables"]["findings"]
    assert (finding["ranks"], finding["certain"]) == ([0, 1], False)
    assert finding["message"] == (
        "Rank 1 passed shape [4, 2] to all_reduce on [0-1], but rank 0 used [2, 4]. "
        "The dumps cannot tell which side is wrong."
    )


def test_the_member_that_received_another_payload_is_named(tmp_path):
    ranks = {rank: [call("broadcast", tensor(), 0, got=tensor(7 if rank == 2 else 1))] for rank in range(3)}
    assert findings(matched(tmp_path, ranks)) == [("payload_mismatch", [2])]


def test_a_mask_of_infinities_is_no_overflow(tmp_path):
    masked = tensor() | {"Min": -math.inf, "Mean": -math.inf, "Norm": math.inf}
    records = [op("Tensor.masked_fill", tensor(), masked), op("Torch.softmax", masked, tensor()), ALL_REDUCE]
    assert findings(matched(tmp_path, {0: records, 1: records})) == []


def test_a_chain_of_waits_across_groups_ends_at_the_rank_that_waits_for_nobody(tmp_path):
    ranks = {
        rank: [ALL_REDUCE, call("all_reduce", tensor(), group=group(rank, rank + 1), hung=True)] for rank in range(3)
    }
    assert findings(matched(tmp_path, {**ranks, 3: [ALL_REDUCE]})) == [("never_joined", [3])]


def test_a_cycle_is_named_whole(tmp_path):
    ranks = {rank: [call("recv", None, (rank + 1) % 3, hung=True)] for rank in range(3)}
    assert findings(matched(tmp_path, {**ranks, 3: [call("recv", None, 0, hung=True)]})) == [("deadlock", [0, 1, 2])]


def gloo_job(folder, logs):
    """`logs` has each rank's calls as `api@group`."""
    ranks = {}
    for rank, log in logs.items():
        calls = [word.split("@") for word in log.split()]
        counts = [[on for _, on in calls[: n + 1]].count(on) for n, (_, on) in enumerate(calls)]
        ranks[rank] = [entry(f"gloo:{api}", on, n, retired=True) for (api, on), n in zip(calls, counts, strict=True)]
    return report("match", write_recorder(folder, ranks, {}))


def test_a_rank_that_is_stuck_in_an_unlogged_message_does_not_hide_a_cycle(tmp_path):
    step = {rank: f"all_reduce@{1 + rank // 2} all_gather@0 " for rank in range(4)}
    logs = {0: step[0] * 2, 1: step[1] * 2, 2: step[2] * 2 + "all_reduce@2", 3: step[3] * 2 + "all_gather@0"}
    assert [ranks for _, ranks in findings(gloo_job(tmp_path, logs))] == [[3]]


def test_a_gloo_rank_that_only_seems_to_have_stopped_is_named_with_doubt(tmp_path):
    logs = dict.fromkeys((0, 1), "all_reduce@0 all_reduce@0") | {2: "all_reduce@0"}
    (finding,) = gloo_job(tmp_path, logs)["tables"]["findings"]
    assert (finding["kind"], finding["ranks"], finding["certain"]) == ("never_joined", [2], False)


def test_ranks_that_end_in_one_broadcast_may_have_hung_in_it(tmp_path):
    logs = dict.fromkeys((0, 1), "all_reduce@0 broadcast@0") | {2: "all_reduce@0 broadcast@0 all_reduce@0"}
    (finding,) = gloo_job(tmp_path, logs)["tables"]["findings"]
    assert (finding["kind"], finding["ranks"], finding["certain"]) == ("hang", [0, 1], False)


def test_a_skipped_first_call_does_not_invent_a_rank(tmp_path):
    logs = {0: "all_reduce@3 all_reduce@0", 1: "all_reduce@1", 2: "all_reduce@1"}
    logs |= {
        3: "all_reduce@2 all_reduce@3 all_reduce@0",
        4: "all_reduce@2 all_reduce@4",
        5: "all_reduce@2 all_reduce@5",
    }
    assert findings(gloo_job(tmp_path, logs)) == [("hang", [0, 1, 2, 3, 4, 5])]
