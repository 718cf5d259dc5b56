"""The simulator's reports, laid out for people."""

from msprof_cli.report.blocks import Block, Facts, Plot, Table, Text, Verdict
from msprof_cli.report.formatting import duration, format_value, size
from msprof_cli.report.model import Report
from msprof_cli.words import counted

from .basis import closing_notes, headed, shown


def model_view(report: Report) -> list[Block]:
    summary = report.summary
    facts = [
        ("Model", f"{summary['model']}, {counted(summary['layers'], 'layer')}, {summary['dtype']}, {summary['mode']}"),
        ("Ranks", f"{summary['ranks']} (tp {summary['tp']}, dp {summary['dp']}, pp {summary['pp']})"),
        ("Capture", f"{counted(summary['steps'], 'step')}, {counted(summary['kernels'], 'kernel')}"),
    ]
    if summary["baseline_chip"]:
        facts.append(("Baseline", f"{duration(summary['baseline_step_ns'])} a step on {summary['baseline_chip']}"))
    if summary["faults"]:
        facts.append(("Planted", ", ".join(summary["faults"])))
    speed = f"{duration(summary['step_ns'])} a step on {summary['chip']}, {summary['tokens_per_s']:,.0f} tokens/s"
    return [
        Verdict(f"Simulated: {speed}."),
        Facts(facts),
        shown("Device time a step, mean over ranks", report, "modules", "path", "phase", "self_ns", "self_share"),
        shown("Ranks, over the capture", report, "ranks"),
        *closing_notes(report),
    ]


def op_view(report: Report) -> list[Block]:
    summary = report.summary
    facts = [
        (key.removesuffix("_bytes").replace("_", " ").capitalize(), format_value(key, value))
        for key, value in summary["result"].items()
    ]
    facts.insert(0, ("80% range", f"{duration(summary['low_ns'])} to {duration(summary['high_ns'])}"))
    unchecked = Text("The time is uncalibrated: no measurement of this op on such a chip was available.", "muted")
    return [
        Verdict(
            f"Simulated: {summary['op']} takes {duration(summary['duration_ns'])} on {summary['chip']} "
            f"({summary['timing']}), in {counted(summary['kernels'], 'kernel')}."
        ),
        Facts(facts),
        *([shown("Kernels", report, "kernels")] if summary["kernels"] else []),
        *([unchecked] if summary["timing"] == "uncalibrated" else []),
        *closing_notes(report),
    ]


def _by_size(report: Report, title: str, plot_title: str) -> list[Block]:
    """The table of sizes, and its last column, a bandwidth, plotted against its first."""
    table = shown(title, report, "sizes", whole=True)
    return [table, Plot(plot_title, table.rows, table.columns[0], table.columns[-1], lines=True)]


def transport_view(report: Report) -> list[Block]:
    summary, tasks = report.summary, report.tables["tasks"]
    largest = tasks["block_bytes"].max()
    of_largest = tasks[tasks["block_bytes"] == largest]
    return [
        Verdict(f"Simulated: up to {summary['peak_gb_per_s']:.1f} GB/s over {summary['link']} on {summary['chip']}."),
        *_by_size(report, "A batch of writes for each block size", "Bandwidth against block size"),
        Table(f"The sender's tasks for blocks of {size(largest)}", of_largest, headed(report, "tasks")),
        *closing_notes(report),
    ]


def collective_view(report: Report) -> list[Block]:
    summary = report.summary
    peak = f"{summary['peak_bus_gb_per_s']:.1f} GB/s of bus bandwidth"
    ranks = f"{summary['ranks']} in {counted(summary['servers'], 'server')}"
    return [
        Verdict(f"Simulated: {summary['op']} on {summary['chip']} reaches {peak}."),
        Facts([("Ranks", ranks), ("Algorithm", summary["algorithm"]), ("Type", summary["dtype"])]),
        *_by_size(report, "Sizes", "Bus bandwidth against size"),
        *closing_notes(report),
    ]
