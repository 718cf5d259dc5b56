"""What a format says about itself to the registry, how its files make up a run, and what its reader is given."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path

from msprof_cli.errors import InputError
from msprof_cli.notices import Notice
from msprof_cli.readers.files import decode, read_head
from msprof_cli.readers.sqlite import SQLITE_MAGIC, Database, open_database
from msprof_cli.trace.model import Need, Trace

HELPER = "`with msprof_cli.capture.annotate(model):`"


@dataclass
class Probe:
    """A file whose format is not yet known. It is opened only if a format asks about its content."""

    path: Path
    asked_for: bool = False
    """The user named this very file, so it gets the benefit of the doubt."""
    opened: ExitStack = field(default_factory=ExitStack)
    """It keeps a database open from one format's question to the next. Whoever asks the formats closes it."""

    @cached_property
    def head(self) -> bytes:
        return read_head(self.path)

    @cached_property
    def text(self) -> str:
        return "" if self.head.startswith(SQLITE_MAGIC) else decode(self.head).lstrip()

    @cached_property
    def database(self) -> Database:
        return self.opened.enter_context(open_database(self.path))

    def has_table(self, name: str) -> bool:
        return self.head.startswith(SQLITE_MAGIC) and name in self.database.tables


@dataclass(frozen=True)
class Source:
    """What one worker reads: one rank's files, or a file with several ranks in it."""

    path: Path
    format: "Format"
    rank: int | None = None
    """None unless it is known before the file is read."""
    parts: tuple[Path, ...] = ()
    """More files of the same format, which go on where `path` ends."""
    companions: tuple[Path, ...] = ()
    is_recognised: bool = True
    """Unset for a file that is taken for this format by its name alone."""

    @property
    def files(self) -> Iterator[Path]:
        return iter((self.path, *self.parts, *self.companions))

    def companion(self, name: str) -> Path | None:
        return next((path for path in self.companions if path.name == name), None)

    def absolute(self) -> "Source":
        """For a worker on another machine, which has its own working folder."""
        parts, companions = tuple(map(Path.absolute, self.parts)), tuple(map(Path.absolute, self.companions))
        return replace(self, path=self.path.absolute(), parts=parts, companions=companions)


@dataclass(frozen=True)
class ReadOptions:
    needs: Need = Need.NOTHING
    processes: frozenset[int] | None = None
    """Of a file with several processes, only those at these places in rank order."""
    steps: frozenset[int] | None = None
    """A format that has a file for each step need read only these."""
    reference: Source | None = None
    """The same rank of another run, whose values are to be compared."""
    tolerance: float = 0
    cache: Path | None = None


@dataclass
class Run:
    """What one profiler left under a path."""

    sources: list[Source]
    lacking: list[int] = field(default_factory=list)
    """Ranks that have a folder with nothing to read in it."""
    unplaced: list[InputError] = field(default_factory=list)
    """Files whose rank cannot be told."""
    beside: list[Path] = field(default_factory=list)
    """The profiler's other files, which no output may replace either."""
    notices: list[Notice] = field(default_factory=list)
    scratch: object = None
    """It keeps an unpacked archive on disk."""

    def files(self) -> list[Path]:
        return [path for source in self.sources for path in source.files] + self.beside


@dataclass(frozen=True)
class Listing:
    root: Path
    files: Sequence[Path]
    """Every file under the root, of any kind."""


def one_for_each_file(sources: list[Source], _listing: Listing) -> Run:
    return Run(sources)


@dataclass(frozen=True)
class Family:
    """The formats that one profiler writes. A run is made of one family."""

    name: str
    label: str
    """Its files, as in "There are no Kineto traces of rank 3"."""
    arrange: Callable[[list[Source], Listing], Run] = one_for_each_file
    """Chooses among the files that were recognised, which come in the order of their names, and groups them."""
    timed: bool = True
    has_common_clock: bool = False
    """Its times count from the same instant on every host, even in files that do not say which."""


@dataclass(frozen=True)
class Format:
    """Its functions must be defined at the top of a module, since it travels to workers by pickle."""

    name: str
    """As `Trace.format` and the reports give it."""
    family: Family
    recognises: Callable[[Probe], bool]
    read: Callable[[Source, ReadOptions], list[Trace]]
    usual_names: str = ""
    """A pattern. A file with such a name that is damaged is reported, rather than passed over."""
    stated_rank: Callable[[Probe], int | None] | None = None
    companions: Sequence[str] = ()
    """The paths, from the file's folder, of files that go with it if they are there."""
    remedies: Mapping[str, str] = field(default_factory=dict)
    """For each hole that a capture can have, the capture option that fills it."""
    preference: float = 0
    """Where a capture was exported in several forms, the highest is read."""
    has_work: bool = True
    has_copies: bool = True


def natural_order(path: Path) -> list[tuple[int, str]]:
    """A sort key by which rank2 comes before rank10."""
    return [(len(part), part) if part.isdecimal() else (0, part) for part in re.split(r"(\d+)", str(path))]


def within(root: Path, path: Path) -> str:
    """A file's name under the folder, or in the archive, that the user gave."""
    if path.is_relative_to(root):
        return str(path.relative_to(root))
    return str(path).partition(f"/{root.name}/")[2] or path.name


def two_runs(root: Path, first: Path, last: Path, seconds: float) -> InputError:
    apart = timedelta(seconds=round(seconds))
    cause = f"it holds two runs, not two ranks: {within(root, first)} and {within(root, last)} are {apart} apart"
    return InputError(root, cause, "Pass the file or folder of one run. If they are ranks, name them like rank0.")


def two_captures(root: Path, rank: int, first: Path, second: Path) -> InputError:
    both = f"{within(root, first)} and {within(root, second)}"
    return InputError(root, f"it holds two captures of rank {rank}: {both}", "Pass the folder of one run.")
