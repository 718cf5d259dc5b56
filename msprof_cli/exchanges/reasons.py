"""Why a captured rank is late, and why stages are uneven, from the sums of the few ranks concerned."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import pandas as pd

from msprof_cli.arrays import Array
from msprof_cli.catalogue import Phrase, cause_name, phrase
from msprof_cli.exchanges.digest import time_by_name
from msprof_cli.exchanges.job import Job
from msprof_cli.profile.model import AUTO, Profile
from msprof_cli.profile.peers import merge_ranks
from msprof_cli.profile.stages import imbalance
from msprof_cli.profile.structures import choose_structure
from msprof_cli.profile.tables import unique_labels
from msprof_cli.profile.weights import MeanStep
from msprof_cli.trace.host import HOST_CAUSES, Cause
from msprof_cli.trace.tree import FIRST_MODULE_ID

# Ranks with the same work differ by less, from padding and from where their captures end.
_MORE_WORK = 1.1
# These do not say what the host was doing, which its ops and Python calls may.
_VAGUE_CAUSES = [Cause.HOST_WORK.label, Cause.LAUNCH_BOUND.label]
_MOST_ACTIVITIES = 3


def _profile_of(job: Job, ranks: Iterable[int]) -> Profile | None:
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
    profile = _profile_of(job, stage_of)
    if profile is None:
        return None
    return imbalance(replace(profile, ranks=profile.ranks.assign(stage=profile.ranks["rank"].map(stage_of))))


def why_late(job: Job, rank: int, punctual_rank: int, delay_ns: float) -> Phrase | None:
    """Set against a rank that waited for it. None unless one cause holds half of the delay."""
    profile = _profile_of(job, [rank, punctual_rank])
    if profile is None or len(profile.ranks) < 2:
        return None
    both = MeanStep.of(profile, None)
    late = replace(both, rank_share=pd.Series({rank: 1.0}))
    punctual = replace(both, rank_share=pd.Series({punctual_rank: 1.0}))
    more_idle = late.idle.sub(punctual.idle, fill_value=0).reindex(HOST_CAUSES).drop(_VAGUE_CAUSES).fillna(0)
    more_compute_ns = late.wall["compute_ns"] - punctual.wall["compute_ns"]
    if max(more_idle.max(), more_compute_ns) < delay_ns / 2:
        return None
    if more_compute_ns >= more_idle.max():
        return phrase("why_late.kernels", ns=more_compute_ns, rank=punctual_rank, where=_slowest_module(late, punctual))
    cause = str(more_idle.idxmax())
    where = late.idle_places(cause).nlargest(1, "cost_ns")["what"].iloc[0]
    name = "why_late.host_at" if where else "why_late.host"
    return phrase(name, ns=more_idle.max(), rank=punctual_rank, cause=cause_name(cause), where=where)


def _slowest_module(late: MeanStep, punctual: MeanStep) -> Phrase:
    def by_module(step: MeanStep) -> pd.DataFrame:
        kernels = step.details[step.details["kind"] == "compute"]
        return kernels.groupby("module")[["total_ns", "calls", "traffic_bytes"]].sum()

    slower, usual = by_module(late).align(by_module(punctual), fill_value=0)
    extra_ns = slower["total_ns"] - usual["total_ns"]
    tree, module = late.profile.tree, int(extra_ns.nlargest(1).index[0])
    label = unique_labels(tree.names, tree.parents)[module] if module >= FIRST_MODULE_ID else "no module"
    figures = {"ns": extra_ns.max(), "module": label}
    before, after = usual.loc[module], slower.loc[module]
    for figure, what in (("traffic_bytes", "data"), ("calls", "kernels")):
        if after[figure] > _MORE_WORK * before[figure] > 0:
            return phrase("why_late.more_work", **figures, ratio=after[figure] / before[figure], what=what)
    if any(word in tree.paths[module].lower() for word in ("expert", "moe")):
        return phrase("why_late.experts", **figures)
    return phrase("why_late.same_shapes" if before["traffic_bytes"] else "why_late.no_shapes", **figures)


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
    return phrase("late_rank.evidence.nothing_recorded")
