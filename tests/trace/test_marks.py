"""Which ranges count as modules and steps, and what they are called."""

import pytest

from support import public, report
from support.scene import US, Scene, flat, repeated
from support.scene_files import altered, ascend, kineto, nsys, self_times


def test_a_users_own_marks(tmp_path):
    scene = Scene()
    for number in (7, 8):
        with scene.range("module", f"batch <{number}>"), scene.range("module", "timer"):
            scene.leaf("layer: Dense", number)
    options = "--module-pattern", "^layer: (.*)", "--step-pattern", r"batch <(\d+)>"
    result = report("modules", nsys(tmp_path / "run", scene), *options)
    assert self_times(result) == {("forward", "Dense"): 15_000}
    assert [(row["step"], row["compute_ns"]) for row in result["tables"]["timeline"]] == [(7, 7000), (8, 8000)]


def test_mstx_ranges_in_another_domain_are_offered_and_then_used(tmp_path):
    scene = Scene()
    with scene.step(0), scene.module("actor", domain="verl"):
        scene.op("aten::mm", "MatMulV2", 5)
    path = ascend(tmp_path, scene)
    assert "--domain verl" in report("modules", path)["warnings"][0]
    assert self_times(report("modules", path, "--domain", "verl")) == scene.truth


def test_an_unclosed_range_lasts_to_the_end_and_is_counted(tmp_path):
    scene = Scene()
    with scene.module("Model") as model:
        scene.leaf("Linear", 5)
    model.end = None
    result = report("modules", nsys(tmp_path / "run", scene))
    assert self_times(result) == scene.truth
    assert "never closed" in result["warnings"][0]


@pytest.mark.parametrize("unclosed", [0, 1, 2])
def test_an_unclosed_step_does_not_swallow_the_later_ones(unclosed, tmp_path):
    scene = flat(Linear=5)
    [span for span in scene.ranges if span.kind == "step"][unclosed].end = None
    timeline = report("modules", nsys(tmp_path / "run", scene))["tables"]["timeline"]
    assert [(row["step"], row["compute_ns"]) for row in timeline] == [(0, 5000), (1, 5000), (2, 5000)]


def test_a_module_that_layers_share_is_one_row(tmp_path):
    def forward(scene):
        for layer in range(4):
            with scene.module("model.layers.attn", f"model.layers.{layer}.attn"):
                scene.leaf("rotary", 5)
                scene.ranges[-2].label = "model.layers.0.attn.rotary"

    scene = repeated(forward)
    assert self_times(report("modules", nsys(tmp_path / "run", scene))) == scene.truth


def test_a_mark_option_may_serve_one_side_of_a_comparison(tmp_path):
    def forward(scene):
        scene.leaf("Linear", 7)

    in_domain = repeated(forward)
    for span in in_domain.ranges:
        span.domain = "verl"
    sides = nsys(tmp_path / "a", repeated(forward)), ascend(tmp_path / "b", in_domain)
    result = report("calibrate", "--baseline", *sides, "--domain", "verl")
    assert [(row["baseline_path"], row["candidate_path"]) for row in result["tables"]["modules"]] == [("Linear",) * 2]
    assert any("No range fits --domain" in text for text in result["warnings"])


@pytest.mark.parametrize("outputs", ["", ", 'Outputs': [[8]]"])
def test_the_empty_range_that_vllm_adds_after_a_call_is_no_call(outputs, tmp_path):
    def forward(scene):
        with scene.module("mlp", "{'Module': 'mlp', 'Inputs': [[8]]}"):
            scene.launch("gemm", 5)
        with scene.range("module", f"{{'Module': 'mlp'{outputs}}}"):
            pass

    rows = report("modules", nsys(tmp_path / "run", repeated(forward)))["tables"]["modules"]
    assert [(row["path"], row["calls"]) for row in rows] == [("mlp", 3)]


def test_an_nvtx_domain_whose_name_is_lost_is_offered_and_then_used(tmp_path):
    scene = flat(Linear=5)
    script = "ALTER TABLE NVTX_EVENTS ADD domainId; UPDATE NVTX_EVENTS SET domainId = text IN ('Model', 'Linear')"
    path = altered(nsys(tmp_path / "run", scene), script)
    assert "--domain '#1'" in report("modules", path)["warnings"][0]
    assert self_times(report("modules", path, "--domain", "#1")) == scene.truth


def test_nccls_domain_is_not_offered_when_its_name_is_lost():
    warnings = report("modules", public("nsys/emitnvtx_nccl_before.sqlite"), "--structure", "marks")["warnings"]
    assert any("no module marks" in text for text in warnings)
    assert not any("--domain" in text for text in warnings)


def test_a_stray_mark_does_not_hide_the_module_events_in_silence(tmp_path):
    scene = Scene()
    with scene.step(0), scene.range("op", "Module: timer"):
        for name in ("Linear", "Norm", "Attention"):
            scene.leaf(name, 5)
    result = report("modules", path := kineto(tmp_path / "run", scene))
    assert self_times(result) == {("forward", "timer"): 15 * US}
    assert "--module-pattern 'nn.Module: (.*)'" in result["warnings"][0]
    assert self_times(report("modules", path, "--module-pattern", "nn.Module: (.*)")) == scene.truth


def test_marks_that_stand_for_half_of_the_module_events_are_no_strays(tmp_path):
    scene = Scene()
    with scene.step(0), scene.range("op", "Module: Block"):
        for name in ("Linear", "Norm"):
            scene.leaf(name, 5)
    warnings = report("modules", kineto(tmp_path / "run", scene))["warnings"]
    assert not any("--module-pattern" in text for text in warnings)


def functions_trace(path):
    """The labels and the domain are those that nsys 2026.1 wrote with --pytorch=functions-trace."""

    def forward(scene):
        with scene.range("module", "torch.utils.data.dataloader._BaseDataLoaderIter.__next__"):
            scene.launch("fill", 1)
        with scene.range("module", "Forward"), scene.module("Net"), scene.module("layers", "Net.layers.0"):
            scene.launch("gemm", 5)
        for label in ("torch.autograd.backward", "torch.optim.AdamW.step"):
            with scene.range("module", label):
                scene.launch("add", 2)

    scene = repeated(forward)
    script = """
        ALTER TABLE NVTX_EVENTS ADD domainId;
        UPDATE NVTX_EVENTS SET domainId = text NOT LIKE 'ProfilerStep%';
        INSERT INTO NVTX_EVENTS (start, eventType, globalTid, domainId, text)
        SELECT 0, 75, globalTid, 1, 'PyTorch' FROM NVTX_EVENTS LIMIT 1"""
    return altered(nsys(path, scene), script), scene.truth


@pytest.mark.parametrize("options", [(), ("--domain", "PyTorch")])
def test_the_ranges_that_functions_trace_adds_are_no_modules(options, tmp_path):
    path, truth = functions_trace(tmp_path / "run")
    assert self_times(report("modules", path, *options)) == truth


def test_a_pattern_may_still_ask_for_a_range_of_functions_trace(tmp_path):
    path, _ = functions_trace(tmp_path / "run")
    assert self_times(report("modules", path, "--module-pattern", "^Forward$"))["forward", "Forward"] == 15 * US


def test_a_forward_range_of_the_users_own_is_a_module():
    rows = report("modules", public("nsys/cs336_fwdbwd_2025.sqlite"), "--structure", "marks")["tables"]["modules"]
    assert any(row["path"].endswith("/Forward") and row["total_ns"] for row in rows)


@pytest.mark.parametrize("pushed", [True, False])
@pytest.mark.parametrize(
    ("uptime", "shift"), [(4_708 * 10**9, 0), (4_708 * 10**9, 1_798 * 10**15), (10**15, 0), (500 * US, 0)]
)
@pytest.mark.sweep(3)
def test_an_unclosed_range_on_the_system_clock(pushed, uptime, shift, tmp_path):
    """As nsys 2026.1 exports it. A pushed range has both times on that clock, and a started one only its end."""
    scene = Scene()
    scene.leaf("Before", 3)
    with scene.module("Model") as model:
        scene.leaf("Linear", 5)
    duration = scene.device_free + 50 * US
    model.start += uptime * pushed
    model.end = uptime + (model.end if pushed else duration)
    script = f"""
        CREATE TABLE ANALYSIS_DETAILS AS
        SELECT {duration} AS duration, {shift + uptime} AS startTime, {shift + uptime + duration} AS stopTime;
        CREATE TABLE META_DATA_EXPORT AS SELECT 'EXPORT_CONFIG_TIME_SHIFT' AS name, '{shift}' AS value;"""
    for name in ("NVTX_EVENTS", "CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_KERNEL"):
        script += f"UPDATE {name} SET start = start + {shift}, end = end + {shift};"
    result = report("modules", altered(nsys(tmp_path / "run", scene, range_type=59 if pushed else 60), script))
    assert self_times(result) == scene.truth
    assert sum("never closed" in text for text in result["warnings"]) == 1
