"""How HCCL turns a transfer into RDMA work requests."""

from collections.abc import Sequence
from typing import NamedTuple

LARGEST_REQUEST_BYTES = 2 << 30
MOST_QUEUE_PAIRS = 32
MAIN_QP = 0
NOTIFY_BYTES = 4
_ALIGNMENT = 128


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
