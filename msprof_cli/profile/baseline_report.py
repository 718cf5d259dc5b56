"""The figures of the `modules` report. Written as JSON they are a baseline, and `simulate project` writes one too."""

from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

import pandas as pd

from msprof_cli.notices import Notice
from msprof_cli.profile.coverage import mean_share, notices_about
from msprof_cli.profile.model import KIND_TIMES, TIMELINE_PARTS, Profile, Selection
from msprof_cli.profile.roofline import efficiency_rows, matrix_shares, roofline_of
from msprof_cli.profile.stages import imbalance, profile_stages
from msprof_cli.profile.stored import BASELINE
from msprof_cli.profile.tables import report_tables
from msprof_cli.profile.weights import StepWeights
from msprof_cli.schema import table_names


class ReportContent(TypedDict):
    summary: dict[str, Any]
    tables: dict[str, pd.DataFrame]
    inputs: list[Path]
    notices: list[Notice]


def baseline_content(
    profile: Profile, other: Profile | None, selection: Selection, chip: str | PathLike[str] | None
) -> ReportContent:
    """`other` is the same profile under the structure that was not chosen."""
    weights = StepWeights.own_steps(profile)
    in_steps = profile.module_steps.assign(device_ns=profile.module_steps[KIND_TIMES].sum(axis=1))
    wall = weights.wall(profile.timeline, ["wall_ns", *TIMELINE_PARTS, "host_bound_ns", "host_wait_ns"]).mean()
    summary: dict[str, Any] = {
        "baseline_version": profile.baseline_version or BASELINE.version,
        "ranks": len(profile.ranks),
        "missing_ranks": profile.missing_ranks,
        "device_ns": float(weights.device(in_steps, ["device_ns"])["device_ns"].mean()),
        **{str(name): float(value) for name, value in wall.items()},
        "module_share": mean_share(profile, "module_share"),
        "structure": profile.structure,
        "instances": selection.instances,
        "simulated": profile.is_simulated,
        "depth": profile.depth,
    }
    if marks := profile.marks:
        summary |= {"module_pattern": marks.module_pattern, "step_pattern": marks.step_pattern}
        summary["domains"] = list(marks.domains)
    uneven = imbalance(profile)
    summary["imbalance"] = str(uneven) if uneven else None

    roofline = roofline_of(profile.ranks, chip)
    tables = report_tables(profile, other, whole_capture=not selection.chooses_steps)
    tables |= {"efficiency": efficiency_rows(profile, roofline), "stages": profile_stages(profile)}
    summary |= matrix_shares(tables["efficiency"], roofline, profile.ranks, summary["wall_ns"])
    return {
        "summary": summary,
        "tables": {name: tables[name] for name in table_names("modules") if name in tables},
        "inputs": [*profile.inputs, roofline.chip.path] if roofline else profile.inputs,
        "notices": notices_about(profile, selection.steps),
    }
