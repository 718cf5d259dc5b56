"""Simulated profiles and measured kernel tables for tests."""

import csv
import json

import numpy as np

from msprof_cli.simulator.cost.demand import Demands, demand_of
from msprof_cli.simulator.cost.fitting import Sample, fit_figures
from msprof_cli.simulator.kernel import Kernel, Tensor
from support import ROOT, report

# bf16 matmul times in us on a 910B with N = K, from hudingyi688/aiconfigurator-npu@90d7765.
PUBLISHED_MATMULS = [
    (m, side, side, time)
    for m, times in {
        1: (5.20, 8.68, 22.99, 101.83),
        128: (9.27, 9.69, 35.75, 125.52),
        1024: (7.11, 15.17, 133.28, 492.40),
        4096: (9.25, 46.56, 438.27, 1815.17),
        8192: (10.96, 86.23, 844.18, 3527.71),
    }.items()
    for side, time in zip((256, 1024, 4096, 8192), times, strict=True)
]
# GB/s for blocks of 16 KiB to 2 MiB, from hicann/hixl@9ed283b, benchmarks/performance_en.md.
PUBLISHED_BANDWIDTHS = {
    ("910B2", "roce"): (18.306, 22.746, 23.404, 23.520, 23.565, 23.597, 23.596, 23.731),
    ("910B2", "hccs"): (8.903, 12.778, 15.780, 17.787, 19.018, 19.680, 20.031, 20.284),
    ("A3", "roce"): (18.216, 22.999, 23.540, 23.607, 23.753, 23.785, 23.771, 23.854),
    ("A3", "hccs"): (18.018, 36.710, 70.133, 122.422, 156.034, 161.101, 161.185, 164.610),
}
# AllReduce in us, probably on an A3, from hudingyi688/aiconfigurator-npu@c8a56e0.
ALL_REDUCE_SIZES = [kib << 10 for kib in (4, 64, 1024, 4096, 16384, 65536, 524288)]
PUBLISHED_ALL_REDUCES = {
    2: (3.06, 4.71, 24.16, 146.20, 184.44, 590.63, 4778.77),
    4: (4.33, 5.96, 25.36, 84.93, 244.38, 538.07, 4256.43),
    8: (5.16, 8.37, 23.04, 71.22, 341.87, 661.75, 4812.04),
    16: (14.37, 18.94, 29.74, 72.84, 295.96, 833.08, 5318.33),
}
# The shipped figures have seen the times that they are tested on, so a fair test starts again from round ones.
ROUND_FIGURES = {
    "matmul.fixed_us": 5,
    "matmul.compute_efficiency": 0.7,
    "matmul.memory_efficiency": 0.6,
    "matmul.cache_share": 0.2,
    "matmul.flops_per_cache_byte": 100,
    "matmul.ramp_k": 100,
    "matmul.ns_per_k": 1,
    "matmul.overlap": 2,
}
HEADER = ["Name", "Type", "Accelerator Core", "Start Time(us)", "Duration(us)"]
HEADER += ["Input Shapes", "Input Data Types", "Output Shapes", "Output Data Types"]
QWEN3_MOE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "head_dim": 128,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "sliding_window": None,
    "vocab_size": 151936,
}
STORED_CHIP = ROOT / "tests" / "stored" / "chip_v1.toml"


def simulate_model(folder, *options, chip="910B2", model="tiny"):
    """Write a profile to `folder`, and return its truth file."""
    report("simulate", "model", "--chip", chip, "--model", model, "-o", folder, *options)
    return json.loads((folder / "truth.json").read_text())


def assert_reads_as_its_truth(folder):
    truth = json.loads((folder / "truth.json").read_text())
    found = report("modules", folder, "--jobs", 1)
    keys = "rank", "kernels", "compute_ns", "comm_ns"
    assert [[rank[key] for key in keys] for rank in found["tables"]["ranks"]] == [
        [rank[key] for key in keys] for rank in truth["ranks"]
    ]
    ours = {(row["rank"], f"{row['phase']}:{row['path']}"): row["self_ns"] for row in found["tables"]["modules"]}
    expected = {(rank["rank"], owner): ns for rank in truth["ranks"] for owner, ns in rank["self_ns"].items()}
    assert {owner: ns for owner, ns in ours.items() if ns} == expected
    return found


def write_kernels(path, kernels):
    """A kernel_details.csv from rows of (type, core, us, input shapes, output shapes), all in bf16."""
    with path.open("w", newline="") as file:
        writer, start = csv.writer(file), 1000.0
        writer.writerow(HEADER)
        for op_type, core, time, inputs, outputs in kernels:
            types = [";".join(["DT_BF16"] * (shapes.count(";") + 1)) for shapes in (inputs, outputs)]
            name = f"aclnn{op_type}_{op_type}"
            writer.writerow(
                [name, op_type, core, f"{start:.3f}\t", time, f'"{inputs}"', types[0], f'"{outputs}"', types[1]]
            )
            start += time + 1
    return path


def write_matmuls(path, rows):
    """The same from rows of (M, N, K, us), stored as a linear layer stores them."""
    return write_kernels(
        path, [("MatMulV2", "AI_CORE", time, f"{m},{k};{n},{k}", f"{m},{n}") for m, n, k, time in rows]
    )


def matmul(*shapes):
    left, right, out = (Tensor(shape, "bf16") for shape in shapes)
    return demand_of(Kernel("MatMulV2", (left, right), (out,)))


def sample_of(rows):
    demands = [matmul((m, k), (n, k), (m, n)) for m, n, k, _ in rows]
    return Sample(Demands.of(demands), np.array([1000 * row[3] for row in rows]), np.ones(len(rows)))


def figures_fitted_to(rows, chip):
    return fit_figures(chip.with_figures(ROUND_FIGURES, "Round"), [sample_of(rows)], "Fitted")
