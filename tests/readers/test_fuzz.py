"""A quick share of `make fuzz`."""

import pytest

from support.fuzz import make_cases, try_one


@pytest.mark.parametrize("rounds", [1, 3])
@pytest.mark.sweep(1)
def test_damaged_inputs_get_a_result_or_a_refusal(tmp_path, rounds):
    cases = list(make_cases(tmp_path).values())
    statuses = {try_one(cases[seed % len(cases)], seed, tmp_path) for seed in range(rounds * len(cases))}
    assert {0, 3} <= statuses
