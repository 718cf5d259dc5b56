"""Simulated profiles and measured kernel tables for tests."""

import csv
import json

from support import report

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
HEADER = (
    "Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes,Input Data Types,Output Shapes,"
    "Output Data Types"
).split(",")


def simulate_model(folder, *options, chip="910B2", model="tiny"):
    """Write a profile to `folder`, and return its truth file."""
    report("simulate", "model", "--chip", chip, "--model", model, "-o", folder, *options)
    return json.loads((folder / "truth.json").read_text())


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
