"""Each rule on kernels and communication, where it must fire and where it must not."""

import pytest

from support import report
from support.scene import US, repeated
from support.scene_files import altered, ascend, kineto

A100 = [{"id": 0, "name": "NVIDIA A100-SXM4-80GB", "numSms": 108}]


def costs(profile):
    result = report("advise", profile, "--jobs", 1)
    found = {row["kind"]: row["cost_ns"] / US for row in result["tables"]["findings"]}
    gains = [row["gain_ns"] for row in result["tables"]["findings"] if row["gain_ns"] is not None]
    assert gains == sorted(gains, reverse=True)
    found.pop("late_rank", None)  # Its cost is its peers' waiting.
    assert sum(cost for kind, cost in found.items() if kind != "throttled") <= result["summary"]["wall_ns"] / US
    return found


def near(**expected):
    return pytest.approx(expected, rel=0.01)


def run_of(scene, kernels, us=100, **more):
    for kernel in kernels.split():
        scene.op("aten::op", kernel, us, **more)


def update(scene, kernel, times, us):
    with scene.range("op", "Optimizer.step#AdamW.step"):
        scene.op("aten::op", kernel, us, times=times)


def test_kernels_that_cost_time(tmp_path):
    def forward(scene):
        run_of(scene, "MatMul Pows ReduceMean Add Rsqrt Mul")
        run_of(scene, "MatMul Mul Slice Neg ConcatD Mul Add")
        run_of(scene, "MatMul Muls SoftmaxV2 Cast MatMul")
        run_of(scene, "Swish Mul MatMul", 150)
        run_of(scene, "Muls Pows Muls Add Muls Tanh Adds Mul MatMul")
        run_of(scene, "MatMul", 800, dtype="FLOAT")
        run_of(scene, "TransData", 600)
        run_of(scene, "Cast", 450)
        # It is a cast too, but counts once.
        run_of(scene, "Cast", 350, core="AI_CPU")
        scene.op("aten::to", "Memcpy", 700, kind="copy")
        update(scene, "Addcdiv", 25, 10)

    # A fused kernel is taken to cost as much as the run's longest, and nothing beside attention's matmuls.
    assert costs(ascend(tmp_path / "npu", repeated(forward))) == near(
        unfused_rmsnorm=400,
        unfused_rotary=500,
        unfused_attention=300,
        unfused_swiglu=150,
        unfused_gelu=700,
        fp32=400,
        layout=600,
        cast=450,
        ai_cpu=350,
        exposed_copies=700,
        unfused_optimizer=250,
    )


def test_their_cures_and_small_doses_do_not(tmp_path):
    def forward(scene):
        run_of(scene, "MatMul RmsNorm MatMul RotaryMul FlashAttentionScore MatMul SwiGlu MatMul Gelu MatMul", 500)
        # These share kernels with the unfused runs: a loss, a router, and a plain activation.
        run_of(scene, "Pows ReduceMean MatMul SoftmaxV2 TopKV2 Swish MatMul Neg Add ConcatD Tanh", 300)
        run_of(scene, "ReduceSum", 500, dtype="FLOAT")
        run_of(scene, "TransData Cast", 120)
        run_of(scene, "Unique", 50, core="AI_CPU")
        scene.op("aten::to", "Memcpy", 200, kind="copy")
        update(scene, "ApplyAdamW", 25, 10)

    assert costs(ascend(tmp_path / "npu", repeated(forward))) == {}


@pytest.mark.parametrize("is_slow", [True, False])
def test_shapes_and_blocks(tmp_path, is_slow):
    def forward(scene):
        # At 312 TFLOPS, each of these matmuls needs 440 us.
        for side in (4096, 4095):
            scene.op("aten::mm", "gemm", 4400 if is_slow else 600, dims=[[4096, 4096], [4096, side]])
        scene.op("aten::scan", "scan_kernel", 2000, blocks=27 if is_slow else 108)

    found = costs(kineto(tmp_path / "gpu", repeated(forward), deviceProperties=A100))
    at_60_percent = 4400 - 440 / 0.6
    assert found == (
        near(inefficient_shape=at_60_percent, misaligned=at_60_percent, few_blocks=1500)
        if is_slow
        else near(heavy_kernel=2000)
    )


@pytest.mark.parametrize(("mhz", "expected"), [(900, {"throttled": 1000}), (1750, {})])
def test_a_throttled_clock(tmp_path, mhz, expected):
    profile = ascend(tmp_path / "npu", repeated(lambda scene: run_of(scene, "MatMul", 2000)))
    script = f"CREATE TABLE AICORE_FREQ (timestampNs, freq); INSERT INTO AICORE_FREQ VALUES (1, 1800), (2, {mhz})"
    assert costs(altered(profile, script)) == near(**expected)


def collective(scene, name, us, **more):
    scene.op("c10d::op", f"hcom_{name}_", us, kind="comm", **more)


def test_exposed_communication_by_its_kind(tmp_path):
    def forward(scene):
        with scene.module("Model"):
            scene.leaf("Linear", 2000, "MatMul", backward=1000)
            collective(scene, "allGather", 700)
            collective(scene, "allReduce", 20, times=25)
        collective(scene, "send", 900)
        scene.run_backward()
        collective(scene, "reduceScatter", 1100)

    found = costs(ascend(tmp_path / "npu", repeated(forward)))
    assert found == near(exposed_transfer=700, small_messages=500, pipeline_bubble=900, lost_overlap=1100)


def test_hidden_communication_costs_nothing(tmp_path):
    def forward(scene):
        scene.leaf("Linear", 5000, "MatMul", backward=1000)
        for name, us, times in (
            ("allGather", 700, 1),
            ("allReduce", 20, 25),
            ("send", 900, 1),
            ("reduceScatter", 900, 1),
        ):
            collective(scene, name, us, times=times, at=scene.now + 100 * US)

    assert costs(ascend(tmp_path / "npu", repeated(forward))) == {}


@pytest.mark.parametrize("late_us", [0, 2000])
def test_waiting_for_a_peer_is_not_transfer(tmp_path, late_us):
    def rank(compute_us):
        def forward(scene):
            scene.leaf("Linear", compute_us, "MatMul")
            collective(scene, "allReduce", 3000 + late_us - compute_us + 400)

        return repeated(forward)

    found = costs(ascend(tmp_path / "npu", rank(3000), rank(3000 + late_us)))
    # One of the two ranks waits.
    assert found == near(exposed_transfer=400, **({"peer_wait": late_us / 2} if late_us else {}))
