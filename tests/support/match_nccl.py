"""A model of a pipelined NCCL job that hangs, after the public 16-rank dumps, and its Flight Recorder files.

Hosts enqueue calls until they have to synchronise, and devices finish them later. A rank can lose its host, as when
the GIL is never released, or its device, after which no call of that rank is noted as finished.
"""

import pickle
from collections import Counter, defaultdict
from dataclasses import dataclass, field

SYNC = "sync"


@dataclass
class Op:
    name: str
    group: str
    members: tuple
    key: tuple
    """The same on every member."""
    sequence: int


@dataclass
class Rank:
    script: list = field(default_factory=list)
    """("issue", op), ("wait", op) for the device, and (SYNC, None) for the host."""
    counts: Counter = field(default_factory=Counter)
    host: int = 0
    device: int = 0
    noted: set | None = None
    """What had finished when its device was lost."""


def groups_of(tp, dp, pp):
    world, stage = list(range(tp * dp * pp)), tp * dp
    layouts = {
        "world": [world],
        "dp": [world[start + n : start + stage : tp] for start in world[::stage] for n in range(tp)],
        "tp": [world[start : start + tp] for start in world[::tp]],
        "pp": [world[n::stage] for n in range(stage)],
        "ep": [world[start : start + stage] for start in world[::stage]],
    }
    listed = [(role, members) for role, layout in layouts.items() for members in layout]
    return {str(n): group for n, group in enumerate(listed)}


def _script(rank, groups, *, prefetch):
    own = {role: (name, members) for name, (role, members) in groups.items() if rank in members}
    state = Rank()

    def collective(api, role):
        name, members = own[role]
        if len(members) > 1:
            state.counts[name] += 1
            op = Op(f"nccl:{api}", name, tuple(members), (name, state.counts[name]), state.counts[name])
            state.script += [("issue", op), ("wait", op)]

    def message(api, offset):
        name, members = own["pp"]
        index = members.index(rank)
        if not 0 <= index + offset < len(members):
            return None
        ends = (rank, members[index + offset])[:: 1 if api == "send" else -1]
        state.counts[ends] += 1
        arrow = "->" if api == "send" else "<-"
        op = Op(f"nccl:{api} {index}{arrow}{index + offset}", name, ends, (ends, state.counts[ends]), 0)
        state.script.append(("issue", op))
        return op

    for _ in range(3):
        passes, posted = [1, 1, 1, -1, -1, -1], None
        for direction, following in zip(passes, [*passes[1:], None], strict=True):
            if received := posted or message("recv", -direction):
                state.script.append(("wait", received))
            posted = message("recv", -following) if prefetch and following else None
            collective("_all_gather_base", "tp")
            collective("_reduce_scatter_base", "tp")
            collective("_all_gather_base", "ep")
            state.script += [(SYNC, None)] if direction == 1 else []
            collective("all_to_all", "ep")
            collective("_all_gather_base", "tp")
            collective("all_to_all", "ep")
            message("send", direction)
        collective("all_reduce", "dp")
        collective("all_reduce", "world")
        state.script.append((SYNC, None))
    return state


def run_job(rng, groups, faults, *, prefetch):
    """`faults` maps a rank to the ticks at which its notes, its device and its host stop; None for never."""
    ranks = {rank: _script(rank, groups, prefetch=prefetch) for rank in groups["0"][1]}
    started, finished, tick, still = defaultdict(set), set(), 0, 0
    while still < 30:
        tick, still = tick + 1, still + 1
        for number, rank in ranks.items():
            notes, device, host = (stop is None or tick < stop for stop in faults.get(number, (None,) * 3))
            host_moves, device_moves = rng.randint(0, 4), rng.randint(0, 2)
            if not notes and rank.noted is None:
                rank.noted = finished & {op.key for _, op in rank.script[: rank.host] if op}
            for _ in range(host_moves * host):
                if rank.host < len(rank.script) and (rank.script[rank.host][0] != SYNC or rank.device == rank.host):
                    rank.host, still = rank.host + 1, 0
            for _ in range(device_moves * device):
                if rank.device == rank.host:
                    break
                action, op = rank.script[rank.device]
                if action == "wait" and op.key not in finished:
                    break
                if action == "issue":
                    started[op.key].add(number)
                    finished |= {op.key} if len(started[op.key]) == len(op.members) else set()
                rank.device, still = rank.device + 1, 0
    return {
        number: [
            (op, op.key in (finished if rank.noted is None else rank.noted))
            for action, op in rank.script[: rank.host]
            if action == "issue"
        ]
        for number, rank in ranks.items()
    }


def write_job(folder, groups, logs, *, keep, hccl=False):
    """`keep` is the size of the ring buffer, or None for only the unfinished calls, as in the public dumps."""
    folder.mkdir(parents=True)
    for rank, log in logs.items():
        own = [name for name, (_, members) in groups.items() if rank in members]
        entries, status = [], defaultdict(lambda: {"last_enqueued_collective": 0, "last_completed_collective": -1})
        for record, (op, done) in enumerate(log):
            counters = status[str(own.index(op.group))]
            counters["last_enqueued_collective"] += 1
            if done:
                counters["last_completed_collective"] = counters["last_enqueued_collective"]
            entries.append(
                {
                    "record_id": record,
                    "pg_id": own.index(op.group),
                    "process_group": (op.group, groups[op.group][0]),
                    "collective_seq_id": op.sequence,
                    "profiling_name": op.name,
                    "input_sizes": [[4, 8]],
                    "input_dtypes": ["BFloat16"],
                    "state": "completed" if done else "scheduled",
                    "retired": done,
                }
            )
        content = {
            "version": "2.9",
            "pg_config": {name: {"name": name, "desc": groups[name][0], "ranks": str(groups[name][1])} for name in own},
            "pg_status": dict(status),
            "entries": [entry for entry in entries if not entry["retired"]] if keep is None else entries[-keep:],
        }
        (folder / f"_dump_{rank}").write_bytes(pickle.dumps(_as_hccl(content) if hccl else content, protocol=2))
    return folder


def _as_hccl(content):
    """torch_npu's layout 2.4: other group names, and the op only in the stack."""
    for entry in content["entries"]:
        function = entry["profiling_name"].removeprefix("nccl:").split()[0]
        entry["frames"] = [{"name": function, "filename": "torch/distributed/distributed_c10d.py", "line": 1}]
        entry["profiling_name"], entry["is_p2p"] = "", function in ("send", "recv")
        entry["process_group"] = f"group_name_{entry['process_group'][0]}", ""
    return content | {"pg_config": {f"group_name_{name}": group for name, group in content["pg_config"].items()}}


def random_hang(rng):
    """The groups, each rank's log, and the culprits. A rank whose fault left no trace in its log is not one."""
    tp, dp, pp = rng.choice([(2, 2, 4), (4, 2, 2), (2, 4, 2), (4, 1, 4), (8, 2, 1), (2, 3, 2), (2, 2, 1)])
    groups, prefetch, loses_device = groups_of(tp, dp, pp), rng.random() < 0.5, rng.random() < 0.5
    moment, faults = rng.randint(120, 260), {}
    for rank in rng.sample(groups["0"][1], rng.choice([1, 2, 2])):
        start = moment + rng.randint(0, 2)
        end = start + rng.randint(3, 25)
        faults[rank] = (start, end, rng.choice([end, None])) if loses_device else (None, None, start)
    state = rng.getstate()

    def logs(faults):
        rng.setstate(state)
        return run_job(rng, groups, faults, prefetch=prefetch)

    real = logs(faults)
    without = {rank: logs({other: fault for other, fault in faults.items() if other != rank}) for rank in faults}
    return groups, real, {rank for rank in faults if without[rank][rank] != real[rank]}
