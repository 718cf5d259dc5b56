"""A profile with only some of its steps: those that were chosen, or the steady ones, which make every mean."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.notices import Notice, notice
from msprof_cli.profile.model import BY_STEP, KIND_TIMES, MODULE_KEYS, NO_STEP, WORK_FIGURES, Profile
from msprof_cli.trace.host import Cause
from msprof_cli.trace.marks import MIXED, PREFILL
from msprof_cli.trace.tree import OUTSIDE_ID
from msprof_cli.trace.warm_up import MUCH_SLOWER, find_steady

SUMS = ["calls", "total_ns", "op_calls", "inner_op_calls", "gaps", "idle_ns", *WORK_FIGURES]
"""The figures of the tables that have no row for each step."""


def steady_part(profile: Profile) -> Profile:
    return only_steps(profile, profile.timeline["steady"])


def steady_steps(timeline: pd.DataFrame) -> "pd.Series[bool]":
    """The column `steady`, worked out anew."""
    like = timeline.groupby(["rank", "kind"]).ngroup().to_numpy()
    has_start = (timeline["has_lead"] | timeline["is_marked"]).to_numpy()
    return pd.Series(find_steady(like, timeline["warm_up"].to_numpy(), has_start), timeline.index)


def with_steady_steps(profile: Profile, timeline: pd.DataFrame) -> Profile:
    """With a timeline in which other steps may be the warm-up, or have a start."""
    is_steady = steady_steps(timeline)
    if profile.predates_marks or is_steady.equals(timeline["steady"]):
        return replace(profile, timeline=timeline.assign(steady=is_steady))

    def split_anew(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        """Each row is shared out between the steady steps and the rest."""
        share = _share_of_steps(replace(profile, timeline=timeline), is_steady, rows, keys)
        parts = [(True, share), (False, 1 - share)]
        return pd.concat(
            [scale_sums(rows, part).assign(steady=steady)[part > 0] for steady, part in parts], ignore_index=True
        )

    return replace(
        profile,
        timeline=timeline.assign(steady=is_steady),
        details=split_anew(profile.details, ["rank", "step_kind", "batch"]),
        syncs=split_anew(profile.syncs, ["rank"]),
        gap_places=split_anew(profile.gap_places, ["rank"]),
    )


def without_marks(profile: Profile) -> Profile:
    """With each step's wall time from work to work, as a capture with no marks has it. What that changes is idle."""
    old = profile.timeline
    if not old["is_marked"].any():
        return profile
    idle_ns = (old["idle_ns"] + old["span_ns"] - old["wall_ns"]).clip(lower=0)
    scale = (idle_ns / old["idle_ns"].where(old["idle_ns"] > 0)).fillna(0)
    scale_by_step = scale.set_axis(pd.MultiIndex.from_frame(old[["rank", "step"]])).rename("scale")

    def rescaled(rows: pd.DataFrame) -> pd.DataFrame:
        factor = rows.join(scale_by_step, on=["rank", "step"])["scale"].fillna(1)
        return scale_sums(rows, factor, ["idle_ns", "host_bound_ns"])

    timeline = old.assign(
        wall_ns=old["wall_ns"] + idle_ns - old["idle_ns"],
        idle_ns=idle_ns,
        host_bound_ns=(old["host_bound_ns"] * scale).round().astype(np.int64),
        is_marked=False,
    )
    newly_idle = gaps_of_unknown_cause(timeline[old["idle_ns"] == 0])
    gaps = pd.concat([rescaled(profile.gaps), newly_idle], ignore_index=True)
    return with_steady_steps(replace(profile, gaps=gaps, module_steps=rescaled(profile.module_steps)), timeline)


def without_idle_causes(profile: Profile) -> Profile:
    timeline = profile.timeline.assign(host_bound_ns=0)
    return replace(
        profile,
        timeline=timeline,
        module_steps=profile.module_steps.assign(host_bound_ns=0),
        gaps=gaps_of_unknown_cause(timeline),
        gap_places=profile.gap_places.iloc[:0],
    )


def gaps_of_unknown_cause(timeline: pd.DataFrame) -> pd.DataFrame:
    idle = timeline[timeline["idle_ns"] > 0]
    return idle[["rank", "step"]].assign(cause=Cause.UNKNOWN.label, idle_ns=idle["idle_ns"])


def only_steps(profile: Profile, is_kept: "pd.Series[bool]") -> Profile:
    """`is_kept` has an item for each row of the timeline. Each rank must keep a step."""
    if is_kept.all():
        return profile
    kept = profile.timeline.loc[is_kept, ["rank", "step"]]

    def select(rows: pd.DataFrame) -> pd.DataFrame:
        is_in_kept = pd.MultiIndex.from_frame(rows[["rank", "step"]]).isin(pd.MultiIndex.from_frame(kept))
        return rows[is_in_kept | (rows["step"] == NO_STEP)]

    def scale(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        share = _share_of_steps(profile, is_kept, rows, keys)
        return rows[share > 0] if share.isin([0, 1]).all() else scale_sums(rows, share)[share > 0]

    by_step: dict[str, Any] = {name: select(getattr(profile, name)) for name in (*BY_STEP, "gaps")}
    steps_used = kept.groupby("rank")["step"].agg(list).reindex(profile.ranks["rank"])
    return replace(
        profile,
        **by_step,
        ranks=profile.ranks.assign(steps_used=steps_used.to_numpy()),
        details=_with_times_of(by_step["module_steps"], scale(profile.details, ["rank", "step_kind", "batch"])),
        syncs=scale(profile.syncs, ["rank"]),
        gap_places=scale(profile.gap_places, ["rank"]),
    )


def _share_of_steps(
    profile: Profile, is_kept: "pd.Series[bool]", rows: pd.DataFrame, keys: list[str]
) -> "pd.Series[float]":
    """A row is a sum over the steady steps that have its keys, or over the rest. This is the kept share of them."""
    if not profile.predates_marks:  # An older baseline's rows are sums over both.
        keys = [*keys, "steady"]
    steps = profile.timeline.rename(columns={"kind": "step_kind"}).assign(share=is_kept)
    share = rows.join(steps.groupby(keys)["share"].mean(), on=keys)["share"].fillna(0)
    return share.mask(rows["module"] == OUTSIDE_ID, 1)


def scale_sums(rows: pd.DataFrame, factor: "pd.Series[float]", names: Sequence[str] = SUMS) -> pd.DataFrame:
    return rows.assign(**{name: rows[name] * factor for name in names if name in rows})


def _with_times_of(module_steps: pd.DataFrame, details: pd.DataFrame) -> pd.DataFrame:
    """Where kernels' times are means over more steps than were kept, they must still add up to their module's."""
    module_ns = module_steps.groupby(MODULE_KEYS)[KIND_TIMES].sum().sum(axis=1).rename("module_ns")
    kernels_ns = details.groupby(MODULE_KEYS)["total_ns"].transform("sum")
    factor = (details.join(module_ns, on=MODULE_KEYS)["module_ns"].fillna(0) / kernels_ns).where(kernels_ns > 0, 1)
    return details if (factor == 1).all() else scale_sums(details, factor, ["total_ns", "saving_ns", "peer_wait_ns"])


def unsteady_notices(timeline: pd.DataFrame) -> Iterator[Notice]:
    """The warm-up, which is in no mean, and the stalls that come again, which are."""
    steady, warm_up = timeline[timeline["steady"]], timeline[timeline["warm_up"]]
    if len(warm_up):
        alike = steady[steady["kind"].isin(warm_up["kind"])]
        usual_ns = (alike if len(alike) else steady)["wall_ns"].mean()
        steps = sorted(set(warm_up["step"].tolist()))
        yield notice("warm_up", steps=steps, ns=float(warm_up["wall_ns"].mean()), usual_ns=float(usual_ns))
    # A prefill is as long as its prompt.
    wall_ns = steady[~steady["kind"].isin([PREFILL, MIXED])].groupby(["kind", "batch", "step"])["wall_ns"].mean()
    for (kind, _), times in wall_ns.groupby(["kind", "batch"]):
        stalls = times[times > MUCH_SLOWER * times.median()].droplevel(["kind", "batch"])
        if len(stalls) > 1:
            every = round(float(np.median(np.diff(stalls.index))))
            yield notice(
                "recurring_stalls",
                kind=kind,
                slow=len(stalls),
                steps=len(times),
                every=every,
                ns=float(stalls.mean()),
                usual_ns=float(times.median()),
            )


def held_at_start(profile: Profile) -> "pd.Series[float]":
    """By rank: how long its first step, which is in the means, stood behind work from before the recording."""
    ranks = profile.ranks["rank"].tolist()
    told = [given for given in profile.notices if given.code == "held_at_start"]
    return pd.Series({rank: given.figures["ns"] for given in told for rank in given.ranks or ranks}, dtype=float)
