"""The declarations of the tables: `--table`, result databases, and fields that are not declared."""

import sqlite3
from contextlib import closing

import pytest

from msprof_cli import schema
from support import ROOT, SAMPLES, report, run
from support.declared import check_declared

NPU = SAMPLES / "pair/npu"
COMMANDS = [
    ["modules", NPU],
    ["inspect", NPU],
    ["calibrate", "--baseline", SAMPLES / "demo/gpu", SAMPLES / "demo/npu", "--max-ratio", 9],
    ["match", SAMPLES / "gloo/nan_spread"],
    ["history", ROOT / "tests/stored/results_v1.db", "--module", "*"],
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_a_recipe_emits_what_it_declares_and_nothing_else(command):
    result = report(*command)
    assert list(result["tables"]) == schema.table_names(command[0])
    for name, rows in {"summary": [result["summary"]], **result["tables"]}.items():
        assert all(row.keys() == schema.declared(command[0], name).fields.keys() for row in rows)
    with pytest.raises(AssertionError, match="not declared"):
        check_declared(result | {"summary": {"stray_ns": 1}})


@pytest.mark.parametrize("command", [["modules"], ["match"], ["simulate", "check", "--chip", "910B2"]])
def test_a_wrong_table_is_refused_before_any_input_is_read(tmp_path, command):
    assert "no table 'kernel'" in run(*command, tmp_path / "absent", "--table", "kernel", status=2).stderr


@pytest.mark.parametrize("table", ["kernel", "gate"])
def test_a_table_that_the_report_lacks_writes_nothing(tmp_path, table):
    outputs = "-o", tmp_path / "results.db", "-o", tmp_path / "report.json"
    run("calibrate", "--baseline", NPU, NPU, "--table", table, *outputs, status=2)
    assert list(tmp_path.iterdir()) == []


def test_a_column_of_nulls_has_its_declared_type_in_a_database(tmp_path):
    run("modules", NPU, "-o", tmp_path / "results.db")
    with closing(sqlite3.connect(tmp_path / "results.db")) as database:
        assert database.execute("SELECT DISTINCT process FROM msprof_modules__ranks").fetchall() == [(None,)]
        types = dict(database.execute("SELECT name, type FROM pragma_table_info('msprof_modules__ranks')"))
    assert (types["process"], types["steps_used"], types["simulated"]) == ("BIGINT", "TEXT", "BOOLEAN")


@pytest.mark.parametrize("command", [*COMMANDS[:1], *COMMANDS[2:4], ["advise", NPU]], ids=lambda command: command[0])
def test_every_field_that_a_terminal_shows_is_declared_and_a_row_is_one_line(command):
    for name in schema.table_names(command[0]):
        table = schema.declared(command[0], name)
        assert set(table.shown) <= table.fields.keys()
    widest = max(schema.table_names(command[0]), key=lambda name: len(schema.declared(command[0], name).shown))
    text = run(*command, "--table", widest, "--top", 2).stdout
    assert "_ns" not in text and "\n#" not in text


def test_a_wrong_table_gets_the_nearest_or_only_those_for_users():
    assert "Did you mean kernels?" in run("modules", NPU, "--table", "Kernel", status=2).stderr
    listed = run("modules", NPU, "--table", "x", status=2).stderr
    assert "timeline" in listed and "other_ranks" not in listed
