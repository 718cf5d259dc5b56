"""Work goes to the module that launched it, in every format, and none is lost."""

import gzip
import json
import random
import sqlite3
from collections import Counter, namedtuple
from contextlib import closing
from decimal import Decimal

import pytest

from support import public, report
from support.scene import AUTOGRAD, LOADER, Scene, repeated
from support.scene_files import WRITERS, nsys, self_times


def random_model(rng):
    def body(scene, depth):
        for _ in range(rng.randrange(1, 4)):
            choice = rng.random()
            if choice < 0.5 and depth < 4:
                with scene.module(rng.choice("ABC")):
                    body(scene, depth + 1)
            elif choice < 0.8:
                scene.op("aten::mm", "gemm", rng.randrange(1, 50), backward=rng.choice([None, 7]), times=2)
            elif choice < 0.87:
                scene.launch("Memcpy", rng.randrange(1, 50), kind="copy")
            elif choice < 0.94:
                scene.op("c10d::allreduce_", "hcom_allReduce_", rng.randrange(1, 50), kind="comm")
            else:
                with scene.on(LOADER):
                    scene.op("aten::fill_", "fill", 3)

    return repeated(lambda scene: body(scene, 0), steps=4)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sweep(8)
def test_random_models_are_attributed_exactly(write, seed, tmp_path):
    scene = random_model(random.Random(seed))
    result = report("modules", write(tmp_path / "run", scene))
    assert self_times(result) == scene.truth
    for row in result["tables"]["modules"]:
        inside = [ns for (phase, path), ns in scene.truth.items() if phase == row["phase"] and within(path, row)]
        assert row["total_ns"] == sum(inside)


def within(path, row):
    return f"{path}/".startswith(f"{row['path']}/")


@pytest.mark.parametrize("write", WRITERS)
def test_checkpointed_layers_keep_their_paths_in_backward(write, tmp_path):
    scene = Scene()
    with scene.step(0):
        with scene.module("Model"), scene.module("Block"), scene.range("op", "CheckpointFunction", sequence=900):
            scene.leaf("Linear", 10)
        with (
            scene.on(AUTOGRAD, ["Model", "Block"], "backward"),
            scene.range("node", "CheckpointFunctionBackward", sequence=900),
        ):
            scene.leaf("Linear", 11, backward=23)
            scene.run_backward()
    result = self_times(report("modules", write(tmp_path / "run", scene)))
    assert result == {("forward", "Model/Block/Linear"): 10_000, ("backward", "Model/Block/Linear"): 34_000}


def siblings(scene):
    with scene.module("Attention"):
        for us in (10, 20, 30):
            scene.leaf("Linear", us)


def test_instances_keeps_siblings_apart_and_depth_folds_them(tmp_path):
    path = nsys(tmp_path / "run", repeated(siblings, 2))
    apart = {("forward", f"Attention/Linear#{n}"): ns for n, ns in enumerate((20_000, 40_000, 60_000))}
    assert self_times(report("modules", path, "--instances")) == apart
    assert self_times(report("modules", path, "--depth", 1)) == {("forward", "Attention"): 120_000}


Op = namedtuple("Op", "start end thread name sequence is_node")


def innermost_path(modules, thread, time):
    around = [(start, -end, name) for start, end, owner, name in modules if owner == thread and start <= time < end]
    return "/".join(name.removeprefix("nn.Module: ").rpartition("_")[0] for *_, name in sorted(around))


def slow_backward(modules, ops, launches):
    """By sequence numbers alone. A launch is a thread, a time and a duration."""
    times = Counter()
    for thread, time, ns in launches:
        # The engine's range holds a node, and the summing of its gradients after it.
        around = [op for op in ops if op.thread == thread and op.start <= time < op.end and "::engine::" in op.name]
        for engine in around[:1]:
            inside = [op for op in ops if op.thread == thread and engine.start <= op.start < engine.end]
            for node in [op for op in inside if op.is_node and op.sequence >= 0][:1]:
                forward = max(op for op in ops if op.sequence == node.sequence and op.thread != thread)
                times[innermost_path(modules, forward.thread, forward.start)] += ns
    return {path: ns for path, ns in times.items() if path}


def backward_compute(path):
    rows = report("modules", path)["tables"]["modules"]
    result = {row["path"]: row["compute_ns"] for row in rows if row["phase"] == "backward" and row["compute_ns"]}
    return {path: ns for path, ns in result.items() if path != "(no module)"}


def chrome_host(events):
    modules, ops = [], []
    for event in (event for event in events if event["ph"] == "X"):
        span = Decimal(event["ts"]), Decimal(event["ts"]) + Decimal(event["dur"]), event["tid"]
        if event["name"].startswith("nn.Module: "):
            modules.append((*span, event["name"]))
        elif event.get("cat") == "cpu_op":
            sequence, forward_thread = (event["args"].get(key, -1) for key in ("Sequence number", "Fwd thread id"))
            ops.append(Op(*span, event["name"], sequence, forward_thread > 0))
    return modules, ops


def test_backward_in_a_real_kineto_trace():
    path = public("kineto/norm_train_mi300.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal)["traceEvents"]
    calls = {e["args"]["correlation"]: (e["tid"], e["ts"]) for e in events if e.get("cat") == "cuda_runtime"}
    launches = [(*calls[e["args"]["correlation"]], e["dur"] * 1000) for e in events if e.get("cat") == "kernel"]
    expected = slow_backward(*chrome_host(events), launches)
    assert expected and backward_compute(path) == expected


def test_backward_in_a_real_ascend_text_export():
    folder = public("ascend/alexnet_text_level1/rank1_ascend_pt")
    events = json.loads(next(folder.rglob("trace_view.json")).read_text(), parse_float=Decimal)
    flows = {(e["id"], e["ph"]): e for e in events if e.get("cat") == "async_npu"}
    launch = {Decimal(e["ts"]): flows[number, "s"] for (number, end), e in flows.items() if end == "f"}
    kernels = [e for e in events if str(e.get("args", {}).get("Task Type")).startswith(("AI_", "MIX_"))]
    sites = [(launch[Decimal(e["ts"])], e["dur"] * 1000) for e in kernels]
    expected = slow_backward(*chrome_host(events), [(site["tid"], Decimal(site["ts"]), ns) for site, ns in sites])
    # We take durations from the kernel table, which rounds them differently.
    assert expected and backward_compute(folder) == pytest.approx({k: float(v) for k, v in expected.items()}, abs=30)


def test_backward_in_a_real_ascend_database():
    path = next(public("ascend/alexnet_db_level1").rglob("*_1.db"))
    api = "CAST(startNs AS INT), CAST(endNs AS INT), globalTid"
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True)) as database:
        named = "FROM PYTORCH_API JOIN STRING_IDS ON id = name WHERE"
        modules = database.execute(f"SELECT {api}, value {named} value LIKE 'nn.Module: %'").fetchall()
        query = f"SELECT {api}, value, ifnull(sequenceNumber, -1), fwdThreadId > 0 {named} type = 50001"
        ops = [Op(*row) for row in database.execute(query)]
        launches = database.execute(
            """SELECT api.globalTid, CAST(api.startNs AS INT), task.endNs - task.startNs
            FROM TASK task JOIN COMPUTE_TASK_INFO USING (globalTaskId)
            JOIN CONNECTION_IDS link ON link.connectionId = task.connectionId
            JOIN PYTORCH_API api ON api.connectionId = link.id AND api.type = 50001"""
        ).fetchall()
    expected = slow_backward(modules, ops, launches)
    assert expected and backward_compute(path) == expected
