"""HCCL calls from an Ascend database or communication.json. Peers and links are given as indexes into the group."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from msprof_cli.errors import InputError
from msprof_cli.notices import left_out, notice
from msprof_cli.readers.ascend.folders import ASCEND, METADATA_PATHS, job_metadata, stage_in
from msprof_cli.readers.formats import Format, Probe, ReadOptions, Source
from msprof_cli.readers.sqlite import Database, Strings, typed
from msprof_cli.readers.tables import TableLayout
from msprof_cli.readers.values import as_count, as_dict, as_rank, as_ranks, as_text, read_json
from msprof_cli.trace.calls import (
    DEFAULT_GROUP,
    MOST_RANKS,
    NONE,
    P2P_OPS,
    Call,
    Dump,
    LinkTraffic,
    StepTimes,
    call_table,
    op_of,
)
from msprof_cli.trace.model import NEVER, NO_TIME, Trace
from msprof_cli.trace.waits import waited_by_transit

_NAME = re.compile(r"(.*?[A-Za-z])_+\d+_(-?\d{1,18})(?:_\d+)?")
MATRIX_FILE = "communication_matrix.json"
STEP_SUMMARY = "step_trace_time.csv"
_STEP_TIMES = TableLayout(
    {"step": ("step",), "compute": ("computing",), "exposed": ("communicationnotoverlapped",), "idle": ("free",)},
    {"compute": "Computing", "exposed": "Communication(Not Overlapped)", "idle": "Free"},
    STEP_SUMMARY,
)
SUB_TASKS = "COMMUNICATION_TASK_INFO"
_LONGEST_PART_NS = NEVER // 4  # The sum of a step's three parts must still be a time.


def group_hash(name: str) -> str:
    """What HCCL calls a group where it does not give the name."""
    high = low = 0
    for character in name:
        high, low = (high * 29 + ord(character)) % 2**32, (low * 131 + ord(character)) % 2**32
    return str(high << 32 | low)


def _call(name: str, group: str | None, start: int, end: int) -> Call:
    match = _NAME.fullmatch(name.partition("@")[0])
    api, sequence = (match[1], as_count(match[2])) if match else (name, NONE)
    return Call(name, api, op_of(api), group or DEFAULT_GROUP, sequence=sequence, start=start, end=end)


def _finish(path: Path, dump: Dump, calls: list[Call], metadata: dict[str, Any]) -> Dump:
    for name, info in as_dict(metadata.get("parallel_group_info")).items():
        dump.roles[name] = as_text(as_dict(info).get("group_name"))
        if ranks := as_ranks(as_dict(info).get("global_ranks")):
            dump.members[name] = ranks
    dump.stage = stage_in(metadata)
    names = {group_hash(name): name for name in dump.members}
    timed = sorted((call for call in calls if 0 <= call.start <= call.end < NEVER), key=lambda call: call.start)
    if len(timed) < len(calls):
        dump.notices.append(notice("impossible_times", path=str(path), count=len(calls) - len(timed)))
    for call in timed:
        call.group = names.get(call.group or "", call.group)
    dump.links = [link._replace(group=names.get(link.group, link.group)) for link in dump.links]
    dump.calls = call_table(timed)
    return dump


def database_calls(database: Database, strings: Strings, metadata: dict[str, Any]) -> Dump:
    dump, calls = Dump(), _operations(database, strings)
    if calls and database.has(SUB_TASKS, "opId", "srcRank", "dstRank"):
        _add_peers(database, calls, dump)
        dump.links = _links(database, calls)
    return _finish(database.path, dump, list(calls.values()), metadata)


def _operations(database: Database, strings: Strings) -> dict[int, Call]:
    table = "COMMUNICATION_OP"
    if table not in database.tables:
        return {}
    database.require(table, "opName", "startNs", "endNs")
    columns = ("opId", "opName", "groupName", "startNs", "endNs", "count", "dataType")
    rows = database.scan(table, **{name: typed(database.optional(table, name), np.int64) for name in columns})
    names, groups = strings.names(rows.pop("opName")).values("?"), strings.names(rows.pop("groupName")).values()
    numbers = [column.tolist() for column in rows.values()]
    dtypes = _enum(database, "ENUM_HCCL_DATA_TYPE")
    calls: dict[int, Call] = {}
    has_ids = database.has(table, "opId")
    for name, group, op_id, start, end, count, dtype in zip(names, groups, *numbers, strict=True):
        call = calls[op_id if has_ids else len(calls)] = _call(name, group, start, end)
        is_uneven = call.op in ("all_to_all", "send_recv") or call.api.endswith(("gatherV", "GatherV", "catterV"))
        if count > 0 and not is_uneven:
            call.shape, call.dtype = f"[{count}]", dtypes.get(dtype)
    return calls


def _enum(database: Database, table: str) -> dict[int, str]:
    if not database.has(table, "id", "name"):
        return {}
    return dict(database.rows(f"SELECT id, CAST(name AS TEXT) FROM {table} WHERE name NOT IN ('N/A', 'INVALID_TYPE')"))


def _add_peers(database: Database, calls: dict[int, Call], dump: Dump) -> None:
    """`srcRank` is the rank's own side, even on a receive."""
    query = f"""SELECT opId, min(srcRank), min(dstRank), max(dstRank) FROM {SUB_TASKS}
        WHERE srcRank != dstRank AND srcRank BETWEEN 0 AND {MOST_RANKS} AND dstRank BETWEEN 0 AND {MOST_RANKS}
        GROUP BY opId"""
    for op_id, own_index, lowest, highest in database.rows(query):
        if call := calls.get(op_id):
            dump.own_index[call.group or ""] = as_rank(own_index)
            if call.op in P2P_OPS and lowest == highest:
                call.peer = as_rank(lowest)


def _links(database: Database, calls: dict[int, Call]) -> list[LinkTraffic]:
    if "TASK" not in database.tables or not database.has(SUB_TASKS, "globalTaskId", "size"):
        return []
    media = _enum(database, "ENUM_HCCL_LINK_TYPE")
    # Each replay of a graph repeats its tasks' ids in both tables.
    once = f"SELECT * FROM {SUB_TASKS} WHERE size > 0 GROUP BY globalTaskId"
    query = f"""SELECT opId, srcRank, dstRank, {database.optional(SUB_TASKS, "linkType")}, count(*), total(size),
            total(endNs - startNs)
        FROM TASK JOIN ({once}) USING (globalTaskId) WHERE size > 0 AND srcRank != dstRank AND endNs > startNs
        GROUP BY 1, 2, 3, 4, CAST(size AS INT)"""
    return _summed(
        _link(calls[key].group, source, target, media.get(medium), transfers, size, time)
        for key, source, target, medium, transfers, size, time in database.rows(query)
        if key in calls
    )


def _link(
    group: str | None, source: Any, target: Any, medium: str | None, count: int, size: float, ns: float
) -> LinkTraffic | None:
    ends = as_rank(source), as_rank(target)
    if NONE in ends or ends[0] == ends[1] or not (1 <= size < NEVER and 1 <= ns < NEVER):
        return None
    return LinkTraffic(group or DEFAULT_GROUP, *ends, medium or "link", count, int(size), int(ns))


def _summed(links: Iterable[LinkTraffic | None]) -> list[LinkTraffic]:
    """Transfers within a factor of two in size are taken together."""
    totals: dict[tuple[object, ...], LinkTraffic] = {}
    for link in filter(None, links):
        key = (*link[:4], (link.size_bytes // link.transfers).bit_length())
        if before := totals.get(key):
            link = link._replace(
                transfers=link.transfers + before.transfers,
                size_bytes=link.size_bytes + before.size_bytes,
                time_ns=link.time_ns + before.time_ns,
            )
        totals[key] = link
    return list(totals.values())


def _in_units(value: Any, scale: int) -> int:
    """A figure in whole nanoseconds or bytes. The whole part is scaled apart, since a double would round it."""
    if type(value) not in (int, float) or not 0 <= value < NEVER / scale:
        return NO_TIME
    return int(int(value) * scale + round(value % 1 * scale))


def _entries(content: Any) -> list[tuple[int, str, dict[str, Any]]]:
    """The step, name and record of each operation in communication.json or communication_matrix.json."""
    return [
        (as_count(step.removeprefix("step")), name, as_dict(record))
        for step, kinds in as_dict(content).items()
        for operations in as_dict(kinds).values()
        for name, record in as_dict(operations).items()
        if "total" not in name.lower()
    ]


class TimedEntry(NamedTuple):
    step: int
    name: str
    start: int
    end: int
    transit_ns: int


def timed_entries(content: Any) -> list[TimedEntry]:
    """The operations in communication.json."""
    entries = []
    for step, name, record in _entries(content):
        times = as_dict(record.get("Communication Time Info"))
        start = _in_units(times.get("Start Timestamp(us)"), 1000)
        elapsed = _in_units(times.get("Elapse Time(ms)"), 10**6)
        transit = _in_units(times.get("Transit Time(ms)"), 10**6)
        entries.append(TimedEntry(step, name, start, start + elapsed, transit))
    return entries


def _is_communication_json(probe: Probe) -> bool:
    return probe.path.name == "communication.json"


def _read_communication_json(source: Source, _options: ReadOptions) -> list[Trace]:
    dump = listed_calls(source.path, source)
    if summary := source.companion(STEP_SUMMARY):
        dump.steps = _step_times(summary)
    return [Trace(source.path, source.format.name, None, dump=dump)]


def _step_times(path: Path) -> list[StepTimes]:
    """The profiler's own summary stands in for the kernels."""
    try:
        cells = _STEP_TIMES.read(path)
        times = [cells.times(name).clip(0, _LONGEST_PART_NS).tolist() for name in ("compute", "exposed", "idle")]
    except InputError:
        return []
    rows = zip(cells.whole_numbers("step", NONE).tolist(), *times, strict=True)
    return [StepTimes(step, busy + exposed + idle, busy, exposed, idle) for step, busy, exposed, idle in rows]


def listed_calls(path: Path, source: Source) -> Dump:
    """From communication.json."""
    content = read_json(path)
    if type(content) is not dict:
        raise InputError(path, "it does not hold steps of communication", "Pass the file that the profiler exported.")
    dump, calls = Dump(), []
    for entry in timed_entries(content):
        calls.append(_call(entry.name, entry.name.partition("@")[2], entry.start, entry.end))
        calls[-1].step = entry.step
        calls[-1].waited = int(waited_by_transit(np.array(entry.end - entry.start), np.array(entry.transit_ns)))
    if matrix := source.companion(MATRIX_FILE):
        try:
            dump.links = _matrix_links(read_json(matrix))
        except InputError as error:
            dump.notices.append(left_out(error))
    return _finish(path, dump, calls, job_metadata(source))


def _matrix_links(content: Any) -> list[LinkTraffic]:
    links = {}
    for step, name, record in _entries(content):
        for ends in record:
            figures = as_dict(record[ends])
            source, _, target = ends.partition("-")
            size = _in_units(figures.get("Transit Size(MB)"), 10**6)
            time = _in_units(figures.get("Transit Time(ms)"), 10**6)
            medium = as_text(figures.get("Transport Type"))
            # One operation can be listed as both the fastest and the slowest.
            key = step, ends, as_text(figures.get("Op Name")) or name
            links[key] = _link(name.partition("@")[2], source, target, medium, 1, size, time)
    return _summed(links.values())


COMMUNICATION_JSON = Format(
    "ascend-communication",
    ASCEND,
    _is_communication_json,
    _read_communication_json,
    companions=[MATRIX_FILE, STEP_SUMMARY, *METADATA_PATHS],
    preference=2.5,
    has_work=False,
)
