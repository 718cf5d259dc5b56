"""Two modes of `msprof-analyze cluster`, on top of `modules` and `calibrate`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from msprof_cli.compare.caveats import caveats
from msprof_cli.compare.comparison import compare
from msprof_cli.compare.figures import Figures
from msprof_cli.errors import UsageError
from msprof_cli.executor import Workers
from msprof_cli.notices import Notice, sentences
from msprof_cli.profile.coverage import notices_about
from msprof_cli.profile.load import Loading, load_profiles
from msprof_cli.profile.model import Profile, Selection
from msprof_cli.report.output import check_not_input
from msprof_cli.trace.attribution import MARKS

from . import export
from .calibration import MERGED_COLUMNS, compared_rows
from .frames import write_tables, write_workbook
from .modes import CALIBRATE, COLUMNS
from .tables import MODULE_COLUMNS, op_rows, renamed


class _Workbook(NamedTuple):
    rows: pd.DataFrame
    merged: Sequence[str] = MODULE_COLUMNS


@dataclass(frozen=True)
class _Result:
    tables: dict[str, pd.DataFrame]
    workbooks: dict[str, _Workbook]
    notices: list[Notice]


def cluster(
    *,
    mode: str,
    profiling_path: Path,
    output_path: Path | None,
    export_type: str,
    rank_list: frozenset[int] | None,
    step_id: int,
    baseline_profiling_path: Path | None,
    fuzzy_threshold: float,
    dump_intermediate_results: bool,
    workers: Workers,
) -> tuple[list[Path], list[str]]:
    """Write the mode's files. Returns them, and the warnings."""
    marked = Selection(rank_list, structure=MARKS)
    wanted = [(profiling_path, replace(marked, steps=None if step_id == -1 else frozenset([step_id])))]
    if mode == CALIBRATE:
        if baseline_profiling_path is None:
            raise UsageError(f"-m {CALIBRATE} needs the GPU's profile: --baseline_profiling_path FILE.")
        wanted.insert(0, (baseline_profiling_path, marked))
    summaries, options = load_profiles(wanted, Loading(workers=workers)), [own for _, own in wanted]
    if mode == CALIBRATE:
        result = _calibration(summaries, options, fuzzy_threshold, dump_intermediate_results)
    else:
        result = _statistic(summaries[0], options[0])

    folder = (output_path or (profiling_path if profiling_path.is_dir() else profiling_path.parent)) / export.FOLDER
    if export_type == "db":
        check_not_input(path := folder / export.DATABASE, [file for summary in summaries for file in summary.inputs])
        write_tables(path, result.tables)
        return [path], sentences(result.notices)
    for name, workbook in result.workbooks.items():
        write_workbook(folder / name, *workbook)
    return [folder / name for name in result.workbooks], sentences(result.notices)


def _statistic(summary: Profile, options: Selection) -> _Result:
    rows = op_rows(summary, whole_capture=options.steps is None)
    workbooks = {
        f"ModuleStatistic/module_statistic_{rank}.xlsx": _Workbook(renamed(own, COLUMNS["statistic_sheet"]))
        for rank, own in _by_rank(rows, summary).items()
    }
    tables = {"ModuleStatistic": renamed(rows, COLUMNS["statistic_table"])}
    return _Result(tables, workbooks, notices_about(summary, options.steps))


def _calibration(
    summaries: Sequence[Profile], options: Sequence[Selection], threshold: float, each_side: bool
) -> _Result:
    comparison = compare(summaries, None, threshold)
    ops = [side.paired(op_rows(side.profile, whole_capture=options[1].steps is None)) for side in comparison.sides]
    kinds = [("CompareProfileReport", "compare_profile_report", compared_rows(comparison, *ops), MERGED_COLUMNS)]
    if each_side:
        columns = {"rank": "rank"} | COLUMNS["one_side"]
        for label, rows in zip(("gpu", "npu"), ops, strict=True):
            kinds.append((f"{label.upper()}Profile", f"{label}_report", renamed(rows, columns), MODULE_COLUMNS))
    result = _Result({}, {}, list(caveats(Figures(comparison), options)))
    for table, file, rows, merged in kinds:
        for rank, own in _by_rank(rows, summaries[1]).items():
            result.tables[f"{table}Rank{rank}"] = own
            result.workbooks[f"CalibrateNpuGpu/{file}_{rank}.xlsx"] = _Workbook(own, merged)
    return result


def _by_rank(rows: pd.DataFrame, summary: Profile) -> dict[int, pd.DataFrame]:
    """Every rank of the profile, even one that has no kernels."""
    places = rows.groupby("rank").indices
    return {rank: rows.iloc[places.get(rank, [])].drop(columns="rank") for rank in summary.ranks["rank"].tolist()}
