import json
import re
from contextlib import ExitStack

import pytest

from support import ROOT, public, report, run
from support.scene import Scene
from support.scene_files import kineto, memory_tables, nsys

MIB = 2**20
STORED = ROOT / "tests/stored/memory_v1.json"
BEFORE = "(before the capture)"


def leaking(scratch_mib=30, wrapper="Model"):
    """It starts with 100 MiB and frees 10 of those. Each of three steps keeps 4 MiB, and borrows the scratch."""
    scene = Scene()
    scene.allocated_before = 100 * MIB
    scene.allocate(1, -10 * MIB)
    for step in range(3):
        with scene.step(step), scene.module(wrapper):
            with scene.module("Cache"), scene.range("op", "aten::cat"):
                scene.allocate(100 + step, 4 * MIB)
            with scene.module("Attention"), scene.range("op", "aten::matmul"):
                scene.allocate(2, scratch_mib * MIB)
                scene.launch("gemm", 5)
            scene.allocate(2, -scratch_mib * MIB)
            scene.synchronise()
    return scene


def held(result):
    return {(row["path"], row["op"]): row["size_bytes"] / MIB for row in result["tables"]["at_peak"]}


@pytest.fixture
def trace(tmp_path):
    return kineto(tmp_path / "trace", leaking())


def test_the_peak_its_holders_and_the_growth(trace, tmp_path):
    result = report("memory", trace, "-o", tmp_path / "page.html", "-o", tmp_path / "book.xlsx")
    expected = {"start": 100, "peak_allocated": 132, "rise": 32, "peak_reserved": 264, "growth": 4}
    assert {name: result["summary"][f"{name}_bytes"] / MIB for name in expected} == expected
    assert result["summary"]["process_bytes"] is None and not result["warnings"]
    assert held(result) == {
        (BEFORE, None): 90,
        ("Model/Attention", "aten::matmul"): 30,
        ("Model/Cache", "aten::cat"): 12,
    }
    assert [row["end_bytes"] / MIB for row in result["tables"]["steps"]] == [94, 98, 102]
    page = re.sub("</?span.*?>", "", (tmp_path / "page.html").read_text())
    assert "Memory over time" in page and "Each step ends with 4 MiB more" in page


def test_steps_and_depth_narrow_it(trace):
    result = report("memory", trace, "--steps", 1, "--depth", 1)
    assert (result["summary"]["start_bytes"], result["summary"]["peak_allocated_bytes"]) == (94 * MIB, 128 * MIB)
    assert held(result) == {(BEFORE, None): 90, ("Model", "aten::matmul"): 30, ("Model", "aten::cat"): 8}


def test_a_stored_report_keeps_opening(trace):
    fresh, stored = report("memory", trace), report("memory", STORED)
    assert stored["summary"] == fresh["summary"]
    for name, rows in json.loads(STORED.read_text())["tables"].items():
        assert [{field: row[field] for field in rows[0]} for row in stored["tables"][name]] == rows
    narrowed = report("memory", STORED, "--depth", 1, "--steps", 1)
    assert held(narrowed) == {(BEFORE, None): 90, ("Model", "aten::matmul"): 30, ("Model", "aten::cat"): 12}
    assert "--steps" in narrowed["warnings"][0]


def test_a_baseline_shows_who_grew_and_limits_the_peak(tmp_path):
    larger = kineto(tmp_path / "larger", leaking(63, "Wrapper"))
    result = report("memory", larger, "--baseline", STORED, "--max-ratio", 1.24, status=1)
    assert result["summary"]["peak_ratio"] == 165 / 132 == 1.25
    diffs = [(row["path"], row["diff_bytes"]) for row in result["tables"]["holders"]]
    assert diffs[0] == ("Wrapper/Attention", 33 * MIB) and [diff for _, diff in diffs[1:]] == [0, 0]
    assert "132 MiB to 165 MiB" in run("memory", larger, "--baseline", STORED, "--max-ratio", 1.25).stdout


def test_holders_match_through_affixes_and_wrappers_but_not_by_chance(tmp_path):
    def holding(name, wrappers, **sizes):
        scene = Scene()
        with scene.step(0), ExitStack() as stack:
            for wrapper in wrappers:
                stack.enter_context(scene.module(wrapper))
            for address, (module, mib) in enumerate(sizes.items(), 1):
                with scene.module(module):
                    scene.allocate(address, mib * MIB)
                    scene.launch("gemm", 5)
        return kineto(tmp_path / name, scene)

    before = holding("before", ["Net"], RMSNorm=10, Alpha=3)
    after = holding("after", ["DistributedDataParallel", "Net"], AscendRMSNorm=15, Beta=2)
    rows = report("memory", after, "--baseline", before)["tables"]["holders"]
    diffs = {row["path"].rpartition("/")[2]: row["diff_bytes"] / MIB for row in rows if row["diff_bytes"]}
    assert diffs == {"AscendRMSNorm": 5, "Alpha": -3, "Beta": 2}


@pytest.mark.parametrize(
    ("budget", "status"),
    [
        ("[memory]\nmax_gib = 0.129", 0),
        ("[memory]\nmax_gib = 0.128", 1),
        ("[memory]\nmax_ratio = 2", 2),
        ("[memory]", 3),
        ("[step]\nmax_ratio = 2", 3),
    ],
)
def test_budgets(tmp_path, budget, status):
    (tmp_path / "budget.toml").write_text(budget)
    run("memory", STORED, "--budget", tmp_path / "budget.toml", status=status)


def test_a_rank_with_no_peak_gives_no_verdict(tmp_path):
    without = leaking()
    without.allocations.clear()
    for rank, scene in enumerate([leaking(), without]):
        kineto(tmp_path / "job" / f"rank{rank}", scene, rank)
    run("memory", tmp_path / "job", "--jobs", 1, "-o", stored := tmp_path / "stored.json")
    limit = "--baseline", STORED, "--max-ratio", 2
    assert "no peak for rank 1" in run("memory", stored, *limit, status=3).stderr
    run("memory", stored, *limit, "--ranks", 0)


def test_no_memory_data_exits_3_and_names_the_option(tmp_path):
    scene = leaking()
    scene.allocations.clear()
    for profile in (kineto(tmp_path / "a", scene), nsys(tmp_path / "b", scene)):
        assert "profile_memory=True" in run("memory", profile, status=3).stderr


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"memory_version": 1', '"memory_version": 2', "newer version"),
        ('"recipe": "memory"', '"recipe": "advise"', "report of `advise`"),
        (f'"size_bytes": {30 * MIB}', '"size_bytes": null', "damaged"),
    ],
)
def test_an_unusable_stored_report_exits_3(tmp_path, old, new, said):
    (tmp_path / "bad.json").write_text(json.dumps(json.loads(STORED.read_text())).replace(old, new))
    assert said in run("memory", tmp_path / "bad.json", status=3).stderr


def test_ascend_tables_whole_and_damaged(tmp_path):
    folder = memory_tables(tmp_path / "tables", leaking())
    result = report("memory", folder)
    assert held(result) == {(BEFORE, None): 90, ("(no module)", "aten::empty"): 42}
    assert result["summary"]["outside_bytes"] == (4096 - 264) * MIB
    assert result["tables"]["components"] == [{"rank": 0, "component": "HCCL", "size_bytes": 64 * MIB}]

    blocks = folder / "operator_memory.csv"
    blocks.write_text(blocks.read_text().replace("4096.0", "4 MB"))
    assert "line 2 has '4 MB'" in run("memory", folder, status=3).stderr
    blocks.unlink()
    assert "Some allocations have no record" in run("memory", folder).stderr


def checked(result):
    for rank in result["tables"]["ranks"]:
        sizes = [row["size_bytes"] for row in result["tables"]["at_peak"] if row["rank"] == rank["rank"]]
        assert sum(sizes) == rank["peak_allocated_bytes"]
    assert not any("no record" in warning for warning in result["warnings"])
    return result["summary"]


# The expected figures were read from the files with plain JSON and SQL.
@pytest.mark.parametrize(
    ("name", "start", "peak", "reserved"),
    [
        ("qwen_h100", 984_742_400, 2_088_508_416, 2_629_828_608),
        ("qwen_mi300", 1_085_405_696, 2_219_047_936, 2_533_359_616),
        ("bert_h100", 91_360_768, 101_305_344, 121_634_816),
        ("bert_mi300", 57_806_336, 146_394_112, 224_395_264),
    ],
)
def test_real_gpu_peaks(name, start, peak, reserved):
    summary = checked(report("memory", public(f"kineto/{name}.json.gz")))
    assert [summary[f"{name}_bytes"] for name in ("start", "peak_allocated", "peak_reserved")] == [
        start,
        peak,
        reserved,
    ]


def test_the_database_and_the_tables_of_a_real_job_agree():
    database, text = (
        report("memory", public(f"ascend/alexnet_{kind}_level1"), "--ranks", 0) for kind in ("db", "text")
    )
    expected = {"start": 981_462_016, "peak_allocated": 1_245_688_832, "peak_reserved": 1_522_532_352}
    for result in (database, text):
        assert {name: checked(result)[f"{name}_bytes"] for name in expected} == expected
        assert result["tables"]["components"][0]["component"] == "HCCL"
    assert database["summary"]["process_bytes"] == 2_216_402_944
    assert database["tables"]["components"][0]["size_bytes"] == 423_690_240
    # They are two runs of the job, and their processes differ by a page.
    assert text["summary"]["process_bytes"] == 2_216_402_944 + 4096
    assert held(database) == held(text)


def test_real_tables_with_no_trace():
    summary = checked(report("memory", public("ascend/qwen3_tables"), "--ranks", 0))
    sizes = [round(summary[f"{name}_bytes"] / MIB, 1) for name in ("peak_allocated", "peak_reserved", "process")]
    assert sizes == [10_282.7, 10_372, 11_925.0]


def test_inferred_layers_hold_memory_too():
    result = report("memory", public("kineto/qwen_h100.json.gz"), "--structure", "inferred")
    checked(result)
    # The value cache: 24 layers of 16 x 559 x 1024 in bf16.
    assert held(result)["Layer/Attention/QKV", "aten::linear"] == 24 * 16 * 559 * 1024 * 2 / MIB


def test_of_two_ascend_devices_the_fuller_is_shown_with_its_own_blocks(tmp_path):
    folder = memory_tables(tmp_path / "npu", leaking())
    records = ["Component,Timestamp(us),Total Allocated(MB),Total Reserved(MB),Device Type"]
    records += ["PTA,1,5,90,NPU:0", "PTA,2,10,80,NPU:1", "PTA,3,20,90,NPU:0", "PTA,4,70,80,NPU:1"]
    blocks = ["Name,Size(KB),Allocation Time(us),Release Time(us),Device Type"]
    blocks += ["aten::add,15360,3,,NPU:0", "aten::cat,61440,4,,NPU:1"]
    (folder / "memory_record.csv").write_text("\n".join(records))
    (folder / "operator_memory.csv").write_text("\n".join(blocks))
    result = report("memory", folder)
    assert held(result) == {("(no module)", "aten::cat"): 60, (BEFORE, None): 10}
    assert result["summary"]["peak_reserved_bytes"] == 80 * MIB
