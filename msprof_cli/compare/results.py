"""A comparison as a report states it: the summary, the tables, and what to know before trusting them."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from msgspec import structs

from msprof_cli.catalogue import phrase
from msprof_cli.compare.alignment import WHOLE_CAPTURE
from msprof_cli.compare.comparison import Comparison
from msprof_cli.compare.kinds import kind_notices, kind_rows
from msprof_cli.compare.sides import difference, most_different_first, next_to, of_both, ratio, with_difference
from msprof_cli.compare.work import other_type
from msprof_cli.notices import Notice, notice
from msprof_cli.profile.batches import BATCH_KEYS, batch_rows
from msprof_cli.profile.coverage import notices_about
from msprof_cli.profile.model import Selection
from msprof_cli.profile.tables import WAITING, purpose_rows, timeline_table
from msprof_cli.readers.registry import format_named
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.trace.marks import DECODE
from msprof_cli.trace.modules import MARKS
from msprof_cli.trace.tree import ROOT

# With less of the modules' time matched, the kernel categories are the better guide.
_WELL_MATCHED = 0.8
# More pairs of ranks would not fit on a line or two.
_MOST_PAIRS = 8
_EXPERTS = "(?i)moe|expert"
_EXPERT_EXCHANGE = "(?i)MoeDistribute|dispatch_?ffn_?combine|deep_ep::"
_COMMUNICATION = ("gradient communication", "other communication", WAITING)


def summarise(comparison: Comparison) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    for prefix in ("", "wall_"):
        before, after = comparison.mean_of_both(f"{prefix}ns")
        summary[f"baseline_{prefix}ns"] = before
        summary[f"candidate_{prefix}ns"] = after
        summary[f"{prefix}diff_ns"] = after - before
        summary[f"{prefix}ratio"] = after / before if before else None
    summary["comparable"] = comparison.other_work is None
    summary["other_work"] = comparison.other_work and str(comparison.other_work)
    summary["matched_share"] = comparison.matched_share
    summary["basis"] = comparison.basis.kind
    summary["ranks"] = len(comparison.ranks)
    summary |= comparison.parts
    summary |= {f"{side.name}_chip": side.roofline.name if side.roofline else None for side in comparison.sides}
    summary["structure"] = comparison.baseline.profile.structure
    summary |= {name: comparison.means[name] for name in of_both("host_bound_ns", "host_wait_ns", "peer_wait_ns")}
    for side in comparison.sides:
        for name in ("steps_used", "steps_not_chosen", "steps_empty"):
            summary[f"{side.name}_{name}"] = sorted({step for steps in side.captured.ranks[name] for step in steps})
        summary[f"{side.name}_missing_ranks"] = side.profile.missing_ranks
    summary["simulated"] = any(profile.ranks["simulated"].any() for profile in comparison.profiles)
    return summary


def tabulate(comparison: Comparison) -> dict[str, pd.DataFrame]:
    """The tables that `calibrate` declares, each with at least the declared columns."""
    kinds = kind_rows(comparison.sides)
    timelines = [timeline_table(side.captured).assign(side=side.name) for side in comparison.sides]
    tables = {
        name: _with_places(getattr(comparison, name), comparison)
        for name in ("modules", "categories", "ops", "kernels", "shapes", "ranks")
    }
    return tables | {
        "causes": comparison.causes,
        "idle": comparison.idle,
        "kinds": kinds if comparison.is_by_step else kinds.head(0),
        "batches": _batch_rows(comparison),
        "shares": _share_rows(comparison),
        "timeline": pd.concat(timelines, ignore_index=True),
        "no_module": no_module_rows(comparison),
    }


def _batch_rows(comparison: Comparison) -> pd.DataFrame:
    tables = [batch_rows(side.captured).rename(columns={"device_ns": "ns"}) for side in comparison.sides]
    rows = next_to([table.astype({"kind": object}) for table in tables], BATCH_KEYS)
    rows[of_both("steps")] = rows[of_both("steps")].fillna(0)
    size = rows["tokens"].where(rows["kind"] != DECODE, rows["requests"].fillna(rows["tokens"])).astype(float)
    for prefix in ("", "wall_"):
        times = rows[of_both(f"{prefix}ns")].astype(float)
        for _, alike in times[size.notna()].groupby(rows["kind"]):
            at_sizes = alike.groupby(size).mean().interpolate("index", limit_area="inside")
            times.loc[alike.index] = alike.fillna(at_sizes.reindex(size[alike.index].tolist()).set_axis(alike.index))
        rows[f"{prefix}ratio"] = ratio(times, f"{prefix}ns").where(rows["kind"].isin(comparison.paired_kinds))
    return rows


def _share_rows(comparison: Comparison) -> pd.DataFrame:
    times = comparison.categories.groupby("category")[of_both("ns")].sum()
    shares = (times / times.sum().replace(0, 1)).set_axis(of_both("share"), axis=1).reset_index()
    shares["diff_share"] = difference(shares, "share")
    return shares.sort_values("diff_share", key=abs, ascending=False, kind="stable", ignore_index=True)


def _with_places(rows: pd.DataFrame, comparison: Comparison) -> pd.DataFrame:
    """Add the baseline's rank for a `rank`, and each side's path for a `node`."""
    if "rank" in rows:
        rows = rows.assign(baseline_rank=rows["rank"].map(comparison.baseline.ranks))
    if "node" in rows:
        for side in SIDE_NAMES:
            paths = pd.Series(comparison.nodes[f"{side}_path"].to_numpy()[rows["node"]], rows.index)
            if "match" in rows:
                paths = paths.where(rows[f"{side}_self_ns"].notna())
            rows = rows.assign(**{f"{side}_path": paths})
    return rows


def no_module_rows(comparison: Comparison) -> pd.DataFrame:
    """The device time outside modules, by its purpose."""
    tables = []
    for side in comparison.sides:
        rows = purpose_rows(side.details)
        if not comparison.compares_waits:
            rows = rows.replace({"purpose": dict.fromkeys(_COMMUNICATION, "communication and waiting")})
        means = side.mean_over_ranks(rows, ["purpose"], ["total_ns"])
        tables.append(means.astype({"purpose": object}).rename(columns={"total_ns": "ns"}))
    rows = most_different_first(with_difference(next_to(tables, ["purpose"])))
    return rows.head(0) if any(profile.baseline_version == 1 for profile in comparison.profiles) else rows


def caveats(comparison: Comparison, selections: Sequence[Selection]) -> Iterator[Notice]:
    for side, selection in zip(comparison.sides, selections, strict=True):
        for warning in notices_about(side.captured, selection.steps):
            yield structs.replace(warning, side=side.name)
    inputs = [{path.resolve() for path in profile.inputs} for profile in comparison.profiles]
    if inputs[0] == inputs[1] and selections[0] == selections[1]:
        yield notice("same_capture")
    if {*comparison.baseline.profile.ranks["rank"]} != {*comparison.candidate.ranks}:
        yield notice("different_ranks", pairs=describe_pairs(comparison))
    if comparison.has_summary:
        return
    yield from _one_sided_records(comparison)
    yield from _other_expert_layout(comparison)
    for name, kinds in zip(SIDE_NAMES, comparison.kinds_short_of_wall, strict=True):
        if kinds:
            yield notice(f"short_{name}_wall", kinds=sorted(kinds))
    if comparison.basis == WHOLE_CAPTURE:
        yield notice("whole_capture")
    if comparison.is_by_step and selections[0].kind == selections[1].kind:
        yield from kind_notices(comparison.sides, any_pair=bool(comparison.paired_kinds))
    if types := other_type(comparison.sides):
        yield notice("other_type", before=types[0], after=types[1])
    if comparison.less_work and comparison.speaks_of_speed:
        yield comparison.less_work
    yield from _module_caveats(comparison)


def _one_sided_records(comparison: Comparison) -> Iterator[Notice]:
    for side, other in (comparison.sides, comparison.sides[::-1]):
        copies_ns = comparison.means[f"{other.name}_exposed_copy_ns"]
        formats = map(format_named, side.profile.ranks["format"].unique())
        if copies_ns and all(known and not known.has_copies for known in formats):
            yield notice("no_copies", lacking=side.name, other=other.name, ns=copies_ns, unit=comparison.basis.unit)
        if other is comparison.side_hiding_waits:
            yield notice("waits_on_one_side", knowing=side.name, other=other.name)


def _other_expert_layout(comparison: Comparison) -> Iterator[Notice]:
    """Both sides have experts, and only one sends tokens to those of other ranks."""
    exchanges = []
    for side in comparison.sides:
        rows = side.details
        paths = comparison.nodes["path"].to_numpy()[rows["node"]]
        in_experts = pd.Series(paths, rows.index).astype(str).str.contains(_EXPERTS)
        if not in_experts.any() and not (rows["category"] == "moe routing").any():
            return
        is_all_to_all = (rows["collective"] == "all_to_all") & in_experts
        exchanges.append(bool((is_all_to_all | rows["kernel"].str.contains(_EXPERT_EXCHANGE)).any()))
    if exchanges[0] != exchanges[1]:
        yield notice("other_expert_layout", side=SIDE_NAMES[exchanges[1]])


def _module_caveats(comparison: Comparison) -> Iterator[Notice]:
    share = comparison.matched_share or 0
    if share < _WELL_MATCHED and all(profile.tree.children[ROOT] for profile in comparison.profiles):
        yield notice("poorly_matched" if comparison.baseline.profile.structure == MARKS else "other_parts", share=share)
    deepest = max(max(profile.tree.depths) for profile in comparison.profiles)
    for side in comparison.sides:
        depth = max(side.profile.tree.depths)
        if side.profile.marks is None and side.profile.tree.children[ROOT] and depth < deepest:
            yield structs.replace(notice("stored_depth_unknown", depth=depth + 1), side=side.name)


def describe_pairs(comparison: Comparison) -> str:
    """Which of the baseline's ranks stand for which of the candidate's."""
    partners, clauses = comparison.baseline.ranks, []
    same = partners[partners == partners.index]
    if len(same):
        clauses.append(phrase("rank_pairs.by_number", ranks=same))
    others = partners.drop(same.index)
    groups = list(others.groupby(others).groups.items())
    clauses += [phrase("rank_pairs.against", baseline=rank, ranks=ranks) for rank, ranks in groups[:_MOST_PAIRS]]
    if len(groups) > _MOST_PAIRS:
        clauses.append(phrase("rank_pairs.more", count=len(groups) - _MOST_PAIRS))
    unused = {*comparison.baseline.profile.ranks["rank"]} - {*partners}
    if unused:
        clauses.append(phrase("rank_pairs.left_out", ranks=unused))
    return str(phrase("rank_pairs.says", clauses=clauses))
