"""Comparing like steps with like, where the steps of a capture do different work."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from msprof_cli.compare.sides import next_to, of_both, ratio
from msprof_cli.notices import Notice, notice
from msprof_cli.profile.model import KIND_TIMES, Profile
from msprof_cli.profile.weights import Mix, StepWeights
from msprof_cli.trace.marks import LABELLED_KINDS

_LABELS = frozenset(LABELLED_KINDS)
# A smaller change in a kind's share of the steps comes from where the captures happen to end.
_NOTABLE_MIX_CHANGE = 0.02


def _steps_by_kind(profile: Profile) -> "pd.Series[float]":
    """The counts are means over the ranks."""
    return profile.timeline.groupby("kind").size() / len(profile.ranks)


def with_shared_names(profiles: Sequence[Profile]) -> list[Profile]:
    """Where only one side has labels, and the other as many kinds, these take the labels in order of their times."""
    kinds = [_times_by_kind(profile, None).sort_values("ns")["kind"].tolist() for profile in profiles]
    renamed = list(profiles)
    for side, profile in enumerate(profiles):
        letters, labels = kinds[side], kinds[1 - side]
        if len(letters) == len(labels) > 1 and _LABELS.issuperset(labels) and _LABELS.isdisjoint(letters):
            names = dict(zip(letters, labels, strict=True))
            renamed[side] = replace(
                profile,
                timeline=profile.timeline.replace({"kind": names}),
                details=profile.details.replace({"step_kind": names}),
                notices=[*profile.notices, notice("kinds_named", kinds=labels)],
            )
    return renamed


def uncompared_kinds(profiles: Sequence[Profile]) -> list[str]:
    """The candidate's named kinds of step that the baseline has none of, if it names its own."""
    before, after = (_LABELS.intersection(profile.timeline["kind"]) for profile in profiles)
    return sorted(after - before) if before else []


def shared_mix(profiles: Sequence[Profile]) -> Mix | None:
    """The baseline's steps of each kind that both sides have. Letters mean the same only where both have the same."""
    before, after = map(_steps_by_kind, profiles)
    is_same = set(before.index) == set(after.index)
    shared = before[before.index.isin(after.index) & (is_same | before.index.isin(_LABELS))]
    if shared.empty:
        return None
    leads = pd.concat([profile.timeline.groupby("kind")["has_lead"].any() for profile in profiles])
    # A capture of one step of one kind is set against all the other side's steps, as they are.
    was_narrowed = all(profile.ranks["steps_not_chosen"].map(len).any() for profile in profiles)
    if len(leads) > len(profiles) or (was_narrowed and _LABELS.issuperset(leads.index)):
        return Mix(shared, without_lead=frozenset(leads.index[~leads]))
    return Mix(shared)


def kind_rows(profiles: Sequence[Profile]) -> pd.DataFrame:
    mix = shared_mix(profiles)
    rows = next_to([_times_by_kind(profile, mix) for profile in profiles], ["kind"])
    rows[of_both("steps")] = rows[of_both("steps")].fillna(0)
    if mix is None:
        return rows.assign(ratio=float("nan"), wall_ratio=float("nan"))
    return rows.assign(ratio=ratio(rows, "ns"), wall_ratio=ratio(rows, "wall_ns"))


def _times_by_kind(profile: Profile, mix: Mix | None) -> pd.DataFrame:
    weights = StepWeights.own_steps(profile, mix)
    cells = profile.module_steps.merge(weights.steps, on=["rank", "step"])
    timed = profile.timeline.merge(weights.timed, on=["rank", "step"])
    columns = {
        "steps": _steps_by_kind(profile),
        "ns": cells[KIND_TIMES].sum(axis=1).groupby(cells["kind"]).sum() / weights.steps.groupby("kind").size(),
        "wall_ns": timed.groupby("kind")["wall_ns"].mean(),
    }
    return pd.DataFrame(columns).rename_axis("kind").reset_index()


def kind_notices(profiles: Sequence[Profile]) -> Iterator[Notice]:
    before, after = map(_steps_by_kind, profiles)
    listed = [[f"{count:g} {kind}" for kind, count in counts.items()] for counts in (before, after)]
    kinds, mix = {*before.index, *after.index}, shared_mix(profiles)
    if mix is None:
        if max(len(before), len(after)) > 1 or kinds <= _LABELS:
            yield notice("kinds_differ", before=listed[0], after=listed[1])
    elif kinds != {*mix.steps.index}:
        yield notice("kinds_left_out", kinds=sorted(kinds - {*mix.steps.index}))
    elif (before / before.sum() - after / after.sum()).abs().max() > _NOTABLE_MIX_CHANGE:
        yield notice("mix_changed", before=listed[0], after=listed[1])
