"""A link between two devices: the work requests into which HCCL cuts a transfer, and their tasks and time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from msprof_cli.simulator.chip import Chip

# These are HCCL's own constants.
LARGEST_REQUEST_BYTES = 2 << 30
MOST_QUEUE_PAIRS = 32
MAIN_QP = 0
NOTIFY_BYTES = 4
_ALIGNMENT = 128
LARGEST_SDMA_BYTES = 4 << 30
_SERVER_LINKS = {"A2": "HCCS", "A3": "HCCS_SW", "310P": "PCIE", "950": "UB", "GPU": "NVLINK"}


class QueuePairs(NamedTuple):
    """HCCL_RDMA_QPS_PER_CONNECTION and HCCL_MULTI_QP_THRESHOLD."""

    per_connection: int = 1
    threshold_bytes: int = 512 << 10


class WorkRequest(NamedTuple):
    length: int
    remote_address: int = 0
    local_address: int = 0
    remote_key: int = 0
    local_key: int = 0
    operation: str = "write"
    qp: int = MAIN_QP

    def part(self, offset: int, length: int) -> "WorkRequest":
        return self._replace(
            length=length, remote_address=self.remote_address + offset, local_address=self.local_address + offset
        )


def cut(request: WorkRequest, largest: int = LARGEST_REQUEST_BYTES) -> list[WorkRequest]:
    """Whole pieces and a rest; nothing for a length of 0."""
    return [request.part(at, min(largest, request.length - at)) for at in range(0, request.length, largest)]


def split_over_queue_pairs(requests: Sequence[WorkRequest], queue_pairs: QueuePairs) -> list[WorkRequest]:
    """The longest request decides how many queue pairs are used, and then every request is cut in that many parts."""
    longest = max((request.length for request in requests), default=0)
    used = min(queue_pairs.per_connection, -(-longest // queue_pairs.threshold_bytes))
    if used <= 1:
        return list(requests)
    parts = []
    for request in requests:
        share = request.length // _ALIGNMENT // used * _ALIGNMENT
        lengths = [share] * (used - 1) + [request.length - share * (used - 1)]
        parts += [request.part(at * share, length)._replace(qp=at + 1) for at, length in enumerate(lengths) if length]
    return parts


class SubTask(NamedTuple):
    """Times count from the moment when every rank has reached the call."""

    name: str
    start_ns: int
    end_ns: int
    size_bytes: int = 0
    link: str | None = None
    rdma_type: str | None = None
    from_arrival: bool = False
    """It starts earlier: as soon as this rank reaches the call."""
    peer: int | None = None
    plane: int = 0

    @property
    def transport(self) -> str:
        if self.rdma_type:
            return "RDMA"
        return "LOCAL" if self.name == "Notify_Wait" else "SDMA"


@dataclass(frozen=True)
class DeviceLink:
    kind: str
    bytes_per_ns: float
    latency_ns: int
    issue_ns: int
    """The time to queue one request, which limits the rate of small ones."""
    gap_ns: int
    """The time that the wire stands idle for each request."""
    queue_pairs: QueuePairs

    @classmethod
    def of(cls, chip: Chip, section: Literal["server", "network"], queue_pairs: QueuePairs) -> Self:
        """The queue pairs matter only on the network."""
        return cls(
            "ROCE" if section == "network" else _SERVER_LINKS[chip.family],
            chip[f"{section}.gb_per_s"] * chip[f"{section}.efficiency"],
            chip.ns(f"{section}.latency_us"),
            max(1, chip.ns(f"{section}.issue_us")),
            chip.ns(f"{section}.gap_us"),
            queue_pairs,
        )

    @property
    def is_rdma(self) -> bool:
        return self.kind == "ROCE"

    def slowed(self, factor: float) -> "DeviceLink":
        return replace(self, bytes_per_ns=self.bytes_per_ns / factor)

    def requests(self, size_bytes: int) -> list[WorkRequest]:
        if self.is_rdma:
            return split_over_queue_pairs(cut(WorkRequest(size_bytes)), self.queue_pairs)
        return cut(WorkRequest(size_bytes), LARGEST_SDMA_BYTES)

    def _wire_ns(self, request: WorkRequest) -> int:
        return max(self.issue_ns, self.gap_ns + round(request.length / self.bytes_per_ns))

    def transfer_ns(self, size_bytes: int, entries: int = 1) -> int:
        """A batch of `entries` blocks, then a notify on each queue pair. All queue pairs share the one wire."""
        requests = self.requests(size_bytes)
        notifies = len({request.qp for request in requests})
        return entries * sum(map(self._wire_ns, requests)) + notifies * self.issue_ns + self.latency_ns

    def transfer(self, size_bytes: int, entries: int = 1, *, at_ns: int = 0, reduces: bool = False) -> list[SubTask]:
        """The sender's tasks. An RDMASend only queues its request: the wire's time shows in the wait after it."""
        requests = self.requests(size_bytes)
        tasks, clock = [], at_ns
        for request in requests * entries:
            if self.is_rdma:
                end = clock + self.issue_ns
                tasks.append(SubTask("RDMASend", clock, end, request.length, self.kind, "RDMA_SEND_PAYLOAD"))
            else:
                end = clock + self._wire_ns(request)
                tasks.append(SubTask("Reduce_Inline" if reduces else "Memcpy", clock, end, request.length, self.kind))
            clock = end
        for _ in {request.qp for request in requests}:
            end = clock + self.issue_ns
            notify = SubTask("RDMASend", clock, end, NOTIFY_BYTES, self.kind, "RDMA_SEND_NOTIFY")
            tasks.append(notify if self.is_rdma else SubTask("Notify_Record", clock, end))
            clock = end
        return [*tasks, SubTask("Notify_Wait", clock, at_ns + self.transfer_ns(size_bytes, entries))]
