"""Statistics per module, op and kernel for one profile."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from msprof_cli.profile.coverage import mean_share, notices_about
from msprof_cli.profile.load import Profiles
from msprof_cli.profile.model import KIND_TIMES, Profile, Selection
from msprof_cli.profile.request import AnyPath, ProfileOptions, request_from
from msprof_cli.profile.roofline import roofline_of
from msprof_cli.profile.stages import imbalance, summary_stages
from msprof_cli.profile.stored import BASELINE_VERSION
from msprof_cli.profile.tables import TIMELINE_PARTS, report_tables
from msprof_cli.profile.weights import StepWeights
from msprof_cli.report.blocks import OnPage
from msprof_cli.report.model import Report
from msprof_cli.schema import table_names
from msprof_cli.trace.attribution import INFERRED, MARKS
from msprof_cli.trace.model import Need

from ..strips import Captures, ShownSide, typical_strips
from .efficiency import efficiency_rows, matrix_shares
from .view import view


def modules(profile: AnyPath, *, chip: AnyPath | None = None, **options: Unpack[ProfileOptions]) -> Report:
    """Where a profile's device time goes. Written as JSON, the report is a baseline for `calibrate`."""
    wanted, loading = request_from(options)
    profiles = Profiles(
        [(Path(profile), replace(wanted, both_structures=True, needs=Need.WORK | Need.COUNTERS))], loading
    )
    (summary,) = profiles.chosen()
    other = None if summary.is_first_release else profiles.having(INFERRED if summary.structure == MARKS else MARKS)[0]
    report = modules_report(summary, other, wanted, chip)
    captures, side = Captures([(Path(profile), wanted)], loading), ShownSide("profile", summary, summary.tree.ids)
    report.view = partial(view, step_strips=OnPage(partial(typical_strips, captures, [side])))
    return report


def modules_report(summary: Profile, other: Profile | None, wanted: Selection, chip: AnyPath | None) -> Report:
    """`other` is the same profile under the structure that was not chosen."""
    weights = StepWeights.own_steps(summary)
    in_steps = summary.module_steps.assign(device_ns=summary.module_steps[KIND_TIMES].sum(axis=1))
    wall = weights.wall(summary.timeline, ["wall_ns", *TIMELINE_PARTS, "host_bound_ns", "host_wait_ns"]).mean()
    facts: dict[str, object] = {
        "baseline_version": summary.baseline_version or BASELINE_VERSION,
        "ranks": len(summary.ranks),
        "missing_ranks": summary.missing_ranks,
        "device_ns": float(weights.device(in_steps, ["device_ns"])["device_ns"].mean()),
        **{str(name): float(value) for name, value in wall.items()},
        "module_share": mean_share(summary, "module_share"),
        "structure": summary.structure,
        "instances": wanted.instances,
        "simulated": bool(summary.ranks["simulated"].any()),
        "depth": summary.depth,
    }
    if marks := summary.marks:
        facts |= {
            "module_pattern": marks.module_pattern,
            "step_pattern": marks.step_pattern,
            "domains": [*marks.domains],
        }
    tables = report_tables(summary, other, whole_capture=wanted.steps is None and wanted.kind is None)
    roofline = roofline_of(summary.ranks, chip)
    tables["efficiency"] = efficiency_rows(summary, roofline)
    tables["stages"], facts["imbalance"] = summary_stages(summary), imbalance(summary)
    facts |= matrix_shares(tables["efficiency"], roofline, summary.ranks, float(wall["wall_ns"]))
    tables = {name: tables[name] for name in table_names("modules") if name in tables}
    inputs = summary.inputs + ([roofline.chip.path] if roofline else [])
    return Report("modules", facts, tables, inputs=inputs, view=view, notices=notices_about(summary, wanted.steps))
