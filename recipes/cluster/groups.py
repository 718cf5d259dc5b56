"""The communication groups of a job, and the pipeline stages that they imply."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .metadata import JobMetadata, NamedGroup, group_hash

COLLECTIVE, P2P = "collective", "p2p"
GroupUse = tuple[str, str]
"""A kind of call, and the hash of a group in which it was made."""


class MappedGroup(NamedTuple):
    """The fields have msprof-analyze's names."""

    type: str
    rank_set: list[int]
    group_name: str
    group_id: str
    pg_name: str


class JobGroups:
    def __init__(self, uses: Mapping[int, Iterable[GroupUse]], metadata: Iterable[JobMetadata]) -> None:
        self.callers: dict[GroupUse, list[int]] = defaultdict(list)
        """The captured ranks that made such calls."""
        for rank in sorted(uses):
            for use in dict.fromkeys(uses[rank]):
                self.callers[use].append(rank)
        recorded = {name: group for own in metadata for name, group in own.parallel_group_info.items()}
        self._named = {group_hash(name): (name, group) for name, group in recorded.items()}

    def members(self) -> dict[str, list[int]]:
        """By hash, for the groups that the metadata lists. A rank's place in the list is its number in the group."""
        return {hashed: sorted(group.global_ranks) for hashed, (_, group) in self._named.items()}

    def mapping(self) -> list[MappedGroup]:
        rows = []
        for (kind, hashed), callers in sorted(self.callers.items()):
            name, group = self._named.get(hashed, ("", NamedGroup()))
            rows.append(MappedGroup(kind, sorted(group.global_ranks) or callers, hashed, name, group.group_name))
        return rows

    def stages(self) -> list[list[int]]:
        """Ranks are of one stage if collectives join them, leaving out groups with two ranks of one pipeline."""
        rows = self.mapping()
        pipelines = _joined(row.rank_set for row in rows if row.type == P2P and row.pg_name.lower().startswith("pp"))
        if not pipelines:
            return []
        collectives = [row.rank_set for row in rows if row.type == COLLECTIVE]
        within_stage = (ranks for ranks in collectives if all(len(one.intersection(ranks)) < 2 for one in pipelines))
        return sorted(map(sorted, _joined(within_stage)))


def _joined(groups: Iterable[list[int]]) -> list[set[int]]:
    """The unions of groups that share a rank."""
    unions: list[set[int]] = []
    for group in map(set, groups):
        touched = [union for union in unions if not union.isdisjoint(group)]
        unions = [*(union for union in unions if union.isdisjoint(group)), group.union(*touched)]
    return unions
