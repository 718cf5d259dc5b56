"""Fit AllReduce and the transport to their published times, leaving each point out in turn.

Usage: python tests/simulator/fit_links.py

It prints their errors, and the [all_reduce] and [spread] sections of the chip files.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import optimize

from msprof_cli.simulator.chip import BOUNDS
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.simulator.comm.fabric import Exchange, Fabric
from msprof_cli.simulator.cost.residuals import Spread

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.simulator import ALL_REDUCE_SIZES, PUBLISHED_ALL_REDUCES, PUBLISHED_BANDWIDTHS

# Round figures to start from, so that no fit has seen the point that it leaves out.
ALL_REDUCE = {"small_us": 2, "small_us_per_rank": 0.5, "small_efficiency": 0.3}
ALL_REDUCE |= {"large_us": 100, "large_efficiency": 0.6, "link_efficiency": 0.9}
LINK = {"efficiency": 0.8, "issue_us": 0.8, "gap_us": 0.3}
BATCH_BYTES = 128 << 20


def times_of(fabric, points):
    return np.array([fabric.route(exchange, tuple(range(ranks))).duration_ns for exchange, ranks, _ in points])


def fitted(chip, server_size, section, start, points):
    """A fabric with the section's figures fitted. A point is an exchange, its ranks and its time."""
    names, measured = [f"{section}.{key}" for key in start], np.array([point[2] for point in points])

    def fabric(values):
        return Fabric(chip.with_figures(dict(zip(names, values, strict=True)), "Trial"), server_size)

    def errors(values):
        return times_of(fabric(values), points) / measured - 1

    # Times are whole nanoseconds, so the solver needs steps that change them.
    options = {"diff_step": 0.01, "x_scale": list(start.values()), "loss": "soft_l1", "f_scale": 0.05}
    bounds = [BOUNDS[name].least for name in names], [BOUNDS[name].most for name in names]
    return fabric(optimize.least_squares(errors, list(start.values()), bounds=bounds, **options).x)


def left_out(chip, server_size, section, start, points):
    fabrics = (fitted(chip, server_size, section, start, points[:at] + points[at + 1 :]) for at in range(len(points)))
    return [times_of(fabric, [point])[0] for fabric, point in zip(fabrics, points, strict=True)]


def report(family, predicted, points, places):
    predicted, places = np.array(predicted), np.array(places, float)
    logs = np.log(predicted / [point[2] for point in points])
    others = [np.arange(len(logs)) != at for at in range(len(logs))]
    widths = [Spread.of(logs[kept], np.full(kept.sum(), np.inf), places[kept], []).width for kept in others]
    print(
        f"\n# {len(logs)} points, error {abs(np.expm1(logs)).mean():.1%}, {(abs(logs) <= widths).mean():.0%} in range"
    )
    spread = Spread.of(logs, np.full(len(logs), np.inf), places, ["any"])
    print(f'[spread.{family}]\nwidth = {spread.width:.3f}\nshort_us = 0\ntypes = ["any"]')
    print(f"least = {list(map(int, spread.least))}\nmost = {list(map(int, spread.most))}")


def all_reduce():
    points = [
        (Exchange("all_reduce", "tp", size, "int8"), ranks, 1000 * us)
        for ranks, times in PUBLISHED_ALL_REDUCES.items()
        for size, us in zip(ALL_REDUCE_SIZES, times, strict=True)
    ]
    problem = load_chip("A3"), None, "all_reduce", ALL_REDUCE, points
    chip = fitted(*problem).chip
    print("[all_reduce]")
    for key in ALL_REDUCE:
        print(f'{key} = {{ value = {chip[f"all_reduce.{key}"]:.3g}, source = "allreduce" }}')
    report("all_reduce", left_out(*problem), points, [(sent.size_bytes, ranks, 1, 1) for sent, ranks, _ in points])


def transport():
    predicted, points = [], []
    blocks = [Exchange("send", "next", 16384 << at, "int8", entries=BATCH_BYTES // (16384 << at)) for at in range(8)]
    for (chip, link), rates in PUBLISHED_BANDWIDTHS.items():
        own = [(block, 2, BATCH_BYTES / rate) for block, rate in zip(blocks, rates, strict=True)]
        server_size, section = (1, "network") if link == "roce" else (2, "server")
        predicted += left_out(load_chip(chip), server_size, section, LINK, own)
        points += own
    report("transport", predicted, points, [(block.size_bytes, BATCH_BYTES, 1, 1) for block, _, _ in points])


if __name__ == "__main__":
    all_reduce()
    transport()
