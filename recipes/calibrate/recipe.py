"""Comparing two profiles module by module, in figures that add up."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Unpack

from msprof_cli.arguments import checked
from msprof_cli.compare.breakdown import Breakdown
from msprof_cli.compare.comparison import Comparison, compare
from msprof_cli.compare.gate import Gate, GateOptions
from msprof_cli.compare.results import caveats, summarise, tabulate
from msprof_cli.compare.settings import Metric, ModuleMap, has_named_modules, read_budget, read_map
from msprof_cli.notices import input_checks
from msprof_cli.profile.load import Digests, LoadedSides
from msprof_cli.profile.model import Profile
from msprof_cli.profile.request import AnyPath, ProfileOptions, baseline_selection, request_from
from msprof_cli.report.model import Report
from msprof_cli.report.output import check_not_input
from msprof_cli.rules.differences import find_differences, with_gains
from msprof_cli.rules.repro import check_script_name, write_script
from msprof_cli.rules.wording import finding_row
from msprof_cli.schema import declared, table_names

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
    per_rank: bool | None = None,
    allow_different_work: bool = False,
    budget: AnyPath | None = None,
    min_matched: float | None = None,
    min_covered: float | None = None,
    page: bool = True,
    repro: AnyPath | None = None,
    **options: Unpack[ProfileOptions],
) -> Report:
    """Which modules and causes account for the difference. With a gate's options, `exit_status` is its verdict.

    Without `page`, nothing is kept for the typical step that only an HTML page draws.
    """
    selection, loading = request_from(options)
    script = checked("repro", repro)
    check_script_name(script)
    of_baseline = baseline_selection(selection, ranks=baseline_ranks, steps=baseline_steps, kind=baseline_kind)
    threshold = checked("fuzzy_threshold", fuzzy_threshold)
    limits = GateOptions(
        max_ratio=checked("max_ratio", max_ratio),
        metric=checked("metric", metric),
        per_rank=checked("per_rank", per_rank),
        min_covered=checked("min_covered", min_covered),
        min_matched=checked("min_matched", min_matched),
        budget=None if budget is None else read_budget(Path(budget)),
        kinds_were_chosen=bool(baseline_kind),
        ranks_were_chosen=baseline_ranks is not None and (of_baseline.ranks or selection.ranks) is not None,
    )
    module_map = None if map_file is None else read_map(Path(map_file))

    wanted = [(Path(baseline), of_baseline), (Path(candidate), selection)]
    sides = LoadedSides(wanted, loading, Digests(steps="typical" if page else "none", replays="steady"))
    compare_profiles = partial(
        compare,
        module_map=module_map,
        threshold=threshold,
        chips=(baseline_chip, chip),
        allow_different_work=bool(checked("allow_different_work", allow_different_work)),
    )
    comparison = _compare_sides(sides, module_map, limits, compare_profiles)

    summary, tables, findings = summarise(comparison), tabulate(comparison), find_differences(comparison)
    findings, summary["top_gain_ns"] = with_gains(comparison, findings)
    finding_rows = [finding_row(finding, summary["candidate_wall_ns"]) for finding in findings]
    tables["findings"] = declared("calibrate", "findings").frame(finding_rows)
    notices, checks = list(caveats(comparison, [of_baseline, selection])), []
    minor_checks: set[str] = set()
    if limits.has_limits:
        gate = Gate(comparison, limits)
        checks, tables["gate"] = input_checks(notices) + gate.checks, gate.table()
        notices += gate.notices()
        minor_checks = gate.minor_checks
    notices += limits.notices()

    names = [name for name in table_names("calibrate") if name in tables]
    tables = {name: declared("calibrate", name).select(tables[name]) for name in names}
    inputs = [path for profile in comparison.profiles for path in profile.inputs]
    inputs += [Path(path) for path in (map_file, budget, chip, baseline_chip) if path is not None]
    if script:
        check_not_input(script, inputs)
        write_script(script, comparison.candidate.mean_step, findings)
    layout = partial(view, Breakdown(comparison), minor_checks)
    return Report("calibrate", summary, tables, [], checks, inputs, layout, notices=notices, findings=findings)


def _compare_sides(
    sides: LoadedSides,
    module_map: ModuleMap | None,
    limits: GateOptions,
    compare_profiles: Callable[[list[Profile]], Comparison],
) -> Comparison:
    """Under the structure that has the modules which a map or a budget names, or else under one that matches."""
    budget = limits.budget
    if module_map or (budget and budget.limits.module):
        return compare_profiles(sides.chosen(has_named_modules=partial(has_named_modules, module_map, budget)))
    if limits.min_matched is not None:  # The inferred layers of any two transformers match, which would prove nothing.
        return compare_profiles(sides.chosen())
    comparisons: dict[str, Comparison] = {}

    def compare_once(profiles: list[Profile]) -> Comparison:
        if profiles[0].structure not in comparisons:
            comparisons[profiles[0].structure] = compare_profiles(profiles)
        return comparisons[profiles[0].structure]

    return compare_once(sides.chosen(matched_share=lambda profiles: compare_once(profiles).matched_share or 0))
