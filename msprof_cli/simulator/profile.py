"""Running jobs, and _filling a folder with their profiles and the right answers about them.

A failed run leaves the folder as it was, and nothing of the user's is lost.
"""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.errors import OutputError, UsageError
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.simulator.workload.job import SimulatedJob
from msprof_cli.simulator.workload.timeline import Stretch, simulate
from msprof_cli.simulator.writers.ascend import AscendWriter
from msprof_cli.simulator.writers.chrome import KINETO_FILE, KinetoWriter, TraceViewWriter
from msprof_cli.simulator.writers.nsys import NSYS_FILE, NsysWriter
from msprof_cli.simulator.writers.records import RANK_FOLDER

_TRUTH_VERSION = 1
_TRUTH_FILE = "truth.json"
_SIMULATED_FILES = (_TRUTH_FILE, NSYS_FILE, RANK_FOLDER.format("*"), KINETO_FILE.format("*"))


class Truth:
    """The right answers about a simulated job, added up as it runs."""

    def __init__(self, job: SimulatedJob) -> None:
        self._job = job
        # For each stage: a number for the owner of each launch, and those owners' names.
        self._owners = {
            stage: pd.factorize(stage.program.launches["phase"] + ":" + stage.program.launches["path"])
            for stage in job.stages
        }
        self._stage_of = [stage for stage in job.stages for _ in stage.ranks]
        self._self_ns = [np.zeros(len(self._owners[stage][1]), np.int64) for stage in self._stage_of]
        self._totals: list[Counter[str]] = [Counter(rank=rank) for rank in range(job.layout.ranks)]

    def add(self, stretch: Stretch) -> None:
        rank, stage = stretch.rank, stretch.stage
        durations = (stretch.end - stretch.start).sum(axis=0)
        np.add.at(self._self_ns[rank], self._owners[stage][0], durations)
        self._totals[rank].update(
            kernels=stretch.start.size,
            compute_ns=durations[~stage.is_exchange].sum(),
            comm_ns=durations[stage.is_exchange].sum(),
            wait_ns=(stretch.ready - stretch.start)[:, stage.is_exchange].sum(),
            host_ns=(stretch.finish - stretch.begin).sum(),
        )

    def ranks(self) -> pd.DataFrame:
        """Sums over the capture. `wait_ns` is the part of `comm_ns` before the last peer arrived."""
        return pd.DataFrame(self._totals)

    def self_ns(self, rank: int) -> dict[str, int]:
        return dict(zip(self._owners[self._stage_of[rank]][1], self._self_ns[rank].tolist(), strict=True))

    def document(self) -> dict[str, Any]:
        job = self._job
        return {
            "version": _TRUTH_VERSION,
            "simulated": True,
            "chip": job.chip.name,
            "steps": job.steps,
            "seed": job.seed,
            "faults": job.faults.describe(job.programs),
            "ranks": [{**row, "self_ns": self.self_ns(row["rank"])} for row in self.ranks().to_dict("records")],
        }


@dataclass(frozen=True)
class Destination:
    """`folder` gets the vendor's own format, and `chrome` gets Chrome traces."""

    folder: Path | None = None
    chrome: Path | None = None
    overwrite: bool = False
    sides: tuple[str, str] = SIDE_NAMES
    """The names of the subfolders that the two jobs of a pair get."""

    def __post_init__(self) -> None:
        if self.folder and self.chrome:
            folder, chrome = self.folder.resolve(), self.chrome.resolve()
            if folder.is_relative_to(chrome) or chrome.is_relative_to(folder):
                raise UsageError("-o and --chrome need separate folders, or readers would find each rank twice.")
        for folder in self.folders:
            self._check(folder)

    def _check(self, folder: Path) -> None:
        if not folder.exists():
            return
        if not folder.is_dir():
            raise UsageError(f"{folder} is a file. A profile needs a folder.")
        if all(path.name.startswith(".") for path in folder.iterdir()):
            return
        if not _earlier_output(folder, self.sides):
            raise UsageError(f"{folder} is not empty, and holds no simulated profile to replace. Choose a new folder.")
        if not self.overwrite:
            raise UsageError(f"{folder} already holds a simulated profile. Choose a new folder, or add --overwrite.")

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
        scratches = {folder: stack.enter_context(_filling(folder, destination.sides)) for folder in destination.folders}
        for job, truth, side in zip(jobs, truths, sides, strict=True):
            places = {scratch / side: folder == destination.chrome for folder, scratch in scratches.items()}
            writers = [_writer(job, place, chrome=is_chrome) for place, is_chrome in places.items()]
            for stretch in simulate(job):
                truth.add(stretch)
                for write in writers:
                    write(stretch)
            for place in places:
                (place / _TRUTH_FILE).write_text(json.dumps(truth.document(), indent=1) + "\n")
    return truths


def _is_simulated(folder: Path) -> bool:
    try:
        return json.loads((folder / _TRUTH_FILE).read_bytes())["simulated"] is True
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _earlier_output(folder: Path, sides: Sequence[str]) -> list[Path]:
    simulated = [place for place in (folder, *(folder / side for side in sides)) if _is_simulated(place)]
    return [path for place in simulated for pattern in _SIMULATED_FILES for path in place.glob(pattern)]


def _move_into(source: Path, target: Path) -> None:
    for path in source.iterdir():
        if path.is_dir() and (target / path.name).is_dir():
            _move_into(path, target / path.name)
        else:
            path.rename(target / path.name)


@contextmanager
def _filling(folder: Path, sides: Sequence[str]) -> Iterator[Path]:
    """Yield a scratch folder, whose content replaces any earlier simulated profile in `folder`. Other files stay."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
            yield Path(scratch)
            earlier = _earlier_output(folder, sides)
            fresh = [path.relative_to(scratch) for pattern in _SIMULATED_FILES for path in Path(scratch).rglob(pattern)]
            targets = (folder / path for path in fresh)
            if taken := [path for path in targets if path.exists() and path not in earlier]:
                raise UsageError(f"{taken[0]} is not from a simulation, and would be replaced. Choose a new folder.")
            for path in earlier:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            _move_into(Path(scratch), folder)
    except OSError as error:
        cause = f"the profile cannot be written ({error.strerror or error})"
        raise OutputError(folder, cause, "Check the folder and its free space.") from error
