"""The Python API refuses what the command line refuses, and takes what it takes."""

from functools import partial

import numpy as np
import pytest

import msprof_cli
from support import SAMPLES, run

NPU, GPU = SAMPLES / "pair/npu", SAMPLES / "pair/gpu.sqlite"
COMMANDS = {"modules": [NPU], "calibrate": [NPU, "--baseline", GPU], "match": [NPU], "history": ["results.db"]}


@pytest.mark.parametrize(
    ("recipe", "name", "value"),
    [
        *(("modules", "depth", value) for value in (0, -1, 1.5)),
        ("modules", "jobs", 0),
        ("modules", "module_pattern", "("),
        ("modules", "step_pattern", "*"),
        ("modules", "ranks", "first"),
        ("modules", "steps", -1),
        *(("calibrate", "max_ratio", value) for value in (0, -1, float("nan"), "5%")),
        ("calibrate", "fuzzy_threshold", 80),
        ("calibrate", "min_matched", 90),
        ("calibrate", "metric", "host"),
        ("calibrate", "baseline_steps", "last"),
        ("match", "tolerance", 2),
        ("match", "jobs", 0),
        ("history", "recipe", "match"),
    ],
)
def test_a_wrong_argument_is_wrong_usage_in_both(recipe, name, value):
    run(recipe, *COMMANDS[recipe], f"--{name.replace('_', '-')}={value}", status=2)
    function = partial(msprof_cli.calibrate, GPU) if recipe == "calibrate" else getattr(msprof_cli, recipe)
    with pytest.raises(msprof_cli.UsageError, match=name):
        function(COMMANDS[recipe][0], **{name: value})


@pytest.mark.parametrize("steps", ["1-2", [1, 2], range(1, 3), np.array([1, 2]), iter({1, 2})])
@pytest.mark.sweep(2)
def test_numbers_may_be_given_in_any_usual_way(steps):
    assert msprof_cli.modules(NPU, ranks=1, steps=steps).tables["ranks"]["steps_used"].tolist() == [[1, 2]]


def test_one_domain_is_not_taken_for_its_letters():
    assert msprof_cli.modules(NPU, domains="Module").warnings == []


def test_a_report_shows_itself_in_a_notebook():
    shown = msprof_cli.modules(NPU)._repr_html_()
    assert "<iframe" in shown and "Qwen3MLP" in shown
