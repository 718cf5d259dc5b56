"""Memory in an Ascend database, and in the three CSV tables of a text export."""

from collections.abc import Sequence

import numpy as np

from msprof_cli.arrays import Ints, Mask, rows_where, take
from msprof_cli.columns import Names
from msprof_cli.errors import InputError
from msprof_cli.readers.formats import Source
from msprof_cli.readers.sqlite import Database, Strings, integer, key, time
from msprof_cli.readers.tables import QUOTED_LETTERS, USE_ORIGINAL, Cells, TableLayout
from msprof_cli.readers.values import where_like
from msprof_cli.trace.model import NEVER, NO_TIME, Allocations, Memory, MemoryCurve

_KIB, _MIB = 2**10, 2**20
_MOST_BYTES = 2**60  # A damaged size is cut to this, so that it fits its column.
# The other series are CANN's own allocator (GE), the sum of the two, and the process.
_PYTORCH = "PTA"
# Under TASK_QUEUE_ENABLE=2 workspaces have an allocator and a series of their own. Otherwise they are among PyTorch's.
_WORKSPACE = "WORKSPACE"
# Among the components this is PyTorch's pool, but among the records it is the whole process.
_APP = "APP"
_RECORDS = TableLayout(
    {
        "component": ("component",),
        "time": ("timestampus",),
        "allocated": ("totalallocatedmb",),
        "reserved": ("totalreservedmb",),
        "device": ("devicetype",),
    },
    {"component": "Component", "time": "Timestamp(us)", "allocated": "Total Allocated(MB)"},
    "memory_record.csv",
)
_BLOCKS = TableLayout(
    {
        "name": ("name",),
        "size": ("sizekb",),
        "start": ("allocationtimeus",),
        "end": ("releasetimeus",),
        "device": ("devicetype",),
    },
    {"name": "Name", "size": "Size(KB)"},
    "operator_memory.csv",
)
_COMPONENTS = TableLayout(
    {"component": ("component",), "reserved": ("totalreservedmb",)},
    {"component": "Component", "reserved": "Total Reserved(MB)"},
    "npu_module_mem.csv",
)
MEMORY_FILES = [layout.usual_name for layout in (_RECORDS, _BLOCKS, _COMPONENTS)]


def _in_order(curve: MemoryCurve) -> MemoryCurve:
    curve = curve[(curve.time != NO_TIME) & (curve.allocated >= 0)]
    return curve[np.argsort(curve.time, kind="stable")]


def _with_workspaces(own: MemoryCurve, workspaces: MemoryCurve) -> MemoryCurve:
    """The sum of the two at each record of either. Before its first record, PyTorch's is as at that one."""
    both = MemoryCurve.concat([own, workspaces])
    order = np.argsort(both.time, kind="stable")
    is_own = order < len(own)
    last_own, last_workspace = (np.cumsum(is_own) - 1).clip(0), np.cumsum(~is_own) - 1
    allocated = own.allocated[last_own] + take(workspaces.allocated, last_workspace, 0)
    reserved = own.reserved[last_own] + take(workspaces.reserved.clip(0), last_workspace, 0)
    return MemoryCurve(
        time=both.time[order], allocated=allocated, reserved=np.where(own.reserved[last_own] < 0, -1, reserved)
    )


def _memory(
    series: Sequence[MemoryCurve], blocks: Allocations, process: int | None, components: dict[str, int]
) -> Memory | None:
    """`series` are PyTorch's and the workspaces'."""
    curve, workspaces = map(_in_order, series)
    if not len(curve):
        return None
    if len(workspaces):
        curve = _with_workspaces(curve, workspaces)
    blocks = blocks[(blocks.start != NO_TIME) & (blocks.size > 0)]
    blocks = blocks.replace(end=np.where(blocks.end == NO_TIME, NEVER, blocks.end))
    outside = {name: size for name, size in components.items() if name not in (_APP, "", "TOTAL") and size > 0}
    return Memory(curve, blocks, int(curve.allocated[0]), process_bytes=process or None, components=outside)


def database_memory(database: Database, strings: Strings) -> Memory | None:
    database.require("MEMORY_RECORD", "component", "timestamp", "totalAllocated", "totalReserved")
    totals = {"time": time("timestamp"), "allocated": key("totalAllocated"), "reserved": key("totalReserved")}
    on_device = _fullest_device(database)
    curves = [
        MemoryCurve(
            **database.scan("MEMORY_RECORD", f"component IN {strings.ids_like(name)} AND {on_device}", **totals)
        )
        for name in (_PYTORCH, _WORKSPACE)
    ]
    database.require("OP_MEMORY", "name", "size", "allocationTime", "releaseTime", "streamPtr")
    columns = {"start": time("allocationTime"), "end": time("releaseTime"), "size": key("size"), "name": key("name")}
    rows = database.scan("OP_MEMORY", f"streamPtr IS NOT NULL AND {on_device}", **columns)
    blocks = Allocations(**strings.with_names(rows, "name"))
    process, components = None, {}
    if database.has("NPU_MEM", "type", "hbm", "ddr"):
        used = f"{integer('hbm', 0)} + {integer('ddr', 0)}"
        process = database.value(f"SELECT max({used}) FROM NPU_MEM WHERE type IN {strings.ids_like('app')}")
    if database.has("NPU_MODULE_MEM", "moduleId", "totalReserved") and "ENUM_MODULE" in database.tables:
        query = f"SELECT CAST(name AS TEXT), max({integer('totalReserved', 0)}) FROM NPU_MODULE_MEM"
        components = dict(database.rows(f"{query} JOIN ENUM_MODULE ON id = moduleId WHERE name NOTNULL GROUP BY 1"))
    return _memory(curves, blocks, process, components)


def _fullest_device(database: Database) -> str:
    """A condition on rows. Of a process's devices, the one with the highest peak runs out first."""
    if not (database.has("MEMORY_RECORD", "deviceId") and database.has("OP_MEMORY", "deviceId")):
        return "TRUE"
    fullest = f"SELECT deviceId FROM MEMORY_RECORD ORDER BY {integer('totalAllocated', 0)} DESC LIMIT 1"
    return f"deviceId IS ({fullest})"


def text_memory(source: Source) -> Memory | None:
    records, blocks, components = _read(source, _RECORDS), _read(source, _BLOCKS), _read(source, _COMPONENTS)
    if records is None:
        return None
    times = records.times("time")
    records.are_rounded("time", times)
    curve = MemoryCurve(
        time=times, allocated=_bytes(records, "allocated", _MIB), reserved=_bytes(records, "reserved", _MIB)
    )
    series = records.columns["component"]
    process = int(curve.reserved[where_like(series, f"(?i)^{_APP}$")].max(initial=0))
    most_reserved = _most_reserved(components) if components else {}
    devices = records.names("device")
    fullest = devices.values()[curve.allocated.argmax()] if len(curve) else None
    allocations = _text_blocks(blocks, fullest) if blocks else Allocations()
    on_device = _is_on(devices, fullest)
    curves = [curve[on_device & where_like(series, f"(?i)^{name}$")] for name in (_PYTORCH, _WORKSPACE)]
    return _memory(curves, allocations, process, most_reserved)


def _read(source: Source, layout: TableLayout) -> Cells | None:
    path = source.companion(layout.usual_name)
    return layout.read(path) if path else None


def _most_reserved(cells: Cells) -> dict[str, int]:
    sizes = zip(map(str.upper, cells.texts("component")), _bytes(cells, "reserved", _MIB).tolist(), strict=True)
    return dict(sorted(sizes))  # The largest size of each component comes last, and so stands.


def _is_on(devices: Names, device: str | None) -> Mask:
    """A row that names no device is on any."""
    return ~devices.where(lambda name: bool(name and device) and name.lower() != str(device).lower())


def _text_blocks(cells: Cells, device: str | None) -> Allocations:
    start, end = cells.times("start"), cells.times("end")
    cells.are_rounded("start", start)
    blocks = Allocations(start=start, end=end, size=_bytes(cells, "size", _KIB), name=cells.names("name"))
    is_of_cann = blocks.name.where(lambda name: name.lower().startswith("cann::"))
    return blocks[~is_of_cann & _is_on(cells.names("device"), device)]


def _bytes(cells: Cells, column: str, unit: int) -> Ints:
    """-1 for an empty cell."""
    numbers = cells.numbers(column)
    unread = rows_where(np.isnan(numbers) & ~where_like(cells.columns[column], "(?i)^(|N/A|NAN)$"))
    if len(unread):
        example = cells.texts(column)[unread[0]][:QUOTED_LETTERS]
        raise InputError(
            cells.path, f"line {cells.lines[unread[0]]} has {example!r} where a size belongs", USE_ORIGINAL
        )
    sizes = np.nan_to_num(numbers, nan=-1).clip(-1, _MOST_BYTES / unit) * unit
    return np.asarray(sizes.round().clip(min=-1), np.int64)
