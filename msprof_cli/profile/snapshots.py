"""What a memory snapshot's stacks say: who holds each block at the peak and what for, and why an allocation failed."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from msprof_cli.arrays import Arrays
from msprof_cli.readers.snapshot import ALLOC, FAILURE, DeviceSnapshot, LiveBlock, Record
from msprof_cli.trace.calls import frame_text
from msprof_cli.trace.tree import NO_MODULE

UNKNOWN = "unknown"
_BACKWARD, _UPDATE = "backward", "update"
# Tried on a stack's lines of `file:function`. The first that fits decides.
_BY_STACK = {
    "kv cache": re.compile(r"kv_?cache\w*$|cache_utils\.py|memory_pool\.py", re.IGNORECASE | re.MULTILINE),
    "communication": re.compile(
        r"distributed_c10d\.py|:_ddp_init_helper|_rebuild_buckets|pynccl|pyhccl|custom_all_reduce"
    ),
    _UPDATE: re.compile(r"/optim(izers?)?/"),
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


def _role(frames: list[Record], *, has_stacks: bool) -> str:
    """Backward runs on a thread that has no Python frames."""
    if not frames:
        return _BACKWARD if has_stacks else UNKNOWN
    text = "\n".join(f"{frame['filename']}:{frame['name']}" for frame in frames).replace("\\", "/")
    return next((role for role, pattern in _BY_STACK.items() if pattern.search(text)), UNKNOWN)


def holders_of(snapshot: DeviceSnapshot, count: int, blocks: Iterable[LiveBlock]) -> list[Holder]:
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


def failure_of(snapshot: DeviceSnapshot) -> Arrays:
    """The last allocation that ran out of memory, as a row of `failures`; or no row."""
    rows = []
    for place in np.flatnonzero(snapshot.action == FAILURE)[-1:].tolist():
        event, live, reserved = snapshot.events[place], snapshot.allocated[place], snapshot.reserved[place]
        free = max(reserved - live, 0), snapshot.largest_free_after(place), event.get("device_free", 0)
        rows.append((event["size"], live, *free))
    names = "failed_bytes", "live_bytes", "free_bytes", "largest_free_bytes", "device_free_bytes"
    table: Arrays = dict(zip(names, np.array(rows, np.int64).reshape(-1, len(names)).T, strict=True))
    would_fit = table["failed_bytes"] <= table["free_bytes"] + table["device_free_bytes"]
    return table | {"cause": np.where(would_fit, "fragmentation", "live memory").astype(object)}
