"""Calls and ranks in words."""

from collections.abc import Iterable

from msprof_cli.exchanges.job import Job
from msprof_cli.words import numbered


def ranks_text(ranks: Iterable[int]) -> str:
    """`rank 2` or `ranks 0-1, 3`."""
    return numbered("rank", set(map(int, ranks)))


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def innermost(site: str | None) -> str | None:
    return site.partition("\n")[0] if site else None


def place_text(module: str | None, site: str | None) -> str:
    parts = [part for part in (innermost(site), module and f"module {module}") if part]
    return f" ({', '.join(parts)})" if parts else ""


def api_text(job: Job, row: int) -> str:
    api, op = job.text("api", row) or "", job.text("op", row) or ""
    return f"batched {op}" if api == "batch_isend_irecv" else op if job.family.timed else api


def call_text(job: Job, row: int, *, place: bool = True) -> str:
    """`all_reduce on [0-3] (train.py:167 in sync_loss)`."""
    text = api_text(job, row)
    if job["peer"][row] >= 0:
        word = {"send": "to", "recv": "from"}.get(job.text("op", row) or "", "with")
        text += f" {word} rank {job['peer'][row]}"
    elif job["group"][row] >= 0:
        number = f" #{job['sequence'][row]}" if job["sequence"][row] >= 0 and not job.family.timed else ""
        text += f"{number} on {job.group_of(row).label}"
    return text + (place_text(job.text("module", row), job.text("site", row)) if place else "")
