"""Each finding, on a run with that one fault planted."""

import pytest

import msprof_cli
from support import run
from support.scene import repeated
from support.scene_files import ascend, kernel_table, nsys


@pytest.fixture
def calibrate(tmp_path):
    def calibrate(gpu, npu):
        """Each side is a function, or one for each rank, that runs inside the module Model/Part."""

        def scene(part):
            def forward(scene):
                with scene.module("Model"):
                    scene.leaf("Linear", 1000)
                    with scene.module("Part"):
                        part(scene)

            return repeated(forward, 4)

        gpu, npu = ([*map(scene, side if isinstance(side, list) else [side])] for side in (gpu, npu))
        return msprof_cli.calibrate(nsys(tmp_path / "gpu", *gpu), ascend(tmp_path / "npu", *npu), jobs=1)

    return calibrate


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
def test_a_planted_fault_is_the_only_finding_at_its_cost(calibrate, kind, gpu, npu, cost_us):
    (finding,) = calibrate(gpu, npu).findings
    assert (finding.kind, finding.path, finding.cost_ns) == (kind, "Model/Part", cost_us * 1000)
    assert [place.figures["ns"] for place in finding.evidence] == [cost_us * 1000]
    assert finding.advice


def test_the_table_words_the_findings_in_their_order(calibrate):
    def npu(scene):
        scene.op("aten::to", "Cast", 90)
        scene.op("aten::rms_norm", "Mul", 50, times=6)

    result = calibrate(op("aten::rms_norm", "rms_norm", 20), npu)
    assert [finding.kind for finding in result.findings] == ["split_op", "cast"]
    assert result.tables["findings"][["message", "evidence"]].to_numpy().tolist() == [
        ["One op became many kernels", ["Part: aten::rms_norm is 6 kernels, against 1, +280 us"]],
        ["Type casts (Cast)", ["Part: Cast, +90.0 us"]],
    ]


def test_a_finding_under_one_percent_of_the_step_is_left_out(calibrate):
    assert calibrate(op("aten::add", "add_kernel", 5), op("aten::add", "Cast", 9)).findings == []


def test_communication_that_is_no_longer_overlapped(calibrate):
    def overlapped(scene):
        scene.op("c10d::allreduce_", "ncclDevKernel_AllReduce", 300, kind="comm", at=scene.now + 100_000)

    (finding,) = calibrate(overlapped, op("c10d::allreduce_", "hcom_allReduce_", 300, kind="comm")).findings
    assert (finding.kind, finding.cost_ns, finding.figures) == ("lost_overlap", 300_000, {"before": 1, "after": 0})


def test_a_slow_rank_is_named_and_its_peers_waiting_is_not_blamed_on_communication(calibrate):
    def rank(collective, compute_us, waits_us):
        def part(scene):
            scene.op("aten::mm", "gemm", compute_us)
            scene.op("c10d::allreduce_", collective, 50 + waits_us, kind="comm")

        return part

    npu = [rank("hcom_allReduce_", 600, 0) if n == 2 else rank("hcom_allReduce_", 100, 500) for n in range(4)]
    (finding,) = calibrate([rank("ncclDevKernel_AllReduce", 100, 0)] * 4, npu).findings
    assert (finding.kind, finding.ranks, finding.cost_ns) == ("slow_rank", [2], 500_000)
    evidence = {sentence.name: sentence.figures for sentence in finding.evidence}
    assert evidence["slow_rank.compute_ns"] == pytest.approx({"ns": 1_600_000, "usual_ns": 1_100_000})
    assert evidence["slow_rank.peer_wait_ns"] == pytest.approx({"ns": 0, "usual_ns": 500_000})


def test_a_kernel_table_is_not_taken_for_a_run_that_never_waits_or_copies(tmp_path):
    def forward(scene):
        scene.wait(500)
        scene.op("aten::mm", "MatMulV2", 10)
        scene.launch("Memcpy", 4, kind="copy")

    scene = repeated(forward)
    shown = run("calibrate", "--baseline", kernel_table(tmp_path / "table", scene), ascend(tmp_path / "whole", scene))
    assert "host b" not in shown.stdout.lower()
    assert "lists no copies: their time shows as idle. The candidate has 4.00 us" in shown.stderr
