"""Comparing like steps with like, where the steps of a capture do different work."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import log
from string import ascii_lowercase

import numpy as np
import pandas as pd

from msprof_cli.compare.sides import Side, next_to, of_both, ratio
from msprof_cli.compare.sizes import batch_names
from msprof_cli.notices import Notice, notice
from msprof_cli.profile.model import KIND_TIMES, Profile
from msprof_cli.profile.steady import steady_part, with_steady_steps, without_idle_causes, without_marks
from msprof_cli.trace.marks import LABELLED_KINDS
from msprof_cli.words import steps_of_kind

_LABELS = frozenset(LABELLED_KINDS)
# A smaller change in a kind's share of the steps comes from where the captures happen to end.
_NOTABLE_MIX_CHANGE = 0.02
# Less of the wall time is too little for a finding, whatever cause it is given.
_NOTABLE_IDLE_CHANGE = 0.01
# Kinds pair while they are nearly as alike as the best pair, which shows what the change of device or version explains.
_NEARLY_AS_ALIKE = 0.85
# How often and how long kinds run decides only between pairs whose kernels are about as alike.
_TIE_BREAK = 0.02
_MOST_LISTED = 4


def timed_alike(profiles: Sequence[Profile]) -> list[Profile]:
    """With one rule for wall time on both sides: by the steps' marks if both have them, else from work to work."""
    if all(profile.timeline["is_marked"].any() for profile in profiles):
        return list(profiles)
    marked, profiles = profiles, list(map(without_marks, profiles))
    if any(map(_has_other_idle_time, marked, profiles)):
        profiles = list(map(without_idle_causes, profiles))
    if not any(profile.predates_marks for profile in profiles):
        return profiles
    # An older baseline shows less of its warm-up, so each side leaves out the steps that the other does.
    warm_up = {step for profile in profiles for step in profile.timeline["step"][profile.timeline["warm_up"]]}
    alike = []
    for profile in profiles:
        timeline = profile.timeline.assign(warm_up=profile.timeline["step"].isin(warm_up))
        leaves_steps = not timeline.groupby("rank")["warm_up"].all().any()
        alike.append(with_steady_steps(profile, timeline) if leaves_steps else profile)
    return alike


def _has_other_idle_time(marked: Profile, unmarked: Profile) -> bool:
    """Nothing says which causes the idle time had that only the marks show."""
    is_steady = unmarked.timeline["steady"]
    before, after = (profile.timeline["idle_ns"][is_steady].sum() for profile in (marked, unmarked))
    return bool(abs(after - before) > _NOTABLE_IDLE_CHANGE * unmarked.timeline["wall_ns"][is_steady].sum())


def with_shared_names(profiles: Sequence[Profile]) -> list[Profile]:
    """Kinds that pair get one name, and no others share one. A label stands, and else the baseline's letter."""
    before, after = (set(profile.timeline["kind"]) for profile in profiles)
    if len(before) == 1 and before == after:
        return list(profiles)
    names: list[dict[str, str]] = [{}, {}]
    for old, new in _pair_kinds(list(map(steady_part, profiles))):
        names[0][old] = names[1][new] = new if new in _LABELS else old
    unused = (letter for letter in _letters() if letter not in before | after)
    for kind in sorted(after - _LABELS - names[1].keys()):
        names[1][kind] = next(unused) if kind in before else kind
    return list(map(_renamed, profiles, names))


def _letters() -> Iterator[str]:
    return (letter * times for times in (1, 2, 3) for letter in ascii_lowercase)


def _renamed(profile: Profile, names: dict[str, str]) -> Profile:
    names = {old: new for old, new in names.items() if old != new}
    if not names:
        return profile
    labels = sorted(_LABELS.intersection(names.values()))
    return replace(
        profile,
        timeline=profile.timeline.replace({"kind": names}),
        details=profile.details.replace({"step_kind": names}),
        notices=[*profile.notices, notice("kinds_named", kinds=labels)] if labels else profile.notices,
    )


def _pair_kinds(profiles: Sequence[Profile]) -> list[tuple[str, str]]:
    """Labels pair by name. A letter means nothing outside its capture, so it pairs by what its steps run."""
    times = [_times_by_kind(profile).set_index("kind") for profile in profiles]
    calls = [[_calls_per_step(profile, keys) for profile in profiles] for keys in (["kernel"], ["phase", "category"])]
    share = [rows["steps"] / rows["steps"].sum() for rows in times]
    length = [rows["ns"].clip(lower=1) / rows["ns"].clip(lower=1).max() for rows in times]

    likeness, order = {}, {}
    for old, new in product(*(rows.index for rows in times)):
        if old != new and {old, new} <= _LABELS:
            continue
        likeness[old, new] = np.mean([_overlap(before.get(old), after.get(new)) for before, after in calls])
        unlike_use = abs(share[0][old] - share[1][new]) + abs(log(length[0][old] / length[1][new]))
        is_same_label = old == new and old in _LABELS
        order[old, new] = (is_same_label, likeness[old, new] - _TIE_BREAK * unlike_use)

    pairs: list[tuple[str, str]] = []
    for old, new in sorted(order, key=order.__getitem__, reverse=True):
        is_free = all(old != taken_old and new != taken_new for taken_old, taken_new in pairs)
        is_alike = order[old, new][0] or not pairs or likeness[old, new] >= _NEARLY_AS_ALIKE * likeness[pairs[0]]
        if is_free and is_alike:
            pairs.append((old, new))
    return pairs


def _calls_per_step(profile: Profile, keys: list[str]) -> dict[str, "pd.Series[float]"]:
    steps = profile.timeline["kind"].value_counts()
    by_kind = profile.details.groupby("step_kind")
    return {str(kind): rows.groupby(keys)["calls"].sum() / steps[str(kind)] for kind, rows in by_kind}


def _overlap(before: "pd.Series[float] | None", after: "pd.Series[float] | None") -> float:
    """1 for the same calls, and 0 for none in common."""
    if before is None or after is None:
        return 0
    return 1 - float(before.sub(after, fill_value=0).abs().sum() / (before.sum() + after.sum()))


def _steps_by_kind(profile: Profile) -> "pd.Series[float]":
    """The counts are means over the ranks."""
    return profile.timeline.groupby("kind").size() / len(profile.ranks)


def unpaired_shares(side: Side) -> "pd.Series[float]":
    """For each kind and size that the other side lacks, its share of the time in which this side's device was busy."""
    timeline = side.profile.timeline
    busy_ns, is_unpaired = timeline["wall_ns"] - timeline["idle_ns"], _is_unpaired(side)
    return busy_ns[is_unpaired].groupby(batch_names(side.profile)[is_unpaired]).sum() / (busy_ns.sum() or 1)


def _is_unpaired(side: Side) -> "pd.Series[bool]":
    return side.weights.steps["factor"] == 0


def kinds_without_start(profile: Profile) -> set[str]:
    """The kinds whose wall time lacks the idle time before a step's first work."""
    timeline = profile.timeline
    has_start = (timeline["has_lead"] | timeline["is_marked"]).groupby(timeline["kind"]).any()
    return set(has_start.index[~has_start])


def kind_rows(sides: Sequence[Side]) -> pd.DataFrame:
    """A warm-up counts among the steps of its kind, but not in their time. Sizes count as they do in the whole."""
    tables = [_times_by_kind(side.profile, side.weights.steps["factor"]) for side in sides]
    for table, side in zip(tables, sides, strict=True):
        table["steps"] = table["kind"].map(_steps_by_kind(side.captured))
    rows = next_to(tables, ["kind"])
    rows[of_both("steps")] = rows[of_both("steps")].fillna(0)
    is_paired = rows["kind"].isin(sides[0].profile.timeline["kind"][~_is_unpaired(sides[0])])
    return rows.assign(ratio=ratio(rows, "ns").where(is_paired), wall_ratio=ratio(rows, "wall_ns").where(is_paired))


def _times_by_kind(profile: Profile, factor: "pd.Series[float] | None" = None) -> pd.DataFrame:
    timeline = profile.timeline
    device_ns = profile.module_steps.groupby(["rank", "step"])[KIND_TIMES].sum().sum(axis=1).rename("ns")
    steps, kind = timeline.join(device_ns, on=["rank", "step"]), timeline["kind"]
    weight = pd.Series(1.0, timeline.index) if factor is None else factor
    weight = weight.where(weight.groupby(kind).transform("sum") > 0, 1)
    means = steps[["ns", "wall_ns"]].mul(weight, axis=0).groupby(kind).sum().div(weight.groupby(kind).sum(), axis=0)
    return means.assign(steps=_steps_by_kind(profile)).rename_axis("kind").reset_index()


def list_kinds(profile: Profile) -> list[str]:
    steps = batch_names(profile).value_counts().sort_index() / len(profile.ranks)
    if len(steps) > _MOST_LISTED:
        steps = _steps_by_kind(profile)
    return [steps_of_kind(count, str(kind)) for kind, count in steps.items()]


def kind_notices(sides: Sequence[Side], *, any_pair: bool) -> Iterator[Notice]:
    profiles = [side.profile for side in sides]
    before, after = (batch_names(profile).value_counts(normalize=True) for profile in profiles)
    old_kinds, new_kinds = map(list_kinds, profiles)
    unpaired = sorted({name for side in sides for name in unpaired_shares(side).index})
    if not any_pair:
        yield notice("kinds_differ", before=old_kinds, after=new_kinds)
    elif unpaired:
        yield notice("kinds_left_out", kinds=few_names(unpaired))
    elif before.sub(after, fill_value=0).abs().max() > _NOTABLE_MIX_CHANGE:
        yield notice("mix_changed", before=old_kinds, after=new_kinds)


def few_names(names: Sequence[str]) -> list[str]:
    """Prefills can have as many sizes as steps."""
    return [*names[:_MOST_LISTED], f"{len(names) - _MOST_LISTED} more"] if len(names) > _MOST_LISTED else list(names)
