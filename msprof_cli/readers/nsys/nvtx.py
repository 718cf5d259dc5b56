"""The NVTX ranges of an Nsight Systems export. Each op range has its own text, so texts are cut in Arrow."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from msprof_cli.arrays import Ints, Mask, group
from msprof_cli.columns import Names
from msprof_cli.readers.sqlite import Database, SmallIds, integer
from msprof_cli.readers.values import operand_shapes
from msprof_cli.trace.cleaning import UNNAMED
from msprof_cli.trace.model import NO_TIME, UNNAMED_DOMAIN, Need, Origin, Ranges

TABLE = "NVTX_EVENTS"
PROCESS_SHIFT = 24
_RANGE_TYPES = "59, 60, 70, 71"
_DOMAIN_CREATED = 75
_MOST_DIGITS = 9  # A longer sequence number may not fit in 32 bits.
_SESSION = "ANALYSIS_DETAILS"
_SIZES = re.compile(r"\[[][\d, ]*\]")
_SHIFT = re.compile(r"-?1?\d{1,18}")  # Up to a time in UTC, and within 64 bits.


def read_ranges(database: Database, threads: SmallIds, needs: Need) -> Ranges:
    """The ranges of every process in the file."""
    if TABLE not in database.tables:
        return Ranges()
    database.require(TABLE, "start", "end", "eventType", "text", "globalTid")
    text = "text"
    if database.has(TABLE, "textId"):
        text = "ifnull(text, (SELECT value FROM StringIds WHERE id = textId))"
    domain = database.optional(TABLE, "domainId", 0)
    query = (
        f"SELECT {integer('start', NO_TIME)}, {integer('end', NO_TIME)}, {integer('globalTid')}, {domain}, "
        f"CAST(ifnull({text}, '') AS BLOB) FROM {TABLE} WHERE eventType IN ({_RANGE_TYPES})"
    )
    domains = _Domains(database, f"SELECT {integer('globalTid')}, {domain}, CAST({text} AS TEXT) FROM {TABLE}")
    session = _read_session(database)

    def ranges(batch: pa.RecordBatch) -> Ranges:
        start, end, thread_id, domain_id = (column.to_numpy() for column in batch.columns[:4])
        if session:
            start, end = session.reopened(start, end)
        label, sequence, is_op, sizes = _split_labels(batch.column(4))
        return Ranges(
            start=start,
            end=end,
            thread=threads.number(thread_id),
            label=label,
            origin=np.where(is_op, Origin.OP, Origin.NVTX),
            domain=domains.names(thread_id >> PROCESS_SHIFT, domain_id),
            sequence=sequence,
            input_shapes=_shapes(sizes) if Need.WORK in needs else None,
        )

    return Ranges.concat(ranges(batch) for batch in database.batches(query) if batch.num_rows)


class _Session(NamedTuple):
    """When recording began and stopped on the system's clock, and when it began on the clock of the events."""

    began: int
    stopped: int
    zero: int

    def reopened(self, start: Ints, end: Ints) -> tuple[Ints, Ints]:
        """nsys ends a range that was never closed on the system's clock. A pushed one starts on that clock too."""
        ahead = self.began - self.zero
        unclosed = (end > self.stopped - ahead) & (end >= self.began) & (end <= self.stopped)
        # A started range ends just as recording stops, and a pushed one with its thread's last mark.
        pushed = unclosed & (end != self.stopped) & (start >= self.began)
        return np.where(pushed, start - ahead, start), np.where(unclosed, NO_TIME, end)


def _read_session(database: Database) -> _Session | None:
    if not database.has(_SESSION, "startTime", "stopTime"):
        return None
    spans = database.rows(f"SELECT {integer('startTime')}, {integer('stopTime')} FROM {_SESSION}")
    if len(spans) != 1 or not 0 < spans[0][0] < spans[0][1]:
        return None
    began, stopped = spans[0]
    # The export's --ts-shift and --ts-normalize move both clocks.
    shift = database.metadata("META_DATA_EXPORT").get("EXPORT_CONFIG_TIME_SHIFT") or ""
    return _Session(began, stopped, int(shift) if _SHIFT.fullmatch(shift) else 0)


class _Domains:
    """Domain names by process and id. They cost a separate scan, so that waits until one is needed."""

    def __init__(self, database: Database, query: str) -> None:
        self._database, self._query = database, f"{query} WHERE eventType = {_DOMAIN_CREATED}"
        self._names: dict[tuple[int, int], str] | None = None

    def names(self, process: Ints, domain: Ints) -> Names | None:
        if not domain.any():
            return None
        if self._names is None:
            created = self._database.rows(self._query)
            self._names = {(thread >> PROCESS_SHIFT, number): name for thread, number, name in created}
        codes, first = group(process, domain)
        texts: list[str | None] = []
        for owner, number in zip(process[first].tolist(), domain[first].tolist(), strict=True):
            # A slice of a capture can lack the row that names a domain.
            name = self._names.get((owner, number)) or f"{UNNAMED_DOMAIN}{number}"
            texts.append(name if number else None)
        return Names.of(texts, codes)


def _split_labels(texts: pa.Array) -> tuple[Names, Ints, Mask, pa.Array]:
    """Cut `aten::addmm, seq = 45, op_id = 99, sizes = ...` into the name, the sequence number and the sizes."""
    head = pc.list_element(pc.split_pattern(texts, b", input_op_ids = ", max_splits=1), 0)
    around_sizes = pc.split_pattern(head, b", sizes = ", max_splits=1)
    head = pc.list_element(pc.split_pattern(pc.list_element(around_sizes, 0), b", op_id = ", max_splits=1), 0)
    parts = pc.split_pattern(head, b", seq = ", max_splits=1)
    labels = pc.list_element(parts, 0)

    sequence = np.full(len(texts), -1, np.int32)
    has_sequence = pc.list_value_length(parts).to_numpy() == 2
    digits = pc.list_element(parts.filter(has_sequence), 1).view(pa.string())
    sound = pc.and_(pc.ascii_is_decimal(digits), pc.less_equal(pc.binary_length(digits), _MOST_DIGITS))
    sequence[has_sequence] = pc.if_else(sound, digits, "-1").cast(pa.int32()).to_numpy()

    distinct = labels.dictionary_encode()
    decoded = [label.decode(errors="replace") or UNNAMED for label in distinct.dictionary.to_pylist()]
    is_op = pc.binary_length(labels).to_numpy() < pc.binary_length(texts).to_numpy()
    return Names.of(decoded, distinct.indices.to_numpy()), sequence, is_op, around_sizes


def _shapes(around_sizes: pa.Array) -> Names | None:
    has_sizes = pc.list_value_length(around_sizes).to_numpy() == 2
    if not has_sizes.any():
        return None
    distinct = pc.list_element(around_sizes.filter(has_sizes), 1).dictionary_encode()
    matches = [_SIZES.match(text.decode(errors="replace")) for text in distinct.dictionary.to_pylist()]
    codes = np.full(len(has_sizes), -1, np.int32)
    codes[has_sizes] = distinct.indices.to_numpy()
    return Names.of([operand_shapes(sizes[0]) if sizes else None for sizes in matches], codes)
