"""The job's tables, from ranks in database form."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import export
from .db_reader import DatabaseDigest, Rows
from .groups import JobGroups
from .links import TOTAL, LinkKey, Traffic, add_traffic, is_sample, job_links
from .modes import CSV_FILES, TABLES
from .selection import Wanted
from .step_times import MegatronSizes, distributed_args, step_rows

_Tables = dict[str, Sequence[Sequence[Any]]]


def job_tables(
    ranks: Mapping[int, DatabaseDigest],
    groups: JobGroups,
    sizes: MegatronSizes | None,
    wanted: Wanted,
    warnings: list[str],
) -> _Tables:
    digests = ranks.values()
    steps = step_rows({rank: own.steps for rank, own in ranks.items()}, groups.stages(), sizes)
    no_indexes = () if sizes else (0, 0, 0)
    arguments = distributed_args(own.metadata for own in digests)
    tables: _Tables = {
        "ClusterStepTraceTime": [(*row[:2], _label(row[2]), *row[3:], *no_indexes) for row in steps],
        "CommunicationGroupMapping": [(row.type, _label(row.rank_set), *row[2:]) for row in groups.mapping()],
        "HostInfo": list(dict(host for own in digests for host in own.hosts).items()),
        "RankDeviceMap": [device for own in digests for device in own.devices],
        "ClusterBaseInfo": [("distributed_args", json.dumps(arguments))] if arguments else [],
    }
    if wanted.calls:
        tables["ClusterCommunicationTime"] = [row for own in digests for row in own.times]
        tables["ClusterCommunicationBandwidth"] = [row for own in digests for row in own.bandwidths]
    if wanted.links:
        links = job_links({rank: own.links for rank, own in ranks.items()}, groups, warnings)
        tables["ClusterCommunicationMatrix"] = _matrix(links)
    return tables


def write_job_tables(folder: Path, tables: _Tables, *, also_csv: bool) -> list[Path]:
    """A table with no rows is left out, and an earlier one of its name goes."""
    path = folder / export.DATABASE
    export.write_rows(path, {name: (TABLES[name], rows) if rows else None for name, rows in tables.items()})
    copies = {
        file: export.csv_bytes(list(TABLES[name]), tables[name]) if tables[name] else None
        for name, file in CSV_FILES.items()
        if also_csv and name in tables
    }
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
