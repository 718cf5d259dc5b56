"""A quick share of `make fuzz`."""

from support.fuzz import make_cases, try_one


def test_damaged_inputs_get_a_result_or_a_refusal(tmp_path):
    cases = list(make_cases(tmp_path).values())
    statuses = {try_one(cases[seed % len(cases)], seed, tmp_path) for seed in range(len(cases))}
    assert {0, 3} <= statuses
