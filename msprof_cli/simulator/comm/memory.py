"""The memory that an RDMA connection may touch, and the keys that open it."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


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
    input: Region
    output: Region

    def sized_like(self, other: "IoRanges") -> "IoRanges":
        return IoRanges(self.input._replace(size=other.input.size), self.output._replace(size=other.output.size))

    def find(self, address: int, length: int) -> Location | None:
        """As in HCCL, only the start is tested, whatever the length, and the output range includes its end."""
        if 0 <= address - self.input.address < self.input.size:
            return Location(address, self.input.key)
        return Location(address, self.output.key) if 0 <= address - self.output.address <= self.output.size else None
