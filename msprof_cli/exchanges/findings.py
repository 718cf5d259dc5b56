"""Making findings about calls, and telling root causes from their consequences."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from msprof_cli.arrays import Array
from msprof_cli.catalogue import Phrase, phrase, read_chapter
from msprof_cli.exchanges.job import Job
from msprof_cli.exchanges.pairing import Exchanges
from msprof_cli.findings import Finding
from msprof_cli.trace.calls import NONE

KINDS: dict[str, dict[str, Any]] = {
    name: entry for name, entry in read_chapter("exchanges").items() if "family" in entry
}
_SEQUENCE_KINDS = {kind for kind in KINDS if KINDS[kind]["family"] == "sequence"}
_VALUE_KINDS = {kind for kind in KINDS if KINDS[kind]["family"] == "value"}
HANG_KINDS = {kind for kind in KINDS if KINDS[kind]["family"] == "hang"}
# Examining a candidate costs a pass over all calls, and one fault can leave thousands, so only the first are examined.
MOST_CANDIDATES = 64
# Nobody mends more late ranks or slow links than this at once, so only the worst are named.
MOST_NAMED = 4


def innermost(site: str | None) -> str | None:
    return site.partition("\n")[0] if site else None


def api_name(job: Job, row: int) -> str:
    api, op = job.text("api", row) or "", job.text("op", row) or ""
    if api == "batch_isend_irecv":
        return f"batched {op}"
    return op if job.family.timed else api


def describe_place(module: str | None, site: str | None) -> Phrase:
    site = innermost(site)
    if site:
        return phrase("call_place.both" if module else "call_place.site", site=site, module=module)
    return phrase("call_place.module" if module else "call_place.unknown", module=module)


def describe_call(job: Job, row: int, *, with_place: bool = True) -> Phrase:
    place = describe_place(job.text("module", row), job.text("site", row)) if with_place else describe_place(None, None)
    figures = {"api": api_name(job, row), "place": place}
    op, peer, sequence = job.text("op", row), int(job["peer"][row]), int(job["sequence"][row])
    if peer >= 0:
        case = op if op in ("send", "recv") else "with_peer"
        return phrase(f"described_call.{case}", peer=peer, **figures)
    if job["group"][row] < 0:
        return phrase("described_call.alone", **figures)
    case = "numbered" if sequence >= 0 and not job.family.timed else "on_group"
    group, role = job.group_of(row).label, job.roles[job["group"][row]] if job.roles else None
    named = phrase("described_call.group_with_role", role=role, group=group) if role else group
    return phrase(f"described_call.{case}", group=named, sequence=sequence, **figures)


def new_finding(name: str, ranks: list[int], /, *, certain: bool = True, **figures: Any) -> Finding:
    """`name` is a kind in the catalogue, followed by its case unless that is the usual one: `hang.all_inside`."""
    kind, _, case = name.partition(".")
    finding = Finding(kind, ranks, case=case or "says", figures=figures, certain=certain)
    if "doubt" in KINDS[kind]:
        finding.doubt = phrase(f"doubts.{KINDS[kind]['doubt']}")
    return finding


def finding_at(job: Job, row: int, name: str, ranks: list[int], /, *, certain: bool = True, **figures: Any) -> Finding:
    """A finding that shows at a call, which is also its figure `call`."""
    figures.setdefault("call", describe_call(job, row))
    finding = new_finding(name, ranks, certain=certain, **figures)
    finding.step = None if job["step"][row] == NONE else int(job["step"][row])
    finding.call, finding.rows = job.text("name", row), [row]
    finding.path, finding.site = job.text("module", row), innermost(job.text("site", row))
    return finding


def root_causes(exchanges: Exchanges, candidates: Sequence[Finding]) -> list[Finding]:
    """The findings that no other explains, the earliest first, with the rest folded under them."""
    if len(candidates) < 2:
        return list(candidates)
    downstream = _downstream(exchanges, candidates)

    def precedence(n: int) -> tuple[int, int, bool, int]:
        finding = candidates[n]
        return finding.step or 0, -int(downstream[n].sum()), not finding.certain, list(KINDS).index(finding.kind)

    roots: list[int] = []
    for n in _doubtful_hangs_last(candidates, sorted(range(len(candidates)), key=precedence)):
        shown_at = exchanges.of_row[list(candidates[n].rows)]
        for root in roots:
            if _explains(candidates[root], candidates[n], follows=bool(downstream[root][shown_at].any())):
                candidates[root].consequences.append(candidates[n].statement)
                break
        else:
            roots.append(n)
    return [candidates[n] for n in roots]


def _doubtful_hangs_last(candidates: Sequence[Finding], order: list[int]) -> list[int]:
    """A hang whose culprit is in doubt yields to every mismatch in its step that names one."""
    doubtful = [n for n in order if candidates[n].kind in HANG_KINDS and not candidates[n].certain]
    sure = [n for n in order if candidates[n].certain and candidates[n].kind not in _VALUE_KINDS]
    for hang in doubtful:
        rivals = [n for n in sure if candidates[n].step == candidates[hang].step]
        if rivals and order.index(rivals[-1]) > order.index(hang):
            order.remove(hang)
            order.insert(order.index(rivals[-1]) + 1, hang)
    return order


def _explains(cause: Finding, effect: Finding, *, follows: bool) -> bool:
    """`follows` says whether the effect shows downstream of the cause."""
    same_ranks = bool(effect.ranks) and set(cause.ranks) <= set(effect.ranks)
    if cause.kind in _VALUE_KINDS:
        return effect.kind in _VALUE_KINDS and (follows or not effect.rows or same_ranks)
    if effect.kind in _VALUE_KINDS:
        return follows or same_ranks
    if cause.kind in HANG_KINDS:
        return effect.kind not in HANG_KINDS and follows
    if cause.kind in _SEQUENCE_KINDS:
        return same_ranks or (follows and (cause.step == effect.step or effect.kind in HANG_KINDS))
    # The cause is a wrong argument, which can hang the job.
    can_result = effect.kind in HANG_KINDS and effect.kind != "dead_rank"
    # Without lines, a skipped call shows only as another argument, and puts the calls after it out of step.
    can_result |= effect.kind in _SEQUENCE_KINDS and cause.site is None
    return (same_ranks and cause.kind == effect.kind) or (can_result and follows and cause.step == effect.step)


def _downstream(exchanges: Exchanges, candidates: Sequence[Finding]) -> list[Array]:
    """For each finding, the exchanges that come after it on some rank or chain of ranks, its own included."""
    from scipy.sparse import csr_matrix
    from scipy.sparse.csgraph import breadth_first_order

    count, ranks, of_row = len(exchanges.size), exchanges.job["rank"], exchanges.of_row
    same_rank = ranks[1:] == ranks[:-1]
    edges = (of_row[:-1][same_rank], of_row[1:][same_rank])
    graph = csr_matrix((np.ones(len(edges[0])), edges), shape=(count + 1, count + 1))
    reached = [np.zeros(count + 1, bool) for _ in candidates]
    for finding, seen in zip(candidates, reached, strict=True):
        for exchange in of_row[list(finding.rows)][:MOST_CANDIDATES]:
            if not seen[exchange]:
                seen[breadth_first_order(graph, exchange, return_predecessors=False)] = True
    return reached
