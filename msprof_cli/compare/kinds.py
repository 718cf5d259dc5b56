"""Comparing like steps with like, where the steps of a capture do different work."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from msprof_cli.compare.sides import next_to, of_both, ratio
from msprof_cli.notices import Notice, notice
from msprof_cli.profile.model import KIND_TIMES, Profile
from msprof_cli.profile.weights import Mix, StepWeights
from msprof_cli.schema import declared
from msprof_cli.trace.marks import LABELLED_KINDS

_NOTABLE_CHANGE = 0.02


def steps_by_kind(profile: Profile) -> "pd.Series[float]":
    """As a mean over the ranks."""
    return profile.timeline.groupby("kind").size() / len(profile.ranks)


def with_shared_names(profiles: Sequence[Profile]) -> list[Profile]:
    """Where only one side has labels, and the other as many kinds, these take the labels in order of their times."""
    kinds = [_one_side(profile, None).sort_values("ns")["kind"].tolist() for profile in profiles]
    named, lettered = sorted(kinds, key=lambda own: not set(own) <= set(LABELLED_KINDS))
    if (
        not 1 < len(named) == len(lettered)
        or not set(named) <= set(LABELLED_KINDS)
        or set(lettered) & set(LABELLED_KINDS)
    ):
        return list(profiles)
    names = dict(zip(lettered, named, strict=True))
    return [
        replace(
            profile,
            timeline=profile.timeline.replace({"kind": names}),
            details=profile.details.replace({"step_kind": names}),
            notices=profile.notices + [notice("kinds_named", kinds=named)] * (own is lettered),
        )
        for profile, own in zip(profiles, kinds, strict=True)
    ]


def uncompared_kinds(profiles: Sequence[Profile]) -> list[str]:
    """The candidate's named kinds of step that the baseline has none of, if it names its own."""
    before, after = (set(profile.timeline["kind"]) for profile in profiles)
    return sorted((after - before) & set(LABELLED_KINDS)) if before & set(LABELLED_KINDS) else []


def shared_mix(profiles: Sequence[Profile]) -> Mix | None:
    """The baseline's steps of each kind that both sides have. Letters mean the same only where both have the same."""
    before, after = map(steps_by_kind, profiles)
    is_same = set(before.index) == set(after.index)
    shared = before[before.index.isin(after.index) & (is_same | before.index.isin(LABELLED_KINDS))]
    leads = pd.concat([profile.timeline.groupby("kind")["has_lead"].any() for profile in profiles])
    # A capture of one step of one kind is set against all the other side's steps, as they are.
    was_narrowed = all(profile.ranks["steps_not_chosen"].map(len).any() for profile in profiles)
    has_kinds = len(leads) > 2 or (was_narrowed and leads.index.isin(LABELLED_KINDS).all())
    without_lead = frozenset(leads.index[~leads] if has_kinds else ())
    return Mix(shared, without_lead) if len(shared) else None


def kind_rows(profiles: Sequence[Profile]) -> pd.DataFrame:
    mix = shared_mix(profiles)
    rows = next_to([_one_side(profile, mix) for profile in profiles], ["kind"])
    rows[of_both("steps")] = rows[of_both("steps")].fillna(0)
    rows = rows.assign(ratio=ratio(rows, "ns"), wall_ratio=ratio(rows, "wall_ns"))
    if mix is None:
        rows[["ratio", "wall_ratio"]] = float("nan")
    return declared("calibrate", "kinds").select(rows)


def _one_side(profile: Profile, mix: Mix | None) -> pd.DataFrame:
    weights, cells = StepWeights.own_steps(profile, mix), profile.module_steps
    cells = cells.merge(weights.steps, on=["rank", "step"])
    timed = profile.timeline.merge(weights.timed, on=["rank", "step"])
    columns = {
        "steps": steps_by_kind(profile),
        "ns": cells[KIND_TIMES].sum(axis=1).groupby(cells["kind"]).sum() / weights.steps.groupby("kind").size(),
        "wall_ns": timed.groupby("kind")["wall_ns"].mean(),
    }
    return pd.DataFrame(columns).rename_axis("kind").reset_index()


def kind_notices(profiles: Sequence[Profile]) -> Iterator[Notice]:
    before, after = counts = [steps_by_kind(profile) for profile in profiles]
    listed = {
        side: [f"{count:g} {kind}" for kind, count in own.items()]
        for side, own in zip(("before", "after"), counts, strict=True)
    }
    mix = shared_mix(profiles)
    if mix is None:
        if len(before) + len(after) > 2 or {*before.index, *after.index} <= set(LABELLED_KINDS):
            yield notice("kinds_differ", remedy=None, **listed)
    elif alone := sorted({*before.index, *after.index} - {*mix.steps.index}):
        yield notice("kinds_left_out", kinds=alone)
    elif (before / before.sum() - after / after.sum()).abs().max() > _NOTABLE_CHANGE:
        yield notice("mix_changed", remedy=None, **listed)
