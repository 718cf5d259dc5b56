"""The summaries that torch_npu derives for each rank, made from a simulated Ascend profile for `cluster -m all`.

Calls, groups and durations are the simulator's. The split of a call into waiting and transit is only plausible: both
tools add these figures up, and neither interprets them.
"""

import csv
import json
import shutil
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from msprof_cli.recipes.cluster.job import group_hash
from msprof_cli.recipes.cluster.modes import COLUMNS

_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_SIZE, _TIME, _BANDWIDTH = "Transit Size(MB)", "Transit Time(ms)", "Bandwidth(GB/s)"
_TIMES = {
    "start_timestamp": "Start Timestamp(us)",
    "elapse_time": "Elapse Time(ms)",
    "transit_time": _TIME,
    "wait_time": "Wait Time(ms)",
    "synchronization_time": "Synchronization Time(ms)",
    "idle_time": "Idle Time(ms)",
}
_CALLS = """
SELECT s.id, n.value, g.value, c.startNs, c.endNs, c.count FROM COMMUNICATION_OP c
JOIN STRING_IDS n ON n.id = c.opName JOIN STRING_IDS g ON g.id = c.groupName
JOIN STEP_TIME s ON c.startNs BETWEEN s.startNs AND s.endNs ORDER BY c.startNs
"""


def add_summaries(profile: Path, text_copy: Path) -> None:
    """Give each rank of `profile` an analysis.db, and write the same job in text form under `text_copy`."""
    for database in sorted(profile.glob(f"*/{_OUTPUT}/ascend_pytorch_profiler_*.db")):
        folder = database.parents[1]
        groups = json.loads((folder / "profiler_metadata.json").read_text())["parallel_group_info"]
        with closing(sqlite3.connect(database)) as connection:
            calls = connection.execute(_CALLS).fetchall()
            steps = connection.execute("SELECT id, (endNs - startNs) / 1e3 FROM STEP_TIME").fetchall()
        output = shutil.copytree(folder, text_copy / folder.name, ignore=shutil.ignore_patterns("*.db")) / _OUTPUT
        _write_text(output, calls, steps, groups)
        write_analysis_db(output, database.with_name("analysis.db"))


def _write_text(output: Path, calls: list[tuple], steps: list[tuple], groups: dict) -> None:
    times, matrix = (defaultdict(lambda: {"p2p": {}, "collective": {}}) for _ in range(2))
    by_link, busy = defaultdict(list), defaultdict(float)
    hashes = {name: group_hash(name) for name in groups}
    for step, name, group, start, end, count in calls:
        op = name.split("_")[1].lower()
        kind = "p2p" if "send" in op or "receive" in op else "collective"
        size, elapsed = count * 2 / 1e6, (end - start) / 1e6
        transit, members = min(size / 150, elapsed), len(groups[group]["global_ranks"])
        times[f"step{step}"][kind][f"{name}@{hashes[group]}"] = _call(start / 1e3, elapsed, transit, size, members)
        busy[step] += elapsed * 1e3
        for peer in range(members):
            transport = "LOCAL" if peer == groups[group]["group_rank"] else "HCCS"
            link = {"Transport Type": transport, **_traffic(size / members, transit), "Op Name": name}
            by_link[f"step{step}", kind, op, hashes[group], f"{groups[group]['group_rank']}-{peer}"].append(link)
    for (step, kind, op, group, ends), links in by_link.items():
        links.sort(key=lambda link: -link[_BANDWIDTH])
        total = _traffic(sum(link[_SIZE] for link in links), sum(link[_TIME] for link in links))
        picks = {"top1": links[0], "middle": links[len(links) // 2], "total": links[0] | total | {"Op Name": ""}}
        picks |= {f"bottom{place}": link for place, link in enumerate(links[:-4:-1], 1)}
        for statistic, link in picks.items():
            matrix[step][kind].setdefault(f"{op}-{statistic}@{group}", {})[ends] = link
    (output / "communication.json").write_text(json.dumps(times))
    (output / "communication_matrix.json").write_text(json.dumps(matrix))
    with (output / "step_trace_time.csv").open("w", newline="") as file:
        rows = [[step, us - busy[step], busy[step], 0, busy[step], 0, us, 0, busy[step], 0] for step, us in steps]
        csv.writer(file).writerows([["Step", *COLUMNS["step_times"].values()], *rows])


def _traffic(size: float, time: float) -> dict:
    return {_SIZE: size, _TIME: time, _BANDWIDTH: round(size / time, 4) if time else 0}


def _call(start: float, elapsed: float, transit: float, size: float, members: int) -> dict:
    wait = elapsed - transit
    times = dict(zip(_TIMES.values(), (start, elapsed, transit, wait, wait / 2, 0), strict=True))
    times |= {"Wait Time Ratio": round(wait / elapsed, 4), "Synchronization Time Ratio": round(wait / 2 / elapsed, 4)}
    unused = {**_traffic(0, 0), "Large Packet Ratio": 0, "Size Distribution": {}}
    used = unused | _traffic(size, transit)
    packets = {"Size Distribution": {str(size / members): [members, transit]}}
    transports = {"RDMA": unused, "HCCS": used | packets, "PCIE": unused, "SDMA": used, "SIO": unused}
    return {"Communication Time Info": times, "Communication Bandwidth Info": transports}


def _entries(path: Path) -> list[tuple]:
    """Name, group, step, kind and content."""
    return [
        (*name.split("@"), step, kind, content)
        for step, kinds in json.loads(path.read_text()).items()
        for kind, entries in kinds.items()
        for name, content in entries.items()
        if "@" in name
    ]


def write_analysis_db(text_output: Path, path: Path) -> None:
    """The database form of a rank's three text summaries."""
    with (text_output / "step_trace_time.csv").open() as file:
        steps = [[row[key] for key in ("Step", *COLUMNS["step_times"].values())] for row in csv.DictReader(file)]
    times, bandwidths, links = [], [], []
    for *call, content in _entries(text_output / "communication.json"):
        times.append([*call, *(content["Communication Time Info"][key] for key in _TIMES.values())])
        for transport, use in content["Communication Bandwidth Info"].items():
            figures = [use[key] for key in (_SIZE, _TIME, _BANDWIDTH, "Large Packet Ratio")]
            packets = (use["Size Distribution"] or {0: [0, 0]}).items() if use[_SIZE] else ()
            bandwidths += [[*call, transport, *figures, size, *counts] for size, counts in packets]
    for *call, content in _entries(text_output / "communication_matrix.json"):
        for ends, link in content.items():
            texts = *ends.split("-"), link["Transport Type"], link.get("Op Name", "")
            links.append([*call, *texts, link[_SIZE], link[_TIME], link[_BANDWIDTH]])
    call, traffic = "hccl_op_name group_name step type", "transit_size transit_time bandwidth"
    packets = "large_packet_ratio package_size count total_duration"
    tables = {
        "StepTraceTime": ("step", " ".join(COLUMNS["step_times"]), steps),
        "CommAnalyzerTime": (call, " ".join(_TIMES), times),
        "CommAnalyzerBandwidth": (f"{call} transport_type", f"{traffic} {packets}", bandwidths),
        "CommAnalyzerMatrix": (f"{call} src_rank dst_rank transport_type op_name", traffic, links),
    }
    with closing(sqlite3.connect(path)) as database, database:
        for name, (texts, numbers, rows) in tables.items():
            columns = [f"{key} TEXT" for key in texts.split()] + [f"{key} NUMERIC" for key in numbers.split()]
            database.execute(f"CREATE TABLE {name} ({', '.join(columns)})")
            database.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(columns))})", rows)
