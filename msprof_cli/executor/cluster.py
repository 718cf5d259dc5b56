"""Per-rank work on a Dask cluster that shares our file system."""

import asyncio
import json
import logging
import pickle
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, CancelledError, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from msprof_cli import limits
from msprof_cli.build import fingerprint
from msprof_cli.errors import InputError, UsageError
from msprof_cli.executor.batch import Batch

try:
    import dask.config
    import dask.utils
    import distributed
    from distributed.comm import CommClosedError
except ImportError as missing:
    raise UsageError("A Dask cluster needs an extra: pip install 'msprof-cli[cluster]'") from missing

_WAIT_LONGER = "To wait longer, set DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT=60s."
_POLL_S = 0.25  # Often enough to seem prompt, and no load on the scheduler.
# A worker's supervisor needs some time to start it again.
_RESTART_PATIENCES = 3

_worker_limits, _worker_limits_lock = ExitStack(), threading.Lock()


def run_on_cluster(batch: Batch[Any], scheduler: str | Path) -> None:
    """`scheduler` is an address, or a file that holds one. Closing the client cancels whatever is left."""
    setting = dask.config.get("distributed.comm.timeouts.connect", "10s", config=dask.config.collect())
    patience = float(dask.utils.parse_timedelta(setting))
    address = _address_in(scheduler, patience) if isinstance(scheduler, Path) else scheduler
    with _without_dask_logs(), _connect(address, patience) as client:
        try:
            _wait_for_a_worker(client, address, patience)
            _check_builds(client, address)
            loop = client.loop.asyncio_loop
            pending = {asyncio.run_coroutine_threadsafe(_run(client, batch, n), loop) for n in range(len(batch.tasks))}
            with batch.progress():
                while pending:
                    done, pending = wait(pending, _POLL_S, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    if pending:
                        _wait_for_a_worker(client, address, patience * _RESTART_PATIENCES)
        except (CancelledError, CommClosedError) as error:
            remedy = "Start it again. With --cache DIR, a second run goes on from where the first stopped."
            raise InputError(address, "the Dask scheduler stopped answering", remedy) from error


async def _run(client: Any, batch: Batch[Any], position: int) -> None:
    task = batch.tasks[position]
    # Tasks travel as bytes, so that a worker checks its build before it loads one.
    arguments = task.path.absolute(), pickle.dumps(task), batch.keep_going, limits.overrides(), fingerprint()
    remote = client.submit(_run_on_worker, *arguments, pure=False)
    try:
        batch.results[position] = pickle.loads(await client.gather(remote, asynchronous=True))
    except distributed.KilledWorker:  # Dask has already tried it on other workers.
        batch.give_up(position)


def _run_on_worker(path: Path, task: bytes, keep_going: bool, raised_limits: Mapping[str, int], build: str) -> bytes:
    worker = distributed.get_worker().address
    _require_build(worker, fingerprint(), build)  # It may have joined after the first check.
    if not path.exists():
        # The fault is the cluster's, not this rank's, so it stops the run even with keep_going.
        remedy = "Put the capture on a file system that every worker mounts at the same path."
        raise InputError(path, f"the Dask worker {worker} cannot see it", remedy)
    # A worker runs tasks in threads, so the end of one must not take the limits away from another.
    with _worker_limits_lock:
        if limits.overrides() != raised_limits:
            _worker_limits.close()
            _worker_limits.enter_context(limits.overridden(raised_limits))
    return pickle.dumps(pickle.loads(task).attempt(keep_going))


def _check_builds(client: Any, address: str) -> None:
    builds = client.run(fingerprint, on_error="return")
    try:
        builds[address] = client.run_on_scheduler(fingerprint)
    except ImportError as error:
        builds[address] = error
    for host, build in builds.items():
        if not isinstance(build, OSError):  # That worker has just died, and its successor is checked later.
            _require_build(host, build, fingerprint())


def _require_build(host: str, build: str | Exception, wanted: str) -> None:
    if build != wanted:
        cause = "it has another build of msprof-cli" if isinstance(build, str) else "it lacks this build of msprof-cli"
        raise InputError(host, cause, "Install the command's build on the scheduler and all workers, and restart them.")


def _wait_for_a_worker(client: Any, address: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    try:
        while not client.sync(client.scheduler.ncores, callback_timeout=seconds * 2):
            if time.monotonic() > deadline:
                cause = f"the Dask scheduler has had no workers for {seconds:g} s"
                raise InputError(address, cause, f"Start some with `dask worker`. {_WAIT_LONGER}")
            time.sleep(_POLL_S)
    except (OSError, AttributeError, RuntimeError) as error:  # A client that lost its scheduler has None for it.
        raise CommClosedError from error


def _address_in(path: Path, patience: float) -> str:
    deadline = time.monotonic() + patience
    while True:  # In a batch job the scheduler may be starting beside us.
        try:
            with path.open("rb") as file:
                return str(json.loads(file.read(limits.limit("settings-bytes")))["address"])
        except OSError as error:
            cause = str(error.strerror).lower()
        except (ValueError, KeyError, TypeError, RecursionError):
            cause = "it names no scheduler's address"
        if time.monotonic() > deadline:
            raise InputError(path, cause, "Give the file that `dask scheduler --scheduler-file` writes.")
        time.sleep(_POLL_S)


class _Client(distributed.Client):  # type: ignore[misc]
    def start(self, **options: Any) -> None:
        try:
            super().start(**options)
        except Exception:
            # Else the garbage collector closes it, which deadlocks if another client is starting just then.
            self.close()
            raise


def _connect(address: str, patience: float) -> Any:
    try:
        return _Client(address, timeout=patience, set_as_default=False)
    except (ValueError, AssertionError) as error:
        raise UsageError(f"{address!r} is not a scheduler's address, such as tcp://HOST:8786.") from error
    except (TypeError, RuntimeError) as error:
        remedy = "A tls:// address needs certificates in Dask's configuration, and with those, only tls:// works."
        raise InputError(address, f"Dask cannot connect to it ({error})", remedy) from error
    except OSError as error:
        cause = f"no Dask scheduler answered there within {patience:g} s"
        raise InputError(address, cause, f"Check the address, and that the scheduler runs. {_WAIT_LONGER}") from error


@contextmanager
def _without_dask_logs() -> Iterator[None]:
    """Dask logs a traceback for each failure that it also reports to us."""
    logger = logging.getLogger("distributed")
    handlers, propagate = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [logging.NullHandler()], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
