"""Options, chip files and model configurations, good and bad."""

import json
import re
import shlex
import textwrap
from types import ModuleType

import pytest

from msprof_cli.simulator.chip import SECTIONS
from msprof_cli.simulator.chip_file import load_chip, render_chip, shipped_chips
from msprof_cli.simulator.ops.registry import OPS
from msprof_cli.simulator.workload.architecture import PRESETS
from support import ROOT, report, run
from support.simulator import QWEN3_MOE, STORED_CHIP


def matmul_ns(chip, m, n, k):
    shapes = "--shape", f"{m},{k}", "--shape", f"{k}x{n}"
    return report("simulate", "op", "matmul", "--chip", chip, *shapes)["summary"]["duration_ns"]


@pytest.mark.parametrize("chip", shipped_chips())
def test_every_chip_runs_a_model_and_names_its_sources(chip):
    found = report("simulate", "model", "--chip", chip.lower(), "--model", "tiny", "--steps", 1)
    assert found["summary"]["step_ns"] > 0
    assert all(" " in row["source"] or "/" in row["source"] for row in found["tables"]["figures"])


def test_help_lists_the_chips_and_presets():
    shown = re.sub(r"\s", "", run("simulate", "model", "--help").stdout)
    assert {"910B2", "A3", "H100"} < set(shipped_chips())
    assert all(name in shown for name in (*shipped_chips(), *PRESETS))


def test_a_version_1_chip_file_opens_and_keeps_its_meaning(tmp_path):
    chip = load_chip(STORED_CHIP)
    assert (chip.name, chip.family) == ("Stored", "A2")
    assert chip.figures["hardware.memory_gb_per_s"] == (1000, "A data sheet")
    plain = tmp_path / "plain.toml"
    plain.write_text(STORED_CHIP.read_text().partition("[correction")[0])
    # At the point itself, exp(0.5 x 1.386) = 2. One reach away in M + 8, the exponent falls to 61%.
    for m, factor in ((120, 2), (248, 1.5226), (16384, 1)):
        assert matmul_ns(STORED_CHIP, m, 512, 256) / matmul_ns(plain, m, 512, 256) == pytest.approx(factor, rel=1e-3)


def documented(language):
    page = (ROOT / "docs" / "simulate.md").read_text()
    return [textwrap.dedent(block) for block in re.findall(rf"```{language}\n(.*?) *```", page, re.DOTALL)]


def test_the_documented_chip_file_opens_and_every_section_is_documented(tmp_path):
    (tmp_path / "chip.toml").write_text(documented("toml")[0])
    assert load_chip(tmp_path / "chip.toml")["hardware.memory_gb_per_s"] == 1400
    page = (ROOT / "docs" / "simulate.md").read_text()
    assert [section for section in SECTIONS if f"`{section}`" not in page] == []


def test_the_documented_python_runs_and_adds_an_op(monkeypatch):
    values, op = ModuleType("values"), ModuleType("gelu")
    for module, source in zip((values, op), documented("python"), strict=True):
        exec(source, vars(module))
    assert values.out[0] == pytest.approx(2 * 0.4894558)
    monkeypatch.setitem(OPS, "gelu", op)
    assert [row["op_type"] for row in report("simulate", "op", "gelu", "--chip", "A3")["tables"]["kernels"]] == ["Gelu"]


def test_a_written_chip_reads_back(tmp_path):
    (tmp_path / "again.toml").write_text(render_chip(load_chip("A3")))
    assert load_chip(tmp_path / "again.toml") == load_chip("A3")


def test_a_chip_file_as_windows_saves_it(tmp_path):
    text = 'Version = 1\r\nBase = "Ascend910b4"\r\n\r\n[Hardware]\r\nMemory_GB_per_s = 440\r\n'
    (tmp_path / "half.toml").write_bytes(text.encode("utf-8-sig"))
    assert 1.9 < matmul_ns(tmp_path / "half.toml", 1, 8192, 8192) / matmul_ns("910B4", 1, 8192, 8192) < 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "version = 2"),
        ("version = 3", "Upgrade"),
        ("My chip\nversion = 1", "not valid TOML"),
        ("version = 1", "`base`"),
        ('version = 1\nbase = "910B9"', "910B2"),
        ('version = 1\nfamily = "A2"', "no figure for"),
        ('version = 1\nbase = "A3"\nhardware.memory_gb_s = 1', "'memory_gb_per_s'?"),
        ('version = 1\nbase = "A3"\nhardware.l2_mib = "192 MiB"', "must be a number"),
        ('version = 1\nbase = "A3"\nmatmul.compute_efficiency = 70', "from 0.001 to 1"),
        ('version = 1\nbase = "A3"\nhardware.l2_mib = nan', "nan"),
        ('version = 1\nbase = "A3"\ncorrection.x = { scales = [[1, 2]], points = [] }', "rows of four numbers"),
    ],
)
def test_a_bad_chip_file_is_refused(tmp_path, text, cause):
    (tmp_path / "chip.toml").write_text(text)
    assert cause in run("simulate", "op", "matmul", "--chip", tmp_path / "chip.toml", status=3).stderr


def test_a_missing_figure_is_refused_and_an_assumed_one_is_reported():
    assert "network.gb_per_s" in run("simulate", "transport", "--chip", "950PR", status=3).stderr
    assert "assumed" in run("simulate", "op", "matmul", "--chip", "H20").stdout


def test_a_config_gives_the_same_job_as_its_preset(tmp_path):
    (tmp_path / "config.json").write_bytes(json.dumps(QWEN3_MOE, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    ours, preset = (
        report("simulate", "model", "--chip", "A3", "--layers", 2, "--model", model)
        for model in (tmp_path, "qwen3-30b-a3b")
    )
    assert (ours["tables"], ours["warnings"]) == (preset["tables"], [])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": None}, "no hidden_size"),
        ({"hidden_size": "2048"}, "whole number"),
        ({"num_key_value_heads": 5}, "does not divide"),
        ({"num_experts": 4}, "more than its 4 experts"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, change, cause):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_MOE | change))
    assert cause in run("simulate", "model", "--chip", "A3", "--model", tmp_path, status=3).stderr


def test_what_a_config_has_beyond_the_model_is_reported(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": QWEN3_MOE | {"sliding_window": 4096}}))
    found = report("simulate", "model", "--chip", "A3", "--layers", 1, "--model", tmp_path)
    assert "sliding windows" in found["warnings"][0]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("model --chip 910X", "910B2"),
        ("model --chip A3 --model gpt9", "llama3-8b"),
        ("model --chip A3 --tp 3", "attention heads"),
        ("model --chip A3 --layers 2 --pp 3", "layers"),
        ("model --chip A3 --late-rank 2", "no rank 2"),
        ("model --chip A3 --late-rank 1=20", "20ms"),
        ("model --chip A3 --layers 1 --dp 2 --slow-link 0-3", "Nothing is sent"),
        ("model --chip A3 --layers 1 --slow-module Conv", "RMSNorm"),
        ("model --chip A3 --layers 1 --ai-cpu QKVParallelLinear", "no vector kernel"),
        ("model --chip H100 --ai-cpu RMSNorm", "no AI CPU"),
        ("model --chip A3 --sides gpu,npu", "needs --baseline"),
        ("model --chip A3 --baseline A100 --sides ../gpu,npu", "folder names"),
        ("model --chip A3 --steps 10000000", "limit"),
        ("model --chip A3 --layers 1 --batch 65536 --sequence 2000000", "limit"),
        ("op conv --chip A3", "exponential"),
        ("op sum --chip H100", "Ascend"),
        ("op sum --chip A3 --shape 2,3 --shape 4,3", "broadcast"),
        ("op sum --chip A3 --shape 2,-3", "shape such as"),
        ("op matmul --chip A3 --shape 2,3 --shape 4,5", "cannot be multiplied"),
        ("op matmul --chip A3 --shape 9999999999999,1 --shape 1,9999999999999", "more than a day"),
        ("transport --chip A3 --sizes 1", "requests"),
        ("transport --chip A3 --sizes 2M:1M", "list of sizes"),
        ("collective --chip 910B2 --ranks 16 --algorithm mesh", "inside a server"),
        ("collective all_to_all --chip A3 --algorithm ring", "pairwise"),
    ],
)
def test_bad_options_are_wrong_usage(command, cause):
    assert cause in run("simulate", *shlex.split(command), status=2).stderr
