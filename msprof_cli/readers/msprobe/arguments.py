"""One msprobe record of a `torch.distributed` API, as calls."""

import logging
import tomllib
import zlib
from collections.abc import Iterator, Sequence
from importlib.resources import files
from math import inf, isnan, nan, sqrt
from typing import Any, NamedTuple

from msprof_cli.readers.values import as_count, as_dict, as_list, as_rank, as_ranks, as_text, shape_text
from msprof_cli.trace.calls import (
    ANY_SOURCE,
    DEFAULT_GROUP,
    NO_SUMMARY,
    NONE,
    ROOT_RECEIVES,
    ROOT_SENDS,
    Call,
    State,
    Summary,
    op_of,
)

log = logging.getLogger(__name__)
Record = dict[str, Any]
BATCH = "batch_isend_irecv"
_INNER_RECEIVE_ARGUMENTS = 4  # The `irecv` inside a `recv` or a batch has at least so many.


class _Api(NamedTuple):
    """An entry of apis.toml."""

    names: list[str]
    parameters: list[str]
    sends: str = ""
    receives: str = ""


_LISTED = tomllib.loads(files(__package__).joinpath("apis.toml").read_text("utf-8"))["api"]
_APIS = {name: _Api(**entry) for entry in _LISTED for name in entry["names"]}


def api_of(name: str) -> str:
    """`isend` in `Distributed.isend.0.forward`."""
    if "." not in name:
        raise ValueError(f"{name!r} is not the name of an msprobe record")
    return name.split(".", 2)[1]


def group_id(ranks: Sequence[int]) -> str:
    return f"{zlib.crc32(str(list(ranks)).encode()):08x}"


def _number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return nan
    return inf if isnan(number) else number


def summary_of(value: Any) -> Summary:
    """Of a tensor, or of a list of tensors taken together."""
    if type(value) is dict:
        high, low, mean, norm = value.get("Max"), value.get("Min"), value.get("Mean"), value.get("Norm")
        if type(high) is type(low) is type(mean) is type(norm) is float and not isnan(high + low + mean + norm):
            return high, low, mean, norm
        return _number(high), _number(low), _number(mean), _number(norm)
    parts = [summary for summary in map(summary_of, map(as_dict, as_list(value))) if not isnan(summary[0])]
    if not parts:
        return NO_SUMMARY
    highs, lows, means, norms = zip(*parts, strict=True)
    return max(highs), min(lows), sum(means) / len(means), sqrt(sum(norm * norm for norm in norms))


def _scalar(value: Any) -> Any:
    return value.get("value") if type(value) is dict else value


def _describe(call: Call, value: Any) -> None:
    if type(value) is dict:
        call.shape, call.dtype = shape_text(value.get("shape")), as_text(value.get("dtype"))
    elif tensors := [as_dict(item) for item in as_list(value)]:
        call.shape = " ".join(dict.fromkeys(shape_text(tensor.get("shape")) or "?" for tensor in tensors))
        call.dtype = as_text(tensors[0].get("dtype"))


class RecordReader:
    """Turns one rank's records into calls, and notes the groups that they name."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.members: dict[str, tuple[int, ...]] = {}

    def calls(self, name: str, record: Record, *, has_inner_receives: bool) -> list[Call]:
        api = api_of(name)
        positional, keywords = as_list(record.get("input_args")), as_dict(record.get("input_kwargs"))
        state = State.FINISHED if "output" in record else State.UNFINISHED
        if api == BATCH:
            return list(_batch(name, positional[0] if positional else keywords.get("p2p_op_list"), state))
        if api not in _APIS:
            given = [value for value in (*positional, *keywords.values()) if "group_ranks" in as_dict(value)]
            return [Call(name, api, api, self._group(name, given[0]) if given else None, state=state, blocking=False)]

        spec = _APIS[api]
        arguments = dict(zip(spec.parameters, positional))  # noqa: B905 - a keyword makes this hot call half as fast
        arguments.update(keywords)
        output = as_list(record.get("output"))
        # `recv` and batches use `irecv` inside, and that inner call can overwrite the output of the last direct call.
        may_be_overwritten = api == "irecv" and has_inner_receives and len(output) >= _INNER_RECEIVE_ARGUMENTS
        is_intact = len(output) == len(arguments) and not may_be_overwritten
        received = output[list(arguments).index(spec.receives)] if is_intact and spec.receives in arguments else None
        call = Call(name, api, op_of(api), self._group(name, arguments.get("group")), state=state)
        call.blocking = api not in ("isend", "irecv") and not _scalar(arguments.get("async_op"))
        if "op" in spec.parameters:
            call.reduce_op = _reduce_op(arguments.get("op"))
        if "dst" in spec.parameters or "src" in spec.parameters:
            self._add_address(call, arguments, "dst" if "dst" in spec.parameters else "src")
        self._add_payload(call, arguments.get(spec.sends), received)
        if call.op == "all_to_all" and (api == "all_to_all" or arguments.get("input_split_sizes")):
            call.shape = None
        return [call]

    def _group(self, name: str, value: Any) -> str | None:
        if value is None:
            log.debug("%s names no group, so it is on the default one", name)
            return DEFAULT_GROUP
        key = as_text(as_dict(value).get("group_id"))
        if key in self.members:
            return key
        ranks = as_ranks(as_dict(value).get("group_ranks"))
        if not ranks:
            log.debug("the group of %s has no ranks", name)
            return key
        if key is None:
            log.debug("the group of %s has no id", name)
            key = group_id(ranks)
        self.members[key] = ranks
        return key

    def _add_address(self, call: Call, arguments: Record, word: str) -> None:
        rank, index = _scalar(arguments.get(word)), as_rank(_scalar(arguments.get(f"group_{word}")))
        if rank is None and index != NONE and call.group == DEFAULT_GROUP:
            rank = index
        elif rank is None and index != NONE:
            members = self.members.get(call.group or "", ())
            rank = members[index] if index < len(members) else NONE
        if call.op not in ("send", "recv"):
            call.root = 0 if rank is None and call.op in ("scatter", "gather") else as_rank(rank)
            return
        call.peer = ANY_SOURCE if rank is None and call.op == "recv" else as_rank(rank)
        call.tag = as_count(_scalar(arguments.get("tag")), 0)
        if call.peer == NONE:
            log.debug("%s names no peer", call.name)

    def _add_payload(self, call: Call, sent: Any, received: Any) -> None:
        _describe(call, received if call.op in ("recv", "scatter") else sent)
        is_root = call.root == self.rank
        # In a rooted call, the buffer that only the root uses holds junk on the other ranks.
        if sent is not None and (is_root or call.op not in ROOT_SENDS):
            call.sent = summary_of(sent)
        if received is not None and (is_root or call.op not in ROOT_RECEIVES):
            call.received = summary_of(received)
        if is_root and call.op in ("scatter", "gather"):
            pieces = as_list(sent if call.op == "scatter" else received)
            call.pieces = [number for piece in pieces for number in summary_of(piece)]
        if call.api == "all_gather" and len({shape_text(as_dict(part).get("shape")) for part in as_list(received)}) > 1:
            call.shape = None  # NCCL and HCCL can gather tensors of different sizes.


def _reduce_op(value: Any) -> str | None:
    if value is None:
        return "SUM"
    word = (as_text(_scalar(value)) or "").rpartition(".")[2]
    return word.upper() if word.isidentifier() else None


def _batch(name: str, items: Any, state: State) -> Iterator[Call]:
    for item in map(as_dict, as_list(items)):
        op, peer = op_of(as_text(item.get("op")) or ""), as_rank(item.get("peer"))
        if op not in ("send", "recv") or peer == NONE:
            log.debug("an item of %s has no op or no peer", name)
            continue
        group = as_text(item.get("group_id")) or DEFAULT_GROUP
        call = Call(name, BATCH, op, group, peer=peer, tag=as_count(item.get("tag"), 0), state=state, blocking=False)
        _describe(call, item.get("tensor"))
        if op == "send":  # A batch is recorded before its receives have been waited for.
            call.sent = summary_of(item.get("tensor"))
        yield call
