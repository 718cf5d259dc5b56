"""Running jobs and writing their profiles."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from msprof_cli.errors import UsageError
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.simulator.workload.job import SimulatedJob
from msprof_cli.simulator.workload.timeline import Stretch, simulate
from msprof_cli.simulator.workload.truth import Truth
from msprof_cli.simulator.writers.ascend import AscendWriter
from msprof_cli.simulator.writers.folder import TRUTH_FILE, check_folder, filling
from msprof_cli.simulator.writers.kineto import KinetoWriter
from msprof_cli.simulator.writers.nsys import NsysWriter
from msprof_cli.simulator.writers.trace_view import TraceViewWriter


@dataclass(frozen=True)
class Destination:
    """`folder` gets the vendor's own format, and `chrome` gets Chrome traces."""

    folder: Path | None = None
    chrome: Path | None = None
    overwrite: bool = False
    sides: tuple[str, str] = SIDE_NAMES
    """The folders of a pair, inside those."""

    def __post_init__(self) -> None:
        if self.folder and self.chrome:
            folder, chrome = self.folder.resolve(), self.chrome.resolve()
            if folder.is_relative_to(chrome) or chrome.is_relative_to(folder):
                raise UsageError("-o and --chrome need separate folders, or readers would find each rank twice.")
        for folder in self.folders:
            check_folder(folder, self.sides, overwrite=self.overwrite)

    @property
    def folders(self) -> list[Path]:
        return [folder for folder in (self.folder, self.chrome) if folder]


def _writer(job: SimulatedJob, folder: Path, *, chrome: bool) -> Callable[[Stretch], None]:
    folder.mkdir(exist_ok=True)
    native, trace = (AscendWriter, TraceViewWriter) if job.chip.is_ascend else (NsysWriter, KinetoWriter)
    return (lambda stretch: trace(stretch).write(folder)) if chrome else native(job, folder).write


def run_jobs(jobs: Sequence[SimulatedJob], destination: Destination) -> list[Truth]:
    """Run one job, or a baseline and a candidate, which get a folder each."""
    truths = [Truth(job) for job in jobs]
    sides = destination.sides if len(jobs) > 1 else [""]
    with ExitStack() as stack:
        scratches = {folder: stack.enter_context(filling(folder, destination.sides)) for folder in destination.folders}
        for job, truth, side in zip(jobs, truths, sides, strict=True):
            places = {scratch / side: folder == destination.chrome for folder, scratch in scratches.items()}
            writers = [_writer(job, place, chrome=is_chrome) for place, is_chrome in places.items()]
            for stretch in simulate(job):
                truth.add(stretch)
                for write in writers:
                    write(stretch)
            for place in places:
                (place / TRUTH_FILE).write_text(json.dumps(truth.document(), indent=1) + "\n")
    return truths
