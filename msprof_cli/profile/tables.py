"""A profile as the figures of the `modules` report. As JSON they are a baseline; `simulate project` writes one too."""

from collections import Counter
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from msprof_cli.notices import Notice
from msprof_cli.profile.batches import batch_rows
from msprof_cli.profile.coverage import mean_share, notices_about
from msprof_cli.profile.model import (
    DETAIL_FIGURES,
    KIND_TIMES,
    MODULE_FIGURES,
    MODULE_KEYS,
    TIMELINE_PARTS,
    Profile,
    Selection,
)
from msprof_cli.profile.roofline import efficiency_rows, matrix_shares, roofline_of
from msprof_cli.profile.stages import imbalance, profile_stages
from msprof_cli.profile.steady import steady_part
from msprof_cli.profile.stored import BASELINE, BY_STRUCTURE
from msprof_cli.profile.weights import StepWeights
from msprof_cli.schema import declared, table_names
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.tree import OUTSIDE_ID, ROOT, paths_of

WAITING = "waiting for peers"
_VAGUE_ALONE = {part.label for part in (Part.CORE, Part.OUTPUT, Part.UP, Part.DOWN, Part.DISPATCH, Part.COMBINE)}


def listed(rows: pd.DataFrame, keys: list[str], **columns: str) -> pd.DataFrame:
    """A row for each distinct key, with the named columns gathered into lists."""
    number = rows.groupby(keys, dropna=False, sort=False).ngroup().to_numpy()
    order = np.argsort(number, kind="stable")
    edges = [*np.flatnonzero(np.diff(number[order], prepend=-1)).tolist(), len(rows)]
    result = rows[keys].iloc[order[edges[:-1]]].reset_index(drop=True)
    for name, source in columns.items():
        values = rows[source].iloc[order].tolist()
        result[name] = pd.Series([values[first:past] for first, past in pairwise(edges)], dtype=object)
    return result


def module_table(profile: Profile) -> pd.DataFrame:
    rows, tree = profile.modules(), profile.tree
    module = rows["module"].to_numpy()
    rows = rows.assign(
        name=np.array(tree.names, object)[module],
        parent=paths_of(tree, np.array(tree.parents)[module]),
        depth=np.array(tree.depths)[module],
    )
    # The reserved paths are never called.
    return rows.assign(calls=rows["calls"].astype("Int64").mask(module <= OUTSIDE_ID))


def op_rows(details: pd.DataFrame) -> pd.DataFrame:
    """By `MODULE_KEYS` and op, with the names of its kernels, heaviest first."""
    keys = [*MODULE_KEYS, "op"]
    figures = {"calls": ("op_calls", "sum"), "kernel_calls": ("calls", "sum"), "total_ns": ("total_ns", "sum")}
    kernels = details.groupby([*keys, "kernel"], as_index=False, dropna=False, sort=False).agg(**figures)
    kernels = kernels.sort_values(["rank", "total_ns"], ascending=[True, False], kind="stable")
    totals = kernels.groupby(keys, dropna=False, sort=False)[list(figures)].sum().reset_index(drop=True)
    rows = pd.concat([listed(kernels, keys, kernels="kernel"), totals], axis=1)
    return rows.sort_values(["rank", "total_ns"], ascending=[True, False], kind="stable", ignore_index=True)


def kernel_table(details: pd.DataFrame) -> pd.DataFrame:
    rows = details.sort_values("total_ns", ascending=False, kind="stable")
    rows = rows.groupby(["rank", "kernel"], as_index=False).agg({"kind": "first", "category": "first"} | DETAIL_FIGURES)
    return _heaviest_first(rows.assign(name=rows["kernel"], mean_ns=rows["total_ns"] / rows["calls"]))


def category_table(details: pd.DataFrame) -> pd.DataFrame:
    return _heaviest_first(details.groupby(["rank", "category"], as_index=False)[["calls", "total_ns"]].sum())


def purpose_rows(details: pd.DataFrame) -> pd.DataFrame:
    """The rank, purpose and time of the work in no module. A collective's wait for a late rank is a row of its own."""
    rows = details.dropna(subset="purpose").astype({"purpose": object})
    waiting = rows[rows["peer_wait_ns"] > 0]
    parts = [
        rows.assign(total_ns=rows["total_ns"] - rows["peer_wait_ns"]),
        waiting.assign(purpose=WAITING, total_ns=waiting["peer_wait_ns"]),
    ]
    return pd.concat(parts, ignore_index=True)[["rank", "purpose", "total_ns"]]


def no_module_table(details: pd.DataFrame) -> pd.DataFrame:
    return _heaviest_first(purpose_rows(details).groupby(["rank", "purpose"], as_index=False)[["total_ns"]].sum())


def _heaviest_first(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.assign(share=rows["total_ns"] / rows.groupby("rank")["total_ns"].transform("sum"))
    return rows.sort_values(["rank", "total_ns"], ascending=[True, False], kind="stable", ignore_index=True)


def timeline_table(profile: Profile) -> pd.DataFrame:
    return _with_null_steps(profile, profile.timeline)


def gap_table(profile: Profile) -> pd.DataFrame:
    return _with_null_steps(profile, profile.gaps)


def _with_null_steps(profile: Profile, rows: pd.DataFrame) -> pd.DataFrame:
    """A capture that is not divided into steps has no step number."""
    undivided = profile.ranks.loc[profile.ranks["step_source"] == "capture", "rank"]
    return rows.assign(step=rows["step"].astype("Int64").mask(rows["rank"].isin(undivided)))


def report_tables(profile: Profile, other: Profile | None, *, whole_capture: bool) -> dict[str, pd.DataFrame]:
    """Work outside steps is in the kernel and category tables only if they are to cover the `whole_capture`."""
    details = profile.details
    counted = details if whole_capture else details[details["module"] != OUTSIDE_ID]
    tables = _by_structure(profile) | {
        "ops": _with_paths(profile, op_rows(details)),
        "kernels": kernel_table(counted),
        "categories": category_table(counted),
        "no_module": no_module_table(details),
        "timeline": timeline_table(profile),
        "gaps": gap_table(profile),
        "category_steps": listed(profile.category_steps, ["rank", "category"], steps="step", total_ns="total_ns"),
    }
    if other:
        tables |= {f"other_{name}": rows for name, rows in _by_structure(other).items()}
    return {name: declared("modules", name).select(tables[name]) for name in table_names("modules") if name in tables}


def steady_tables(profile: Profile, chip: str | PathLike[str] | None) -> dict[str, pd.DataFrame]:
    """The sums that figures per step are made from, where they are not those of `report_tables`."""
    steady = steady_part(profile)
    if steady is profile:
        return {}
    return {
        "ranks": steady.ranks,
        "modules": _with_paths(steady, module_table(steady)),
        "details": _with_paths(steady, steady.details),
        "no_module": no_module_table(steady.details),
        "efficiency": efficiency_rows(steady, roofline_of(steady.ranks, chip)),
    }


def _by_structure(profile: Profile) -> dict[str, pd.DataFrame]:
    per_step = listed(profile.module_steps, MODULE_KEYS, steps="step", **{name: name for name in MODULE_FIGURES})
    tables = module_table(profile), profile.ranks, profile.syncs, profile.details, per_step, profile.gap_places
    return {name: _with_paths(profile, rows) for name, rows in zip(BY_STRUCTURE, tables, strict=True)}


def _with_paths(profile: Profile, rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(path=paths_of(profile.tree, rows["module"])) if "module" in rows else rows


def unique_labels(names: list[str], parents: list[int]) -> list[str]:
    """For each module, its name, after its parent's if another has the same name or it says too little alone."""
    labels, above = list(names), list(parents)
    while True:
        uses = Counter(labels)
        unclear = [node for node, label in enumerate(labels) if uses[label] > 1 or label in _VAGUE_ALONE]
        unclear = [node for node in unclear if above[node] != ROOT]
        if not unclear:
            return labels
        for node in unclear:
            labels[node], above[node] = f"{names[above[node]]}/{labels[node]}", parents[above[node]]


class ReportContent(TypedDict):
    summary: dict[str, Any]
    tables: dict[str, pd.DataFrame]
    inputs: list[Path]
    notices: list[Notice]


def baseline_content(
    profile: Profile, other: Profile | None, selection: Selection, chip: str | PathLike[str] | None
) -> ReportContent:
    """`other` is the same profile under the structure that was not chosen."""
    steady = steady_part(profile)
    weights = StepWeights.own_steps(steady)
    in_steps = steady.module_steps.assign(device_ns=steady.module_steps[KIND_TIMES].sum(axis=1))
    figures = ["wall_ns", *TIMELINE_PARTS, "host_bound_ns", "host_wait_ns", "peer_wait_ns"]
    wall = weights.per_step(steady.timeline, figures).mean()
    summary: dict[str, Any] = {
        "baseline_version": profile.baseline_version or BASELINE.version,
        "ranks": len(profile.ranks),
        "missing_ranks": profile.missing_ranks,
        "device_ns": float(weights.per_step(in_steps, ["device_ns"])["device_ns"].mean()),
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
    tables["batches"] = batch_rows(profile)
    steady_efficiency = tables["efficiency"] if steady is profile else efficiency_rows(steady, roofline)
    summary |= matrix_shares(steady_efficiency, roofline, steady.ranks, summary["wall_ns"])
    return {
        "summary": summary,
        "tables": {name: tables[name] for name in table_names("modules") if name in tables},
        "inputs": [*profile.inputs, roofline.chip.path] if roofline else profile.inputs,
        "notices": notices_about(profile, selection.steps),
    }
