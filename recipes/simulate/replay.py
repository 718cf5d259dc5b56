"""`simulate replay`: what a capture's kernels should have cost on a chip."""

from pathlib import Path

from msprof_cli.report.model import Report
from msprof_cli.simulator.chip_file import load_chip

from .basis import figures_table
from .capture_view import replay_view
from .measured import read_measured, shapes_table, unmodelled_table


def simulate_replay(profile: Path, *, chip: str | Path) -> Report:
    """The kernels come in order of how much time, over all their calls, lies between them and the reference."""
    reference, measured = load_chip(chip), read_measured(profile)
    costed = measured.costed(reference, ai_cpu=True)
    kernels = shapes_table(costed).sort_values("diff_ns", key=abs, ascending=False, ignore_index=True)
    unmodelled = unmodelled_table(costed)
    measured_ns = int(kernels["total_ns"].sum())
    predicted_ns = measured_ns - int(kernels["diff_ns"].sum())
    summary = {
        "chip": reference.name,
        "simulated": measured.simulated,
        "kernels": int(kernels["calls"].sum()),
        "measured_ns": measured_ns,
        "predicted_ns": predicted_ns,
        "ratio": measured_ns / max(1, predicted_ns),
        "unmodelled_kernels": int(unmodelled["calls"].sum()),
        "unmodelled_share": float(unmodelled["time_share"].sum()),
    }
    tables = {"kernels": kernels, "unmodelled": unmodelled, "figures": figures_table(reference)}
    inputs = [*measured.inputs, reference.path]
    return Report("simulate replay", summary, tables, notices=measured.notices, inputs=inputs, view=replay_view)
