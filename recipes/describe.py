"""What the views of a profile share: its ranks and steps in a few words, and its modules in order."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from msprof_cli.catalogue import cause_name
from msprof_cli.profile.stages import STAGE_TIMES
from msprof_cli.report.blocks import Block, Column, Item, Items, Table, Text, Tone, Verdict
from msprof_cli.report.model import Report
from msprof_cli.rules.gains import TOGETHER, is_no_gain
from msprof_cli.trace.marks import OWN_RANGES
from msprof_cli.trace.modules import INFERRED
from msprof_cli.trace.scopes import SCOPE_NAMES
from msprof_cli.trace.step_kinds import ONLY_KIND
from msprof_cli.trace.warm_up import MUCH_SLOWER
from msprof_cli.words import counted, duration, numbered, percent, spans, steps_of_kind

_MOST_MAPPED = 8
# A rank stands out if it is above the median by this share, and by this many times the ranks' usual distance from it.
_STANDS_OUT_SHARE, _STANDS_OUT_SCATTERS = 0.05, 5
_STATUS_TONES: dict[str, Tone] = {"error": "bad", "fail": "bad", "pass": "good"}
_DROPPED = {"steps_not_chosen": "not chosen", "steps_incomplete": "incomplete", "steps_empty": "no device work"}

# A gain and a cost that are within this share of each other are told as one.
_SAME_FIGURE = 0.1


def describe_profile(ranks: pd.DataFrame) -> str:
    devices = ", ".join(ranks["device"].dropna().unique()[:3])
    kind = ", ".join(ranks["format"].unique()) + (", simulated" if ranks["simulated"].any() else "")
    which = numbered("rank", ranks["rank"])
    return f"{devices} ({kind}), {which}" if devices else f"{kind}, {which}"


def describe_wall(wall_ns: float, timeline: pd.DataFrame) -> str:
    """A mean of unlike steps is the time of none of them, so it comes with their range."""
    times = timeline[timeline["steady"]].groupby("step")["wall_ns"].mean()
    if not times.max() > MUCH_SLOWER * times.min():
        return duration(wall_ns)
    return f"{duration(wall_ns)} on average ({duration(times.min())} to {duration(times.max())})"


def held_at_start_ns(report: Report, figure: str, kind: str | None = None) -> float:
    """A figure of the notices on work that was queued behind unrecorded work, as a mean over the ranks."""
    given = [one for one in report.notices if one.code == "held_at_start" and kind in (None, one.figures["kind"])]
    return float(sum(one.figures[figure] * max(len(one.ranks), 1) for one in given) / len(report.tables["ranks"]))


def describe_hold(report: Report) -> str:
    """A sentence to follow the wall time, or nothing."""
    held_ns = held_at_start_ns(report, "mean_ns")
    rest = duration(report.summary["wall_ns"] - held_ns)
    text = f" But {duration(held_ns)} of that is most likely work from before the recording, which leaves {rest}."
    return text if held_ns else ""


def describe_steps(ranks: pd.DataFrame) -> str:
    def listed(column: str) -> list[int]:
        return sorted({step for steps in ranks[column] for step in steps})

    used, source = listed("steps_used"), ranks["step_source"].iloc[0]
    if source == "capture":
        return "no step markers"
    text = numbered("step", used)
    if source == "root calls":
        text = f"no step markers; {counted(len(used), 'call')} of the root module"
    if source == "period":
        text = f"no step markers; {counted(len(used), 'step')} found from the period of the kernels"
    for column, reason in _DROPPED.items():
        if dropped := listed(column):
            text += f"; dropped {spans(dropped)} ({reason})"
    return text


def describe_structure(ranks: pd.DataFrame, share: float) -> str:
    text = f"{percent(share)} of the device time"
    if ranks["structure"].iloc[0] == INFERRED:
        return f"{text}, inferred from the order of the kernels"
    for source in (OWN_RANGES, SCOPE_NAMES):
        if any(source in markers for markers in ranks["markers"]):
            text += f", by {source}"
    opened = sorted({path.rpartition("/")[2] for paths in ranks["opened"] for path in paths})
    return f"{text}; the layers in {', '.join(opened)} are inferred" if opened else text


def describe_kinds(timeline: pd.DataFrame) -> str | None:
    """Nothing where all steps are alike and nothing names them."""
    steady_ns = timeline["wall_ns"].where(timeline["steady"])
    kinds = steady_ns.groupby(timeline["kind"]).agg(["size", "mean"]).dropna().sort_values("mean")
    if kinds.index.tolist() == [ONLY_KIND]:
        return None
    ranks = timeline["rank"].nunique()
    return ", ".join(
        f"{steps_of_kind(count / ranks, kind)} at {duration(ns)}" for kind, count, ns in kinds.itertuples()
    )


def describe_mapping(ranks: pd.DataFrame) -> str | None:
    """Which process or file became which rank, where that was our doing."""
    if len(ranks) < 2 or ranks["format"].iloc[0].startswith("ascend"):
        return None
    shown = ranks.head(_MOST_MAPPED)
    if "file" in ranks and ranks["file"].is_unique:
        pairs = [f"{rank} = {file}" for rank, file in zip(shown["rank"], shown["file"], strict=True)]
    elif ranks["process"].notna().all():
        rows = zip(shown["rank"], shown["process"], shown["devices"], strict=True)
        pairs = [f"{rank} = pid {pid:.0f} on device {spans(devices)}" for rank, pid, devices in rows]
    else:
        return None
    return "rank " + ", ".join(pairs) + (", ..." if len(ranks) > len(shown) else "")


def describe_spread(by_rank: "pd.Series[float]") -> str | None:
    """The range of a time over the ranks, and the ranks that stand out above the rest."""
    if len(by_rank) < 2:
        return None
    median = by_rank.median()
    text = f"{duration(by_rank.min())} to {duration(by_rank.max())}, median {duration(median)}"
    scatter = (by_rank - median).abs().median()
    high = by_rank[by_rank - median > max(_STANDS_OUT_SHARE * median, _STANDS_OUT_SCATTERS * scatter)]
    return f"{text}; high: rank {spans(high.index)}" if len(high) else text


def gate_blocks(report: Report, minor_checks: Collection[str] = ()) -> list[Block]:
    """The minor checks that pass are only counted."""
    outcome = {0: "passed", 1: "failed"}.get(report.exit_status, "gives no verdict")
    shown = [check for check in report.checks if check.status != "pass" or check.name not in minor_checks]
    checks = sorted(shown, key=lambda check: list(_STATUS_TONES).index(check.status))
    items = [Item(f"{check.status.upper()}: {check.message}", (), _STATUS_TONES[check.status]) for check in checks]
    if hidden := len(report.checks) - len(shown):
        items.append(Item(f"PASS: {counted(hidden, 'check')} of single kinds of step or ranks.", (), "good"))
    verdict = Verdict(f"The gate {outcome}.", "bad" if report.exit_status else "good")
    return [verdict, Items("Checks", items)] if checks else []


def stage_table(rows: pd.DataFrame) -> Table:
    columns = [Column("stage", "stage"), Column("ranks", "ranks")]
    columns += [Column(name, name.removesuffix("_ns")) for name in STAGE_TIMES]
    return Table("Pipeline stages, per step", rows.assign(ranks=rows["ranks"].map(spans)), columns, whole=True)


def describe_gain(finding: Mapping[Any, Any], wall_ns: float) -> str:
    """Of a row of `findings`. Its cost is told too where that is another figure."""
    gain_ns, cost_ns = finding["gain_ns"], finding["cost_ns"]
    if pd.isna(gain_ns):
        return f"Costs {'up to ' * finding['is_bound']}{duration(cost_ns)} ({percent(cost_ns / wall_ns)})"
    if is_no_gain(gain_ns, wall_ns):
        return f"Gains nothing today, though it costs {duration(cost_ns)}"
    gain = f"Gains {'up to ' * finding['is_bound']}{duration(gain_ns)} ({percent(gain_ns / wall_ns)})"
    return gain if math.isclose(gain_ns, cost_ns, rel_tol=_SAME_FIGURE) else f"{gain}, costs {duration(cost_ns)}"


def gain_together(report: Report, wall_ns: float) -> list[Block]:
    count = min(int(report.tables["findings"]["gain_ns"].notna().sum()), TOGETHER)
    gain_ns = report.summary["top_gain_ns"]
    if count < 2 or is_no_gain(gain_ns, wall_ns):
        return []
    gain = f"{duration(gain_ns)} ({percent(gain_ns / wall_ns)})"
    return [Text(f"Gains overlap. Replayed together, the first {count} would win {gain}.")]


def path_names(spans: pd.DataFrame) -> list[str]:
    """For the spans of a critical path."""
    has_ranks = spans["rank"].nunique() > 1
    return [
        f"{f'rank {rank}: ' * has_ranks}{cause_name(cause)}, {path.rpartition('/')[2]}"
        for rank, cause, path in spans[["rank", "cause", "path"]].itertuples(index=False)
    ]
