"""Measure the matmul model and `simulate fit` on NVIDIA's published times, which cover far more shapes than Ascend's.

Usage: python tests/simulator/check_with_gpu_times.py CHIP PATH/TO/gemm_perf.parquet

The tables are in the aiconfigurator-core 0.12.0 wheel (Apache-2.0), under systems/data/*_sxm/gemm/vllm.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

from msprof_cli.simulator.chip_file import load_chip, render_chip

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import report
from support.simulator import PUBLISHED_MATMULS, figures_fitted_to, write_matmuls

SIZES = ["m", "n", "k"]


def read_times(path):
    table = pd.read_parquet(path).query(
        "gemm_dtype == 'bfloat16' and m <= 16384 and 256 <= n <= 16384 and 256 <= k <= 16384"
    )
    return (table.groupby(SIZES)["latency"].median() * 1000).round(3)


def rows_of(times):
    return [(*map(int, sizes), us) for sizes, us in times.items()]


def main(chip, path):
    times = read_times(path)
    with tempfile.TemporaryDirectory() as scratch:
        table, fitted = Path(scratch) / "kernel_details.csv", Path(scratch) / "fitted.toml"

        def show(title, reference, seen):
            write_matmuls(table, rows_of(times.drop(seen.index)))
            summary = report("simulate", "check", table, "--chip", reference)["summary"]
            print(f"{title}: {summary['mean_abs_error']:.1%} on {summary['kernels']:,} other shapes")

        # This is the sample that the shipped figures were fitted to.
        show("As shipped", chip, times.sample(1000, random_state=1))
        seen = times.loc[[row[:3] for row in PUBLISHED_MATMULS]]
        fitted.write_text(render_chip(figures_fitted_to(rows_of(seen), load_chip(chip))))
        show("Figures from the 20 shapes of the 910B's table", fitted, seen)
        seen = times.sample(300, random_state=0)
        report("simulate", "fit", write_matmuls(table, rows_of(seen)), "--chip", "910B2", "-o", fitted)
        show("The 910B2 after `fit` on 300 shapes", fitted, seen)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
