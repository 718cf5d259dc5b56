"""Each test of `url` runs on SQLite, on a real PostgreSQL and on a real MariaDB."""

import json
import multiprocessing
import shutil
import sqlite3
import sys
from contextlib import closing

import pandas as pd
import pytest
import sqlalchemy as sa

from msprof_cli.errors import OutputError
from msprof_cli.report import connection
from msprof_cli.report.database import append_to_url
from msprof_cli.report.model import Report
from support import SAMPLES, run
from support.mariadb import mariadb, new_mariadb_database
from support.outputs import AWKWARD_NAMES, new_database, postgres, query

pytestmark = pytest.mark.usefixtures("demo")


@pytest.fixture(scope="module")
def server():
    with postgres() as folder:
        yield folder


@pytest.fixture(scope="module")
def socket():
    with mariadb() as path:
        yield path


@pytest.fixture(params=["sqlite", "postgresql", "mysql", "mariadb"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/results.db"
    if request.param == "postgresql":
        return new_database(request.getfixturevalue("server"))
    return new_mariadb_database(request.getfixturevalue("socket"), request.param)


def store(url, **columns):
    append_to_url(Report("demo", tables={"rows": pd.DataFrame(columns)}), url, {})


def test_runs_are_appended_with_their_labels(url):
    for commit in ("abc", "'; --"):
        run("demo", "--db", url.replace("+psycopg", "").replace("+pymysql", ""), "--label", f"commit={commit}")
    runs = query(url, "SELECT value, summary FROM msprof_runs JOIN msprof_labels USING (run_id) ORDER BY created_at")
    assert [(label, json.loads(summary)["total_ns"]) for label, summary in runs] == [("abc", 28_000), ("'; --", 28_000)]
    rows = query(url, "SELECT name, size_ns, ratio, kernels FROM msprof_demo__rows ORDER BY row_index")
    assert [row[0] for row in rows[::2]] == [row[0] for row in rows[1::2]] == AWKWARD_NAMES
    assert rows[0][1:] == (1000, None, '["</script><b>","k"]')


def test_later_runs_may_add_columns_and_widen_them(url):
    store(url, time_ns=[2**62 + 1], share=[1], order=[1], later=[None])
    store(url, time_ns=[None], share=[0.25], order=["first"], later=["nul \0"], flag=[True])
    store(url, share=[2], order=[3], flag=[2])
    order = "`order`" if "pymysql" in url else 'CAST("order" AS TEXT)'
    sql = f"""SELECT time_ns, share, {order}, later, flag
             FROM msprof_demo__rows JOIN msprof_runs USING (run_id) ORDER BY created_at"""
    assert query(url, sql) == [
        (2**62 + 1, 1, "1", None, None),
        (None, 0.25, "first", r"nul \x00", 1),
        (None, 2, "3", None, 2),
    ]


def test_a_second_run_with_the_same_columns_is_stored(url):
    for _ in range(2):
        store(url, flag=[True], n=[1], share=[0.1], name=["a"])
    assert query(url, "SELECT flag, n, share, name FROM msprof_demo__rows") == [(True, 1, 0.1, "a")] * 2


def test_a_column_of_flags_widens_to_large_numbers(url):
    store(url, n=[True])
    store(url, n=[2**40])
    assert query(url, "SELECT n FROM msprof_demo__rows ORDER BY n") == [(1,), (2**40,)]


def test_text_keeps_its_length_and_letter_case(url):
    long = "注意力🙂" * 20_000
    rows = pd.DataFrame({"name": ["mlp", "MLP", long]})
    append_to_url(Report("demo", tables={"rows": rows}, warnings=[long]), url, {})
    assert {name for (name,) in query(url, "SELECT DISTINCT name FROM msprof_demo__rows")} == {"mlp", "MLP", long}
    assert json.loads(query(url, "SELECT warnings FROM msprof_runs")[0][0]) == [long]


def test_runs_within_one_second_keep_their_order(url):
    for number in range(5):
        store(url, n=[number])
    assert query(url, "SELECT count(DISTINCT created_at) FROM msprof_runs") == [(5,)]


def test_any_table_and_column_name_can_be_stored(url):
    names = ["run_id", "A", "a", "a b", "%(x)s", "x" * 70, "x" * 71, *AWKWARD_NAMES]
    rows = pd.DataFrame([range(len(names))], columns=names)
    for _ in range(2):
        append_to_url(Report("my-recipe", tables={"rows": rows, '"; --': rows}), url, {})
    assert [row[2:] for row in query(url, "SELECT * FROM msprof_my_recipe__rows")] == [tuple(range(len(names)))] * 2


def test_a_run_that_fails_midway_leaves_nothing(url):
    store(url, n=[1])
    query(url, "CREATE TABLE msprof_demo__strict (run_id TEXT, row_index INT, n BIGINT CHECK (n < 0))")
    rows = pd.DataFrame({"n": [2], "added": [3]})
    with pytest.raises(OutputError, match="the run was not stored"):
        append_to_url(Report("demo", tables={"rows": rows, "strict": rows}), url, {"a": "b"})
    left = (1, None) if "pymysql" in url else (1,)  # MySQL cannot take back a new column.
    assert [row[2:] for row in query(url, "SELECT * FROM msprof_demo__rows")] == [left]
    assert (len(query(url, "SELECT * FROM msprof_runs")), query(url, "SELECT * FROM msprof_labels")) == (1, [])


def test_a_first_run_that_fails_does_not_block_the_next(url):
    with pytest.raises(OutputError, match="the run was not stored"):
        append_to_url(Report(None), url, {})  # A run must name its recipe.
    store(url, n=[1])
    assert query(url, "SELECT version FROM msprof_schema") == [(1,)]


def test_a_mysql_database_with_plain_column_types_takes_more_runs(socket):
    """These are the types that release 0.1.0 gave it."""
    url = new_mariadb_database(socket)
    store(url, share=[0.5], name=["a"])
    query(url, "ALTER TABLE msprof_runs MODIFY created_at DATETIME NOT NULL, MODIFY summary TEXT NOT NULL")
    query(url, "ALTER TABLE msprof_demo__rows MODIFY name TEXT")
    rows = pd.DataFrame({"share": [1.5], "name": ["b"]})
    append_to_url(Report("demo", tables={"rows": rows, "more": rows}), url, {})
    assert query(url, "SELECT share, name FROM msprof_demo__rows ORDER BY share") == [(0.5, "a"), (1.5, "b")]


def test_a_mysql_writer_that_gets_no_turn_stores_nothing(socket, monkeypatch):
    url = new_mariadb_database(socket)
    monkeypatch.setattr(connection, "_LOCK_WAIT_S", 0)
    with connection.transaction(sa.make_url(url), writing=True), pytest.raises(OutputError, match="another job"):
        store(url, n=[1])
    assert query(url, "SHOW TABLES") == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.sweep(2)
def test_jobs_that_write_at_once_lose_nothing(url):
    def job(number):
        start.wait()
        for turn in range(3):
            store(url, job=[number] * 50, **{f"column_{turn}": 1})

    context = multiprocessing.get_context("fork")
    start, jobs = context.Barrier(6), [context.Process(target=job, args=(number,)) for number in range(6)]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join()
    counts = query(url, "SELECT job, count(*) FROM msprof_demo__rows GROUP BY job ORDER BY job")
    assert counts == [(number, 150) for number in range(6)]
    assert query(url, "SELECT version FROM msprof_schema") == [(1,)]


@pytest.mark.sweep(2)
def test_a_newer_schema_is_refused(url):
    store(url, n=[1])
    query(url, "UPDATE msprof_schema SET version = 2")
    assert "Upgrade msprof-cli" in run("demo", "--db", url, status=3).stderr


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_someone_elses_sqlite_file_is_left_alone(tmp_path, journal):
    shutil.copyfile(SAMPLES / "pair/gpu.sqlite", path := tmp_path / "profile.db")
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA journal_mode = {journal}")
    before = path.read_bytes()
    for option in (["-o", path], ["--db", f"sqlite:///{path}"]):
        assert "not a result database" in run("demo", *option, status=3).stderr
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (path := tmp_path / "notes.db").write_text("my notes")
    assert "not a database" in run("demo", "-o", path, status=3).stderr
    assert path.read_text() == "my notes"


@pytest.mark.parametrize(
    ("template", "status"),
    [
        ("postgresql://tester:hunter2@/absent?host={}", 3),
        ("postgresql://tester@/absent?host={}&password=hunter2", 3),
        ("postgresql://tester:x@hunter2@/absent?host={}", 2),
        ("postgresql:/tester:hunter2@/absent?host={}", 2),
        ("nosuch://tester:hunter2@/absent?host={}", 2),
    ],
)
def test_a_password_is_never_printed(server, template, status):
    assert "hunter2" not in run("demo", "--db", template.format(server), status=status).output


def test_without_the_driver(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "msprof-cli[postgres]" in run("demo", "--db", f"postgresql:///a?host={tmp_path}", status=2).stderr


def test_without_a_mysql_driver(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    monkeypatch.setitem(sys.modules, "MySQLdb", None)
    assert "msprof-cli[mysql]" in run("demo", "--db", f"mysql:///a?unix_socket={tmp_path}/socket", status=2).stderr
