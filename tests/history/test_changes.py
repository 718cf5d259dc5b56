"""Changes are between like steps, and no mean holds a warm-up. The runs are made up, so their times are known."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from support import ROOT, public, report, run
from support.scene import Scene
from support.scene_files import kineto

BOTH_RECIPES = pytest.mark.parametrize("recipe", ["modules", "calibrate"])


def layers(us, count=2, rows=64, name="Layer"):
    def forward(scene):
        with scene.module(f"{name}Model"):
            for _ in range(count):
                with scene.module(name), scene.module(f"{name}Linear"):
                    scene.op("aten::mm", "gemm_bf16", us, dims=[[rows, 64], [64, 64]])

    return forward


def served(label, us):
    def forward(scene):
        with scene.range("step", f"step[{label} bs=8]"):
            layers(us)(scene)

    return forward


@pytest.fixture
def store(tmp_path):
    def store(recipe, *runs):
        """Each run is a list of steps. `calibrate` sets it against itself."""
        for steps in runs:
            scene = Scene()
            for number, forward in enumerate(steps):
                with scene.step(number):
                    forward(scene)
                    scene.synchronise()
            path = kineto(tmp_path / "trace.json", scene)
            baseline = ["--baseline", path] if recipe == "calibrate" else []
            run(recipe, *baseline, path, "-o", tmp_path / "results.db")
        return tmp_path / "results.db"

    return store


def latest(database, module="Layer"):
    tables = report("history", database, "--module", module)["tables"]
    return tables["runs"][-1], tables["modules"][-1]


def test_a_database_of_the_last_release_with_another_mix(tmp_path):
    path = shutil.copyfile(public("cases/history_mix/results.db"), tmp_path / "results.db")
    for row in latest(path, "MLP"):
        assert (row["change_share"], row["change_basis"]) == (pytest.approx(0.3), "other mix")
    assert "in like steps it is +30.0%" in " ".join(run("history", path).stdout.split())

    # Today's columns are added to its tables.
    run("modules", public("cases/history_mix/second.json"), "-o", path)
    for row in latest(path, "MLP"):
        assert (row["change_share"], row["overall_share"]) == pytest.approx((0, 0.3))


@BOTH_RECIPES
def test_kinds_are_weighed_as_in_the_earlier_run(store, recipe):
    before = [served("EXTEND", 1000), served("DECODE", 100)] * 3
    after = [served("DECODE", 200)] * 3 + [served("EXTEND", 1000)] + [served("DECODE", 200)] * 3
    step, module = latest(store(recipe, before, after))
    assert step["change_share"] == pytest.approx(1200 / 1100 - 1)
    assert module["change_share"] == (pytest.approx(1200 / 1100 - 1) if recipe == "modules" else None)


@BOTH_RECIPES
def test_no_change_where_no_kind_pairs(store, recipe):
    for row in latest(store(recipe, [served("EXTEND", 1000)] * 4, [served("DECODE", 100)] * 4)):
        assert (row["change_share"], row["change_basis"]) == (None, "no like steps")


@BOTH_RECIPES
@pytest.mark.parametrize("other", [{"count": 4}, {"rows": 128}, {"name": "Block"}], ids=str)
def test_no_change_between_runs_of_other_work(store, recipe, other):
    path = store(recipe, [layers(100)] * 4, [layers(100, **other)] * 4)
    row = report("history", path)["tables"]["runs"][-1]
    assert (row["change_share"], row["change_basis"]) == (None, "other work")
    assert "%" not in run("history", path).stdout


def test_letters_do_not_pair_kinds(tmp_path):
    for side in ("baseline", "candidate"):
        run("modules", public(f"cases/letters_mispaired/{side}.json"), "-o", tmp_path / "results.db")
    assert report("history", tmp_path / "results.db")["tables"]["runs"][-1]["change_share"] == pytest.approx(0.3, 0.02)


def forget_steady_steps(database, recipe):
    """Release 0.1.0 had no such column."""
    with closing(sqlite3.connect(database)) as connection, connection:
        if "steady" in [row[1] for row in connection.execute(f"PRAGMA table_info(msprof_{recipe}__timeline)")]:
            connection.execute(f"UPDATE msprof_{recipe}__timeline SET steady = NULL")


@pytest.mark.parametrize("is_older", [False, True])
def test_a_warm_up_is_in_no_mean(store, is_older):
    path = store("modules", [layers(5000)] + [layers(1000)] * 5, [layers(1100)] * 6)
    if is_older:
        forget_steady_steps(path, "modules")
    tables = report("history", path, "--module", "Layer")["tables"]
    assert [row["device_ns"] for row in tables["runs"]] == pytest.approx([2_000_000, 2_200_000])
    assert [row["total_ns"] for row in tables["modules"]] == pytest.approx([2_000_000, 2_200_000])
    assert tables["runs"][0]["wall_ns"] == pytest.approx(2_000_000, rel=0.02)
    assert tables["runs"][1]["change_share"] == pytest.approx(0.1)


def test_the_autotuning_that_the_last_release_stored_is_in_no_mean():
    """It holds `modules` of each side of cases/autotune_hides_regression, then `calibrate` of the two."""
    tables = report("history", ROOT / "tests/stored/results_with_warm_up.db", "--module", "*")["tables"]
    assert [row["device_ns"] for row in tables["runs"]] == pytest.approx([2e6, 3e6, 3e6], rel=0.02)
    assert [row["change_share"] for row in tables["runs"][1:]] == pytest.approx([0.5, 0], abs=0.02)
    assert tables["runs"][-1]["ratio"] is None
    assert max(row["total_ns"] or 0 for row in tables["modules"]) < 3.1e6


def test_a_graph_s_replay_does_the_work_of_its_eager_run(tmp_path):
    for name in ("graph", "eager"):
        run("modules", public(f"kineto/mlp_{name}_rtx5080.json.gz"), "-o", tmp_path / "results.db")
    before, after = report("history", tmp_path / "results.db")["tables"]["runs"]
    assert after["change_share"] == pytest.approx(after["device_ns"] / before["device_ns"] - 1)
