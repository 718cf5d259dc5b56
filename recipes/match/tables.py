"""The report's summary and tables."""

from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.arrays import Array
from msprof_cli.catalogue import Phrase, look_up
from msprof_cli.columns import Names
from msprof_cli.exchanges.analysis import Analysis, JobDiagnosis
from msprof_cli.exchanges.findings import innermost
from msprof_cli.exchanges.job import Job, first_rows, number_rows
from msprof_cli.exchanges.pairing import CERTAINTIES, Exchanges
from msprof_cli.findings import Finding
from msprof_cli.rules.stragglers import WITHOUT_CULPRIT
from msprof_cli.schema import declared
from msprof_cli.trace.calls import NONE, RECEIVE, ROOT_RECEIVES, ROOT_SENDS, SEND, SEND_RECEIVE

# A call's list of partners is cut here, or the lists together would grow with the ranks' square.
_MOST_PARTNERS = 16
# A rank's hash is cut by so many bits, so that the sum over the largest group cannot overflow.
_HASH_SHIFT = 24
_OVERFLOW_LEVELS = ("none", "medium", "high", "critical")
_STATES = ("finished", "unfinished", "unknown")


def make_summary(diagnosis: JobDiagnosis, imbalance: Phrase | None) -> dict[str, Any]:
    job, sizes, findings = diagnosis.main.job, diagnosis.main.exchanges.size, diagnosis.findings
    indexes = job["precision_index"][~np.isnan(job["precision_index"])]
    others = [analysis.job.family.label for analysis in diagnosis.analyses if analysis is not diagnosis.main]
    return {
        "source": job.family.name,
        "sources": [f"{job.family.label} (shown)", *others] if others else [job.family.label],
        "ranks": list(job.dumps),
        "world_size": job.world_size,
        "steps": [step for step in np.unique(job["step"]).tolist() if step != NONE],
        "calls": len(job),
        "exchanges": int((sizes > 1).sum()),
        "unmatched": int((sizes == 1).sum()),
        "findings": len(findings),
        "culprits": next((finding.ranks for finding in findings if finding.kind not in WITHOUT_CULPRIT), []),
        "replayed_ns": diagnosis.replayed.step_ns,
        "top_gain_ns": diagnosis.replayed.together_ns,
        "max_precision_index": float(indexes.max()) if len(indexes) else None,
        "simulated": diagnosis.is_simulated,
        "imbalance": str(imbalance) if imbalance else None,
        "unreadable_ranks": sorted(job.unreadable),
    }


def make_tables(diagnosis: JobDiagnosis) -> dict[str, pd.DataFrame]:
    return {
        "calls": _calls_table(diagnosis.main),
        "findings": declared("match", "findings").frame(map(_finding_row, diagnosis.findings)),
        "ranks": _ranks_table(diagnosis.main),
        "links": diagnosis.links,
        "steps": diagnosis.timed.timeline.step_table(),
        "stages": diagnosis.timed.timeline.stage_table(),
    }


def count_reasons(calls: pd.DataFrame) -> pd.DataFrame:
    """How many calls are unmatched for each reason, the commonest first."""
    counts = calls["reason"][calls["exchange"].isna()].value_counts()
    return counts[counts > 0].rename_axis("reason").reset_index(name="calls")


def _finding_row(finding: Finding) -> dict[str, Any]:
    message = f"{finding.message} {finding.doubt}" if finding.doubt and not finding.certain else finding.message
    texts = {"details": list(map(str, finding.evidence)), "consequences": list(map(str, finding.consequences))}
    if finding.kind in WITHOUT_CULPRIT:
        texts["details"].append(f"Try: {finding.advice or look_up(finding.kind)['try']}")
    return vars(finding) | texts | {"message": message, "module": finding.path}


def _nullable(values: Array, known: Array) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(values.astype(np.int64), ~known)


def _directions(job: Job) -> Names:
    is_root, has_root = job["root"] == job["rank"], job["root"] >= 0
    outward, inward = job.is_op(*ROOT_SENDS) & has_root, job.is_op(*ROOT_RECEIVES) & has_root
    sends = job.is_op("send") | (outward & is_root) | (inward & ~is_root)
    receives = job.is_op("recv") | (outward & ~is_root) | (inward & is_root)
    return Names.of((SEND, RECEIVE, SEND_RECEIVE), np.select([sends, receives], [0, 1], 2))


def _overflow_levels(job: Job) -> Array:
    """Places in `_OVERFLOW_LEVELS`. NaN or Inf that only came out of a call is the worst."""
    sent, received = job.is_flawed("sent"), job.is_flawed("received")
    known = ~(np.isnan(job["sent_max"]) & np.isnan(job["received_max"]))
    passed_on = sent & (received | np.isnan(job["received_max"]))
    return np.select([passed_on, received, sent, known], [2, 3, 1, 0], NONE)


def _sole_partners(exchanges: Exchanges) -> Array:
    """The row of a call's one partner: the other of two, or the root of a rooted collective."""
    job, of_row, rows = exchanges.job, exchanges.of_row, np.arange(len(exchanges.job))
    is_root = job["root"] == job["rank"]
    root = exchanges.highest(np.where(is_root, rows, NONE))
    other = exchanges.reduce(np.add, rows)[of_row] - rows
    return np.where(exchanges.size[of_row] == 2, other, np.where(is_root | ~job["rooted"], NONE, root))


def _worst_of_partners(exchanges: Exchanges, sole: Array, values: Array) -> Array:
    """The highest value among each call's partners, leaving out its own. `values` are negative where unknown."""
    of_row = exchanges.of_row
    worst = exchanges.highest(values)
    is_worst = values == worst
    is_alone = np.bincount(of_row, is_worst)[of_row] == 1
    second = exchanges.highest(np.where(is_worst, NONE, values))
    return np.where(sole >= 0, values[sole], np.where(is_worst & is_alone, second, worst))


def _partners(exchanges: Exchanges, sole: Array) -> Array:
    """Each call's partners, as a list of ranks. Equal lists are one object, to save memory."""
    job, of_row = exchanges.job, exchanges.of_row
    checksum = exchanges.reduce(np.add, pd.util.hash_array(job["rank"]) >> _HASH_SHIFT)[of_row].astype(np.int64)
    numbers = number_rows(job["rank"], np.where(sole >= 0, -1 - job["rank"][sole], checksum))
    lists = np.empty(numbers.max(initial=-1) + 1, object)
    for number, row in enumerate(first_rows(numbers).tolist()):
        rows = [sole[row]] if sole[row] >= 0 else exchanges.with_row(row)[: _MOST_PARTNERS + 1].tolist()
        lists[number] = job["rank"][[other for other in rows if other != row][:_MOST_PARTNERS]].tolist()
    return lists[numbers]


def _calls_table(analysis: Analysis) -> pd.DataFrame:
    job, exchanges, timing = analysis.job, analysis.exchanges, analysis.timing
    of_row, matched = exchanges.of_row, exchanges.matched
    ids = np.cumsum(exchanges.size > 1) - 1  # The ids that users see count only exchanges of two or more calls.
    sole, levels = _sole_partners(exchanges), _overflow_levels(job)
    partner_index = _worst_of_partners(exchanges, sole, np.nan_to_num(job["precision_index"], nan=NONE))
    columns: dict[str, Any] = {
        "exchange": _nullable(ids[of_row], matched),
        "step": _nullable(job["step"], job["step"] != NONE),
        "rank": job["rank"],
        "name": job.calls["name"],
        "api": job.calls["api"],
        "direction": _directions(job),
        "kind": Names.of(("collective", "p2p"), job["p2p"].astype(int)),
        "group": Names.of([group.name for group in job.groups], job["group"]),
        "group_ranks": Names.of([group.label for group in job.groups], job["group"]),
        "group_role": Names.of(job.roles, job["group"]),
        "peer": _nullable(job["peer"], job["peer"] >= 0),
        "root": _nullable(job["root"], job["root"] >= 0),
        "shape": job.calls["shape"],
        "dtype": job.calls["dtype"],
        "module": job.calls["module"],
        "site": job.names("site").renamed(innermost),
        "state": Names.of(_STATES, job["state"]),
        "pairing": Names.of(CERTAINTIES, np.where(matched, exchanges.highest(exchanges.certainty), NONE)),
        "reason": Names.of(analysis.absences.reasons(), of_row),
        "partners": _partners(exchanges, sole),
        "partner_count": np.where(sole >= 0, 1, exchanges.size[of_row] - 1),
        "partner_name": job.names("name").take(sole),
        "overflow_level": Names.of(_OVERFLOW_LEVELS, levels),
        "partner_overflow_level": Names.of(_OVERFLOW_LEVELS, _worst_of_partners(exchanges, sole, levels)),
        "precision_index": job["precision_index"],
        "partner_precision_index": np.where(partner_index >= 0, partner_index, np.nan),
    }
    for name, column in columns.items():
        if isinstance(column, Names):
            columns[name] = pd.Categorical.from_codes(column.codes, pd.Index(column.texts, dtype=object))
    if timing:
        columns["duration_ns"] = pd.array(timing.duration, "Int64")
        columns["wait_ns"] = _nullable(timing.wait, timing.is_split)
        columns["transfer_ns"] = _nullable(timing.transfer, timing.is_split)
    else:
        for name in ("duration_ns", "wait_ns", "transfer_ns"):
            columns[name] = _nullable(np.zeros(len(job)), np.zeros(len(job), bool))
    return pd.DataFrame(columns, copy=False)


def _ranks_table(analysis: Analysis) -> pd.DataFrame:
    job, timing, ranks = analysis.job, analysis.timing, list(analysis.job.dumps)
    counts = pd.DataFrame({"calls": 1, "unmatched": ~analysis.exchanges.matched, "unfinished": job["unfinished"]})
    table = counts.groupby(job["rank"]).sum().reindex(ranks, fill_value=0)
    if timing:
        transfer = np.where(timing.is_split, timing.transfer, 0)
        times = pd.DataFrame({"wait_ns": timing.wait, "transfer_ns": transfer, "late_ns": timing.lateness})
        table = table.join(times.groupby(job["rank"]).sum().astype("Int64").loc[job.ranks_of(timing.is_split)])
    table["stage"] = pd.Series(analysis.timeline.stages, dtype="Int64")
    columns = ["calls", "unmatched", "unfinished", "wait_ns", "transfer_ns", "late_ns", "stage"]
    return table.reindex(columns=columns).astype("Int64").rename_axis("rank").reset_index()
