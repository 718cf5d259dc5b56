"""`simulate project`: what a capture's step would take on another chip, and in which modules."""

from functools import partial
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from msprof_cli.errors import InputError, OutputError, UsageError
from msprof_cli.notices import notice
from msprof_cli.profile.coverage import notices_about
from msprof_cli.profile.load import Capture, read_ranks
from msprof_cli.profile.model import KIND_TIMES, Profile, stack_ranks
from msprof_cli.profile.request import ProfileOptions, request_from
from msprof_cli.profile.steady import steady_part
from msprof_cli.profile.stored import PROJECTION_FILE
from msprof_cli.profile.structures import choose_structure
from msprof_cli.profile.tables import baseline_content, unique_labels
from msprof_cli.profile.weights import StepWeights
from msprof_cli.report.model import Report
from msprof_cli.report.output import write
from msprof_cli.schema import declared
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.trace.model import Need
from msprof_cli.trace.modules import INFERRED, MARKS
from msprof_cli.trace.tree import OUTSIDE_ID, paths_of

from ..basis import figures_table
from ..view import project_view
from .rank import VARIANTS, project_rank

# Below this share, the work that is merely scaled can decide the projection.
_MOSTLY_MODELLED = 0.8
_WITH_SHAPES = (
    "Capture with record_shapes=True; with nsys, under emit_nvtx(record_shapes=True); on Ascend, at "
    "ProfilerLevel.Level1 or above."
)


def simulate_project(
    profile: Path,
    *,
    chip: str | Path,
    from_chip: str | Path | None = None,
    folder: Path | None = None,
    overwrite: bool = False,
    **options: Unpack[ProfileOptions],
) -> Report:
    selection, loading = request_from(options)
    target, source = load_chip(chip), None if from_chip is None else load_chip(from_chip).path
    _check_folder(folder, overwrite=overwrite)
    digest = partial(project_rank, chip=target.path.absolute(), from_chip=source.absolute() if source else None)
    read = read_ranks(profile, selection, loading, Need.WORK | Need.CALLS, digest)
    variants = {
        name: Capture(
            read.with_results({rank: part.digests[name] for rank, part in read.results.items()}), selection.marks
        )
        for name in ("measured", *VARIANTS)
    }
    if not variants["measured"].profile(MARKS).details["traffic_bytes"].any():
        raise InputError(profile, "it has no shapes, so the work of its kernels is unknown", _WITH_SHAPES)
    structure = choose_structure(selection.structure, lambda name: [variants["measured"].profile(name)])
    profiles = {name: capture.profile(structure).folded(selection.depth) for name, capture in variants.items()}
    measured = profiles["measured"]
    steady = {name: steady_part(variant) for name, variant in profiles.items()}
    unmodelled = stack_ranks({rank: part.unmodelled for rank, part in read.results.items()})
    unmodelled = unmodelled.groupby("category", as_index=False)[["total_ns"]].sum()
    unmodelled["share"] = unmodelled["total_ns"] / measured.details.query(f"module != {OUTSIDE_ID}")["total_ns"].sum()
    target.used.update(name for part in read.results.values() for name in part.used)
    summary: dict[str, Any] = {
        "simulated": True,
        "chip": target.name,
        "from_chip": next(iter(read.results.values())).source,
    }
    summary |= _step_times(steady) | {"modelled_share": 1 - float(unmodelled["share"].sum()), "structure": structure}
    summary["differs"] = not summary["low_ns"] <= summary["measured_ns"] <= summary["high_ns"]
    summary["written"] = [str(folder)] if folder else []
    if folder:
        other = variants["projected"].profile(INFERRED if structure == MARKS else MARKS).folded(selection.depth)
        _write(Report("modules", **baseline_content(profiles["projected"], other, selection, chip)), folder)
    tables = {
        "modules": _module_rows(steady),
        "unmodelled": unmodelled.sort_values("total_ns", ascending=False, ignore_index=True),
        "figures": figures_table(target),
    }
    notices = notices_about(measured, selection.steps)
    if summary["from_chip"] is None:
        notices.append(notice("unknown_source"))
    if summary["modelled_share"] < _MOSTLY_MODELLED:
        notices.append(notice("mostly_scaled", share=1 - summary["modelled_share"]))
    inputs = [*measured.inputs, target.path]
    return Report("simulate project", summary, tables, inputs=inputs, view=project_view, notices=notices)


def _self_times(profile: Profile) -> "pd.Series[float]":
    times = StepWeights.own_steps(profile).per_step(profile.module_steps, KIND_TIMES, ("module", "phase")).sum(axis=1)
    return times.groupby(["module", "phase"]).sum() / len(profile.ranks)


def _step_times(profiles: dict[str, Profile]) -> dict[str, float]:
    times = {f"{name}_ns": float(_self_times(variant).sum()) for name, variant in profiles.items()}
    for name, variant in profiles.items():
        wall = StepWeights.own_steps(variant).per_step(variant.timeline, ["wall_ns", "idle_ns", "peer_wait_ns"]).mean()
        times[f"{name}_wall_ns"] = float(wall["wall_ns"])
        if name == "measured":
            times["measured_wait_ns"] = float(wall["peer_wait_ns"])
        if name == "projected":
            times["projected_wait_ns"] = float(wall["peer_wait_ns"])
            times["projected_idle_ns"] = float(wall["idle_ns"])
    return times | {"ratio": times["projected_ns"] / max(times["measured_ns"], 1)}


def _module_rows(profiles: dict[str, Profile]) -> pd.DataFrame:
    tree = profiles["measured"].tree
    rows = (
        pd.DataFrame({f"{name}_ns": _self_times(variant) for name, variant in profiles.items()}).fillna(0).reset_index()
    )
    rows = rows[rows["measured_ns"] > 0]
    labels = unique_labels(tree.names, tree.parents)
    rows = rows.assign(
        path=paths_of(tree, rows["module"]),
        name=[labels[module] for module in rows["module"]],
        diff_ns=rows["projected_ns"] - rows["measured_ns"],
        ratio=rows["projected_ns"] / rows["measured_ns"],
    )
    rows = rows.sort_values("diff_ns", key=abs, ascending=False, kind="stable", ignore_index=True)
    return declared("simulate project", "modules").select(rows)


def _check_folder(folder: Path | None, *, overwrite: bool) -> None:
    if folder is None or not folder.exists():
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file. A profile needs a folder.")
    held = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    if held and PROJECTION_FILE not in held:
        raise UsageError(f"{folder} is not empty, and holds no projection to replace. Choose a new folder.")
    if held and not overwrite:
        raise UsageError(f"{folder} already holds a projection. Choose a new folder, or add --overwrite.")


def _write(report: Report, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(folder, f"it cannot be made ({error.strerror})", "Choose another folder.") from error
    write(report, folder / PROJECTION_FILE)
