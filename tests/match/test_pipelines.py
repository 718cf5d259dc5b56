"""Stages of a pipeline, in every command; and late ranks in jobs with all three kinds of parallelism."""

import csv

import pytest

from support import public, report, run
from support.scene import repeated
from support.scene_files import altered, ascend

JOB = "--model tiny --mode training --microbatches 2 --steps 4"


def simulated(folder, options, chip="910B3"):
    run("simulate", "model", "--chip", chip, *JOB.split(), *options.split(), "-o", folder)
    return folder


def named(result):
    return [(row["kind"], row["ranks"]) for row in result["tables"]["findings"]]


def stages(result):
    return {row["stage"]: row["ranks"] for row in result["tables"]["stages"]}


def test_a_real_pipeline_is_two_stages_with_no_slow_rank():
    job = public("ascend/qwen3_tables")
    matched, tables = report("match", job), report("modules", job)
    assert (stages(matched), stages(tables), named(matched)) == ({0: [0, 1], 1: [2, 3]}, {0: [0], 1: [2]}, [])
    for row in tables["tables"]["stages"]:
        (path,) = job.glob(f"rank_{row['ranks'][0]}_*/*/step_trace_time.csv")
        (stated,) = csv.DictReader(path.read_text().splitlines())
        assert row["compute_ns"] == pytest.approx(float(stated["Computing"]) * 1000, rel=1e-3)
    assert "Head accounts for" in matched["summary"]["imbalance"]
    assert "Head accounts for" in tables["summary"]["imbalance"]


def test_stages_follow_from_the_calls_and_pair_with_their_like(tmp_path):
    gpu, npu = simulated(tmp_path / "gpu", "--tp 1 --pp 2", "A100"), simulated(tmp_path / "npu", "--tp 1 --dp 2 --pp 2")
    assert stages(report("modules", gpu)) == {0: [0], 1: [1]}
    result = report("calibrate", "--baseline", gpu, npu)
    assert "candidate 1 against baseline 0; candidate 2-3 against baseline 1" in " ".join(result["warnings"])
    assert "slow_rank" not in dict(named(result))


def test_a_late_stage_is_named(tmp_path):
    healthy, late = (
        simulated(tmp_path / name, f"--tp 1 --pp 2 {fault}") for name, fault in (("a", ""), ("b", "--late-rank 1"))
    )
    assert named(report("match", healthy)) == []
    # Here the first stage finishes early, and idles until the step ends.
    assert named(report("match", simulated(tmp_path / "c", "--tp 1 --pp 2 --mode inference"))) == []
    assert named(report("match", late)) == [("late_rank", [1])]
    assert ("slow_stage", [1]) in named(report("calibrate", "--baseline", healthy, late))


@pytest.mark.slow
def test_a_late_rank_is_named_from_all_ranks_and_from_a_quarter(tmp_path):
    folder = simulated(tmp_path, "--tp 4 --dp 2 --pp 2 --late-rank 2")
    for ranks in ("all", "0,5,10,15"):
        first = report("match", folder, "--ranks", ranks)["tables"]["findings"][0]
        assert (first["ranks"], first["certain"]) == ([2], True)
    # These see only the late rank's peers come late.
    assert not any(row["certain"] for row in report("match", folder, "--ranks", "4-7")["tables"]["findings"])


def test_a_delay_that_reaches_the_others_only_through_the_next_stage_is_traced_back(tmp_path):
    result = report("match", simulated(tmp_path, "--tp 1 --dp 2 --pp 2 --late-rank 0"))
    assert named(result) == [("late_rank", [0])]
    assert all(row["transfer_ns"] > 0 for row in result["tables"]["calls"])


@pytest.mark.parametrize(
    ("loader_us", "expert_us", "expected"),
    [(3000, 100, "data loader"), (1, 3100, "is in Experts. Its experts may be given more tokens")],
)
def test_why_a_captured_rank_is_late(tmp_path, loader_us, expert_us, expected):
    def rank(is_late):
        def step(scene):
            with scene.range("op", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"):
                scene.wait(loader_us if is_late else 1)
            scene.leaf("Experts", expert_us if is_late else 100)
            scene.op("c10d::allreduce_", "hcom_allReduce_", 50 if is_late else 3050, kind="comm")

        return repeated(step, 4)

    folder = ascend(tmp_path, *(rank(number == 1) for number in range(3)))
    for file in folder.rglob("*.db"):
        altered(file, "ALTER TABLE COMMUNICATION_OP ADD opId; UPDATE COMMUNICATION_OP SET opId = rowid")
    (found,) = report("match", folder)["tables"]["findings"]
    assert found["ranks"] == [1]
    assert expected in " ".join(found["details"])
