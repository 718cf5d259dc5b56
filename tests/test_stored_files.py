"""Files that released versions wrote, kept unchanged in tests/stored. Each must open whole."""

import json
import shutil

import pytest

from support import ROOT, SAMPLES, report, run

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("name", ["pair_v2.json", "projection_v2.json"])
def test_a_baseline_of_version_2_is_stored_again_with_every_figure(name):
    stored = json.loads((STORED / name).read_text())
    again = report("modules", STORED / name)
    for table in ("modules", "details", "timeline", "gaps", "other_modules", "other_details"):
        for old, new in zip(stored["tables"][table], again["tables"][table], strict=True):
            assert old.items() <= new.items(), table


def test_a_baseline_of_version_2_passes_its_own_capture():
    result = report("calibrate", "--baseline", STORED / "pair_v2.json", SAMPLES / "pair/npu", "--max-ratio", 1.001)
    assert result["summary"]["ratio"] == 1


def test_a_database_with_tables_of_version_2_is_read_and_added_to(tmp_path):
    database = shutil.copy(STORED / "results_with_baseline_v2.db", tmp_path / "results.db")
    run("modules", SAMPLES / "pair/npu", "-o", database, "--label", "run=third")
    runs = report("history", database)["tables"]["runs"]
    assert [one["labels"] for one in runs] == [["run=first"], ["run=second"], ["run=third"]]
    assert len({one["device_ns"] for one in runs}) == 1


def test_a_fitted_chip_keeps_its_fit():
    def error(chip):
        return report("simulate", "check", SAMPLES / "demo/npu", "--chip", chip)["summary"]["mean_abs_error"]

    assert error(STORED / "fitted_v2.toml") < error("910B2")
