"""The kinds of finding, and telling root causes from their consequences."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from msprof_cli.findings import Finding

from .job import Array, Job
from .pairing import Exchanges
from .wording import innermost

SEQUENCE_KINDS = ("skipped_call", "extra_call", "call_order", "op_mismatch", "group_mismatch", "peer_mismatch")
ARGUMENT_KINDS = ("root_mismatch", "reduce_op_mismatch", "dtype_mismatch", "shape_mismatch")
HANG_KINDS = ("dead_rank", "never_joined", "stalled", "missing_rank", "deadlock", "hang")
VALUE_KINDS = ("overflow", "divergence", "payload_mismatch")
# Among findings at one exchange, the earlier kind here is the cause.
_PRECEDENCE = (*SEQUENCE_KINDS, *ARGUMENT_KINDS, *HANG_KINDS, *VALUE_KINDS)
MOST_CANDIDATES = 64
UNDECIDED = "The dumps cannot tell which side is wrong."


def located(finding: Finding, job: Job, row: int, *others: int) -> Finding:
    """At a call. It also shows at the `others`."""
    path, site = job.text("module", row), innermost(job.text("site", row))
    return replace(
        finding, step=job.step_of(row), call=job.text("name", row), path=path, site=site, rows=[row, *others]
    )


def root_causes(exchanges: Exchanges, candidates: Sequence[Finding]) -> list[Finding]:
    """The findings that no other explains, the earliest first, with the rest folded under them."""
    if len(candidates) < 2:
        return list(candidates)
    later = _downstream(exchanges, candidates)
    order = sorted(
        range(len(candidates)),
        key=lambda n: (
            candidates[n].step or 0,
            -int(later[n].sum()),
            not candidates[n].certain,
            _PRECEDENCE.index(candidates[n].kind),
        ),
    )
    roots: list[int] = []
    for n in _hangs_last(candidates, order):
        finding = candidates[n]
        follows = [root for root in roots if later[root][exchanges.of_row[list(finding.rows)]].any()]
        cause = next((root for root in roots if _explains(candidates[root], finding, root in follows)), None)
        if cause is None:
            roots.append(n)
        else:
            candidates[cause].consequences.append(finding.message)
    return [candidates[n] for n in roots]


def _hangs_last(candidates: Sequence[Finding], order: list[int]) -> list[int]:
    """A hang whose culprit is in doubt yields to every mismatch in its step that names one."""
    doubtful = [n for n in order if candidates[n].kind in HANG_KINDS and not candidates[n].certain]
    for n in doubtful:
        sure = [m for m in order if candidates[m].certain and candidates[m].step == candidates[n].step]
        sure = [m for m in sure if candidates[m].kind not in VALUE_KINDS]
        if sure and order.index(sure[-1]) > order.index(n):
            order.remove(n)
            order.insert(order.index(sure[-1]) + 1, n)
    return order


def _explains(cause: Finding, effect: Finding, follows: bool) -> bool:
    same_ranks = bool(effect.ranks) and set(cause.ranks) <= set(effect.ranks)
    if cause.kind in VALUE_KINDS:
        return effect.kind in VALUE_KINDS and (follows or not effect.rows or same_ranks)
    if effect.kind in VALUE_KINDS:
        return follows or same_ranks
    if cause.kind in HANG_KINDS:
        return effect.kind not in HANG_KINDS and follows
    if cause.kind in SEQUENCE_KINDS:
        return same_ranks or (follows and (cause.step == effect.step or effect.kind in HANG_KINDS))
    stops = effect.kind in HANG_KINDS and effect.kind != "dead_rank"
    return (same_ranks and cause.kind == effect.kind) or (stops and follows and cause.step == effect.step)


def _downstream(exchanges: Exchanges, candidates: Sequence[Finding]) -> list[Array]:
    """For each finding, the exchanges that come after it on some rank or chain of ranks, its own included."""
    from scipy.sparse import csr_matrix
    from scipy.sparse.csgraph import breadth_first_order

    count, ranks, nodes = len(exchanges.size), exchanges.job["rank"], exchanges.of_row
    same_rank = ranks[1:] == ranks[:-1]
    edges = (nodes[:-1][same_rank], nodes[1:][same_rank])
    graph = csr_matrix((np.ones(len(edges[0])), edges), shape=(count + 1, count + 1))
    reached = []
    for finding in candidates:
        seen = np.zeros(count + 1, bool)
        for node in nodes[list(finding.rows)][:MOST_CANDIDATES]:
            if not seen[node]:
                seen[breadth_first_order(graph, node, return_predecessors=False)] = True
        reached.append(seen)
    return reached
