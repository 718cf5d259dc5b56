"""What both forms of the ranks' summaries say about a job: its groups, its stages' step times, and its traffic."""

import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from msprof_cli.errors import InputError
from msprof_cli.readers.files import COPY_AGAIN, read_bytes, reading
from msprof_cli.words import counted

from .modes import COLUMNS

ShapeT = TypeVar("ShapeT")

ANALYSIS_DB, STEP_FILE = "analysis.db", "step_trace_time.csv"
CALL_FILE, LINK_FILE = "communication.json", "communication_matrix.json"
COLLECTIVE, P2P = "collective", "p2p"
TOTAL = "Total Op Info"
FIGURES = COLUMNS["step_times"]
"""Each figure's column in a database, and its heading in a CSV file."""
_PROFILE_DB = re.compile(r"ascend_pytorch_profiler(_\d+)?\.db")
_NO_INDEXES = ("NA", "NA", "NA")
# These two are as msprof-analyze and HCCL have them.
_RATIO_DECIMALS = 4
_HASH_BASES = 29, 131

GroupUse = tuple[str, str]
"""A kind of call, and the hash of a group in which it was made."""
LinkKey = tuple[str, str, str, str, int, int]
"""Step, kind of call, group, statistic (such as allreduce-top1), source and destination."""
Traffic = tuple[str | None, str | None, float, float]
"""Transport, the call's name, MB and ms."""
RankLinks = Sequence[tuple[LinkKey, Traffic]]
"""The links as a rank records them, with the ranks numbered within their group."""
StepTime = tuple[str | None, Sequence[float | None]]
"""A step's label, and its `FIGURES`."""


@dataclass(frozen=True)
class RankFolder:
    rank: int
    path: Path
    files: dict[str, Path]
    """The files in the folder itself and in its ASCEND_PROFILER_OUTPUT, by name."""

    @property
    def profile_db(self) -> Path | None:
        return next((path for name, path in self.files.items() if _PROFILE_DB.fullmatch(name)), None)

    @property
    def text_files(self) -> list[Path]:
        return [self.files[name] for name in (CALL_FILE, LINK_FILE, STEP_FILE) if name in self.files]


class NamedGroup(msgspec.Struct):
    group_name: str = ""
    """Its role, such as pp."""
    global_ranks: list[int] = []


class JobMetadata(msgspec.Struct):
    distributed_args: dict[str, Any] | None = None
    parallel_group_info: dict[str, NamedGroup] = {}


class Wanted(NamedTuple):
    calls: bool
    links: bool
    step: int | None

    def has_step(self, label: str | None) -> bool:
        """A step is `13` among the step times, and `step13` elsewhere."""
        return self.step is None or label in (str(self.step), f"step{self.step}")


@dataclass
class RankDigest:
    """What a worker returns for a rank."""

    metadata: JobMetadata
    steps: list[StepTime]
    uses: list[GroupUse]
    links: RankLinks


class MappedGroup(NamedTuple):
    """The fields have msprof-analyze's names."""

    type: str
    rank_set: list[int]
    group_name: str
    group_id: str
    pg_name: str


def decode_json(path: Path, data: bytes | str, shape: type[ShapeT]) -> ShapeT:
    try:
        with reading(path):
            return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(path, f"it is cut short, or is not what the profiler writes ({error})", COPY_AGAIN) from error


def read_json(path: Path, shape: type[ShapeT]) -> ShapeT:
    return decode_json(path, read_bytes(path).removeprefix(BOM_UTF8), shape)


def read_metadata(folder: RankFolder) -> JobMetadata:
    path = folder.files.get("profiler_metadata.json")
    return read_json(path, JobMetadata) if path else JobMetadata()


def group_hash(name: str) -> str:
    """The number by which HCCL's summaries know a group: two 32-bit polynomial hashes of its name, side by side."""
    high, low = (
        sum(ord(letter) * pow(base, power, 2**32) for power, letter in enumerate(reversed(name))) % 2**32
        for base in _HASH_BASES
    )
    return str(high * 2**32 + low)


class ClusterJob:
    """The captured ranks together. Whatever the output will lack is added to `warnings`."""

    def __init__(self, ranks: Mapping[int, RankDigest], warnings: list[str]) -> None:
        self._ranks, self._warnings = ranks, warnings
        self.callers: dict[GroupUse, list[int]] = defaultdict(list)
        """For each kind of call in each group, the captured ranks that made it."""
        for rank in sorted(ranks):
            for use in dict.fromkeys(ranks[rank].uses):
                self.callers[use].append(rank)
        recorded: dict[str, NamedGroup] = {}
        for digest in ranks.values():
            recorded |= digest.metadata.parallel_group_info
        self._named_groups = {group_hash(name): (name, group) for name, group in recorded.items()}
        stated = next(filter(None, (digest.metadata.distributed_args for digest in ranks.values())), {})
        self.distributed_args = {key: value for key, value in stated.items() if key != "rank"}
        self.indexes = self._parallel_indexes()

    def _parallel_indexes(self) -> dict[int, tuple[int, int, int]]:
        """Each rank's DP, PP and TP index, if the sizes are known. The tensor index changes fastest, as in Megatron."""
        arguments = self.distributed_args
        if not arguments:
            return {}
        tp, pp, dp = (
            arguments.get(f"{kind}_parallel_size") or 1 for kind in ("tensor_model", "pipeline_model", "data")
        )
        are_sizes = all(isinstance(size, int) and size > 0 for size in (tp, pp, dp))
        if are_sizes and max(self._ranks) < tp * pp * dp == arguments.get("world_size"):
            return {rank: (rank // tp % dp, rank // (tp * dp), rank % tp) for rank in self._ranks}
        self._warnings.append(
            "There are no DP, PP and TP indexes: those sizes in distributed_args do not make up the job."
        )
        return {}

    def groups(self) -> list[MappedGroup]:
        rows = []
        for (kind, hashed), callers in sorted(self.callers.items()):
            name, group = self._named_groups.get(hashed, ("", NamedGroup()))
            rows.append(MappedGroup(kind, sorted(group.global_ranks) or callers, hashed, name, group.group_name))
        return rows

    def _stages(self) -> list[list[int]]:
        """Ranks are of one stage if collectives join them, leaving out groups with two ranks of one pipeline."""
        rows = self.groups()
        pipelines = _unions(row.rank_set for row in rows if row.type == P2P and row.pg_name.lower().startswith("pp"))
        if not pipelines:
            return []
        collectives = [row.rank_set for row in rows if row.type == COLLECTIVE]
        within_stage = [ranks for ranks in collectives if all(len(pipeline & set(ranks)) < 2 for pipeline in pipelines)]
        return sorted(map(sorted, _unions(within_stage)))

    def step_rows(self) -> list[list[Any]]:
        """Step, type, index, figures and any parallel indexes: for each rank, then the longest in each stage."""
        stages = self._stages()
        stage_of = {rank: tuple(stage) for stage in stages for rank in stage}
        rows: list[list[Any]] = []
        by_stage = defaultdict(list)
        for rank, digest in self._ranks.items():
            for step, figures in digest.steps:
                rows.append([step, "rank", rank, *figures, *self.indexes.get(rank, ())])
                if stages:
                    by_stage[step, stage_of.get(rank, ())].append(figures)
        for (step, ranks), members in by_stage.items():
            known = ([value for value in column if value is not None] for column in zip(*members, strict=True))
            longest = [max(values, default=None) for values in known]
            rows.append([step, "stage", ranks, *longest, *(_NO_INDEXES if self.indexes else ())])
        return rows

    def links(self) -> dict[LinkKey, Traffic]:
        """Every rank's part of the matrix, under the job's rank numbers."""
        job_ranks = self._job_ranks()
        merged: dict[LinkKey, Traffic] = {}
        unplaced = set()
        for digest in self._ranks.values():
            for (step, kind, group, statistic, source, target), traffic in digest.links:
                sender, receiver = job_ranks.get((group, source)), job_ranks.get((group, target))
                if sender is None or receiver is None:
                    unplaced.add((group, source, target))
                else:
                    add_traffic(merged, (step, kind, group, statistic, sender, receiver), traffic)
        if unplaced:
            self._warnings.append(
                f"The matrix leaves out {counted(len(unplaced), 'link')} whose ranks are unknown. "
                "Profile every rank, or record parallel_group_info in the profiler's metadata."
            )
        return merged

    def _job_ranks(self) -> dict[tuple[str, int], int]:
        """By group and number in it. Without metadata, a rank's copies to itself give its number away."""
        job_ranks = {}
        for hashed, (_, named) in self._named_groups.items():
            for number, rank in enumerate(sorted(named.global_ranks)):
                job_ranks[hashed, number] = rank
        for rank, digest in self._ranks.items():
            for (_, _, group, _, source, target), _ in digest.links:
                if source == target:
                    job_ranks.setdefault((group, source), rank)
        return job_ranks


def _unions(groups: Iterable[list[int]]) -> list[set[int]]:
    """The unions of groups that share a rank."""
    unions: list[set[int]] = []
    for group in map(set, groups):
        touched = [union for union in unions if not union.isdisjoint(group)]
        unions = [union for union in unions if union.isdisjoint(group)]
        unions.append(group.union(*touched))
    return unions


def add_traffic(links: dict[LinkKey, Traffic], key: LinkKey, traffic: Traffic) -> None:
    if key in links:
        transport, call, size, time = links[key]
        traffic = transport, call, size + traffic[2], time + traffic[3]
    links[key] = traffic


def is_sample(statistic: str) -> bool:
    """Whether it is one call picked by its bandwidth, which the total of its op already counts."""
    return "top" in statistic or "middle" in statistic or "bottom" in statistic


def ratio(part: float, whole: float) -> float:
    return round(part / whole, _RATIO_DECIMALS) if whole else 0
