"""Communication calls, in the same form for every kind of dump, so that one matcher serves them all."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from itertools import chain, islice
from math import nan
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from msprof_cli.notices import Notice

NONE = -1
"""No step, peer, root, sequence number or time."""
ANY_SOURCE = -2
MOST_RANKS = 1 << 20  # No job is so large, so a higher rank is damage.
DEFAULT_GROUP = "default"

SEND, RECEIVE, SEND_RECEIVE = "send", "receive", "send_receive"
P2P_OPS = ("send", "recv", "send_recv")
ROOT_SENDS = ("broadcast", "scatter")
ROOT_RECEIVES = ("reduce", "gather")
ROOTED_OPS = ROOT_SENDS + ROOT_RECEIVES

_MOST_FRAMES = 24  # So many tell call sites apart, and a deep stack would swell every call.
_LIBRARY = re.compile(r"(^|/)(torch|torch_npu|msprobe|mindspore)/|^<|(^|/)(threading|runpy|contextlib)\.py$")
# A name is searched for these in order, so each stands before those that are a part of it.
_COMPOUND_OPS = ("send_recv", "reduce_scatter", "all_reduce", "all_gather", "all_to_all")
_SIMPLE_OPS = ("broadcast", "scatter", "gather", "reduce", "send", "recv")
_OP_OF_WORD = {op.replace("_", ""): op for op in ("barrier", *_COMPOUND_OPS, *_SIMPLE_OPS)} | {"receive": "recv"}

Summary = tuple[float, float, float, float]
"""A tensor's Max, Min, Mean and Norm. NaN stands for a figure that is not known, so a NaN in a tensor reads Inf."""
NO_SUMMARY: Summary = (nan, nan, nan, nan)
STATISTICS = ("max", "min", "mean", "norm")


class State(IntEnum):
    FINISHED = 0
    UNFINISHED = 1
    UNKNOWN = 2
    """The dump looks the same whether the call finished or timed out."""


@lru_cache(maxsize=4096)
def op_of(api: str) -> str:
    """What an API does on the wire: `all_gather` for `_allgather_base`. An unknown API stands for itself."""
    letters = re.sub("[^a-z]", "", api.lower())
    return next((op for word, op in _OP_OF_WORD.items() if word in letters), api)


def opposite(direction: str) -> str:
    return {SEND: RECEIVE, RECEIVE: SEND}.get(direction, direction)


class Call(msgspec.Struct, gc=False):
    """One call, or one item of a batch."""

    name: str
    api: str
    op: str
    group: str | None = None
    step: int = NONE
    sequence: int = NONE
    """The backend's own count of the group's collectives."""
    peer: int = NONE
    root: int = NONE
    tag: int = 0
    reduce_op: str | None = None
    shape: str | None = None
    """Given only where it must be the same on every member."""
    dtype: str | None = None
    module: str | None = None
    site: str | None = None
    """The user's frames, innermost first, one a line: `train.py:167 in sync_loss`."""
    state: int = State.FINISHED
    blocking: bool = True
    start: int = NONE
    end: int = NONE
    waited: int = 0
    """How long it is known to have waited, by its own sub-tasks. The next four are as in `PeerWaits`."""
    awaited: int = NONE
    awaited_ns: int = 0
    others_ns: int = 0
    awaited_at_once: int = 0
    precision_index: float = nan
    pieces: list[float] | None = None
    """At the root of a scatter or gather, each member's summary in turn."""
    sent: Summary = NO_SUMMARY
    received: Summary = NO_SUMMARY


_TEXT = pa.dictionary(pa.int32(), pa.string())
_COLUMN_TYPES = {
    **dict.fromkeys(("name", "api", "op", "group", "reduce_op", "shape", "dtype", "module", "site"), _TEXT),
    **dict.fromkeys(("step", "sequence", "tag", "start", "end", "waited", "awaited_ns", "others_ns"), pa.int64()),
    **dict.fromkeys(("awaited", "awaited_at_once", "peer", "root"), pa.int32()),
    "state": pa.int8(),
    "blocking": pa.bool_(),
    "precision_index": pa.float64(),
    "pieces": pa.list_(pa.float64()),
}


def call_table(calls: Sequence[Call]) -> pa.Table:
    """Calls as columns. A summary becomes four, such as `sent_max`."""
    fields = Call.__struct_fields__
    transposed = list(zip(*map(msgspec.structs.astuple, calls), strict=True)) or [()] * len(fields)
    columns = {}
    for name, values in zip(fields, transposed, strict=True):
        if name in _COLUMN_TYPES:
            columns[name] = pa.array(values, _COLUMN_TYPES[name])
        else:
            summaries = np.full((len(values), len(STATISTICS)), nan)
            if values.count(NO_SUMMARY) < len(values):  # Most dumps have no values, and so are spared this.
                summaries = np.fromiter(chain.from_iterable(values), float, summaries.size).reshape(summaries.shape)
            columns |= {f"{name}_{statistic}": summaries[:, n] for n, statistic in enumerate(STATISTICS)}
    return pa.table(columns)


class Onset(NamedTuple):
    """A record at which values went wrong on one rank: they became NaN or Inf, or parted from the baseline's."""

    step: int
    name: str
    module: str | None
    site: str | None
    next_call: int
    """The position of this call, or of the first one after this op, among the rank's calls."""
    arose_here: bool
    """Unset if the wrong values arrived from elsewhere."""
    detail: str


class LinkTraffic(NamedTuple):
    """Transfers of about one size between two members of a group, by their indexes in it."""

    group: str
    source: int
    target: int
    medium: str
    transfers: int
    size_bytes: int
    time_ns: int


class StagePattern(NamedTuple):
    """What tells stages apart: only the first multiplies before it receives, and a middle one sends the most."""

    messages_per_step: int
    receives_first: bool


class StepTimes(NamedTuple):
    step: int
    wall_ns: int
    compute_ns: int
    exposed_ns: int
    idle_ns: int
    first_work: int = NONE
    """When the device began it."""


@dataclass
class Dump:
    """One rank's calls, in the order in which it made them, and what else its dump tells."""

    calls: pa.Table = field(default_factory=lambda: call_table([]))
    issuers: list[tuple[int, int]] = field(default_factory=list)
    """Where the calls run on the host, and have no kernel: the thread and time at which each was issued."""
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The global ranks of each group that the dump spells out, in the order in which the groups were made."""
    own_index: dict[str, int] = field(default_factory=dict)
    """This rank's index in groups whose members are not spelled out."""
    progress: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The last sequence number that was enqueued, and the last that finished, on each group."""
    possible_groups: dict[str, list[str]] = field(default_factory=dict)
    """For a stand-in name among the calls' groups, the groups that it may be."""
    records: dict[int, int] = field(default_factory=dict)
    """How many records of any kind each dumped step has."""
    roles: dict[str, str | None] = field(default_factory=dict)
    """What the job calls each group, such as dp."""
    steps: list[StepTimes] = field(default_factory=list)
    stage: int | None = None
    stage_pattern: StagePattern | None = None
    world_size: int = 0
    backend: str | None = None
    from_start: bool = True
    """Unset when early calls have been dropped from the log."""
    overflow: Onset | None = None
    divergence: Onset | None = None
    compared: bool = False
    """A baseline was given, and has a record in common with this rank's."""
    links: list[LinkTraffic] = field(default_factory=list)
    simulated: bool = False
    notices: list[Notice] = field(default_factory=list)
    losses: list[Notice] = field(default_factory=list)
    """What was left out of the capture that the calls come from."""


@lru_cache(maxsize=1 << 14)
def frame_text(file: str, line: int, function: str) -> str | None:
    """None for a frame of the framework itself. Folders are dropped, since they differ between hosts."""
    file = file.replace("\\", "/")
    return None if _LIBRARY.search(file) else f"{file.rpartition('/')[2]}:{line} in {function}".replace("\n", " ")


def site_text(frames: Iterable[str | None]) -> str | None:
    return "\n".join(islice(filter(None, frames), _MOST_FRAMES)) or None
