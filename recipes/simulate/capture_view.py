"""The reports that hold the simulator against a capture, laid out for people."""

from msprof_cli.report.blocks import Block, Facts, Plot, Text, Verdict
from msprof_cli.report.model import Report
from msprof_cli.words import counted, duration, percent

from .basis import closing_notes, headed, shown

_ERRORS = "kernels", "measured_ns", "mean_abs_error", "p90_abs_error", "total_error", "in_range_share"


def _plot_and_unmodelled(report: Report) -> list[Block]:
    kernels, unmodelled = report.tables["kernels"], report.tables["unmodelled"]
    points = kernels.assign(label=kernels["op_type"] + " " + kernels["input_shapes"])
    x, y = headed(report, "kernels", "measured_ns", "predicted_ns")
    plot = Plot("Predicted against measured", points, x, y, series="family", label="label", diagonal=True)
    if unmodelled.empty:
        return [plot]
    calls, share = int(unmodelled["calls"].sum()), unmodelled["time_share"].sum()
    title = f"No model: {counted(calls, 'kernel')}, {percent(share)} of compute time"
    return [plot, shown(title, report, "unmodelled")]


def replay_view(report: Report) -> list[Block]:
    summary = report.summary
    return [
        Verdict(
            f"{counted(summary['kernels'], 'kernel')} took {duration(summary['measured_ns'])}: {summary['ratio']:.2f}x "
            f"the simulated {duration(summary['predicted_ns'])} on {summary['chip']}."
        ),
        shown("Furthest from the reference", report, "kernels"),
        *_plot_and_unmodelled(report),
        *closing_notes(report),
    ]


def check_view(report: Report) -> list[Block]:
    summary = report.summary
    facts = [
        ("Median error", percent(summary["median_abs_error"])),
        ("90th percentile", percent(summary["p90_abs_error"])),
        ("Error of the sum", percent(summary["total_error"], signed=True)),
        ("Inside the 80% range", percent(summary["in_range_share"])),
    ]
    return [
        Verdict(
            f"The simulated {summary['chip']} is off by {percent(summary['mean_abs_error'])} on average, "
            f"over {counted(summary['kernels'], 'kernel')}."
        ),
        Facts(facts),
        shown("Error by family", report, "families", "family", *_ERRORS),
        shown("Error by op", report, "ops", "op_type", *_ERRORS),
        *_plot_and_unmodelled(report),
        *closing_notes(report),
    ]


def fit_view(report: Report) -> list[Block]:
    summary = report.summary
    order = "family", "kernels", "shapes", "before_error", "after_error", "unseen_error"
    return [
        Verdict(
            f"Fitting {summary['chip']} to {counted(summary['shapes'], 'shape')} takes its mean error on them from "
            f"{percent(summary['before_error'])} to {percent(summary['after_error'])}."
        ),
        shown("Mean error", report, "families", *order),
        Text("The last column leaves each shape out of the correction in turn, but not out of the figures.", "muted"),
        shown("Figures", report, "figures", whole=True),
        *_plot_and_unmodelled(report),
        Text("-o FILE.toml keeps the fitted chip, and --chip FILE.toml uses it."),
    ]
