import json
from collections import Counter

import pytest

import msprof_cli
from msprof_cli.trace.host import HOST_CAUSES
from support import public
from support.declared import check_declared

# For the other captures, tests/readers/test_real_captures.py checks that the gaps add up.
CAPTURES = ["ascend/alexnet_text_level1", "ascend/timeline_only_2024"]
CAPTURES += [f"serving/{path.name}" for path in public("serving").iterdir()]
MS = 1e6


def idle_by_step(rows):
    idle = Counter()
    for row in rows.to_dict("records"):
        idle[row["rank"], row["step"]] += row["idle_ns"]
    return +idle


def data_loader_leads(result):
    first = result.findings[0]
    assert first.kind == "data_loader" and "num_workers" in first.advice
    # The device is idle for 286.9 ms while the loader runs, but 3.2 ms of that are pauses between queued kernels.
    # It runs for 68.7 ms more before the first step's first copy.
    idle = result.tables["gaps"].query("cause == 'data_loader'")["idle_ns"].sum()
    assert idle == pytest.approx((283.7 + 68.7) * MS, abs=0.05 * MS)


def launching_leads(result):
    first = result.findings[0]
    assert first.kind == "launch_bound" and "graph mode" in first.advice


def graph_mode_would_gain_what_it_did(result):
    launching_leads(result)
    cured_ns = result.summary["wall_ns"] - result.findings[0].cost_ns
    assert (result.summary["wall_ns"], cured_ns) == pytest.approx((2.55 * MS, 0.96 * MS), rel=0.05)


def no_host_is_blamed(result):
    assert not {finding.kind for finding in result.findings} & {*HOST_CAUSES, "forced_sync"}


def waiting_leads(result):
    first, *others = result.findings
    assert (first.kind, first.ranks) == ("late_rank", [6])
    first = next(finding for finding in result.findings if finding.kind == "peer_wait")
    assert "all_reduce" in first.figures["names"]
    assert first.cost_ns > 10 * next(finding.cost_ns for finding in others if finding.kind == "exposed_transfer")


def rmsnorm_leads(result):
    first = result.findings[0]
    assert first.kind == "unfused_rmsnorm" and first.path.endswith("Qwen2RMSNorm")


def the_queue_before_the_step_is_told_but_no_finding(result):
    # The trace is cut from a server's run. Its first copy is launched 0.54 ms into the mark, and starts at 8.37 ms.
    (held,) = (notice for notice in result.notices if notice.code == "held_at_start")
    assert held.figures["ns"] == pytest.approx(7.83 * MS, rel=0.01)
    assert sum(finding.cost_ns for finding in result.findings) < 0.6 * MS


EXPECTED = {
    "kineto/resnet50_v100_2021.json.gz": data_loader_leads,
    "ascend/mlp_text_2026": launching_leads,
    "kineto/mlp_eager_rtx5080.json.gz": graph_mode_would_gain_what_it_did,
    "kineto/mlp_graph_rtx5080.json.gz": no_host_is_blamed,
    "ascend/alexnet_db_level1": waiting_leads,
    "kineto/qwen_h100.json.gz": rmsnorm_leads,
    "serving/vllm_moe_decode": the_queue_before_the_step_is_told_but_no_finding,
}


@pytest.mark.parametrize("name", sorted({*CAPTURES, *EXPECTED}))
@pytest.mark.sweep(4)
def test_the_figures_add_up_and_known_causes_lead(name, tmp_path):
    result = msprof_cli.advise(public(name), jobs=1)
    msprof_cli.write(result, tmp_path / "advice.json")
    check_declared(json.loads((tmp_path / "advice.json").read_text()))
    assert idle_by_step(result.tables["gaps"]) == idle_by_step(result.tables["timeline"])
    shares = result.tables["findings"].set_index("kind")["share"]
    shares = shares.drop(["late_rank", "uneven_stages", "uneven_work"], errors="ignore")  # They cause the waiting.
    pauses = shares.get("between_kernels", 0)
    summary = result.summary
    assert summary["replayed_ns"] == pytest.approx(summary["wall_ns"], rel=0.02)
    assert result.tables["critical_path"]["path_ns"].sum() == pytest.approx(summary["wall_ns"])
    assert min(shares, default=1) >= 0.01 * (1 - pauses) and sum(shares) <= 1 + 1e-9
    if name in EXPECTED:
        EXPECTED[name](result)
