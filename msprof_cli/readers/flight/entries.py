"""The entries of a Flight Recorder dump as calls, for NCCL, gloo and torch_npu's HCCL."""

import re
from collections import Counter
from functools import lru_cache
from math import inf
from typing import Any

import msgspec

from msprof_cli.readers.values import as_count, as_dict, as_list, as_rank, as_text, shapes_text
from msprof_cli.trace.calls import NONE, P2P_OPS, Call, State, frame_text, op_of, site_text

HCCL_GROUP_PREFIX = "group_name_"
HCCL_BATCH = "batch_isend_irecv"
UNKNOWN_OP = "collective"
UNNAMED_API = "an unnamed call"
"""An HCCL entry with neither a name nor frames: a collective, or a batch of messages."""

_DEEPEST_FRAME = 200  # The user's call lies well within so many, and a pickle can share a huge list between entries.
_NAME = re.compile(r"(?:(\w+):)?(.*?)(?: (\d{1,7})(?:->|<-)(\d{1,7}))?", re.DOTALL)
_DISTRIBUTED = re.compile(r"(^|/)(torch|torch_npu)/distributed/")
_KNOWN_OP = re.compile(r"barrier|reduce|gather|scatter|broadcast|all_?to_?all|send|recv")
# HCCL's other calls may have another shape on each member, or log a tensor that stands in for the real ones.
_HCCL_SAME_SHAPE = re.compile(
    r"all_?reduce|broadcast|reduce|i?send|i?recv|all_gather_into_tensor|reduce_scatter_tensor|\w+_base(?<!all_base)"
)


class Entry(msgspec.Struct, gc=False):
    profiling_name: str
    process_group: tuple[str, str]
    record_id: int = 0
    pg_id: int = NONE
    collective_seq_id: int | None = None
    seq_id: int | None = None  # Its name before PyTorch 2.4.
    p2p_seq_id: Any = None
    is_p2p: Any = None
    state: str | None = None
    retired: bool = False
    time_created_ns: Any = None
    time_discovered_completed_ns: Any = None
    timeout_ms: Any = None
    # A pickle can share one huge list between all entries, so these are read only in part.
    input_sizes: Any = None
    output_sizes: Any = None
    input_dtypes: Any = None
    output_dtypes: Any = None
    frames: Any = None

    @property
    def group(self) -> str:
        return self.process_group[0]

    @property
    def sequence(self) -> int:
        return as_count(self.seq_id if self.collective_seq_id is None else self.collective_seq_id)

    @property
    def backend(self) -> str | None:
        return "hccl" if self.group.startswith(HCCL_GROUP_PREFIX) else _parse_name(self.profiling_name)[0]


def read_entries(raw: list[Any]) -> list[Entry]:
    """Those that can be read, oldest first."""
    entries = []
    for item in raw:
        try:
            entry = msgspec.convert(item, Entry, strict=False)
            f"{entry.profiling_name}{entry.group}".encode()  # A pickle can hold half a surrogate pair.
            entries.append(entry)
        except (msgspec.ValidationError, UnicodeError):
            continue
    return sorted(entries, key=lambda entry: entry.record_id)


def calls_of(entries: list[Entry]) -> list[Call]:
    calls: list[Call] = []
    batch: list[Call] = []
    deadline = _missed_deadline(entries)
    batches_counted: Counter[str] = Counter()
    for position, entry in enumerate(entries):
        call = _hccl_call(entry) if entry.backend == "hccl" else _call(entry, _parse_name(entry.profiling_name)[1])
        call.state = _state(entry, deadline)
        if _closes_batch(entry, entries[position - 1] if position else None):
            # It alone tells how the batch ended.
            members = [member for member in batch if member.group == call.group]
            for member in members:
                if member.state != State.FINISHED or member.api.endswith("_oop"):
                    member.state = call.state
                if len(members) == position and entries[0].record_id and call.state == State.FINISHED:
                    member.shape = None  # The ring buffer may have dropped the start of this batch.
            batch = []
            continue
        if call.api.endswith("_oop"):  # Only ever part of a batch. A dump of active calls omits a finished batch's end.
            call.state = State.FINISHED
        # HCCL numbers a batch of messages as a collective, though only some members make it.
        if call.api == HCCL_BATCH:
            batches_counted[entry.group] += 1
        if call.sequence != NONE:
            call.sequence = max(call.sequence - batches_counted[entry.group], NONE)
        calls.append(call)
        if batch and (batch[-1].group, batch[-1].sequence) != (call.group, call.sequence):
            batch = []
        batch.append(call)
    return calls


@lru_cache(maxsize=4096)
def _parse_name(name: str) -> tuple[str | None, str, int]:
    """The backend, API and peer in `nccl:send 0->3`."""
    match = _NAME.fullmatch(name)
    assert match  # Every part of the pattern is optional.
    return match[1], match[2], as_rank(match[4])


def _call(entry: Entry, api: str, op: str | None = None) -> Call:
    op = op or op_of(api)
    sizes = entry.output_sizes if op == "scatter" else entry.input_sizes
    dtypes = entry.output_dtypes if op == "scatter" else entry.input_dtypes
    return Call(
        entry.profiling_name or f"hccl:{api}",
        api,
        op,
        entry.group,
        sequence=NONE if op in P2P_OPS else entry.sequence,
        peer=_parse_name(entry.profiling_name)[2],
        shape=None if op in ("all_to_all", "barrier") else shapes_text(sizes),
        dtype=as_text(dtypes[0]) if as_list(dtypes) and op != "barrier" else None,
        site=site_text(map(_frame_text, _frames(entry))) if entry.frames else None,
        blocking=False,
    )


def _hccl_call(entry: Entry) -> Call:
    """torch_npu's layout 2.4 leaves the name empty, so there the op is the one that the stack was in."""
    api = _parse_name(entry.profiling_name)[1] or _api_in_stack(entry)
    if api == "UNKNOWN" or HCCL_BATCH in api:
        call = _call(entry, HCCL_BATCH, "send_recv")
    elif api == "coalesced":
        call = _call(entry, "a coalesced batch", "send_recv")
    elif entry.is_p2p is True and op_of(api) not in P2P_OPS:
        call = _call(entry, "send or recv", "send_recv")
    elif api:
        call = _call(entry, api)
    else:
        call = _call(entry, UNNAMED_API if entry.frames is None else UNKNOWN_OP, UNKNOWN_OP)
    if not _HCCL_SAME_SHAPE.fullmatch(call.api):
        call.shape = None
    if call.op in ("send_recv", "scatter") or call.api == UNNAMED_API:
        call.dtype = None
    return call


def _api_in_stack(entry: Entry) -> str:
    """The innermost function of `torch.distributed`. Empty for a call from C++, such as DDP's all-reduce."""
    for frame in _frames(entry):
        file, name = as_text(frame.get("filename")) or "", as_text(frame.get("name")) or ""
        if _DISTRIBUTED.search(file) and _KNOWN_OP.search(name):
            # torch_npu replaces some functions with its own, such as `_gather`.
            return name if name.endswith("_base") else name.lstrip("_")
        if _DISTRIBUTED.search(file) or (file.endswith(".py") and _frame_text(frame)):
            break
    return ""


def _frames(entry: Entry) -> list[dict[Any, Any]]:
    return list(map(as_dict, as_list(entry.frames)[:_DEEPEST_FRAME]))


def _frame_text(frame: dict[Any, Any]) -> str | None:
    file, name = as_text(frame.get("filename")) or "<", as_text(frame.get("name")) or ""
    return frame_text(file, as_count(frame.get("line")), name)


def _closes_batch(entry: Entry, before: Entry | None) -> bool:
    """`nccl:coalesced`, or one such as `nccl:ALLGATHER_coalesced`. With tensors, the latter is a call of its own."""
    api = _parse_name(entry.profiling_name)[1]
    if not api.endswith("coalesced"):
        return False
    follows_items = before is not None and (before.group, before.sequence) == (entry.group, entry.sequence)
    if entry.backend == "hccl":  # Layout 2.4 logs no items, so there the entry is the batch.
        return bool(before and follows_items and before.profiling_name and before.p2p_seq_id == entry.p2p_seq_id)
    return api == "coalesced" or (not entry.input_sizes and (follows_items or before is None))


def _missed_deadline(entries: list[Entry]) -> float:
    """When the first call timed out. The abort that follows makes it, and all calls behind it, read `completed`."""
    if not any(entry.retired for entry in entries):  # Without a watchdog, ends are only found when the dump is made.
        return inf
    last_issued = max(as_count(entry.time_created_ns) for entry in entries if entry.retired)
    missed = inf
    for entry in entries:
        ended = as_count(entry.time_discovered_completed_ns)
        if ended >= last_issued:  # Otherwise the rank went on, and so was not aborted.
            created, timeout = as_count(entry.time_created_ns), as_count(entry.timeout_ms) * 1_000_000
            if created > 0 and 0 < timeout <= ended - created:
                missed = min(missed, created + timeout)
    return missed


def _state(entry: Entry, deadline: float) -> State:
    if entry.state == "completed":
        aborted = deadline != inf and as_count(entry.time_discovered_completed_ns) >= deadline
        return State.UNFINISHED if aborted else State.FINISHED
    # gloo retires a call that timed out just like one that finished.
    return State.UNKNOWN if entry.retired and entry.backend == "gloo" else State.UNFINISHED
