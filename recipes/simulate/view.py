"""The simulator's reports, laid out for people."""

from msprof_cli.report.blocks import Block, Column, Facts, Plot, Table, Text, Verdict
from msprof_cli.report.formatting import counted, duration, format_value, size
from msprof_cli.report.model import Report

from .basis import closing_notes, columns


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
    modules = [Column("path", "module", keep_end=True), *columns(phase="phase", self_ns="self", self_share="share")]
    ranks = columns(
        rank="rank",
        kernels="kernels",
        compute_ns="compute",
        comm_ns="comm",
        wait_ns="of it waiting",
        host_ns="all steps",
    )
    speed = f"{duration(summary['step_ns'])} a step on {summary['chip']}, {summary['tokens_per_s']:,.0f} tokens/s"
    return [
        Verdict(f"Simulated: {speed}."),
        Facts(facts),
        Table("Device time a step, mean over ranks", report.tables["modules"], modules),
        Table("Ranks, over the capture", report.tables["ranks"], ranks),
        *closing_notes(report),
    ]


def op_view(report: Report) -> list[Block]:
    summary = report.summary
    facts = [
        (key.removesuffix("_bytes").replace("_", " ").capitalize(), format_value(key, value))
        for key, value in summary["result"].items()
    ]
    kernels = columns(op_type="kernel", inputs="inputs", output_shape="output", dtype="type", duration_ns="time")
    unchecked = Text("The time is uncalibrated: no measurement of this op on such a chip was available.", "muted")
    return [
        Verdict(
            f"Simulated: {summary['op']} takes {duration(summary['duration_ns'])} on {summary['chip']} "
            f"({summary['timing']}), in {counted(summary['kernels'], 'kernel')}."
        ),
        Facts(facts),
        *([Table("Kernels", report.tables["kernels"], kernels)] if summary["kernels"] else []),
        *([unchecked] if summary["timing"] == "uncalibrated" else []),
        *closing_notes(report),
    ]


def transport_view(report: Report) -> list[Block]:
    summary, sizes, tasks = report.summary, report.tables["sizes"], report.tables["tasks"]
    largest = sizes["block_bytes"].max()
    shown = columns(block_bytes="block", blocks="blocks", requests="requests", duration_ns="time", gb_per_s="GB/s")
    sequence = columns(
        task="task", rdma_type="kind", count="count", size_bytes="size", start_ns="start", duration_ns="time"
    )
    return [
        Verdict(f"Simulated: up to {summary['peak_gb_per_s']:.1f} GB/s over {summary['link']} on {summary['chip']}."),
        Table("A batch of writes for each block size", sizes, shown, whole=True),
        Plot("Bandwidth against block size", sizes, shown[0], shown[-1], lines=True),
        Table(f"The sender's tasks for blocks of {size(largest)}", tasks[tasks["block_bytes"] == largest], sequence),
        *closing_notes(report),
    ]


def collective_view(report: Report) -> list[Block]:
    summary, sizes = report.summary, report.tables["sizes"]
    shown = columns(
        size_bytes="size", count="count", duration_ns="time", algorithm_gb_per_s="algbw GB/s", bus_gb_per_s="busbw GB/s"
    )
    return [
        Verdict(
            f"Simulated: {summary['op']} on {summary['chip']} reaches "
            f"{summary['peak_bus_gb_per_s']:.1f} GB/s of bus bandwidth."
        ),
        Facts(
            [
                ("Ranks", f"{summary['ranks']} in {counted(summary['servers'], 'server')}"),
                ("Algorithm", summary["algorithm"]),
                ("Type", summary["dtype"]),
            ]
        ),
        Table("Sizes", sizes, shown, whole=True),
        Plot("Bus bandwidth against size", sizes, shown[0], shown[-1], lines=True),
        *closing_notes(report),
    ]
