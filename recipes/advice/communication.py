"""Rules on exposed communication. They share it out: first the waiting, then the rest by the calls' kinds."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from msprof_cli.findings import Finding
from msprof_cli.report.formatting import duration, percent
from msprof_cli.trace.calls import P2P_OPS
from msprof_cli.trace.categories import collective_of
from msprof_cli.trace.tree import NO_MODULE_ID

from ..stages import imbalance
from .kernels import brief, heaviest_names, optimizer_module
from .profile import StepProfile, rule
from .wording import advice_for, finding

_SMALL_CALL_NS = 50_000
_MANY_CALLS = 20
_LITTLE_OVERLAP = 0.1
_OF_GRADIENTS = ("all_reduce", "reduce_scatter", "all_gather")


@rule
def _exposed(profile: StepProfile) -> Iterator[Finding]:
    rows, wall = profile.details[profile.details["kind"] == "comm"], profile.wall
    if not wall["exposed_comm_ns"] or rows.empty:
        return
    rows = rows.assign(name=[collective_of(kernel) or brief(kernel) for kernel in rows["kernel"]])
    is_staged = bool(profile.summary.ranks["stage"].notna().any())
    is_p2p = rows["name"].isin(P2P_OPS) & is_staged & ~rows["op"].astype(str).str.contains("all_?to_?all", case=False)
    between = float(
        (profile.weights.wall(profile.summary.timeline, ["stage_wait_ns"])["stage_wait_ns"] * profile.rank_share).sum()
    )
    waits = _waits(profile, rows[~is_p2p])
    rows = rows.assign(what=rows["name"], wait_ns=waits.reindex(rows.index, fill_value=0))
    left = wall["exposed_comm_ns"] - wall["peer_wait_ns"]
    if wall["peer_wait_ns"] and waits.sum():
        waiting = rows.assign(cost_ns=rows["wait_ns"] * (wall["peer_wait_ns"] - between) / waits.sum())[
            rows["wait_ns"] > 0
        ]
        split = f"Of {duration(wall['exposed_comm_ns'])} of exposed communication, the rest is {duration(left)}."
        found = finding("peer_wait", waiting, split, names=heaviest_names(waiting))
        yield replace(found, ranks=profile.ranks_with(profile.wall_by_rank["peer_wait_ns"]))

    transfer = (rows["total_ns"] - rows["wait_ns"]).clip(lower=0)
    if not transfer.sum():
        return
    rows = rows.assign(cost_ns=transfer * left / transfer.sum())
    rows["cost_ns"] += between * transfer * is_p2p / (transfer[is_p2p].sum() or 1)
    hidden = max(1 - left / transfer.sum(), 0)
    is_small = ~is_p2p & (transfer < _SMALL_CALL_NS * rows["calls"])
    # Those that backward itself starts, as DDP's are, have been overlapped as far as they can be.
    is_late = (rows["phase"] == "forward") & rows["module"].isin([NO_MODULE_ID, optimizer_module(profile)])
    is_training = (profile.details["phase"] == "backward").any()
    knows_waits = profile.summary.ranks["waited_ns"].any() or _has_all_ranks(profile)
    claims = {
        "pipeline_bubble": is_p2p,
        "small_messages": is_small & (rows["calls"][is_small].sum() >= _MANY_CALLS),
        "lost_overlap": rows["name"].isin(_OF_GRADIENTS) & is_late & bool(is_training and hidden < _LITTLE_OVERLAP),
        "exposed_transfer": pd.Series(True, rows.index),
    }
    evidence = [f"Compute hides {percent(hidden)} of the communication."]
    if not knows_waits:
        evidence.append("Some of this may be waiting for ranks that were not captured.")
    is_free = pd.Series(True, rows.index)
    for kind, fits in claims.items():
        own = rows[fits & is_free]
        is_free &= ~fits
        if len(own):
            about = filter(None, [imbalance(profile.summary)]) if kind == "pipeline_bubble" else evidence
            found = finding(kind, own, *about, names=heaviest_names(own), calls=f"{own['calls'].sum():.0f}")
            yield (
                found
                if knows_waits or kind != "exposed_transfer"
                else replace(found, advice=advice_for("unsplit", profile))
            )


def _waits(profile: StepProfile, rows: pd.DataFrame) -> "pd.Series[float]":
    """Waits are known for each module, and are shared among its calls by their time."""
    keys = ["rank", "module", "phase"]
    steps = profile.per_step(profile.summary.module_steps, ["peer_wait_ns"])
    of_module = rows.join(steps.groupby(keys)["peer_wait_ns"].sum(), on=keys)["peer_wait_ns"].fillna(0)
    return (of_module * rows["total_ns"] / rows.groupby(keys)["total_ns"].transform("sum")).fillna(0)


def _has_all_ranks(profile: StepProfile) -> bool:
    ranks = profile.summary.ranks
    return bool(
        len(ranks) >= max(ranks["world_size"].max(), 2) and (ranks["world_size"].any() or ranks["simulated"].all())
    )
