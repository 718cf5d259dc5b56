"""Which ranks work together."""

from typing import NamedTuple

MOST_RANKS = 4096


class Layout(NamedTuple):
    """Tensor-parallel ranks are neighbours, then data-parallel ones, then pipeline stages, as in Megatron."""

    tp: int = 1
    dp: int = 1
    pp: int = 1

    @property
    def stage_size(self) -> int:
        return self.tp * self.dp

    @property
    def ranks(self) -> int:
        return self.stage_size * self.pp

    def ranks_of(self, stage: int) -> range:
        return range(stage * self.stage_size, (stage + 1) * self.stage_size)

    def members(self, group: str, rank: int) -> tuple[int, ...]:
        """Each pair of neighbouring stages has a communicator of its own."""
        if group == "tp":
            return tuple(range(rank - rank % self.tp, rank - rank % self.tp + self.tp))
        if group == "dp":
            return tuple(self.ranks_of(rank // self.stage_size)[rank % self.tp :: self.tp])
        return (rank, rank + self.stage_size) if group == "next" else (rank - self.stage_size, rank)

    def communicator(self, group: str, rank: int) -> "Communicator":
        members = self.members(group, rank)
        role = group if group in ("tp", "dp") else "pp"
        # No two communicators have both their role and their first rank in common.
        number = 1 + ("tp", "dp", "pp").index(role) * self.ranks + members[0]
        return Communicator(number, role, members)


class Communicator(NamedTuple):
    number: int
    role: str
    members: tuple[int, ...]
