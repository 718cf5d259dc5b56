"""Scenes as profiles, with only the tables and columns that matter. No code is shared with the simulator."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing

from support.scene import AUTOGRAD

_QUEUE_THREAD = 9
_CALL_NS = 500


class _Tables:
    def __init__(self):
        self.rows, self.strings = defaultdict(list), {}

    def text(self, value):
        return self.strings.setdefault(value, len(self.strings) + 1)

    def add(self, table, **row):
        self.rows[table].append(row)

    def write(self, path, string_table):
        self.rows[string_table] = [{"id": number, "value": text} for text, number in self.strings.items()]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            for table, rows in self.rows.items():
                database.execute(f"CREATE TABLE {table} ({', '.join(rows[0])})")
                database.executemany(f"INSERT INTO {table} VALUES ({', '.join(f':{name}' for name in rows[0])})", rows)


def nsys(path, *scenes, range_type=59):
    """One export with a process for each scene. As in real files, their correlation ids collide."""
    path, tables = path.with_suffix(".sqlite"), _Tables()
    for device, scene in enumerate(scenes):
        process = (500 + device) << 24
        tables.add("ThreadNames", nameId=tables.text("pt_autograd_0"), globalTid=process + AUTOGRAD)
        for number, span in enumerate(scene.ranges):
            text = span.label + (f", seq = {span.sequence}" if span.sequence >= 0 else "")
            text += f", op_id = {number}" if span.kind in ("op", "node") else ""
            place = {"start": span.start, "end": span.end, "globalTid": process + span.thread}
            tables.add("NVTX_EVENTS", **place, eventType=range_type, text=text)
        for start, end, thread, name, correlation in _gpu_calls(scene):
            place = {"start": start, "end": end, "globalTid": process + thread}
            tables.add("CUPTI_ACTIVITY_KIND_RUNTIME", **place, correlationId=correlation, nameId=tables.text(name))
        for work in scene.work:
            row = {"start": work.start, "end": work.end, "deviceId": device, "globalPid": process}
            row["correlationId"] = work.correlation
            if work.kind == "copy":
                tables.add("CUPTI_ACTIVITY_KIND_MEMCPY", **row, copyKind=2)
            else:
                tables.add("CUPTI_ACTIVITY_KIND_KERNEL", **row, demangledName=tables.text(work.name))
    tables.write(path, "StringIds")
    return path


def _gpu_calls(scene):
    for work in {work.correlation: work for work in scene.work if work.launch is not None}.values():
        name = "cudaGraphLaunch" if work.graph else "cudaMemcpyAsync" if work.kind == "copy" else "cudaLaunchKernel"
        yield work.launch, work.launch + _CALL_NS, work.thread, name, work.correlation
    for number, sync in enumerate(scene.syncs):
        yield *sync, "cudaStreamSynchronize", len(scene.work) + 1 + number
    for number, call in enumerate(scene.calls):
        yield *call, 10**6 + number


def kineto(path, scene, rank=None, **header):
    def event(category, name, start, end, thread, **arguments):
        place = {"pid": 500, "tid": thread, "ts": start / 1000, "dur": (end - start) / 1000}
        return {"ph": "X", "cat": category, "name": name, **place, "args": arguments}

    events = []
    for span in scene.ranges:
        category = {"module": "python_function", "frame": "python_function", "step": "user_annotation"}.get(
            span.kind, "cpu_op"
        )
        name = f"nn.Module: {span.label}_0" if span.kind == "module" else span.label
        linked = {"Sequence number": span.sequence, "Fwd thread id": int(span.kind == "node")}
        arguments = linked if span.sequence >= 0 else {}
        if span.dims:
            arguments |= {"Input Dims": span.dims, "Input type": ["c10::BFloat16"] * len(span.dims)}
        events.append(event(category, name, span.start, span.end, span.thread, **arguments))
    for start, end, thread, name, correlation in _gpu_calls(scene):
        events.append(event("cuda_runtime", name, start, end, thread, correlation=correlation))
    for work in scene.work:
        category = "gpu_memcpy" if work.kind == "copy" else "kernel"
        arguments = {"correlation": work.correlation} | ({"grid": [work.blocks, 1, 1]} if work.blocks else {})
        events.append(event(category, work.name, work.start, work.end, 7, **arguments) | {"pid": 0})
    events += _memory_events(scene)
    header = {"schemaVersion": 1} | header | ({} if rank is None else {"distributedInfo": {"rank": rank}})
    path = path.with_suffix(".json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(header | {"traceEvents": events}))
    return path


def _memory_events(scene):
    total = reserved = scene.allocated_before
    for time, thread, address, size in scene.allocations:
        total += size
        reserved = max(reserved, 2 * total)
        arguments = {"Bytes": size, "Addr": address, "Total Allocated": total, "Total Reserved": reserved}
        place = {"pid": 500, "tid": thread, "ts": time / 1000, "args": arguments | {"Device Type": 1, "Device Id": 0}}
        yield {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", **place}


def memory_tables(folder, scene):
    """The three CSV files of a text export, with its kernel table. HCCL holds 64 MiB, and the process 4 GiB."""
    records = ["Component,Timestamp(us),Total Allocated(MB),Total Reserved(MB)", "APP,1.0\t,,4096"]
    blocks, live = [], {}
    for event in _memory_events(scene):
        time, own = f"{event['ts']:.3f}\t", event["args"]
        records.append(f"PTA,{time},{own['Total Allocated'] / 2**20},{own['Total Reserved'] / 2**20}")
        records.append(f"PTA+GE,{time},9999,9999")
        if own["Bytes"] > 0:
            blocks.append(live.setdefault(own["Addr"], ["aten::empty", str(own["Bytes"] / 2**10), time, ""]))
        elif own["Addr"] in live:
            live.pop(own["Addr"])[-1] = time
    tables = {
        "memory_record": records,
        "operator_memory": ["Name,Size(KB),Allocation Time(us),Release Time(us)", *map(",".join, blocks)],
        "npu_module_mem": ["Component,Timestamp(us),Total Reserved(MB)", "HCCL,1.0\t,64", "APP,1.0\t,99"],
    }
    folder.mkdir(parents=True)
    for name, lines in tables.items():
        (folder / f"{name}.csv").write_text("\n".join(lines) + "\n")
    kernel_table(folder / "kernel_details", scene)
    return folder


def ascend(folder, *scenes):
    for rank, scene in enumerate(scenes):
        tables = _Tables()
        tables.add("RANK_DEVICE_MAP", rankId=rank, deviceId=rank)
        _ascend_host(tables, scene)
        _ascend_device(tables, scene)
        output = folder / f"node_{rank}_ascend_pt" / "ASCEND_PROFILER_OUTPUT"
        tables.write(output / f"ascend_pytorch_profiler_{rank}.db", "STRING_IDS")
    return folder


def _ascend_host(tables, scene):
    def api(start, end, thread, name, kind, links, sequence=-1, forward_thread=0):
        own = len(tables.rows["PYTORCH_API"])
        # Real files store these two times as text.
        place = {"startNs": str(start), "endNs": str(end), "globalTid": thread, "connectionId": own if links else None}
        more = {"sequenceNumber": sequence, "fwdThreadId": forward_thread}
        tables.add("PYTORCH_API", **place, name=tables.text(name), type=kind, **more)
        for link in links:
            tables.add("CONNECTION_IDS", id=own, connectionId=link)

    def call(start, end, thread, name, kind, link):
        place = {"startNs": start, "endNs": end, "globalTid": thread}
        tables.add("CANN_API", **place, name=tables.text(name), type=kind, connectionId=link)

    owned = defaultdict(list)
    for work in scene.work:
        if work.launch is not None:
            owned[id(work.op)] += [work.correlation] * (work.kind != "copy")
            queue_link, issued = [10**6 + work.correlation], work.launch + 200
            api(work.launch, work.launch + 100, work.thread, "Enqueue@op", 50002, queue_link)
            api(issued - 50, issued + _CALL_NS, _QUEUE_THREAD, "Dequeue@op", 50002, queue_link)
            name, kind = ("aclrtMemcpyAsync", 20000) if work.kind == "copy" else ("launch", 10000)
            call(issued, work.launch + _CALL_NS, _QUEUE_THREAD, name, kind, work.correlation)
    for number, sync in enumerate(scene.syncs):
        call(*sync, "aclrtSynchronizeStream", 20000, 2 * 10**6 + number)
    for number, other in enumerate(scene.calls):
        call(*other, 20000, 3 * 10**6 + number)
    for span in scene.ranges:
        if span.kind == "module":
            texts = {"message": tables.text(span.label), "domainId": tables.text(span.domain or "Module")}
            tables.add("MSTX_EVENTS", startNs=span.start, endNs=span.end, eventType=2, globalTid=span.thread, **texts)
        else:
            is_node = int(span.kind == "node")
            api(span.start, span.end, span.thread, span.label, 50001, owned[id(span)], span.sequence, is_node)


def _ascend_device(tables, scene):
    for number, work in enumerate(scene.work):
        place = {"startNs": work.start, "endNs": work.end, "connectionId": work.correlation}
        if work.kind == "comm":
            tables.add("COMMUNICATION_OP", **place, opName=tables.text(f"{work.name}_123_{number}_1"))
            tables.add("COMMUNICATION_TASK_INFO", globalTaskId=number)
        task_type = "KERNEL_AICORE" if work.kind == "compute" else "MEMCPY_ASYNC"
        tables.add("TASK", **place, globalTaskId=number, taskType=tables.text(task_type))
        if work.kind == "compute":
            texts = {"name": work.name, "opType": work.name, "taskType": work.core, "inputDataTypes": work.dtype}
            tables.add("COMPUTE_TASK_INFO", globalTaskId=number, **{k: tables.text(v) for k, v in texts.items()})


def kernel_table(path, scene):
    """A kernel_details.csv, with times since 1970 and the tab that the profiler puts after each."""
    steps = [span for span in scene.ranges if span.kind == "step"]
    lines = ["Step Id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes,Input Data Types"]
    for work in (work for work in scene.work if work.kind != "copy"):
        step, start = sum(span.start <= work.launch for span in steps), 1_780_000_000 * 10**9 + work.start + 123
        times = f"{start // 1000}.{start % 1000:03}\t,{(work.end - work.start) / 1000:.3f}"
        core = "HCCL" if work.kind == "comm" else work.core
        lines.append(f'{step},{work.name},{work.name},{core},{times},"""32,64;64,64""",{work.dtype};{work.dtype}')
    path.with_suffix(".csv").write_text("\n".join(lines) + "\n")
    return path.with_suffix(".csv")


WRITERS = [nsys, kineto, ascend]


def file_of(profile):
    return profile if profile.is_file() else next(profile.rglob("*.db"))


def altered(profile, script):
    with closing(sqlite3.connect(file_of(profile))) as connection:
        connection.executescript(script)
    return profile


def self_times(report, rank=0):
    """The `modules` table in the form of a scene's truth."""
    rows = report["tables"]["modules"]
    return {(row["phase"], row["path"]): row["self_ns"] for row in rows if row["self_ns"] and row["rank"] == rank}
