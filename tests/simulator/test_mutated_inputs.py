"""Damaged chip files, configurations and measurements. MUTATIONS=N tries N of each."""

import json
import os
import random
import re

import pytest
from click.testing import CliRunner

from msprof_cli.cli.main import main
from msprof_cli.simulator.chip_file import load_chip, render_chip
from support.simulator import PUBLISHED_MATMULS, QWEN3_MOE, STORED_CHIP, write_matmuls

MUTATIONS = int(os.environ.get("MUTATIONS", "15"))
NUMBERS = ["0", "1", "3", "-1", "0.001", "0.5", "1000000", "16777216", "1e308", "9" * 30, "nan"]
OTHERS = ['""', '"x"', "[]", "[[]]", "{}", "true", "null", "", "\0", "中", "[" * 5000]
MODEL = "model --layers 2 --steps 1"
TIMES = """op,dtype,m,n,k,batch,query_length,kv_length,heads,kv_heads,head_size,experts,top_k,time_us
matmul,int8,16,2048,512,,,,,,,,,20
attention,bf16,,,,2,1,256,8,2,64,,,50
moe,bf16,1,128,256,,,,,,,16,2,90
"""
CASES = {
    "stored.toml": ["op matmul --chip"],
    "whole.toml": [
        f"{MODEL} --model tiny --mode training --dp 8 --chip",
        "op exponential --chip",
        "transport --sizes 1M --chip",
        "collective --ranks 32 --sizes 1M --chip",
    ],
    "config.json": [f"{MODEL} --chip A3 --model", f"{MODEL} --mode training --chip H100 --model"],
    "kernel_details.csv": ["check --chip A3", "replay --chip A3", "fit --chip A3"],
    "times.csv": ["check --chip A3", "fit --chip A3"],
}


def mutated(text, chance):
    lines = text.splitlines(keepends=True)
    line = chance.randrange(len(lines))
    number, word = (chance.choice(list(re.finditer(pattern, text))) for pattern in (r"\b[\d.]+", r'"[^"]*"|\w+|\S'))
    return chance.choice(
        [
            *[text[: number.start()] + chance.choice(NUMBERS) + text[number.end() :]] * 4,
            *[text[: word.start()] + chance.choice(OTHERS) + text[word.end() :]] * 2,
            "".join(lines[:line] + lines[line + 1 :]),
            "".join(lines[: line + 1] + lines[line:]),
            text[: word.start()],
        ]
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_no_mutated_input_is_our_fault(tmp_path, name):
    path, chance, statuses = tmp_path / name, random.Random(0), set()
    text = {
        "stored.toml": STORED_CHIP.read_text(),
        "whole.toml": render_chip(load_chip("A3")),
        "config.json": json.dumps(QWEN3_MOE, indent=1),
        "kernel_details.csv": write_matmuls(path, PUBLISHED_MATMULS[:3]).read_text(),
        "times.csv": TIMES,
    }[name]
    for _ in range(MUTATIONS):
        path.write_text(mutated(text, chance), encoding="utf-8")
        arguments = ["simulate", *chance.choice(CASES[name]).split(), str(path)]
        result = CliRunner().invoke(main, [*arguments, "--format", chance.choice(["json", "table"])])
        assert result.exit_code in (0, 2, 3), f"{arguments}\n{path.read_text('utf-8')}\n{result.output}"
        assert "Traceback" not in result.output
        statuses.add(result.exit_code)
    assert {0, 3} <= statuses
