"""Seeded random programs: no false alarm, and then the right culprit for one fault each."""

import random

import pytest

from support import report
from support.match import certain_ranks, exchanges, findings, only_finding
from support.match_programs import FAULTS, Action, plant, random_program, run_program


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


def gloo_finding(folder, change):
    """Rank 0 sends to rank 1, and then all reduce. In the third step, `change` alters rank 0's actions."""
    world = (0, 1, 2, 3)
    program = {rank: [Action("all_reduce", world, line, (2, 4)) for line in (1, 3)] for rank in world}
    program[0].insert(1, Action("send", world, 2, (2, 4), address=1))
    program[1].insert(1, Action("recv", world, 2, (2, 4), address=0))
    run_program(folder, [program, program, {**program, 0: change(program[0])}])
    return only_finding(folder / "recorder")


def test_a_rank_that_may_be_stuck_in_an_unlogged_message_is_not_blamed(tmp_path):
    finding = gloo_finding(tmp_path, lambda actions: actions[::2])
    assert (finding.certain, finding.doubt.name) == (False, "doubts.unlogged_message")


def test_a_rank_that_broke_its_habit_is_named_beside_the_one_that_seems_idle(tmp_path):
    rng = random.Random("extra7")
    program = random_program(rng)
    actions = plant(rng, program[culprit := rng.choice(list(program))], "extra")
    run_program(tmp_path, [program, {**program, culprit: actions}])
    result = report("match", tmp_path / "recorder", "--jobs", "1")
    assert (findings(result), certain_ranks(result)) == ([("hang", [3, culprit])], [])


@pytest.mark.parametrize(("seed", "form"), [(40, {"lines": False}), (63, {"keep": 10})])
def test_gloo_dumps_that_show_less_blame_no_other_rank(tmp_path, seed, form):
    rng = random.Random(f"skip{seed}")
    program = random_program(rng, messages=seed % 3 > 0)
    actions = plant(rng, program[culprit := rng.choice(list(program))], "skip")
    run_program(tmp_path, [*[program] * (seed % 4), {**program, culprit: actions}, program], **form)
    result = report("match", tmp_path / "recorder", "--jobs", "1")
    assert culprit in findings(result)[0][1]
    assert {*certain_ranks(result)} <= {culprit}
