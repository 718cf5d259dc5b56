"""Dumps as users keep them, and broken ones."""

import codecs
import gzip
import json
import os
import pickle
import shutil

import pytest

from support import report, run
from support.match import GLOO, exchanges, findings

RUN = GLOO / "dtype_mismatch"
FILES = {
    "msprobe": (RUN / "msprobe", "step*/rank3/dump.json"),
    "fr_pickle": (RUN / "fr_pickle", "trace_3"),
    "fr_json": (RUN / "fr_json", "trace_3.json"),
    "kineto": (GLOO / "ddp_straggler/kineto", "rank3*"),
}
DAMAGE = {
    "empty": lambda data: b"",
    "cut_short": lambda data: data[: len(data) // 2],
    "wrong_kind": lambda data: b"\x89PNG\r\n\x1a\n" + bytes(64),
    "other_json": lambda data: b'{"name": "settings"}',
    "too_deep": lambda data: b"[" * 200_000,
}


def copy(kind, folder):
    return shutil.copytree(FILES[kind][0], folder / "run")


def culprits(result):
    return [ranks for _, ranks in findings(result)]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", FILES)
@pytest.mark.sweep(8)
def test_one_unreadable_rank_is_a_warning_and_alone_it_exits_3(tmp_path, kind, damage):
    folder = copy(kind, tmp_path)
    files = sorted(folder.glob(FILES[kind][1]))
    for file in files:
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
    result = report("match", folder)
    assert culprits(result) == [[2 if kind == "kineto" else 1]]
    assert any(str(files[0]) in warning for warning in result["warnings"])
    assert str(files[0]) in run("match", files[0], status=3).stderr


def test_a_pickle_that_would_run_code_exits_3_and_is_not_loaded(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = copy("fr_pickle", tmp_path)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        (folder / "trace_2").write_bytes(pickle.dumps({"entries": [MakesAFolder()]}, protocol))
        assert "trace_2: the pickle is not plain data" in run("match", folder, status=3).stderr
    assert not (tmp_path / "made").exists()


def with_points(data):
    return json.dumps(json.loads(data, parse_int=float)).encode()


@pytest.mark.parametrize(
    ("kind", "save"),
    [
        ("msprobe", lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n")),
        ("fr_json", lambda data: codecs.BOM_UTF8 + b"\r\n" * 100 + json.dumps(json.loads(data), indent=2).encode()),
        ("msprobe", with_points),
        ("fr_json", with_points),
        ("fr_json", gzip.compress),
        ("fr_pickle", gzip.compress),
        ("fr_pickle", lambda data: pickle.dumps(pickle.loads(data), 5)),
    ],
)
def test_files_saved_another_way_give_the_same_report(tmp_path, kind, save):
    folder = copy(kind, tmp_path)
    for file in filter(os.path.isfile, folder.rglob("*")):
        file.write_bytes(save(file.read_bytes()))
    assert report("match", folder) == report("match", FILES[kind][0])


@pytest.mark.parametrize(
    "name",
    [
        "nccl_trace_rank_{rank}",
        "job42_rank{rank}.pkl",
        "rank{rank}_pid4711.pkl",
        "host1/rank_{rank}_20250102.pickle",
        "rank{rank}/fr_v2.pkl",
        "{rank}/trace.pkl",
        "trace_{rank} (1)",
    ],
)
def test_a_flight_recorder_dump_gets_its_rank_from_the_part_of_its_path_that_varies(tmp_path, name):
    for rank in range(4):
        (file := tmp_path / name.format(rank=rank)).parent.mkdir(exist_ok=True)
        shutil.copy(RUN / f"fr_pickle/trace_{rank}", file)
    assert report("match", tmp_path) == report("match", RUN / "fr_pickle")


def test_odd_paths_links_and_loops(tmp_path):
    folder = shutil.copytree(RUN, tmp_path / "训练 #1 100%?")
    (folder / "loop").symlink_to(folder)
    (folder / "dangling_7").symlink_to(tmp_path / "gone")
    (folder / "fr_pickle/worker_0.log").write_text("Watchdog caught collective operation timeout")
    (tmp_path / "link").symlink_to(folder)
    before = sorted(os.walk(folder))
    assert report("match", folder) == report("match", tmp_path / "link") == report("match", RUN)
    assert sorted(os.walk(folder)) == before


def test_msprobe_dumps_gathered_from_several_hosts_or_of_one_step(tmp_path):
    for rank in range(4):
        for step in range(2):
            shutil.copytree(RUN / f"msprobe/step{step}/rank{rank}", tmp_path / f"host{rank // 2}/step{step}/rank{rank}")
    assert exchanges(report("match", tmp_path)) == exchanges(report("match", RUN / "msprobe"))
    assert report("match", RUN / "msprobe/step1")["tables"]["findings"][0]["step"] == 1


def test_a_renamed_rank_folder_is_named_in_a_warning(tmp_path):
    folder = copy("msprobe", tmp_path)
    (folder / "step0/rank3").rename(folder / "step0/last")
    assert any("last" in warning for warning in report("match", folder)["warnings"])


@pytest.mark.parametrize("kind", FILES)
def test_two_runs_in_one_folder_are_refused(tmp_path, kind):
    for name in ("monday", "tuesday"):
        copy(kind, tmp_path / name)
    assert "two captures of rank" in run("match", tmp_path, status=3).stderr


def test_a_dump_whose_keys_were_sorted_gets_a_warning(tmp_path):
    file = copy("msprobe", tmp_path) / "step0/rank0/dump.json"
    file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True))
    assert f"{file}: its keys have been reordered" in report("match", tmp_path)["warnings"][0]


def test_a_file_name_that_is_not_utf8_in_a_frame_can_still_be_written(tmp_path):
    for file in copy("fr_pickle", tmp_path).iterdir():
        content = pickle.loads(file.read_bytes())
        for entry in content["entries"]:
            entry["frames"] = [{"name": "step", "filename": "caf\udce9.py", "line": 7}]
        file.write_bytes(pickle.dumps(content, 2))
    assert report("match", tmp_path)["tables"]["findings"][0]["site"] == "caf?.py:7 in step"


def test_bad_records_are_counted(tmp_path):
    file = copy("fr_pickle", tmp_path) / "trace_0"
    content = pickle.loads(file.read_bytes())
    bad = [None, {"profiling_name": 7}, content["entries"][0] | {"process_group": ["\ud800", ""]}]
    file.write_bytes(pickle.dumps(content | {"entries": [*bad, *content["entries"]]}, 2))
    result = report("match", file.parent)
    assert result["warnings"] == [f"{file}: left out 3 records that could not be read."]
    assert culprits(result) == [[1]]


@pytest.mark.parametrize("kind", FILES)
def test_a_limit_is_a_refusal_that_names_its_flag(kind):
    assert "--limit text-bytes=" in run("match", FILES[kind][0], "--limit", "text-bytes=100", status=3).stderr


def test_a_folder_with_no_dump_exits_3(tmp_path):
    assert str(tmp_path) in run("match", tmp_path, status=3).stderr
    assert "gone" in run("match", tmp_path / "gone", status=3).stderr
