"""Who is slow and why, as findings. `advise` and `match` both give these."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import pandas as pd

from msprof_cli.catalogue import Phrase, cause_name, phrase
from msprof_cli.findings import Finding
from msprof_cli.profile.model import Profile
from msprof_cli.profile.stages import imbalance, layer_ns
from msprof_cli.profile.tables import unique_labels
from msprof_cli.profile.weights import MeanStep
from msprof_cli.replay.job import Change, Replay
from msprof_cli.replay.rank_graph import CAUSE_NAMES, Spent
from msprof_cli.replay.stragglers import LateRanks, Stragglers
from msprof_cli.trace.host import HOST_CAUSES, Cause
from msprof_cli.trace.tree import FIRST_MODULE_ID

WITHOUT_CULPRIT = ("uneven_stages", "uneven_work")
# Ranks with the same work differ by less, from padding and from where their captures end.
_MORE_WORK = 1.1
# These do not say what the host was doing, which its ops and Python calls may.
_VAGUE_CAUSES = [Cause.HOST_WORK.label, Cause.LAUNCH_BOUND.label]

ProfileOf = Callable[[Iterable[int]], Profile | None]
"""A profile that has at least these ranks, or None if one of them has no kernels."""


def find_stragglers(
    replay: Replay, stragglers: Stragglers, stages: Mapping[int, int], profile_of: ProfileOf
) -> Iterator[tuple[Finding, Change]]:
    """Each with its cure. Work counts as uneven only as far as no late rank explains it."""
    named, others, mended = stragglers.lateness()
    for late in named:
        finding = _late_finding(late, stages, replay, profile_of)
        if others and late is named[-1]:
            finding.consequences.append(phrase("late_rank.evidence.late_by_less", ranks=others))
        yield finding, late.cure
    if stages and (cure := stragglers.even_stages(mended)):
        uneven = _uneven_stages(_compute_ns(replay, mended), stages, profile_of)
        if uneven:
            yield uneven, cure
    if cure := stragglers.even_work(mended):
        yield _uneven_work(_compute_ns(replay, mended), stages), cure


def _late_finding(late: LateRanks, stages: Mapping[int, int], replay: Replay, profile_of: ProfileOf) -> Finding:
    rank, cause = late.ranks[0], CAUSE_NAMES[late.cause]
    figures = {"times": late.late_steps, "periods": late.steps, "delay_ns": late.delay_ns, "cause": cause}
    finding = Finding("late_rank", late.ranks, figures=figures, cost_ns=late.delay_ns * late.late_steps / late.steps)
    if len(late.ranks) > 1:
        finding.case, figures["stage"] = "stage", stages.get(rank, 0)
    elif late.steps == 1:
        finding.case = "without_steps"
    punctual = [other for other in replay.ranks if other not in late.ranks]
    alike = [other for other in punctual if stages.get(other) == stages.get(rank)]
    reason = None
    if alike or (punctual and late.cause < Spent.COMPUTE):
        other = (alike or punctual)[0]
        reason = why_late(profile_of([rank, other]), rank, other, finding.cost_ns or 0, is_alike=bool(alike))
    if reason:
        finding.evidence.append(reason)
    elif late.cause in (Cause.LAUNCH_BOUND, Cause.TASK_QUEUE):
        finding.evidence.append(phrase("late_rank.evidence.launching"))
    elif late.cause == Cause.BETWEEN_KERNELS:
        finding.evidence.append(phrase("late_rank.evidence.queued"))
    elif late.cause == Spent.COMPUTE:
        finding.evidence.append(phrase("late_rank.evidence.kernels"))
    elif late.cause < Cause.BLOCKING_CALL:
        finding.evidence.append(phrase("late_rank.evidence.stall", cause=cause_name(cause)))
    return finding


def _compute_ns(replay: Replay, mended: Change) -> "pd.Series[float]":
    """By rank and step."""
    pieces = replay.pieces
    rows = (pieces["cause"] == Spent.COMPUTE) & (replay.share_of_mean > 0)
    times = pd.Series((pieces["ns"] - mended.saving_ns)[rows])
    return times.groupby([pieces["rank"][rows], pieces["step"][rows]]).sum().rename_axis(["rank", "step"])


def _uneven_stages(compute_ns: "pd.Series[float]", stages: Mapping[int, int], profile_of: ProfileOf) -> Finding | None:
    """None where moving even one layer would only make another stage the heaviest."""
    by_rank = compute_ns.groupby("rank").mean()
    stage = by_rank.index.map(stages.get)
    by_stage = by_rank.groupby(stage).mean()
    light, heavy = by_stage.sort_values().index[[0, -1]].tolist()
    excess_ns = float(by_stage[heavy] - by_stage.mean())
    finding = Finding("uneven_stages", figures={"heavy": heavy}, cost_ns=excess_ns)
    finding.advice = str(phrase("uneven_stages.try", heavy=heavy))
    # The quickest rank speaks for its stage, so that a slow one does not.
    stage_of = {int(by_rank[stage == one].idxmin()): one for one in (light, heavy)}
    profile = profile_of(stage_of)
    times = {"heavy_ns": by_stage[heavy], "light_ns": by_stage[light]}
    evidence = phrase("imbalance.stages", heavy=heavy, light=light, **times)
    if profile is None:
        return replace(finding, evidence=[evidence])
    profile = replace(profile, ranks=profile.ranks.assign(stage=profile.ranks["rank"].map(stage_of)))
    finding.evidence.append(imbalance(profile) or evidence)
    one_layer_ns = layer_ns(profile, min(stage_of, key=lambda rank: by_rank[rank]))
    if one_layer_ns:
        if by_stage[light] + one_layer_ns >= by_stage[heavy]:
            return None
        layers = max(round(excess_ns / one_layer_ns), 1)
        finding.figures["layers"] = layers
        finding.evidence.append(phrase("uneven_stages.layers", layer_ns=one_layer_ns, layers=layers, heavy=heavy))
    return finding


def _uneven_work(compute_ns: "pd.Series[float]", stages: Mapping[int, int]) -> Finding:
    stage = compute_ns.index.get_level_values("rank").map(lambda rank: stages.get(rank, 0)).rename("stage")
    times = compute_ns.groupby([stage, "step"]).agg(["max", "mean"]).groupby("stage").median()
    most_ns, usual_ns = times.nlargest(1, "max").iloc[0].tolist()
    evidence = [phrase("uneven_work.range", most_ns=most_ns, usual_ns=usual_ns)]
    return Finding("uneven_work", cost_ns=most_ns - usual_ns, evidence=evidence)


def why_late(
    profile: Profile | None, rank: int, punctual_rank: int, delay_ns: float, *, is_alike: bool = True
) -> Phrase | None:
    """Set against a rank that waited for it. None unless one cause holds half of the delay."""
    if profile is None or len(profile.ranks) < 2:
        return None
    both = MeanStep.of(profile, None)
    late = replace(both, rank_share=pd.Series({rank: 1.0}))
    punctual = replace(both, rank_share=pd.Series({punctual_rank: 1.0}))
    more_idle = late.idle.sub(punctual.idle, fill_value=0).reindex(HOST_CAUSES).drop(_VAGUE_CAUSES).fillna(0)
    more_compute_ns = late.wall["compute_ns"] - punctual.wall["compute_ns"] if is_alike else 0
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
