"""Comparing two profiles module by module, in figures that add up."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from msprof_cli.arguments import ALL, checked
from msprof_cli.compare.budget import Metric, read_budget
from msprof_cli.compare.caveats import caveats
from msprof_cli.compare.figures import Figures
from msprof_cli.compare.gate import Gate, GateOptions
from msprof_cli.compare.kinds import kind_rows
from msprof_cli.compare.module_map import read_map
from msprof_cli.compare.sides import of_both
from msprof_cli.compare.structure import compared
from msprof_cli.compare.tables import as_reported, no_module_rows, timeline_rows, with_paths
from msprof_cli.notices import notice
from msprof_cli.profile.request import AnyPath, ProfileOptions, request_from
from msprof_cli.report.model import Report
from msprof_cli.rules.differences import finding_rows
from msprof_cli.schema import table_names

from ..strips import Captures
from .view import view


def calibrate(
    baseline: AnyPath,
    candidate: AnyPath,
    *,
    fuzzy_threshold: float = 0.8,
    map_file: AnyPath | None = None,
    baseline_ranks: Iterable[int] | str | None = None,
    baseline_steps: Iterable[int] | str | None = None,
    baseline_kind: str | None = None,
    chip: AnyPath | None = None,
    baseline_chip: AnyPath | None = None,
    max_ratio: float | None = None,
    metric: Metric | None = None,
    per_rank: bool = False,
    budget: AnyPath | None = None,
    min_matched: float | None = None,
    min_covered: float | None = None,
    **options: Unpack[ProfileOptions],
) -> Report:
    """Which modules and causes account for the difference. With a gate's options, `exit_status` is its verdict."""
    wanted, loading = request_from(options)
    own = {"ranks": baseline_ranks, "steps": baseline_steps, "kind": baseline_kind}
    own = {name: checked(f"baseline_{name}", value) for name, value in own.items()}
    given: dict[str, Any] = {name: None if value == ALL else value for name, value in own.items() if value}
    of_baseline = replace(wanted, **given)
    threshold = checked("fuzzy_threshold", fuzzy_threshold)
    gate_options = GateOptions(
        max_ratio=checked("max_ratio", max_ratio),
        metric=checked("metric", metric) or "device",
        per_rank=bool(checked("per_rank", per_rank)),
        min_covered=checked("min_covered", min_covered),
        min_matched=checked("min_matched", min_matched),
        budget=None if budget is None else read_budget(Path(budget)),
        kinds_were_chosen=own["kind"] is not None,
        ranks_were_chosen=own["ranks"] is not None and (of_baseline.ranks or wanted.ranks) is not None,
    )
    module_map = None if map_file is None else read_map(Path(map_file))

    sides = [(Path(baseline), of_baseline), (Path(candidate), wanted)]
    figures = compared(sides, loading, module_map, gate_options.budget, threshold, (baseline_chip, chip))
    tables, notices, checks = _tables(figures), list(caveats(figures, [of_baseline, wanted])), []
    if gate_options:
        gate = Gate(figures, gate_options)
        checks, tables["gate"] = gate.checks, gate.table()
        notices += gate.notices()
    has_step_limit = gate_options.max_ratio or (gate_options.budget and gate_options.budget.limits.step)
    if (unused := ["--metric"] * bool(metric) + ["--per-rank"] * gate_options.per_rank) and not has_step_limit:
        notices.append(notice("nothing_limited", flags=unused))
    inputs = [path for summary in figures.comparison.profiles for path in summary.inputs]
    inputs += [Path(path) for path in (map_file, budget, chip, baseline_chip) if path is not None]
    layout = partial(view, figures, Captures(sides, loading))
    return Report("calibrate", _summary(figures), tables, [], checks, inputs, layout, notices=notices)


def _tables(figures: Figures) -> dict[str, pd.DataFrame]:
    comparison = figures.comparison
    by_rank = {name: getattr(figures, name) for name in ("modules", "categories", "ops", "kernels", "ranks")}
    tables = {name: as_reported(name, rows, comparison) for name, rows in by_rank.items()}
    tables |= {"causes": figures.causes, "findings": finding_rows(figures), "timeline": timeline_rows(comparison)}
    tables["kinds"] = kind_rows(comparison.profiles).iloc[: None if comparison.is_by_step else 0]
    tables["idle"] = figures.idle
    tables["shapes"] = with_paths(figures.shapes, comparison)
    tables["no_module"] = no_module_rows(figures.details, comparison)
    return {name: tables[name] for name in table_names("calibrate") if name in tables}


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
    chips = figures.chips.baseline, figures.chips.candidate
    summary |= figures.parts | {name: own and own.name for name, own in zip(of_both("chip"), chips, strict=True)}
    summary["structure"] = comparison.baseline.profile.structure
    summary |= {name: mean[name] for name in of_both("host_bound_ns", "host_wait_ns", "peer_wait_ns")}
    for side in comparison.sides:
        ranks = side.profile.ranks
        for name in ("steps_used", "steps_not_chosen", "steps_empty"):
            summary[f"{side.name}_{name}"] = sorted({step for steps in ranks[name] for step in steps})
        summary[f"{side.name}_missing_ranks"] = side.profile.missing_ranks
    return summary | {"simulated": any(side.profile.ranks["simulated"].any() for side in comparison.sides)}
