"""Pairing a server's steps by the size of their batch: at equal sizes, or between two that were measured."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints
from msprof_cli.profile.model import Profile
from msprof_cli.trace.marks import DECODE

# Sizes this close take the same time, within the noise of a step.
_SAME_SIZE = 1.02
# The baseline's mix makes the means. A size that only the candidate ran is judged, but weighs next to nothing.
_NO_WEIGHT = 1e-9
_COLUMNS = ["kind", "size", "steps", "batch", "part"]


def sized_alike(profiles: Sequence[Profile]) -> list[Profile]:
    """Without the sizes of a kind, unless both sides know all of them, in one unit."""

    def units(profile: Profile) -> "pd.Series[str]":
        timeline = profile.timeline
        unit = np.where((timeline["kind"] == DECODE) | (timeline["tokens"] == 0), "requests", "tokens")
        by_kind = pd.Series(unit, timeline.index).where(timeline["batch"] > 0, "").groupby(timeline["kind"])
        return by_kind.first().where(by_kind.nunique() == 1, "")

    if not any(profile.timeline["batch"].any() for profile in profiles):
        return list(profiles)
    before, after = map(units, profiles)
    sized = [kind for kind, unit in before.items() if unit and after.get(kind) == unit]
    return [
        replace(
            profile,
            timeline=profile.timeline.assign(batch=profile.timeline["batch"] * profile.timeline["kind"].isin(sized)),
            details=profile.details.assign(batch=profile.details["batch"] * profile.details["step_kind"].isin(sized)),
        )
        for profile in profiles
    ]


def shared_mix(profiles: Sequence[Profile]) -> list[pd.DataFrame] | None:
    """For each side, the sizes at which the sides compare, or None if there is none.

    Each kind and `size` stands for so many `steps`. On this side it is a `part` of each of one or two `batch`es.
    """
    counted = [profile.timeline.groupby(["kind", "batch"]).size() / len(profile.ranks) for profile in profiles]
    kinds = sorted(set(profiles[0].timeline["kind"]) & set(profiles[1].timeline["kind"]))
    sides: list[list[tuple[object, ...]]] = [[], []]
    for kind in kinds:
        before, after = (steps.loc[kind] for steps in counted)
        measured = [steps.index.to_numpy() for steps in (before, after)]
        in_reach = [size for size in np.union1d(*measured).tolist() if all(any(_parts(size, own)) for own in measured)]
        steps = before.reindex(in_reach)
        steps = steps.fillna(_NO_WEIGHT) if steps.notna().any() else after.reindex(in_reach)
        for rows, own in zip(sides, measured, strict=True):
            rows += [(kind, size, steps[size], *part) for size in in_reach for part in _parts(size, own)]
    return [pd.DataFrame(rows, columns=_COLUMNS) for rows in sides] if sides[0] else None


def _parts(size: int, measured: Ints) -> Iterator[tuple[int, float]]:
    """The measured sizes that stand for this one, each with its weight."""
    nearest = int(measured[np.abs(measured - size).argmin()])
    if max(nearest, size) <= _SAME_SIZE * min(nearest, size):
        yield nearest, 1
    elif measured[0] < size < measured[-1]:
        above = np.searchsorted(measured, size)
        low, high = measured[above - 1 : above + 1].tolist()
        yield low, (high - size) / (high - low)
        yield high, (size - low) / (high - low)


def name_batch(kind: str, batch: int, *, in_tokens: bool) -> str:
    if not batch:
        return kind
    unit = "token" if in_tokens and kind != DECODE else "request" if kind == DECODE else "prompt"
    return f"{kind} ({batch:,} {unit}{'s' * (batch != 1)})"


def batch_names(profile: Profile) -> "pd.Series[str]":
    """For each row of the timeline."""
    steps = profile.timeline[["kind", "batch", "tokens"]].itertuples(index=False)
    names = [name_batch(kind, batch, in_tokens=tokens > 0) for kind, batch, tokens in steps]
    return pd.Series(names, profile.timeline.index, object)
