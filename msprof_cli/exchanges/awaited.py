"""For `advise`: whom the captured ranks wait for, where that rank is not among them."""

from pathlib import Path

from msprof_cli.exchanges.load import load_jobs
from msprof_cli.exchanges.pairing import pair
from msprof_cli.exchanges.timing import JobTimeline, Timing
from msprof_cli.exchanges.wait_chains import WaitChains
from msprof_cli.executor import Workers
from msprof_cli.findings import Finding
from msprof_cli.profile.model import Selection
from msprof_cli.readers.ascend.folders import ASCEND
from msprof_cli.readers.discover import find_runs
from msprof_cli.readers.formats import ReadOptions
from msprof_cli.readers.ranks import RankPlan
from msprof_cli.trace.model import Need


def awaited_ranks(path: Path, selection: Selection, workers: Workers) -> list[Finding]:
    """Only HCCL records that. Its calls are read for the purpose, which is seldom."""
    run = find_runs(path).get(ASCEND)
    if run is None:
        return []
    options = ReadOptions(Need.CALLS | Need.WORK, steps=selection.steps)
    jobs, _ = load_jobs([RankPlan(path, run, selection.ranks)], options, {}, workers)
    if not jobs or not len(jobs[0]) or not jobs[0]["waited"].any():
        return []
    timing = Timing(pair(jobs[0]))
    return WaitChains(timing, JobTimeline(jobs[0], timing)).findings([])
