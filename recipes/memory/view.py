"""The `memory` report for people. It is of the rank with the highest peak."""

import pandas as pd

from msprof_cli.report.blocks import Block, Column, Curve, Facts, Table, Text, Verdict, declared_columns
from msprof_cli.report.model import Report
from msprof_cli.trace.modules import INFERRED
from msprof_cli.trace.tree import NO_MODULE
from msprof_cli.words import percent, size

from ..describe import gate_blocks

_SIDES = [Column("baseline_bytes", "baseline"), Column("candidate_bytes", "candidate")]
_SIDES += [Column("diff_bytes", "diff", signed=True)]
_MOST_COMPONENTS = 3
_TIME = Column("time_ns", "time")
_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "optimizer": "the optimizer's update"}
_FAILURES = {
    "limit": (
        "the device had room, but PyTorch was not allowed to use it",
        "Look for set_per_process_memory_fraction, or for a limit of the container.",
    ),
    "fragmentation": (
        "enough was free, but not in one piece",
        "That is fragmentation. Set PYTORCH_CUDA_ALLOC_CONF or PYTORCH_NPU_ALLOC_CONF to expandable_segments:True, "
        "and keep shapes to a few sizes.",
    ),
    "live memory": (
        "too much was live",
        "PyTorch had {room} of the device. If the device has far more, the rest is held outside PyTorch, by another "
        "process or by communication buffers. Otherwise lower the batch, recompute, or shard the largest purpose.",
    ),
}


def view(report: Report) -> list[Block]:
    summary = report.summary
    of_rank = {name: rows[rows["rank"] == summary["rank"]] for name, rows in report.tables.items() if "rank" in rows}
    blocks: list[Block] = [*gate_blocks(report), *_failure(report), Verdict(_verdict(report))]
    blocks += [*_when(of_rank), *_growth(of_rank["steps"])]
    if "measures" in report.tables:
        blocks += _side_by_side(report)
    else:
        blocks += [_facts(report, of_rank["components"]), *_purposes(of_rank["purposes"])]
        blocks += _holders(of_rank["at_peak"], summary["structure"])
    if len(report.tables["ranks"]) > 1:
        ranks = report.tables["ranks"].sort_values("peak_allocated_bytes", ascending=False)
        shown = _known(ranks, "peak_allocated_bytes", "rise_bytes", "peak_reserved_bytes", "process_bytes")
        blocks.append(Table("By rank", ranks, declared_columns("memory", "ranks", "rank", *shown)))
    lines = declared_columns("memory", "curve", *_known(of_rank["curve"], "allocated_bytes", "reserved_bytes"))
    curve = of_rank["curve"].assign(event=of_rank["curve"]["time_ns"])
    is_untimed = any(found.code == "untimed_snapshot" for found in report.notices)
    top = curve.loc[curve["allocated_bytes"].idxmax()]
    steps = of_rank["steps"].dropna(subset="start_ns")
    marks = [(start, f"step {step}") for step, start in zip(steps["step"], steps["start_ns"], strict=True)]
    peak = (top["time_ns"], top["allocated_bytes"], f"peak, {size(top['allocated_bytes'])}")
    x = Column("event", "event") if is_untimed else _TIME
    return [*blocks, Curve("Memory over time", curve, x, lines, marks, peak)]


def _failure(report: Report) -> list[Block]:
    rows = report.tables["failures"]
    if rows.empty:
        return []
    row = rows.iloc[0]
    who = f"Rank {row['rank']}" if len(report.tables["ranks"]) > 1 else "It"
    columns = declared_columns("memory", "failures", *(name for name in rows.columns if name.endswith("_bytes")))
    room = size(row["live_bytes"] + row["free_bytes"] + row["device_free_bytes"])
    why, remedy = _FAILURES[row["cause"]]
    return [
        Verdict(f"{who} ran out of memory asking for {size(row['failed_bytes'])}: {why}.", "bad"),
        Facts([(column.label.capitalize(), size(row[column.key])) for column in columns[1:]]),
        Text(remedy.format(room=room)),
    ]


def _when(of_rank: dict[str, pd.DataFrame]) -> list[Block]:
    step = of_rank["ranks"]["peak_step"].iloc[0]
    places = [] if pd.isna(step) else [f"step {step}"]
    for path, phase, op in of_rank["peaks"][["path", "phase", "op"]].itertuples(index=False):
        if pd.notna(phase):
            places.append(_PHASES[phase])
        if path not in (NO_MODULE, "Optimizer"):
            places.append(path)
        if pd.notna(op):
            places.append(op)
    return [Text(f"The peak comes in {', in '.join(places)}.")] if places else []


def _purposes(rows: pd.DataFrame) -> list[Block]:
    if (rows["purpose"] == "unknown").all():
        return []
    columns = [*declared_columns("memory", "purposes", "purpose", "size_bytes"), Column("share", "share")]
    shares = rows["size_bytes"] / rows["size_bytes"].sum()
    return [Table("What it is for", rows.assign(share=shares), columns, whole=True)]


def _known(rows: pd.DataFrame, *columns: str) -> list[str]:
    return [name for name in columns if rows[name].notna().any()]


def _verdict(report: Report) -> str:
    summary = report.summary
    rank = f" on rank {summary['rank']}" if len(report.tables["ranks"]) > 1 else ""
    if summary["peak_allocated_bytes"] is None:
        return f"Allocated memory rises by {size(summary['rise_bytes'])} over its start{rank}."
    peak, rise = size(summary["peak_allocated_bytes"]), size(summary["rise_bytes"])
    if summary.get("peak_ratio"):
        before = size(summary["baseline_peak_bytes"])
        return f"Peak allocated memory goes from {before} to {peak} ({summary['peak_ratio']:.2f}x)."
    if not summary["start_bytes"]:
        return f"Allocated memory peaks at {peak}{rank}."
    return f"Allocated memory peaks at {peak}{rank}, {rise} above its start."


def _growth(steps: pd.DataFrame) -> list[Block]:
    changes = steps["end_bytes"].diff().dropna()
    if len(changes) < 2 or (changes <= 0).any():
        return []
    text = f"Each step ends with {size(changes.median())} more than the one before."
    return [Text(f"{text} Unless a cache is filling, that is a leak.", "bad")]


def _facts(report: Report, components: pd.DataFrame) -> Facts:
    summary, items = report.summary, []
    if summary["peak_reserved_bytes"]:
        items.append(("Reserved", f"{size(summary['peak_reserved_bytes'])} by PyTorch's allocator"))
    if summary["outside_bytes"] is not None and summary["process_bytes"]:
        share = percent(summary["outside_bytes"] / summary["process_bytes"])
        items.append(("Process", f"{size(summary['process_bytes'])}, of which {share} lies outside that allocator"))
    if len(components):
        largest = components.head(_MOST_COMPONENTS)[["component", "size_bytes"]].itertuples(index=False)
        items.append(("Outside it", ", ".join(f"{name} {size(count)}" for name, count in largest)))
    if summary["growth_bytes"] is not None:
        items.append(("Growth", f"{size(summary['growth_bytes'], signed=True)} a step"))
    return Facts(items)


def _holders(rows: pd.DataFrame, structure: str) -> list[Block]:
    rows = rows.assign(share=rows["size_bytes"] / (rows["size_bytes"].sum() or 1))
    rows = rows.assign(path=rows["path"].where(rows["phase"] != "backward", rows["path"] + " (bwd)"))
    columns = [
        Column("path", "module", keep_end=True),
        Column("op", "allocated by"),
        *declared_columns("memory", "at_peak", "blocks", "size_bytes"),
    ]
    title = "Held at the peak, by inferred module" if structure == INFERRED else "Held at the peak"
    return [Table(title, rows, [*columns, Column("share", "share")])]


def _side_by_side(report: Report) -> list[Block]:
    measures = report.tables["measures"].dropna(subset=["baseline_bytes", "candidate_bytes"], how="all")
    labels = [column.label for column in declared_columns("memory", "ranks", *measures["measure"])]
    columns = [Column("measure", "measure"), *_SIDES, Column("ratio", "ratio")]
    holders = [Column("path", "module", keep_end=True), *_SIDES, Column("diff_bytes", "", signed=True, bar=True)]
    return [
        Table("What it is for", report.tables["purpose_pairs"], [Column("purpose", "purpose"), *_SIDES], whole=True),
        Table("Like with like", measures.assign(measure=labels), columns, whole=True),
        Table("Held at the peak", report.tables["holders"], holders),
    ]
