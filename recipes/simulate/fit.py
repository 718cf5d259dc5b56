"""`simulate fit`: a chip file that matches the user's own measurements."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from msprof_cli.notices import notice
from msprof_cli.report.model import Report
from msprof_cli.simulator.chip_file import load_chip, render_chip
from msprof_cli.simulator.cost.fitting import Sample, fit_chip

from .basis import table_of
from .capture_view import fit_view
from .check import errors_by
from .measured import read_measured, shapes_table, unmodelled_table

_FITTED = " (fitted)"
# Below this, a fit mostly remembers its shapes.
_FEW_SHAPES = 20


def simulate_fit(profile: Path, *, chip: str | Path) -> Report:
    """Write the report to a .toml file to keep the fitted chip."""
    start, measured = load_chip(chip), read_measured(profile)
    before = measured.costed(start, ai_cpu=False)
    times, calls = before[["median_ns", "calls"]].to_numpy(float).T
    samples = [Sample(work, times[rows], calls[rows]) for rows, work in measured.groups(before["predicted_ns"].notna())]
    origin = f"{'the simulated profile ' if measured.simulated else ''}{profile.absolute().name}"
    fitted, left_out = fit_chip(start, samples, f"Fitted to {origin}")
    fitted = replace(fitted, name=start.name.removesuffix(_FITTED) + _FITTED)
    after = measured.costed(fitted, ai_cpu=False)

    errors_before = errors_by("family", measured, before).set_index("family")
    families = errors_before[["kernels"]].assign(
        before_error=errors_before["mean_abs_error"],
        shapes=before["family"].value_counts(),
        after_error=errors_by("family", measured, after).set_index("family")["mean_abs_error"],
        unseen_error=pd.Series({family: np.abs(errors).mean() for family, errors in left_out.items()}),
    )
    changed = [(name, start[name], fitted[name]) for name in fitted.figures if name.split(".")[0] in left_out]
    summary = {
        "chip": start.name,
        "simulated": measured.simulated,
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
    notices = measured.notices + ([notice("few_shapes", enough=_FEW_SHAPES, families=few)] if few else [])
    inputs = [*measured.inputs, start.path]
    report = Report("simulate fit", summary, tables, inputs=inputs, view=fit_view, notices=notices)
    report.documents[".toml"] = lambda _: render_chip(fitted)
    return report
