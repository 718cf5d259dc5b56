"""Real captures with a known change. Each format has the same few edits, made with no code of the readers."""

import csv
import gzip
import json
import sqlite3
from bisect import bisect_right
from contextlib import closing
from itertools import accumulate

NS_PER_US = 1000


class Capture:
    """`kernels` has the start, end and name of each, in nanoseconds, and in order of their starts."""

    def __init__(self, path):
        self.path = path
        self.kernels = sorted(self._read_kernels())

    def write(self, folder, retime=lambda ns: ns, cut_at=None, *, keeps_marks=True):
        """A copy with each time mapped by `retime`. Kernels that began at `cut_at` or later are left out."""
        folder.mkdir()
        return self._write(folder, retime, cut_at or self.kernels[-1][1] + 1, keeps_marks)

    def slowed(self, factor):
        """A `retime` under which host and device are slower alike."""
        origin = self.kernels[0][0]
        return lambda ns: origin + round((ns - origin) * factor)

    def with_slow_kernel(self, name, factor):
        """A `retime` under which time runs slower while a kernel of that name does."""
        spans = []
        for start, end, kernel in self.kernels:
            if kernel == name and (not spans or start >= spans[-1][1]):
                spans.append((start, end))
        before_ns = [0, *accumulate(end - start for start, end in spans)]

        def retime(ns):
            begun = bisect_right(spans, (ns, ns))
            inside_ns = before_ns[begun] - max(spans[begun - 1][1] - ns, 0) if begun else 0
            return ns + round(inside_ns * (factor - 1))

        return retime


class Kineto(Capture):
    def _read_kernels(self):
        self._trace = json.loads(gzip.decompress(self.path.read_bytes()))
        return [(*_span(event), event["name"]) for event in self._trace["traceEvents"] if _is_kernel(event)]

    def _write(self, folder, retime, cut_at, keeps_marks):
        events = []
        for event in self._trace["traceEvents"]:
            if not keeps_marks and event.get("cat") in ("user_annotation", "gpu_user_annotation", "python_function"):
                continue
            if not keeps_marks and event.get("name", "").startswith("ProfilerStep"):
                continue
            if "ts" not in event or event["ph"] == "M":
                events.append(event)
                continue
            start, end = _span(event)
            if not (_is_kernel(event) and start >= cut_at):
                times = {"ts": retime(start) / NS_PER_US, "dur": (retime(end) - retime(start)) / NS_PER_US}
                events.append(event | {name: us for name, us in times.items() if name in event})
        (path := folder / "trace.json").write_text(json.dumps(self._trace | {"traceEvents": events}))
        return path


def _is_kernel(event):
    return event.get("cat", "").lower() == "kernel"


def _span(event):
    start = round(float(event["ts"]) * NS_PER_US)
    return start, start + round(float(event.get("dur", 0)) * NS_PER_US)


class Database(Capture):
    def _read_kernels(self):
        with closing(self._open()) as database:
            return database.execute(self.KERNELS).fetchall()

    def _open(self):
        return sqlite3.connect(f"file:{self.path}?immutable=1", uri=True)

    def _write(self, folder, retime, cut_at, keeps_marks):
        with closing(self._open()) as source, closing(sqlite3.connect(folder / self.path.name)) as database:
            source.backup(database)
            database.create_function("retime", 1, lambda ns: retime(int(ns)) if ns else ns)
            database.execute(self.CUT, [cut_at])
            if not keeps_marks:
                database.executescript(self.DROP_MARKS)
            start, end = self.TIMES
            for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                if {start, end} <= {column[1] for column in database.execute(f"PRAGMA table_info({table})")}:
                    database.execute(f"UPDATE {table} SET {start} = retime({start}), {end} = retime({end})")
            database.commit()
        return folder / self.path.name


class Nsys(Database):
    TIMES = "start", "end"
    KERNELS = "SELECT start, end, value FROM CUPTI_ACTIVITY_KIND_KERNEL JOIN StringIds ON id = demangledName"
    CUT = "DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE start >= ?"
    DROP_MARKS = "DROP TABLE IF EXISTS NVTX_EVENTS"


class AscendDatabase(Database):
    TIMES = "startNs", "endNs"
    KERNELS = (
        "SELECT startNs, endNs, value FROM TASK JOIN COMPUTE_TASK_INFO USING (globalTaskId)"
        " JOIN STRING_IDS ON id = name"
    )
    CUT = "DELETE FROM TASK WHERE startNs >= ?"
    DROP_MARKS = (
        "DELETE FROM PYTORCH_API WHERE name IN (SELECT id FROM STRING_IDS WHERE value LIKE 'ProfilerStep%');"
        "DROP TABLE IF EXISTS STEP_TIME"
    )


class KernelTable(Capture):
    START, DURATION = "Start Time(us)", "Duration(us)"

    def _read_kernels(self):
        self._rows = list(csv.DictReader(self.path.read_text().splitlines()))
        return [(*self._span(row), row["Name"]) for row in self._rows]

    def _span(self, row):
        whole, _, fraction = row[self.START].strip().partition(".")
        start = int(whole) * NS_PER_US + int(fraction.ljust(3, "0")[:3])
        return start, start + round(float(row[self.DURATION]) * NS_PER_US)

    def _write(self, folder, retime, cut_at, keeps_marks):
        columns = [name for name in self._rows[0] if keeps_marks or name.lower() != "step id"]
        with (path := folder / self.path.name).open("w", newline="") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            for row in self._rows:
                start, end = self._span(row)
                if start < cut_at:
                    whole, fraction = divmod(retime(start), NS_PER_US)
                    duration = (retime(end) - retime(start)) / NS_PER_US
                    writer.writerow(row | {self.START: f"{whole}.{fraction:03}", self.DURATION: duration})
        return path


def open_capture(path):
    return {".gz": Kineto, ".sqlite": Nsys, ".db": AscendDatabase, ".csv": KernelTable}[path.suffix](path)
