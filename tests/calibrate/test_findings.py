"""Each finding, on a run with that one fault planted."""

import pytest

from support import report, run
from support.scene import repeated
from support.scene_files import ascend, kernel_table, nsys


@pytest.fixture
def findings(tmp_path):
    def findings(gpu, npu):
        """Each side is a function, or one for each rank, that runs inside the module Model/Part."""

        def scene(part):
            def forward(scene):
                with scene.module("Model"):
                    scene.leaf("Linear", 1000)
                    with scene.module("Part"):
                        part(scene)

            return repeated(forward, 4)

        gpu, npu = ([*map(scene, side if isinstance(side, list) else [side])] for side in (gpu, npu))
        found = report("calibrate", "--baseline", nsys(tmp_path / "gpu", *gpu), ascend(tmp_path / "npu", *npu))
        return found["tables"]["findings"]

    return findings


def op(*arguments, **more):
    return lambda scene: scene.op(*arguments, **more)


@pytest.mark.parametrize(
    ("kind", "gpu", "npu", "cost_us"),
    [
        ("ai_cpu", op("aten::sort", "sort_kernel", 0.001), op("aten::sort", "Sort", 400, core="AI_CPU"), 400),
        ("layout", op("aten::add", "add_kernel", 5), op("aten::add", "TransData", 200), 200),
        ("cast", op("aten::add", "add_kernel", 5), op("aten::add", "Cast", 90), 90),
        ("split_op", op("aten::rms_norm", "rms_norm", 20), op("aten::rms_norm", "Mul", 20, times=6), 100),
        ("dtype", op("aten::mm", "gemm_bf16", 100), op("aten::mm", "MatMulV2", 350, dtype="FLOAT;FLOAT"), 250),
    ],
)
def test_a_planted_fault_is_the_only_finding_at_its_cost(findings, kind, gpu, npu, cost_us):
    (found,) = findings(gpu, npu)
    assert (found["kind"], found["path"], found["cost_ns"]) == (kind, "Model/Part", cost_us * 1000)
    assert found["evidence"] and found["advice"]


def test_a_finding_under_one_percent_of_the_step_is_left_out(findings):
    assert findings(op("aten::add", "add_kernel", 5), op("aten::add", "Cast", 9)) == []


def test_communication_that_is_no_longer_overlapped(findings):
    def overlapped(scene):
        scene.op("c10d::allreduce_", "ncclDevKernel_AllReduce", 300, kind="comm", at=scene.now + 100_000)

    (found,) = findings(overlapped, op("c10d::allreduce_", "hcom_allReduce_", 300, kind="comm"))
    assert (found["kind"], found["cost_ns"]) == ("lost_overlap", 300_000)


def test_a_slow_rank_is_named_and_its_peers_waiting_is_not_blamed_on_communication(findings):
    def rank(collective, compute_us, waits_us):
        def part(scene):
            scene.op("aten::mm", "gemm", compute_us)
            scene.op("c10d::allreduce_", collective, 50 + waits_us, kind="comm")

        return part

    npu = [rank("hcom_allReduce_", 600, 0) if n == 2 else rank("hcom_allReduce_", 100, 500) for n in range(4)]
    (found,) = findings([rank("ncclDevKernel_AllReduce", 100, 0)] * 4, npu)
    assert (found["kind"], found["ranks"], found["cost_ns"]) == ("slow_rank", [2], 500_000)


def test_a_kernel_table_is_not_taken_for_a_run_that_never_waits_or_copies(tmp_path):
    def forward(scene):
        scene.wait(500)
        scene.op("aten::mm", "MatMulV2", 10)
        scene.launch("Memcpy", 4, kind="copy")

    scene = repeated(forward)
    shown = run("calibrate", "--baseline", kernel_table(tmp_path / "table", scene), ascend(tmp_path / "whole", scene))
    assert "host b" not in shown.stdout.lower()
    assert "lists no copies: their time shows as idle. The candidate has 4.00 us" in shown.stderr
