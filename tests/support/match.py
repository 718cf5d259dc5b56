"""Writing communication dumps for tests: record by record."""

import json
import math
import pickle
import zlib
from collections import defaultdict

import msprof_cli
from support import SAMPLES, report

GLOO = SAMPLES / "gloo"


def tensor(value=1.0, shape=(2, 4), dtype="float32"):
    """The summary of a tensor that is full of one value."""
    statistics = {"Max": value, "Min": value, "Mean": value, "Norm": abs(value) * math.sqrt(math.prod(shape))}
    return {"type": "torch.Tensor", "dtype": f"torch.{dtype}", "shape": list(shape), **statistics}


def group(*ranks, name=None):
    name = name or f"{zlib.crc32(str(list(ranks)).encode()):08x}"
    return {"type": "torch.ProcessGroup", "group_ranks": list(ranks), "group_id": name}


def item(op, peer, payload=None, on=None, tag=0):
    return {"tensor": payload or tensor(), "op": op, "peer": peer, "tag": tag, "group_id": on and on["group_id"]}


def call(api, *positional, got=None, hung=False, line=None, **keywords):
    """A record of `torch.distributed`. `got` is what the first argument holds afterwards."""
    positional = [_scalar(value) for value in positional]
    keywords = {name: _scalar(value) for name, value in keywords.items()}
    record = {"input_args": positional, "input_kwargs": keywords}
    if not hung:
        record["output"] = [*positional, *keywords.values()]
        if got is not None:
            record["output"][0] = got
    return f"Distributed.{api}", record, line


def op(name, before, after):
    return name, {"input_args": [before], "input_kwargs": {}, "output": [after]}, None


def _scalar(value):
    return {"type": type(value).__name__, "value": value} if isinstance(value, int | str) else value


def write_msprobe(folder, ranks, step=0):
    """`ranks` maps each rank to its records, in order."""
    for rank, records in ranks.items():
        counts, data, stacks = defaultdict(int), {}, defaultdict(list)
        for api, record, line in records:
            name = f"{api}.{counts[api]}.forward"
            counts[api] += 1
            data[name] = record
            if line:
                stacks[f"File /job/train.py, line {line}, in step, \n code"].append(name)
        place = folder / f"step{step}" / f"rank{rank}"
        place.mkdir(parents=True)
        (place / "dump.json").write_text(json.dumps({"task": "statistics", "data": data}))
        (place / "stack.json").write_text(
            json.dumps({n: [names, [at]] for n, (at, names) in enumerate(stacks.items())})
        )
    return folder


def matched(folder, ranks, *options):
    return report("match", write_msprobe(folder, ranks), *options)


def entry(name, on, sequence, *, state="scheduled", shape=(2, 4), dtype="Float", line=None, retired=False):
    frames = [{"name": "step", "filename": "/job/train.py", "line": line}] if line else []
    return {
        "profiling_name": name,
        "process_group": (on, "undefined"),
        "collective_seq_id": sequence,
        "input_sizes": [list(shape)],
        "input_dtypes": [dtype],
        "state": state,
        "retired": retired,
        "frames": frames,
    }


def write_recorder(folder, ranks, groups, first_record=0):
    """`ranks` maps each rank to its entries, and `groups` each group's name to its members."""
    folder.mkdir(parents=True, exist_ok=True)
    for rank, entries in ranks.items():
        own = [name for name, members in groups.items() if rank in members]
        content = {
            "version": "2.10",
            "pg_config": {name: {"name": name, "desc": "", "ranks": str(list(groups[name]))} for name in own},
            "entries": [
                {**one, "record_id": n, "pg_id": int(one["process_group"][0].removeprefix("group_name_"))}
                for n, one in enumerate(entries, first_record)
            ],
        }
        (folder / f"trace_{rank}").write_bytes(pickle.dumps(content, protocol=2))
    return folder


def hccl_entry(function, on, sequence, *, state="completed", shape=(2, 4), line=10, p2p=False):
    """In torch_npu's layout 2.4. A `function` of None is a call from C++."""
    library = {"name": function, "filename": "/lib/torch/distributed/distributed_c10d.py", "line": 2900}
    one = entry("", f"group_name_{on}", sequence, state=state, shape=shape, line=line, retired=state == "completed")
    return {**one, "frames": [library, *one["frames"]] if function else [], "is_p2p": p2p}


def only_finding(path, **options):
    """The one `Finding` that the API gives, with its figures."""
    (finding,) = msprof_cli.match(path, jobs=1, **options).findings
    return finding


def findings(result):
    return [(finding["kind"], finding["ranks"]) for finding in result["tables"]["findings"]]


def certain_ranks(result):
    return [rank for finding in result["tables"]["findings"] if finding["certain"] for rank in finding["ranks"]]


def exchanges(result):
    """Each exchange, as the set of its (step, rank, name)."""
    members = defaultdict(list)
    for row in result["tables"]["calls"]:
        if row["exchange"] is not None:
            members[row["exchange"]].append((row["step"], row["rank"], row["name"]))
    return sorted(map(sorted, members.values()))
