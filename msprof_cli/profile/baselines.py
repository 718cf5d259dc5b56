"""A stored baseline as a side of a command: narrowed to what was chosen, and made comparable with the other side."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, notice
from msprof_cli.profile.model import (
    AUTO,
    MODULE_FIGURES,
    MODULE_KEYS,
    TABLES,
    Profile,
    Selection,
)
from msprof_cli.profile.steady import (
    SUMS,
    gaps_of_unknown_cause,
    only_steps,
    scale_sums,
    with_steady_steps,
    without_marks,
)
from msprof_cli.profile.stored import read_baseline, require_any_rank, stored_file
from msprof_cli.readers.values import as_ranks
from msprof_cli.trace.modules import MARKS, Structure
from msprof_cli.trace.rank import no_such_kind
from msprof_cli.trace.step_kinds import ONLY_KIND
from msprof_cli.trace.tree import NO_MODULE_ID, OUTSIDE_ID
from msprof_cli.words import spans

_MARK_FLAGS = {"module_pattern": "--module-pattern", "step_pattern": "--step-pattern", "domains": "--domain"}


class StoredBaseline:
    def __init__(self, path: Path, selection: Selection, *, is_compared: bool) -> None:
        self._path = stored_file(path)
        self._profiles = {}
        for structure, profile in read_baseline(path, instances=selection.instances).items():
            profile = _only_steps(_only_ranks(profile, selection.ranks, self._path), selection, self._path)
            notices = profile.notices + _option_notices(profile, selection, is_compared=is_compared)
            self._profiles[structure] = replace(profile, notices=notices)
        self.version = self._profiles[MARKS].baseline_version

    def profile(self, structure: Structure) -> Profile:
        if structure not in self._profiles:
            remedy = "Store it again from its capture, or leave out --structure."
            raise InputError(self._path, "a baseline of version 1 has no inferred modules", remedy)
        return self._profiles[structure]


def adopt_options(given: Selection, baselines: Iterable[StoredBaseline]) -> Selection:
    """A baseline's depth and marks were fixed when it was stored, so the other side must be read in the same way."""
    stored = [baseline.profile(MARKS) for baseline in baselines]
    depths = [depth for depth in (given.depth, *(profile.depth for profile in stored)) if depth]
    marks = given.marks
    for recorded in filter(None, (profile.marks for profile in stored)):
        marks = replace(marks, **{name: getattr(marks, name) or getattr(recorded, name) for name in _MARK_FLAGS})
    # Options that choose marks say that marks are wanted, and a baseline of version 1 has nothing else.
    wants_marks = marks.module_pattern or marks.domains or any(profile.baseline_version == 1 for profile in stored)
    structure = MARKS if given.structure == AUTO and wants_marks else given.structure
    return replace(given, depth=min(depths, default=None), marks=marks, structure=structure)


def _option_notices(stored: Profile, given: Selection, *, is_compared: bool) -> list[Notice]:
    applied, differing = [], []
    if stored.depth and (given.depth is None or given.depth > stored.depth):
        applied.append(f"--depth {stored.depth}")
    for name, flag in _MARK_FLAGS.items() if stored.marks else ():
        recorded, asked = getattr(stored.marks, name), getattr(given.marks, name)
        if asked and asked != recorded:
            differing.append(_as_typed(flag, recorded))
        elif recorded and not asked:
            applied.append(_as_typed(flag, recorded))
    notices = []
    if applied and is_compared:
        notices.append(notice("stored_options_applied", options=applied))
    if differing:
        notices.append(notice("stored_options_differ", options=differing))
    return notices


def _as_typed(flag: str, value: str | tuple[str, ...] | None) -> str:
    values = [value] if isinstance(value, str) else value
    return " ".join(f"{flag} {shlex.quote(text)}" for text in values) if values else f"no {flag}"


def _only_ranks(profile: Profile, ranks: frozenset[int] | None, path: Path) -> Profile:
    if ranks is None:
        return profile
    require_any_rank(path, profile.ranks, ranks)
    whole = {name: getattr(profile, name) for name in TABLES}
    narrowed = replace(
        profile,
        **{name: rows[rows["rank"].isin(ranks)] for name, rows in whole.items()},
        missing_ranks=[rank for rank in profile.missing_ranks if rank in ranks],
        notices=[stored for stored in profile.notices if _concerns(stored, ranks)],
    )
    # As when one rank of a capture is read, there is no peer to have waited for, unless its sub-tasks show one.
    if len(narrowed.ranks) == 1 < len(profile.ranks) and not profile.ranks["waited_ns"].any():
        return _without_peer_waits(narrowed)
    return narrowed


def _without_peer_waits(profile: Profile) -> Profile:
    timeline = profile.timeline
    bubble_ns = timeline["bubble_ns"] - timeline["stage_wait_ns"]
    return replace(
        profile,
        module_steps=profile.module_steps.assign(peer_wait_ns=0),
        details=profile.details.assign(peer_wait_ns=0),
        timeline=timeline.assign(peer_wait_ns=0, stage_wait_ns=0, bubble_ns=bubble_ns),
    )


def _concerns(stored: Notice, ranks: frozenset[int]) -> bool:
    named = stored.ranks or as_ranks(stored.figures.get("ranks"))
    return not named or not ranks.isdisjoint(named)


def _only_steps(profile: Profile, selection: Selection, path: Path) -> Profile:
    timeline = profile.timeline
    is_chosen = timeline["step"].isin(timeline["step"] if selection.steps is None else selection.steps)
    if not is_chosen.groupby(timeline["rank"]).any().all():
        remedy = f"Choose among its steps: {spans(profile.ranks['steps_used'].iloc[0])}."
        raise InputError(path, f"it has no step {spans(selection.steps or ())}", remedy)
    if selection.kind:
        kinds = timeline["kind"][is_chosen]
        is_chosen &= timeline["kind"] == selection.kind
        if not is_chosen.groupby(timeline["rank"]).any().all():
            raise no_such_kind(path, selection.kind, kinds)
    return _keep_steps(profile, is_chosen, by_number=selection.steps is not None)


def _keep_steps(profile: Profile, is_chosen: "pd.Series[bool]", *, by_number: bool = False) -> Profile:
    """`is_chosen` has an item for each row of the timeline. A step that is chosen `by_number` is no warm-up."""
    if is_chosen.all() and not (by_number and profile.timeline["warm_up"].any()):
        return profile
    kept = only_steps(profile, is_chosen)
    steps_by_rank = zip(
        kept.ranks["steps_not_chosen"], profile.ranks["steps_used"], kept.ranks["steps_used"], strict=True
    )
    not_chosen = pd.Series([sorted({*earlier, *used} - {*still_used}) for earlier, used, still_used in steps_by_rank])
    notices = list(profile.notices)
    if is_chosen.groupby([profile.timeline[key] for key in ("rank", "kind", "steady")]).nunique().max() > 1:
        notices.append(notice("stored_ops_are_means"))
    timeline = kept.timeline
    if by_number or timeline.groupby("rank")["warm_up"].all().any():
        timeline = timeline.assign(warm_up=False)
    kept = replace(
        kept,
        ranks=kept.ranks.assign(steps_not_chosen=not_chosen.to_numpy()),
        details=kept.details[kept.details["module"] != OUTSIDE_ID],
        notices=notices,
    )
    return with_steady_steps(kept, timeline)


def meet_version_1(profiles: list[Profile], undivided: Profile | None = None) -> list[Profile]:
    """Two sides, of which at least one is a baseline of version 1, with only what both can give.

    That version knew fewer ways to find steps, and ended each where its marker closed. Where that makes its steps other
    than today's, only the totals compare. `undivided` is the other side's capture, taken as one step.
    """
    is_swapped = profiles[0].baseline_version != 1
    old, new = profiles[::-1] if is_swapped else profiles
    if new.baseline_version == 1:
        return profiles
    new, undivided = without_marks(new), undivided and without_marks(undivided)
    sources = {*old.ranks["step_source"], *new.ranks["step_source"]}
    were_chosen = any(side.ranks["steps_not_chosen"].map(len).any() for side in (old, new))
    if were_chosen or (len(sources) == 1 and not _has_step_work_outside(old, new)):
        # That version counted steps that had lost records.
        incomplete = {step for steps in new.ranks["steps_incomplete"] for step in steps}
        is_whole = ~old.timeline["step"].isin(incomplete)
        old = _keep_steps(old, is_whole) if is_whole.groupby(old.timeline["rank"]).any().all() else old
    elif sources == {"markers"}:
        old, new = replace(_as_mean_step(old), lacks_wall_time=True), _as_mean_step(new)
    else:
        old, new = _as_whole_capture(old), _as_whole_capture(undivided or new)
    if new.ranks["waited_ns"].any():
        old, new = _without_peer_waits(old), _without_peer_waits(new)
    old = replace(old, notices=[*old.notices, notice("first_release_baseline")])
    new = _as_version_1_knows_it(new)
    return [new, old] if is_swapped else [old, new]


def _has_step_work_outside(old: Profile, new: Profile) -> bool:
    """Whether a kernel that runs in today's steps is outside the old ones, as a sampler after its step's marker is."""

    def calls(profile: Profile) -> pd.DataFrame:
        rows, ranks = profile.details, profile.ranks.set_index("rank")
        is_outside = rows["module"] == OUTSIDE_ID
        per_step = rows["calls"] / rows["rank"].map(ranks["steps_used"].map(len))
        columns = {"outside": rows["calls"].where(is_outside, 0), "in_a_step": per_step.mask(is_outside, 0)}
        return pd.DataFrame(columns).groupby(rows["kernel"]).sum() / len(ranks)

    gained = calls(new).sub(calls(old), fill_value=0).round(6)
    return bool(((gained["in_a_step"] > 0) & (gained["outside"] < 0)).any())


def _as_whole_capture(profile: Profile) -> Profile:
    """All its work as one step. What was outside steps has no module, and counts as compute that nothing overlaps."""

    def collapse(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        return rows.assign(step=0).groupby([*keys, "step"], as_index=False).sum(numeric_only=True)

    def move_inside(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(module=rows["module"].replace(OUTSIDE_ID, NO_MODULE_ID))

    details = move_inside(profile.details).assign(step_kind=ONLY_KIND, steady=True)
    timeline = collapse(profile.timeline, ["rank"]).assign(kind=ONLY_KIND, steady=True)
    timeline = timeline.assign(has_lead=False, is_marked=False, warm_up=False)
    outside_ns = timeline["rank"].map(profile.ranks.set_index("rank")["outside_ns"])
    longer = ["wall_ns", "span_ns", "compute_ns"]
    timeline[longer] = timeline[longer].add(outside_ns, axis=0)
    return replace(
        profile,
        ranks=profile.ranks.assign(step_source="capture", steps_used=profile.ranks["rank"].map(lambda _: [0])),
        module_steps=collapse(move_inside(profile.module_steps), MODULE_KEYS),
        category_steps=collapse(details[["rank", "category", "total_ns"]], ["rank", "category"]),
        timeline=timeline,
        details=details,
        syncs=profile.syncs.assign(steady=True),
        gaps=collapse(profile.gaps, ["rank", "cause"]),
        kept_steps={},
    )


def _as_mean_step(profile: Profile) -> Profile:
    """All its work, shared out over its steps, as one step."""
    whole = _as_whole_capture(profile)
    per_step = 1 / profile.ranks.set_index("rank")["steps"].clip(lower=1)
    times = whole.timeline.filter(regex="_ns$").columns
    figures = list({*SUMS, *MODULE_FIGURES, *times})
    tables = {name: getattr(whole, name) for name in TABLES if name != "ranks"}
    scaled: dict[str, Any] = {
        name: scale_sums(rows, rows["rank"].map(per_step), figures) for name, rows in tables.items()
    }
    scaled["timeline"][times] = scaled["timeline"][times].round().astype(np.int64)
    return replace(whole, **scaled, ranks=whole.ranks.assign(step_source="markers"))


def _as_version_1_knows_it(profile: Profile) -> Profile:
    """Without kinds of step, stages, flaws and causes of idle time, each of which would pass for a change."""
    timeline = profile.timeline.assign(kind=ONLY_KIND, bubble_ns=0, stage_wait_ns=0)
    profile = replace(
        profile,
        ranks=profile.ranks.assign(stage=None, waited_ns=0, throttled_ns=0).astype({"stage": "Int64"}),
        timeline=timeline,
        details=profile.details.assign(step_kind=ONLY_KIND, flaw=None, saving_ns=0),
        gaps=gaps_of_unknown_cause(timeline),
        gap_places=profile.gap_places.iloc[:0],
    )
    return with_steady_steps(profile, timeline)
