"""All the rules on one profile, and which of their findings are worth telling."""

from collections import Counter
from dataclasses import replace

import pandas as pd

from msprof_cli.catalogue import Phrase, look_up, phrase
from msprof_cli.findings import SMALLEST_SHARE, Finding
from msprof_cli.profile.tables import unique_labels
from msprof_cli.profile.weights import MeanStep
from msprof_cli.rules import communication, host, kernels, serving
from msprof_cli.rules.wording import advice_for
from msprof_cli.trace.tree import FIRST_MODULE_ID, Tree

# These find what `calibrate` looks for on both sides. No two rules yield the same kind.
_COMPARED_RULES = (kernels.find_costly_kernels, kernels.find_throttling)
_WALL_TIME_RULES = (
    kernels.find_exposed_copies,
    communication.find_waiting,
    communication.find_exposed_transfer,
    host.find_idle_causes,
    serving.find_graph_misses,
)
# A finding names its few costliest places, leaving out those that the first outweighs this many times.
MOST_PLACES = 3
_MINOR_PLACE_FACTOR = 10
# The others need the order of the kernels, their shapes or their steps.
_SEEN_IN_A_SUMMARY = ("ai_cpu", "layout", "cast", "sampling")


def compared_symptoms(step: MeanStep) -> dict[str, Finding]:
    """The findings whose growth `calibrate` reports, of any size, by kind."""
    findings = [finding for rule in _COMPARED_RULES for finding in rule(step)]
    return {finding.kind: finding for finding in findings if look_up(finding.kind).get("compared")}


def find_symptoms(step: MeanStep) -> list[Finding]:
    """The findings that are large enough to tell, the costliest first."""
    findings = serving.without_missed_launches([finding for rule in _WALL_TIME_RULES for finding in rule(step)])
    findings += [_within_compute(finding, step) for rule in _COMPARED_RULES for finding in rule(step)]
    if step.profile.is_summary:
        findings = [finding for finding in findings if finding.kind in _SEEN_IN_A_SUMMARY]
    wall_ns = step.recorded_wall_ns
    # A pause that may not be real must not make everything else look small.
    doubtful_ns = sum(finding.cost_ns or 0 for finding in findings if not finding.certain)
    sure_ns = max(wall_ns - doubtful_ns, SMALLEST_SHARE * wall_ns)
    notable = []
    for finding in findings:
        # Some of a thing is in every healthy capture, so it may take more to be worth a word.
        least_ns = look_up(finding.kind).get("least", SMALLEST_SHARE) * sure_ns
        if (finding.cost_ns or 0) >= least_ns > 0:
            notable.append(_with_places_and_advice(finding, step))
    return sorted(notable, key=lambda finding: -(finding.cost_ns or 0))


def _within_compute(finding: Finding, step: MeanStep) -> Finding:
    """Kernels that overlap on several streams can add up to more than the time in which any of them ran."""
    assert finding.places is not None
    cost_ns, compute_ns = finding.cost_ns or 0, step.wall["compute_ns"]
    if cost_ns <= compute_ns:
        return finding
    places = finding.places.assign(cost_ns=finding.places["cost_ns"] * compute_ns / cost_ns)
    return replace(finding, cost_ns=compute_ns, places=places)


def _with_places_and_advice(finding: Finding, step: MeanStep) -> Finding:
    assert finding.places is not None
    tree, worst = step.profile.tree, finding.places.nlargest(MOST_PLACES, "cost_ns")
    worst = worst[worst["cost_ns"] >= worst["cost_ns"].max() / _MINOR_PLACE_FACTOR]
    advice = finding.advice or advice_for(finding.kind, step)
    finding = replace(finding, advice=advice, evidence=[*_word_places(worst, tree), *finding.evidence])
    if len(worst) and worst["module"].iloc[0] >= FIRST_MODULE_ID:
        finding.path = tree.paths[worst["module"].iloc[0]]
    return finding


def _word_places(places: pd.DataFrame, tree: Tree) -> list[Phrase]:
    labels = unique_labels(tree.names, tree.parents)
    costs: Counter[str] = Counter()
    for module, phase, what, cost_ns in places.itertuples(index=False):
        label = ""
        if module >= FIRST_MODULE_ID:
            label = f"{labels[module]} (bwd)" if phase == "backward" else labels[module]
        costs[": ".join(filter(None, (label, what)))] += cost_ns
    return [phrase("symptom.place", place=place, ns=cost_ns) for place, cost_ns in costs.most_common() if place]
