"""Time `msprof-cli match` on a large synthetic job in which one rank passes another dtype, near its end.

python benchmarks/match_scale.py [--ranks 1024] [--calls 1000] [--source msprobe] [--jobs N]
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

TP = 8
MOST_SECONDS, MOST_BYTES = 30, 2 << 30


class Action(NamedTuple):
    api: str
    members: range
    line: int
    address: int | None
    is_faulty: bool


def program(rank: int, ranks: int, calls: int) -> Iterator[Action]:
    """Tensor-parallel, data-parallel and whole-job collectives, and a message to a neighbour, in rounds of ten."""
    tp, dp, world = range(rank - rank % TP, rank - rank % TP + TP), range(rank % TP, ranks, TP), range(ranks)
    one_round = [
        *[("all_reduce", tp, None)] * 5,
        ("recv" if rank % 2 else "send", tp, rank ^ 1),
        ("broadcast", tp, tp[0]),
        *[("all_reduce", dp, None)] * 2,
        ("all_reduce", world, None),
    ]
    for n in range(calls):
        api, members, address = one_round[n % 10]
        yield Action(api, members, 100 + n % 10, address, (rank, n) == (culprit(ranks), (calls - 1) // 10 * 10))


def culprit(ranks: int) -> int:
    return ranks * 2 // 3


def write_msprobe(folder: Path, rank: int, actions: Iterator[Action]) -> None:
    counts, records, stacks, groups = Counter[str](), [], dict[int, list[str]](), dict[range, str]()
    for n, action in enumerate(actions):
        name = f"Distributed.{action.api}.{counts[action.api]}.forward"
        counts[action.api] += 1
        stacks.setdefault(action.line, []).append(name)
        dtype = "int32" if action.is_faulty else "float32"
        arguments = (
            f'{{"type": "torch.Tensor", "dtype": "torch.{dtype}", "shape": [4, 4096], "Max": {n}.5, "Min": -{n}.25, '
            f'"Mean": 0.0123456789, "Norm": {n + 1}.23456789, "requires_grad": false}}'
        ) + ("" if action.address is None else f', {{"type": "int", "value": {action.address}}}')
        if action.members not in groups:
            members = str(list(action.members))
            key = f"{zlib.crc32(members.encode()):08x}"
            groups[action.members] = f'{{"type": "torch.ProcessGroup", "group_ranks": {members}, "group_id": "{key}"}}'
        # Jobs seldom name the default group.
        group = None if action.line == 109 else groups[action.members]
        keywords, output = (f'"group": {group}', f"{arguments}, {group}") if group else ("", arguments)
        records.append(
            f'"{name}": {{"input_args": [{arguments}], "input_kwargs": {{{keywords}}}, "output": [{output}]}}'
        )
    place = folder / "step0" / f"rank{rank}"
    place.mkdir(parents=True)
    (place / "dump.json").write_text('{"task": "statistics", "level": "L1", "data": {' + ",\n".join(records) + "}}")
    frames = {line: [names, [f"File /job/train.py, line {line}, in step, \n ..."]] for line, names in stacks.items()}
    (place / "stack.json").write_text(json.dumps(dict(enumerate(frames.values()))))


def write_flight_recorder(folder: Path, rank: int, actions: Iterator[Action]) -> None:
    counts, entries, groups = Counter[str](), list[dict[str, Any]](), dict[str, range]()
    for n, action in enumerate(actions):
        members, is_p2p = action.members, action.api in ("send", "recv")
        group = f"{members.start}-{members.stop}-{members.step}"
        groups[group] = members
        counts[group] += not is_p2p
        ends = f" {rank % TP}{'->' if action.api == 'send' else '<-'}{rank % TP ^ 1}" if is_p2p else ""
        dtype = "Int" if action.is_faulty else "Float"
        entries.append(
            {
                "record_id": n,
                "pg_id": list(groups).index(group),
                "process_group": (group, "undefined"),
                "collective_seq_id": counts[group],
                "is_p2p": is_p2p,
                "profiling_name": f"nccl:{action.api}{ends}",
                "input_sizes": [[4, 4096]],
                "input_dtypes": [dtype],
                "output_sizes": [[4, 4096]],
                "output_dtypes": [dtype],
                "state": "completed",
                "retired": True,
                "time_created_ns": 1_700_000_000_000_000_000 + n,
                "frames": [{"name": "step", "filename": "/job/train.py", "line": action.line}],
            }
        )
    config = {name: {"name": name, "desc": "", "ranks": str(list(members))} for name, members in groups.items()}
    content = {"version": "2.10", "pg_config": config, "entries": entries}
    (folder / f"trace_{rank}").write_bytes(pickle.dumps(content, protocol=2))


WRITERS = {"msprobe": write_msprobe, "flight_recorder": write_flight_recorder}


def measure(source: str, ranks: int, calls: int, jobs: int | None) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for rank in range(ranks):
            WRITERS[source](folder, rank, program(rank, ranks, calls))
        size = sum(file.stat().st_size for file in folder.rglob("*"))
        command = [sys.executable, "-m", "msprof_cli", "match", name, *(["--jobs", str(jobs)] if jobs else [])]
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            verdict = process.stdout.read().partition("\n")[0]
            usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - began
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{source}: {ranks:,} ranks of {calls:,} calls, {size / 1e6:,.0f} MB: {seconds:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {peak / 2**30:.2f} GiB in the largest process. {verdict}"
    )
    is_right = verdict.startswith(f"Rank {culprit(ranks)} passed another dtype")
    return is_right and seconds < MOST_SECONDS and peak < MOST_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1024, help=f"a multiple of {TP}")
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--source", choices=WRITERS, action="append", help="default: each in turn")
    parser.add_argument("--jobs", type=int, help="default: as for the command itself")
    options = parser.parse_args()
    passed = [measure(source, options.ranks, options.calls, options.jobs) for source in options.source or WRITERS]
    if not all(passed):
        sys.exit(f"Failed: the verdict is wrong, or it took more than {MOST_SECONDS} s or {MOST_BYTES >> 30} GiB.")


if __name__ == "__main__":
    main()
