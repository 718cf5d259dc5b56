"""Things that people have reported going wrong with tools of this kind. Each test is named for its cause."""

import pytest

from support import report, run
from support.scene import AUTOGRAD, US, Scene, flat, repeated
from support.scene_files import WRITERS, altered, ascend, kineto, nsys, self_times


def test_idle_time_between_small_kernels_is_charged_to_the_module_that_launches_next(tmp_path):
    def decode(dispatch_us):
        def forward(scene):
            scene.leaf("Norm", 2)
            with scene.module("Attention"):
                scene.wait(dispatch_us)
                scene.op("aten::mm", "gemm", 2)

        return repeated(forward)

    found = report("calibrate", "--baseline", nsys(tmp_path / "a", decode(0)), ascend(tmp_path / "b", decode(591)))
    assert (found["summary"]["ratio"], found["summary"]["wall_diff_ns"]) == (1, 591 * US)
    (finding,) = found["tables"]["findings"]
    assert (finding["kind"], finding["path"], finding["cost_ns"]) == ("host_bound", "Attention", 591 * US)


def test_a_gap_after_work_that_was_launched_in_time_is_not_host_bound(tmp_path):
    scene = Scene()
    with scene.step(0):
        first = scene.launch("gemm", 100)
        scene.launch("gemm", 10, at=first.end + 40 * US)
    (step,) = report("modules", nsys(tmp_path / "a", scene))["tables"]["timeline"]
    before_first_ns = first.start - scene.ranges[0].start
    assert (step["idle_ns"], step["host_bound_ns"]) == (before_first_ns + 40 * US, before_first_ns)


def test_several_causes_at_once_are_ranked_and_add_up(tmp_path):
    def model(collective, compute, comm, copy):
        def forward(scene):
            scene.op("aten::mm", "gemm", compute)
            scene.op("c10d::allreduce_", collective, comm, kind="comm")
            scene.launch("Memcpy", copy, kind="copy")

        return repeated(forward)

    paths = (
        nsys(tmp_path / "a", model("ncclAllReduce", 100, 20, 9)),
        ascend(tmp_path / "b", model("hcom_allReduce_", 130, 90, 19)),
    )
    found = report("calibrate", "--baseline", *paths)
    causes = [(row["cause"], row["diff_ns"] / US) for row in found["tables"]["causes"]]
    assert causes == [("exposed communication", 70), ("compute", 30), ("exposed copies", 10), ("idle", 0)]
    assert found["summary"]["wall_diff_ns"] == 110 * US


def test_unlike_module_trees_fall_back_to_kernel_categories(tmp_path):
    gpu = repeated(lambda scene: scene.leaf("Sampler", 10, "flash_fwd_kernel"))
    npu = repeated(lambda scene: scene.leaf("Embedding", 40, "FusedInferAttentionScore"))
    command = "calibrate", "--baseline", nsys(tmp_path / "a", gpu), ascend(tmp_path / "b", npu)
    inside = run(*command).stdout.partition("Inside attention")[2]
    assert "1x flash_fwd_kernel 10.0 us 1x FusedInferAttentionScore 40.0 us" in " ".join(inside.split())
    found = report(*command)
    assert found["summary"]["matched_share"] == 0
    assert [(row["category"], row["ratio"]) for row in found["tables"]["categories"]] == [("attention", 4)]


@pytest.mark.parametrize("write", WRITERS)
def test_a_blocking_copy_is_not_blamed_for_the_work_before_it(write, tmp_path):
    scene = Scene()
    with scene.step(0):
        scene.leaf("Heavy", 1000)
        with scene.module("ToCpu"):
            scene.launch("Memcpy", 5, kind="copy")
            scene.synchronise()
    found = report("modules", write(tmp_path / "a", scene))
    assert self_times(found) == {("forward", "Heavy"): 1000 * US, ("forward", "ToCpu"): 5 * US}
    ((start, end, _),) = scene.syncs
    assert [(row["path"], row["total_ns"]) for row in found["tables"]["syncs"]] == [("ToCpu", end - start)]


@pytest.mark.parametrize("write", [nsys, kineto])
def test_one_graph_launch_owns_many_kernels(write, tmp_path):
    def replay(scene):
        first = scene.launch("nvjet_tst_64", 30, graph=True)
        for _ in range(4):
            scene.launch("flash_fwd_kernel", 5, graph=True).correlation = first.correlation

    found = report("modules", write(tmp_path / "a", repeated(replay)))
    categories = {row["category"]: (row["calls"], row["total_ns"] / US) for row in found["tables"]["categories"]}
    assert categories == {"matmul": (3, 90), "attention": (12, 60)}
    assert any("Graph replays take 100.0%" in text and "capture" in text for text in found["warnings"])


def test_module_labels_that_are_stringified_dicts(tmp_path):
    scene = Scene()
    with scene.step(0), scene.module("model", "{'Module': 'model', 'Inputs': [[8]]}"):
        for layer in range(2):
            with scene.module("layers.mlp", f"{{'Module': 'model.layers.{layer}.mlp', 'Inputs': [[8, 64]]}}"):
                scene.launch("gemm", 5)
    assert self_times(report("modules", nsys(tmp_path / "a", scene))) == {("forward", "model/layers.mlp"): 10 * US}


def test_start_end_ranges_are_read_and_those_that_cross_are_counted(tmp_path):
    scene = Scene()
    with scene.step(0):
        with scene.module("First") as first:
            scene.launch("gemm", 5)
        with scene.module("Second") as second:
            scene.launch("gemm", 7)
    first.end = second.start + 1
    found = report("modules", nsys(tmp_path / "a", scene, range_type=60))
    assert self_times(found) == scene.truth
    assert found["warnings"] == ["Module ranges that overlap without nesting, where the later one owns the work: 1."]


def test_an_export_with_no_nvtx_table_still_gives_its_kernels(tmp_path):
    found = report("modules", altered(nsys(tmp_path / "a", flat(A=10)), "DROP TABLE NVTX_EVENTS"))
    assert [(row["name"], row["calls"], row["total_ns"]) for row in found["tables"]["kernels"]] == [("gemm", 3, 30_000)]


@pytest.mark.parametrize("write", WRITERS)
def test_autograd_launches_from_another_thread(write, tmp_path):
    scene = repeated(lambda scene: scene.leaf("Linear", 10, backward=25), steps=2)
    assert {work.thread for work in scene.work[1::2]} == {AUTOGRAD}
    found = report("modules", write(tmp_path / "a", scene))
    assert self_times(found) == {("forward", "Linear"): 20 * US, ("backward", "Linear"): 50 * US}


def test_backward_kernels_that_run_after_their_steps_marker_stay_in_their_step(tmp_path):
    scene = Scene()
    for number in (1, 2):
        with scene.step(number):
            scene.leaf("Linear", 1000, backward=2000 * number)
            scene.run_backward()
    steps = report("modules", kineto(tmp_path / "a", scene))["tables"]["timeline"]
    assert [(row["step"], row["compute_ns"] / US) for row in steps] == [(1, 3000), (2, 5000)]


def test_no_step_is_dropped_unannounced(tmp_path):
    scene = flat(A=10)
    with scene.step(3):
        pass
    path = nsys(tmp_path / "a", scene)
    assert report("modules", path)["tables"]["ranks"][0]["steps_used"] == [0, 1, 2]
    shown = " ".join(run("modules", path, "--steps", "1-3").stdout.split())
    assert "steps 1-2; dropped 0 (not chosen); dropped 3 (no device work)" in shown


def test_a_kernel_stamped_before_its_launch_keeps_its_module(tmp_path):
    scene = Scene()
    with scene.step(0), scene.module("Reducer"):
        scene.launch("ncclDevKernel_AllReduce", 5, kind="comm", at=scene.now - 50 * US)
    assert self_times(report("modules", kineto(tmp_path / "a", scene))) == {("forward", "Reducer"): 5 * US}


def test_eight_processes_in_one_file_are_ranks_not_steps(tmp_path):
    path = nsys(tmp_path / "a", *(flat(steps=2, **{f"Stage{'ABCDEFGH'[n]}": n + 1}) for n in range(8)))
    found = report("modules", path)
    for rank in range(8):
        assert self_times(found, rank) == {("forward", f"Model/Stage{'ABCDEFGH'[rank]}"): 2 * (rank + 1) * US}
    assert "7 = pid 507 on device 7" in " ".join(run("modules", path).stdout.split())


def test_traces_with_no_rank_field(tmp_path):
    paths = [kineto(tmp_path / f"worker{number}", flat(A=number)) for number in (10, 2)]
    assert [row["rank"] for row in report("modules", paths[0])["tables"]["ranks"]] == [0]
    found = report("modules", tmp_path)
    assert [(row["rank"], row["compute_ns"]) for row in found["tables"]["ranks"]] == [(0, 6 * US), (1, 30 * US)]
    assert "order of their names" in found["warnings"][0]


def test_a_raw_ascend_folder_gets_the_call_that_parses_it(tmp_path):
    for name in ("FRAMEWORK/torch.op_range", "PROF_000001_x/device_0/data/stars.slice_0"):
        (path := tmp_path / "node_ascend_pt" / name).parent.mkdir(parents=True)
        path.write_bytes(b"\1\2")
    assert f"analyse('{tmp_path}/node_ascend_pt', export_type='db')" in run("modules", tmp_path, status=3).stderr


def test_kernels_with_no_launch_link_stay_in_the_totals(tmp_path):
    scene = Scene()
    with scene.step(0), scene.module("Model"):
        scene.launch("MatMulV2", 1, linked=False)
        scene.op("aten::mm", "MatMulV2", 3)
    found = report("modules", ascend(tmp_path, scene))
    assert self_times(found) == {("forward", "(no module)"): 1 * US, ("forward", "Model"): 3 * US}
    assert found["warnings"][0].startswith("25.0% of the device time has no launch record")


def test_bad_bytes_in_a_name_are_replaced_and_a_bare_quote_gives_its_offset(tmp_path):
    path = kineto(tmp_path / "a", flat(Name=10))
    text = path.read_bytes()
    path.write_bytes(text.replace(b"Name", b"Na\xffme"))
    assert self_times(report("modules", path)) == {("forward", "Model/Na\ufffdme"): 30 * US}
    path.write_bytes(text.replace(b"Name", b'Na"me'))
    assert f"byte {text.index(b'Name') + 3}" in run("modules", path, status=3).stderr


def test_an_empty_capture_does_not_pass_the_gate_as_a_gain(tmp_path):
    empty = altered(nsys(tmp_path / "b", flat(A=10)), "DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL")
    shown = run("calibrate", "--baseline", nsys(tmp_path / "a", flat(A=10)), empty, "--max-ratio", 2, status=3)
    assert "no device work" in shown.stderr


def test_a_lost_rank_is_no_gain_and_a_file_does_not_regress_against_itself(tmp_path):
    both, one = nsys(tmp_path / "a", flat(A=10), flat(A=30)), nsys(tmp_path / "b", flat(A=10))
    assert "lacks rank 1" in run("calibrate", "--baseline", both, one, "--max-ratio", 2, status=3).stderr
    assert "PASS" in run("calibrate", "--baseline", both, both, "--max-ratio", 1).stdout
