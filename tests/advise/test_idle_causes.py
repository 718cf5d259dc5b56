"""Idle time by cause, against a reference that paints each tick on its own."""

import random
from collections import Counter

import pytest

import msprof_cli
from msprof_cli.catalogue import look_up
from support import report, run
from support.scene import LOADER, US, Scene, repeated
from support.scene_files import WRITERS, altered, ascend, kineto

LOADING = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
PRIORITY = ["garbage_collection", "compilation", "data_loader", "allocation", "blocking_call"]
CALLS = {"compilation": "cuModuleLoadData", "allocation": "cudaMalloc"}
RANGES = {"garbage_collection": "Python GC", "data_loader": LOADING}
LAUNCH_CALL_NS = 500
# All times in a scene are whole ticks, so painting ticks is painting nanoseconds.
TICK_NS = 500


def idle_by_cause(result):
    causes = Counter()
    for row in result["tables"]["gaps"]:
        causes[row["cause"]] += row["idle_ns"]
    return causes


def random_scene(rng):
    """With each stall's start, end, thread and cause."""
    scene, stalls = Scene(), []

    def stall(depth):
        cause, start = rng.choice([*CALLS, *RANGES]), scene.now
        if cause in CALLS:
            scene.call(CALLS[cause], rng.randint(1, 40))
        else:
            with scene.range("op", RANGES[cause]) as span:
                scene.wait(rng.randint(0, 20))
                for _ in range(rng.randint(0, 2) * (depth < 2)):
                    stall(depth + 1) if rng.random() < 0.7 else scene.launch("gemm", rng.randint(1, 30))
            start = span.start
        stalls.append((start, scene.now, scene.thread, cause))

    with scene.step(0):
        scene.launch("gemm", 5)
        for _ in range(150):
            choice = rng.random()
            if choice < 0.25:
                stall(0)
            elif choice < 0.3:
                with scene.on(LOADER):
                    cause = rng.choice(list(RANGES))
                    span = scene.pause(RANGES[cause], rng.randint(3, 40))
                    stalls.append((span.start, span.end, LOADER, cause))
            elif choice < 0.4:
                scene.synchronise()
            elif choice < 0.5:
                scene.wait(rng.choice([3, 30, 1900, 2100]))
            else:
                scene.launch(
                    "gemm", rng.randint(1, 60), at=max(scene.now + 3 * US, scene.device_free + rng.randint(0, 3) * US)
                )
        scene.launch("gemm", 5)
    return scene, stalls


def paint_causes(scene, stalls):
    # The step's mark opens before its first launch.
    causes = Counter(launch_bound=scene.work[0].start - scene.ranges[0].start)
    for earlier, work in zip(scene.work, scene.work[1:], strict=False):
        issued = work.launch + LAUNCH_CALL_NS
        if issued <= earlier.end:
            causes["between_kernels"] += work.start - earlier.end
            continue
        spans = [(a, b, cause) for a, b, thread, cause in stalls if thread != LOADER or cause == "garbage_collection"]
        for start, end, _ in scene.syncs:
            lost_lead = end - start if earlier.end <= end < issued else 0
            spans.append((start, end + lost_lead, "blocking_call"))
        spans = [span for span in spans if span[0] < issued and span[1] > earlier.end]
        ticks = Counter(
            min((cause for a, b, cause in spans if a <= tick < b), key=PRIORITY.index, default="other")
            for tick in range(earlier.end, issued, TICK_NS)
        )
        other = ticks.pop("other", 0) * TICK_NS
        causes["host_work" if other >= 2000 * US else "launch_bound"] += other
        causes["launch_bound"] += work.start - issued
        causes.update({cause: count * TICK_NS for cause, count in ticks.items()})
    return +causes


@pytest.mark.parametrize("seed", range(3))
def test_causes_equal_the_painted_ones(tmp_path, seed):
    scene, stalls = random_scene(random.Random(seed))
    assert idle_by_cause(report("advise", kineto(tmp_path / "trace", scene))) == paint_causes(scene, stalls)


def stalling(scene, vendor="gpu", loader_us=900):
    compiling, allocating = ("aclopCompileAndExecute", "aclrtMalloc") if vendor == "ascend" else CALLS.values()
    scene.op("aten::mm", "gemm", 1)
    scene.wait(5)
    scene.pause(LOADING, loader_us)
    with scene.module("Model"):
        with scene.module("Conv"), scene.range("op", "aten::conv2d"):
            scene.call(compiling, 700)
            scene.call(allocating, 500)
        scene.pause("Python GC", 300)
        scene.leaf("Linear", 1)


@pytest.mark.parametrize("write", WRITERS)
def test_each_stall_is_found_with_its_place(tmp_path, write):
    profile = write(tmp_path / "profile", repeated(lambda scene: stalling(scene, write.__name__)))
    findings = msprof_cli.advise(profile).findings
    expected = [("data_loader", 900), ("compilation", 700), ("allocation", 500), ("garbage_collection", 300)]
    assert [(finding.kind, finding.cost_ns / US) for finding in findings[:4]] == [
        (kind, pytest.approx(us)) for kind, us in expected
    ]
    assert findings[1].path == "Model/Conv" and "aten::conv2d" in findings[1].evidence[0].figures["place"]
    assert ("jit_compile" in findings[1].advice) == (write is ascend)


def test_stalls_that_the_device_never_feels_are_no_findings(tmp_path):
    def forward(scene):
        scene.op("aten::mm", "gemm", 9000)
        stalling(scene)
        scene.call("Buffer Flush", 500)
        scene.wait(3000)
        scene.op("aten::mm", "gemm", 100)

    result = run("advise", kineto(tmp_path / "trace", repeated(forward)))
    assert result.stdout.startswith("Nothing stands out.") and "matmul" in result.stdout


def test_a_blocking_call_is_named_with_its_op_and_line(tmp_path):
    def forward(scene):
        with scene.module("Model"), scene.range("frame", "/home/me/train.py(12): log_loss"):
            scene.op("aten::mm", "gemm", 1000)
            with scene.range("op", "aten::item"), scene.range("op", "aten::_local_scalar_dense"):
                scene.synchronise()
            scene.wait(400)
            scene.op("aten::mm", "gemm", 1)
            scene.call("Buffer Flush", 100)
            scene.op("aten::mm", "gemm", 1)
            scene.wait(3000)
            scene.op("aten::mm", "gemm", 1)

    result = msprof_cli.advise(kineto(tmp_path / "a", repeated(forward)))
    costs = {finding.kind: finding.cost_ns / US for finding in result.findings}
    assert costs == pytest.approx({"host_work": 3000, "blocking_call": 400, "profiler": 100}, abs=10)
    assert list(costs) == result.tables["findings"]["kind"].tolist() == ["host_work", "blocking_call", "profiler"]
    assert result.findings[1].is_bound
    assert "aten::item, cudaStreamSynchronize, train.py:12 in log_loss" in result.tables["findings"]["evidence"][1][0]


def kinds_of(profile):
    return [finding.kind for finding in msprof_cli.advise(profile).findings]


def twenty(launch):
    return repeated(lambda scene: [launch(scene) for _ in range(20)])


def test_a_sync_after_each_launch_is_one_finding_with_the_setting(tmp_path):
    profile = ascend(tmp_path / "npu", twenty(lambda scene: (scene.op("aten::mm", "MatMul", 20), scene.synchronise())))
    (next(profile.iterdir()) / "profiler_metadata.json").write_text(
        '{"ENV_VARIABLES": {"ASCEND_LAUNCH_BLOCKING": "1"}}'
    )
    (finding,) = msprof_cli.advise(profile).findings
    assert (finding.kind, finding.evidence[-1].name) == ("forced_sync", "recorded_setting.launch_blocking")


def test_pauses_between_queued_kernels_and_gaps_with_no_launch(tmp_path):
    def paused(us, **more):
        return twenty(lambda scene: scene.launch("gemm", 40, at=max(scene.device_free, scene.now) + us * US, **more))

    for us, case, advice in ((10, "says", "between_kernels.try"), (300, "long_pauses", "long_pauses.try")):
        first = msprof_cli.advise(kineto(tmp_path / "trace", paused(us))).findings[0]
        assert (first.kind, first.case, first.advice) == ("between_kernels", case, look_up(advice))
    scene = paused(10)
    for work in scene.work[1::2]:
        work.launch = None
    assert "unknown" in kinds_of(kineto(tmp_path / "trace", scene))


def test_ascends_task_queue_and_record_of_collections(tmp_path):
    scene = Scene()
    with scene.step(0):
        scene.op("aten::mm", "MatMul", 1)
        scene.op("aten::mm", "MatMul", 1, at=scene.now + 1005 * US)
    profile, launch = ascend(tmp_path / "npu", scene), scene.work[1].launch
    late = "startNs = startNs + 1000000, endNs = endNs + 1000000"
    script = f"""UPDATE CANN_API SET {late} WHERE connectionId = 2;
        UPDATE PYTORCH_API SET {late} WHERE globalTid = 9 AND CAST(startNs AS INT) > {launch};
        CREATE TABLE GC_RECORD AS SELECT {launch + 100 * US} AS startNs, {launch + 400 * US} AS endNs, 1 AS globalTid"""
    causes = idle_by_cause(result := report("advise", altered(profile, script)))
    assert (causes["task_queue"], causes["garbage_collection"]) == (pytest.approx(700 * US, abs=3 * US), 300 * US)
    assert [row["kind"] for row in result["tables"]["findings"]] == ["task_queue", "garbage_collection"]


def test_calibrate_names_the_cause_that_grew(tmp_path):
    before = kineto(tmp_path / "before", repeated(lambda scene: stalling(scene, loader_us=100)))
    after = kineto(tmp_path / "after", repeated(lambda scene: stalling(scene, loader_us=400)))
    run("modules", before, "-o", stored := tmp_path / "stored.json")
    for baseline in (before, stored):
        (finding,) = msprof_cli.calibrate(baseline, after, jobs=1).findings
        assert (finding.kind, finding.cost_ns) == ("host_bound", pytest.approx(300 * US))
        assert (finding.figures["cause"], finding.figures["growth_ns"]) == ("data_loader", pytest.approx(300 * US))
        assert finding.advice == look_up("data_loader.try")
    from_file, from_capture = (report("advise", path)["tables"]["findings"] for path in (stored, before))
    costs = [{row["kind"]: (row["cost_ns"], row["path"]) for row in rows} for rows in (from_file, from_capture)]
    assert costs[0] == costs[1] and {row["gain_ns"] for row in from_file} == {None}


@pytest.mark.parametrize(
    ("cause", "chip", "output"),
    [
        ("data_loader", "A100", "-o"),
        ("garbage_collection", "910B2", "-o"),
        ("compilation", "A100", "--chrome"),
        ("allocation", "910B2", "--chrome"),
    ],
)
def test_the_simulator_plants_stalls(tmp_path, cause, chip, output):
    job = "--chip", chip, "--model", "tiny", "--layers", 1, "--tp", 1, "--noise", 0
    outputs = {"-o": tmp_path / "other"} | {output: tmp_path / "job"}
    report("simulate", "model", *job, "--stall", f"{cause}=7ms", *(word for pair in outputs.items() for word in pair))
    first = report("advise", tmp_path / "job")["tables"]["findings"][0]
    assert (first["kind"], first["cost_ns"]) == (cause, pytest.approx(7e6))
