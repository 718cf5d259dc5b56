"""Nsight Systems SQLite exports. Tables and columns are probed by name, since each version has its own set."""

import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.readers import nvtx
from msprof_cli.readers.gpu import join_launches
from msprof_cli.readers.options import ReadOptions
from msprof_cli.readers.sqlite import Columns, Database, integer, key, open_database, time
from msprof_cli.readers.strings import Strings, Threads
from msprof_cli.trace.arrays import Names, names, subset, take
from msprof_cli.trace.model import Ints, Kind, Trace, constant_text
from msprof_cli.trace.stacking import concat

FORMAT = "nsys"
_KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
_COPIES = "CUPTI_ACTIVITY_KIND_MEMCPY"
_FILLS = "CUPTI_ACTIVITY_KIND_MEMSET"
_GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_CALL_TABLES = ("CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_DRIVER")
_COPY_NAMES = {1: "Memcpy HtoD", 2: "Memcpy DtoH", 8: "Memcpy DtoD", 9: "Memcpy HtoH", 10: "Memcpy PtoP"}
_PID_MASK = 0xFFFFFF


def read_nsys(path: Path, options: ReadOptions) -> Iterator[Trace]:
    """A trace for each process that has device work, ordered by device and then by pid."""
    with open_database(path) as database:
        strings, threads, processes = Strings(database, "StringIds"), Threads(), Threads()
        ranges, work, calls = database.together(
            partial(nvtx.read_ranges, database, threads),
            partial(_read_work, database, strings, processes),
            partial(_read_calls, database, strings, threads),
        )
        metadata = _metadata(database)
        autograd = frozenset(threads.numbers.get(thread, -1) for thread in _autograd_threads(database, strings)) - {-1}
        device_name = _device_name(database)

    # Correlation ids repeat between processes, so the split comes before any join.
    owner = np.array([processes.numbers.get(thread >> nvtx.PROCESS_SHIFT, -1) for thread in threads.numbers], np.int32)
    pids = list(processes.numbers)
    work_owner = work.pop("process").to_numpy()
    range_owner, call_owner = (take(owner, rows["thread"].to_numpy()) for rows in (ranges, calls))
    order = _rank_order(work, work_owner, pids)
    warnings = []
    if orphans := int((work_owner < 0).sum()):
        warnings.append(f"Device rows left out because they name no process: {orphans:,}.")
    for place, process in enumerate(order):
        if options.processes is None or place in options.processes:
            own_work, syncs = join_launches(subset(work, work_owner == process), subset(calls, call_owner == process))
            trace = Trace(
                path,
                FORMAT,
                None,
                own_work,
                subset(ranges, range_owner == process),
                syncs=syncs,
                autograd_threads=autograd,
                process=pids[process] & _PID_MASK,
                place=place,
                device_name=device_name,
                version=metadata.get("EXPORT_PRODUCT_VERSION"),
                simulated="SIMULATED" in metadata,
                warnings=warnings,
            )
            if process == order[-1]:
                del work, calls, ranges
            yield trace


def read_nsys_report(path: Path, options: ReadOptions) -> Iterator[Trace]:
    """A `.nsys-rep` file, which only Nsight Systems itself can open."""
    by_hand = shlex.join(
        ["nsys", "export", "--type", "sqlite", "--output", str(path.with_suffix(".sqlite")), str(path)]
    )
    if not (nsys := shutil.which("nsys")):
        raise InputError(path, "it must be exported first, and nsys is not on the PATH", f"Run: {by_hand}")
    with tempfile.TemporaryDirectory() as folder:
        export = Path(folder) / "export.sqlite"
        command = [nsys, "export", "--type", "sqlite", "--output", str(export), str(path.absolute())]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        if done.returncode or not export.exists():
            said = (done.stderr or done.stdout).strip().rpartition("\n")[2]
            raise InputError(
                path, f"nsys could not export it ({said})", f"Use an nsys at least as new, and run: {by_hand}"
            )
        for trace in read_nsys(export, options):
            trace.path = path
            yield trace


def _read_work(database: Database, strings: Strings, processes: Threads) -> pd.DataFrame:
    def scan(table: str, **more: str) -> Columns:
        database.require(table, "start", "end", "correlationId", "globalPid")
        columns = {
            "start": time("start"),
            "end": time("end"),
            "correlation": key("correlationId"),
            "process": (f"{integer('globalPid')} >> {nvtx.PROCESS_SHIFT}", processes.number),
            "device": (database.optional(table, "deviceId", 0), np.int16),
        }
        return database.scan(table, columns | {name: key(sql) for name, sql in more.items()})

    def named(rows: Columns, kind: Kind, name: Names | str, *, graph: bool = False) -> pd.DataFrame:
        count = len(rows["start"])
        name = constant_text(name, count) if isinstance(name, str) else name
        return pd.DataFrame(rows | {"name": name, "kind": np.int8(kind), "graph": graph}, copy=False)

    present = database.columns(_KERNELS)
    name = "demangledName" if "demangledName" in present or "shortName" not in present else "shortName"
    database.require(_KERNELS, name)
    kernels, copies = scan(_KERNELS, name=name), scan(_COPIES, name=database.optional(_COPIES, "copyKind"))
    direction, directions = pd.factorize(copies["name"])
    return concat(
        [
            named(kernels, Kind.COMPUTE, strings.names(kernels["name"])),
            named(copies, Kind.COPY, names([_COPY_NAMES.get(int(n), "Memcpy") for n in directions], direction)),
            named(scan(_FILLS), Kind.COPY, "Memset"),
            named(scan(_GRAPHS), Kind.COMPUTE, "CUDA graph (opaque replay)", graph=True),
        ]
    )


def _read_calls(database: Database, strings: Strings, threads: Threads) -> pd.DataFrame:
    parts = []
    for table in _CALL_TABLES:
        database.require(table, "start", "globalTid", "correlationId")
        rows = database.scan(
            table,
            {
                "start": time("start"),
                "end": time("end" if "end" in database.columns(table) else "start"),
                "thread": (integer("globalTid"), threads.number),
                "correlation": key("correlationId"),
                "name": key(database.optional(table, "nameId")),
            },
        )
        parts.append(pd.DataFrame(rows | {"name": strings.names(rows["name"])}, copy=False))
    return concat(parts)


def _rank_order(work: pd.DataFrame, owner: Ints, pids: list[int]) -> list[int]:
    def place(process: int) -> tuple[bool, int, int]:
        kernels = (owner == process) & (work["kind"].to_numpy() == Kind.COMPUTE)
        devices = np.bincount(work["device"].to_numpy()[kernels].clip(0), minlength=1)
        # A helper process that only copies must not shift the numbers of the real ranks.
        return not kernels.any(), int(devices.argmax()), pids[process]

    return sorted(range(len(pids)), key=place) if len(pids) > 1 else list(range(len(pids)))


def _metadata(database: Database) -> dict[str, str]:
    tables = [name for name in ("EXPORT_META_DATA", "META_DATA_EXPORT") if {"name", "value"} <= database.columns(name)]
    return {name: str(value) for table in tables for name, value in database.rows(f"SELECT name, value FROM {table}")}


def _autograd_threads(database: Database, strings: Strings) -> list[int]:
    if not {"globalTid", "nameId"} <= database.columns("ThreadNames"):
        return []
    query = f"SELECT globalTid FROM ThreadNames WHERE nameId IN {strings.ids_like('pt_autograd*')}"
    return [thread for (thread,) in database.rows(query)]


def _device_name(database: Database) -> str | None:
    """Which adapter a device id means is not settled, so this is the commonest name among them."""
    for table in ("TARGET_INFO_GPU", "TARGET_INFO_CUDA_GPU"):
        if "name" in database.columns(table):
            query = (
                f"SELECT CAST(name AS TEXT) FROM {table} GROUP BY 1 ORDER BY name LIKE '%NVIDIA%' DESC, count(*) DESC"
            )
            return next((name for (name,) in database.rows(query)), None)
    return None
