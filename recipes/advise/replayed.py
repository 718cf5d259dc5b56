"""What `advise` learns by replaying the step: who is slow, each finding's gain, and the critical path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pandas as pd

from msprof_cli.arguments import WhatIf
from msprof_cli.catalogue import phrase
from msprof_cli.errors import InputError
from msprof_cli.exchanges.awaited import awaited_ranks
from msprof_cli.executor import Workers
from msprof_cli.findings import Finding
from msprof_cli.profile.graphs import path_spans, replay_of
from msprof_cli.profile.model import Profile, Selection
from msprof_cli.profile.weights import MeanStep
from msprof_cli.profile.what_if import supposed_change
from msprof_cli.replay.critical_path import typical_rank
from msprof_cli.replay.rank_graph import Spent
from msprof_cli.replay.stragglers import Stragglers
from msprof_cli.rules.gains import Gains, by_gain
from msprof_cli.rules.stragglers import find_stragglers
from msprof_cli.rules.wording import advice_for
from msprof_cli.schema import declared
from msprof_cli.trace.tree import paths_of

from ..strips import telling_step

_PATH_KEYS = ["rank", "module", "phase", "category", "cause"]


@dataclass
class Replayed:
    """For a stored baseline, which cannot be replayed, it has only the findings."""

    findings: list[Finding]
    replayed_ns: float | None = None
    what_if_ns: float | None = None
    together_ns: float | None = None
    path: pd.DataFrame = field(default_factory=declared("advise", "critical_path").frame)
    spans: Callable[[], tuple[str, pd.DataFrame]] | None = None
    """A title for one step and its critical path in time, which only the page draws."""


def replay_step(
    source: Path, step: MeanStep, symptoms: list[Finding], what_if: Sequence[WhatIf], options: tuple[Selection, Workers]
) -> Replayed:
    profile = step.profile
    replayed = None if profile.is_summary else replay_of(profile)
    if replayed is None:
        if what_if:
            raise InputError(
                source, "a stored baseline or a summary has no kernels to replay", "Pass the capture itself."
            )
        return Replayed(symptoms)
    replay, gains = replayed.replay, Gains(replayed, step)
    what_if_ns = None
    if what_if:
        what_if_ns = step.wall["wall_ns"] - gains.of(supposed_change(replayed, profile.tree, what_if))

    stages = profile.stages
    slow = []
    if replay.is_joined:
        slow = list(find_stragglers(replay, Stragglers(replay, stages, replayed.kernel), stages, lambda _: profile))
    waiting = next((finding for finding in symptoms if finding.kind == "peer_wait"), None)
    absent = replay.without_time(Spent.PEER_WAIT)
    if waiting and not slow and absent.saving_ns.any():
        slow = [(finding, absent) for finding in awaited_ranks(source, *options)[:1]]
    if waiting and slow:  # Its cure is theirs, so it has no gain of its own.
        waiting.cure, waiting.advice = None, str(phrase("peer_wait.explained"))
    for finding, cure in slow:
        finding.advice = finding.advice or advice_for(finding.kind, step)
        gains.fill_in(finding, cure)
    for finding in symptoms:
        gains.fill_in(finding)
    findings = by_gain([*(finding for finding, _ in slow), *symptoms], step.recorded_wall_ns)

    stretches = replayed.critical_path(typical_rank(replay))
    path = _path_table(stretches, profile, step.wall["wall_ns"])
    return Replayed(
        findings,
        replay.wall_ns,
        what_if_ns,
        gains.together(findings),
        path,
        partial(_step_of_path, stretches, profile, findings),
    )


def _path_table(stretches: pd.DataFrame, profile: Profile, wall_ns: float) -> pd.DataFrame:
    rows = stretches.assign(path_ns=stretches["end"] - stretches["start"])
    rows = rows.groupby(_PATH_KEYS, as_index=False, dropna=False)[["path_ns"]].sum()
    rows["path_ns"] *= wall_ns / (rows["path_ns"].sum() or 1)
    rows["path"] = paths_of(profile.tree, rows["module"])
    return rows.sort_values("path_ns", ascending=False, kind="stable", ignore_index=True)


def _step_of_path(stretches: pd.DataFrame, profile: Profile, findings: Sequence[Finding]) -> tuple[str, pd.DataFrame]:
    steps = stretches.groupby("step")
    wall_ns = (steps["end"].max() - steps["start"].min()).sort_values()
    typical = wall_ns.index[(len(wall_ns) - 1) // 2]
    step, title = telling_step(profile, findings, typical, wall_ns.index) or (typical, "One typical step")
    spans = path_spans(stretches[stretches["step"] == step], profile.tree)
    return title, spans.assign(start=spans["start"] - spans["start"].min(), end=spans["end"] - spans["start"].min())
