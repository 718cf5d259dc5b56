"""Columns of names, against lists of strings."""

import numpy as np
import pytest

from msprof_cli.columns import Names


def drawn(random, text_count, row_count):
    texts = [None, *(f"name_{number}" for number in range(text_count))]
    rows = random.integers(len(texts), size=row_count)
    return Names.of(texts, rows), [texts[row] for row in rows]


@pytest.mark.parametrize("seed", range(30))
def test_a_column_acts_as_a_list_however_many_of_its_texts_are_held(seed):
    random = np.random.default_rng(seed)
    row_count = random.choice([0, 5, 400, 3000])
    names, listed = drawn(random, random.choice([3, 125, 300]), row_count)
    fallback, spare = drawn(random, random.choice([3, 125, 300]), row_count)
    assert names.where(lambda text: "1" in text).tolist() == ["1" in (text or "") for text in listed]
    assert names.renamed(lambda text: text[-1]).values().tolist() == [text and text[-1] for text in listed]
    assert names.filled(fallback).values().tolist() == [
        text or other for text, other in zip(listed, spare, strict=True)
    ]


def test_a_few_rows_do_not_pay_for_all_the_names_of_their_table():
    names = Names.of(f"MatMul_{number}" for number in range(5000))[np.array([7, 7, 4000])]
    asked = []
    names.where(asked.append)
    names.renamed(asked.append)
    assert asked == ["MatMul_7", "MatMul_4000"] * 2
