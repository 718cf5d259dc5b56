"""HCCL's ibverbs (RoCE) transport: its checks, memory lookups and work requests, with its own result codes."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from msprof_cli.simulator.comm.link import (
    MOST_QUEUE_PAIRS,
    NOTIFY_BYTES,
    QueuePairs,
    WorkRequest,
    cut,
    split_over_queue_pairs,
)

# These are HCCL's own constants.
_DEVICE_IDS = range(32)
_MOST_CUSTOM_BYTES = 2 << 20
_HEADER_BYTES, _QP_COUNT_BYTES, _BUFFER_COUNT_BYTES, _MEMORY_MESSAGE_BYTES = 5, 4, 8, 48
_USER_MEMORY_MESSAGES, _DRAIN_MESSAGES = 5, 2


class Region(NamedTuple):
    address: int
    size: int
    key: int
    device_address: int = 0
    """Where the region starts for the network card. IO ranges have none, since they are not translated."""


class Location(NamedTuple):
    address: int
    key: int


class RegionTable:
    def __init__(self, regions: Sequence[Region]) -> None:
        # Of exact duplicates, the first keeps its key.
        distinct = {(region.address, region.size): region for region in reversed(regions) if region.size}
        self._regions = sorted(distinct.values())

    @property
    def overlaps(self) -> bool:
        return any(first.address + first.size > second.address for first, second in pairwise(self._regions))

    def find(self, address: int, length: int) -> Location | None:
        """The whole span must lie in one region, even if the next one touches it."""
        after = bisect_right(self._regions, address, key=lambda region: region.address)
        region = self._regions[after - 1] if after else None
        if region is None or address + length > region.address + region.size:
            return None
        return Location(region.device_address + address - region.address, region.key)


class IoRanges(NamedTuple):
    input: Region = Region(0, 0, 0)
    output: Region = Region(0, 0, 0)

    def sized_like(self, other: "IoRanges") -> "IoRanges":
        return IoRanges(self.input._replace(size=other.input.size), self.output._replace(size=other.output.size))

    def find(self, address: int, length: int) -> Location | None:
        """As in HCCL, only the start is tested, whatever the length, and the output range includes its end."""
        if 0 <= address - self.input.address < self.input.size:
            return Location(address, self.input.key)
        return Location(address, self.output.key) if 0 <= address - self.output.address <= self.output.size else None


class HcclResult(IntEnum):
    SUCCESS, PARA, PTR, MEMORY, INTERNAL, NOT_SUPPORT, NOT_FOUND, UNAVAIL, SYSCALL, TIMEOUT = range(10)
    OPEN_FILE_FAILURE, TCP_CONNECT, ROCE_CONNECT, TCP_TRANSFER, ROCE_TRANSFER, RUNTIME, DRV = range(10, 17)
    PROFILING, CCE, NETWORK, AGAIN, REMOTE, SUSPENDING, OPRETRY_FAIL, OOM = range(17, 25)


@dataclass(frozen=True)
class HostTransport:
    """The host's side, which sets a connection up. A `has_` field that is false stands for a null pointer."""

    qps: int = 1
    notifies: int = 0
    user_memory: bool = False
    drain: bool = False
    independent_op: bool = False
    user_buffers: int = 0
    custom_bytes: int = 0
    hybrid: bool = False
    family: str = "A2"
    aicpu: bool = False
    single_op: bool = False
    """Single-op mode that is not offloaded."""
    device_id: int = 0
    has_input: bool = True
    has_output: bool = True
    has_notify_pool: bool = True
    has_dispatcher: bool = True
    has_socket: bool = True

    def init(self) -> HcclResult:
        failures = (
            (self.user_memory and not (self.has_input and self.has_output and self.has_notify_pool), HcclResult.PTR),
            (self.drain and not self.has_notify_pool, HcclResult.PTR),
            (not self.has_dispatcher, HcclResult.PTR),
            (self.device_id not in _DEVICE_IDS, HcclResult.INTERNAL),
            (self.custom_bytes > _MOST_CUSTOM_BYTES, HcclResult.PARA),
            (not self.has_socket, HcclResult.INTERNAL),
        )
        return next((result for failed, result in failures if failed), HcclResult.SUCCESS)

    @property
    def exchange_bytes(self) -> int:
        """What the two ends send each other over the socket, to describe their memory and notifies."""
        multi_qp = self.qps > 1 and self.family in ("A2", "A3") and (self.aicpu or self.single_op)
        total, messages = _HEADER_BYTES, self.qps * self.notifies
        if multi_qp:
            total += _QP_COUNT_BYTES
        if self.user_memory:
            messages += _USER_MEMORY_MESSAGES + (self.qps if multi_qp else 0)
        if self.drain:
            messages += _DRAIN_MESSAGES
        if self.independent_op:
            total += _BUFFER_COUNT_BYTES + _MEMORY_MESSAGE_BYTES * self.user_buffers
        if not self.hybrid:
            total += self.custom_bytes
        return total + _MEMORY_MESSAGE_BYTES * messages


class BatchEntry(NamedTuple):
    """One transfer of a batch. A read has a remote source, and a write a remote destination."""

    operation: str
    destination: int | None
    source: int | None
    length: int


@dataclass
class DeviceTransport:
    """The device's side, which posts requests. Giving regions turns region mode on; otherwise IO ranges apply."""

    queue_pairs: QueuePairs = field(default_factory=QueuePairs)
    qp_infos: int = 1
    """The queue pairs that the host handed over: the main one, and the others."""
    device_id: int = 0
    local_regions: Sequence[Region] = ()
    remote_regions: Sequence[Region] = ()
    local_ranges: IoRanges = field(default_factory=IoRanges)
    remote_ranges: IoRanges = field(default_factory=IoRanges)
    posted: list[WorkRequest] = field(default_factory=list, init=False)
    doorbells: list[int] = field(default_factory=list, init=False)
    _regions: tuple[RegionTable, RegionTable] | None = field(default=None, init=False)

    def init(self) -> HcclResult:
        qps = self.queue_pairs.per_connection
        counts_agree = self.qp_infos == qps + 1 or qps == self.qp_infos == 1
        if not 1 <= qps <= MOST_QUEUE_PAIRS or not counts_agree or self.device_id not in _DEVICE_IDS:
            return HcclResult.INTERNAL
        if self.local_regions or self.remote_regions:
            tables = RegionTable(self.remote_regions), RegionTable(self.local_regions)
            if any(table.overlaps for table in tables):
                return HcclResult.INTERNAL
            self._regions = tables
        return HcclResult.SUCCESS

    @property
    def region_mode(self) -> bool:
        return self._regions is not None

    def resolve(self, remote_address: int, local_address: int, length: int) -> tuple[HcclResult, WorkRequest | None]:
        """The addresses and keys that go on the wire. Remote IO ranges borrow the sizes of the local ones."""
        far, near = self._regions or (self.remote_ranges.sized_like(self.local_ranges), self.local_ranges)
        remote, local = far.find(remote_address, length), near.find(local_address, length)
        if remote is None or local is None:
            return HcclResult.INTERNAL, None
        return HcclResult.SUCCESS, WorkRequest(length, remote.address, local.address, remote.key, local.key)

    def batch(self, entries: Sequence[BatchEntry] | None) -> HcclResult:
        """Post all of the entries, or none."""
        if entries is None:
            return HcclResult.PTR
        requests = []
        for operation, destination, source, length in entries:
            if operation not in ("read", "write"):
                return HcclResult.NOT_SUPPORT
            if not destination or not source:
                return HcclResult.PTR
            remote, local = (source, destination) if operation == "read" else (destination, source)
            result, request = self.resolve(remote, local, length)
            if request is None:
                return result
            requests += cut(request._replace(operation=operation))
        self._post(split_over_queue_pairs(requests, self.queue_pairs))
        return HcclResult.SUCCESS

    def _post(self, requests: list[WorkRequest]) -> None:
        used = sorted({request.qp for request in requests})
        self.posted += requests
        if not self.region_mode:  # That mode leaves the notify's size at 0, so none is written.
            self.posted += [WorkRequest(NOTIFY_BYTES, operation="notify", qp=qp) for qp in used]
        self.doorbells += used
