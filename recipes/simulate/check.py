"""`simulate check`: how far the simulator is from measured kernels."""

from pathlib import Path

import numpy as np
import pandas as pd

from msprof_cli.report.model import Report
from msprof_cli.simulator.chip_file import load_chip

from .basis import figures_table
from .capture_view import check_view
from .measured import Measured, read_measured, shapes_table, unmodelled_table


def simulate_check(profile: Path, *, chip: str | Path) -> Report:
    """A kernel's error is predicted / measured - 1. Kernels with no model are counted apart."""
    reference, measured = load_chip(chip), read_measured(profile)
    costed = measured.costed(reference, ai_cpu=False)
    shapes, unmodelled = shapes_table(costed), unmodelled_table(costed)
    outcomes = _outcomes(measured, costed)
    summary = {
        "chip": reference.name,
        "simulated": measured.simulated,
        **_statistics(outcomes),
        "unmodelled_kernels": int(unmodelled["calls"].sum()),
        "unmodelled_share": float(unmodelled["time_share"].sum()),
    }
    tables = {
        "families": errors_by("family", measured, costed),
        "ops": errors_by("op_type", measured, costed),
        "kernels": shapes.sort_values("ratio", key=lambda r: abs(np.log(r)), ascending=False, ignore_index=True),
        "unmodelled": unmodelled,
        "figures": figures_table(reference),
    }
    inputs = [*measured.inputs, reference.path]
    return Report("simulate check", summary, tables, notices=measured.notices, inputs=inputs, view=check_view)


def _outcomes(measured: Measured, costed: pd.DataFrame) -> pd.DataFrame:
    """A row for each kernel that has a model, indexed by its row of `costed`."""
    columns = {"error": measured.errors(costed), "ns": measured.duration_ns, "in_range": measured.in_range(costed)}
    return pd.DataFrame(columns, index=measured.shape_of).dropna()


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


def errors_by(column: str, measured: Measured, costed: pd.DataFrame) -> pd.DataFrame:
    outcomes = _outcomes(measured, costed)
    names = costed[column].to_numpy()[outcomes.index]
    rows = [{column: name, **_statistics(own)} for name, own in outcomes.groupby(names, sort=False)]
    return pd.DataFrame(rows).sort_values("measured_ns", ascending=False, ignore_index=True)
