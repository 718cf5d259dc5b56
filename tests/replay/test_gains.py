"""Gains, what-ifs and the critical path of one capture: against real cures, and against steps worked out by hand."""

import json
import random

import pytest

import msprof_cli
from support import SAMPLES, public, report, run
from support.scene import repeated
from support.scene_files import ascend, kineto

US = 1000


def what_if(path, *suppositions):
    summary = msprof_cli.advise(path, what_if=suppositions, jobs=1).summary
    return summary["wall_ns"] - summary["what_if_ns"]


def test_the_gain_of_graph_mode_is_what_the_real_graph_won():
    eager, graphed = (report("advise", public(f"kineto/mlp_{name}_rtx5080.json.gz")) for name in ("eager", "graph"))
    first, *others = eager["tables"]["findings"]
    won_ns = eager["summary"]["wall_ns"] - graphed["summary"]["wall_ns"]
    assert (first["kind"], first["gain_ns"]) == ("launch_bound", pytest.approx(won_ns, rel=0.05))
    # Quicker matmuls win nothing until then, and then they do.
    assert [(row["kind"], row["gain_ns"] < 0.05 * row["cost_ns"]) for row in others] == [("fp32", True)]
    assert "The host is the limit" in others[0]["evidence"][-1]
    assert eager["summary"]["top_gain_ns"] == pytest.approx(won_ns + others[0]["cost_ns"], rel=0.1)


@pytest.mark.parametrize(("name", "gain_ns"), [("timesformer_h100", 76e6), ("ddp_a100", 0)])
def test_halved_device_work_wins_only_where_the_device_is_the_limit(name, gain_ns):
    assert what_if(public(f"kineto/{name}.json.gz"), "device=0.5") == pytest.approx(gain_ns, abs=2e6)


def test_calibrate_puts_kernels_last_in_a_step_that_the_host_limits():
    sides = "--baseline", public("kineto/bert_h100.json.gz"), public("kineto/bert_mi300.json.gz")
    rows = report("calibrate", *sides)["tables"]["findings"]
    assert {row["gain_ns"] for row in rows if row["kind"] == "slow_shape"} == {0}
    assert [row["gain_ns"] for row in rows] == sorted((row["gain_ns"] for row in rows), reverse=True)


def random_program(seed):
    chance = random.Random(seed)
    return [(chance.choice([10, 40, 300]), chance.choice([20, 100, 500]), chance.random() < 0.3) for _ in range(30)]


def scene_of(program, host=1.0, gemm=1.0):
    def step(scene):
        for pause_us, kernel_us, is_gemm in program:
            scene.wait(round(pause_us * host))
            with scene.module("Linear" if is_gemm else "Act"):
                scene.op("aten::op", "gemm_bf16" if is_gemm else "relu", round(kernel_us * (gemm if is_gemm else 1)))
        scene.synchronise()

    return repeated(step)


@pytest.mark.parametrize("write", [kineto, ascend])
@pytest.mark.parametrize("seed", range(4))
def test_a_what_if_is_the_step_of_the_changed_program(tmp_path, write, seed):
    program = random_program(seed)
    measured = write(tmp_path / "measured", scene_of(program))
    for selector, factor in (("category:matmul", 0.5), ("module:linear", 3), ("kernel:GEMM*", 0.1)):
        changed = write(tmp_path / str(factor), scene_of(program, gemm=factor))
        summary = report("advise", measured, "--what-if", f"{selector}={factor}")["summary"]
        assert summary["what_if_ns"] == pytest.approx(report("modules", changed)["summary"]["wall_ns"], rel=0.02)


def test_factors_multiply_and_the_api_takes_them_by_name():
    path = SAMPLES / "demo/npu"
    assert what_if(path, "device=0.5", "device=0.5") == pytest.approx(what_if(path, "device=0.25"))
    summary = msprof_cli.advise(path, what_if={"device": 1}, jobs=1).summary
    assert summary["what_if_ns"] == pytest.approx(summary["wall_ns"])


def test_one_quicker_rank_wins_nothing_and_one_slower_rank_loses():
    path = SAMPLES / "demo/npu"
    compute_ns = report("advise", path)["summary"]["compute_ns"]
    assert what_if(path, "rank:1=0.5") < 0.02 * compute_ns
    assert what_if(path, "rank:1=2") == pytest.approx(-compute_ns, rel=0.02)


@pytest.mark.parametrize(
    ("supposition", "said"),
    [
        ("attention=0.5", "category:NAME"),
        ("device", "SELECTOR=FACTOR"),
        ("device=-1", "0.5 for twice as fast"),
        ("device=nan", "0.5 for twice as fast"),
        ("module:Atention=0.5", "Attention"),
        ("rank:7=2", "selects nothing"),
    ],
)
def test_a_what_if_that_means_nothing_is_refused(supposition, said):
    assert said in " ".join(run("advise", SAMPLES / "demo/npu", "--what-if", supposition, status=2).stderr.split())


def test_a_stored_baseline_cannot_be_replayed(tmp_path):
    run("modules", SAMPLES / "pair/npu", "-o", tmp_path / "stored.json")
    result = report("advise", tmp_path / "stored.json")
    assert (result["summary"]["replayed_ns"], result["tables"]["critical_path"]) == (None, [])
    assert "stored baseline" in run("advise", tmp_path / "stored.json", "--what-if", "host=0", status=3).stderr


def test_the_critical_path_runs_through_the_host_and_then_the_long_kernel(tmp_path):
    def step(scene):
        with scene.module("Hidden"):
            scene.op("aten::relu", "relu", 500)
        scene.wait(3000)
        with scene.module("Last"):
            scene.op("aten::mm", "gemm_bf16", 2000)
        scene.synchronise()

    rows = report("advise", kineto(tmp_path / "trace", repeated(step)))["tables"]["critical_path"]
    assert [(row["path"], row["cause"], row["path_ns"]) for row in rows if row["path_ns"] > 100 * US] == [
        ("Last", "host_work", pytest.approx(3000 * US, rel=0.02)),
        ("Last", "compute", pytest.approx(2000 * US)),
    ]


def test_the_critical_path_crosses_to_the_late_rank_on_the_page_and_in_the_timeline(tmp_path):
    run("simulate", "model", "--chip", "910B2", "--layers", 2, "--tp", 4, "--late-rank", 2, "-o", tmp_path / "job")
    longest = report("advise", tmp_path / "job", "-o", tmp_path / "page.html")["tables"]["critical_path"][0]
    assert (longest["rank"], longest["cause"]) == (2, "host_work")
    assert "The critical path of one typical step" in (tmp_path / "page.html").read_text("utf-8")

    run("timeline", tmp_path / "job", "-o", tmp_path / "timeline.json")
    events = [event for event in json.loads((tmp_path / "timeline.json").read_text())["traceEvents"] if "dur" in event]
    (step,) = (event for event in events if (event["pid"], event["cat"]) == (1, "step"))
    path = [event for event in events if (event["pid"], event["cat"]) == (1, "critical_path")]
    assert sum(event["dur"] for event in path) == pytest.approx(step["dur"])
    assert max(path, key=lambda event: event["dur"])["args"]["rank"] == 2


@pytest.mark.parametrize(
    "name", ["ascend/alexnet_db_level0", "kineto/resnet50_v100_2021.json.gz", "nsys/2021_a.sqlite"]
)
def test_with_all_of_a_real_step_twice_as_slow_it_takes_twice_as_long(name):
    """So the graph's pieces are the whole step, and its edges hold nothing fixed but microseconds."""
    result = msprof_cli.advise(public(name), what_if=["host=2", "device=2"], jobs=1)
    path = result.tables["critical_path"]
    fixed_ns = path["path_ns"][path["cause"].isin(["between_kernels", "unknown", "peer_wait"])].sum()
    assert result.summary["what_if_ns"] == pytest.approx(2 * result.summary["wall_ns"] - fixed_ns, rel=0.02)
