"""A real MariaDB server for the tests of result databases."""

import getpass
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.outputs import query

_START_WAIT_S = 60


@contextmanager
def mariadb():
    """A server of our own that listens on a private socket alone. Yields that socket."""
    pytest.importorskip("pymysql", reason="the extra `mysql` is not installed")
    program = shutil.which("mariadbd", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not program:
        pytest.skip("no MariaDB server is installed")
    # Not pytest's folder: a socket's path must be short.
    with tempfile.TemporaryDirectory() as folder:
        socket, log = Path(folder, "socket"), Path(folder, "log")
        command = [
            program,
            "--no-defaults",
            f"--user={getpass.getuser()}",
            f"--datadir={folder}",
            f"--socket={socket}",
            "--skip-networking",
            "--skip-grant-tables",  # With no accounts, the server starts in an empty folder.
            "--innodb-log-file-size=8M",
            "--innodb-flush-log-at-trx-commit=0",
        ]
        with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
            try:
                deadline = time.monotonic() + _START_WAIT_S
                while "ready for connections" not in log.read_text():
                    assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.05)
                yield socket
            finally:
                server.kill()


def new_mariadb_database(socket, dialect="mysql"):
    """The URL of an empty database. Its default encoding is too narrow for us, and ignores letter case."""
    name = f"d{uuid.uuid4().hex}"
    query(f"mysql+pymysql://tester@/?unix_socket={socket}", f"CREATE DATABASE {name} CHARACTER SET latin1")
    return f"{dialect}+pymysql://tester@/{name}?unix_socket={socket}"
