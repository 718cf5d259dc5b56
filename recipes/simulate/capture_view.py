"""The reports that hold the simulator against a capture, laid out for people."""

import pandas as pd

from msprof_cli.report.blocks import Block, Column, Facts, Plot, Table, Text, Verdict
from msprof_cli.report.formatting import counted, duration, percent
from msprof_cli.report.model import Report

from .basis import closing_notes, columns

_SHAPE = columns(op_type="op", input_shapes="inputs", calls="calls", measured_ns="measured", predicted_ns="predicted")


def _plot(kernels: pd.DataFrame) -> Plot:
    rows = kernels.assign(label=kernels["op_type"] + " " + kernels["input_shapes"])
    x, y = columns(measured_ns="measured", predicted_ns="predicted")
    return Plot("Predicted against measured", rows, x, y, series="family", label="label", diagonal=True)


def _unmodelled(report: Report) -> list[Block]:
    rows = report.tables["unmodelled"]
    title = (
        f"No model: {counted(int(rows['calls'].sum()), 'kernel')}, {percent(rows['time_share'].sum())} of compute time"
    )
    shown = columns(op_type="op", reason="why", calls="calls", total_ns="time", time_share="share")
    return [Table(title, rows, shown)] if len(rows) else []


def replay_view(report: Report) -> list[Block]:
    summary, kernels = report.summary, report.tables["kernels"]
    return [
        Verdict(
            f"{counted(summary['kernels'], 'kernel')} took {duration(summary['measured_ns'])}: {summary['ratio']:.2f}x "
            f"the simulated {duration(summary['predicted_ns'])} on {summary['chip']}."
        ),
        Table("Furthest from the reference", kernels, [*_SHAPE, Column("diff_ns", "in all", signed=True)]),
        _plot(kernels),
        *_unmodelled(report),
        *closing_notes(report),
    ]


def check_view(report: Report) -> list[Block]:
    summary = report.summary
    errors = [
        *columns(
            kernels="kernels", measured_ns="time", mean_abs_error="mean", median_abs_error="median", p90_abs_error="p90"
        ),
        Column("total_error", "of the sum"),
    ]
    facts = [
        ("Median error", percent(summary["median_abs_error"])),
        ("90th percentile", percent(summary["p90_abs_error"])),
        ("Error of the sum", percent(summary["total_error"], signed=True)),
    ]
    return [
        Verdict(
            f"The simulated {summary['chip']} is off by {percent(summary['mean_abs_error'])} on average, "
            f"over {counted(summary['kernels'], 'kernel')}."
        ),
        Facts(facts),
        Table("Error by family", report.tables["families"], [Column("family", "family"), *errors]),
        Table("Error by op", report.tables["ops"], [Column("op_type", "op"), *errors]),
        _plot(report.tables["kernels"]),
        *_unmodelled(report),
        *closing_notes(report),
    ]


def fit_view(report: Report) -> list[Block]:
    summary = report.summary
    families = columns(
        family="family",
        kernels="kernels",
        shapes="shapes",
        before_error="before",
        after_error="after",
        unseen_error="on an unseen shape",
    )
    return [
        Verdict(
            f"Fitting {summary['chip']} to {counted(summary['shapes'], 'shape')} takes its mean error on them from "
            f"{percent(summary['before_error'])} to {percent(summary['after_error'])}."
        ),
        Table("Mean error", report.tables["families"], families),
        Text("The last column leaves each shape out of the correction in turn, but not out of the figures.", "muted"),
        Table(
            "Figures", report.tables["figures"], columns(figure="figure", before="before", after="after"), whole=True
        ),
        _plot(report.tables["kernels"]),
        *_unmodelled(report),
        Text("-o FILE.toml keeps the fitted chip, and --chip FILE.toml uses it."),
    ]
