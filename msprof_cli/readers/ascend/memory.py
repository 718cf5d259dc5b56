"""Memory in an Ascend database, and in the three CSV tables of a text export."""

import numpy as np
import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.readers.formats import Source
from msprof_cli.readers.legacy.arrays import where_text
from msprof_cli.readers.legacy.memory import NEVER_FREED, Memory
from msprof_cli.readers.legacy.model import Ints
from msprof_cli.readers.sqlite import Database, integer, key, time
from msprof_cli.readers.strings import Strings
from msprof_cli.readers.tables import USE_ORIGINAL, Cells, TableLayout
from msprof_cli.trace.model import NO_TIME

# The other series are CANN's own allocator (GE), the sum of the two, and the process.
_PYTORCH = "PTA"
# Among the components this is PyTorch's pool, but among the records it is the whole process.
_APP = "APP"
_RECORDS = TableLayout(
    {
        "component": ("component",),
        "time": ("timestampus",),
        "allocated": ("totalallocatedmb",),
        "reserved": ("totalreservedmb",),
    },
    {"component": "Component", "time": "Timestamp(us)", "allocated": "Total Allocated(MB)"},
    "memory_record.csv",
)
_BLOCKS = TableLayout(
    {"name": ("name",), "size": ("sizekb",), "start": ("allocationtimeus",), "end": ("releasetimeus",)},
    {"name": "Name", "size": "Size(KB)"},
    "operator_memory.csv",
)
_COMPONENTS = TableLayout(
    {"component": ("component",), "reserved": ("totalreservedmb",)},
    {"component": "Component", "reserved": "Total Reserved(MB)"},
    "npu_module_mem.csv",
)
MEMORY_FILES = [layout.usual_name for layout in (_RECORDS, _BLOCKS, _COMPONENTS)]


def _memory(
    curve: pd.DataFrame, blocks: pd.DataFrame, process: int | None, components: dict[str, int]
) -> Memory | None:
    curve = curve[(curve["time"] != NO_TIME) & (curve["allocated"] >= 0)].sort_values("time", kind="stable")
    if curve.empty:
        return None
    blocks = blocks[(blocks["start"] != NO_TIME) & (blocks["size"] > 0)].reset_index(drop=True)
    blocks = blocks.assign(end=blocks["end"].replace(NO_TIME, NEVER_FREED), thread=-1)
    outside = {name: size for name, size in components.items() if name not in (_APP, "", "TOTAL") and size > 0}
    return Memory(
        curve.reset_index(drop=True), blocks, int(curve["allocated"].iloc[0]), False, process or None, outside
    )


def database_memory(database: Database, strings: Strings) -> Memory | None:
    database.require("MEMORY_RECORD", "component", "timestamp", "totalAllocated", "totalReserved")
    totals = {"time": time("timestamp"), "allocated": key("totalAllocated"), "reserved": key("totalReserved")}
    curve = database.scan("MEMORY_RECORD", totals, f"component IN {strings.ids_like(_PYTORCH)}")
    database.require("OP_MEMORY", "name", "size", "allocationTime", "releaseTime", "streamPtr")
    columns = {"start": time("allocationTime"), "end": time("releaseTime"), "size": key("size"), "name": key("name")}
    blocks = database.scan("OP_MEMORY", columns, "streamPtr IS NOT NULL")
    process, components = None, {}
    if {"type", "hbm", "ddr"} <= database.columns("NPU_MEM"):
        used = f"{integer('hbm', 0)} + {integer('ddr', 0)}"
        ((process,),) = database.rows(f"SELECT max({used}) FROM NPU_MEM WHERE type IN {strings.ids_like('app')}")
    if {"moduleId", "totalReserved"} <= database.columns("NPU_MODULE_MEM") and "ENUM_MODULE" in database.tables:
        query = f"SELECT CAST(name AS TEXT), max({integer('totalReserved', 0)}) FROM NPU_MODULE_MEM"
        components = dict(database.rows(f"{query} JOIN ENUM_MODULE ON id = moduleId WHERE name NOTNULL GROUP BY 1"))
    named = pd.DataFrame(blocks | {"name": strings.names(blocks["name"])})
    return _memory(pd.DataFrame(curve).astype(np.int64), named, process, components)


def text_memory(source: Source) -> Memory | None:
    records, blocks, components = (
        layout.read(path) if (path := source.companion(layout.usual_name)) else None
        for layout in (_RECORDS, _BLOCKS, _COMPONENTS)
    )
    if records is None:
        return None
    times = records.times("time")
    records.are_rounded("time", times)
    sizes = {name: _bytes(records, name, 2**20) for name in ("allocated", "reserved")}
    series = records.rows["component"].str.upper().to_numpy()
    process = int(sizes["reserved"][series == _APP].max(initial=0))
    most = {}
    if components is not None:
        reserved = pd.Series(_bytes(components, "reserved", 2**20), components.rows["component"].str.upper())
        most = {str(name): int(size) for name, size in reserved.groupby(level=0).max().items()}
    return _memory(pd.DataFrame({"time": times} | sizes)[series == _PYTORCH], _text_blocks(blocks), process, most)


def _text_blocks(cells: Cells | None) -> pd.DataFrame:
    if cells is None:
        return pd.DataFrame(columns=["start", "end", "size"], dtype=np.int64).assign(name=pd.Categorical([]))
    times = {edge: cells.times(edge) for edge in ("start", "end")}
    cells.are_rounded("start", times["start"])
    rows = pd.DataFrame(times | {"size": _bytes(cells, "size", 2**10), "name": cells.names("name")})
    return rows[~where_text(rows["name"], lambda name: name.lower().startswith("cann::"))]


def _bytes(cells: Cells, column: str, unit: int) -> Ints:
    """-1 for an empty cell."""
    numbers, texts = cells.numbers(column), cells.rows[column]
    unread = texts[numbers.isna() & ~texts.str.upper().isin(["", "N/A", "NAN"])]
    if len(unread):
        cause = f"line {unread.index[0]} has {unread.iloc[0][:40]!r} where a size belongs"
        raise InputError(cells.path, cause, USE_ORIGINAL)
    return np.asarray((numbers * unit).round().clip(-1, 2**60).fillna(-1), np.int64)
