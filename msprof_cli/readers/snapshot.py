"""Memory snapshots, from torch.cuda.memory._dump_snapshot or torch_npu's twin.

A snapshot has the allocator's state when it was taken, and maybe the events that led there. The history may begin late,
so everything is counted backwards from that state.
"""

import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from msprof_cli.arrays import Ints
from msprof_cli.errors import InputError
from msprof_cli.readers.files import COPY_AGAIN
from msprof_cli.readers.flight.plain_pickle import load_plain
from msprof_cli.readers.formats import Family, Format, Probe, ReadOptions, Source

Record = dict[str, Any]
ONLY_FOR_MEMORY = "`msprof-cli memory` reads those. For this command, pass a profile."
ALLOC, FREE, RESERVE, RELEASE, FAILURE, OTHER = range(6)
_ACTIONS = {"alloc": ALLOC, "segment_alloc": RESERVE, "segment_map": RESERVE, "oom": FAILURE}
_ACTIONS |= {"segment_free": RELEASE, "segment_unmap": RELEASE, "free_requested": FREE, "free": FREE}
_MOST_BYTES = 2**44  # No device holds 16 TiB, and so the sums cannot overflow.
DAMAGE = (KeyError, TypeError, ValueError, AttributeError, OverflowError, IndexError)


class LiveBlock(NamedTuple):
    size: int
    frames: list[Record] | None
    """Where it was allocated, the innermost first. None if that was before the history."""
    freed: int | None
    """The event that frees it."""


@dataclass(frozen=True)
class DeviceSnapshot:
    segments: list[Record]
    events: list[Record]

    @cached_property
    def action(self) -> Ints:
        return np.array([_ACTIONS.get(event["action"], OTHER) for event in self.events], np.int8)

    @cached_property
    def _size(self) -> Ints:
        size = np.array([event.get("size", 0) for event in self.events], np.int64)
        if len(size) and (size.min() < 0 or size[self.action != FAILURE].max(initial=0) > _MOST_BYTES):
            raise ValueError("an event has an impossible size")
        return size

    @cached_property
    def _live_at_end(self) -> dict[int, LiveBlock]:
        """By address. Events have the sizes that were asked for, so with a history blocks count alike."""
        live = {}
        for segment in self.segments:
            address = segment["address"]
            for block in segment["blocks"]:
                address = block.get("address", address)
                if block["state"] == "active_allocated":
                    size = block.get("requested_size", block["size"]) if self.events else block["size"]
                    live[address] = LiveBlock(int(size), block.get("frames") or None, None)
                address += block["size"]
        return live

    def _totals(self, at_end: int, rises: int, falls: int) -> Ints:
        """Before the first event, and after each."""
        if not 0 <= at_end <= _MOST_BYTES:
            raise ValueError("a block or a segment has an impossible size")
        change = self._size * (self.action == rises) - self._size * (self.action == falls)
        running = np.append(0, np.cumsum(change))
        return np.asarray((running + (at_end - running[-1])).clip(0))

    @cached_property
    def allocated(self) -> Ints:
        return self._totals(sum(block.size for block in self._live_at_end.values()), ALLOC, FREE)

    @cached_property
    def reserved(self) -> Ints:
        return self._totals(sum(int(segment["total_size"]) for segment in self.segments), RESERVE, RELEASE)

    def live_after(self, count: int) -> dict[int, LiveBlock]:
        """By address, once so many events have passed. The block that was allocated last comes first."""
        live, action = dict(self._live_at_end), self.action.tolist()
        for place in range(len(action) - 1, count - 1, -1):
            if action[place] == ALLOC:
                live.pop(self.events[place]["addr"], None)
            elif action[place] == FREE:
                live[self.events[place]["addr"]] = LiveBlock(self.events[place]["size"], None, place)
        recorded = {}
        for place in np.flatnonzero(self.action[:count] == ALLOC)[::-1].tolist():
            event = self.events[place]
            if block := live.pop(event["addr"], None):
                recorded[event["addr"]] = block._replace(frames=event.get("frames") or block.frames or [])
                if not live:
                    break
        return recorded | live

    def device_free_at(self, failure: int) -> int:
        """What the driver still had when that event ran out of memory."""
        free = int(self.events[failure].get("device_free", 0))
        if not 0 <= free <= _MOST_BYTES:
            raise ValueError("a failure has an impossible size")
        return free

    def largest_free_after(self, count: int) -> int:
        """The longest stretch of any segment that no live block is in."""
        segments = {segment["address"]: segment["total_size"] for segment in self.segments}
        for event, action in zip(reversed(self.events[count:]), self.action[count:][::-1].tolist(), strict=True):
            if action == RESERVE:
                segments.pop(event["addr"], None)
            elif action == RELEASE:
                segments[event["addr"]] = event["size"]
        blocks = sorted((address, address + block.size) for address, block in self.live_after(count).items())
        starts, ends = np.array(blocks, np.uint64).reshape(-1, 2).T
        largest = 0
        for address, size in segments.items():
            inside = slice(*np.searchsorted(starts, np.array([address, address + size], np.uint64)))
            free = zip([address, *ends[inside].tolist()], [*starts[inside].tolist(), address + size], strict=True)
            largest = max(largest, *(end - start for start, end in free))
        return largest


def read_snapshot(path: Path) -> list[DeviceSnapshot]:
    """One for each device that has memory or events. Raises one of `DAMAGE` where a record is not as it should be."""
    content = load_plain(path)
    if not isinstance(content, dict) or "segments" not in content:
        raise InputError(path, "it is no memory snapshot, since it has no segments", COPY_AGAIN)
    histories = dict(enumerate(content.get("device_traces") or []))
    devices = {segment.get("device", 0) for segment in content["segments"]} | {
        key for key in histories if histories[key]
    }
    return [
        DeviceSnapshot(
            [part for part in content["segments"] if part.get("device", 0) == device], histories.get(device, [])
        )
        for device in sorted(devices)
    ]


def _is_snapshot(probe: Probe) -> bool:
    return probe.head.startswith(pickle.PROTO) and (b"segments" in probe.head or b"device_traces" in probe.head)


def _refuse(source: Source, _options: ReadOptions) -> NoReturn:
    raise InputError(source.path, "it is a memory snapshot, with no kernels and no calls", ONLY_FOR_MEMORY)


SNAPSHOTS = Family("snapshot", "memory snapshots", timed=False)
SNAPSHOT = Format("memory-snapshot", SNAPSHOTS, _is_snapshot, _refuse, has_work=False)
