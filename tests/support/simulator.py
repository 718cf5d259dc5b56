"""Simulated profiles and measured kernel tables for tests."""

import csv
import json

import numpy as np

from msprof_cli.simulator.cost.demand import demand_of
from msprof_cli.simulator.cost.fitting import Sample, fit_figures
from msprof_cli.simulator.cost.roofline import Demands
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
    return Sample(Demands.of(demands), np.array([1000 * row[3] for row in rows]))


def figures_fitted_to(rows, chip):
    return fit_figures(chip.with_figures(ROUND_FIGURES, "Round"), [sample_of(rows)], "Fitted")
