"""Seeded random programs: no false alarm, and then the right culprit for one fault each."""

import random

import pytest

from support import report
from support.match import exchanges, findings
from support.match_programs import FAULTS, plant, random_program, run_program


@pytest.mark.parametrize("seed", range(8))
def test_a_valid_program_is_paired_as_it_ran(tmp_path, seed):
    met = run_program(tmp_path, [random_program(random.Random(seed))] * 2)
    result = report("match", tmp_path, "--jobs", "1")
    assert exchanges(result) == met
    assert findings(result) == []


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("seed", range(2))
def test_one_fault_is_laid_to_its_rank_alone(tmp_path, fault, seed):
    rng, actions = random.Random(f"{fault}{seed}"), None
    while actions is None:
        program = random_program(rng)
        actions = plant(rng, program[culprit := rng.choice(list(program))], fault)
    run_program(tmp_path, [program, {**program, culprit: actions}, program])
    found = report("match", tmp_path / "msprobe", "--jobs", "1")["tables"]["findings"]
    assert [(finding["ranks"], finding["step"]) for finding in found] == [([culprit], 1)]
