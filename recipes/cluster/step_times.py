"""Where each rank's steps went, and the longest of each figure in a pipeline stage."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .metadata import JobMetadata
from .modes import COLUMNS

FIGURES = COLUMNS["step_times"]
"""Each figure's column in a database, and its heading in a CSV file."""
_NO_INDEXES = ("NA", "NA", "NA")


class StepTime(NamedTuple):
    step: str | None
    figures: Sequence[float | None]


class MegatronSizes(NamedTuple):
    tp: int
    dp: int

    def indexes(self, rank: int) -> tuple[int, int, int]:
        """DP, PP and TP. The tensor index changes fastest, then the data index."""
        return rank // self.tp % self.dp, rank // (self.tp * self.dp), rank % self.tp


def distributed_args(metadata: Iterable[JobMetadata]) -> dict[str, Any]:
    stated = next((own.distributed_args for own in metadata if own.distributed_args), {})
    return {key: value for key, value in stated.items() if key != "rank"}


def megatron_sizes(arguments: Mapping[str, Any], last_rank: int, warnings: list[str]) -> MegatronSizes | None:
    if not arguments:
        return None
    tp, pp, dp = (arguments.get(f"{kind}_parallel_size") or 1 for kind in ("tensor_model", "pipeline_model", "data"))
    are_sizes = all(isinstance(size, int) and size > 0 for size in (tp, pp, dp))
    if are_sizes and last_rank < tp * pp * dp == arguments.get("world_size"):
        return MegatronSizes(tp, dp)
    warnings.append("There are no DP, PP and TP indexes: those sizes in distributed_args do not make up the job.")
    return None


def step_rows(
    times: Mapping[int, list[StepTime]], stages: list[list[int]], sizes: MegatronSizes | None
) -> list[list[Any]]:
    """Step, type, index and the figures; then, given `sizes`, three indexes. A stage's index is its ranks."""
    stage_of = {rank: tuple(stage) for stage in stages for rank in stage}
    rows: list[list[Any]] = []
    by_stage = defaultdict(list)
    for rank, own in times.items():
        for step, figures in own:
            rows.append([step, "rank", rank, *figures, *(sizes.indexes(rank) if sizes else ())])
            by_stage[step, stage_of.get(rank, ())].append(figures)
    for (step, ranks), members in by_stage.items() if stages else ():
        known = ([value for value in column if value is not None] for column in zip(*members, strict=True))
        longest = [max(values, default=None) for values in known]
        rows.append([step, "stage", ranks, *longest, *(_NO_INDEXES if sizes else ())])
    return rows
