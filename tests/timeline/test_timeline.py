"""The Chrome trace that `timeline` writes, read back as plain JSON."""

import csv
import gzip
import json
from collections import Counter, defaultdict

import pytest

from support import SAMPLES, public, report, run
from support.scene import flat, repeated
from support.scene_files import ascend, kineto


def written(tmp_path, *arguments):
    """Its spans by process name and category, with times in nanoseconds, and the report."""
    result = report("timeline", *arguments, "-o", tmp_path / "both.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "both.json.gz").read_bytes()))["traceEvents"]
    titles = {
        event["pid"]: event["args"]["name"].partition(" (")[0] for event in events if event["name"] == "process_name"
    }
    spans, tracks = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        span = event | {"start": round(event["ts"] * 1000), "ns": round(event["dur"] * 1000)}
        spans[titles[event["pid"]]][event["cat"]].append(span)
        tracks[event["pid"], event["tid"]].append(span)
    for track in tracks.values():
        open_ends = []
        for span in sorted(track, key=lambda span: (span["start"], -span["ns"])):
            open_ends = [end for end in open_ends if end > span["start"]]
            assert all(span["start"] + span["ns"] <= end for end in open_ends), "a viewer would drop it"
            open_ends.append(span["start"] + span["ns"])
    return spans, result


def launched_kernel_ns(path):
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    launched = {
        event["args"].get("correlation") for event in events if event.get("cat") in ("cuda_runtime", "cuda_driver")
    }
    kernels = [event for event in events if event.get("cat") == "kernel" and event["args"]["correlation"] in launched]
    return sum(round(event["dur"] * 1000) for event in kernels)


@pytest.mark.parametrize("model", ["bert", "qwen", "timesformer"])
@pytest.mark.sweep(1)
def test_the_kernels_of_a_real_pair_add_up_to_the_files_own(tmp_path, model):
    before, after = (public(f"kineto/{model}_{device}.json.gz") for device in ("h100", "mi300"))
    spans, _ = written(tmp_path, "--baseline", before, after)
    for title, path in (("Baseline rank 0", before), ("Candidate rank 0", after)):
        assert sum(span["ns"] for span in spans[title]["kernel"]) == launched_kernel_ns(path)
        assert [span["start"] for span in spans[title]["step"]] == [0]


def test_a_kernel_table_gets_its_layers_and_its_ranks_share_a_clock(tmp_path):
    job = public("ascend/qwen3_tables")
    spans, _ = written(tmp_path, job)
    firsts = {}
    for rank in (0, 2):
        (path,) = job.glob(f"rank_{rank}_*/*/kernel_details.csv")
        rows = [row for row in csv.DictReader(path.read_text().splitlines()) if not row["Name"].endswith("Kernel")]
        own = spans[f"Profile rank {rank}"]
        assert sum(span["ns"] for span in own["kernel"]) == pytest.approx(
            sum(float(row["Duration(us)"]) for row in rows) * 1000, rel=1e-4
        )
        firsts[rank] = min(float(row["Start Time(us)"]) for row in rows) - min(span["ts"] for span in own["kernel"])
        assert Counter(span["name"] for span in own["module"])["Core"] == 28
    assert firsts[0] == pytest.approx(firsts[2], abs=1)


def test_the_typical_step_is_shown_with_its_modules_and_the_causes_of_its_gaps(tmp_path):
    times, name = iter([100, 900, 300, 200, 100]), '</script>"线性'

    def step(scene):
        with scene.range("op", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"):
            scene.wait(500)
        with scene.module("Model"):
            scene.leaf(name, next(times))

    spans, result = written(
        tmp_path, "--baseline", kineto(tmp_path / "gpu", flat(Linear=50)), ascend(tmp_path / "npu", repeated(step, 5))
    )
    own = spans["Candidate rank 0"]
    assert [(span["name"], span["ns"]) for span in own["module"]] == [("Model", 200_000), (name, 200_000)]
    assert max(own["gap"], key=lambda span: span["ns"])["args"] == {"cause": "data_loader"}
    assert sum(span["ns"] for cat in ("gap", "kernel") for span in own[cat]) == own["step"][0]["ns"]
    assert [row["step"] for row in result["tables"]["steps"] if row["side"] == "candidate"] == [3]


def test_chosen_steps_start_together_in_turn(tmp_path):
    sides = "--baseline", SAMPLES / "pair/gpu.sqlite", SAMPLES / "pair/npu"
    spans, _ = written(tmp_path, *sides, "--ranks", 0, "--baseline-steps", "1-2", "--steps", "3-4")
    before, after = ([span["start"] for span in spans[f"{side} rank 0"]["step"]] for side in ("Baseline", "Candidate"))
    assert before == after
    assert len(after) == 2


def test_a_wrong_ending_a_stored_baseline_and_an_input_as_output_are_refused(tmp_path):
    trace = kineto(tmp_path / "gpu", flat(Linear=50))
    run("timeline", trace, "-o", tmp_path / "both.html", status=2)
    run("timeline", SAMPLES.parent / "tests/stored/baseline_v1.json", "-o", tmp_path / "both.json", status=3)
    before = trace.read_bytes()
    run("timeline", trace, "-o", trace, status=2)
    assert trace.read_bytes() == before
