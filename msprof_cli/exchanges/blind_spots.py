"""What a backend's Flight Recorder leaves out, and so what a finding from it cannot claim."""

from collections import Counter
from dataclasses import replace

from msprof_cli.exchanges.findings import MOST_CANDIDATES, NOTES, finding_at
from msprof_cli.exchanges.job import Job
from msprof_cli.exchanges.pairing import Exchanges
from msprof_cli.exchanges.precedent import Precedents
from msprof_cli.exchanges.recorders import is_hccl
from msprof_cli.exchanges.waits import Waits
from msprof_cli.exchanges.wording import ranks_text
from msprof_cli.findings import Finding
from msprof_cli.readers.flight.entries import UNNAMED_API
from msprof_cli.trace.calls import NONE


def is_misnumbered(job: Job, row: int) -> bool:
    """Whether HCCL's batches, which count as collectives, may have shifted this call's number."""
    unnumbered = job["sequence"][row] == NONE and not job["p2p"][row]
    return job.text("api", row) == UNNAMED_API or bool(unnumbered and is_hccl(job))


def has_unknown_partners(job: Job, row: int) -> bool:
    return bool(job["blind"][row]) or is_misnumbered(job, row)


def doubted_for_hccl(job: Job, found: list[Finding]) -> list[Finding]:
    """A wait for an unknown peer is put down to a rank only if there is no other that it can be for."""
    one_suspect = len(found) == 1 and len(found[0].ranks) == 1 and found[0].kind == "never_joined"
    doubted = []
    for finding in found:
        rows = finding.rows[:1]
        if any(is_misnumbered(job, row) for row in rows):
            doubted.append(replace(finding, certain=False, doubt=NOTES["misnumbered"]))
        elif any(job["blind"][row] for row in rows) and not one_suspect:
            doubted.append(replace(finding, certain=False, doubt=NOTES["no_peers"]))
        else:
            doubted.append(finding)
    return doubted


def stray_or_idle(exchanges: Exchanges, precedents: Precedents, waits: Waits, idle: list[int]) -> Finding | None:
    """gloo logs no messages. So a rank that broke its habit may have left the idle ones waiting in one."""
    job = exchanges.job
    heads = [rows[0] for rows in waits.rows.values()]
    crowds = Counter(exchanges.of_row[heads].tolist())
    if not job.whole_logs or len(crowds) > MOST_CANDIDATES:
        return None
    lone = [row for row in heads if crowds[exchanges.of_row[row]] == 1]
    strays = [row for row in lone if _has_habit(precedents, row) and not precedents.is_usual(row)]
    if len(strays) != 1:
        return None
    stray = int(job["rank"][strays[0]])
    words = {"stray": stray, "idle": ranks_text(idle)}
    return finding_at(job, strays[0], "stray_or_idle", sorted({stray, *idle}), certain=False, **words)


def _has_habit(precedents: Precedents, row: int) -> bool:
    """Whether the rank's calls up to this one had a precedent."""
    return row - 1 in precedents.job.rows_of(precedents.job["rank"][row]) and precedents.is_usual(row - 1)
