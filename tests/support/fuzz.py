"""Run the command line on damaged copies of our own samples: python -m support.fuzz COUNT [FIRST_SEED]"""

import json
import pickle
import random
import shutil
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from click.testing import CliRunner

from msprof_cli.cli.main import main
from support import ROOT, SAMPLES, run
from support.graphs import capture, replay, written
from support.mutations import mutate
from support.scene import flat, repeated
from support.scene_files import ascend, kernel_table, kineto, memory_tables, nsys

_HANG_S = 60
_STATISTICS = """Device_id,OP Type,Core Type,Count,Total Time(us),Min Time(us),Avg Time(us),Max Time(us),Ratio(%)
0,MatMulV3,AI_CORE,7,1400.25,100.5,200.036,400.125,69.99
0,Cumsum,AI_CPU,2,600.5,300.25,300.25,300.25,30.01
"""
_KERNEL_SUMS = """Time (%),Total Time (ns),Instances,Avg (ns),Med (ns),Min (ns),Max (ns),StdDev (ns),Name
75.0,9000,3,3000.0,3000.0,2000,4000,1000.0,ampere_sgemm_128x64_nn
25.0,3000,2,1500.0,1500.0,1000,2000,707.1,"void softmax_warp_forward<float, 10>(float *)"
"""


class Hang(BaseException):
    """Not an `Exception`, so that the code under test cannot catch it."""


def _training(scene):
    with scene.module("Model"):
        for name in ("Alpha", "Beta"):
            scene.leaf(name, 20, "MatMulV2", backward=30)
        scene.op("c10d::allreduce_", "hcom_allReduce_", 9, kind="comm")
        scene.launch("Memcpy", 3, kind="copy")
        scene.allocate(scene.now, 2**20)
        scene.pause("Python GC", 40)


def _snapshot(path):
    """Two steps that each keep a block, and then a failed allocation."""
    events, blocks = [], []
    for place, file in enumerate(["/app/net.py", "/torch/optim/adam.py"] * 2):
        frames = [{"filename": file, "line": 7, "name": "forward"}]
        kept, passing = ({"addr": address << 20, "size": 1 << 20, "frames": frames} for address in (place, 9))
        actions = [("alloc", kept), ("alloc", passing), ("free_requested", passing), ("free_completed", passing)]
        events += [{"action": action, "time_us": 10 * place, **block} for action, block in actions]
        sizes = {"size": 1 << 20, "requested_size": 1 << 20}
        blocks.append({"address": place << 20, "state": "active_allocated", "frames": frames, **sizes})
    events.append({"action": "oom", "size": 1 << 30, "device_free": 1 << 20, "time_us": 50, "frames": []})
    segment = {"device": 0, "address": 0, "total_size": 20 << 20, "blocks": blocks}
    path.write_bytes(pickle.dumps({"segments": [segment], "device_traces": [events]}))
    return path


def make_cases(folder):
    """For each reader: a sound input, the files in it to damage, and the commands that read it as INPUT."""
    scene, stored, gloo = repeated(_training, 2), ROOT / "tests/stored", SAMPLES / "gloo"
    sound, renamed = kineto(folder / "sound", scene), kineto(folder / "renamed", flat(Alpha=100, Gamma=260))
    for chip in ("A100", "910B2"):
        options = "--model", "tiny", "--layers", 1, "--steps", 2, "--chrome", folder / f"{chip}-chrome"
        run("simulate", "model", "--chip", chip, *options, "-o", folder / chip)
    alone = [["modules", "INPUT"]] * 5 + [["inspect", "INPUT"], ["calibrate", "--baseline", sound, "INPUT"]]
    alone += [["advise", "INPUT"]] * 2 + [["timeline", "INPUT", "-o", folder / "timeline.json"]]
    memory = [["memory", "INPUT"], ["memory", "--baseline", stored / "memory_v1.json", "INPUT", "--max-ratio", 2]]
    with_match = [*alone, *[["match", "INPUT"], ["simulate", "project", "INPUT", "--chip", "A3"]] * 2]
    gate = ["calibrate", "--baseline", stored / "baseline_v1.json", renamed]
    match = [["match", "INPUT"]]
    written(folder / "graphs/capture_traces/bs_4.json", capture(100, 4))
    written(folder / "graphs/replay.json", [*replay(1000, "step[DECODE bs=3]"), *replay(1100, "step[DECODE bs=4]")])
    archives = {kind: Path(shutil.make_archive(folder / "packed", kind, folder / "graphs")) for kind in ("zip", "tar")}
    run("modules", sound, "--cache", folder / "cache")
    cached = [[command, sound, "--cache", "INPUT"] for command in ("modules", "advise")]
    (folder / "op_statistic.csv").write_text(_STATISTICS)
    (folder / "cuda_gpu_kern_sum.csv").write_text(_KERNEL_SUMS)
    run("simulate", "serve", folder / "server.json", "--chip", "H100", "--layers", 1, "--prompt", 16)
    served = [["calibrate", "--baseline", folder / "server.json", "INPUT", "--max-ratio", 1.1]]
    return {
        "graph captures": (folder / "graphs", "**/*.json", alone),
        **{kind: (path, "", alone) for kind, path in archives.items()},
        "cache": (folder / "cache", "*", cached),
        "nsys": (nsys(folder / "nsys", scene), "", alone),
        "simulated nsys": (folder / "A100", "*.sqlite", with_match),
        "ascend": (ascend(folder / "ascend", scene), "**/*.db", alone),
        "simulated ascend": (folder / "910B2", "**/*.db", with_match),
        "kineto": (sound, "", alone + memory * 2),
        "simulated kineto": (folder / "A100-chrome", "*.trace.json*", with_match),
        "trace_view": (folder / "910B2-chrome", "**/trace_view.json", with_match),
        "kernel table": (kernel_table(folder / "kernel_details", scene), "", alone),
        "memory tables": (memory_tables(folder / "tables", scene), "*mem*.csv", memory),
        "snapshot": (_snapshot(folder / "snapshot.pickle"), "", memory),
        "op statistics": (folder / "op_statistic.csv", "", alone),
        "kernel sums": (folder / "cuda_gpu_kern_sum.csv", "", alone),
        "server": (folder / "server.json", "", alone + served * 3),
        "stored memory": (stored / "memory_v1.json", "", [memory[0], ["memory", "--baseline", "INPUT", sound]]),
        "baseline": (stored / "baseline_v1.json", "", [["calibrate", "--baseline", "INPUT", sound, "--max-ratio", 2]]),
        "map": (stored / "map_v1.toml", "", [[*gate, "--map", "INPUT"]]),
        "budget": (stored / "budget_v1.toml", "", [[*gate, "--budget", "INPUT"]]),
        "msprobe": (gloo / "nan_spread/msprobe", "**/*.json", match),
        "flight recorder": (gloo / "skip_collective/fr_pickle", "trace_*", match),
        "flight recorder json": (gloo / "healthy_tricky/fr_json", "*.json", match),
    }


def try_one(case, seed, scratch):
    """The exit status of one damaged input. It raises if that is not one for input, or if figures do not add up."""
    rng, (source, pattern, commands) = random.Random(seed), case
    damaged = scratch / f"{seed}" / source.name
    damaged.parent.mkdir()
    (shutil.copytree if pattern else shutil.copyfile)(source, damaged)
    mutate(rng.choice(sorted(damaged.glob(pattern))) if pattern else damaged, rng)
    command = [str(damaged if word == "INPUT" else word) for word in rng.choice(commands)]
    command += ["--jobs", "1"]
    if command[0] != "timeline":
        command += ["--format", rng.choice(["json", "json", "json", "table"])]
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        result = CliRunner().invoke(main, command, env={"MSPROF_CLI_DEBUG": "1"}, catch_exceptions=False)
    context = f"msprof-cli {' '.join(command)}\n{result.stderr[-1500:]}"
    assert result.exit_code in ((0,) if "--cache" in command else (0, 1, 3)), context
    if result.exit_code == 0 and (command[0], command[-1]) == ("modules", "json"):
        tables = json.loads(result.stdout)["tables"]
        total = sum(rank[f"{kind}_ns"] for rank in tables["ranks"] for kind in ("compute", "comm", "copy"))
        assert sum(row["self_ns"] for row in tables["modules"]) == total >= 0, context
    shutil.rmtree(damaged.parent)
    return result.exit_code


def _raise_hang(*_):
    raise Hang(f"no answer in {_HANG_S} s")


def fuzz(count, first_seed=0):
    scratch, outcomes = Path(tempfile.mkdtemp(prefix="fuzz")), Counter()
    cases = list(make_cases(scratch).items())
    signal.signal(signal.SIGALRM, _raise_hang)
    for seed in range(first_seed, first_seed + count):
        name, case = cases[seed % len(cases)]
        signal.alarm(_HANG_S)
        try:
            outcomes[f"exit {try_one(case, seed, scratch)}"] += 1
        except (AssertionError, Hang) as error:
            outcomes["faults"] += 1
            print(f"Seed {seed}, {name}, kept in {scratch}/{seed}: {error}\n", flush=True)
    signal.alarm(0)
    print(dict(sorted(outcomes.items())))
    return outcomes["faults"] or shutil.rmtree(scratch)


if __name__ == "__main__":
    sys.exit(bool(fuzz(*map(int, sys.argv[1:]))))
