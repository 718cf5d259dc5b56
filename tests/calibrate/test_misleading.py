"""Real captures on which a plain reading of the figures would mislead."""

from support import public, report, run


def codes(result):
    return {one["code"] for one in result["notices"]}


def test_a_pause_after_the_launch_is_not_the_hosts():
    # In the file, a kernel is launched 43 us after the one before it starts, and itself starts 463.3 ms later.
    sides = public("serving/vllm_moe_decode/replay.json.gz"), public("serving/sglang_qwen3_decode/replay.json.gz")
    result = report("calibrate", "--baseline", *sides, "-j1")
    first = result["tables"]["idle"][0]
    assert (first["cause"], round(first["candidate_ns"] / 1e6)) == ("between_kernels", 463)
    assert result["tables"]["ranks"][0]["candidate_host_bound_ns"] < 2e6


def test_level_0_does_not_show_waiting_for_ranks_that_were_not_captured():
    low, high = public("ascend/alexnet_db_level0"), public("ascend/alexnet_db_level1")
    assert "waits_on_one_side" in codes(report("calibrate", "--baseline", low, high, "-j1"))
    assert "world_unknown" in codes(report("match", low, "-j1"))


def test_rounding_draws_no_bar_and_inferred_parts_say_what_they_are_part_of():
    # The two files repeat the same steps in another mix.
    sides = public("serving/stitched_a.json.gz"), public("serving/stitched_b.json.gz")
    shown = run("calibrate", "--baseline", *sides, "--structure", "inferred", "--top", 0, "-j1").stdout
    assert not {"█", "░"} & set(shown.partition("Device time by module")[2])
    assert "Attention/Core" in shown and "MoE/Dispatch" in shown
