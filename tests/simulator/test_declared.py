"""Every report of the simulator has just the tables and fields that are declared for it, in their order."""

import pytest

from msprof_cli import schema
from support import declared, report
from support.simulator import write_kernels

COMMANDS = [
    "model --chip A3 --model tiny --mode training --dp 2 --baseline A100 -o OUT "
    "--slow-module RMSNorm --late-rank 1 --slow-link 0-1 --ai-cpu RotaryEmbedding",
    "model --chip H100 --model tiny --mode decode",
    "op exponential --chip 910B2 --chrome OUT",
    "op sum --chip 910B2",
    "op matmul --chip 910B2",
    "transport --chip 910B2 --sizes 4M --qps 4",
    "transport --chip A100 --sizes 4M --link hccs",
    "collective all_gather --chip 910B2 --ranks 16 --sizes 1M",
    "replay CAPTURE --chip 910B2",
    "check CAPTURE --chip 910B2",
    "fit CAPTURE --chip 910B2",
]
KERNELS = [
    ("MatMulV2", "AI_CORE", 40, "1024,1024;1024,1024", "1024,1024"),
    ("Add", "AI_VECTOR_CORE", 1, "4096,4096;4096,4096", "4096,4096"),
    ("Sort", "AI_VECTOR_CORE", 9, "8", "8"),
]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_report_is_as_declared(command, tmp_path):
    paths = {"OUT": tmp_path / "out", "CAPTURE": write_kernels(tmp_path / "kernel_details.csv", KERNELS)}
    found = report("simulate", *(paths.get(word, word) for word in command.split()))
    declared.check_declared(found)
    assert list(found["tables"]) == schema.table_names(found["recipe"])
    for name, rows in {"summary": [found["summary"]], **found["tables"]}.items():
        assert rows or ("hccs" in command and name == "requests")
        assert all(list(row) == schema.declared(found["recipe"], name).names() for row in rows)
