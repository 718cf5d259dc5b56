"""Comparing two profiles module by module, in figures that add up."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any, Unpack

from msprof_cli.errors import UsageError
from msprof_cli.report.model import Report
from msprof_cli.summary.load import load_profiles
from msprof_cli.summary.request import AnyPath, ProfileOptions, number_set, request_from

from .budget import Metric, read_budget
from .caveats import caveats
from .comparison import compare, of_both
from .figures import Figures
from .findings import finding_rows
from .gate import Gate, GateOptions
from .module_map import read_map
from .tables import timeline_rows, with_paths
from .view import view


def calibrate(
    baseline: AnyPath,
    candidate: AnyPath,
    *,
    fuzzy_threshold: float = 0.8,
    map_file: AnyPath | None = None,
    baseline_ranks: Iterable[int] | None = None,
    baseline_steps: Iterable[int] | None = None,
    max_ratio: float | None = None,
    metric: Metric = "device",
    budget: AnyPath | None = None,
    min_matched: float | None = None,
    **options: Unpack[ProfileOptions],
) -> Report:
    """Which modules and causes account for the difference. With a gate's options, `exit_status` is its verdict."""
    if not all(isfinite(number or 0) for number in (fuzzy_threshold, max_ratio, min_matched)):
        raise UsageError("A threshold or limit must be a finite number.")
    if metric not in ("device", "wall"):
        raise UsageError(f"The metric is 'device' or 'wall', not {metric!r}.")
    request = request_from(options)
    module_map = None if map_file is None else read_map(Path(map_file))
    limits = None if budget is None else read_budget(Path(budget))
    wanted = [
        replace(
            request.summary,
            ranks=number_set(baseline_ranks) or request.summary.ranks,
            steps=number_set(baseline_steps) or request.summary.steps,
        ),
        request.summary,
    ]
    summaries = load_profiles(list(zip((Path(baseline), Path(candidate)), wanted, strict=True)), request.loading)
    figures = Figures(compare([summary.folded(request.depth) for summary in summaries], module_map, fuzzy_threshold))
    report = calibration_report(figures)
    report.warnings += caveats(figures, wanted)
    report.inputs += [Path(path) for path in (map_file, budget) if path is not None]
    if gate_options := GateOptions(max_ratio, metric, limits, min_matched, baseline_ranks is not None):
        gate = Gate(figures).run(gate_options)
        report.checks, report.tables["gate"] = gate.checks, gate.table()
        report.warnings += gate.warnings()
    return report


def calibration_report(figures: Figures) -> Report:
    comparison = figures.comparison
    tables = {
        "modules": with_paths(figures.modules, comparison),
        "causes": figures.causes,
        "findings": finding_rows(figures),
        **{name: with_paths(getattr(figures, name), comparison) for name in ("categories", "ops", "kernels", "ranks")},
        "timeline": timeline_rows(comparison),
    }
    inputs = [path for side in comparison.sides for path in side.summary.inputs]
    return Report("calibrate", _summary(figures), tables, inputs=inputs, view=partial(view, figures))


def _summary(figures: Figures) -> dict[str, Any]:
    mean, comparison = figures.mean, figures.comparison
    summary: dict[str, Any] = {}
    for prefix in ("", "wall_"):
        before, after = (mean[name] for name in of_both(f"{prefix}ns"))
        summary |= {
            f"baseline_{prefix}ns": before,
            f"candidate_{prefix}ns": after,
            f"{prefix}diff_ns": after - before,
            f"{prefix}ratio": after / before if before else None,
        }
    summary |= {"matched_share": figures.matched_share, "basis": comparison.basis.kind, "ranks": len(figures.ranks)}
    summary |= {name: mean[name] for name in of_both("host_bound_ns", "host_wait_ns", "peer_wait_ns")}
    for side in comparison.sides:
        ranks = side.summary.ranks
        for name in ("steps_used", "steps_not_chosen", "steps_empty"):
            summary[f"{side.name}_{name}"] = sorted({step for steps in ranks[name] for step in steps})
        summary[f"{side.name}_missing_ranks"] = side.summary.missing_ranks
    return summary | {"simulated": any(side.summary.ranks["simulated"].any() for side in comparison.sides)}
