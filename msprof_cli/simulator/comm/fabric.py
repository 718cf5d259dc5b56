"""Communication between the ranks of a job, which fill one server after another, by HCCL's cost formulas."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msprof_cli.errors import UsageError
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.comm.link import DeviceLink, QueuePairs, SubTask
from msprof_cli.simulator.kernel import DTYPES

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")
# HCCL_BUFFSIZE: a longer collective goes through the staging buffer in several rounds.
_STAGING_BYTES = 200 << 20
_LARGEST_BYTES = 1 << 40  # No device holds as much, and its requests would be too many to list.


class Effort(NamedTuple):
    """A collective takes `steps` in a row. It sends `sent` buffers over one link, and reduces `reduced` of them."""

    steps: int
    sent: float
    reduced: float = 0


def _check_algorithm(op: str, algorithm: str) -> None:
    if (op == "all_to_all") != (algorithm == "pairwise"):
        raise UsageError(f"{op} cannot use {algorithm}: all_to_all uses pairwise, and nothing else does.")


def _effort(op: str, algorithm: str, ranks: int) -> Effort:
    _check_algorithm(op, algorithm)
    others, doublings = (ranks - 1) / ranks, math.ceil(math.log2(ranks))
    if algorithm == "pairwise":
        return Effort(ranks - 1, others)
    if op == "broadcast" and algorithm in ("ring", "rhd"):
        steps = ranks - 1 if algorithm == "ring" else doublings
        return Effort(steps, steps)
    if algorithm == "mesh":
        half = Effort(1, 1 / ranks, others)
    elif algorithm == "rhd" and ranks.bit_count() > 1:
        # Ranks beyond a power of two first fold into a partner. HCCL gives the formula for AllReduce; this is half.
        volume = 2 - 2.0 ** (1 - doublings)
        half = Effort(doublings, volume, volume)
    else:
        half = Effort(ranks - 1 if algorithm == "ring" else doublings, others, others)
    # These two scatter the buffer and then gather it. The others are one such half.
    repeats = 2 if op in ("all_reduce", "broadcast") else 1
    return Effort(repeats * half.steps, repeats * half.sent, half.reduced if "reduce" in op else 0)


def bus_factor(op: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines it."""
    others = (ranks - 1) / ranks
    return {"all_reduce": 2 * others, "broadcast": 1.0}.get(op, others)


class Exchange(NamedTuple):
    """One communication call: a collective, `send` or `recv`."""

    op: str
    group: str
    """tp, dp, or the `next` or `previous` pipeline stage."""
    elements: int
    """The size of the whole buffer, or of one entry of a batch."""
    dtype: str
    blocks_compute: bool = True
    entries: int = 1

    @property
    def size_bytes(self) -> int:
        return self.elements * DTYPES[self.dtype].width

    @property
    def is_point_to_point(self) -> bool:
        return self.op in ("send", "recv")


class SlowLink(NamedTuple):
    ranks: tuple[int, int]
    factor: float


class Leg(NamedTuple):
    """One level of a call, among `width` ranks that are `stride` apart in the group."""

    algorithm: str
    link: DeviceLink
    width: int
    stride: int
    link_bytes: int
    duration_ns: int
    is_fitted: bool = False
    """Its time is from the chip's measured AllReduce, and not from HCCL's formula."""

    def peers(self, index: int) -> list[int]:
        """A mesh sends to all at once. Traffic of the other algorithms is shown on the link to the next rank."""
        place = index // self.stride % self.width
        places = range(1, self.width if self.algorithm == "mesh" else 2)
        return [index + ((place + ahead) % self.width - place) * self.stride for ahead in places]


@dataclass(frozen=True)
class Route:
    """How a call goes through one group, from the moment when all its ranks are ready."""

    exchange: Exchange
    members: tuple[int, ...]
    setup_ns: int
    legs: tuple[Leg, ...]
    slow_link: SlowLink | None

    def _link(self, leg: Leg, index: int, peer: int) -> DeviceLink:
        if self.slow_link and {self.members[index], self.members[peer]} == set(self.slow_link.ranks):
            return leg.link.slowed(self.slow_link.factor)
        return leg.link

    def _delay_ns(self, leg: Leg) -> int:
        """What the slow link adds to a leg: every rank needs the data that crosses it."""
        if not self.slow_link:
            return 0
        ends = [self.members.index(rank) for rank in self.slow_link.ranks if rank in self.members]
        links = [leg.link, *(self._link(leg, index, peer) for index in ends for peer in leg.peers(index))]
        times = [link.transfer_ns(leg.link_bytes, self.exchange.entries) for link in links]
        return max(times) - times[0]

    @property
    def is_slowed(self) -> bool:
        return any(map(self._delay_ns, self.legs))

    @cached_property
    def duration_ns(self) -> int:
        return self.setup_ns + sum(leg.duration_ns + self._delay_ns(leg) for leg in self.legs)

    @property
    def algorithm(self) -> str:
        return "-".join(leg.algorithm.upper() for leg in self.legs)

    def tasks(self, rank: int) -> list[SubTask]:
        """One rank's sub-tasks. Peers are indexes into the group, and each has a plane (a queue) of its own."""
        index, exchange = self.members.index(rank), self.exchange
        tasks = [SubTask("Notify_Wait", 0, 0, from_arrival=True, peer=self.legs[0].peers(index)[0])]
        if exchange.op == "recv":
            return [*tasks, SubTask("Notify_Wait", 0, self.duration_ns, peer=1 - index)]
        clock, plane = self.setup_ns, 0
        for leg in self.legs:
            for peer in leg.peers(index):
                plane = 0 if exchange.is_point_to_point else plane + 1
                link = self._link(leg, index, peer)
                sending = link.transfer(leg.link_bytes, exchange.entries, at_ns=clock, reduces="reduce" in exchange.op)
                tasks += [task._replace(peer=peer, plane=plane) for task in sending]
            clock += leg.duration_ns + self._delay_ns(leg)
        sent = max(task.end_ns for task in tasks)
        return [*tasks, SubTask("Notify_Wait", sent, clock)] if sent < clock else tasks


@dataclass(frozen=True)
class Fabric:
    chip: Chip
    devices_per_server: int | None = None
    algorithm: str | None = None
    """For the outermost level that a group spans. By default a mesh inside a server, and NHR between servers."""
    queue_pairs: QueuePairs = field(default_factory=QueuePairs)
    slow_link: SlowLink | None = None

    @property
    def server_size(self) -> int:
        return self.devices_per_server or int(self.chip["server.devices"])

    def route(self, exchange: Exchange, members: tuple[int, ...]) -> Route:
        if exchange.size_bytes > _LARGEST_BYTES:
            raise UsageError(f"One {exchange.op} would move more than the limit of 1 TiB. Make it smaller.")
        # Where servers hold unequal parts of the group, the inner level is the largest that divides them all.
        inner = math.gcd(*Counter(rank // self.server_size for rank in members).values())
        outer = len(members) // inner
        if exchange.is_point_to_point:
            link = DeviceLink.of(self.chip, "network" if outer > 1 else "server", self.queue_pairs)
            duration_ns = link.transfer_ns(exchange.size_bytes, exchange.entries)
            leg = Leg("pairwise", link, 2, 1, exchange.size_bytes, duration_ns)
            return Route(exchange, members, 0, (leg,), self.slow_link)
        setup_ns, legs = self.chip.ns("collective.fixed_us"), []
        if inner > 1:
            legs.append(self._inner_leg(exchange, inner, outer))
        if outer > 1:
            legs.append(self._outer_leg(exchange, inner, outer))
            setup_ns += round(2 * exchange.size_bytes / self.chip["collective.copy_gb_per_s"])
        return Route(exchange, members, setup_ns, tuple(legs), self.slow_link)

    def _inner_leg(self, exchange: Exchange, inner: int, outer: int) -> Leg:
        pairwise = exchange.op == "all_to_all"
        algorithm = "pairwise" if pairwise else "mesh"
        if self.algorithm and outer == 1:
            algorithm = self.algorithm
        link = DeviceLink.of(self.chip, "server", self.queue_pairs)
        if algorithm == "mesh":
            # Behind a switch, the peers share one lane.
            link = link.slowed(max(1, (inner - 1) / self.chip["server.lanes"]))
            if exchange.op == "all_reduce" and outer == 1 and "all_reduce.small_us" in self.chip.figures:
                return self._fitted_all_reduce(link, exchange.size_bytes, inner)
        size = exchange.size_bytes / (outer if pairwise else 1)
        return self._leg(algorithm, link, _effort(exchange.op, algorithm, inner), size, width=inner, stride=1)

    def _fitted_all_reduce(self, link: DeviceLink, size: int, ranks: int) -> Leg:
        """The quicker of two ways: one that starts at once and moves data slowly, and one that is the opposite."""
        chip, sent = self.chip, max(1, round(_effort("all_reduce", "mesh", ranks).sent * size))
        link = link.slowed(chip["server.efficiency"] / chip["all_reduce.link_efficiency"])
        at_peak_ns, wire_ns = size / chip["server.gb_per_s"], link.transfer_ns(sent)
        small_us = chip["all_reduce.small_us"] + ranks * chip["all_reduce.small_us_per_rank"]
        small_ns = 1000 * small_us + at_peak_ns / chip["all_reduce.small_efficiency"]
        large_ns = 1000 * chip["all_reduce.large_us"] + max(wire_ns, at_peak_ns / chip["all_reduce.large_efficiency"])
        return Leg("mesh", link, ranks, 1, sent, max(wire_ns, round(min(small_ns, large_ns))), is_fitted=True)

    def _outer_leg(self, exchange: Exchange, inner: int, outer: int) -> Leg:
        algorithm = self.algorithm or ("pairwise" if exchange.op == "all_to_all" else "nhr")
        _check_algorithm(exchange.op, algorithm)
        if algorithm == "mesh":
            raise UsageError(f"A mesh serves inside a server of {self.server_size} devices. Use ring, rhd or nhr.")
        link = DeviceLink.of(self.chip, "network", self.queue_pairs)
        if algorithm == "pairwise":
            work, size = Effort(inner * (outer - 1), (outer - 1) / outer), float(exchange.size_bytes)
        else:
            work, size = _effort(exchange.op, algorithm, outer), exchange.size_bytes / inner
        return self._leg(algorithm, link, work, size, width=outer, stride=inner)

    def _leg(self, algorithm: str, link: DeviceLink, work: Effort, size: float, *, width: int, stride: int) -> Leg:
        steps = work.steps * math.ceil(size / _STAGING_BYTES)
        sent = max(1, round(work.sent * size))
        sending_ns = max(steps * link.transfer_ns(-(-sent // steps)), link.transfer_ns(sent))
        reducing_ns = round(work.reduced * size / self.chip["collective.reduce_gb_per_s"])
        return Leg(algorithm, link, width, stride, sent, sending_ns + reducing_ns)
