"""What a memory snapshot's stacks say: who holds each block at the peak and what for, and why an allocation failed."""

import re
from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprof_cli.arrays import Arrays, Ints, rows_where
from msprof_cli.errors import InputError
from msprof_cli.notices import notice
from msprof_cli.profile.memory.tables import (
    UNKNOWN,
    RankMemory,
    by_purpose,
    by_step,
    thin_curve,
    with_older,
)
from msprof_cli.readers.files import COPY_AGAIN
from msprof_cli.readers.snapshot import (
    ALLOC,
    DAMAGE,
    FAILURE,
    DeviceSnapshot,
    LiveBlock,
    Record,
    read_snapshot,
)
from msprof_cli.trace.calls import frame_text
from msprof_cli.trace.model import MemoryCurve
from msprof_cli.trace.modules import STRUCTURES
from msprof_cli.trace.tree import NO_MODULE

# The steps of one loop allocate about equally often. Pieces that differ by more are not steps.
_UNLIKE_STEPS = 1.25
# The allocator asks the device for up to this much more than it needs.
_MOST_ROUNDING = 20 * 2**20
_IN_OPTIMIZER = re.compile(r"[/\\]optim(izers?)?[/\\]")
_BACKWARD, _UPDATE = "backward", "update"
# Tried on a stack's lines of `file:function`. The first that fits decides.
_BY_STACK = {
    "kv cache": re.compile(r"kv_?cache\w*$|cache_utils\.py|memory_pool\.py", re.IGNORECASE | re.MULTILINE),
    "communication": re.compile(
        r"distributed_c10d\.py|:_ddp_init_helper|_rebuild_buckets|pynccl|pyhccl|custom_all_reduce"
    ),
    _UPDATE: _IN_OPTIMIZER,
    _BACKWARD: re.compile(r":(_engine_run_)?backward$|autograd::Engine", re.MULTILINE),
    "activations": re.compile(r":_?forward\w*$|:_call_impl$", re.MULTILINE),
    "weights": re.compile(
        r"nn/modules/\w+\.py:(__init__|_apply|load_state_dict)$|:(from_pretrained|load_model|load_weights|create_weights)$",
        re.MULTILINE,
    ),
}


class Holder(NamedTuple):
    path: str
    phase: str | None
    op: str | None
    """The user's own line."""
    purpose: str


def digest_snapshot(path: Path, depth: int | None) -> RankMemory:
    """Of the device that ran out of memory, or else of the one with the highest peak."""
    try:
        devices = read_snapshot(path)
        if not devices:
            raise InputError(path, "the snapshot is empty", "Take it while the model is on the device.")
        return _of_device(max(devices, key=lambda one: ((one.action == FAILURE).any(), one.allocated.max())), depth)
    except DAMAGE as error:
        raise InputError(path, f"the snapshot is damaged ({error!r})", COPY_AGAIN) from error


def _of_device(snapshot: DeviceSnapshot, depth: int | None) -> RankMemory:
    allocated, top = snapshot.allocated, int(snapshot.allocated.argmax())
    start, peak = int(allocated[0]), int(allocated[top])
    facts: dict[str, int | None] = {"process_bytes": None, "outside_bytes": None}
    facts |= {"start_bytes": start, "peak_allocated_bytes": peak, "rise_bytes": peak - start}
    facts["peak_reserved_bytes"] = int(snapshot.reserved.max())

    blocks = [block for block in snapshot.live_after(top).values() if block.frames is not None]
    holders = _holders_of(snapshot, top, blocks)
    sizes = np.array([block.size for block in blocks], np.int64)
    paths = ["/".join(holder.path.split("/")[:depth]) for holder in holders]
    places = {"path": paths, "phase": [holder.phase for holder in holders], "op": [holder.op for holder in holders]}
    held: Arrays = {name: np.array(column, object) for name, column in places.items()}
    at_peak = with_older(held | {"blocks": np.ones(len(blocks), np.int64), "size_bytes": sizes}, peak)

    times = [event.get("time_us") for event in snapshot.events]
    is_timed = bool(times) and None not in times
    time = np.arange(len(allocated))
    if is_timed:
        time = 1000 * np.maximum.accumulate(np.array([times[0], *times], np.int64))
    curve, step = MemoryCurve(time=time, allocated=allocated, reserved=snapshot.reserved), _steps(snapshot)
    steps = by_step(curve, step, np.arange(step.max() + 1))
    # The first step makes the optimizer's state, and the snapshot may be taken in the middle of the last.
    growth = np.diff(steps["end_bytes"][:-1])
    facts["growth_bytes"] = int(np.median(growth)) if len(growth) else None
    facts["peak_step"] = int(step[top]) if step[top] >= 0 else None
    tables = {
        "purposes": by_purpose([holder.purpose for holder in holders], sizes.tolist(), peak),
        "peaks": _place_of_peak(held, holders[: int(top > 0)]),
        "failures": _failure(snapshot),
        "curve": thin_curve(curve),
        "steps": steps,
    }
    notices = [] if is_timed else [notice("untimed_snapshot" if times else "snapshot_without_history")]
    return RankMemory(facts, dict.fromkeys(STRUCTURES, at_peak), tables, notices)


def _place_of_peak(held: Arrays, last: list[Holder]) -> Arrays:
    phases = ["optimizer" if holder.purpose in ("optimizer", "workspace") else holder.phase for holder in last]
    return {"path": held["path"][: len(last)], "phase": np.array(phases, object), "op": held["op"][: len(last)]}


def _steps(snapshot: DeviceSnapshot) -> Ints:
    """For each point of the curve, its step, from 0. A step ends with the optimizer's update. All -1 if none shows."""
    places = rows_where(snapshot.action == ALLOC)
    file_of = itemgetter("filename")
    stacks = ("".join(map(file_of, snapshot.events[place].get("frames") or ())) for place in places.tolist())
    in_update = np.array(["optim" in stack and bool(_IN_OPTIMIZER.search(stack)) for stack in stacks], np.bool_)
    firsts = rows_where(in_update[:-1] & ~in_update[1:]) + 1
    lengths = np.diff([0, *firsts, len(places)])
    # The first piece may hold the model's making, or begin late. The last may be cut short.
    whole = lengths[1:-1] if len(lengths) > 2 else lengths[:1]
    if not in_update.any() or lengths[1:].max(initial=0) > _UNLIKE_STEPS * whole.min():
        return np.full(len(snapshot.allocated), -1)
    return np.searchsorted(places[firsts], np.arange(len(snapshot.allocated)))


def _role(frames: list[Record], *, has_stacks: bool) -> str:
    """Backward runs on a thread that has no Python frames."""
    if not frames:
        return _BACKWARD if has_stacks else UNKNOWN
    text = "\n".join(f"{frame['filename']}:{frame['name']}" for frame in frames).replace("\\", "/")
    return next((role for role, pattern in _BY_STACK.items() if pattern.search(text)), UNKNOWN)


def _holders_of(snapshot: DeviceSnapshot, count: int, blocks: Iterable[LiveBlock]) -> list[Holder]:
    """For blocks that are live once so many events have passed, and whose allocation is on record."""
    has_stacks = any(event.get("frames") for event in snapshot.events)
    over = {role: _end_of(role, snapshot, count, has_stacks=has_stacks) for role in (_BACKWARD, _UPDATE)}
    holders = []
    for block in blocks:
        frames = block.frames or []
        role = purpose = _role(frames, has_stacks=has_stacks)
        # Gradients outlast their backward pass, and an optimizer's state its update.
        if role in over:
            outlasts = block.freed is None or block.freed > over[role]
            lasting, passing = ("gradients", "activations") if role == _BACKWARD else ("optimizer", "workspace")
            is_state = role == _UPDATE and any(frame["name"] == "_init_group" for frame in frames)
            purpose = lasting if outlasts or is_state else passing
        lines = (frame_text(frame["filename"], frame["line"], frame["name"]) for frame in _in_python(frames))
        phase = {_BACKWARD: "backward", "activations": "forward"}.get(role)
        holders.append(Holder(_module_path(frames), phase, next(filter(None, lines), None), purpose))
    return holders


def _end_of(role: str, snapshot: DeviceSnapshot, count: int, *, has_stacks: bool) -> int:
    """The first allocation from here on that is for something else. Before any, the pass is already over."""
    places = np.flatnonzero(snapshot.action[max(count - 1, 0) :] == ALLOC) + max(count - 1, 0)
    for place in places.tolist():
        if _role(snapshot.events[place].get("frames") or [], has_stacks=has_stacks) != role:
            return int(place) - (place < count)
    return len(snapshot.events)


def _in_python(frames: list[Record]) -> list[Record]:
    return [frame for frame in frames if frame["filename"].endswith((".py", ">"))]


def _module_path(frames: list[Record]) -> str:
    """A stack has no classes, so each module is called after the file of its `forward`."""
    files = (frame["filename"].replace("\\", "/") for frame in reversed(frames) if frame["name"] == "forward")
    names = [file.rpartition("/")[2].removesuffix(".py") for file in files if not file.endswith("/container.py")]
    return "/".join(names) or NO_MODULE


def _failure(snapshot: DeviceSnapshot) -> Arrays:
    """The last allocation that ran out of memory, as a row of `failures`; or no row."""
    rows = []
    for place in np.flatnonzero(snapshot.action == FAILURE)[-1:].tolist():
        event, live, reserved = snapshot.events[place], snapshot.allocated[place], snapshot.reserved[place]
        free = max(reserved - live, 0), snapshot.largest_free_after(place), snapshot.device_free_at(place)
        rows.append((event["size"], live, *free))
    names = "failed_bytes", "live_bytes", "free_bytes", "largest_free_bytes", "device_free_bytes"
    table: Arrays = dict(zip(names, np.array(rows, np.int64).reshape(-1, len(names)).T, strict=True))
    fits_device = table["failed_bytes"] + _MOST_ROUNDING <= table["device_free_bytes"]
    fits_in_pieces = table["failed_bytes"] <= table["free_bytes"] + table["device_free_bytes"]
    cause = np.select([fits_device, fits_in_pieces], ["limit", "fragmentation"], "live memory")
    return table | {"cause": cause.astype(object)}
