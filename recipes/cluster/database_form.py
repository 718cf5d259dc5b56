"""Ranks' summaries in database form: reading each as rows, and writing the job's tables."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msprof_cli import limits
from msprof_cli.errors import InputError, readable
from msprof_cli.readers.files import COPY_AGAIN
from msprof_cli.readers.sqlite import Database, open_database

from . import export
from .job import (
    ANALYSIS_DB,
    COLLECTIVE,
    FIGURES,
    P2P,
    TOTAL,
    ClusterJob,
    LinkKey,
    NamedGroup,
    RankDigest,
    RankFolder,
    RankLinks,
    Traffic,
    Wanted,
    add_traffic,
    decode_json,
    is_sample,
    ratio,
    read_metadata,
)
from .modes import CSV_FILES, TABLES

Rows = list[tuple[Any, ...]]
_TIMES = ("elapse_time", "transit_time", "wait_time", "synchronization_time", "idle_time")
_PACKETS = ("package_size", "count", "total_duration")
_BANDWIDTHS = ("transit_size", "transit_time", "bandwidth", "large_packet_ratio", *_PACKETS)
_CALL = ("hccl_op_name", "group_name")
_OPTIONAL = ("preparing", "op_name")
_IS_P2P = " OR ".join(f"hccl_op_name LIKE '%{word}%'" for word in ("send", "receive", "recv"))


@dataclass
class DatabaseDigest(RankDigest):
    times: Rows = field(default_factory=list)
    bandwidths: Rows = field(default_factory=list)
    hosts: Rows = field(default_factory=list)
    devices: Rows = field(default_factory=list)


def read_database_form(folder: RankFolder, wanted: Wanted) -> DatabaseDigest:
    digest = DatabaseDigest(read_metadata(folder), [], [], [])
    with open_database(folder.files[ANALYSIS_DB]) as database:
        if steps := _checked_query(database, wanted, "StepTraceTime", (), tuple(FIGURES)):
            digest.steps = [(row[0], row[1:]) for row in database.rows(f"SELECT * FROM {steps}")]
        if times := _checked_query(database, wanted, "CommAnalyzerTime", _CALL, ("start_timestamp", *_TIMES)):
            kind = f"CASE WHEN {_IS_P2P} THEN '{P2P}' ELSE '{COLLECTIVE}' END"
            digest.uses = database.rows(f"SELECT DISTINCT {kind}, group_name FROM {times}")
            digest.times = _times(database, times, folder.rank) if wanted.calls else []
        if wanted.calls:
            digest.bandwidths = _bandwidths(database, wanted, folder.rank)
        if wanted.links:
            digest.links = _links(database, wanted)
    if folder.profile_db:
        with open_database(folder.profile_db) as database:
            _add_description(digest, database, folder)
    return digest


def _checked_query(
    database: Database, wanted: Wanted, table: str, texts: tuple[str, ...], numbers: tuple[str, ...]
) -> str | None:
    """SQL for the step and these columns of the wanted rows, once they are checked. None if there is no such table."""
    if table not in database.tables:
        return None
    present = database.columns(table)
    database.require(table, *(name for name in (*texts, *numbers) if name not in _OPTIONAL))
    is_bad = " OR ".join(f"{name} >= ''" for name in numbers if name in present)  # Text sorts after every number.
    ((count, bad),) = database.rows(f"SELECT count(*), total({is_bad}) FROM {table}")
    limits.enforce("rows", count, database.path)
    if bad:
        raise InputError(database.path, f"table {table} has text where a number belongs", COPY_AGAIN)
    step = "CAST(step AS TEXT)" if "step" in present else "'step'"
    values = {name: f"ifnull(CAST({name} AS TEXT), '')" for name in texts} | {name: name for name in numbers}
    values |= {name: name if name in present else "NULL" for name in _OPTIONAL if name in values}
    columns = ", ".join(f"{value} AS {name}" for name, value in values.items())
    where = "1" if wanted.step is None else f"{step} IN ('{wanted.step}', 'step{wanted.step}')"
    return f"(SELECT {step} AS step, {columns} FROM {table} WHERE {where})"


def _times(database: Database, source: str, rank: int) -> Rows:
    """Each call, and a total for each step and group. Only totals have ratios, as in msprof-analyze."""
    figures, sums = ", ".join(_TIMES), ", ".join(f"total({name})" for name in _TIMES)
    rows = database.rows(
        f"SELECT step, ?, hccl_op_name, group_name, start_timestamp, {figures}, 0, 0 FROM {source}", rank
    )
    for step, group, *times in database.rows(f"SELECT step, group_name, {sums} FROM {source} GROUP BY 1, 2"):
        _, transit, wait, synchronization, _ = times
        ratios = ratio(synchronization, synchronization + transit), ratio(wait, wait + transit)
        rows.append((step, rank, TOTAL, group, 0, *times, *ratios))
    return rows


def _bandwidths(database: Database, wanted: Wanted, rank: int) -> Rows:
    source = _checked_query(database, wanted, "CommAnalyzerBandwidth", (*_CALL, "transport_type"), _BANDWIDTHS)
    if not source:
        return []
    figures = ", ".join(_BANDWIDTHS)
    rows = database.rows(f"SELECT step, ?, hccl_op_name, group_name, transport_type, {figures} FROM {source}", rank)
    by_transport = defaultdict(list)
    for row in rows:
        by_transport[row[0], row[3], row[4]].append(row)
    for (step, group, transport), alike in by_transport.items():
        rows += [(step, rank, TOTAL, group, transport, *total) for total in _bandwidth_totals(alike)]
    return rows


def _bandwidth_totals(rows: Rows) -> Rows:
    """One for each size of packet. A call has a row for each size too, and all of those repeat its size and time."""
    calls, packets = {}, defaultdict(list)
    for _, _, call, _, _, size, time, _, _, packet, count, duration in rows:
        calls[call] = size, time
        packets[packet].append((count, duration))
    size, time = _sums(calls.values())
    return [(size, time, ratio(size, time), 0, packet, *_sums(sent)) for packet, sent in packets.items()]


def _sums(rows: Iterable[tuple[Any, ...]]) -> list[float]:
    return [sum(filter(None, column)) for column in zip(*rows, strict=True)]


def _links(database: Database, wanted: Wanted) -> RankLinks:
    texts = (*_CALL, "src_rank", "dst_rank", "transport_type", "op_name")
    source = _checked_query(database, wanted, "CommAnalyzerMatrix", texts, ("transit_size", "transit_time"))
    if not source:
        return []
    if database.rows(f"SELECT 1 FROM {source} WHERE src_rank NOT GLOB '[0-9]*' OR dst_rank NOT GLOB '[0-9]*' LIMIT 1"):
        raise InputError(database.path, "table CommAnalyzerMatrix has a link that is not between two ranks", COPY_AGAIN)
    # A statistic's name tells the kinds of call apart, and the job's table has no column for the kind.
    key = "step, '', group_name, hccl_op_name, CAST(src_rank AS INT), CAST(dst_rank AS INT)"
    traffic = "transport_type, op_name, ifnull(transit_size, 0), ifnull(transit_time, 0)"
    return [(row[:6], row[6:]) for row in database.rows(f"SELECT {key}, {traffic} FROM {source}")]


def _add_description(digest: DatabaseDigest, database: Database, folder: RankFolder) -> None:
    if groups := database.metadata("META_DATA").get("parallel_group_info"):
        digest.metadata.parallel_group_info |= decode_json(database.path, groups, dict[str, NamedGroup])
    if {"HOST_INFO", "RANK_DEVICE_MAP"} <= database.tables:
        digest.hosts = database.rows("SELECT CAST(hostUid AS TEXT), CAST(hostName AS TEXT) FROM HOST_INFO LIMIT 1")
        devices = database.rows("SELECT rankId, deviceId FROM RANK_DEVICE_MAP")
        digest.devices = [(*device, host, readable(folder.path)) for host, _ in digest.hosts for device in devices]


def write_database_form(
    folder: Path, ranks: Mapping[int, DatabaseDigest], job: ClusterJob, wanted: Wanted, *, also_csv: bool
) -> list[Path]:
    """A table with no rows is left out, and an earlier one of its name goes."""
    digests = ranks.values()
    no_indexes = () if job.indexes else (0, 0, 0)
    tables: dict[str, Rows] = {
        "ClusterStepTraceTime": [(*row[:2], _label(row[2]), *row[3:], *no_indexes) for row in job.step_rows()],
        "CommunicationGroupMapping": [(row.type, _label(row.rank_set), *row[2:]) for row in job.groups()],
        "HostInfo": list(dict(host for digest in digests for host in digest.hosts).items()),
        "RankDeviceMap": [device for digest in digests for device in digest.devices],
        "ClusterBaseInfo": [("distributed_args", json.dumps(job.distributed_args))] if job.distributed_args else [],
    }
    if wanted.calls:
        tables["ClusterCommunicationTime"] = [row for digest in digests for row in digest.times]
        tables["ClusterCommunicationBandwidth"] = [row for digest in digests for row in digest.bandwidths]
    if wanted.links:
        tables["ClusterCommunicationMatrix"] = _matrix(job.links())

    path = folder / export.DATABASE
    export.write_rows(path, {name: (TABLES[name], rows) if rows else None for name, rows in tables.items()})
    copies = {}
    for name, file in CSV_FILES.items():
        if also_csv and name in tables:
            copies[file] = export.csv_bytes(list(TABLES[name]), tables[name])
    return [path, *export.write_files(folder, copies)]


def _label(ranks: int | Sequence[int]) -> str:
    return str(ranks) if isinstance(ranks, int) else f"({','.join(map(str, ranks))})"


def _matrix(links: dict[LinkKey, Traffic]) -> Rows:
    totals: dict[LinkKey, Traffic] = {}
    for (step, kind, group, statistic, source, target), traffic in links.items():
        if not is_sample(statistic):
            add_traffic(totals, (step, kind, group, TOTAL, source, target), traffic)
    return [
        (step, statistic, group, source, target, transport, call, size, time, size / time if time else 0)
        for (step, _, group, statistic, source, target), (transport, call, size, time) in (links | totals).items()
    ]
