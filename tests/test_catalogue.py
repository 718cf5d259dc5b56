"""The catalogue's chapters on findings. A sentence that only a rare capture needs must work all the same."""

import ast
import re
from collections import Counter
from string import Formatter

import pytest

from msprof_cli.catalogue import FINDING_CHAPTERS, STYLES, look_up, phrase, read_chapter
from support import ROOT


def texts_in(table, prefix=""):
    for key, value in table.items():
        if isinstance(value, dict):
            yield from texts_in(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield prefix + key, value


def fields_of(sentence):
    return [(name, spec) for _, name, spec, _ in Formatter().parse(sentence) if name is not None]


@pytest.mark.parametrize("chapter", FINDING_CHAPTERS)
def test_every_sentence_is_well_formed(chapter):
    for name, sentence in texts_in(read_chapter(chapter)):
        assert "  " not in sentence and sentence.count("(") == sentence.count(")"), name
        for figure, spec in fields_of(sentence):
            assert re.fullmatch(r"[a-z_]+(\.[a-z_]+|\[\w+\])*", figure), name
            assert spec.partition(" ")[0] in STYLES or re.fullmatch(r"\+?,?(\.\d)?[fg%]?", spec), name


def test_no_entry_hides_one_of_another_chapter():
    uses = Counter(name for chapter in FINDING_CHAPTERS for name in read_chapter(chapter))
    assert [name for name, count in uses.items() if count > 1] == []


def phrases_in_the_source():
    """The name and the figures of each call of `phrase` that spells them out."""
    for path in [*(ROOT / "msprof_cli").rglob("*.py"), *(ROOT / "recipes").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "phrase":
                figures = {keyword.arg for keyword in node.keywords}
                if isinstance(node.args[0], ast.Constant) and None not in figures:
                    yield node.args[0].value, figures


def test_every_phrase_in_the_source_has_its_sentence_and_gives_its_figures():
    phrases = list(phrases_in_the_source())
    assert phrases
    for name, figures in phrases:
        assert {re.match(r"\w+", figure)[0] for figure, _ in fields_of(look_up(name))} <= figures, name


def test_a_phrase_can_be_a_figure_of_another():
    parts = [phrase("difference_parts.work_ns", ns=1500), phrase("difference_parts.hardware_ns", ns=-2e6)]
    assert str(phrase("difference_parts.says", parts=parts)) == "+1.50 us work, -2.00 ms hardware"
