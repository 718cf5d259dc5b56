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
    errors = measured.errors(costed)
    known = ~np.isnan(errors)
    summary = {
        "chip": reference.name,
        "simulated": measured.simulated,
        **_statistics(errors[known], measured.duration_ns[known]),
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


def _statistics(errors: np.ndarray, durations: np.ndarray) -> dict[str, float]:
    median, p90 = np.quantile(np.abs(errors), [0.5, 0.9])
    return {
        "kernels": len(errors),
        "mean_abs_error": float(np.abs(errors).mean()),
        "median_abs_error": float(median),
        "p90_abs_error": float(p90),
        "total_error": float(np.average(errors, weights=durations)),
        "measured_ns": int(durations.sum()),
    }


def errors_by(column: str, measured: Measured, costed: pd.DataFrame) -> pd.DataFrame:
    errors = measured.errors(costed)
    codes, names = pd.factorize(costed[column].where(costed["predicted_ns"].notna()))
    codes = codes[measured.shape_of]
    rows = [
        {column: name, **_statistics(errors[codes == code], measured.duration_ns[codes == code])}
        for code, name in enumerate(names)
    ]
    return pd.DataFrame(rows).sort_values("measured_ns", ascending=False, ignore_index=True)
