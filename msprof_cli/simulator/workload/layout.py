"""Which ranks work together."""

from typing import NamedTuple

MOST_RANKS = 4096
NEIGHBOURS = ("next", "previous")
_ROLES = ("tp", "dp", "pp", "ep", "edp")


class Grid(NamedTuple):
    """A group has `width` ranks, which are `stride` apart."""

    width: int
    stride: int


class Layout(NamedTuple):
    """Tensor-parallel ranks are neighbours, then data-parallel ones, then pipeline stages, as in Megatron."""

    tp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1
    """Neighbouring ranks of a stage that share out the experts. Those with the same experts are an `edp` group."""

    @property
    def stage_size(self) -> int:
        return self.tp * self.dp

    @property
    def ranks(self) -> int:
        return self.stage_size * self.pp

    def ranks_of(self, stage: int) -> range:
        return range(stage * self.stage_size, (stage + 1) * self.stage_size)

    def grid(self, group: str) -> Grid:
        sides = {"tp": (self.tp, 1), "dp": (self.dp, self.tp), "ep": (self.ep, 1)}
        return Grid(self.stage_size // self.ep, self.ep) if group == "edp" else Grid(*sides[group])

    def members(self, group: str, rank: int) -> tuple[int, ...]:
        """Each pair of neighbouring stages has a communicator of its own."""
        if group in NEIGHBOURS:
            return (rank, rank + self.stage_size) if group == "next" else (rank - self.stage_size, rank)
        width, stride = self.grid(group)
        first = rank - rank // stride % width * stride
        return tuple(range(first, first + width * stride, stride))

    def communicator(self, group: str, rank: int) -> "Communicator":
        members = self.members(group, rank)
        role = "pp" if group in NEIGHBOURS else group
        # No two communicators have both their role and their first rank in common.
        number = 1 + _ROLES.index(role) * self.ranks + members[0]
        return Communicator(number, role, members)


class Communicator(NamedTuple):
    number: int
    role: str
    members: tuple[int, ...]
