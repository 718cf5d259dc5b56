"""First lines and first findings on real captures, against what plain sums of the raw files show."""

import pytest

from support import public, report, run


def first_lines(*command):
    return " ".join(run(*command).stdout.split())


@pytest.mark.parametrize(
    ("name", "held", "rest"),
    [("sglang_qwen3_decode", "463 ms", "10.6 ms"), ("sglang_qwen3_prefill.json.gz", "493 ms", "494 ms")],
)
@pytest.mark.sweep(1)
def test_a_slice_that_opens_behind_unrecorded_work_is_not_called_idle(name, held, rest):
    """The host sits in one blocking copy for that long, and nothing that was recorded runs meanwhile."""
    headline = first_lines("advise", public(f"serving/{name}")).partition("What to try")[0]
    assert f"{held} of that" in headline and rest in headline and "is idle" not in headline


def test_the_time_per_token_leaves_out_unrecorded_work():
    assert "10.6 ms per output token" in first_lines("modules", public("serving/sglang_qwen3_decode"))


def test_slices_behind_unrecorded_work_get_no_verdict_on_their_wall_time():
    capture = public("serving/vllm_moe_decode/replay.json.gz")
    shown = first_lines("calibrate", "--baseline", capture, capture)
    assert shown.startswith("Device time") and "per output token" not in shown


def test_a_mean_of_unlike_steps_is_called_one():
    """The steps take 117, 115, 1,010, 1,070 and 1,080 ms. The first has no known start."""
    assert "819 ms on average (115 ms to 1.08 s)" in first_lines("advise", public("models/resnet18_ddp.json.gz"))


def test_two_slices_of_unequal_length_are_not_the_same_work():
    """Attention takes 7.87 and 7.86 ms a call, in 30 and 33 calls."""
    sides = public("nsys/emitnvtx_nccl_after.sqlite"), public("nsys/emitnvtx_nccl_before.sqlite")
    result = report("calibrate", "--baseline", *sides, "--max-ratio", 1.05, status=3)
    assert (result["summary"]["comparable"], result["tables"]["findings"]) == (False, [])


def test_a_rank_that_mostly_waits_for_another_is_not_the_slow_one():
    """Rank 1 waits 96 ms for rank 5, which was not captured."""
    sides = public("ascend/alexnet_db_level1"), public("ascend/alexnet_text_level1")
    assert "slow_rank" not in [row["kind"] for row in report("calibrate", "--baseline", *sides)["tables"]["findings"]]


def test_a_batch_that_does_not_pair_has_no_ratio():
    sides = public("models/vllm_3090_a.json.gz"), public("models/vllm_3090_b.json.gz")
    rows = report("calibrate", "--baseline", *sides)["tables"]["batches"]
    assert {row["kind"] for row in rows if row["wall_ratio"]} == {"decode"}


def test_inspect_does_not_ask_for_what_was_recorded():
    """It has Python calls and ops. Graph replays are why most kernels have neither."""
    holes = report("inspect", public("models/vllm_3090_a.json.gz"))["tables"]["holes"]
    assert [hole["what"] for hole in holes] == ["graph"]


def test_a_lookup_does_not_read_its_whole_table():
    """A Triton kernel picks 32 of 201,088 rows."""
    rows = report("modules", public("serving/vllm_moe_decode"))["tables"]["efficiency"]
    assert 0 < max(row["gb_per_s"] or 0 for row in rows) < 20_000


def test_the_critical_path_knows_no_more_of_a_gap_than_the_idle_causes():
    path = report("advise", public("ascend/timeline_only_2024"))["tables"]["critical_path"]
    assert {row["cause"] for row in path} & {"unknown", "between_kernels"} == {"unknown"}


def test_a_projected_pipeline_still_waits_for_its_other_stages():
    """On rank 0, two messages take 313 ms of the step, and move their 17 MB in under 1 ms."""
    result = report("simulate", "project", public("ascend/qwen3_tables"), "--chip", "A3", "--ranks", 0)
    pieces = {True: [0, 0], False: [0, 0]}
    for row in result["tables"]["modules"]:
        times = pieces[row["path"] == "(no module)"]
        times[0] += row["measured_ns"]
        times[1] += row["projected_ns"]
    waiting, computing = (after / before for before, after in pieces.values())
    assert waiting == pytest.approx(computing, rel=0.25)


def test_a_long_pause_is_laid_on_a_function_that_lasts_through_it():
    """`preprocess` takes 217 ms. Of the calls within it, those of `normalize` add up to only 106 ms."""
    first = first_lines("advise", public("kineto/timesformer_h100.json.gz")).partition(" 2. ")[0]
    assert "218 ms in video_classification.py:129 in preprocess" in first


def test_the_data_loader_is_not_in_the_optimizer_that_ran_before_it():
    first = first_lines("advise", public("kineto/resnet50_v100_2021.json.gz")).partition(" 2. ")[0]
    assert "DataLoader" in first and "Optimizer" not in first


def test_waiting_behind_unrecorded_work_is_no_gain():
    findings = report("advise", public("serving/sglang_qwen3_decode"))["tables"]["findings"]
    assert max(finding["cost_ns"] for finding in findings) < 10.6e6


def test_a_replay_whose_kernels_were_not_recorded_is_not_one_kernel():
    sides = public("nsys/cs336_2p7b_nvtx.sqlite"), public("nsys/cs336_2p7b_cudagraph.sqlite")
    shown = first_lines("calibrate", "--baseline", *sides)
    assert shown.startswith("The candidate takes 7.2% less time") and "kernels per step" not in shown
