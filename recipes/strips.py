"""One typical step of each kind as a chart for the page: each side's modules, kernels and gaps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli import limits
from msprof_cli.catalogue import cause_name
from msprof_cli.errors import InputError
from msprof_cli.profile.load import Loading
from msprof_cli.profile.model import Profile, Selection
from msprof_cli.profile.spans import Spans
from msprof_cli.profile.stored import is_stored
from msprof_cli.profile.typical import RankSpans, aligned, paired_steps, read_spans
from msprof_cli.report.blocks import Block, Column, Strips, Text
from msprof_cli.trace.kernels.names import short_name
from msprof_cli.words import duration, numbered

_MOST_KINDS = 3
_MOST_RANKS = 4
_MOST_LEVELS = 10
_STANDING_OUT = ("idle_ns", "exposed_comm_ns", "compute_ns")
_INSTANCE = r"#\d+(?=/|$)"
_NO_KEY = -1


@dataclass(frozen=True)
class Captures:
    """How to read each side again."""

    sides: Sequence[tuple[Path, Selection]]
    loading: Loading
    raised_limits: Mapping[str, int] = field(default_factory=limits.overrides)


@dataclass(frozen=True)
class ShownSide:
    name: str
    profile: Profile
    keys: Mapping[str, int]
    """By module path. Modules of two sides that have the same key stand for each other."""


def typical_strips(captures: Captures, sides: Sequence[ShownSide]) -> list[Block]:
    """A side that cannot be read again has a sentence in place of its strip."""
    pairs = paired_steps([side.profile for side in sides], were_chosen=False)[:_MOST_KINDS]
    read, notes = [], list[Block]()
    for n, side in enumerate(sides):
        steps = frozenset(step for pair in pairs if (step := pair[n]) is not None)
        try:
            read.append(_read(captures, n, side.profile, steps))
        except InputError as error:
            read.append({})
            notes.append(Text(f"The {side.name}'s typical step is not drawn: {error.cause}.", "muted"))
    charts = (_chart(sides, aligned(_of_steps(read, pair), [pair])[0], pair) for pair in pairs)
    return [*filter(None, charts), *notes]


def _read(captures: Captures, side: int, profile: Profile, steps: frozenset[int]) -> RankSpans:
    path, options = captures.sides[side]
    with limits.overridden(captures.raised_limits):
        if is_stored(path):
            raise InputError(path, "it is a stored report, which keeps no single kernels", "Pass the capture itself.")
        ranks = _shown_ranks(profile.timeline[profile.timeline["step"].isin(steps)])
        return read_spans(path, profile, replace(options, ranks=ranks, steps=steps), captures.loading) if ranks else {}


def _shown_ranks(timeline: pd.DataFrame) -> frozenset[int]:
    """Of many ranks, the first and those with the most of each part of the time."""
    times = timeline.groupby("rank")[list(_STANDING_OUT)].sum()
    ranks = times.index if len(times) <= _MOST_RANKS else [times.index[0], *times.idxmax()]
    return frozenset(map(int, ranks))


def _of_steps(read: Sequence[RankSpans], pair: Sequence[int | None]) -> list[RankSpans]:
    return [
        {
            rank: Spans(**{name: rows[rows["step"] == step] for name, rows in vars(spans).items()})
            for rank, spans in side.items()
            if (spans.steps["step"] == step).any()
        }
        for side, step in zip(read, pair, strict=True)
    ]


def _chart(sides: Sequence[ShownSide], read: Sequence[RankSpans], pair: Sequence[int | None]) -> Strips | None:
    strips, kernels, kinds, hints = list[pd.DataFrame](), [], [], []
    for side, ranks, step in zip(sides, read, pair, strict=True):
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
    if not strips:
        return None
    rows = pd.concat(strips, ignore_index=True).fillna({"level": 0, "key": _NO_KEY})
    columns = [Column("side", "side")] * (len(kernels) > 1) + [Column("module", "module"), Column("op", "op")]
    columns += [Column("kernel", "kernel", whole="name"), Column("calls", "calls"), Column("total_ns", "time")]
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
        which, calls = f", rank {rank}" * (len(ranks) > 1), spans.work[spans.work["kind"] == "comm"]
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
