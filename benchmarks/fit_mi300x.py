"""Fit the MI300X's efficiencies to three models that were captured on it and on an H100, and test that fit.

    python -m benchmarks.fit_mi300x FOLDER

FOLDER holds {bert,qwen,timesformer}_{h100,mi300}.json.gz, from AMD's TraceLens. Each pair is projected both ways with
figures that were fitted to the other two. The figures that are printed last, fitted to all three, are the chip file's.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from msprof_cli.profile.load import Digests, Loading, load_profiles
from msprof_cli.profile.model import Selection
from msprof_cli.profile.weights import MeanStep
from msprof_cli.recipes.simulate.projection.factors import LIKELY, kernel_factors
from msprof_cli.recipes.simulate.projection.recipe import simulate_project
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.simulator.cost.fitting import adjust_figures

MODELS = ("qwen", "timesformer", "bert")
# Three captures can tell only a few figures apart. The rest stay those of any GPU.
FIGURES = (
    *("matmul.compute_efficiency", "matmul.memory_efficiency", "matmul.fixed_us"),
    *("vector.memory_efficiency", "vector.fixed_us"),
)
H100 = load_chip("H100")


def details_of(path):
    (profile,) = load_profiles([(path, Selection())], Loading(), Digests())
    return MeanStep.of(profile, None).details


def fitted(pairs):
    """To the time of the matrix work and of the rest, in each pair."""
    any_gpu = load_chip("B200")  # It has only the figures that are assumed for every GPU.
    start = load_chip("MI300X").with_figures({name: any_gpu[name] for name in FIGURES}, "assumed")

    def errors_of(chip):
        errors = []
        for here, there in pairs:
            projected_ns = here["total_ns"] * kernel_factors(here, H100, chip)[0][:, LIKELY]
            sums = [
                ns.groupby(rows["category"] == "matmul").sum()
                for ns, rows in ((projected_ns, here), (there["total_ns"], there))
            ]
            errors += np.log(sums[0] / sums[1]).tolist()
        return np.array(errors)

    return adjust_figures(start, FIGURES, errors_of, "pairs")


def write_chip(chip, path):
    figures = (f'{name} = {{ value = {chip[name]}, source = "pairs" }}' for name in FIGURES)
    path.write_text("\n".join(['version = 2\nbase = "MI300X"\nsources.pairs = "Fitted"', *figures]))
    return path


def left_out_in_turn(folder):
    paths = {model: [folder / f"{model}_{side}.json.gz" for side in ("h100", "mi300")] for model in MODELS}
    pairs = {model: [details_of(path) for path in sides] for model, sides in paths.items()}
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for model in MODELS:
            chip = write_chip(
                fitted([pairs[other] for other in MODELS if other != model]), Path(scratch, "MI300X.toml")
            )
            out = simulate_project(paths[model][0], chip=chip).summary
            back = simulate_project(paths[model][1], chip="H100", from_chip=chip).summary
            for way, summary, real_ns in (("out", out, back["measured_ns"]), ("back", back, out["measured_ns"])):
                times = {name: summary[f"{name}_ns"] / 1e6 for name in ("measured", "projected", "low", "high")}
                rows.append({"model": model, "way": way, **times, "real": real_ns / 1e6})
    table = pd.DataFrame(rows)
    table["error"], table["unchanged"] = (table[name] / table["real"] - 1 for name in ("projected", "measured"))
    return table, pairs


def main(folder):
    table, pairs = left_out_in_turn(folder)
    print(table.round(3).to_string(index=False))
    print(table[["error", "unchanged"]].abs().mean().round(3).to_string())
    chip = fitted(list(pairs.values()))
    print({name: chip[name] for name in FIGURES})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
