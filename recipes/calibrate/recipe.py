"""Comparing two profiles module by module, in figures that add up."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from msprof_cli.arguments import ALL, checked
from msprof_cli.compare.breakdown import Breakdown
from msprof_cli.compare.gate import Gate, GateOptions
from msprof_cli.compare.results import caveats, summarise, tabulate
from msprof_cli.compare.settings import Metric, read_budget, read_map
from msprof_cli.compare.structure import compared
from msprof_cli.profile.request import AnyPath, ProfileOptions, request_from
from msprof_cli.report.model import Report
from msprof_cli.rules.differences import find_differences
from msprof_cli.rules.wording import finding_row
from msprof_cli.schema import declared, table_names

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
    selection, loading = request_from(options)
    overrides = _baseline_overrides(ranks=baseline_ranks, steps=baseline_steps, kind=baseline_kind)
    baseline_selection = replace(selection, **overrides)
    threshold = checked("fuzzy_threshold", fuzzy_threshold)
    limits = GateOptions(
        max_ratio=checked("max_ratio", max_ratio),
        metric=checked("metric", metric),
        per_rank=bool(checked("per_rank", per_rank)),
        min_covered=checked("min_covered", min_covered),
        min_matched=checked("min_matched", min_matched),
        budget=None if budget is None else read_budget(Path(budget)),
        kinds_were_chosen="kind" in overrides,
        ranks_were_chosen="ranks" in overrides and (baseline_selection.ranks or selection.ranks) is not None,
    )
    module_map = None if map_file is None else read_map(Path(map_file))

    sides = [(Path(baseline), baseline_selection), (Path(candidate), selection)]
    comparison = compared(sides, loading, module_map, limits.budget, threshold, (baseline_chip, chip))

    summary, tables, findings = summarise(comparison), tabulate(comparison), find_differences(comparison)
    finding_rows = [finding_row(finding, summary["candidate_wall_ns"]) for finding in findings]
    tables["findings"] = declared("calibrate", "findings").frame(finding_rows)
    notices, checks = list(caveats(comparison, [baseline_selection, selection])), []
    if limits.has_limits:
        gate = Gate(comparison, limits)
        checks, tables["gate"] = gate.checks, gate.table()
        notices += gate.notices()
    notices += limits.notices()

    names = [name for name in table_names("calibrate") if name in tables]
    tables = {name: declared("calibrate", name).select(tables[name]) for name in names}
    inputs = [path for profile in comparison.profiles for path in profile.inputs]
    inputs += [Path(path) for path in (map_file, budget, chip, baseline_chip) if path is not None]
    layout = partial(view, Breakdown(comparison), Captures(sides, loading))
    return Report("calibrate", summary, tables, [], checks, inputs, layout, notices=notices, findings=findings)


def _baseline_overrides(**options: Any) -> dict[str, Any]:
    """The parts of the selection that the baseline's own options replace. `all` lifts the candidate's choice."""
    given = {name: checked(f"baseline_{name}", value) for name, value in options.items()}
    return {name: None if value == ALL else value for name, value in given.items() if value}
