"""The traffic between ranks: each rank's part of the matrix, under the job's rank numbers."""

from collections.abc import Mapping, Sequence

from msprof_cli.words import counted

from .groups import JobGroups

TOTAL = "Total Op Info"
LinkKey = tuple[str, str, str, str, int, int]
"""Step, kind of call, group, statistic (such as allreduce-top1), source and destination."""
Traffic = tuple[str | None, str | None, float, float]
"""Transport, the call's name, MB and ms."""
RankLinks = Sequence[tuple[LinkKey, Traffic]]
"""As a rank records them: it numbers ranks within their group."""


def job_links(links: Mapping[int, RankLinks], groups: JobGroups, warnings: list[str]) -> dict[LinkKey, Traffic]:
    ranks = _job_ranks(links, groups)
    merged: dict[LinkKey, Traffic] = {}
    unplaced = set()
    for own in links.values():
        for (step, kind, group, statistic, source, target), traffic in own:
            sender, receiver = ranks.get((group, source)), ranks.get((group, target))
            if sender is None or receiver is None:
                unplaced.add((group, source, target))
            else:
                add_traffic(merged, (step, kind, group, statistic, sender, receiver), traffic)
    if unplaced:
        warnings.append(
            f"The matrix leaves out {counted(len(unplaced), 'link')} whose ranks are unknown. "
            "Profile every rank, or record parallel_group_info in the profiler's metadata."
        )
    return merged


def add_traffic(links: dict[LinkKey, Traffic], key: LinkKey, traffic: Traffic) -> None:
    if (earlier := links.get(key)) is None:
        links[key] = traffic
    else:
        links[key] = (*earlier[:2], earlier[2] + traffic[2], earlier[3] + traffic[3])


def is_sample(statistic: str) -> bool:
    """Whether it is one call picked by its bandwidth, which the total of its op already counts."""
    return "top" in statistic or "middle" in statistic or "bottom" in statistic


def ratio(part: float, whole: float) -> float:
    return round(part / whole, 4) if whole else 0


def _job_ranks(links: Mapping[int, RankLinks], groups: JobGroups) -> dict[tuple[str, int], int]:
    """By group and number in it. Without metadata, a rank's copies to itself give its number away."""
    ranks = {(group, place): rank for group, own in groups.members().items() for place, rank in enumerate(own)}
    for rank, recorded in links.items():
        for (_, _, group, _, source, target), _ in recorded:
            if source == target:
                ranks.setdefault((group, source), rank)
    return ranks
