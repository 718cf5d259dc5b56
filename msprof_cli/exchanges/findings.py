"""The kinds of finding, and telling root causes from their consequences."""

import tomllib
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files

import numpy as np

from msprof_cli.exchanges.job import Array, Job
from msprof_cli.exchanges.pairing import Exchanges
from msprof_cli.exchanges.wording import call_text, innermost, ranks_text, sentence
from msprof_cli.findings import Finding
from msprof_cli.trace.calls import NONE

_WORDS = tomllib.loads(files(__package__).joinpath("findings.toml").read_text("utf-8"))
KINDS: dict[str, dict[str, str]] = _WORDS["kinds"]
NOTES: dict[str, str] = _WORDS["notes"]
SEQUENCE_KINDS, HANG_KINDS, VALUE_KINDS = (
    [kind for kind in KINDS if KINDS[kind]["family"] == family] for family in ("sequence", "hang", "value")
)
MOST_CANDIDATES = 64


def finding_of(case: str, ranks: list[int], /, *, certain: bool = True, **words: object) -> Finding:
    """One of the cases in findings.toml, with `words` filled into its sentences."""
    entry = _WORDS["cases"][case]
    message = sentence(entry["message"].format(ranks=ranks_text(ranks), **words))
    evidence = [text.format(**words) for text in entry.get("evidence", ())]
    return Finding(entry["kind"], ranks, message, evidence=evidence, certain=certain, doubt=entry.get("doubt", ""))


def finding_at(job: Job, row: int, case: str, ranks: list[int], /, *, certain: bool = True, **words: object) -> Finding:
    """A finding that shows at a call."""
    words.setdefault("call", call_text(job, row))
    finding = finding_of(case, ranks, certain=certain, **words)
    step = None if job["step"][row] == NONE else int(job["step"][row])
    site = innermost(job.text("site", row))
    return replace(finding, step=step, call=job.text("name", row), path=job.text("module", row), site=site, rows=[row])


def root_causes(exchanges: Exchanges, candidates: Sequence[Finding]) -> list[Finding]:
    """The findings that no other explains, the earliest first, with the rest folded under them."""
    if len(candidates) < 2:
        return list(candidates)
    later = _downstream(exchanges, candidates)

    def precedence(n: int) -> tuple[int, int, bool, int]:
        finding = candidates[n]
        return finding.step or 0, -int(later[n].sum()), not finding.certain, list(KINDS).index(finding.kind)

    roots: list[int] = []
    for n in _hangs_last(candidates, sorted(range(len(candidates)), key=precedence)):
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
    # Without lines, a skipped call shows only as another argument, and puts the calls after it out of step.
    stops |= effect.kind in SEQUENCE_KINDS and cause.site is None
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
