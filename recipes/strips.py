"""One typical step of each kind as a chart for the page: each side's modules, kernels and gaps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.catalogue import cause_name
from msprof_cli.profile.model import Profile
from msprof_cli.profile.spans import RankSpans, StepPair, align, spans_of, typical_pairs
from msprof_cli.report.blocks import Block, Column, Strips, Text
from msprof_cli.trace.kernels.names import short_name
from msprof_cli.words import duration, numbered

# A page has room for this many strips, ranks in a strip, and levels of modules.
_MOST_KINDS = 3
_MOST_RANKS = 4
_MOST_LEVELS = 10
_STANDING_OUT = ("idle_ns", "exposed_comm_ns", "compute_ns")
_INSTANCE = r"#\d+(?=/|$)"
_NO_KEY = -1


@dataclass(frozen=True)
class ShownSide:
    name: str
    profile: Profile
    keys: Mapping[str, int]
    """By module path. Modules of two sides that have the same key stand for each other."""


def typical_strips(sides: Sequence[ShownSide]) -> list[Block]:
    """A stored baseline has a sentence in place of its strip."""
    if any(side.profile.is_summary for side in sides):
        return []
    pairs = typical_pairs([side.profile for side in sides])[:_MOST_KINDS]
    shown_ranks = [_shown_ranks(side.profile, [pair[place] for pair in pairs]) for place, side in enumerate(sides)]
    blocks: list[Block] = []
    for pair in pairs:
        spans = [_spans(side.profile, ranks, step) for side, ranks, step in zip(sides, shown_ranks, pair, strict=True)]
        if any(spans):
            blocks.append(_chart(sides, align(spans, [pair])[0], pair))
    for side in sides:
        if side.profile.baseline_version:
            cause = "it is a stored report, which keeps no single kernels"
            blocks.append(Text(f"The {side.name}'s typical step is not drawn: {cause}.", "muted"))
    return blocks


def _spans(profile: Profile, ranks: Sequence[int], step: int | None) -> RankSpans:
    kept = profile.kept_steps
    return {
        rank: spans_of(profile, rank, [step])
        for rank in ranks
        if rank in kept and step in kept[rank].steps["step"].tolist()
    }


def _shown_ranks(profile: Profile, steps: Sequence[int | None]) -> list[int]:
    """Of many ranks, the first and those with the most of each part of the time."""
    timeline = profile.timeline[profile.timeline["step"].isin(steps)]
    times = timeline.groupby("rank")[list(_STANDING_OUT)].sum()
    ranks = times.index if len(times) <= _MOST_RANKS else [times.index[0], *times.idxmax()]
    return sorted(set(map(int, ranks)))


def _chart(sides: Sequence[ShownSide], shown: Sequence[RankSpans], pair: StepPair) -> Strips:
    strips, kernels, kinds, hints = list[pd.DataFrame](), [], [], []
    for side, ranks, step in zip(sides, shown, pair, strict=True):
        if not ranks:
            continue
        first, timeline = ranks[min(ranks)], side.profile.timeline
        wall = duration((first.steps["end"] - first.steps["start"]).sum())
        which = "" if side.profile.ranks["step_source"].iloc[0] == "capture" else f", step {step}"
        heading = f"{side.name.title()}, rank {min(ranks)}{which}: {wall}"
        strips += [rows.assign(strip=heading) for rows in _tracks(side, ranks)]
        kernels.append(_kernels(side, first.work))
        if timeline["kind"].nunique() > 1:
            kinds.append(timeline.loc[timeline["step"] == step, "kind"].iloc[0])
        if len(ranks) < len(side.profile.ranks):
            hints.append(f"The {side.name} shows {numbered('rank', sorted(ranks))} of {len(side.profile.ranks):,}.")
    rows = pd.concat(strips, ignore_index=True).fillna({"level": 0, "key": _NO_KEY})
    columns = [Column("side", "side")] if len(kernels) > 1 else []
    columns += [Column("module", "module"), Column("op", "op"), Column("kernel", "kernel", whole="name")]
    columns += [Column("calls", "calls"), Column("total_ns", "time")]
    title = "One typical step" + (f" ({' and '.join(dict.fromkeys(kinds))})" if kinds else "")
    details = pd.concat(kernels).sort_values("total_ns", ascending=False, ignore_index=True)
    return Strips(title, rows, details, columns, " ".join(hints))


def _tracks(side: ShownSide, ranks: RankSpans) -> Iterator[pd.DataFrame]:
    """The first rank has modules and kernels. Each has its communication and its gaps."""

    def track(rows: pd.DataFrame, label: str, **columns: Any) -> pd.DataFrame:
        return rows[["start", "end"]].assign(track=label, **columns)

    first = ranks[min(ranks)]
    modules, work = first.modules[first.modules["depth"] < _MOST_LEVELS], first.work[first.work["kind"] != "comm"]
    names = modules["name"] + np.where(modules["phase"] == "backward", " (bwd)", "")
    yield track(modules, "modules", level=modules["depth"], name=names, tone="module", key=_keys(side, modules))
    yield track(work, "kernels", name=work["name"].map(short_name), tone=work["kind"])
    for rank, spans in sorted(ranks.items()):
        which = f", rank {rank}" if len(ranks) > 1 else ""
        calls = spans.work[spans.work["kind"] == "comm"]
        yield track(calls, f"comm{which}", name=calls["name"].map(short_name), tone="comm")
        yield track(spans.gaps, f"idle{which}", name=spans.gaps["cause"].map(cause_name), tone="idle")


def _keys(side: ShownSide, rows: pd.DataFrame) -> "pd.Series[int]":
    """Spans number a module's instances, which the report may have folded. Each phase has its own key."""
    paths = rows["path"].astype("string")
    modules = paths.map(side.keys).fillna(paths.str.replace(_INSTANCE, "", regex=True).map(side.keys))
    return (2 * modules.astype(float) + (rows["phase"] == "backward")).fillna(_NO_KEY).astype(int)


def _kernels(side: ShownSide, work: pd.DataFrame) -> pd.DataFrame:
    paths = work["path"].astype("string")
    if side.profile.depth:
        paths = paths.str.split("/").str[: side.profile.depth].str.join("/").astype("string")
    rows = work.assign(
        key=_keys(side, work.assign(path=paths)),
        module=paths.str.replace(_INSTANCE, "", regex=True).str.rsplit("/", n=1).str[-1],
        ns=work["end"] - work["start"],
    )
    grouped = rows.groupby(["key", "module", "op", "name"], as_index=False, dropna=False, observed=True)
    rows = grouped.agg(calls=("ns", "size"), total_ns=("ns", "sum"))
    return rows.assign(side=side.name, kernel=rows["name"].map(short_name))
