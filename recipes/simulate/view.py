"""The simulator's reports, laid out for people."""

from collections.abc import Mapping
from typing import Any

from msprof_cli.report.blocks import Block, Column, Facts, Plot, Table, Text, Verdict
from msprof_cli.report.formatting import format_value
from msprof_cli.report.model import Report
from msprof_cli.schema import declared
from msprof_cli.words import counted, duration, percent, size

_MEMORY_PARTS = {
    "weights_bytes": "weights",
    "gradients_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "kv_cache_bytes": "KV cache",
    "activations_bytes": "activations",
}
_ERRORS = "kernels", "measured_ns", "mean_abs_error", "p90_abs_error", "total_error", "in_range_share"
_MOST_CATEGORIES = 3  # More would not fit in a line.
_LEAST_SHOWN_SHARE = 0.001  # Less would be shown as 0.0%.
_NOTABLE_WAIT_SHARE = 0.05  # Less waiting is well within the range of any projection.


def _columns(report: Report, table: str, *keys: str) -> list[Column]:
    """These columns under their declared headings. With no `keys`, all that have a heading."""
    fields = declared(report.recipe, table).fields
    headings = ((key, fields[key].heading) for key in keys or fields)
    return [Column(key, text, signed=key == "diff_ns", keep_end=key == "path") for key, text in headings if text]


def _table(title: str, report: Report, table: str, *keys: str, whole: bool = False) -> Table:
    return Table(title, report.tables[table], _columns(report, table, *keys), whole=whole)


def _closing_notes(report: Report) -> list[Block]:
    figures = report.tables["figures"]
    notes: list[Block] = []
    for chip, assumed in figures[figures["assumed"].astype(bool)].groupby("chip", sort=False):
        # A hardware figure is named in full, and any other by its section.
        names = dict.fromkeys(name if name.startswith("hardware") else name.split(".")[0] for name in assumed["figure"])
        notes.append(
            Text(
                f"Some figures for {chip} are assumed: {', '.join(names)}.",
                "muted",
            )
        )
    if written := report.summary.get("written"):
        notes.append(Text(f"Wrote a simulated profile to {' and '.join(written)}."))
    return notes


def _memory_parts(summary: Mapping[str, Any]) -> str:
    keys = sorted(_MEMORY_PARTS, key=lambda key: -summary[key])
    return ", ".join(f"{_MEMORY_PARTS[key]} {size(summary[key])}" for key in keys if summary[key])


def _remedy(summary: Mapping[str, Any]) -> str:
    """What shrinks the largest part."""
    largest = max(_MEMORY_PARTS, key=summary.__getitem__)
    if largest not in ("kv_cache_bytes", "activations_bytes"):
        split = "Split the model further with --tp, --pp or, for experts, --ep"
        can_quantize = summary["mode"] != "training" and not summary["quant"]
        return f"{split}, or use --quant w8a8." if can_quantize else f"{split}."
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
    is_1f1b = summary["schedule"] == "1f1b"
    methods = {"graph replay": summary["graph"], "1F1B": is_1f1b, "recomputation": summary["recompute"]}
    model += [method for method, is_used in methods.items() if is_used]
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
        _table("Device time a step, mean over ranks", report, "modules", "path", "phase", "self_ns", "self_share"),
        _table("Ranks, over the capture", report, "ranks"),
        *_closing_notes(report),
    ]


def op_view(report: Report) -> list[Block]:
    summary = report.summary
    facts = [
        (key.removesuffix("_bytes").replace("_", " ").capitalize(), format_value(key, value))
        for key, value in summary["result"].items()
    ]
    facts.insert(0, ("80% range", f"{duration(summary['low_ns'])} to {duration(summary['high_ns'])}"))
    verdict = f"Simulated: {summary['op']} takes {duration(summary['duration_ns'])} on {summary['chip']} "
    verdict += f"({summary['timing']}), in {counted(summary['kernels'], 'kernel')}."
    blocks: list[Block] = [Verdict(verdict), Facts(facts)]
    if summary["kernels"]:
        blocks.append(_table("Kernels", report, "kernels"))
    if summary["timing"] == "uncalibrated":
        note = "The time is uncalibrated: no measurement of this op on such a chip was available."
        blocks.append(Text(note, "muted"))
    return blocks + _closing_notes(report)


def _by_size(report: Report, title: str, plot_title: str) -> list[Block]:
    """The table of sizes, and its last column, a bandwidth, plotted against its first."""
    table = _table(title, report, "sizes", whole=True)
    return [table, Plot(plot_title, table.rows, table.columns[0], table.columns[-1], lines=True)]


def transport_view(report: Report) -> list[Block]:
    summary, tasks = report.summary, report.tables["tasks"]
    largest = tasks["block_bytes"].max()
    of_largest = tasks[tasks["block_bytes"] == largest]
    return [
        Verdict(f"Simulated: up to {summary['peak_gb_per_s']:.1f} GB/s over {summary['link']} on {summary['chip']}."),
        *_by_size(report, "A batch of writes for each block size", "Bandwidth against block size"),
        Table(f"The sender's tasks for blocks of {size(largest)}", of_largest, _columns(report, "tasks")),
        *_closing_notes(report),
    ]


def collective_view(report: Report) -> list[Block]:
    summary = report.summary
    peak = f"{summary['peak_bus_gb_per_s']:.1f} GB/s of bus bandwidth"
    ranks = f"{summary['ranks']} in {counted(summary['servers'], 'server')}"
    return [
        Verdict(f"Simulated: {summary['op']} on {summary['chip']} reaches {peak}."),
        Facts([("Ranks", ranks), ("Algorithm", summary["algorithm"]), ("Type", summary["dtype"])]),
        *_by_size(report, "Sizes", "Bus bandwidth against size"),
        *_closing_notes(report),
    ]


def _plot_and_unmodelled(report: Report) -> list[Block]:
    kernels, unmodelled = report.tables["kernels"], report.tables["unmodelled"]
    points = kernels.assign(label=kernels["op_type"] + " " + kernels["input_shapes"])
    x, y = _columns(report, "kernels", "measured_ns", "predicted_ns")
    plot = Plot("Predicted against measured", points, x, y, series="family", label="label", diagonal=True)
    if unmodelled.empty:
        return [plot]
    calls, share = int(unmodelled["calls"].sum()), unmodelled["time_share"].sum()
    title = f"No model: {counted(calls, 'kernel')}, {percent(share)} of compute time"
    return [plot, _table(title, report, "unmodelled")]


def replay_view(report: Report) -> list[Block]:
    summary = report.summary
    return [
        Verdict(
            f"{counted(summary['kernels'], 'kernel')} took {duration(summary['measured_ns'])}: {summary['ratio']:.2f}x "
            f"the simulated {duration(summary['predicted_ns'])} on {summary['chip']}."
        ),
        _table("Furthest from the reference", report, "kernels"),
        *_plot_and_unmodelled(report),
        *_closing_notes(report),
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
        _table("Error by family", report, "families", "family", *_ERRORS),
        _table("Error by op", report, "ops", "op_type", *_ERRORS),
        *_plot_and_unmodelled(report),
        *_closing_notes(report),
    ]


def fit_view(report: Report) -> list[Block]:
    summary = report.summary
    order = "family", "kernels", "shapes", "before_error", "after_error", "unseen_error"
    return [
        Verdict(
            f"Fitting {summary['chip']} to {counted(summary['shapes'], 'shape')} takes its mean error on them from "
            f"{percent(summary['before_error'])} to {percent(summary['after_error'])}."
        ),
        _table("Mean error", report, "families", *order),
        Text("The last column leaves each shape out of the correction in turn, but not out of the figures.", "muted"),
        _table("Figures", report, "figures", whole=True),
        *_plot_and_unmodelled(report),
        Text("-o FILE.toml keeps the fitted chip, and --chip FILE.toml uses it."),
    ]


def project_view(report: Report) -> list[Block]:
    summary, rows = report.summary, report.tables["modules"]

    def ranged(suffix: str) -> str:
        low, likely, high = (duration(summary[f"{name}{suffix}_ns"]) for name in ("low", "projected", "high"))
        return f"{likely} ({low} to {high})"

    verdict = f"On {summary['chip']}, a step's device time would be about {ranged('')}, "
    verdict += f"against {duration(summary['measured_ns'])} measured: {summary['ratio']:.2f}x."
    if not summary["differs"]:
        span = f"{duration(summary['low_ns'])} to {duration(summary['high_ns'])}"
        verdict = f"On {summary['chip']}, a step's device time would be {span}. That range holds the "
        verdict += f"{duration(summary['measured_ns'])} measured, so the projection cannot say which chip is faster."
    wall = f"{ranged('_wall')}, of which {duration(summary['projected_idle_ns'])} idle"
    largest = report.tables["unmodelled"].head(_MOST_CATEGORIES)[["category", "share"]].to_numpy()
    scaled = ", ".join(f"{category} {percent(share)}" for category, share in largest if share >= _LEAST_SHOWN_SHARE)
    modelled = f"{percent(summary['modelled_share'])} of the device time"
    facts = [
        ("Device time", f"{ranged('')}; measured {duration(summary['measured_ns'])}"),
        ("Wall time", f"{wall}; measured {duration(summary['measured_wall_ns'])}"),
        ("From", summary["from_chip"] or "an unknown chip"),
        ("Modelled", f"{modelled}; only scaled: {scaled}" if scaled else modelled),
    ]
    if summary["measured_wait_ns"] > _NOTABLE_WAIT_SHARE * summary["measured_wall_ns"]:
        waiting = f"{duration(summary['measured_wait_ns'])} of the measured step is waiting for a late rank"
        facts.append(("Waiting", f"{waiting}, and {duration(summary['projected_wait_ns'])} of the projected one."))
    rows = rows.assign(name=rows["name"].where(rows["phase"] == "forward", rows["name"] + " (bwd)"))
    columns = [Column("name", "module", keep_end=True), *_columns(report, "modules")]
    caveat = "This supposes the same ops, fused as they are here. "
    caveat += "No projection onto Ascend was checked against a real port."
    return [
        Verdict(verdict),
        Facts(facts),
        Table("Device time by module (self), per step", rows, columns),
        Text(caveat, "muted"),
        *_closing_notes(report),
    ]
