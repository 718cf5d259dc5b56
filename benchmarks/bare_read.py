"""The yardstick: start Python, import pandas, fetch the core columns of a pair on one core, and do nothing more."""

import sys
from importlib import import_module
from pathlib import Path

from adbc_driver_sqlite import dbapi

CORE_COLUMNS = {
    "NVTX_EVENTS": "start, end, globalTid, text",
    "CUPTI_ACTIVITY_KIND_RUNTIME": "start, globalTid, correlationId",
    "CUPTI_ACTIVITY_KIND_KERNEL": "start, end, deviceId, streamId, correlationId, globalPid, demangledName",
    "PYTORCH_API": "CAST(startNs AS INT), CAST(endNs AS INT), globalTid, connectionId, name, sequenceNumber",
    "CONNECTION_IDS": "id, connectionId",
    "TASK": "startNs, endNs, connectionId, globalTaskId, streamId",
    "COMPUTE_TASK_INFO": "name, globalTaskId",
    "COMMUNICATION_OP": "startNs, endNs, connectionId, opType",
    "MSTX_EVENTS": "startNs, endNs, message, globalTid",
}


def fetch(path: Path) -> None:
    with dbapi.connect(f"{path.resolve().as_uri()}?mode=ro") as database, database.cursor() as cursor:
        cursor.execute("SELECT name FROM sqlite_master")
        for table in CORE_COLUMNS.keys() & {name for (name,) in cursor.fetchall()}:
            only_ops = " WHERE type = 50001" if table == "PYTORCH_API" else ""
            cursor.execute(f"SELECT {CORE_COLUMNS[table]} FROM {table}{only_ops}")
            cursor.fetch_arrow_table()


if __name__ == "__main__":
    import_module("pandas")
    for pattern in ("*.sqlite", "*.db"):
        for found in Path(sys.argv[1]).rglob(pattern):
            fetch(found)
