import numpy as np
import pytest

from support import report, run
from support.simulator import ALL_REDUCE_SIZES, PUBLISHED_ALL_REDUCES

# With these figures a step costs A ns, and the whole buffer NB ns to send and NG ns to reduce.
PLAIN_CHIP = """
version = 1
base = "910B2"
server = { gb_per_s = 10, efficiency = 1, latency_us = 50, issue_us = 0, gap_us = 0 }
network = { gb_per_s = 5, efficiency = 1, latency_us = 50, issue_us = 0, gap_us = 0 }
collective = { fixed_us = 0, reduce_gb_per_s = 40, copy_gb_per_s = 100 }
"""
N = 24 << 20
A, NB, NG, F = 50_000, N / 10, N / 40, 7 / 8


@pytest.fixture
def row_of(tmp_path):
    chip = tmp_path / "plain.toml"
    chip.write_text(PLAIN_CHIP)
    command = "simulate", "collective", "--chip", chip, "--sizes", N
    return lambda *options: report(*command, *options)["tables"]["sizes"][0]


@pytest.mark.parametrize(
    ("op", "algorithm", "ranks", "expected"),
    [
        ("reduce_scatter", "mesh", 8, A + NB / 8 + F * NG),
        ("all_gather", "mesh", 8, A + NB / 8),
        ("all_reduce", "mesh", 8, 2 * A + 2 * NB / 8 + F * NG),
        ("broadcast", "mesh", 8, 2 * A + 2 * NB / 8),
        ("reduce_scatter", "ring", 8, 7 * A + F * (NB + NG)),
        ("all_reduce", "ring", 8, 14 * A + 2 * F * NB + F * NG),
        ("broadcast", "ring", 8, 7 * (A + NB)),
        ("reduce_scatter", "rhd", 8, 3 * A + F * (NB + NG)),
        ("all_reduce", "rhd", 8, 6 * A + 2 * F * NB + F * NG),
        ("all_reduce", "rhd", 6, 6 * A + 3.5 * NB + 1.75 * NG),
        ("broadcast", "rhd", 6, 3 * (A + NB)),
        ("all_reduce", "nhr", 6, 6 * A + 5 / 6 * (2 * NB + NG)),
        ("broadcast", "nhr", 8, 6 * A + 2 * F * NB),
        ("all_to_all", "pairwise", 8, 7 * (A + NB / 8)),
    ],
)
def test_times_follow_hccls_formulas(row_of, op, algorithm, ranks, expected):
    assert row_of(op, "--algorithm", algorithm, "--ranks", ranks)["duration_ns"] == pytest.approx(expected, rel=1e-4)


def test_across_servers_each_rank_sends_its_share_over_the_network(row_of):
    copies, inner, outer = 2 * N / 100, 2 * A + 2 * NB / 8 + F * NG, 4 * A + 0.75 * (2 * N / 5 + NG) / 8
    assert row_of("--ranks", 32)["duration_ns"] == pytest.approx(copies + inner + outer, rel=1e-4)


@pytest.mark.parametrize(("op", "factor"), [("AllReduce", 2 * F), ("all-gather", F), ("broadcast", 1)])
def test_bandwidths_are_those_of_nccl_tests(row_of, op, factor):
    row = row_of(op)
    assert row["algorithm_gb_per_s"] == pytest.approx(N / row["duration_ns"], rel=1e-4)
    assert row["bus_gb_per_s"] == pytest.approx(factor * row["algorithm_gb_per_s"], rel=1e-4)


def test_the_shipped_all_reduce_suits_the_published_table():
    errors, inside = [], []
    for ranks, times in PUBLISHED_ALL_REDUCES.items():
        rows = report(
            "simulate", "collective", "--chip", "A3", "--ranks", ranks, "--sizes", ",".join(map(str, ALL_REDUCE_SIZES))
        )["tables"]["sizes"]
        errors += [abs(row["duration_ns"] / 1000 / time - 1) for row, time in zip(rows, times, strict=True)]
        inside += [row["low_ns"] <= 1000 * time <= row["high_ns"] for row, time in zip(rows, times, strict=True)]
    assert np.mean(errors) < 0.16
    assert 0.75 < np.mean(inside) < 0.9


def test_the_profile_pairs_up_across_servers(tmp_path):
    options = "--ranks", 4, "--devices-per-server", 2, "--sizes", "1M,8M"
    run("simulate", "collective", "--chip", "910B2", *options, "-o", tmp_path)
    found = report("match", tmp_path)["tables"]
    assert found["findings"] == []
    assert sorted(np.unique([call["exchange"] for call in found["calls"]], return_counts=True)[1]) == [4, 4]
