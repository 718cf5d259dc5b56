"""The simulator's reports, laid out for people."""

from collections.abc import Mapping
from typing import Any

from msprof_cli.report.blocks import Block, Facts, Plot, Table, Text, Verdict
from msprof_cli.report.formatting import format_value
from msprof_cli.report.model import Report
from msprof_cli.words import counted, duration, size

from .basis import closing_notes, headed, shown

_MEMORY_PARTS = {
    "weights_bytes": "weights",
    "gradients_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "kv_cache_bytes": "KV cache",
    "activations_bytes": "activations",
}


def _memory_parts(summary: Mapping[str, Any]) -> str:
    keys = sorted(_MEMORY_PARTS, key=lambda key: -summary[key])
    return ", ".join(f"{_MEMORY_PARTS[key]} {size(summary[key])}" for key in keys if summary[key])


def _remedy(summary: Mapping[str, Any]) -> str:
    """What shrinks the largest part."""
    largest = max(_MEMORY_PARTS, key=summary.__getitem__)
    if largest not in ("kv_cache_bytes", "activations_bytes"):
        can_quantize = summary["mode"] != "training" and not summary["quant"]
        return f"Split the model further with --tp, --pp or, for experts, --ep{', or use --quant w8a8' * can_quantize}."
    untried = {
        "--recompute": summary["mode"] == "training" and not summary["recompute"],
        "--schedule 1f1b": summary["schedule"] == "gpipe" and summary["microbatches"] > summary["pp"],
    }
    options = " and ".join(option for option, applies in untried.items() if applies)
    return f"Lower --batch or --sequence, or {f'try {options}' if options else 'raise --tp or --pp'}."


def _ranged_step(summary: Mapping[str, Any], side: str = "") -> str:
    low, likely, high = (duration(summary[f"{side}step{end}_ns"]) for end in ("_low", "", "_high"))
    return f"{likely} a step on {summary[f'{side}chip']} (80% range: {low} to {high})"


def _model_verdict(summary: Mapping[str, Any]) -> list[Block]:
    speed = f"{_ranged_step(summary)}, {summary['tokens_per_s']:,.0f} tokens/s"
    if summary["fits"] is not False:
        return [Verdict(f"Simulated: {speed}.")]
    sizes = f"a device needs {size(summary['memory_bytes'])} and has {size(summary['capacity_bytes'])}"
    return [
        Verdict(f"Does not fit on {summary['chip']}: {sizes} ({_memory_parts(summary)}).", "bad"),
        Text(f"{_remedy(summary)} With enough memory, it would take {speed}."),
    ]


def model_view(report: Report) -> list[Block]:
    summary = report.summary
    model = [summary["model"], counted(summary["layers"], "layer"), summary["dtype"], summary["quant"], summary["mode"]]
    model += ["graph replay" * summary["graph"], "1F1B" * (summary["schedule"] == "1f1b")]
    model += ["recomputation" * summary["recompute"]]
    splits = ", ".join(f"{key} {summary[key]}" for key in ("tp", "dp", "pp", "ep") if key != "ep" or summary[key] > 1)
    facts = [
        ("Model", ", ".join(filter(None, model))),
        ("Ranks", f"{summary['ranks']} ({splits})"),
        ("Capture", f"{counted(summary['steps'], 'step')}, {counted(summary['kernels'], 'kernel')}"),
    ]
    if summary["fits"] is not False:
        facts.append(("Memory", f"{size(summary['memory_bytes'])} a device ({_memory_parts(summary)})"))
    if summary["baseline_chip"]:
        unfit = "Does not fit; with enough memory, " if summary["baseline_fits"] is False else ""
        facts.append(("Baseline", unfit + _ranged_step(summary, "baseline_")))
    if summary["faults"]:
        facts.append(("Planted", ", ".join(summary["faults"])))
    return [
        *_model_verdict(summary),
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
