"""Rules on exposed communication. They share it out: first the waiting, then the rest by the calls' kinds."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from msprof_cli.findings import Finding
from msprof_cli.profile.mean_step import MeanStep
from msprof_cli.profile.peers import knows_waits
from msprof_cli.profile.stages import imbalance
from msprof_cli.rules.kernels import brief, heaviest_names, optimizer_module
from msprof_cli.rules.wording import advice_for, finding, rule
from msprof_cli.trace.calls import P2P_OPS
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.tree import NO_MODULE_ID
from msprof_cli.words import duration, percent

_SMALL_CALL_NS = 50_000
_MANY_CALLS = 20
_LITTLE_OVERLAP = 0.1
_OF_GRADIENTS = ("all_reduce", "reduce_scatter", "all_gather")


@rule
def _waiting(profile: MeanStep) -> Iterator[Finding]:
    """Waiting for another stage is the pipeline's bubble."""
    rows, wall = _calls(profile), profile.wall
    rows = rows[rows["peer_wait_ns"] > 0]
    if len(rows) and (cost := wall["peer_wait_ns"] - wall["stage_wait_ns"]):
        rows = rows.assign(cost_ns=cost * rows["peer_wait_ns"] / rows["peer_wait_ns"].sum())
        rest = duration(wall["exposed_comm_ns"] - cost)
        split = f"Of {duration(wall['exposed_comm_ns'])} of exposed communication, the rest is {rest}."
        found = finding("peer_wait", rows, split, names=heaviest_names(rows))
        yield replace(found, ranks=profile.ranks_with(profile.wall_by_rank["peer_wait_ns"]))


@rule
def _transfer(profile: MeanStep) -> Iterator[Finding]:
    rows, wall = _calls(profile), profile.wall
    transfer = (rows["total_ns"] - rows["peer_wait_ns"]).clip(lower=0)
    if not wall["exposed_comm_ns"] or not transfer.sum():
        return
    exposed_share = (wall["exposed_comm_ns"] - wall["peer_wait_ns"]) / transfer.sum()
    messages = transfer * _is_between_stages(profile, rows)
    rows = rows.assign(cost_ns=transfer * exposed_share + wall["stage_wait_ns"] * messages / (messages.sum() or 1))
    hidden = max(1 - exposed_share, 0)
    is_small = transfer < _SMALL_CALL_NS * rows["calls"]
    claims = {
        "pipeline_bubble": messages > 0,
        "small_messages": is_small & (rows["calls"][is_small].sum() >= _MANY_CALLS),
        "lost_overlap": _follows_backward(profile, rows) & (hidden < _LITTLE_OVERLAP),
        "exposed_transfer": pd.Series(True, rows.index),
    }
    evidence, is_split = [f"Compute hides {percent(hidden)} of the communication."], knows_waits(profile.profile)
    evidence += ["Some of this may be waiting for ranks that were not captured."] * (not is_split)
    is_free = pd.Series(True, rows.index)
    for kind, fits in claims.items():
        own = rows[fits & is_free]
        is_free &= ~fits
        if len(own):
            about = filter(None, [imbalance(profile.profile)]) if kind == "pipeline_bubble" else evidence
            found = finding(kind, own, *about, names=heaviest_names(own), calls=f"{own['calls'].sum():.0f}")
            if kind == "exposed_transfer" and not is_split:
                found.advice = advice_for("unsplit", profile)
            yield found


def _calls(profile: MeanStep) -> pd.DataFrame:
    rows = profile.details[profile.details["kind"] == "comm"]
    name = pd.Series([look_up(kernel).collective or brief(kernel) for kernel in rows["kernel"]], rows.index, object)
    return rows.assign(name=name, what=name)


def _is_between_stages(profile: MeanStep, rows: pd.DataFrame) -> "pd.Series[bool]":
    is_exchange = rows["op"].astype(str).str.contains("all_?to_?all", case=False)
    # NCCL's joint kernel may be an all-to-all that no op names, unless the job is known to have stages.
    is_plain = bool(profile.vendor == "ascend" or profile.profile.ranks["stage"].notna().any())
    is_sure = (rows["name"] != "send_recv") | is_plain
    return rows["name"].isin(P2P_OPS) & ~is_exchange & is_sure


def _follows_backward(profile: MeanStep, rows: pd.DataFrame) -> "pd.Series[bool]":
    """Calls that backward itself starts, as DDP's are, have been overlapped as far as they can be."""
    is_outside = (rows["phase"] == "forward") & rows["module"].isin([NO_MODULE_ID, optimizer_module(profile)])
    return rows["name"].isin(_OF_GRADIENTS) & is_outside & bool((profile.details["phase"] == "backward").any())
