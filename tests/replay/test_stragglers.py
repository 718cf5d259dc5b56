"""Who is slow, and what mending that wins: against the same job without the fault."""

import random
import shlex

import pytest

import msprof_cli
from support import public, report, run
from support.pipeline import write_pipeline

SLOWNESS = ("late_rank", "uneven_stages", "uneven_work")
COMMANDS = ("advise", "match")


def slowness(command, path):
    rows = report(command, path, "--jobs", 1)["tables"]["findings"]
    return [(row["kind"], row["ranks"], row["gain_ns"]) for row in rows if row["kind"] in SLOWNESS]


def near(ns, share=0.1):
    return pytest.approx(ns, rel=share)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("job", "kind", "gain_ns"), [("uneven_stages", "uneven_stages", 0.29e9), ("uneven_lengths", "uneven_work", 2.25e9)]
)
@pytest.mark.sweep(3)
def test_the_published_pipelines_have_no_culprit(command, job, kind, gain_ns):
    assert slowness(command, public(f"pipelines/{job}"))[0] == (kind, [], near(gain_ns))


def test_uneven_work_fails_no_gate():
    result = report("match", public("pipelines/uneven_stages"), "--fail-on-findings")
    assert (result["summary"]["culprits"], result["summary"]["findings"]) == ([], 1)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(("replicas", "slow"), [(2, 3), (1, 2), (3, 0), (1, 0)])
def test_a_slow_worker_costs_far_more_than_its_delay_at_any_call(tmp_path, command, replicas, slow):
    healthy_ns = write_pipeline(tmp_path / "healthy", lambda *_: 3000, replicas=replicas)
    # The ranks' clocks are seconds apart.
    job = {"replicas": replicas, "clock_us": 1_700_000}
    slow_ns = write_pipeline(tmp_path / "slow", lambda rank, *_: 3000 * (2.4 if rank == slow else 1), **job)
    assert slowness(command, tmp_path / "healthy") == []
    assert slowness(command, tmp_path / "slow") == [("late_rank", [slow], near(slow_ns - healthy_ns, 0.02))]


def test_two_slow_workers_hide_each_other_and_win_together(tmp_path):
    healthy_ns = write_pipeline(tmp_path / "healthy", lambda *_: 3000, replicas=4)
    slow_ns = write_pipeline(tmp_path / "slow", lambda rank, *_: 6000 if rank in (4, 5) else 3000, replicas=4)
    result = msprof_cli.match(tmp_path / "slow", jobs=1)
    assert sorted(finding.ranks for finding in result.findings) == [[4], [5]]
    assert max(finding.gain_ns for finding in result.findings) < 0.01 * slow_ns
    assert result.summary["top_gain_ns"] == near(slow_ns - healthy_ns, 0.02)


def test_a_stage_with_more_work_is_no_slow_rank(tmp_path):
    job = {"kernels": ["gemm"]}
    even_ns = write_pipeline(tmp_path / "even", lambda *_: 3500, **job)
    uneven_ns = write_pipeline(tmp_path / "uneven", lambda rank, *_: 5000 if rank >= 6 else 3000, **job)
    assert slowness("match", tmp_path / "uneven") == [("uneven_stages", [], near(uneven_ns - even_ns, 0.02))]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep(4)
def test_lengths_that_vary_by_chance_name_nobody(tmp_path, seed):
    replicas = 2 + seed % 3

    def cost_us(rank, step, microbatch):
        return 3000 * random.Random(f"{seed} {rank % replicas} {step} {microbatch}").lognormvariate(0, 0.5)

    write_pipeline(tmp_path / "job", cost_us, replicas=replicas, stages=2, microbatches=4, steps=4 + seed % 2 * 4)
    assert [kind for kind, *_ in slowness("match", tmp_path / "job")] == ["uneven_work"]


@pytest.mark.parametrize(
    ("layout", "rank"),
    [
        ("--chip 910B2 --tp 2 --pp 2 --dp 2 --microbatches 4 --schedule 1f1b -o", 7),
        ("--chip A100 --tp 1 --pp 4 --microbatches 4 --chrome", 0),
        ("--chip A100 --tp 2 --dp 2 -o", 3),
        ("--chip A100 --tp 1 --pp 4 --microbatches 4 -o", 3),
        ("--chip 910B2 --tp 1 --pp 4 --microbatches 4 -o", 3),
    ],
)
@pytest.mark.sweep(3)
def test_a_simulated_late_rank_wins_what_its_healthy_twin_saves(tmp_path, layout, rank):
    options = "--model", "qwen3-0.6b", "--layers", 4, "--mode", "training", *shlex.split(layout)
    run("simulate", "model", *options, tmp_path / "healthy")
    run("simulate", "model", *options, tmp_path / "late", "--late-rank", f"{rank}=30ms")
    healthy_ns, late_ns = (report("modules", tmp_path / name)["summary"]["wall_ns"] for name in ("healthy", "late"))
    for command in COMMANDS:
        late = [finding for finding in slowness(command, tmp_path / "late") if finding[0] == "late_rank"]
        assert late == [("late_rank", [rank], near(late_ns - healthy_ns))]
    assert not [ranks for _, ranks, _ in slowness("match", tmp_path / "healthy") if ranks]


def test_the_layers_to_move_even_the_stages_out(tmp_path):
    options = "--model qwen3-0.6b --layers 16 --chip 910B2 --tp 1 --pp 2 --microbatches 8 --mode training -o"
    run("simulate", "model", *shlex.split(options), tmp_path / "job")
    (finding,) = msprof_cli.match(tmp_path / "job", jobs=1).findings
    light_ns, heavy_ns = (row["compute_ns"] for row in report("modules", tmp_path / "job")["tables"]["stages"])
    # The first stage is eight layers and an embedding.
    assert finding.figures["layers"] == pytest.approx((heavy_ns - light_ns) / 2 / (light_ns / 8), rel=0.25)


def test_a_host_that_was_inside_ops_is_not_sent_to_its_data_loader():
    said = run("match", public("models/megatron_tp2")).stdout
    assert "data load" not in said and "long after they were launched" in " ".join(said.split())


@pytest.mark.parametrize("output", ["--chip 910B2 -o", "--chip A100 --chrome"])
def test_groups_have_their_roles(tmp_path, output):
    options = f"--model tiny --tp 2 --dp 2 --pp 2 --mode training --steps 1 {output}"
    run("simulate", "model", *shlex.split(options), tmp_path / "job")
    roles = {row["group_ranks"]: row["group_role"] for row in report("match", tmp_path / "job")["tables"]["calls"]}
    assert [roles[group] for group in ("[0-1]", "[0, 2]", "[0, 4]")] == ["tensor", "data", "pipeline"]


def test_roles_show_in_the_pattern_of_a_job_that_names_none():
    calls = report("match", public("pipelines/uneven_stages"))["tables"]["calls"]
    roles = {row["group_ranks"]: row["group_role"] for row in calls}
    assert [roles[group] for group in ("[1, 3, 5, 7]", "[1, 7]")] == ["pipeline", "embedding"]
