"""Nsight Systems SQLite exports. Tables and columns are probed by name, since each version has its own set."""

import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from msprof_cli.arrays import Arrays, Ints, factorize, find, take
from msprof_cli.columns import Columns, Names, id_column, number_column
from msprof_cli.errors import InputError, readable
from msprof_cli.notices import Notice, counted_notices, notice
from msprof_cli.readers.formats import HELPER, Family, Format, Listing, Probe, ReadOptions, Run, Source
from msprof_cli.readers.launches import LinkedCalls, LinkedWork, join_launches, without_versions
from msprof_cli.readers.nsys import nvtx
from msprof_cli.readers.sqlite import Database, Selected, SmallIds, Strings, integer, key, open_database, time, typed
from msprof_cli.readers.values import INT32_MAX, as_text
from msprof_cli.trace.host import is_stall
from msprof_cli.trace.model import NEVER, NO_TIME, Kind, Need, Trace, Work

FORMAT = "nsys"
_KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
_COPIES = "CUPTI_ACTIVITY_KIND_MEMCPY"
_FILLS = "CUPTI_ACTIVITY_KIND_MEMSET"
_GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_NODES = "CUDA_GRAPH_NODE_EVENTS"
_MOST_CLONINGS = 16  # A node is cloned once or twice, but damaged rows could form a loop.
_MOST_MULTIPROCESSORS = 10_000  # No GPU has so many, so the figure is damaged.
_CALL_TABLES = ("CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_DRIVER")
_COPY_NAMES = {1: "Memcpy HtoD", 2: "Memcpy DtoH", 8: "Memcpy DtoD", 9: "Memcpy HtoH", 10: "Memcpy PtoP"}
_REPORT_ENDINGS = (".nsys-rep", ".qdrep")
# A copy or a checkout stamps files in any order, moments apart. Starting and profiling a job again takes longer.
_MOMENTS_S = 10
# Large files are stamped further apart, by the time that it takes to copy them over a slow link.
_SLOW_COPY_BYTES_PER_S = 10e6
_PID_MASK = 0xFFFFFF
_REMEDIES = {
    "work": "Capture with nsys profile --trace=cuda,nvtx, while the model runs.",
    "modules": f"Run the model in {HELPER}, or pass --pytorch=functions-trace to nsys.",
    "ops": "Pass --pytorch=autograd-nvtx to nsys, or run the model under torch.autograd.profiler.emit_nvtx().",
    "launches": "Pass --trace=cuda,nvtx to nsys, and synchronise the device before recording starts.",
    "steps": f"Run the model in {HELPER}, or name your own ranges with --step-pattern.",
    "memory": "nsys does not see PyTorch's allocator. Capture with torch.profiler.profile(profile_memory=True).",
    "graph": "Pass --cuda-graph-trace=node to nsys. For the kernels' ops too, start it before the graphs are captured.",
}


class _WorkOfProcesses(LinkedWork):
    process: Ints = number_column(np.int32, -1)


class _GraphNodes(Columns):
    """A row for each node of a graph that was made, or cloned from an `original`."""

    start: Ints = number_column(np.int64, NO_TIME)
    thread: Ints = number_column(np.int32, -1)
    node: Ints = id_column()
    original: Ints = id_column()


def _read_export(source: Source, options: ReadOptions) -> list[Trace]:
    """A trace for each process that has device work, ordered by device and then by pid."""
    with open_database(source.path) as database:
        strings, threads, processes = Strings(database, "StringIds"), SmallIds(), SmallIds()
        ranges, work, calls = database.together(
            partial(nvtx.read_ranges, database, threads, options.needs),
            partial(_read_work, database, strings, processes, options.needs),
            partial(_read_calls, database, strings, threads),
        )
        nodes = _read_graph_nodes(database, threads)
        metadata = database.metadata("EXPORT_META_DATA") | database.metadata("META_DATA_EXPORT")
        shared_facts = Trace(
            source.path,
            FORMAT,
            None,
            autograd_threads=_autograd_threads(database, strings, threads),
            device_name=_device_name(database),
            epoch_ns=_session_start(database),
            multiprocessors=_multiprocessors(database),
            version=metadata.get("EXPORT_PRODUCT_VERSION"),
            simulated="SIMULATED" in metadata,
            notices=counted_notices(work_without_process=(work.process < 0).sum()),
        )

    # Correlation ids repeat between processes, so the split comes before any join.
    owner = np.array([processes.numbers.get(thread >> nvtx.PROCESS_SHIFT, -1) for thread in threads.numbers], np.int32)
    pids = list(processes.numbers)
    order = enumerate(_rank_order(work, pids))
    places = {process: place for place, process in order if options.processes is None or place in options.processes}
    # Each whole table gives way to its parts before the next is split, so that only one is ever held twice.
    ranges = _split(ranges, take(owner, ranges.thread), places)
    calls = _split(calls, take(owner, calls.thread), places)
    work = _split(work, work.process, places)
    traces = []
    for process, place in places.items():
        stalls = without_versions(calls[process][calls[process].name.where(is_stall)])
        joined, syncs, lost = join_launches(work.pop(process), calls.pop(process))
        joined = _with_capture_sites(joined, nodes[take(owner, nodes.thread) == process])
        trace = replace(shared_facts, work=joined, ranges=ranges[process], syncs=syncs, stalls=stalls, lost=lost)
        traces.append(replace(trace, process=pids[process] & _PID_MASK, place=place))
    return traces


def _split(rows: Any, owner: Ints, processes: Iterable[int]) -> dict[int, Any]:
    return {process: rows[owner == process] for process in processes}


def _read_report(source: Source, options: ReadOptions) -> list[Trace]:
    """A `.nsys-rep` file, which only Nsight Systems itself can open."""
    path = source.path.absolute()
    beside = path.with_suffix(".sqlite")
    by_hand = shlex.join(["nsys", *_export_arguments(path, beside, overwrite=beside.exists())])
    nsys = shutil.which("nsys")
    if not nsys:
        raise InputError(source.path, "it must be exported first, and nsys is not on the PATH", f"Run: {by_hand}")
    with tempfile.TemporaryDirectory() as folder:
        export = Path(folder) / "export.sqlite"
        command = [nsys, *_export_arguments(path, export, overwrite=False)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        if done.returncode or not export.exists():
            said = (done.stderr or done.stdout).strip().rpartition("\n")[2]
            remedy = f"If it was cut short, copy it again. Otherwise use an nsys at least as new, and run: {by_hand}"
            raise InputError(source.path, f"nsys could not export it ({said})", remedy)
        return [replace(trace, path=source.path) for trace in _read_export(replace(source, path=export), options)]


def _export_arguments(report: Path, export: Path, *, overwrite: bool) -> list[str]:
    arguments = ["export", "--type", "sqlite", "--output", str(export)]
    if overwrite:  # Unless told to, nsys refuses to replace an earlier export.
        arguments += ["--force-overwrite", "true"]
    return [*arguments, str(report)]


def _read_work(database: Database, strings: Strings, processes: SmallIds, needs: Need) -> _WorkOfProcesses:
    def scan(table: str, **columns: Selected) -> Arrays:
        database.require(table, "start", "end", "correlationId", "globalPid")
        if Need.GRAPH_IDS in needs or _NODES in database.tables:
            columns |= database.keys(table, graph_id="graphId", node_id="graphNodeId")
        if Need.COUNTERS in needs:
            grid = " * ".join(database.optional(table, f"grid{axis}", 0) for axis in "XYZ")
            columns["blocks"] = key(f"max(0, min({grid}, {INT32_MAX}))")
        return database.scan(
            table,
            start=time("start"),
            end=time("end"),
            link=key("correlationId"),
            process=Selected(f"{integer('globalPid')} >> {nvtx.PROCESS_SHIFT}", processes.number),
            device=typed(database.optional(table, "deviceId", 0), np.int16),
            stream=typed(database.optional(table, "streamId"), np.int32),
            **columns,
        )

    has_only_short_names = database.has(_KERNELS, "shortName") and not database.has(_KERNELS, "demangledName")
    name = "shortName" if has_only_short_names else "demangledName"
    database.require(_KERNELS, name)
    kernels = _WorkOfProcesses(**strings.with_names(scan(_KERNELS, name=key(name)), "name"))
    rows = scan(_COPIES, **database.keys(_COPIES, direction="copyKind"))
    direction, directions = factorize(rows.pop("direction"))
    copy_names = Names.of([_COPY_NAMES.get(number, "Memcpy") for number in directions.tolist()], direction)
    copies = _WorkOfProcesses(**rows, kind=Kind.COPY, name=copy_names)
    fills = _WorkOfProcesses(**scan(_FILLS), kind=Kind.COPY, name="Memset")
    graphs = _WorkOfProcesses(**scan(_GRAPHS), name="CUDA graph (opaque replay)", graph=True)
    return _WorkOfProcesses.concat([kernels, copies, fills, graphs])


def _read_calls(database: Database, strings: Strings, threads: SmallIds) -> LinkedCalls:
    parts = []
    for table in _CALL_TABLES:
        database.require(table, "start", "globalTid", "correlationId")
        end = time("end" if database.has(table, "end") else "start")
        columns = {"start": time("start"), "end": end, "thread": threads.of("globalTid"), "link": key("correlationId")}
        rows = database.scan(table, **columns, **database.keys(table, name="nameId"))
        parts.append(LinkedCalls(**strings.with_names(rows, "name")))
    return LinkedCalls.concat(parts)


def _read_graph_nodes(database: Database, threads: SmallIds) -> _GraphNodes:
    database.require(_NODES, "start", "globalTid", "graphNodeId")
    columns = {"start": time("start"), "thread": threads.of("globalTid"), "node": key("graphNodeId")}
    return _GraphNodes(**database.scan(_NODES, **columns, **database.keys(_NODES, original="originalGraphNodeId")))


def _with_capture_sites(work: Work, nodes: _GraphNodes) -> Work:
    """A replayed kernel's node is a clone. The first node of its line was made by the launch that was captured."""
    if not len(nodes):
        return work
    # Of several rows for one node, the row that names an original wins.
    nodes = nodes[np.argsort(nodes.original, kind="stable")]
    node = find(nodes.node, work.node_id)
    for _ in range(_MOST_CLONINGS):
        original = take(nodes.original, node)
        node = np.where(original > 0, find(nodes.node, original), node)
    return work.replace(capture_thread=take(nodes.thread, node), capture_launch=take(nodes.start, node, NO_TIME))


def _rank_order(work: _WorkOfProcesses, pids: list[int]) -> list[int]:
    def place(process: int) -> tuple[bool, int, int]:
        kernels = (work.process == process) & (work.kind == Kind.COMPUTE)
        devices = np.bincount(work.device[kernels].clip(0), minlength=1)
        # A helper process that only copies must not shift the numbers of the real ranks.
        return not kernels.any(), int(devices.argmax()), pids[process]

    return sorted(range(len(pids)), key=place) if len(pids) > 1 else list(range(len(pids)))


def _autograd_threads(database: Database, strings: Strings, threads: SmallIds) -> frozenset[int]:
    if not database.has("ThreadNames", "globalTid", "nameId"):
        return frozenset()
    named = database.rows(f"SELECT globalTid FROM ThreadNames WHERE nameId IN {strings.ids_like('pt_autograd*')}")
    return frozenset(threads.numbers[thread] for (thread,) in named if thread in threads.numbers)


def _session_start(database: Database) -> int:
    table = "TARGET_INFO_SESSION_START_TIME"
    if not database.has(table, "utcEpochNs"):
        return 0
    return int(database.value(f"SELECT min(max({integer('utcEpochNs', 0)}, 0), {NEVER}) FROM {table}") or 0)


def _multiprocessors(database: Database) -> int | None:
    if not database.has("TARGET_INFO_GPU", "smCount"):
        return None
    count = database.value(f"SELECT max({integer('smCount', 0)}) FROM TARGET_INFO_GPU")
    return count if count and 0 < count < _MOST_MULTIPROCESSORS else None


def _device_name(database: Database) -> str | None:
    """Which adapter a device id means is not settled, so this is the commonest name among them."""
    for table in ("TARGET_INFO_GPU", "TARGET_INFO_CUDA_GPU"):
        if database.has(table, "name"):
            order = "name LIKE '%NVIDIA%' DESC, count(*) DESC"
            return as_text(database.value(f"SELECT CAST(name AS TEXT) FROM {table} GROUP BY 1 ORDER BY {order}"))
    return None


def _is_export(probe: Probe) -> bool:
    return probe.has_table("StringIds")


def _is_report(probe: Probe) -> bool:
    return probe.path.suffix.lower() in _REPORT_ENDINGS


def _without_exported_reports(sources: list[Source], _listing: Listing) -> Run:
    exports = [source.path for source in sources if source.format == EXPORT]
    exported = {export.with_suffix("") for export in exports}
    kept = [source for source in sources if source.format == EXPORT or source.path.with_suffix("") not in exported]
    return Run(kept, notices=_stale_exports(exports))


def _stale_exports(exports: list[Path]) -> list[Notice]:
    """Profiling again replaces a report, but leaves the earlier export beside it."""
    beside = [(export, export.with_suffix(ending)) for export in exports for ending in _REPORT_ENDINGS]
    pairs = [(export, report) for export, report in beside if report.is_file()]
    all_bytes = sum(path.stat().st_size for pair in pairs for path in pair)
    notices = []
    for export, report in pairs:
        copying_s = (all_bytes - export.stat().st_size) / _SLOW_COPY_BYTES_PER_S
        if report.stat().st_mtime - export.stat().st_mtime > _MOMENTS_S + copying_s:
            command = shlex.join(["nsys", *_export_arguments(Path(report.name), Path(export.name), overwrite=True)])
            remedy = f"In its folder, run: {readable(command)}"
            notices.append(
                notice("stale_export", export=readable(export.name), report=readable(report.name), remedy=remedy)
            )
    return notices


NSYS = Family(FORMAT, "nsys exports", _without_exported_reports)
EXPORT = Format(FORMAT, NSYS, _is_export, _read_export, usual_names=r".*\.sqlite", remedies=_REMEDIES)
REPORT = Format(FORMAT, NSYS, _is_report, _read_report, remedies=_REMEDIES)
