"""Comparing like steps with like, where the steps of a capture do different work."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from msprof_cli.notices import Notice, notice
from msprof_cli.schema import declared
from msprof_cli.summary.model import KIND_TIMES, Summary
from msprof_cli.summary.weights import Mix, StepWeights
from msprof_cli.trace.step_labels import LABELLED_KINDS

from .sides import next_to, of_both, ratio

_NOTABLE_CHANGE = 0.02


def steps_by_kind(summary: Summary) -> "pd.Series[float]":
    """As a mean over the ranks."""
    return summary.timeline.groupby("kind").size() / len(summary.ranks)


def with_shared_names(summaries: Sequence[Summary]) -> list[Summary]:
    """Where only one side has labels, and the other as many kinds, these take the labels in order of their times."""
    kinds = [_one_side(summary, None).sort_values("ns")["kind"].tolist() for summary in summaries]
    named, lettered = sorted(kinds, key=lambda own: not set(own) <= set(LABELLED_KINDS))
    if (
        not 1 < len(named) == len(lettered)
        or not set(named) <= set(LABELLED_KINDS)
        or set(lettered) & set(LABELLED_KINDS)
    ):
        return list(summaries)
    names = dict(zip(lettered, named, strict=True))
    return [
        replace(
            summary,
            timeline=summary.timeline.replace({"kind": names}),
            details=summary.details.replace({"step_kind": names}),
            notices=summary.notices + [notice("kinds_named", kinds=named)] * (own is lettered),
        )
        for summary, own in zip(summaries, kinds, strict=True)
    ]


def uncompared_kinds(summaries: Sequence[Summary]) -> list[str]:
    """The candidate's named kinds of step that the baseline has none of, if it names its own."""
    before, after = (set(summary.timeline["kind"]) for summary in summaries)
    return sorted((after - before) & set(LABELLED_KINDS)) if before & set(LABELLED_KINDS) else []


def shared_mix(summaries: Sequence[Summary]) -> Mix | None:
    """The baseline's steps of each kind that both sides have. Letters mean the same only where both have the same."""
    before, after = map(steps_by_kind, summaries)
    is_same = set(before.index) == set(after.index)
    shared = before[before.index.isin(after.index) & (is_same | before.index.isin(LABELLED_KINDS))]
    leads = pd.concat([summary.timeline.groupby("kind")["has_lead"].any() for summary in summaries])
    # A capture of one step of one kind is set against all the other side's steps, as they are.
    was_narrowed = all(summary.ranks["steps_not_chosen"].map(len).any() for summary in summaries)
    has_kinds = len(leads) > 2 or (was_narrowed and leads.index.isin(LABELLED_KINDS).all())
    without_lead = frozenset(leads.index[~leads] if has_kinds else ())
    return Mix(shared, without_lead) if len(shared) else None


def kind_rows(summaries: Sequence[Summary]) -> pd.DataFrame:
    mix = shared_mix(summaries)
    rows = next_to([_one_side(summary, mix) for summary in summaries], ["kind"])
    rows[of_both("steps")] = rows[of_both("steps")].fillna(0)
    rows = rows.assign(ratio=ratio(rows, "ns"), wall_ratio=ratio(rows, "wall_ns"))
    if mix is None:
        rows[["ratio", "wall_ratio"]] = float("nan")
    return declared("calibrate", "kinds").select(rows)


def _one_side(summary: Summary, mix: Mix | None) -> pd.DataFrame:
    weights, cells = StepWeights.own_steps(summary, mix), summary.module_steps
    cells = cells.merge(weights.steps, on=["rank", "step"])
    timed = summary.timeline.merge(weights.timed, on=["rank", "step"])
    columns = {
        "steps": steps_by_kind(summary),
        "ns": cells[KIND_TIMES].sum(axis=1).groupby(cells["kind"]).sum() / weights.steps.groupby("kind").size(),
        "wall_ns": timed.groupby("kind")["wall_ns"].mean(),
    }
    return pd.DataFrame(columns).rename_axis("kind").reset_index()


def kind_notices(summaries: Sequence[Summary]) -> Iterator[Notice]:
    before, after = counts = [steps_by_kind(summary) for summary in summaries]
    listed = {
        side: [f"{count:g} {kind}" for kind, count in own.items()]
        for side, own in zip(("before", "after"), counts, strict=True)
    }
    mix = shared_mix(summaries)
    if mix is None:
        if len(before) + len(after) > 2 or {*before.index, *after.index} <= set(LABELLED_KINDS):
            yield notice("kinds_differ", remedy=None, **listed)
    elif alone := sorted({*before.index, *after.index} - {*mix.steps.index}):
        yield notice("kinds_left_out", kinds=alone)
    elif (before / before.sum() - after / after.sum()).abs().max() > _NOTABLE_CHANGE:
        yield notice("mix_changed", remedy=None, **listed)
