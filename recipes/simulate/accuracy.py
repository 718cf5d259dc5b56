"""`simulate replay`, `check` and `fit`: the simulator against measured kernels."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from msprof_cli.notices import notice
from msprof_cli.report.model import Report
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.chip_file import load_chip, render_chip
from msprof_cli.simulator.cost.fitting import Sample, fit_chip

from .basis import figures_table, table_of
from .measured import Measured, read_measured, shapes_table, unmodelled_table
from .view import check_view, fit_view, replay_view

_VIEWS = {"replay": replay_view, "check": check_view, "fit": fit_view}
_FITTED = " (fitted)"
# Below this, a fit mostly remembers its shapes.
_FEW_SHAPES = 20


def simulate_replay(profile: Path, *, chip: str | Path) -> Report:
    """The kernels come in order of how much time, over all their calls, lies between them and the reference."""
    reference, measured = load_chip(chip), read_measured(profile)
    costed = measured.predict(reference, ai_cpu=True)
    kernels = shapes_table(costed).sort_values("diff_ns", key=abs, ascending=False, ignore_index=True)
    unmodelled = unmodelled_table(costed)
    measured_ns = int(kernels["total_ns"].sum())
    predicted_ns = measured_ns - int(kernels["diff_ns"].sum())
    times = {"measured_ns": measured_ns, "predicted_ns": predicted_ns, "ratio": measured_ns / max(1, predicted_ns)}
    summary = {"kernels": int(kernels["calls"].sum()), **times, **_unmodelled_totals(unmodelled)}
    tables = {"kernels": kernels, "unmodelled": unmodelled, "figures": figures_table(reference)}
    return _report("replay", reference, measured, summary, tables)


def simulate_check(profile: Path, *, chip: str | Path) -> Report:
    """A kernel's error is predicted / measured - 1. Kernels with no model are counted apart."""
    reference, measured = load_chip(chip), read_measured(profile)
    costed = measured.predict(reference, ai_cpu=False)
    shapes, unmodelled = shapes_table(costed), unmodelled_table(costed)
    outcomes = _outcomes(measured, costed)
    tables = {
        "families": _errors_by("family", outcomes),
        "ops": _errors_by("op_type", outcomes),
        "kernels": shapes.sort_values("ratio", key=lambda x: abs(np.log(x)), ascending=False, ignore_index=True),
        "unmodelled": unmodelled,
        "figures": figures_table(reference),
    }
    return _report("check", reference, measured, _statistics(outcomes) | _unmodelled_totals(unmodelled), tables)


def simulate_fit(profile: Path, *, chip: str | Path) -> Report:
    """Write the report to a .toml file to keep the fitted chip."""
    start, measured = load_chip(chip), read_measured(profile)
    before = measured.predict(start, ai_cpu=False)
    times, calls = before[["median_ns", "calls"]].to_numpy(float).T
    samples = [Sample(work, times[rows], calls[rows]) for rows, work in measured.groups(before["predicted_ns"].notna())]
    origin = f"{'the simulated profile ' if measured.simulated else ''}{profile.absolute().name}"
    fitted, left_out = fit_chip(start, samples, f"Fitted to {origin}")
    fitted = replace(fitted, name=start.name.removesuffix(_FITTED) + _FITTED)
    after = measured.predict(fitted, ai_cpu=False)

    errors_before = _errors_by("family", _outcomes(measured, before)).set_index("family")
    families = errors_before[["kernels"]].assign(
        before_error=errors_before["mean_abs_error"],
        shapes=before["family"].value_counts(),
        after_error=_errors_by("family", _outcomes(measured, after)).set_index("family")["mean_abs_error"],
        unseen_error=pd.Series({family: np.abs(errors).mean() for family, errors in left_out.items()}),
    )
    changed = [(name, start[name], fitted[name]) for name in fitted.figures if name.split(".")[0] in left_out]
    summary = {
        "kernels": int(families["kernels"].sum()),
        "shapes": int(families["shapes"].sum()),
        "before_error": float(np.nanmean(np.abs(measured.errors(before)))),
        "after_error": float(np.nanmean(np.abs(measured.errors(after)))),
        "unseen_error": float(np.abs(np.concatenate(list(left_out.values()))).mean()),
    }
    tables = {
        "families": families.reset_index(),
        "figures": table_of("simulate fit", "figures", changed),
        "kernels": shapes_table(after).reset_index(drop=True),
        "unmodelled": unmodelled_table(after),
    }
    few = families.index[families["shapes"] < _FEW_SHAPES].tolist()
    if few:
        measured.notices.append(notice("few_shapes", enough=_FEW_SHAPES, families=few))
    report = _report("fit", start, measured, summary, tables)
    report.documents[".toml"] = lambda _: render_chip(fitted)
    return report


def _report(
    command: str, chip: Chip, measured: Measured, figures: Mapping[str, float], tables: dict[str, pd.DataFrame]
) -> Report:
    summary = {"chip": chip.name, "simulated": measured.simulated, **figures}
    inputs = [*measured.inputs, chip.path]
    return Report(f"simulate {command}", summary, tables, notices=measured.notices, inputs=inputs, view=_VIEWS[command])


def _unmodelled_totals(table: pd.DataFrame) -> dict[str, float]:
    return {"unmodelled_kernels": int(table["calls"].sum()), "unmodelled_share": float(table["time_share"].sum())}


def _outcomes(measured: Measured, costed: pd.DataFrame) -> pd.DataFrame:
    """A row for each kernel that has a model."""
    columns = {"error": measured.errors(costed), "ns": measured.duration_ns, "in_range": measured.in_range(costed)}
    names = {name: costed[name].to_numpy()[measured.shape_of] for name in ("family", "op_type")}
    return pd.DataFrame(columns | names).dropna(subset="error")


def _statistics(outcomes: pd.DataFrame) -> dict[str, float]:
    errors, durations = outcomes["error"].to_numpy(), outcomes["ns"].to_numpy()
    median, p90 = np.quantile(np.abs(errors), [0.5, 0.9])
    return {
        "kernels": len(errors),
        "mean_abs_error": float(np.abs(errors).mean()),
        "median_abs_error": float(median),
        "p90_abs_error": float(p90),
        "total_error": float(np.average(errors, weights=durations)),
        "measured_ns": int(durations.sum()),
        "in_range_share": float(outcomes["in_range"].mean()),
    }


def _errors_by(column: str, outcomes: pd.DataFrame) -> pd.DataFrame:
    rows = [{column: name, **_statistics(alike)} for name, alike in outcomes.groupby(column, sort=False)]
    return pd.DataFrame(rows).sort_values("measured_ns", ascending=False, ignore_index=True)
