"""What to try first, from one capture."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from msprof_cli.arguments import WhatIf, checked
from msprof_cli.catalogue import cause_name, look_up
from msprof_cli.findings import SMALLEST_SHARE
from msprof_cli.profile.coverage import notices_about
from msprof_cli.profile.load import Digests, load_profiles
from msprof_cli.profile.model import TIMELINE_PARTS
from msprof_cli.profile.request import AnyPath, ProfileOptions, request_from
from msprof_cli.profile.roofline import roofline_of
from msprof_cli.profile.tables import category_table, gap_table, timeline_table
from msprof_cli.profile.weights import MeanStep
from msprof_cli.report.model import Report
from msprof_cli.report.output import check_not_input
from msprof_cli.rules.repro import check_script_name, write_script
from msprof_cli.rules.symptoms import find_symptoms
from msprof_cli.rules.wording import finding_row
from msprof_cli.schema import declared
from msprof_cli.trace.model import Need
from msprof_cli.trace.tree import OUTSIDE_ID, paths_of

from .replayed import replay_step
from .view import view

# These are true of a capture, but change no advice.
_UNSAID = {"no_modules", "no_layers", "modules_inferred", "unlinked_backward"}
# The few heaviest kernel categories are enough to say what the compute is.
_MOST_CATEGORIES = 4


def advise(
    profile: AnyPath,
    *,
    chip: AnyPath | None = None,
    what_if: Iterable[str] | Mapping[str, float] | str = (),
    repro: AnyPath | None = None,
    **options: Unpack[ProfileOptions],
) -> Report:
    """The findings of one profile, each with what to try. The one whose cure would win most comes first.

    `what_if` has texts such as `category:attention=0.5`, or factors by selector.
    """
    selection, loading = request_from(options)
    script = checked("repro", repro)
    check_script_name(script)
    suppositions = _suppositions(what_if)
    needs = Need.WORK | Need.COUNTERS | Need.FRAMES
    (loaded,) = load_profiles([(Path(profile), selection)], loading, Digests(needs, replays="steady"))
    step = MeanStep.of(loaded, roofline_of(loaded.ranks, chip))
    replayed = replay_step(Path(profile), step, find_symptoms(step), suppositions, (selection, loading.workers))
    findings, wall_ns = replayed.findings, step.recorded_wall_ns
    if script:
        check_not_input(script, loaded.inputs)
        write_script(script, step, findings)

    rows = [finding_row(finding, wall_ns) | {"source": look_up(finding.kind)["source"]} for finding in findings]
    tables = {
        "findings": declared("advise", "findings").frame(rows),
        "critical_path": replayed.path,
        "gaps": gap_table(loaded),
        "gap_places": loaded.gap_places.assign(path=paths_of(loaded.tree, loaded.gap_places["module"])),
        "timeline": timeline_table(loaded),
        "categories": category_table(loaded.details[loaded.details["module"] != OUTSIDE_ID]),
        "ranks": loaded.ranks,
    }
    summary: dict[str, Any] = {name: step.wall[name] for name in ("wall_ns", *TIMELINE_PARTS, "peer_wait_ns")}
    summary |= {
        "replayed_ns": replayed.replayed_ns,
        "what_if": [str(supposition) for supposition in suppositions],
        "what_if_ns": replayed.what_if_ns,
        "top_gain_ns": replayed.together_ns,
        "findings": len(findings),
        "ranks": len(loaded.ranks),
        "structure": loaded.structure,
        "chip": step.roofline.name if step.roofline else None,
        "simulated": bool(loaded.ranks["simulated"].any()),
    }
    return Report(
        "advise",
        summary,
        {name: declared("advise", name).select(table) for name, table in tables.items()},
        inputs=loaded.inputs + ([step.roofline.chip.path] if step.roofline else []),
        view=partial(view, spans=replayed.spans, step=step, times=_time_rows(step)),
        notices=[notice for notice in notices_about(loaded, selection.steps) if notice.code not in _UNSAID],
        findings=findings,
    )


def _suppositions(what_if: Iterable[str] | Mapping[str, float] | str | None) -> list[WhatIf]:
    if isinstance(what_if, Mapping):
        what_if = [f"{selector}={factor}" for selector, factor in what_if.items()]
    if isinstance(what_if, str) or not isinstance(what_if, Iterable):
        what_if = [what_if] if what_if else []
    return [checked("what_if", text) for text in what_if]


def _time_rows(step: MeanStep) -> pd.DataFrame:
    """The parts of wall time, each followed by its notable parts at a greater `depth`."""
    wall, kernels = step.wall, step.details[step.details["kind"] == "compute"]
    categories = kernels.groupby("category")["total_ns"].sum()
    # Kernels on several streams overlap, so their times are scaled to the time in which any ran.
    categories *= wall["compute_ns"] / (categories.sum() or 1)
    parts: dict[str, tuple[float, Any]] = {
        "compute": (wall["compute_ns"], categories.nlargest(_MOST_CATEGORIES)),
        "exposed communication": (wall["exposed_comm_ns"], {"waiting for peers": wall["peer_wait_ns"]}),
        "exposed copies": (wall["exposed_copy_ns"], {}),
        "idle": (wall["idle_ns"], step.idle.sort_values(ascending=False).rename(cause_name)),
    }
    rows = []
    for part, (part_ns, inside) in parts.items():
        if part_ns > 0:
            rows.append((part, 0, part_ns))
        rows += [(name, 1, ns) for name, ns in inside.items() if ns >= SMALLEST_SHARE * wall["wall_ns"]]
    table = pd.DataFrame(rows, columns=["what", "depth", "ns"])
    return table.assign(share=table["ns"] / (wall["wall_ns"] or 1))
