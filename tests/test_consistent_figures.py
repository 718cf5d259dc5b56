"""No figure contradicts the ones beside it: a part fits its whole, and waiting is not called communication."""

import re

import pytest

import msprof_cli
from support import public, report, run
from support.scene import repeated
from support.scene_files import kineto

UNITS = {"ns": 1, "us": 1e3, "ms": 1e6, "s": 1e9}


def shown(*arguments):
    return " ".join(run(*arguments).stdout.split())


def written(path, forward):
    return kineto(path, repeated(forward, 4))


@pytest.mark.parametrize("model", ["bert", "qwen"])
def test_no_more_is_won_back_than_was_lost(model):
    sides = "--baseline", public(f"kineto/{model}_h100.json.gz"), public(f"kineto/{model}_mi300.json.gz")
    lost_ns = max(report("calibrate", *sides)["summary"]["diff_ns"], 0)
    claim = re.search(r"([\d.]+) (\w+) (of it )?could be won back", shown("calibrate", *sides))
    # On both, the MI300X loses more in efficiency than the whole difference, and on qwen it is faster even so.
    assert (float(claim[1]) * UNITS[claim[2]] if claim else 0) == pytest.approx(lost_ns, rel=0.005)


def test_a_slow_shape_on_a_faster_chip_says_what_its_cost_is_measured_from():
    result = msprof_cli.calibrate(public("kineto/bert_h100.json.gz"), public("kineto/bert_mi300.json.gz"))
    finding = next(finding for finding in result.findings if finding.kind == "slow_shape")
    times, expected = (sentence.figures for sentence in finding.evidence[:2])
    assert times["after"] - expected["ns"] == pytest.approx(finding.cost_ns)


def test_a_module_is_not_more_than_the_difference_between_stages():
    assert report("modules", public("ascend/qwen3_tables"))["summary"]["imbalance"] == (
        "Stage 1 computes for 400 ms a step, and stage 0 for 231 ms. Head accounts for all of the difference."
    )


def test_the_sentence_on_stages_has_the_figures_of_their_table():
    text = shown("modules", public("pipelines/uneven_stages"))
    stages = re.search(r"Stage (\d) computes for (.+?) a step, and stage (\d) for ([\d.]+ \w+)", text).groups()
    for stage, compute in (stages[:2], stages[2:]):
        assert re.search(rf" {stage} \d-\d [\d.]+ s {compute} ", text)


def test_places_that_grew_by_more_than_the_cost_are_set_against_the_rest(tmp_path):
    def side(name, first_us, second_us):
        def forward(scene):
            scene.leaf("First", first_us, "Cast", "aten::to")
            scene.leaf("Second", second_us, "Cast", "aten::to")

        return written(tmp_path / name, forward)

    result = msprof_cli.calibrate(side("a.json", 100, 400), side("b.json", 600, 200))
    finding = next(finding for finding in result.findings if finding.kind == "cast")
    assert finding.cost_ns == pytest.approx(300_000)
    assert [sentence.figures["ns"] for sentence in finding.evidence] == pytest.approx([500_000, -200_000])


def test_kernels_that_overlap_cost_no_more_than_the_step(tmp_path):
    def forward(scene):
        first = scene.launch("Cast", 1000)
        scene.launch("Cast", 1000, at=first.start)
        scene.synchronise()

    (finding, *_) = report("advise", written(tmp_path / "trace.json", forward))["tables"]["findings"]
    assert (finding["kind"], finding["cost_ns"]) == ("cast", pytest.approx(1_000_000))


def test_an_op_that_spans_two_modules_is_not_split():
    folder = public("cases/split_op_inf")
    result = msprof_cli.calibrate(folder / "baseline.json", folder / "candidate.json")
    assert [(finding.kind, finding.cost_ns) for finding in result.findings] == [("slower", 200_000)]


def test_compute_by_rank_is_of_the_chosen_steps(tmp_path):
    for rank, us in enumerate((100, 200)):
        scene = repeated(lambda scene, us=us: scene.leaf("Linear", us), 4)
        scene.wait(5000)
        scene.leaf("Linear", 9000)
        kineto(tmp_path / f"rank{rank}.json", scene, rank)
    assert "Compute by rank 100 us to 200 us" in shown("modules", tmp_path, "--steps", "1-2")


def test_a_module_s_efficiency_says_how_much_of_it_is_known(tmp_path):
    def forward(scene):
        for name, unknown_us in (("Mostly", 100), ("Hardly", 2700)):
            with scene.module(name):
                scene.op("aten::mm", "gemm_bf16", 300, dims=[[1000, 1000], [1000, 1500]])
                scene.op("custom::op", "custom_kernel", unknown_us)

    text = shown("modules", written(tmp_path / "trace.json", forward))
    table = text.partition("Efficiency by module")[2]
    # The matmul has 3 GFLOP, and so runs at 10 TFLOP/s.
    assert "Mostly 400 us 75.0% 10 " in table
    assert "Hardly 3.00 ms 10.0% - " in table


def late_rank(folder, late_us):
    """Rank 0 waits for rank 1 in an all-reduce that takes 50 us."""
    folder.mkdir()
    for rank in (0, 1):

        def forward(scene, rank=rank):
            scene.leaf("Linear", 100 + late_us * rank)
            scene.op("c10d::allreduce_", "ncclDevKernel_AllReduce", 50 + late_us * (1 - rank), kind="comm")

        kineto(folder / f"rank{rank}.json", repeated(forward, 4), rank)
    return folder


def test_modules_tells_waiting_from_communication(tmp_path):
    folder = late_rank(tmp_path / "job", 400)
    rows = report("modules", folder)["tables"]["no_module"]
    assert {(row["rank"], row["purpose"]): row["total_ns"] / 4000 for row in rows} == {
        (0, "waiting for peers"): 400,
        (0, "other communication"): 50,
        (1, "other communication"): 50,
    }
    text = shown("modules", folder)
    assert "exposed communication 250 us (of which waiting for peers 200 us)" in text
    assert "In no module waiting for peers 200 us, other communication 50.0 us" in text


def test_calibrate_tells_waiting_from_communication(tmp_path):
    sides = late_rank(tmp_path / "a", 100), late_rank(tmp_path / "b", 400)
    rows = report("calibrate", "--baseline", *sides)["tables"]["no_module"]
    assert {row["purpose"]: row["diff_ns"] for row in rows} == {"waiting for peers": 150_000, "other communication": 0}


def test_waiting_that_only_one_side_records_is_not_shown_as_a_change():
    sides = "--baseline", public("ascend/alexnet_db_level0"), public("ascend/alexnet_db_level1")
    tables = report("calibrate", *sides)["tables"]
    (row,) = [row for row in tables["no_module"] if re.search("communication|waiting", row["purpose"])]
    by_rank = [row["diff_ns"] for row in tables["categories"] if row["category"] == "communication"]
    assert (row["purpose"], row["diff_ns"]) == ("communication and waiting", pytest.approx(sum(by_rank) / 2))
    assert "waiting for peers" not in shown("calibrate", *sides)
