"""The modes module_statistic and calibrate_npu_gpu: our profiles and comparisons, under msprof-analyze's columns."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.arrays import take
from msprof_cli.atomic import replacing
from msprof_cli.compare.comparison import Comparison, compare
from msprof_cli.compare.results import caveats
from msprof_cli.compare.sides import Side, next_to
from msprof_cli.errors import UsageError
from msprof_cli.executor import Workers
from msprof_cli.notices import Notice, sentences
from msprof_cli.profile.coverage import notices_about
from msprof_cli.profile.load import Loading, load_profiles
from msprof_cli.profile.model import MODULE_KEYS, Profile, Selection
from msprof_cli.profile.tables import listed
from msprof_cli.report.formatting import is_missing
from msprof_cli.report.output import check_not_input
from msprof_cli.trace.modules import MARKS
from msprof_cli.trace.tree import FIRST_MODULE_ID, OUTSIDE_ID, ROOT, Tree

from . import export
from .modes import CALIBRATE, COLUMNS, ClusterOptions

_MODULE_COLUMNS = ["Parent Module", "Module"]
_LABELS = {"baseline": "GPU", "candidate": "NPU"}
_MATCH_TYPES = {"exact": "rule", "rule": "rule", "fuzzy": "fuzzy", "position": "fuzzy"}
_RATIO, _DIFF = "(NPU/GPU) Module Time Ratio", "(NPU-GPU,us) Module Time Diff"
_MODULE = ["rank", "phase", "node"]

_MERGED_COLUMNS = [*(f"({label}) {column}" for label in _LABELS.values() for column in _MODULE_COLUMNS), _RATIO, _DIFF]
_SQL_TYPES = {"i": "INTEGER", "f": "REAL"}


class _Workbook(NamedTuple):
    rows: pd.DataFrame
    merged: Sequence[str] = _MODULE_COLUMNS


class _Result(NamedTuple):
    tables: dict[str, pd.DataFrame]
    workbooks: dict[str, _Workbook]
    notices: list[Notice]


def tabulate_modules(options: ClusterOptions, workers: Workers) -> tuple[list[Path], list[str]]:
    root, baseline = options.profiling_path, options.baseline_profiling_path
    steps = None if options.step_id is None else frozenset([options.step_id])
    marked = Selection(ranks=options.rank_list, structure=MARKS)
    wanted = [(root, replace(marked, steps=steps))]
    if options.mode == CALIBRATE:
        if baseline is None:
            raise UsageError(f"-m {CALIBRATE} needs the GPU's profile: --baseline_profiling_path FILE.")
        wanted.insert(0, (baseline, marked))
    profiles = load_profiles(wanted, Loading(workers=workers))
    selections = [selection for _, selection in wanted]
    if options.mode == CALIBRATE:
        result = _calibration(profiles, selections, options.fuzzy_threshold, options.dump_intermediate_results)
    else:
        result = _statistic(profiles[0], selections[0])

    folder = (options.output_path or (root if root.is_dir() else root.parent)) / export.FOLDER
    if options.export_type == "db":
        path = folder / export.DATABASE
        check_not_input(path, [file for profile in profiles for file in profile.inputs])
        export.write_rows(path, {name: _sql_table(rows) for name, rows in result.tables.items()})
        return [path], sentences(result.notices)
    for name, workbook in result.workbooks.items():
        _write_workbook(folder / name, *workbook)
    return [folder / name for name in result.workbooks], sentences(result.notices)


def _statistic(profile: Profile, selection: Selection) -> _Result:
    rows = _op_rows(profile, whole_capture=selection.steps is None)
    workbooks = {
        f"ModuleStatistic/module_statistic_{rank}.xlsx": _Workbook(_with_headings(of_rank, COLUMNS["statistic_sheet"]))
        for rank, of_rank in _by_rank(rows, profile).items()
    }
    tables = {"ModuleStatistic": _with_headings(rows, COLUMNS["statistic_table"])}
    return _Result(tables, workbooks, notices_about(profile, selection.steps))


def _calibration(
    profiles: Sequence[Profile], selections: Sequence[Selection], threshold: float, each_side: bool
) -> _Result:
    comparison = compare(profiles, None, threshold, only_steady=False)
    ops = [side.paired(_op_rows(side.profile, whole_capture=selections[1].steps is None)) for side in comparison.sides]
    kinds = [("CompareProfileReport", "compare_profile_report", _compared_rows(comparison, *ops), _MERGED_COLUMNS)]
    if each_side:
        columns = {"rank": "rank"} | COLUMNS["one_side"]
        for label, rows in zip(("gpu", "npu"), ops, strict=True):
            kinds.append((f"{label.upper()}Profile", f"{label}_report", _with_headings(rows, columns), _MODULE_COLUMNS))
    result = _Result({}, {}, list(caveats(comparison, selections)))
    for table, file, rows, merged in kinds:
        for rank, of_rank in _by_rank(rows, profiles[1]).items():
            result.tables[f"{table}Rank{rank}"] = of_rank
            result.workbooks[f"CalibrateNpuGpu/{file}_{rank}.xlsx"] = _Workbook(of_rank, merged)
    return result


def _by_rank(rows: pd.DataFrame, profile: Profile) -> dict[int, pd.DataFrame]:
    """Every rank of the profile, even one that has no kernels."""
    places = rows.groupby("rank").indices
    return {rank: rows.iloc[places.get(rank, [])].drop(columns="rank") for rank in profile.ranks["rank"].tolist()}


def _op_rows(profile: Profile, *, whole_capture: bool) -> pd.DataFrame:
    """Sums over the capture by rank, module, phase and innermost op, in the tree's order. Copies are not kernels."""
    tree, details, keys = profile.tree, profile.details, [*MODULE_KEYS, "inner_op"]
    if not whole_capture:
        details = details[details["module"] != OUTSIDE_ID]
    # An op's call is counted with its first piece of work, which may be a copy.
    details = details.assign(calls=details.groupby(keys, dropna=False)["inner_op_calls"].transform("sum"))
    details = details[details["kind"] != "copy"]
    sums = details.groupby(keys, dropna=False, sort=False).agg(calls=("calls", "first"), total_ns=("total_ns", "sum"))
    rows = listed(details.drop_duplicates([*keys, "kernel"]), keys, kernels="kernel").join(sums.reset_index(drop=True))
    module, total = rows["module"].to_numpy(), rows["total_ns"].astype(float)
    mean = total / rows["calls"].where(rows["calls"] > 0)
    in_modules = total.where(module >= FIRST_MODULE_ID)
    rows = rows.rename(columns={"inner_op": "op"}).assign(
        **_module_names(tree, module, rows["phase"]),
        kernels=rows["kernels"].map(", ".join),
        total_ns=total,
        mean_ns=mean,
        total_us=total / 1000,
        mean_us=mean / 1000,
        share=in_modules / in_modules.groupby(rows["rank"]).transform("sum"),
    )
    place = np.argsort(tree.preorder())[module]
    return rows.iloc[np.lexsort((place, rows["phase"] != "forward", rows["rank"]))].reset_index(drop=True)


def _module_names(tree: Tree, module: Any, phase: "pd.Series[str]") -> dict[str, Any]:
    """The columns `parent` and `name`, which are null for module -1."""
    parents = np.array(["" if parent == ROOT else tree.paths[parent] for parent in tree.parents], object)
    names = np.array(tree.names, object)
    backward, forward = (take(texts, module, None) for texts in ("[Backward]" + names, names))
    return {"parent": take(parents, module, None), "name": np.where(phase == "backward", backward, forward)}


def _with_headings(rows: pd.DataFrame, columns: dict[str, str]) -> pd.DataFrame:
    return rows[list(columns)].rename(columns=columns)


def _compared_rows(comparison: Comparison, gpu_ops: pd.DataFrame, npu_ops: pd.DataFrame) -> pd.DataFrame:
    """Each module's ops on the two sides, next to each other by size. The first column is the rank."""
    rows = next_to([_by_size(gpu_ops), _by_size(npu_ops)], [*_MODULE, "place"])
    gpu_us, npu_us = (rows.groupby(_MODULE)[f"{side}_total_us"].transform("sum") for side in _LABELS)
    # The GPU's time is scaled to as many steps as the NPU ran.
    gpu_us *= _steps(comparison.candidate, rows) / _steps(comparison.baseline, rows)
    nodes = comparison.nodes.iloc[rows["node"]].reset_index(drop=True)
    in_steps = rows["node"] != OUTSIDE_ID

    table = pd.DataFrame({"rank": rows["rank"]})
    for side in comparison.sides:
        tree = side.profile.tree
        module = nodes[f"{side.name}_path"].map(tree.ids).fillna(-1).to_numpy(np.int64)
        for column, names in zip(_MODULE_COLUMNS, _module_names(tree, module, rows["phase"]).values(), strict=True):
            table[f"({_LABELS[side.name]}) {column}"] = names
    table["Match Type"] = nodes["match"].map(_MATCH_TYPES).astype(object)
    for name, label in reversed(_LABELS.items()):
        rows[f"{name}_calls"] = rows[f"{name}_calls"].astype("Int64")
        rows[f"{name}_share"] = _as_text(rows[f"{name}_share"], "{:.2%}")
        for key, column in COLUMNS["compared"].items():
            table[f"({label}) {column}"] = rows[f"{name}_{key}"]
    table[_RATIO] = _as_text((npu_us / gpu_us).where(in_steps & (gpu_us > 0) & (npu_us > 0)), "{:.2f}")
    table[_DIFF] = (npu_us - gpu_us).where(in_steps)
    return table.iloc[np.lexsort((rows["place"], rows["node"], rows["phase"], -table[_DIFF], rows["rank"]))]


def _by_size(ops: pd.DataFrame) -> pd.DataFrame:
    ops = ops.sort_values("total_us", ascending=False, kind="stable")
    return ops.assign(place=ops.groupby(_MODULE).cumcount())


def _steps(side: Side, rows: pd.DataFrame) -> "pd.Series[float]":
    return rows["rank"].map(side.ranks).map(side.weights.counts).astype(float)


def _as_text(numbers: "pd.Series[float]", form: str) -> "pd.Series[str]":
    return numbers.astype(object).map(form.format, na_action="ignore").astype(object)  # type: ignore[return-value, unused-ignore]


def _sql_table(rows: pd.DataFrame) -> export.SqlTable:
    types = {str(key): _SQL_TYPES.get(rows[key].dtype.kind, "TEXT") for key in rows}
    values = ([None if is_missing(value) else value for value in rows[key].tolist()] for key in rows)
    return types, zip(*values, strict=True)


def _write_workbook(path: Path, rows: pd.DataFrame, merged: Sequence[str]) -> None:
    from msprof_cli.report.xlsx import add_table, workbook

    # Scripts fill empty cells from above to undo the merging, so a missing value must not be an empty cell.
    spaces = {key: rows[key].astype(object).mask(rows[key].isna() | (rows[key] == ""), " ") for key in merged}
    with replacing(path) as scratch, workbook(scratch) as book:
        add_table(book, "Sheet1", rows.assign(**spaces), merged)
