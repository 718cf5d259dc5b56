"""--cache: the same results without reading the capture again, in a folder that stays within its limit."""

import random
import shutil
import subprocess
import sys

import pytest

from msprof_cli.profile import cache as caching
from support import ROOT, SAMPLES, public, report, run

PAIR = SAMPLES / "pair"
COMPARE = ["calibrate", "--baseline", PAIR / "gpu.sqlite", PAIR / "npu"]


def forbid_reading(monkeypatch):
    monkeypatch.setattr(caching, "read_source", lambda source, _: pytest.fail(f"{source.path} was read again"))


def entries(cache, ending=""):
    return {path: path.stat() for path in sorted(cache.glob(f"*{ending}"))}


@pytest.mark.parametrize("name", ["ascend/mlp_text_2026", "kineto/mlp_eager_rtx5080.json.gz"])
@pytest.mark.sweep(1)
def test_other_questions_are_answered_from_the_columns(name, tmp_path, monkeypatch):
    path = public(name)
    questions = [["advise", path], ["calibrate", "--baseline", path, path, "--structure", "marks", "--depth", 1]]
    expected = [report(*question, "-j1") for question in questions]
    run("modules", path, "-j1", "--cache", tmp_path)
    forbid_reading(monkeypatch)
    assert [report(*question, "-j1", "--cache", tmp_path) for question in questions] == expected


def test_other_steps_and_memory_are_too(tmp_path, monkeypatch):
    path = public("ascend/alexnet_db_level0")
    step = report("modules", path, "-j1", "--cache", tmp_path)["tables"]["timeline"][-1]["step"]
    run("memory", path, "-j1", "--cache", tmp_path)
    questions = [[command, path, "--steps", step, "-j1"] for command in ("modules", "memory")]
    expected = [report(*question) for question in questions]
    forbid_reading(monkeypatch)
    assert [report(*question, "--cache", tmp_path) for question in questions] == expected


def test_a_second_run_resumes_and_mends_what_is_damaged(tmp_path):
    expected = report(*COMPARE, "--jobs", 1)
    assert report(*COMPARE, "--jobs", 2, "--cache", tmp_path) == expected
    damaged, *sound = summaries = entries(tmp_path, ".summary")
    chance = random.Random(1)
    for path in (damaged, *entries(tmp_path, ".columns")):
        content = bytearray(path.read_bytes())
        content[chance.randrange(200, len(content) // 2)] ^= 4
        path.write_bytes(content)
    assert report(*COMPARE, "--jobs", 1, "--cache", tmp_path) == expected
    assert len(sound) == 2
    assert [path for path, status in summaries.items() if path.stat().st_ino == status.st_ino] == sound


def test_the_limit_drops_columns_before_summaries_and_no_other_file(tmp_path):
    (notes := tmp_path / "notes.columns").write_bytes(b"x" * 1_000_000)
    run(*COMPARE, "-j1", "--cache", tmp_path)
    summaries = entries(tmp_path, ".summary")
    room = sum(status.st_size for status in summaries.values())
    assert len(entries(tmp_path, ".columns")) == 4
    run(*COMPARE, "-j1", "--cache", tmp_path, "--limit", f"cache-bytes={room}")
    assert entries(tmp_path).keys() == {notes, *summaries}


@pytest.mark.slow
def test_an_upgrade_that_keeps_the_version_number_does_not_reuse_the_cache(tmp_path):
    def categories():
        command = [sys.executable, "-m", "msprof_cli", "modules", PAIR / "gpu.sqlite", "--cache", "cache"]
        done = subprocess.run([*command, "--format", "csv", "--table", "categories"], cwd=tmp_path, capture_output=True)
        return done.stdout.decode()

    package = shutil.copytree(ROOT / "msprof_cli", tmp_path / "msprof_cli")
    shutil.copytree(ROOT / "recipes", package / "recipes")
    assert ",matmul," in categories()
    rules = package / "trace/kernels/rules.toml"
    rules.write_text(rules.read_text().replace("\nmatmul = ", "\nproduct = "))
    assert ",product," in categories()
