"""Statistics per module, op and kernel for one profile."""

from dataclasses import asdict
from pathlib import Path
from typing import Unpack

from msprof_cli.report.model import Report
from msprof_cli.summary.coverage import mean_share, notices_about
from msprof_cli.summary.load import load_profiles
from msprof_cli.summary.model import KIND_TIMES
from msprof_cli.summary.request import AnyPath, ProfileOptions, request_from
from msprof_cli.summary.stored import BASELINE_VERSION
from msprof_cli.summary.tables import TIMELINE_PARTS, report_tables
from msprof_cli.summary.weights import StepWeights

from .view import view


def modules(profile: AnyPath, **options: Unpack[ProfileOptions]) -> Report:
    """Where a profile's device time goes. Written as JSON, the report is a baseline for `calibrate`."""
    wanted, loading = request_from(options)
    (summary,) = load_profiles([(Path(profile), wanted)], loading)
    weights = StepWeights.own_steps(summary)
    in_steps = summary.module_steps.assign(device_ns=summary.module_steps[KIND_TIMES].sum(axis=1))
    wall = weights.wall(summary.timeline, ["wall_ns", *TIMELINE_PARTS, "host_bound_ns", "host_wait_ns"]).mean()
    facts = {
        "baseline_version": BASELINE_VERSION,
        "ranks": len(summary.ranks),
        "missing_ranks": summary.missing_ranks,
        "device_ns": float(weights.device(in_steps, ["device_ns"])["device_ns"].mean()),
        **{str(name): float(value) for name, value in wall.items()},
        "module_share": mean_share(summary, "module_share"),
        "instances": wanted.instances,
        "simulated": bool(summary.ranks["simulated"].any()),
        "depth": summary.depth,
        **({} if summary.marks is None else asdict(summary.marks) | {"domains": list(summary.marks.domains)}),
    }
    tables = report_tables(summary, whole_capture=wanted.steps is None)
    return Report(
        "modules", facts, tables, inputs=summary.inputs, view=view, notices=notices_about(summary, wanted.steps)
    )
