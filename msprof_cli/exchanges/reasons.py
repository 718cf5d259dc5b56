"""Why a captured rank is late, and why stages are uneven, from the sums and the activity of the few ranks concerned."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import pandas as pd

from msprof_cli.arrays import Array
from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.exchanges.digest import time_by_name
from msprof_cli.exchanges.job import Job
from msprof_cli.profile.model import AUTO, Profile
from msprof_cli.profile.peers import merge_ranks
from msprof_cli.profile.stages import imbalance
from msprof_cli.profile.structures import choose_structure

_MOST_ACTIVITIES = 3


def profile_of(job: Job, ranks: Iterable[int]) -> Profile | None:
    """None if one of the ranks has calls but no kernels."""
    sums = {rank: job.sums_of(rank) for rank in sorted(ranks)}
    if not all(sums.values()):
        return None
    merged = cache(
        lambda structure: merge_ranks({rank: by_structure[structure] for rank, by_structure in sums.items()})
    )
    return merged(choose_structure(AUTO, lambda structure: [merged(structure)]))


def stage_imbalance(job: Job, stages: pd.DataFrame) -> Phrase | None:
    """The lightest stage's first rank against the heaviest stage's."""
    timed = stages.dropna(subset="compute_ns").sort_values("compute_ns")
    if len(timed) < 2:
        return None
    stage_of = {ranks[0]: stage for stage, ranks in timed[["stage", "ranks"]].iloc[[0, -1]].itertuples(index=False)}
    profile = profile_of(job, stage_of)
    if profile is None:
        return None
    return imbalance(replace(profile, ranks=profile.ranks.assign(stage=profile.ranks["rank"].map(stage_of))))


def compare_activity(job: Job, late_rows: Array, punctual_rows: Array, delay_ns: float) -> Phrase | None:
    """What one rank spent half of its delay more on, before some calls, than another did before its own."""
    late = job.activities[job.rank_of(late_rows[0])]
    punctual = job.activities[job.rank_of(punctual_rows[0])]
    if late is None or punctual is None:
        return None
    late_starts, punctual_starts = job["start"][late_rows], job["start"][punctual_rows]
    kernels, usual_kernels = time_by_name(late.kernels, late_starts), time_by_name(punctual.kernels, punctual_starts)
    if sum(kernels.values()) - sum(usual_kernels.values()) >= delay_ns / 2:
        by_growth = sorted(filter(None, kernels), key=lambda name: usual_kernels.get(name, 0) - kernels[name])
        return phrase("late_rank.evidence.computing", kernels=by_growth[:_MOST_ACTIVITIES])
    ranges, usual_ranges = time_by_name(late.host, late_starts), time_by_name(punctual.host, punctual_starts)
    # What the punctual rank's digest dropped must not pass for time that only the late rank spent.
    least_ns = delay_ns / 2 + punctual.longest_dropped_ns * len(punctual_rows)
    longer = [name for name, ns in ranges.items() if ns - usual_ranges.get(name, 0) >= least_ns]
    if longer:
        innermost_first = sorted(longer, key=ranges.__getitem__)
        return phrase("late_rank.evidence.host", ranges=innermost_first[:_MOST_ACTIVITIES])
    if sum(ranges.values()) - sum(usual_ranges.values()) >= least_ns:
        return phrase("late_rank.evidence.launching")
    return phrase("late_rank.evidence.nothing_recorded")
