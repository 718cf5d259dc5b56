"""Each command reads each file once, whatever it writes and whichever structure it turns out to need."""

import shutil
from collections import Counter
from dataclasses import replace

import pytest

import msprof_cli
from msprof_cli.readers import discover, registry
from support import SAMPLES, report, run

DEMO, DECODE = SAMPLES / "demo", SAMPLES / "decode"


@pytest.fixture
def reads(monkeypatch):
    """How often each file was handed to its format's reader."""
    counts = Counter()

    def counting(known):
        def read(source, options):
            counts[source.path] += 1
            return known.read(source, options)

        return replace(known, read=read)

    formats = tuple(map(counting, registry.FORMATS))
    for module in (registry, discover):
        monkeypatch.setattr(module, "FORMATS", formats)
    return counts


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        (["modules", DEMO / "npu"], 2),
        (["modules", DEMO / "npu", "-o", "page.html"], 2),
        (["advise", DECODE / "gpu", "-o", "page.html"], 1),
        (["inspect", DECODE / "gpu"], 1),
        (["calibrate", "--baseline", DEMO / "gpu", DEMO / "npu", "-o", "page.html"], 3),
        # The baseline has no marks, so the candidate, which has, is wanted by inferred modules too.
        (["calibrate", "--baseline", DECODE / "gpu", DECODE / "npu", "-o", "page.html"], 2),
        (["timeline", "--baseline", DEMO / "gpu", DEMO / "npu", "-o", "both.json"], 3),
        (["timeline", DEMO / "npu", "--steps", "1-2", "-o", "steps.json"], 2),
        (["simulate", "project", DEMO / "gpu", "--chip", "A3", "-o", "projected"], 1),
        (["match", SAMPLES / "gloo/ddp_straggler/kineto", "-o", "page.html"], 4),
    ],
    ids=lambda value: " ".join(map(str, value)).replace(f"{SAMPLES}/", "") if isinstance(value, list) else None,
)
def test_each_file_is_read_once(arguments, files, reads, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(*arguments, "--jobs", 1)
    assert list(reads.values()) == [1] * files


def test_a_late_rank_is_explained_from_the_same_reading(reads, tmp_path):
    job = "--chip", "910B2", "--model", "tiny", "--tp", 4, "--steps", 6, "--late-rank", "2=5ms"
    run("simulate", "model", *job, "-o", tmp_path / "job")
    (finding,) = report("match", tmp_path / "job", "--jobs", 1)["tables"]["findings"]
    assert finding["ranks"] == [2] and finding["details"]
    assert list(reads.values()) == [1] * 4


def test_a_page_needs_nothing_of_the_captures(tmp_path):
    folder = shutil.copytree(DEMO, tmp_path / "demo")
    result = msprof_cli.calibrate(folder / "gpu", folder / "npu", jobs=1)
    shutil.rmtree(folder)
    msprof_cli.write(result, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Baseline, rank 0, step" in page and "Candidate, rank 0, step" in page


def test_ranks_too_large_to_keep_every_step_still_show_one_step_together(tmp_path, monkeypatch):
    job = "--chip", "910B2", "--model", "tiny", "--tp", 1, "--dp", 4, "--steps", 30, "--noise", 0.2
    run("simulate", "model", *job, "-o", tmp_path / "job")

    def shown(*options):
        rows = report("timeline", tmp_path / "job", "-o", tmp_path / "out.json", "--jobs", 1, *options)["tables"][
            "steps"
        ]
        return [(row["rank"], row["step"]) for row in rows]

    median_of_rank_0 = shown("--ranks", 0)
    monkeypatch.setattr("msprof_cli.profile.load._MOST_KEPT_OF_A_RANK", 1)
    assert shown("--ranks", 0) == median_of_rank_0
    ranks, steps = zip(*shown(), strict=True)
    assert ranks == (0, 1, 2, 3) and len(set(steps)) == 1
