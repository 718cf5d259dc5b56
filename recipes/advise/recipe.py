"""What to try first, from one capture."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from msprof_cli.findings import Finding
from msprof_cli.profile.coverage import notices_about
from msprof_cli.profile.load import load_profiles
from msprof_cli.profile.mean_step import MeanStep
from msprof_cli.profile.request import AnyPath, ProfileOptions, request_from
from msprof_cli.profile.roofline import roofline_of
from msprof_cli.profile.tables import TIMELINE_PARTS, category_table, gap_table, paths_of, timeline_table, unique_labels
from msprof_cli.report.model import Report
from msprof_cli.rules.symptoms import symptoms
from msprof_cli.rules.wording import advice_for, least_share, source_of
from msprof_cli.schema import declared
from msprof_cli.trace.host import CAUSES, Cause
from msprof_cli.trace.model import Need
from msprof_cli.trace.tree import FIRST_MODULE_ID, NO_MODULE_ID, OUTSIDE_ID
from msprof_cli.words import duration

from .view import view

_MOST_PLACES = 3
_HOST_LIMITED = 0.25
# They are true of a capture, but change no advice.
_UNSAID = {"no_modules", "no_layers", "modules_inferred", "unlinked_backward"}


def advise(profile: AnyPath, *, chip: AnyPath | None = None, **options: Unpack[ProfileOptions]) -> Report:
    """The findings of one profile, the costliest first, each with what to try."""
    wanted, loading = request_from(options)
    needs = Need.WORK | Need.COUNTERS | Need.FRAMES
    (summary,) = load_profiles([(Path(profile), replace(wanted, needs=needs))], loading)
    evidence = MeanStep.of(summary, roofline_of(summary.ranks, chip))
    step = evidence.wall["wall_ns"]
    found = symptoms(evidence)
    # A pause that may not be real must not make everything else look small.
    sure_ns = max(step - sum(one.cost_ns or 0 for one in found if not one.certain), step / 100)
    found = [one for one in found if (one.cost_ns or 0) >= least_share(one.kind) * sure_ns > 0]
    labels = unique_labels(summary.tree.names, summary.tree.parents)
    rows = sorted((_row(one, evidence, labels) for one in found), key=lambda row: -row["cost_ns"])
    tables = {
        "findings": declared("advise", "findings").frame(rows),
        "gaps": gap_table(summary),
        "gap_places": summary.gap_places.assign(path=paths_of(summary.tree, summary.gap_places["module"])),
        "timeline": timeline_table(summary),
        "categories": category_table(summary.details[summary.details["module"] != OUTSIDE_ID]),
        "ranks": summary.ranks,
    }
    facts: dict[str, Any] = {name: evidence.wall[name] for name in ("wall_ns", *TIMELINE_PARTS, "peer_wait_ns")}
    facts |= {
        "findings": len(rows),
        "ranks": len(summary.ranks),
        "structure": summary.structure,
        "chip": evidence.roofline and evidence.roofline.name,
        "simulated": bool(summary.ranks["simulated"].any()),
    }
    return Report(
        "advise",
        facts,
        {name: declared("advise", name).select(rows) for name, rows in tables.items()},
        inputs=summary.inputs + ([evidence.roofline.chip.path] if evidence.roofline else []),
        view=lambda report: view(evidence, report),
        notices=[one for one in notices_about(summary, wanted.steps) if one.code not in _UNSAID],
    )


def _row(found: Finding, evidence: MeanStep, labels: list[str]) -> dict[str, Any]:
    assert found.places is not None and found.cost_ns
    worst, step = found.places.nlargest(_MOST_PLACES, "cost_ns"), evidence.wall["wall_ns"]
    worst = worst[worst["cost_ns"] >= worst["cost_ns"].max() / 10]
    module = NO_MODULE_ID if worst.empty else worst["module"].iloc[0]
    # Faster kernels only wait longer for a host that is the limit already.
    launching = evidence.idle.get(Cause.LAUNCH_BOUND.label, 0)
    waits_for_host = launching >= _HOST_LIMITED * step and found.kind not in (*CAUSES, "forced_sync", "peer_wait")
    caveat = ["The host is the limit, so this pays only once that is cured."] * bool(waits_for_host)
    return vars(found) | {
        "message": found.message,
        "share": found.cost_ns / step,
        "is_bound": bool(found.is_bound or waits_for_host),
        "path": evidence.profile.tree.paths[module] if module >= FIRST_MODULE_ID else None,
        "evidence": [*_places(worst, labels), *found.evidence, *caveat],
        "advice": found.advice or advice_for(found.kind, evidence),
        "source": source_of(found.kind),
    }


def _places(rows: pd.DataFrame, labels: list[str]) -> list[str]:
    costs: Counter[str] = Counter()
    for module, phase, what, cost in rows.itertuples(index=False):
        label = labels[module] + " (bwd)" * (phase == "backward") if module >= FIRST_MODULE_ID else ""
        costs[": ".join(filter(None, (label, what)))] += cost
    return [f"{duration(cost)} in {where}" for where, cost in costs.most_common() if where]
