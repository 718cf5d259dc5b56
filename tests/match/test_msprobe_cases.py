"""The cases of msprobe's own matcher, as behaviour. Where it leaves real partners apart, we pair them."""

import logging
import math

import pytest

from msprof_cli.readers.msprobe.arguments import api_of
from msprof_cli.trace.calls import opposite
from support import report
from support.match import call, findings, group, item, matched, op, tensor, write_msprobe

G1 = group(0, 1, name="g1")
SEND, RECEIVE = call("isend", tensor(), dst=1), call("irecv", None, src=0, got=tensor())


def columns(result, *names):
    return [tuple(row[name] for name in names) for row in result["tables"]["calls"]]


def test_directions_and_kinds(tmp_path):
    shared = [call("broadcast", tensor(), 0, group=G1), call("all_reduce", tensor()), call("novel", group=G1)]
    assert columns(matched(tmp_path, {0: [SEND, *shared], 1: [RECEIVE, *shared]}), "api", "kind", "direction") == [
        ("isend", "p2p", "send"),
        ("broadcast", "collective", "send"),
        ("all_reduce", "collective", "send_receive"),
        ("novel", "collective", "send_receive"),
        ("irecv", "p2p", "receive"),
        ("broadcast", "collective", "receive"),
        ("all_reduce", "collective", "send_receive"),
        ("novel", "collective", "send_receive"),
    ]


def test_opposite_of_a_direction():
    words = ["send", "receive", "send_receive", "other"]
    assert list(map(opposite, words)) == ["receive", "send", "send_receive", "other"]


def test_an_id_without_a_dot_is_an_error_that_names_it():
    assert api_of("Distributed.isend.0.forward") == "isend"
    with pytest.raises(ValueError, match="no_dot_here"):
        api_of("no_dot_here")


@pytest.mark.parametrize(
    ("change", "kinds"),
    [
        ({}, []),
        ({"dtype": "torch.int32"}, ["dtype_mismatch"]),
        ({"shape": [4, 2]}, ["shape_mismatch"]),
        *(({figure: 1.01}, ["payload_mismatch"]) for figure in ("Max", "Min", "Mean", "Norm")),
        (tensor(shape=(0,)) | dict.fromkeys(("Max", "Min", "Mean", "Norm")), ["shape_mismatch"]),
    ],
)
def test_two_summaries_are_equal_only_if_all_six_fields_are(tmp_path, change, kinds):
    result = matched(tmp_path, {0: [SEND], 1: [call("irecv", None, src=0, got=tensor() | change)]})
    assert findings(result) == [(kind, [0, 1]) for kind in kinds]


def test_a_peer_is_read_and_its_absence_is_only_a_debug_message(tmp_path, caplog):
    with caplog.at_level(logging.DEBUG, "msprof_cli"):
        result = matched(tmp_path, {0: [SEND, call("isend", tensor())]})
    assert columns(result, "peer", "reason") == [(1, "no data for rank 1"), (None, "its peer is not known")]
    assert "Distributed.isend.1.forward names no peer" in caplog.messages


def test_a_group_gives_its_ranks_and_id(tmp_path):
    result = matched(tmp_path, {0: [call("all_reduce", tensor(), group=G1)]})
    assert columns(result, "group", "group_ranks") == [("g1", "[0-1]")]


@pytest.mark.parametrize(
    ("given", "message"),
    [(None, "names no group"), ({"group_id": "g1"}, "has no ranks"), ({"group_ranks": [0, 1]}, "has no id")],
)
def test_each_lack_in_a_group_has_its_own_debug_message(tmp_path, caplog, given, message):
    with caplog.at_level(logging.DEBUG, "msprof_cli"):
        matched(tmp_path, {0: [call("all_reduce", tensor(), group=given)]})
    assert [message in text for text in caplog.messages] == [True]


def test_messages_are_linked_on_both_sides_and_counted_by_peer(tmp_path):
    result = matched(tmp_path, {0: [call("isend", tensor(), dst=2), SEND, SEND], 1: [RECEIVE] * 2, 2: [RECEIVE]})
    names = [(partners, name.split(".")[1:3]) for partners, name in columns(result, "partners", "partner_name")]
    assert names == [
        ([2], ["irecv", "0"]),
        ([1], ["irecv", "0"]),
        ([1], ["irecv", "1"]),
        ([0], ["isend", "1"]),
        ([0], ["isend", "2"]),
        ([0], ["isend", "0"]),
    ]


@pytest.mark.parametrize(
    ("ranks", "reason"),
    [
        ({0: [call("isend", tensor(), dst=999)], 1: [RECEIVE]}, "no data for rank 999"),
        ({0: [SEND, SEND], 1: [RECEIVE]}, "rank 1 made no such call"),
        ({0: [SEND], 1: [call("irecv", None, src=2)]}, "the ranks disagree: rank 1 names rank 2"),
        (
            {rank: [call("broadcast", tensor(), 0, group=group(0, 1, name=f"g{rank + 1}"))] for rank in (0, 1)},
            "the groups disagree: rank 1 uses g2 [0-1]",
        ),
    ],
)
def test_an_unmatched_call_has_its_reason(tmp_path, ranks, reason):
    assert columns(matched(tmp_path, ranks), "exchange", "partners", "reason")[len(ranks[0]) - 1] == (None, [], reason)


def test_broadcasts_are_counted_by_group(tmp_path):
    on_g1, elsewhere = (call("broadcast", tensor(), 0, group=on) for on in (G1, group(0, 2)))
    result = matched(tmp_path, {0: [elsewhere, on_g1], 1: [on_g1], 2: [elsewhere]})
    assert columns(result, "exchange", "direction") == [(0, "send"), (1, "send"), (1, "receive"), (0, "receive")]


@pytest.mark.parametrize("keywords", [{"group": group(0, 1, 2)}, {}], ids=["named_group", "no_group_is_all_ranks"])
def test_a_root_lists_all_members_and_a_member_only_the_root(tmp_path, keywords):
    result = matched(tmp_path, {rank: [call("broadcast", tensor(), 1, **keywords)] for rank in range(3)})
    assert columns(result, "exchange", "partners") == [(0, [1]), (0, [0, 2]), (0, [1])]


def test_each_item_of_a_batch_is_a_call_and_one_without_op_or_peer_is_skipped(tmp_path):
    g2 = group(0, 2, name="g2")
    items = [item("isend", 1, on=G1), item(None, 1), item("isend", None), item("recv", 2, on=g2)]
    ranks = {
        0: [call("batch_isend_irecv", items)],
        1: [call("recv", None, 0, G1, got=tensor())],
        2: [call("send", tensor(), 0, g2)],
    }
    assert columns(matched(tmp_path, ranks), "rank", "direction", "peer", "group", "partners") == [
        (0, "send", 1, "g1", [1]),
        (0, "receive", 2, "g2", [2]),
        (1, "receive", 0, "g1", [0]),
        (2, "send", 0, "g2", [0]),
    ]


def test_a_link_shows_its_partners_name_overflow_level_and_precision_index(tmp_path):
    def job(got):
        return {0: [SEND, SEND], 1: [call("irecv", None, src=0, got=tensor(value)) for value in got]}

    baseline = write_msprobe(tmp_path / "baseline", job([1.0, 1.0]))
    result = matched(tmp_path / "run", job([0.75, math.nan]), "--baseline", baseline)
    shown = columns(result, "partners", "partner_name", "partner_overflow_level", "partner_precision_index")
    assert shown[:2] == [
        ([1], "Distributed.irecv.0.forward", "none", pytest.approx(0.25)),
        ([1], "Distributed.irecv.1.forward", "critical", 1),
    ]
    assert set(columns(report("match", tmp_path / "run"), "precision_index", "partner_precision_index")) == {
        (None, None)
    }


@pytest.mark.parametrize(
    "ranks",
    [
        {0: []},
        {0: [op("Torch.add", tensor(), tensor())], 1: []},
        {0: [call("all_reduce", tensor(), group=group(0))], 1: [call("all_reduce", tensor(), group=group(1))]},
        {0: [call("novel", tensor())], 1: [call("novel", tensor())]},
    ],
    ids=["no_calls", "a_rank_without_nodes", "groups_of_one", "an_unknown_api_without_a_group"],
)
def test_nothing_to_link_is_no_error(tmp_path, ranks):
    result = matched(tmp_path, ranks)
    assert result["summary"]["exchanges"] == 0
    assert findings(result) == []
    assert all(row["reason"] for row in result["tables"]["calls"])
