"""Fit the figures of the shipped Ascend chips to the public measurements, and print their errors on held-out ones.

Usage: python tests/simulator/fit_shipped.py DATA [FAMILY...]

DATA holds timings_910b.csv and the captures under ascend/. This rewrites chips/_910b_kernels.toml.
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprof_cli.recipes.simulate.measured import read_measured
from msprof_cli.simulator.chip import KERNEL_FAMILIES, Figure
from msprof_cli.simulator.chip_file import load_chip, render_chip
from msprof_cli.simulator.cost.demand import Demand, Demands, precision_of
from msprof_cli.simulator.cost.estimates import predict_ns
from msprof_cli.simulator.cost.fitting import Sample, adjust_figures, fit_chip, telling_figures
from msprof_cli.simulator.cost.residuals import Spread, range_factors

TABLE = "timings_910b.csv", "910B2"
QWEN3, ALEXNET = ("ascend/qwen3_tables/rank_0_ascend_pt", "910B4"), ("ascend/alexnet_db_level1", "910B2")
MLP = "ascend/mlp_text_2026", "910B3"
OF_TABLE = "a fifth of the 910B's times in hudingyi688/aiconfigurator-npu@90d7765"
OF_CAPTURES = "public captures from Ascend/msinsight@4e16fca and hicann/oam-tools"
# Round figures to start from, so that no fold has seen its held-out rows.
MATMUL = {"fixed_us": 3, "compute_efficiency": 0.9, "memory_efficiency": 0.7, "cache_share": 0.3, "ramp_k": 50}
MATMUL |= {"flops_per_cache_byte": 50, "ns_per_k": 1, "overlap": 6, "row_rereads": 0.5, "few_rows_ns_per_k": 1}
ATTENTION = {"fixed_us": 30, "compute_efficiency": 0.5, "memory_efficiency": 0.7, "least_us": 20, "ramp_keys": 500}
STARTS = {
    "matmul": MATMUL | {"least_us": 3, "wake_us": 2},
    "int8_matmul": MATMUL | {"fixed_us": 10, "wake_us": 20, "input_passes": 1, "output_passes": 1, "least_us": 0},
    "convolution": {"fixed_us": 20, "compute_efficiency": 0.9, "memory_efficiency": 0.7},
    "attention": ATTENTION | {"block_keys": 500},
    "decode_attention": ATTENTION | {"cache_share": 0.5, "cache_reach": 1, "ns_per_kv_head": 50},
    "moe": {"fixed_us": 30, "compute_efficiency": 0.8, "memory_efficiency": 0.7, "overlap": 3},
    "vector": {"fixed_us": 1, "memory_efficiency": 0.7, "cache_share": 0.5, "wake_us": 3, "fp32_coldness": 0.3},
}
STARTS["vector"] |= {"layout_us": 10, "reduction_us": 5, "pooling_us": 20, "pooling_factor": 3, "int64_us": 1}
SOURCES = {"convolution": [ALEXNET], "vector": [QWEN3, ALEXNET, MLP], "attention": [TABLE, QWEN3]}
FOLDS = 5
# A shape of the smaller capture would otherwise count for little beside one that ran 28 times.
LEAST_CALLS = 4


class Shape(NamedTuple):
    chip: str
    demand: Demand
    times: np.ndarray
    is_table_row: bool


class Batch:
    """Measured shapes, ready to be costed with any figures."""

    def __init__(self, shapes):
        groups = {}
        for shape in shapes:
            groups.setdefault((shape.chip, shape.demand.kind, shape.demand.dtype), []).append(shape)
        self.chips = {name: load_chip(name) for name in {shape.chip for shape in shapes}}
        self.groups = [(key[0], Demands.of([shape.demand for shape in own])) for key, own in groups.items()]
        self.shapes = [shape for own in groups.values() for shape in own]
        self.calls = [len(shape.times) for shape in self.shapes]
        self.times = np.concatenate([shape.times for shape in self.shapes])
        self.places = np.repeat(np.concatenate([work.places for _, work in self.groups]), self.calls, axis=0)

    def samples(self):
        ends = np.cumsum([len(work.flops) for _, work in self.groups])[:-1]
        medians = np.split(np.array([np.median(shape.times) for shape in self.shapes]), ends)
        calls = np.split(np.array(self.calls, float), ends)
        return [Sample(work, *own) for (_, work), *own in zip(self.groups, medians, calls, strict=True)]

    def predicted(self, model):
        kernels = {name: figure for name, figure in model.figures.items() if not name.startswith("hardware")}
        on = {name: replace(model, figures=kernels | hardware_of(chip)) for name, chip in self.chips.items()}
        return np.repeat(np.concatenate([predict_ns(on[chip], work) for chip, work in self.groups]), self.calls)


def hardware_of(chip):
    return {name: figure for name, figure in chip.figures.items() if name.startswith("hardware")}


def shapes_of(data, family):
    for path, chip in SOURCES.get(family, [TABLE]):
        measured = read_measured(data / path)
        for row, demand in enumerate(measured.demands):
            if isinstance(demand, Demand) and demand.family == family:
                times = measured.duration_ns[measured.shape_of == row].astype(float)
                # Attention has only two shapes in a capture: enough for its one figure, and no more.
                yield Shape(chip, demand, times[:3] if family == "attention" else times, path == TABLE[0])


def fitted(start, batch, source="Trial"):
    """Each call counts by its relative error, as in `check`, and by its share of the time, which keeps sums right."""
    weights = np.repeat([max(1, LEAST_CALLS / calls) ** 0.5 for calls in batch.calls], batch.calls)
    is_vector = batch.shapes[0].demand.family == "vector"
    weights = weights * (1 + 0.3 * batch.times / batch.times.mean()) ** 0.5 if is_vector else 1
    names = telling_figures(start, batch.samples())
    return adjust_figures(start, names, lambda trial: weights * (batch.predicted(trial) / batch.times - 1), source)


def held_out(start, shapes):
    """Each fold, its times by the figures of the other folds, and a chip after `fit` on those folds' table rows."""
    folds = np.random.default_rng(0).permutation(len(shapes)) % FOLDS
    for fold in range(FOLDS):
        seen, unseen = (
            Batch([s for s, f in zip(shapes, folds, strict=True) if (f == fold) == side]) for side in (0, 1)
        )
        model = fitted(start, seen)
        rows = [shape for shape in seen.shapes if shape.is_table_row]
        yield unseen, unseen.predicted(model), fit_chip(model, Batch(rows).samples(), "Trial")[0] if rows else None


def spread_of(folds):
    batches, predicted = [fold[0] for fold in folds], np.concatenate([fold[1] for fold in folds])
    times, places = (np.concatenate([getattr(batch, name) for batch in batches]) for name in ("times", "places"))
    types = [precision_of(shape.demand.dtype) for batch in batches for shape in batch.shapes]
    spread = Spread.of(np.log(predicted / times), predicted, places, types)
    return spread._replace(width=round(spread.width, 3))


def covered(spread, batch, predicted):
    factors = range_factors(spread, predicted, batch.places, spread.types[0] if spread else "", assumed=False)
    return abs(np.log(predicted / batch.times)) <= np.log(factors)


def described(outcomes):
    """Each outcome is a batch, its predicted times and their spread."""
    errors = np.concatenate([predicted / batch.times - 1 for batch, predicted, _ in outcomes])
    inside = np.concatenate([covered(spread, batch, predicted) for batch, predicted, spread in outcomes])
    return f"{len(errors)} times, error {abs(errors).mean():.1%}, {inside.mean():.0%} in range"


def report(family, folds):
    shipped = [(*fold[:2], spread_of(folds[:at] + folds[at + 1 :])) for at, fold in enumerate(folds)]
    tuned = [(batch, batch.predicted(chip), chip.spreads.get(family)) for batch, _, chip in folds if chip]
    print(f"{family}: {described(shipped)}", *([f"after fit: {described(tuned)}"] if tuned else []), sep="; ")


def main(data, *families):
    chip = load_chip("910B2")
    figures = {name: figure for name, figure in chip.figures.items() if name.split(".")[0] in KERNEL_FAMILIES}
    spreads = {name: spread for name, spread in chip.spreads.items() if name in KERNEL_FAMILIES}
    for family in families or STARTS:
        # Only a convolution takes figures from another family's fit.
        kept = figures if family == "convolution" else {}
        start = replace(chip, figures=hardware_of(chip) | kept, spreads={})
        start = start.with_figures({f"{family}.{key}": value for key, value in STARTS[family].items()}, "Round")
        shapes = list(shapes_of(Path(data), family))
        folds = list(held_out(start, shapes))
        report(family, folds)
        sources = dict.fromkeys(OF_TABLE if source == TABLE else OF_CAPTURES for source in SOURCES.get(family, [TABLE]))
        model = fitted(start, Batch(shapes), f"Fitted to {' and '.join(sources)}")
        figures = {name: figure for name, figure in figures.items() if not name.startswith(f"{family}.")}
        own = {name: figure for name, figure in model.figures.items() if name.startswith(f"{family}.")}
        figures |= {name: Figure(float(f"{round(f.value, 3):.3g}"), f.source) for name, f in own.items()}
        spreads[family] = spread_of(folds)
    text = render_chip(replace(chip, name="910B kernels", figures=figures, spreads=spreads))
    heading = "# The kernels of the 910B and the A3. tests/simulator/fit_shipped.py writes this file.\n"
    chip.path.with_name("_910b_kernels.toml").write_text(heading + text)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
