"""One step of each kind as a chart for the page: each side's modules, kernels and gaps."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.arrays import Floats
from msprof_cli.catalogue import cause_name
from msprof_cli.findings import Finding
from msprof_cli.profile.model import Profile
from msprof_cli.profile.spans import RankSpans, StepPair, align, spans_of, typical_pairs
from msprof_cli.report.blocks import Block, Column, Strips, Text
from msprof_cli.rules.gains import TOGETHER
from msprof_cli.spelling import short_name
from msprof_cli.words import duration, numbered

from .trees import with_phase

# A page has room for this many strips, ranks in a strip, and levels of modules.
_MOST_KINDS = 3
_MOST_RANKS = 4
_MOST_LEVELS = 10
_STANDING_OUT = ("idle_ns", "exposed_comm_ns", "compute_ns")
_INSTANCE = r"#\d+(?=/|$)"
_NO_KEY = -1
# A stall of less than this share of a step would hardly show in its picture.
_VISIBLE_SHARE = 0.05
_HOW_TO_READ = "A module's bar is filled to the share of it in which the device works. Click one for its kernels."


@dataclass(frozen=True)
class ShownSide:
    name: str
    profile: Profile
    keys: Mapping[str, int]
    """By module path. Modules of two sides that have the same key stand for each other."""


def typical_strips(sides: Sequence[ShownSide], findings: Sequence[Finding] = ()) -> list[Block]:
    """The findings are of the last side. A stored baseline has a sentence in place of its strip."""
    if any(side.profile.is_summary for side in sides):
        return []
    pairs = typical_pairs([side.profile for side in sides])[:_MOST_KINDS]
    titles = ["One typical step"] * len(pairs)
    last = sides[-1].profile
    kept = {step for part in last.kept_steps.values() for step in part.steps["step"].tolist()}
    for place, pair in enumerate(pairs):
        if telling := telling_step(last, findings, pair[-1], kept):
            pairs[place], titles[place] = (*pair[:-1], telling.step), telling.title
    shown_ranks = [_shown_ranks(side.profile, [pair[place] for pair in pairs]) for place, side in enumerate(sides)]
    blocks: list[Block] = []
    for pair, title in zip(pairs, titles, strict=True):
        spans = [_spans(side.profile, ranks, step) for side, ranks, step in zip(sides, shown_ranks, pair, strict=True)]
        if any(spans):
            blocks.append(_chart(sides, align(spans, [pair])[0], pair, title))
    for side in sides:
        if side.profile.baseline_version:
            cause = "it is a stored report, which keeps no single kernels"
            blocks.append(Text(f"The {side.name}'s typical step is not drawn: {cause}.", "muted"))
    return blocks


class TellingStep(NamedTuple):
    step: int
    title: str


def telling_step(
    profile: Profile, findings: Sequence[Finding], typical: int | None, among: Collection[int]
) -> TellingStep | None:
    """A step that has the stall of a leading finding, if the typical step of its kind hardly has it."""
    steady = profile.timeline[profile.timeline["steady"]]
    like = steady["step"][steady["kind"].isin(steady["kind"][steady["step"] == typical])].unique()
    wall_ns = steady["wall_ns"][steady["step"] == typical].sum()
    for finding in findings[:TOGETHER]:
        gaps = profile.gaps[profile.gaps["cause"].isin(finding.cure.causes if finding.cure else ())]
        gaps = gaps[gaps["step"].isin(like)]
        idle_ns = gaps.groupby("step")["idle_ns"].sum().reindex(like, fill_value=0)
        usual_ns = idle_ns.get(typical, 0)
        stalled = idle_ns[idle_ns > 2 * usual_ns + _VISIBLE_SHARE * wall_ns].sort_values()
        drawable = stalled.index[stalled.index.isin(among)]
        if len(drawable) and usual_ns < idle_ns.mean() / 2:
            cause = cause_name(str(gaps.groupby("cause")["idle_ns"].sum().idxmax()))
            title = f"A step that stalls: {cause}, as in {len(stalled):,} of {len(like):,} steps"
            return TellingStep(int(drawable[len(drawable) // 2]), title)
    return None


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


def _chart(sides: Sequence[ShownSide], shown: Sequence[RankSpans], pair: StepPair, title: str) -> Strips:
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
    if kinds:
        title += f" ({' and '.join(dict.fromkeys(kinds))})"
    details = pd.concat(kernels).sort_values("total_ns", ascending=False, ignore_index=True)
    return Strips(title, rows, details, columns, " ".join([_HOW_TO_READ, *hints]))


def _tracks(side: ShownSide, ranks: RankSpans) -> Iterator[pd.DataFrame]:
    """The first rank has modules and kernels. Each has its communication and its gaps."""

    def track(rows: pd.DataFrame, label: str, **columns: Any) -> pd.DataFrame:
        return rows[["start", "end"]].assign(track=label, **columns)

    first = ranks[min(ranks)]
    modules, work = first.modules[first.modules["depth"] < _MOST_LEVELS], first.work[first.work["kind"] != "comm"]
    names = with_phase(modules["name"], modules["phase"])
    idle = _idle_until(first.gaps, modules["end"]) - _idle_until(first.gaps, modules["start"])
    busy = modules["end"] - modules["start"] - idle
    yield track(
        modules, "modules", level=modules["depth"], name=names, tone="module", key=_keys(side, modules), busy=busy
    )
    yield track(work, "kernels", name=work["name"].map(short_name), tone=work["kind"])
    for rank, spans in sorted(ranks.items()):
        which = f", rank {rank}" if len(ranks) > 1 else ""
        calls = spans.work[spans.work["kind"] == "comm"]
        yield track(calls, f"comm{which}", name=calls["name"].map(short_name), tone="comm")
        yield track(spans.gaps, f"idle{which}", name=spans.gaps["cause"].map(cause_name), tone="idle")


def _idle_until(gaps: pd.DataFrame, times: "pd.Series[int]") -> Floats:
    """The idle time since the step's start."""
    gaps = gaps.sort_values("start")
    after = (gaps["end"] - gaps["start"]).cumsum()
    sums = np.column_stack([after - (gaps["end"] - gaps["start"]), after]).ravel()
    return np.interp(times, gaps[["start", "end"]].to_numpy().ravel(), sums) if len(gaps) else np.zeros(len(times))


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
