"""Transactions on a result database, with errors that never show a password."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from msprof_cli.errors import InputError, OutputError, UsageError

PREFIX = "msprof_"
MYSQL_DIALECTS = ("mysql", "mariadb")
_LOCK_WAIT_S = 120  # Another job may be storing a large run.
_CONNECT_WAIT_S = 10  # Without a limit, psycopg waits minutes for a host that is down.
_POSTGRES_LOCK = int.from_bytes(b"msprof")
_EXTRAS = {"postgresql+psycopg": "postgres", "mysql+pymysql": "mysql", "mariadb+pymysql": "mysql"}
_TABLE_NAMES = "SELECT name FROM sqlite_master WHERE type = 'table'"
_URL_FORM = "A database URL looks like postgresql://USER:PASSWORD@HOST/NAME, with any @ in the password written as %40."


def file_url(path: Path) -> sa.URL:
    return sa.URL.create("sqlite", database=str(path.absolute()))


def parse_url(address: str | sa.URL) -> sa.URL:
    try:
        url = sa.make_url(address)
    except (sa.exc.ArgumentError, ValueError):
        raise UsageError(_URL_FORM) from None
    # After a bare @, the rest of the password would be taken for the host, and shown.
    if url.password is not None and "@" in f"{url.host}{url.database}":
        raise UsageError(_URL_FORM)
    if url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"):
        raise UsageError("A SQLite URL needs a file, as in sqlite:///results.db.")
    # SQLAlchemy's own choice, mysqlclient, stays where it is installed.
    if url.drivername in MYSQL_DIALECTS and not find_spec("MySQLdb"):
        return url.set(drivername=f"{url.drivername}+pymysql")
    return url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url


def sqlite_path(url: sa.URL) -> Path | None:
    return Path(str(url.database)) if url.get_backend_name() == "sqlite" else None


def describe(url: sa.URL) -> str:
    """The database's name for messages. The query is left out, since it may hold a password too."""
    return str(sqlite_path(url) or url.set(drivername=url.get_backend_name(), query={}).render_as_string())


@contextmanager
def transaction(url: sa.URL, *, writing: bool) -> Iterator[sa.Connection]:
    """Writers take turns, so that two never create the same table or column."""
    path = sqlite_path(url)
    try:
        if path:
            _prepare_file(path, writing)
        with _engine(url, writing).begin() as connection:
            if path:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")
                _refuse_foreign(path, connection.exec_driver_sql(_TABLE_NAMES).scalars().all())
            elif writing and url.get_backend_name() == "postgresql":
                connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_LOCK_WAIT_S}s'")
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_POSTGRES_LOCK})")
            elif writing and url.get_backend_name() in MYSQL_DIALECTS:
                _take_mysql_turn(connection)
            yield connection
    except (sa.exc.SQLAlchemyError, OSError) as error:
        reason = _without_secrets(str(getattr(error, "orig", None) or error), url).partition("\n")[0]
        remedy = "Check the path, its permissions and the free space." if path else "Check the URL and the server."
        if writing:
            raise OutputError(describe(url), f"the run was not stored ({reason})", remedy) from None
        raise InputError(describe(url), f"it cannot be read ({reason})", remedy) from None


def _take_mysql_turn(connection: sa.Connection) -> None:
    """The lock is the whole server's. It outlasts the commits that CREATE and ALTER force, until we disconnect."""
    connection.exec_driver_sql(f"SET SESSION lock_wait_timeout = {_LOCK_WAIT_S}")
    if not connection.scalar(sa.select(sa.func.get_lock(f"{PREFIX}writer", _LOCK_WAIT_S))):
        raise TimeoutError(f"another job was still writing after {_LOCK_WAIT_S} s")


def _engine(url: sa.URL, writing: bool) -> sa.Engine:
    options: dict[str, Any] = {}
    if path := sqlite_path(url):
        # Never "ro": after a writer was killed, a reader has to roll its journal back.
        uri = f"{path.absolute().as_uri()}?mode={'rwc' if writing else 'rw'}"
        options["creator"] = lambda: sqlite3.connect(uri, uri=True, timeout=_LOCK_WAIT_S)
    elif url.drivername.startswith("postgresql+psycopg") and "connect_timeout" not in url.query:
        options["connect_args"] = {"connect_timeout": _CONNECT_WAIT_S}
    try:
        return sa.create_engine(url, poolclass=sa.NullPool, **options)
    except (ImportError, sa.exc.ArgumentError):
        extra = _EXTRAS.get(url.drivername)
        advice = f"pip install 'msprof-cli[{extra}]'" if extra else "install one"
        raise UsageError(f"There is no driver for {url.drivername} databases: {advice}.") from None


def _prepare_file(path: Path, writing: bool) -> None:
    if not path.exists():
        if not writing:
            raise InputError(path, "no such file", "Store some runs first, with -o FILE.db.")
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.is_file():
        raise InputError(path, "it is not a regular file", "Name a file such as results.db.")
    else:
        # A first look that cannot touch the file: merely opening a profile for writing may change it.
        uri = Path(os.path.realpath(path)).as_uri() + "?mode=ro&immutable=1"
        with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as connection:
            _refuse_foreign(path, [name for (name,) in connection.execute(_TABLE_NAMES)])


def _refuse_foreign(path: Path, tables: Any) -> None:
    if tables and f"{PREFIX}schema" not in tables:
        remedy = "It is left as it was. Results go into a new file, or one that msprof-cli made."
        raise InputError(path, "it is not a result database of msprof-cli (a profile, perhaps)", remedy)


def _without_secrets(text: str, url: sa.URL) -> str:
    in_query = [value for key, values in url.normalized_query.items() if "pass" in key.lower() for value in values]
    for secret in filter(None, [url.password, *in_query]):
        text = text.replace(secret, "***")
    return text
