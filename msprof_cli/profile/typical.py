"""Choosing the steps to show, reading them, and laying the sides' steps under one another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from msprof_cli.profile.load import Loading
from msprof_cli.profile.model import Profile, Selection
from msprof_cli.profile.spans import Spans, shifted, spans_of
from msprof_cli.readers.discover import find_profile
from msprof_cli.readers.ranks import RankPlan
from msprof_cli.trace.model import Need

# Between one step and the next, as a share of the first.
_SPACE = 0.05

RankSpans = dict[int, Spans]


def typical_steps(profile: Profile) -> dict[str, int]:
    """For each kind, the step of median wall time. One that lacks its leading idle time is a last resort."""
    steps = profile.timeline.groupby(["kind", "step"], as_index=False).agg(
        wall_ns=("wall_ns", "mean"), has_lead=("has_lead", "all"), ranks=("rank", "size")
    )
    chosen = {}
    for kind, rows in steps.groupby("kind"):
        rows = rows[rows["ranks"] == rows["ranks"].max()]
        rows = rows[rows["has_lead"]] if rows["has_lead"].any() else rows
        chosen[str(kind)] = int(rows.sort_values("wall_ns")["step"].iloc[(len(rows) - 1) // 2])
    return chosen


def paired_steps(profiles: Sequence[Profile], *, were_chosen: bool) -> list[tuple[int | None, ...]]:
    """A step for each side, or None, for each place on the timeline. Typical steps go by kind, chosen ones in order."""
    if were_chosen:
        return list(zip_longest(*(sorted(set(profile.timeline["step"])) for profile in profiles)))
    typical = [typical_steps(profile) for profile in profiles]
    shared = [kind for kind in typical[0] if all(kind in own for own in typical)]
    others = ([step for kind, step in own.items() if kind not in shared] for own in typical)
    return [*(tuple(own[kind] for own in typical) for kind in shared), *zip_longest(*others)]


def read_spans(path: Path, profile: Profile, options: Selection, loading: Loading) -> RankSpans:
    """The capture is read a second time, since only its profile can say which steps are typical."""
    plan = RankPlan(path, find_profile(path), options.ranks)
    options = replace(options, structure=profile.structure, marks=profile.marks or options.marks)
    return loading.read(plan, Need.WORK, spans_of, options).results


def aligned(sides: Sequence[RankSpans], pairs: Sequence[tuple[int | None, ...]]) -> tuple[list[RankSpans], set[int]]:
    """From 0, with each pair's steps starting together. Also the ranks whose clocks were too far off to be shared."""
    shifts: list[dict[int, dict[int, int]]] = [{rank: {} for rank in side} for side in sides]
    place, adrift = 0, set[int]()
    for pair in pairs:
        longest = 0
        for side, step, own in zip(sides, pair, shifts, strict=True):
            for rank, (start, end, zero) in _windows(side, step).items():
                adrift |= {rank} if zero is None else set()
                zero = start if zero is None else zero
                own[rank][step or 0] = place - zero
                longest = max(longest, end - zero)
        place += round(longest * (1 + _SPACE))
    moved = [
        {rank: shifted(spans, pd.Series(own[rank], dtype="int64")) for rank, spans in side.items()}
        for side, own in zip(sides, shifts, strict=True)
    ]
    return moved, adrift


def _windows(side: Mapping[int, Spans], step: int | None) -> dict[int, tuple[int, int, int | None]]:
    """Each rank's start and end of the step, and the earliest start among the ranks that overlap the first in time."""
    rows = {rank: spans.steps[spans.steps["step"] == step] for rank, spans in side.items()}
    times = {rank: (int(own["start"].iloc[0]), int(own["end"].iloc[0])) for rank, own in rows.items() if len(own)}
    first_start, first_end = next(iter(times.values()), (0, 0))
    together = {rank for rank, (start, end) in times.items() if start <= first_end and end >= first_start}
    zero = min((times[rank][0] for rank in together), default=0)
    return {rank: (start, end, zero if rank in together else None) for rank, (start, end) in times.items()}
