"""What a capture records stands: phases, the program's own ranges, scope names, and the ops of collectives."""

import gzip
import json
from bisect import bisect_right
from collections import Counter, defaultdict

import pytest

import msprof_cli
from support import public, report, run
from support.scene import AUTOGRAD, US, Scene
from support.scene_files import kineto

GEMM, NORM, GELU = "nvjet_tst_64", "rms_norm_kernel", "gelu_kernel"
LAYER = [NORM, GEMM, "flash_fwd_kernel", GEMM, NORM, GEMM, GELU, GEMM]


def self_us(result, figure="self_ns"):
    return {(row["path"], row["phase"]): row[figure] / US for row in result["tables"]["modules"] if row[figure]}


def kernels_launched_in(name, is_wanted):
    """The kernels whose launch lies in a range with a wanted name, by a plain search of the raw file."""
    events = json.loads(gzip.decompress(public(name).read_bytes()))["traceEvents"]
    spans = defaultdict(list)
    for event in events:
        if event.get("cat") in ("cpu_op", "user_annotation") and is_wanted(event["name"]):
            spans[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    launches = {e["args"]["correlation"]: e for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver")}

    def is_inside(launch):
        ordered = spans[launch["tid"]]
        return any(launch["ts"] < end for _, end in ordered[: bisect_right(ordered, (launch["ts"], float("inf")))])

    for ordered in spans.values():
        ordered.sort()
    kernels = [e for e in events if e.get("cat") == "kernel" and e["args"]["correlation"] in launches]
    return [kernel for kernel in kernels if is_inside(launches[kernel["args"]["correlation"]])]


@pytest.mark.parametrize("structure", ["marks", "inferred"])
def test_backward_is_what_autograd_launched(structure):
    rows = report("modules", public("models/megatron_tp2"), "--structure", structure)["tables"]["modules"]
    for rank in (0, 1):
        in_nodes = kernels_launched_in(f"models/megatron_tp2/rank{rank}.json.gz", lambda name: "evaluate_func" in name)
        backward = [row for row in rows if (row["rank"], row["phase"]) == (rank, "backward")]
        found_ns = sum(row["compute_ns"] + row["comm_ns"] for row in backward)
        assert found_ns == pytest.approx(sum(kernel["dur"] for kernel in in_nodes) * US)


def test_tensor_parallel_all_reduces_are_not_gradient_communication():
    details = report("modules", public("models/megatron_tp2"), "--structure", "marks")["tables"]["details"]
    assert {row["purpose"] for row in details if row["kind"] == "comm"} == {"other communication"}


def test_a_programs_own_ranges_are_its_modules():
    result = report("modules", path := public("models/recommender.json.gz"))
    assert result["summary"]["module_share"] > 0.99
    assert not any("capture again" in warning.lower() for warning in result["warnings"])
    assert "own ranges" in run("modules", path).stdout
    expected = kernels_launched_in("models/recommender.json.gz", lambda name: name == "## forward:over_arch ##")
    found_us = self_us(result, "compute_ns")["forward/forward:over_arch", "forward"]
    assert found_us == pytest.approx(sum(kernel["dur"] for kernel in expected))
    assert not any(row["recomputed_ns"] for row in result["tables"]["modules"])

    exchanges = kernels_launched_in("models/recommender.json.gz", lambda name: name == "nccl:all_to_all")
    calls = Counter()
    for row in result["tables"]["details"]:
        calls[row["collective"]] += row["calls"]
    assert calls["all_to_all"] == len(exchanges) > 0
    assert "send_recv" not in calls


def with_ranges(path, **kernels_by_label):
    scene = Scene()
    for step in range(3):
        with scene.step(step):
            for label, kernels in kernels_by_label.items():
                with scene.range("op", label):
                    for kernel in kernels:
                        scene.op("aten::mm", kernel, 10)
            scene.op("aten::mm", GEMM, 1)
    return kineto(path, scene)


@pytest.mark.parametrize(
    ("ranges", "paths"),
    [
        ({"user": [GEMM], "item": [GEMM]}, {"user", "item"}),
        ({"inference": [GEMM] * 30, "logging": [GEMM]}, set()),
        ({"user": [GEMM], "aten::linear": [GEMM] * 9, "item": [GEMM]}, set()),
        ({"Optimizer.step#Adam.step": [GEMM], "DistributedDataParallel.forward": [GEMM]}, set()),
    ],
    ids=["they tile", "one holds all", "they leave most out", "they are PyTorch's"],
)
def test_ranges_are_modules_only_if_they_divide_the_work(tmp_path, ranges, paths):
    assert {path for path, _ in self_us(report("modules", with_ranges(tmp_path / "a", **ranges)))} == {
        *paths,
        "(no module)",
    }


def test_layers_tell_more_than_a_programs_own_ranges(tmp_path):
    path = with_ranges(tmp_path / "a", encode=LAYER * 3, decode=LAYER * 3)
    assert report("modules", path)["summary"]["structure"] == "inferred"
    assert ("encode", "forward") in self_us(report("modules", path, "--structure", "marks"))


def test_a_label_gives_the_module_and_the_phase(tmp_path):
    labels = {
        "attn(F)": [GEMM],
        "mlp(B)": [GEMM] * 2,
        "mlp(W)": [GEMM] * 3,
        "mlp(F)": [GEMM] * 4,
        "attn(B)": [GEMM] * 5,
    }
    result = report("modules", with_ranges(tmp_path / "a", **labels))
    assert self_us(result) == {
        ("attn", "forward"): 30,
        ("mlp", "forward"): 120,
        ("attn", "backward"): 150,
        ("mlp", "backward"): 150,
        ("(no module)", "forward"): 3,
    }
    assert {row["calls"] for row in result["tables"]["modules"] if row["path"] == "mlp"} == {3}


def test_mindspores_scope_names_give_the_module_and_the_phase(tmp_path):
    block = "Default/net-Net/blocks-CellList/{}-Block"
    kernels = [(f"{block.format(n)}/fc-Dense/MatMul-op{n}", "MatMul", 10) for n in range(3)]
    kernels += [(f"{block.format(2)}/Mul-op7Default/net-Net/Add-op8", "Mul", 2)]
    kernels += [(f"recompute_{block.format(2)}/fc-Dense/MatMul-op9", "MatMul", 10)]
    kernels += [(f"Gradients/{block.format(n)}/fc-Dense/gradMatMul/MatMul-op1{n}", "MatMul", 20) for n in range(3)]
    kernels += [("Default/optimizer-Adam/Adam-op20", "Adam", 5), ("Default/Cast-op21", "Cast", 1)]
    lines = [f"1,{name},{kind},AI_CORE,{1000 + 30 * n},{us}" for n, (name, kind, us) in enumerate(kernels)]
    header = "Step Id,Name,Type,Accelerator Core,Start Time(us),Duration(us)"
    (path := tmp_path / "kernel_details.csv").write_text("\n".join([header, *lines]))
    result = report("modules", path)
    assert self_us(result) == {
        ("Net/Block/Dense", "forward"): 30,
        ("Net/Block", "forward"): 2,
        ("Net/Block/Dense", "backward"): 70,
        ("Adam", "forward"): 5,
        ("(no module)", "forward"): 1,
    }
    assert self_us(result, "recomputed_ns") == {("Net/Block/Dense", "backward"): 10}
    assert {row["calls"] for row in result["tables"]["modules"] if row["path"] == "Net/Block"} == {3}
    assert self_us(report("modules", path, "--instances"))["Net/Block#2/Dense", "backward"] == 30


@pytest.mark.parametrize(
    ("kernel", "label", "collective", "purpose"),
    [
        ("ncclDevKernel_Generic(ncclDevComm*)", "nccl:all_reduce", "all_reduce", "gradient communication"),
        ("ncclDevKernel_SendRecv(ncclDevComm*)", "c10d::alltoall_base_", "all_to_all", "other communication"),
        ("ncclDevKernel_SendRecv(ncclDevComm*)", "nccl:coalesced", "send_recv", "other communication"),
    ],
)
def test_a_collective_is_named_by_its_op(tmp_path, kernel, label, collective, purpose):
    for rank in range(2):
        scene = Scene()
        with scene.step(0):
            scene.op("aten::linear", GEMM, 10, backward=20)
            scene.run_backward()
            with scene.on(AUTOGRAD), scene.range("node", "torch::autograd::AccumulateGrad"):
                scene.op(label, kernel, 500, kind="comm")
        kineto(tmp_path / f"rank{rank}", scene, rank)
    details = report("modules", tmp_path)["tables"]["details"]
    assert {(row["collective"], row["purpose"]) for row in details if row["kind"] == "comm"} == {(collective, purpose)}
    assert collective in run("advise", tmp_path).stdout
    assert set(msprof_cli.match(tmp_path).tables["calls"]["api"]) == {collective}


def test_a_recomputed_call_with_no_link_is_in_the_module_of_its_name(tmp_path):
    scene = Scene()
    with scene.step(0):
        with scene.module("Model"), scene.module("Block"):
            scene.leaf("Linear", 10)
        with scene.on(AUTOGRAD), scene.range("node", "CheckpointFunctionBackward"), scene.module("Block"):
            scene.leaf("Linear", 11)
    result = report("modules", kineto(tmp_path / "a", scene), "--structure", "marks")
    assert self_us(result) == {("Model/Block/Linear", "forward"): 10, ("Model/Block/Linear", "backward"): 11}
    assert self_us(result, "recomputed_ns") == {("Model/Block/Linear", "backward"): 11}


def test_work_on_a_stream_that_only_moves_data_is_in_no_layer(tmp_path):
    scene = Scene()
    for kernel in LAYER * 4:
        if kernel == NORM:
            scene.launch("Memcpy DtoD (Device -> Device)", 2, kind="copy")
            scene.launch("Memcpy HtoD (Pinned -> Device)", 300, kind="copy")
            scene.launch("split_with_sizes_copy_out_kernel", 50)
        scene.launch(kernel, 10)
    trace = json.loads((path := kineto(tmp_path / "a", scene)).read_text())
    for event in trace["traceEvents"]:
        event["args"]["stream"] = 20 if "HtoD" in event["name"] or "split_with" in event["name"] else 7
    path.write_text(json.dumps(trace))
    found = self_us(report("modules", path))
    assert found["Layer/Norm", "forward"] == 8 * 10 + 7 * 2
    assert found["(no module)", "forward"] == 8 * 350 + 2


def test_a_step_with_no_marks_ends_at_the_optimizer():
    result = report("modules", public("cases/accumulation_unmarked/trace.json"))
    assert result["tables"]["ranks"][0]["steps"] == 5
    # Two microbatches, each with an upload and six matmuls, and then the update.
    assert result["summary"]["device_ns"] == (2 * (300 + 6 * 150) + 100) * US


@pytest.mark.parametrize(
    ("calls", "steps"),
    [("bbu" * 3, [2] * 3), ("bu" + "bbbu" * 2 + "b", [3] * 2), ("bbb", [1] * 3), ("bbuff", [2, 1, 1])],
)
def test_only_whole_accumulations_are_steps(tmp_path, calls, steps):
    """A call of the model has a backward pass, or is forward only, and some are followed by an update."""
    scene = Scene()
    for call in calls:
        if call == "u":
            scene.op("Optimizer.step#SGD.step", "multi_tensor_apply_kernel", 1)
            continue
        with scene.module("Model"):
            scene.leaf("Linear", 10, backward=20 if call == "b" else None)
        scene.run_backward()
    rows = report("modules", kineto(tmp_path / "a", scene))["tables"]["module_steps"]
    assert [row["calls"] for row in rows if (row["path"], row["phase"]) == ("Model", "forward")] == [steps]


def test_work_in_no_module_is_not_set_against_a_side_that_has_it_in_modules(tmp_path):
    trace = json.loads(gzip.decompress((path := public("models/recommender.json.gz")).read_bytes()))
    trace["traceEvents"] = [event for event in trace["traceEvents"] if not event.get("name", "").startswith("##")]
    (plain := tmp_path / "plain.json").write_text(json.dumps(trace))
    result = report("calibrate", "--baseline", plain, path, "--structure", "marks")
    assert result["summary"]["diff_ns"] == pytest.approx(0, abs=1)
    assert result["summary"]["efficiency_ns"] == result["summary"]["work_ns"] == 0
