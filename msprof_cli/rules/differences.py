"""Known causes of a slower step. A finding's cost is what the candidate spends on it beyond the baseline."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median_low

import numpy as np
import pandas as pd

from msprof_cli.catalogue import cause_name, phrase
from msprof_cli.compare.comparison import Comparison
from msprof_cli.compare.sides import next_to, of_both, with_difference
from msprof_cli.findings import SMALLEST_SHARE, Cure, Finding, Rules
from msprof_cli.profile.graphs import replay_of
from msprof_cli.replay.stragglers import Stragglers
from msprof_cli.rules.explanations import cure_of_places, explain_largest_differences, find_slow_shapes
from msprof_cli.rules.gains import Gains, by_gain
from msprof_cli.rules.host import cure_of_idle, find_long_pauses, has_stacks, in_one_step
from msprof_cli.rules.serving import decode_steps, find_graph_misses
from msprof_cli.rules.symptoms import MOST_PLACES, compared_symptoms
from msprof_cli.rules.wording import LAUNCHING, advice_for
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.trace.host import HOST_CAUSES, Cause
from msprof_cli.trace.tree import NO_MODULE_ID

_PLACE = ["phase", "node"]
# Elsewhere a GPU kernel's name may give the type of its accumulator rather than of its operands.
_TYPED_CATEGORIES = ["matmul", "convolution", "attention", "attention backward", "norm", "softmax", "communication"]
# An op is split if its kernels grow by this factor and by this number. Vendors often differ by one kernel.
_SPLIT_FACTOR = 2
_FEWEST_EXTRA_KERNELS = 2
# The hidden share of communication moves by less than this from run to run.
_LOST_OVERLAP = 0.1
# A slow rank lags by this many times the scatter among its like, and by this share of a step.
_NOISE_FACTOR = 6
_LEAST_LAG_SHARE = 0.03
# A rank that itself waits for this many times its lag is not the one that the others wait for.
_MOST_OWN_WAIT = 4
# Stages hold different layers, so another chip changes them unevenly, by up to this factor.
_SLOW_STAGE_FACTOR = 1.15
# Times are shown to three digits, so a smaller share of one does not show.
_ROUNDING_SHARE = 0.001

_rule: Rules[Comparison] = Rules()


def find_differences(comparison: Comparison) -> list[Finding]:
    """The findings that are large enough to tell, the costliest first. Each supposes the same work."""
    if not comparison.speaks_of_speed:
        return []
    findings = [*_rule.apply(comparison), *find_slow_shapes(comparison)]
    costs = {finding.kind: finding.cost_ns or 0 for finding in findings}
    if costs.get("graph_missed", 0) > costs.get("host_bound", 0) / 2:  # It is the same wait, with its cause.
        findings = [finding for finding in findings if finding.kind != "host_bound"]
    findings += list(explain_largest_differences(comparison, findings))
    least_ns = SMALLEST_SHARE * comparison.means["candidate_wall_ns"]
    notable = [finding for finding in findings if (finding.cost_ns or 0) >= least_ns > 0]
    for finding in notable:
        finding.advice = finding.advice or advice_for(finding.kind, comparison.candidate.mean_step)
    return sorted(notable, key=lambda finding: -(finding.cost_ns or 0))


def with_gains(comparison: Comparison, findings: list[Finding]) -> tuple[list[Finding], float | None]:
    """In the order of what the candidate would gain; and the gain of the first few together."""
    candidate = comparison.candidate
    replayed = replay_of(candidate.profile) if findings else None
    if replayed is None:
        return findings, None
    gains = Gains(replayed, candidate.mean_step)
    for finding in findings:
        change = None
        if finding.kind == "slow_rank":
            change = Stragglers(replayed.replay, candidate.profile.stages).cure_of(finding.ranks)
        gains.fill_in(finding, change)
    findings = by_gain(findings, comparison.means["candidate_wall_ns"])
    return findings, gains.together(findings)


def _place_finding(comparison: Comparison, finding: Finding, places: pd.DataFrame) -> Iterator[Finding]:
    """Give a finding the places that grew most, if any grew. Each has a phase, a node, a `diff_ns` and `what` to say.

    A finding that has no cost yet takes the growth of all of them.
    """
    places = places[places["diff_ns"] > 0]
    if places.empty:
        return
    worst = places.nlargest(MOST_PLACES, "diff_ns")
    evidence = [
        phrase("grown_place.with_cause" if what else "grown_place.says", place=label, what=what, ns=diff_ns)
        for label, what, diff_ns in zip(comparison.label_places(worst), worst["what"], worst["diff_ns"], strict=True)
    ]
    cost_ns = float(places["diff_ns"].sum()) if finding.cost_ns is None else finding.cost_ns
    # Gains in other places can leave a cost that is smaller than the growth of those named.
    elsewhere_ns = cost_ns - worst["diff_ns"].sum()
    if elsewhere_ns < -_ROUNDING_SHARE * cost_ns:
        evidence.append(phrase("grown_place.elsewhere", ns=elsewhere_ns))
    path = comparison.nodes["path"][worst["node"].iloc[0]]
    yield replace(finding, cost_ns=cost_ns, path=path, evidence=evidence + finding.evidence)


def _grown_places(comparison: Comparison, before: pd.DataFrame | None, after: pd.DataFrame | None) -> pd.DataFrame:
    """Set each side's places of a finding, which are in its own modules, against the other's."""
    parts = []
    if before is not None:
        nodes = comparison.baseline.node_of[before["module"]]
        parts.append(before.assign(node=nodes, diff_ns=-before["cost_ns"], what=""))
    if after is not None:
        parts.append(after.assign(node=comparison.candidate.node_of[after["module"]], diff_ns=after["cost_ns"]))
    rows = pd.concat(parts).sort_values("diff_ns", ascending=False)
    return rows.groupby(_PLACE, as_index=False).agg({"diff_ns": "sum", "what": "first"})


def _grown_idle_places(comparison: Comparison, cause: str) -> pd.DataFrame:
    return _grown_places(comparison, *(side.mean_step.idle_places(cause) for side in comparison.sides))


@_rule
def _host_bound(comparison: Comparison) -> Iterator[Finding]:
    if not comparison.knows_launches:
        return
    before, after = comparison.mean_of_both("host_bound_ns")
    finding = Finding("host_bound", figures={"before_ns": before, "after_ns": after}, cost_ns=after - before)
    cause, grown = Cause.LAUNCH_BOUND.label, comparison.idle[comparison.idle["cause"].isin(HOST_CAUSES)]
    if comparison.knows_idle_causes and len(grown):
        cause, growth_ns, *times = grown.iloc[0][["cause", "diff_ns", *of_both("ns")]]
        finding.case = "with_cause"
        finding.figures |= {"cause": cause, "cause_name": cause_name(cause), "growth_ns": growth_ns, "cause_ns": times}
    finding.evidence += in_one_step(comparison.candidate.mean_step, cause)
    finding.advice = advice_for(cause, comparison.candidate.mean_step)
    # The finding's cost is the growth of all the host's causes together.
    causes = grown["cause"][grown["diff_ns"] > 0].tolist() if comparison.knows_idle_causes else HOST_CAUSES
    cures = [cure_of_idle(name) for name in causes]
    causes = [name for cure in cures for name in cure.causes]
    finding.cure = Cure(causes, most_ns=after - before, stops_blocking=any(cure.stops_blocking for cure in cures))
    if cause == Cause.LAUNCH_BOUND.label and has_stacks(comparison.candidate.mean_step):
        finding.evidence.insert(0, phrase("idle_time.stacks"))
    if cause == Cause.LAUNCH_BOUND.label:
        places = with_difference(comparison.mean_modules, "host_bound_ns").assign(what="")
    else:
        places = _grown_idle_places(comparison, cause)
    yield from _place_finding(comparison, finding, places)


@_rule
def _graph_missed(comparison: Comparison) -> Iterator[Finding]:
    graphed = decode_steps(comparison.baseline.mean_step)
    before_ns, after_ns = comparison.mean_of_both("host_bound_ns")
    for finding in find_graph_misses(comparison.candidate.mean_step, graphed):
        yield replace(finding, cost_ns=min(finding.cost_ns or 0, after_ns - before_ns))


@_rule
def _long_pauses(comparison: Comparison) -> Iterator[Finding]:
    cause = Cause.BETWEEN_KERNELS.label
    growth_ns = float(comparison.idle["diff_ns"][comparison.idle["cause"] == cause].sum())
    if not comparison.knows_idle_causes or growth_ns < SMALLEST_SHARE * comparison.means["candidate_wall_ns"]:
        return
    pauses = find_long_pauses(comparison.candidate.mean_step)
    if pauses:
        finding = Finding(cause, case=pauses.case, cost_ns=growth_ns, advice=pauses.advice)
        finding.cure = Cure([cause], most_ns=growth_ns)
        yield from _place_finding(comparison, finding, _grown_idle_places(comparison, cause))


@_rule
def _grown_symptoms(comparison: Comparison) -> Iterator[Finding]:
    before, after = (compared_symptoms(side.mean_step) for side in comparison.sides)
    for kind, symptom in after.items():
        places = _grown_places(comparison, before[kind].places if kind in before else None, symptom.places)
        finding = Finding(kind, figures=symptom.figures, cost_ns=float(places["diff_ns"].sum()))
        finding.advice = symptom.advice
        finding.cure = _only_the_growth(symptom, finding.cost_ns or 0)
        yield from _place_finding(comparison, finding, places)


def _only_the_growth(symptom: Finding, growth_ns: float) -> Cure:
    assert symptom.cure and symptom.cure.work is not None
    work = symptom.cure.work
    return replace(symptom.cure, work=work.assign(cost_ns=work["cost_ns"] * growth_ns / (symptom.cost_ns or 1)))


@_rule
def _split_ops(comparison: Comparison) -> Iterator[Finding]:
    """An op that became several kernels, or a module whose one op became several."""
    ops, modules = comparison.mean_pairs(comparison.ops), comparison.mean_modules
    ops = ops[(ops["baseline_op"] == ops["candidate_op"]) & (ops["category"] != "communication")]
    ops = _split_places(ops, "kernel_calls", "split_op.op")
    modules = modules[(modules["node"] != NO_MODULE_ID) & ~modules["node"].isin(ops["node"])]
    # A module that also works out a loss on one side has more to do there, and no op of it was split.
    before, after = (set(side.details["node"][side.details["category"] == "loss"]) for side in comparison.sides)
    modules = modules[~modules["node"].isin(after - before)]
    places = pd.concat([ops, _split_places(modules, "kernels", "split_op.module")], ignore_index=True)
    return _place_finding(comparison, Finding("split_op", cure=cure_of_places(comparison, places, *LAUNCHING)), places)


def _split_places(rows: pd.DataFrame, kernels: str, sentence: str) -> pd.DataFrame:
    # A call that spans several modules is counted in the first alone, so the others have kernels and no call.
    before, after = (rows[f"{side}_{kernels}"] / rows[f"{side}_calls"].replace(0, np.nan) for side in SIDE_NAMES)
    is_split = (before > 0) & (after >= _SPLIT_FACTOR * before) & (after >= before + _FEWEST_EXTRA_KERNELS)
    rows = rows.assign(before=before, after=after)[is_split]
    what = pd.Series([phrase(sentence, row=row) for row in rows.itertuples()], rows.index, object)
    return rows[[*_PLACE, "diff_ns"]].assign(what=what)


@_rule
def _lost_overlap(comparison: Comparison) -> Iterator[Finding]:
    comm = np.array(comparison.mean_of_both("comm_ns"))
    transfer = comm - comparison.mean_of_both("peer_wait_ns")
    if transfer.min() > 0:
        before, after = (comm - comparison.mean_of_both("exposed_comm_ns")) / transfer
        if before - after >= _LOST_OVERLAP:
            figures, cost_ns = {"before": before, "after": after}, transfer[1] * (before - after)
            evidence = [phrase("lost_overlap.hidden", **figures)]
            finding = Finding("lost_overlap", case="no_longer", figures=figures, cost_ns=cost_ns, evidence=evidence)
            yield replace(finding, cure=Cure(["transfer"], most_ns=cost_ns))


@_rule
def _changed_types(comparison: Comparison) -> Iterator[Finding]:
    keys, tables = [*_PLACE, "category"], []
    for side in comparison.sides:
        rows = side.details[side.details["category"].isin(_TYPED_CATEGORIES) & side.details["dtype"].notna()]
        rows = side.mean_over_ranks(rows, [*keys, "dtype"], ["total_ns"]).sort_values("total_ns", ascending=False)
        tables.append(rows.groupby(keys, as_index=False).agg(dtype=("dtype", "first"), ns=("total_ns", "sum")))
    rows = next_to(tables, keys).dropna()
    rows = rows[rows["baseline_dtype"] != rows["candidate_dtype"]]
    what = pd.Series([phrase("dtype.change", row=row) for row in rows.itertuples()], rows.index, object)
    places = with_difference(rows).assign(what=what)
    return _place_finding(comparison, Finding("dtype", cure=cure_of_places(comparison, places)), places)


def _busy_ns(ranks: pd.DataFrame, side: str) -> "pd.Series[float]":
    """Wall time without the waiting for other ranks and stages."""
    waiting = ranks[f"{side}_peer_wait_ns"] + ranks[f"{side}_bubble_ns"] - ranks[f"{side}_stage_wait_ns"]
    return ranks[f"{side}_wall_ns"] - waiting


@_rule
def _slow_ranks(comparison: Comparison) -> Iterator[Finding]:
    """A slow rank is the one that never waits. Ranks that were as uneven in the baseline are not slow."""
    ranks = comparison.ranks.set_index("rank")
    for _, alike in ranks.groupby(comparison.stages.reindex(ranks.index).fillna(0)):
        busy_ns = _busy_ns(alike, "candidate")
        growth = busy_ns - _busy_ns(alike, "baseline")
        beyond_usual = growth - median_low(growth)
        lag = beyond_usual.clip(upper=busy_ns - median_low(busy_ns))
        above_noise = lag > _NOISE_FACTOR * median_low(beyond_usual.abs())
        matters = lag > _LEAST_LAG_SHARE * busy_ns.median()
        near_worst = lag > lag.max() / 2
        holds_up = alike["candidate_peer_wait_ns"] - alike["candidate_stage_wait_ns"] < _MOST_OWN_WAIT * lag
        slow = lag[above_noise & matters & near_worst & holds_up]
        if len(slow):
            times, usual = alike.loc[slow.index].mean(), alike.drop(slow.index).median()
            evidence = [
                phrase(f"slow_rank.{part}", ns=times[f"candidate_{part}"], usual_ns=usual[f"candidate_{part}"])
                for part in ("compute_ns", "idle_ns", "peer_wait_ns")
            ]
            yield Finding("slow_rank", slow.index.tolist(), cost_ns=float(slow.max()), evidence=evidence)


@_rule
def _slow_stage(comparison: Comparison) -> Iterator[Finding]:
    """The stage whose own time grew by far more than the others'. Their bubbles grow with it."""
    stages, baseline = comparison.stages, comparison.baseline
    baseline_stages = baseline.paired(baseline.profile.ranks[["rank", "stage"]]).set_index("rank")["stage"]
    if stages.nunique() < 2 or not baseline_stages.equals(stages):
        return
    # The quickest rank speaks for its stage, so that one slow rank does not.
    before, after = (_busy_ns(comparison.ranks.set_index("rank"), side).groupby(stages).min() for side in SIDE_NAMES)
    ratios = after / before.clip(lower=1)
    stage = int(ratios.nlargest(1).index[0])
    expected_ns = before[stage] * ratios.drop(stage).median()
    if after[stage] > _SLOW_STAGE_FACTOR * expected_ns:
        figures = {"stage": stage, "before_ns": before[stage], "after_ns": after[stage], "expected_ns": expected_ns}
        ranks = stages.index[stages == stage]
        excess_ns = (after[stage] - expected_ns) / len(stages)
        yield Finding(
            "slow_stage",
            ranks.tolist(),
            cure=Cure(["compute"], pd.DataFrame({"rank": ranks, "kind": "compute", "cost_ns": excess_ns})),
            figures=figures,
            cost_ns=after[stage] - expected_ns,
            evidence=[phrase("slow_stage.times", **figures)],
            advice=advice_for("slow_rank", comparison.candidate.mean_step),
        )
