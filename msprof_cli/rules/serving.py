"""Rules on a server's steps."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from msprof_cli.catalogue import phrase
from msprof_cli.findings import Cure, Finding
from msprof_cli.profile.model import KIND_TIMES
from msprof_cli.profile.weights import MeanStep
from msprof_cli.rules.wording import finding_at
from msprof_cli.trace.host import Cause
from msprof_cli.trace.marks import DECODE
from msprof_cli.trace.tree import NO_MODULE_ID

_LAUNCHING = [Cause.LAUNCH_BOUND.label, Cause.TASK_QUEUE.label]
# Piecewise graphs leave attention out, and an eager step may still replay a small graph, as of its sampler.
_GRAPHED, _EAGER = 0.3, 0.1


def decode_steps(step: MeanStep) -> pd.DataFrame:
    """The rows of the timeline that count, with the share of their device time that ran as a graph."""
    profile = step.profile
    device_ns = profile.module_steps.groupby(["rank", "step"])[KIND_TIMES].sum().sum(axis=1).rename("device_ns")
    steps = profile.timeline[(profile.timeline["kind"] == DECODE) & (step.weights.steps["factor"] > 0)]
    steps = steps.join(device_ns, on=["rank", "step"])
    return steps.assign(graph_share=steps["graph_ns"] / steps["device_ns"])


def find_graph_misses(step: MeanStep, elsewhere: pd.DataFrame | None = None) -> Iterator[Finding]:
    """Decodes that are launched op by op, where others replay a graph: here, or `elsewhere`, as in a baseline."""
    steps = decode_steps(step)
    graphed = steps if elsewhere is None else elsewhere
    eager, graphed = steps[steps["graph_share"] < _EAGER], graphed[graphed["graph_share"] >= _GRAPHED]
    if elsewhere is not None and graphed["batch"].any():
        eager = eager[eager["batch"] <= graphed["batch"].max()]
    if eager.empty or graphed.empty:
        return
    gaps = step.profile.gaps[step.profile.gaps["cause"].isin(_LAUNCHING)]
    launching_ns = gaps.groupby(["rank", "step"])["idle_ns"].sum().rename("launching_ns")
    lost = eager.join(launching_ns, on=["rank", "step"]).fillna({"launching_ns": 0})
    # A step that replays a graph has some idle time too.
    lost["lost_ns"] = (lost["idle_ns"] - graphed["idle_ns"].median()).clip(0, lost["launching_ns"])
    cost_ns = float(step.per_step(step.weights.mixed(lost, ["lost_ns"]), ["lost_ns"])["lost_ns"].sum())
    sizes, captured = (sorted(set(rows["requests"][rows["requests"] > 0].tolist())) for rows in (eager, graphed))
    place = pd.DataFrame({"module": [NO_MODULE_ID], "phase": "forward", "what": "", "cost_ns": cost_ns})
    figures = {"missed": eager["step"].nunique(), "steps": steps["step"].nunique(), "sizes": sizes}
    evidence = [phrase("graph_missed.times", eager_ns=eager["wall_ns"].mean(), graph_ns=graphed["wall_ns"].mean())]
    if captured:
        evidence.append(phrase("graph_missed.captured", sizes=captured))
    # A graph spares the launches, but not the scheduler's short pauses, which the replay cannot tell from them.
    cure = Cure(_LAUNCHING, most_ns=cost_ns, steps=eager[["rank", "step"]])
    finding = finding_at("graph_missed", place, cure, *evidence, **figures)
    yield replace(finding, case="says" if sizes else "unsized")


def without_missed_launches(findings: list[Finding]) -> list[Finding]:
    """Launching in steps that missed their graph is that finding's, so that no time counts twice."""
    missed = next((finding for finding in findings if finding.kind == "graph_missed"), None)
    launching = [finding for finding in findings if finding.kind in _LAUNCHING]
    if missed is None or missed.cure is None:
        return findings
    left = max(1 - (missed.cost_ns or 0) / (sum(finding.cost_ns or 0 for finding in launching) or 1), 0)
    for finding in launching:
        assert finding.places is not None and finding.cure is not None
        finding.cost_ns = left * (finding.cost_ns or 0)
        finding.places = finding.places.assign(cost_ns=left * finding.places["cost_ns"])
        finding.cure = replace(finding.cure, other_steps=missed.cure.steps)
    return findings
