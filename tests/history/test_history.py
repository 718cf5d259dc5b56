"""Each test of `url` runs on SQLite, PostgreSQL and MariaDB. Expected times come from the sample's truth file."""

import json
import shutil

import pytest

from msprof_cli.recipes.calibrate.recipe import calibrate
from msprof_cli.recipes.modules.recipe import modules
from msprof_cli.report.database import append_to_url
from msprof_cli.report.model import Report
from support import ROOT, SAMPLES, report, run
from support.mariadb import mariadb, new_mariadb_database
from support.outputs import new_database, postgres

PAIR = SAMPLES / "pair"
TRUTH = json.loads((PAIR / "truth.json").read_text())
ATTENTION = "Qwen3ForCausalLM/Qwen3Model/Qwen3DecoderLayer/Qwen3Attention"
STORED = ROOT / "tests/stored/results_v1.db"


def per_step(side, under="", ranks=(0, 1)):
    times = [ns for rank in ranks for key, ns in TRUTH[side][rank].items() if key.startswith(f"forward:{under}")]
    return sum(times) / len(ranks) / TRUTH["steps"][side]


@pytest.fixture(scope="module")
def reports():
    return [
        (modules(PAIR / "gpu.sqlite"), {"commit": "a", "chip": "gpu"}),
        (Report("match"), {"commit": "ignored"}),
        (modules(PAIR / "npu", ranks=[1]), {"commit": "b", "chip": "npu"}),
        (calibrate(PAIR / "gpu.sqlite", PAIR / "npu"), {"commit": "c", "chip": "npu"}),
    ]


@pytest.fixture(scope="module", params=["sqlite", "postgresql", "mysql"])
def url(request, reports, tmp_path_factory):
    def filled(address):
        for result, labels in reports:
            append_to_url(result, address, labels)
        return address

    if request.param == "sqlite":
        yield filled(f"sqlite:///{tmp_path_factory.mktemp('history')}/results.db")
    elif request.param == "mysql":
        with mariadb() as socket:
            yield filled(new_mariadb_database(socket))
    else:
        with postgres() as folder:
            yield filled(new_database(folder))


def test_the_step_across_runs(url):
    runs = report("history", url)["tables"]["runs"]
    times = [per_step("gpu"), per_step("npu", ranks=[1]), per_step("npu")]
    assert [row["labels"][1] for row in runs] == ["commit=a", "commit=b", "commit=c"]
    assert [row["device_ns"] for row in runs] == pytest.approx(times)
    assert [row["change_share"] for row in runs] == pytest.approx(
        [None, times[1] / times[0] - 1, times[2] / times[1] - 1]
    )
    assert [row["ratio"] for row in runs] == pytest.approx([None, None, times[2] / times[0]])
    assert all(row["wall_ns"] > row["device_ns"] for row in runs)


def test_a_module_across_runs(url):
    rows = report("history", url, "--module", "Qwen3Attention")["tables"]["modules"]
    assert {row["path"] for row in rows} == {ATTENTION}
    times = [per_step("gpu", ATTENTION), per_step("npu", ATTENTION, [1]), per_step("npu", ATTENTION)]
    assert [row["total_ns"] for row in rows] == pytest.approx(times)


def test_a_run_that_lacks_the_module_has_no_time(url):
    rows = report("history", url, "--module", "Qwen3Attention/*Rotary*")["tables"]["modules"]
    timed = [(row["path"].removeprefix(ATTENTION), row["labels"][1]) for row in rows if row["total_ns"] is not None]
    assert len(rows) == 6
    assert timed == [("/AscendRotaryEmbedding", f"commit={c}") for c in "bc"] + [("/RotaryEmbedding", "commit=a")]


def test_choosing_runs(url):
    def commits(*options):
        return [row["labels"][1][-1] for row in report("history", url, *options)["tables"]["runs"]]

    assert commits("--label", "chip=npu") == ["b", "c"]
    assert commits("--label", "chip=npu", "--label", "commit=c") == ["c"]
    assert commits("--recipe", "modules") == ["a", "b"]


def test_a_choice_of_nothing_suggests_what_there_is(url):
    assert "Qwen3Attention" in run("history", url, "--module", "Qwen3Atention", status=3).stderr
    assert "chip=npu" in run("history", url, "--label", "chip=tpu", status=3).stderr


def test_the_terminal_has_the_latest_run_first(url):
    lines = run("history", url, "--top", "1").stdout.splitlines()
    assert "commit=c" in lines[-2] and "2 more rows" in lines[-1] and max(map(len, lines)) <= 80


def test_a_database_of_version_1_opens_and_takes_more_runs(tmp_path):
    shutil.copyfile(STORED, path := tmp_path / "results #1.db")
    run("history", path, "-o", path, status=2)
    assert path.read_bytes() == STORED.read_bytes()
    run("modules", PAIR / "npu", "-o", path)
    run("calibrate", "--baseline", PAIR / "gpu.sqlite", PAIR / "npu", "-o", path)
    tables = report("history", path, "--module", "Qwen3Attention")["tables"]
    for table, figure, under in [("runs", "device_ns", ""), ("modules", "total_ns", ATTENTION)]:
        expected = [per_step("npu", under, [0])] * 2 + [per_step("npu", under)] * 2
        assert [row[figure] for row in tables[table]] == pytest.approx(expected)


def test_what_is_no_history(tmp_path):
    (tmp_path / "empty.db").touch()
    (tmp_path / "notes.db").write_text("my notes")
    causes = {"absent.db": "no such file", "empty.db": "holds no run", "notes.db": "not a database", "": "regular file"}
    for name, cause in causes.items():
        assert cause in run("history", tmp_path / name, status=3).stderr
    assert "not a result database" in run("history", PAIR / "gpu.sqlite", status=3).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty.db", "notes.db"]


def test_a_password_is_never_printed(url, tmp_path):
    if url.startswith("sqlite"):  # With no server, then.
        shown = run("history", f"postgresql://tester:hunter2@/absent?host={tmp_path}", status=3).output
    else:
        shown = run("history", url.replace("tester@", "tester:hunter2@"), "--format", "json").output
    assert "tester" in shown and "hunter2" not in shown
