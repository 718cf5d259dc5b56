"""Nsight Systems SQLite exports. Tables and columns are probed by name, since each version has its own set."""

import shlex
import shutil
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from msprof_cli.errors import InputError, readable
from msprof_cli.notices import counted_notices, notice
from msprof_cli.readers.formats import HELPER, Family, Format, Listing, Probe, ReadOptions, Run, Source
from msprof_cli.readers.gpu import join_launches, without_version
from msprof_cli.readers.legacy.arrays import Names, find, names, renamed, subset, take, where_text
from msprof_cli.readers.legacy.model import Ints, Trace, constant_text, stall_table
from msprof_cli.readers.legacy.stacking import concat
from msprof_cli.readers.nsys import nvtx
from msprof_cli.readers.sqlite import Columns, Database, integer, key, open_database, time
from msprof_cli.readers.strings import Strings, Threads
from msprof_cli.trace.host import is_stall
from msprof_cli.trace.model import NO_TIME, Kind, Need

FORMAT = "nsys"
_KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
_COPIES = "CUPTI_ACTIVITY_KIND_MEMCPY"
_FILLS = "CUPTI_ACTIVITY_KIND_MEMSET"
_GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_NODES = "CUDA_GRAPH_NODE_EVENTS"
_MOST_CLONINGS = 16
_CALL_TABLES = ("CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_DRIVER")
_COPY_NAMES = {1: "Memcpy HtoD", 2: "Memcpy DtoH", 8: "Memcpy DtoD", 9: "Memcpy HtoH", 10: "Memcpy PtoP"}
_SAME_TIME_S = 2
_PID_MASK = 0xFFFFFF
_IDS = {"graph_id": "graphId", "node_id": "graphNodeId"}
_REMEDIES = {
    "work": "Capture with nsys profile --trace=cuda,nvtx, while the model runs.",
    "modules": f"Run the model in {HELPER}, or pass --pytorch=functions-trace to nsys.",
    "ops": "Pass --pytorch=autograd-nvtx to nsys, or run the model under torch.autograd.profiler.emit_nvtx().",
    "launches": "Pass --trace=cuda,nvtx to nsys, and synchronise the device before recording starts.",
    "steps": f"Run the model in {HELPER}, or name your own ranges with --step-pattern.",
    "memory": "nsys does not see PyTorch's allocator. Capture with torch.profiler.profile(profile_memory=True).",
    "graph": "Pass --cuda-graph-trace=node to nsys. For the kernels' ops too, start it before the graphs are captured.",
}


def _read_export(source: Source, options: ReadOptions) -> list[Trace]:
    """A trace for each process that has device work, ordered by device and then by pid."""
    with open_database(source.path) as database:
        strings, threads, processes = Strings(database, "StringIds"), Threads(), Threads()
        ranges, work, calls = database.together(
            partial(nvtx.read_ranges, database, threads, options.needs),
            partial(_read_work, database, strings, processes, options.needs),
            partial(_read_calls, database, strings, threads),
        )
        nodes = _read_graph_nodes(database, threads)
        metadata = database.metadata("EXPORT_META_DATA") | database.metadata("META_DATA_EXPORT")
        autograd = frozenset(threads.numbers.get(thread, -1) for thread in _autograd_threads(database, strings)) - {-1}
        device_name, epoch_ns = _device_name(database), _session_start(database)
        multiprocessors = _multiprocessors(database)

    # Correlation ids repeat between processes, so the split comes before any join.
    owner = np.array([processes.numbers.get(thread >> nvtx.PROCESS_SHIFT, -1) for thread in threads.numbers], np.int32)
    pids = list(processes.numbers)
    work_owner = work.pop("process").to_numpy()
    order = enumerate(_rank_order(work, work_owner, pids))
    chosen = {place: process for place, process in order if options.processes is None or place in options.processes}
    # Each whole table gives way to its parts before the next is split, so that only one is ever held twice.
    ranges = _split(ranges, take(owner, ranges["thread"].to_numpy()), chosen)
    calls = _split(calls, take(owner, calls["thread"].to_numpy()), chosen)
    work = _split(work, work_owner, chosen)
    traces = []
    for place, process in chosen.items():
        stalls = stall_table(subset(calls[place], where_text(calls[place]["name"], is_stall)))
        stalls["name"] = renamed(stalls["name"], without_version)
        own_work, syncs, lost = join_launches(work.pop(place), calls.pop(place))
        own_work = _with_capture_sites(own_work, subset(nodes, take(owner, nodes["thread"].to_numpy()) == process))
        trace = Trace(
            source.path,
            FORMAT,
            None,
            own_work,
            ranges[place],
            syncs=syncs,
            stalls=stalls,
            multiprocessors=multiprocessors,
            lost=lost,
            epoch_ns=epoch_ns,
            autograd_threads=autograd,
            process=pids[process] & _PID_MASK,
            place=place,
            device_name=device_name,
            version=metadata.get("EXPORT_PRODUCT_VERSION"),
            simulated="SIMULATED" in metadata,
            notices=counted_notices(work_without_process=(work_owner < 0).sum()),
        )
        traces.append(trace)
    return traces


def _split(rows: pd.DataFrame, owner: Ints, processes: dict[int, int]) -> dict[int, pd.DataFrame]:
    return {place: subset(rows, owner == process) for place, process in processes.items()}


def _read_report(source: Source, options: ReadOptions) -> list[Trace]:
    """A `.nsys-rep` file, which only Nsight Systems itself can open."""
    path, export_to = source.path.absolute(), ["export", "--type", "sqlite", "--output"]
    beside = path.with_suffix(".sqlite")
    # Unless told to, nsys refuses to replace an earlier export.
    overwrite = ["--force-overwrite", "true"] if beside.exists() else []
    by_hand = shlex.join(["nsys", *export_to, str(beside), *overwrite, str(path)])
    if not (nsys := shutil.which("nsys")):
        raise InputError(source.path, "it must be exported first, and nsys is not on the PATH", f"Run: {by_hand}")
    with tempfile.TemporaryDirectory() as folder:
        export = Path(folder) / "export.sqlite"
        command = [nsys, *export_to, str(export), str(path)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        if done.returncode or not export.exists():
            said = (done.stderr or done.stdout).strip().rpartition("\n")[2]
            remedy = f"If it was cut short, copy it again. Otherwise use an nsys at least as new, and run: {by_hand}"
            raise InputError(source.path, f"nsys could not export it ({said})", remedy)
        return [replace(trace, path=source.path) for trace in _read_export(replace(source, path=export), options)]


def _read_work(database: Database, strings: Strings, processes: Threads, needs: Need) -> pd.DataFrame:
    def scan(table: str, **more: str) -> Columns:
        database.require(table, "start", "end", "correlationId", "globalPid")
        columns = {
            "start": time("start"),
            "end": time("end"),
            "correlation": key("correlationId"),
            "process": (f"{integer('globalPid')} >> {nvtx.PROCESS_SHIFT}", processes.number),
            "device": (database.optional(table, "deviceId", 0), np.int16),
            "stream": (database.optional(table, "streamId"), np.int32),
        }
        if Need.GRAPH_IDS in needs or _NODES in database.tables:
            more |= {name: database.optional(table, column) for name, column in _IDS.items()}
        if Need.COUNTERS in needs:
            grid = " * ".join(database.optional(table, f"grid{axis}", 0) for axis in "XYZ")
            more["blocks"] = f"CAST(max(0, min({grid}, {2**31 - 1})) AS INT)"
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


def _read_graph_nodes(database: Database, threads: Threads) -> pd.DataFrame:
    """A row for each node of a graph that was made, or cloned from an `original`."""
    database.require(_NODES, "start", "globalTid", "graphNodeId")
    columns = {"start": time("start"), "thread": (integer("globalTid"), threads.number), "node": key("graphNodeId")}
    original = key(database.optional(_NODES, "originalGraphNodeId"))
    return pd.DataFrame(database.scan(_NODES, columns | {"original": original}), copy=False)


def _with_capture_sites(work: pd.DataFrame, nodes: pd.DataFrame) -> pd.DataFrame:
    """A replayed kernel's node is a clone. The first node of its line was made by the launch that was captured."""
    if nodes.empty:
        return work
    # Of several rows for one node, the one that names an original wins.
    nodes = nodes.sort_values("original", kind="stable")
    ids, original = nodes["node"].to_numpy(), nodes["original"].to_numpy()
    node = find(ids, work["node_id"].to_numpy())
    for _ in range(_MOST_CLONINGS):
        source = take(original, node)
        node = np.where(source > 0, find(ids, source), node)
    thread, launch = take(nodes["thread"].to_numpy(), node), take(nodes["start"].to_numpy(), node, NO_TIME)
    return work.assign(capture_thread=thread.astype(np.int32), capture_launch=launch)


def _rank_order(work: pd.DataFrame, owner: Ints, pids: list[int]) -> list[int]:
    def place(process: int) -> tuple[bool, int, int]:
        kernels = (owner == process) & (work["kind"].to_numpy() == Kind.COMPUTE)
        devices = np.bincount(work["device"].to_numpy()[kernels].clip(0), minlength=1)
        # A helper process that only copies must not shift the numbers of the real ranks.
        return not kernels.any(), int(devices.argmax()), pids[process]

    return sorted(range(len(pids)), key=place) if len(pids) > 1 else list(range(len(pids)))


def _autograd_threads(database: Database, strings: Strings) -> list[int]:
    if not {"globalTid", "nameId"} <= database.columns("ThreadNames"):
        return []
    query = f"SELECT globalTid FROM ThreadNames WHERE nameId IN {strings.ids_like('pt_autograd*')}"
    return [thread for (thread,) in database.rows(query)]


def _session_start(database: Database) -> int:
    name = "TARGET_INFO_SESSION_START_TIME"
    rows = (
        database.rows(f"SELECT {integer('utcEpochNs', 0)} FROM {name}")
        if "utcEpochNs" in database.columns(name)
        else []
    )
    return min(max(rows[0][0], 0), 2**62) if rows else 0


def _multiprocessors(database: Database) -> int | None:
    if "smCount" not in database.columns("TARGET_INFO_GPU"):
        return None
    ((count,),) = database.rows(f"SELECT max({integer('smCount', 0)}) FROM TARGET_INFO_GPU")
    return count if count and 0 < count < 10_000 else None


def _device_name(database: Database) -> str | None:
    """Which adapter a device id means is not settled, so this is the commonest name among them."""
    for table in ("TARGET_INFO_GPU", "TARGET_INFO_CUDA_GPU"):
        if "name" in database.columns(table):
            query = (
                f"SELECT CAST(name AS TEXT) FROM {table} GROUP BY 1 ORDER BY name LIKE '%NVIDIA%' DESC, count(*) DESC"
            )
            return next((name for (name,) in database.rows(query)), None)
    return None


def _is_export(probe: Probe) -> bool:
    return "StringIds" in probe.tables


def _is_report(probe: Probe) -> bool:
    return probe.path.suffix.lower() in (".nsys-rep", ".qdrep")


def _without_exported_reports(sources: list[Source], _listing: Listing) -> Run:
    exported = {source.path.with_suffix("") for source in sources if source.format == EXPORT}
    run = Run([source for source in sources if source.format == EXPORT or source.path.with_suffix("") not in exported])
    for export in (source.path for source in sources if source.format == EXPORT):
        report = export.with_suffix(".nsys-rep")
        if report.is_file() and report.stat().st_mtime > export.stat().st_mtime + _SAME_TIME_S:
            run.notices.append(notice("stale_export", export=readable(export.name), report=readable(report.name)))
    return run


NSYS = Family(FORMAT, "nsys exports", _without_exported_reports)
EXPORT = Format(FORMAT, NSYS, _is_export, _read_export, usual_names=r".*\.sqlite", remedies=_REMEDIES)
REPORT = Format(FORMAT, NSYS, _is_report, _read_report, remedies=_REMEDIES)
