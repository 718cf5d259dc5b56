"""Work for the executor's tests. Workers import this file by name, so it imports little."""

import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

from msprof_cli import limits
from msprof_cli.errors import InputError
from msprof_cli.executor import Workers, run_tasks
from msprof_cli.executor.batch import Task


def obey(path):
    """Do what the file says."""
    order = path.read_text()
    tried_before = path.with_suffix(".pid").exists()
    path.with_suffix(".pid").write_text(str(os.getpid()))
    if order == "bad":
        raise InputError(path, "it is bad", "Mend it.")
    if order == "fault":
        raise ZeroDivisionError
    if order == "die" or (order == "die once" and not tried_before):
        os.kill(os.getpid(), signal.SIGKILL)
    if order == "die sending" and not tried_before:
        _die_halfway_through_sending()
    if order.startswith("sleep"):
        time.sleep(float(order.split()[1]))
    if order.startswith("outlast"):
        while not path.with_name(order.split()[1]).exists():
            time.sleep(0.02)
        time.sleep(0.5)
    return {"path": path, "order": order, "pid": os.getpid(), "rows": limits.limit("rows"), "is_retry": tried_before}


def _die_halfway_through_sending():
    from multiprocessing.connection import Connection

    def send_half(connection, _message):
        os.write(connection.fileno(), (1000).to_bytes(4) + b"half")
        os.kill(os.getpid(), signal.SIGKILL)

    assert threading.current_thread() is threading.main_thread()
    Connection.send = Connection.send_bytes = send_half


def tasks(folder, *orders):
    paths = [folder / f"{number}.txt" for number in range(len(orders))]
    for path, order in zip(paths, orders, strict=True):
        path.write_text(order)
    return [Task(path, partial(obey, path)) for path in paths]


if __name__ == "__main__":
    run_tasks(tasks(Path(sys.argv[1]), *sys.argv[2:]), Workers(jobs=2))
