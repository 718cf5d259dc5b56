"""The report's tables."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from msprof_cli.exchanges.analysis import Analysis
from msprof_cli.exchanges.job import Array, Job, first_rows, number_rows
from msprof_cli.exchanges.pairing import CERTAINTIES, Exchanges
from msprof_cli.exchanges.summaries import is_flawed
from msprof_cli.exchanges.wording import innermost
from msprof_cli.findings import Finding
from msprof_cli.readers.legacy.arrays import Names, names, renamed, texts_of
from msprof_cli.schema import declared
from msprof_cli.trace.calls import NONE, RECEIVE, ROOT_RECEIVES, ROOT_SENDS, SEND, SEND_RECEIVE

MOST_PARTNERS = 16
_OVERFLOW_LEVELS = ("none", "medium", "high", "critical")
_TIMES = ["wait_ns", "transfer_ns", "late_ns"]
_STATES = ("finished", "unfinished", "unknown")


def _whole(values: Array, known: Array) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(values.astype(np.int64), ~known)


def findings_table(findings: Sequence[Finding]) -> pd.DataFrame:
    rows = []
    for finding in findings:
        message = finding.message if finding.certain else f"{finding.message} {finding.doubt}".rstrip()
        rows.append(vars(finding) | {"message": message, "module": finding.path, "details": finding.evidence})
    return declared("match", "findings").frame(rows)


def _directions(job: Job) -> Names:
    is_root, has_root = job["root"] == job["rank"], job["root"] >= 0
    outward, inward = job.is_op(*ROOT_SENDS) & has_root, job.is_op(*ROOT_RECEIVES) & has_root
    sends = job.is_op("send") | (outward & is_root) | (inward & ~is_root)
    receives = job.is_op("recv") | (outward & ~is_root) | (inward & is_root)
    return names((SEND, RECEIVE, SEND_RECEIVE), np.select([sends, receives], [0, 1], 2))


def _overflow_levels(job: Job) -> Array:
    sent, received = is_flawed(job, "sent"), is_flawed(job, "received")
    known = ~(np.isnan(job["sent_max"]) & np.isnan(job["received_max"]))
    passed_on = sent & (received | np.isnan(job["received_max"]))
    return np.select([passed_on, received, sent, known], [2, 3, 1, 0], NONE)


def _sole_partners(exchanges: Exchanges) -> Array:
    """The row of a call's one partner: the other of two, or the root of a rooted collective."""
    job, nodes, rows = exchanges.job, exchanges.of_row, np.arange(len(exchanges.job))
    is_root = job["root"] == job["rank"]
    root = exchanges.highest(np.where(is_root, rows, NONE))
    other = exchanges.reduce(np.add, rows)[nodes] - rows
    return np.where(exchanges.size[nodes] == 2, other, np.where(is_root | ~job["rooted"], NONE, root))


def _worst_of_partners(exchanges: Exchanges, sole: Array, values: Array) -> Array:
    """`values` are negative where unknown."""
    nodes = exchanges.of_row
    worst = exchanges.highest(values)
    is_worst = values == worst
    alone = np.bincount(nodes, is_worst)[nodes] == 1
    second = exchanges.highest(np.where(is_worst, NONE, values))
    return np.where(sole >= 0, values[sole], np.where(is_worst & alone, second, worst))


def _partners(exchanges: Exchanges, sole: Array) -> Array:
    """Equal lists are one object, and a list is cut at `MOST_PARTNERS`: else their size is the ranks' square."""
    job, nodes = exchanges.job, exchanges.of_row
    checksum = exchanges.reduce(np.add, pd.util.hash_array(job["rank"]) >> 24)[nodes].astype(np.int64)
    numbers = number_rows(job["rank"], np.where(sole >= 0, -1 - job["rank"][sole], checksum))
    lists = np.empty(numbers.max(initial=-1) + 1, object)
    for number, row in enumerate(first_rows(numbers).tolist()):
        rows = [sole[row]] if sole[row] >= 0 else exchanges.with_row(row)[: MOST_PARTNERS + 1].tolist()
        lists[number] = job["rank"][[other for other in rows if other != row][:MOST_PARTNERS]].tolist()
    return lists[numbers]


def calls_table(analysis: Analysis) -> pd.DataFrame:
    job, exchanges, timing = analysis.job, analysis.exchanges, analysis.timing
    nodes, matched = exchanges.of_row, exchanges.matched
    ids = np.cumsum(exchanges.size > 1) - 1  # The ids that users see count only exchanges of two or more calls.
    sole, levels = _sole_partners(exchanges), _overflow_levels(job)
    partner_index = _worst_of_partners(exchanges, sole, np.nan_to_num(job["precision_index"], nan=NONE))
    nothing = np.zeros(len(job), np.int64)
    times = (timing.duration, timing.wait, timing.transfer) if timing else (nothing,) * 3
    timed = np.full(len(job), timing is not None)
    is_split = matched | (job["waited"] > 0)
    columns = {
        "exchange": _whole(ids[nodes], matched),
        "step": _whole(job["step"], job["step"] != NONE),
        "rank": job["rank"],
        "name": job.calls["name"],
        "api": job.calls["api"],
        "direction": _directions(job),
        "kind": names(("collective", "p2p"), job["p2p"].astype(int)),
        "group": names([group.name for group in job.groups], job["group"]),
        "group_ranks": names([group.label for group in job.groups], job["group"]),
        "peer": _whole(job["peer"], job["peer"] >= 0),
        "root": _whole(job["root"], job["root"] >= 0),
        "shape": job.calls["shape"],
        "dtype": job.calls["dtype"],
        "module": job.calls["module"],
        "site": renamed(job.calls["site"], innermost),
        "state": names(_STATES, job["state"]),
        "pairing": names(CERTAINTIES, np.where(matched, exchanges.highest(exchanges.certainty), NONE)),
        "reason": names(analysis.absences.reasons(), nodes),
        "partners": _partners(exchanges, sole),
        "partner_count": np.where(sole >= 0, 1, exchanges.size[nodes] - 1),
        "partner_name": names(texts_of(job.calls["name"]), np.where(sole >= 0, job["name"][sole], NONE)),
        "overflow_level": names(_OVERFLOW_LEVELS, levels),
        "partner_overflow_level": names(_OVERFLOW_LEVELS, _worst_of_partners(exchanges, sole, levels)),
        "precision_index": job["precision_index"],
        "partner_precision_index": np.where(partner_index >= 0, partner_index, np.nan),
        "duration_ns": _whole(times[0], timed),
        "wait_ns": _whole(times[1], timed & is_split),
        "transfer_ns": _whole(times[2], timed & is_split),
    }
    return pd.DataFrame(columns, copy=False)


def ranks_table(analysis: Analysis) -> pd.DataFrame:
    job, exchanges, timing = analysis.job, analysis.exchanges, analysis.timing
    matched = exchanges.matched
    columns = {"calls": np.ones(len(job), int), "unmatched": ~matched, "unfinished": job["unfinished"]}
    is_split = matched | (job["waited"] > 0)
    times = [timing.wait, timing.transfer * is_split, timing.lateness] if timing else [np.zeros(len(job), int)] * 3
    columns |= dict(zip(_TIMES, times, strict=True))
    sums = pd.DataFrame(columns).groupby(job["rank"]).sum().reindex(list(job.dumps), fill_value=0).astype("Int64")
    was_timed = sums.index.isin(job["rank"][is_split]) & (timing is not None)
    sums.loc[~was_timed, _TIMES] = None
    stage = pd.Series(analysis.timeline.stages, dtype="Int64").reindex(sums.index)
    return sums.assign(stage=stage).rename_axis("rank").reset_index()
