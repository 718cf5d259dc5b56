"""The terminal's short form of a comparison."""

import re

import pytest
from rich.cells import cell_len

from support import chinese_pair, run


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    return run(*chinese_pair.arguments(tmp_path_factory.mktemp("pair"))).stdout


def test_the_answer_comes_first_and_the_lesser_tables_are_left_out(brief):
    places = [brief.index(words) for words in ("% longer", "Where", "注意力 +4.00 ms", "Try: ", "Wall time by cause")]
    assert places == sorted(places) and len(brief.splitlines()) <= 62
    assert "by kernel category" not in brief and "More: --top 15" in brief


def test_chinese_names_line_up(brief):
    heading, *rows = brief.partition("Device time by module (self), per step\n")[2].splitlines()[:3]
    assert [row.split()[0] for row in rows] == ["注意力", "前馈网络"]
    ends = {cell_len(row[: re.search(r"[+-]\d\.00 ms", row).end()]) for row in rows}
    assert ends == {len(heading)}
