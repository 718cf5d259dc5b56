"""The 80% ranges, and the chip files that state them."""

import math

import numpy as np
import pytest

from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.simulator.cost.residuals import Spread, range_factors
from support import ROOT, report, run

STORED = ROOT / "tests" / "stored" / "chip_v2.toml"
RELEASED_MATMUL = """
version = 1
base = "910B2"
[matmul]
fixed_us = 6.15
compute_efficiency = 1
memory_efficiency = 0.79
cache_share = 0.29
flops_per_cache_byte = 56.6
ramp_k = 82
ns_per_k = 1.25
overlap = 3
"""


def matmul(chip, m, n, k, dtype="bf16"):
    shapes = "--shape", f"{m},{k}", "--shape", f"{k},{n}"
    return report("simulate", "op", "matmul", "--chip", chip, *shapes, "--dtype", dtype)["summary"]


def width(row):
    assert row["high_ns"] / row["duration_ns"] == pytest.approx(row["duration_ns"] / row["low_ns"], rel=1e-3)
    return math.log(row["high_ns"] / row["duration_ns"])


def test_a_range_widens_far_from_the_measurements_and_for_a_type_that_has_none():
    assert width(matmul(STORED, 512, 512, 512)) == pytest.approx(0.1, abs=1e-3)
    assert width(matmul(STORED, 4096, 512, 512)) == pytest.approx(math.hypot(0.1, 2 * 0.12), abs=1e-3)
    assert width(matmul(STORED, 512, 512, 512, "fp32")) == pytest.approx(0.5, abs=1e-3)


def test_a_range_widens_where_a_figure_is_assumed(tmp_path):
    chip = tmp_path / "chip.toml"
    chip.write_text(STORED.read_text().replace("ramp_k = 50", 'ramp_k = { value = 50, source = "Assumed" }'))
    assert width(matmul(chip, 512, 512, 512)) == pytest.approx(math.hypot(0.1, 0.2), abs=1e-3)


def test_a_range_holds_four_fifths_of_new_times_both_short_and_long():
    random, ns = np.random.default_rng(0), np.tile([4e3, 1e6], 2000)
    seen, unseen = random.normal(0, np.where(ns < 1e4, 0.2, 0.05), (2, len(ns)))
    places = np.ones((len(ns), 4))
    factors = range_factors(Spread.of(seen, ns, places, ["fp32"]), ns, places, "fp32", assumed=False)
    inside = abs(unseen) <= np.log(factors)
    assert (inside[::2].mean(), inside[1::2].mean()) == pytest.approx((0.8, 0.8), abs=0.05)


def test_a_version_2_chip_file_opens_whole():
    chip = load_chip(STORED)
    assert (chip["int8_matmul.fixed_us"], chip["vector.cast_factor"], chip["matmul.wake_us"]) == (12, 2, 2)
    assert chip["int8_matmul.ramp_k"] == 50
    assert chip.figures["attention.fixed_us"].source == "Assumed equal to the 910B2's"
    rows = report("simulate", "collective", "--chip", STORED, "--ranks", 4, "--sizes", "30000,30000000")
    # The A100 has 6 us for any collective and links of 300 GB/s. Small: 10 + 4 + 1 us. Large: 200 + 400 us.
    assert [row["duration_ns"] for row in rows["tables"]["sizes"]] == [21_000, 606_000]


def test_a_version_1_section_in_full_gives_the_times_that_its_release_gave(tmp_path):
    chip = tmp_path / "chip.toml"
    chip.write_text(RELEASED_MATMUL)
    assert matmul(chip, 8, 512, 4096)["duration_ns"] == 11470
    assert matmul(chip, 300, 7168, 1024, "int8")["duration_ns"] == 16650


@pytest.mark.parametrize("change", [("width = 0.1", "width = -1"), ("[16, 256, 256, 1]", "[16]"), ("short_us = 0", "")])
def test_a_bad_spread_is_refused(tmp_path, change):
    chip = tmp_path / "chip.toml"
    chip.write_text(STORED.read_text().replace(*change))
    assert "spread 'matmul' needs" in run("simulate", "op", "matmul", "--chip", chip, status=3).stderr


def test_communication_that_was_not_measured_has_a_wider_range():
    def spans(command):
        (row,) = report("simulate", *command.split(), "--sizes", "1M")["tables"]["sizes"]
        assert row["low_ns"] < row["duration_ns"] < row["high_ns"]
        return row["high_ns"] / row["low_ns"]

    assert spans("transport --chip A3") < spans("transport --chip A3 --qps 8") < spans("transport --chip A100")
    assert spans("collective --chip A3") < spans("collective all_gather --chip A3") < spans("collective --chip A100")
