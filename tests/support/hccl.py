"""Ascend databases of one all-reduce a step, with HCCL's sub-tasks laid out as in real files."""

import json

from support.scene_files import _Tables as Tables

US = 1000
STEP_NS, TRANSFER_NS = 20_000 * US, 200 * US


def hccl_job(folder, captured, members, late_ns, *, ring=False, steps=4, groups_recorded=False):
    """Each member arrives `late_ns(step, rank)` into the call. Only the `captured` ones leave a file."""
    for rank in captured:
        tables, own = Tables(), members.index(rank)
        tables.add("RANK_DEVICE_MAP", rankId=rank, deviceId=0)
        if groups_recorded:
            groups = {"group_name_1": {"group_name": "dp", "group_rank": own, "global_ranks": members}}
            tables.add("META_DATA", name="parallel_group_info", value=json.dumps(groups))
        for step in range(steps):
            begin = 10**15 + step * STEP_NS
            arrivals = [begin + 2000 * US + late_ns(step, member) for member in members]
            tables.add("STEP_TIME", id=step, startNs=begin, endNs=begin + STEP_NS)
            _call(tables, step, own, arrivals, ring)
        output = folder / f"node_{rank}_ascend_pt" / "ASCEND_PROFILER_OUTPUT"
        tables.write(output / f"ascend_pytorch_profiler_{rank}.db", "STRING_IDS")
    return folder


def _call(tables, step, own, arrivals, ring):
    start, ready = arrivals[own], max(arrivals)
    texts = {"opName": tables.text(f"hcom_allReduce__123_{step}_1"), "groupName": tables.text("group_name_1")}
    tables.add("COMMUNICATION_OP", startNs=start, endNs=ready + TRANSFER_NS, connectionId=step, opId=step, **texts)
    peers = [(own - 1) % len(arrivals)] if ring else [peer for peer in range(len(arrivals)) if peer != own]
    for plane, peer in enumerate(peers):
        # In a ring, the neighbour has nothing to pass on until the last has come.
        answered = ready if ring else max(start, arrivals[peer])
        for name, first, last, size in (
            ("Notify_Wait", start, answered, 0),
            ("Memcpy", ready, ready + TRANSFER_NS, 1 << 20),
        ):
            task = len(tables.rows["TASK"])
            tables.add("TASK", startNs=first, endNs=last, connectionId=step, globalTaskId=task)
            ends = {"srcRank": own, "dstRank": peer, "planeId": plane, "size": size}
            tables.add("COMMUNICATION_TASK_INFO", globalTaskId=task, opId=step, taskType=tables.text(name), **ends)
