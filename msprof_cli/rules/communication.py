"""Rules on exposed communication. They share it out: first the waiting, then the rest by the calls' kinds."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from msprof_cli.catalogue import phrase
from msprof_cli.findings import Cure, Finding
from msprof_cli.profile.peers import knows_waits
from msprof_cli.profile.stages import imbalance
from msprof_cli.profile.weights import MeanStep
from msprof_cli.rules.kernels import brief_name, heaviest_names, optimizer_module, share_out
from msprof_cli.rules.wording import advice_for, cure_of_work, finding_at
from msprof_cli.trace.calls import P2P_OPS
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.tree import NO_MODULE_ID

# A shorter call is mostly latency, and it takes this many in a step for joining them to pay.
_SMALL_CALL_NS = 50_000
_MANY_CALLS = 20
# Where compute hides less of the communication, nothing was set up to overlap it.
_LITTLE_OVERLAP = 0.1
_OF_GRADIENTS = ("all_reduce", "reduce_scatter", "all_gather")


def find_waiting(step: MeanStep) -> Iterator[Finding]:
    """Waiting for another stage is left out, since it is the pipeline's bubble."""
    rows, exposed_ns = _calls(step), step.wall["exposed_comm_ns"]
    rows = rows[rows["peer_wait_ns"] > 0]
    cost_ns = step.wall["peer_wait_ns"] - step.wall["stage_wait_ns"]
    if len(rows) and cost_ns:
        rows = rows.assign(cost_ns=cost_ns * rows["peer_wait_ns"] / rows["peer_wait_ns"].sum())
        rest = phrase("peer_wait.rest", exposed_ns=exposed_ns, rest_ns=exposed_ns - cost_ns)
        finding = finding_at("peer_wait", rows, Cure(["peer_wait"]), rest, names=heaviest_names(rows))
        if len(step.profile.ranks) < max(step.profile.ranks["world_size"].max(), 2):
            finding.advice = str(phrase("peer_wait.uncaptured"))
        yield replace(finding, ranks=step.ranks_with(step.wall_by_rank["peer_wait_ns"]), is_bound=True)


def find_exposed_transfer(step: MeanStep) -> Iterator[Finding]:
    rows, wall = _calls(step), step.wall
    transfer = (rows["total_ns"] - rows["peer_wait_ns"]).clip(lower=0)
    if not wall["exposed_comm_ns"] or not transfer.sum():
        return
    exposed_share = (wall["exposed_comm_ns"] - wall["peer_wait_ns"]) / transfer.sum()
    messages = transfer.where(_is_between_stages(step, rows), 0)
    rows = rows.assign(cost_ns=transfer * exposed_share + wall["stage_wait_ns"] * messages / (messages.sum() or 1))
    hidden_share = max(1 - exposed_share, 0)
    is_small = transfer < _SMALL_CALL_NS * rows["calls"]
    claims = {
        "pipeline_bubble": messages > 0,
        "small_messages": is_small & (rows["calls"][is_small].sum() >= _MANY_CALLS),
        "lost_overlap": _follows_backward(step, rows) & (hidden_share < _LITTLE_OVERLAP),
        "exposed_transfer": pd.Series(True, rows.index),
    }
    for kind, claimed in share_out(rows, claims):
        # A bubble's cure is another schedule, which cannot be replayed.
        cure = None if kind == "pipeline_bubble" else cure_of_work(kind, claimed.drop(columns="cost_ns"), "transfer")
        finding = finding_at(kind, claimed, cure, names=heaviest_names(claimed), calls=float(claimed["calls"].sum()))
        if kind == "pipeline_bubble":
            finding.evidence.append(phrase("pipeline_bubble.not_replayed"))
            uneven = imbalance(step.profile, step.weights)
            if uneven:
                finding.evidence.append(phrase("pipeline_bubble.uneven", imbalance=uneven))
        else:
            finding.evidence.append(phrase("exposed_transfer.hidden", share=hidden_share))
            if not knows_waits(step.profile):
                finding.evidence.append(phrase("unsplit.may_be_waiting"))
                finding.advice = advice_for("unsplit", step) if kind == "exposed_transfer" else None
        yield finding


def _calls(step: MeanStep) -> pd.DataFrame:
    rows = step.details[step.details["kind"] == "comm"]
    # A baseline before version 3 has only the kernels' names.
    by_kernel = [look_up(kernel).collective or brief_name(kernel) for kernel in rows["kernel"]]
    name = rows["collective"].astype(object).where(rows["collective"].notna(), pd.Series(by_kernel, rows.index, object))
    return rows.assign(name=name, what=name)


def _is_between_stages(step: MeanStep, rows: pd.DataFrame) -> "pd.Series[bool]":
    is_exchange = rows["op"].astype(str).str.contains("all_?to_?all", case=False)
    # NCCL's joint kernel may be an all-to-all that no op names, unless the job is known to have stages.
    is_plain = bool(step.vendor == "ascend" or step.profile.ranks["stage"].notna().any())
    is_sure = (rows["name"] != "send_recv") | is_plain
    return rows["name"].isin(P2P_OPS) & ~is_exchange & is_sure


def _follows_backward(step: MeanStep, rows: pd.DataFrame) -> "pd.Series[bool]":
    """Calls that backward itself starts, as DDP's are, have been overlapped as far as they can be."""
    is_outside = (rows["phase"] == "forward") & rows["module"].isin([NO_MODULE_ID, optimizer_module(step)])
    # Where gradients are scattered, an all-reduce is of something else: tied embeddings, a norm or the loss.
    is_scattered = bool((is_outside & (rows["name"] == "reduce_scatter")).any())
    is_outside &= (rows["name"] != "all_reduce") | (not is_scattered)
    return rows["name"].isin(_OF_GRADIENTS) & is_outside & bool((step.details["phase"] == "backward").any())
