"""Per-rank work on a Dask cluster that shares our file system."""

import io
import json
import logging
import pickle
import pkgutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, CancelledError, Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msprof_cli import __version__, limits
from msprof_cli.errors import InputError, UsageError
from msprof_cli.executor import Task, WatchedExecutor, Workers, run_on_worker
from msprof_cli.readers.files import read_text

try:
    import dask.config
    import dask.utils
    import distributed
    from distributed.comm import CommClosedError
except ImportError as missing:
    raise UsageError("A Dask cluster needs an extra: pip install 'msprof-cli[cluster]'") from missing

_DEFAULT_PATIENCE = "10s"
_WAIT_LONGER = "To wait longer, set DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT=60s."
# A worker's supervisor needs some time to start it again.
_RESTART_PATIENCES = 3
_VERSION = "msprof_cli:__version__"


@contextmanager
def connect(workers: Workers) -> Iterator["DaskExecutor"]:
    """An executor on a cluster that has a worker and runs our version. Leaving the block cancels what is left."""
    setting = dask.config.get("distributed.comm.timeouts.connect", _DEFAULT_PATIENCE, config=dask.config.collect())
    patience = float(dask.utils.parse_timedelta(setting))
    address = _address_in(workers.scheduler_file, patience) if workers.scheduler_file else str(workers.scheduler)
    with _without_dask_logs(), _client(address, patience) as client:
        executor = DaskExecutor(client, address, patience)
        executor.check_ready()
        yield executor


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


def _address_in(path: Path, patience: float) -> str:
    deadline = time.monotonic() + patience
    while True:  # In a batch job the scheduler may be starting beside us.
        try:
            return str(json.loads(read_text(path, "settings-bytes"))["address"])
        except (InputError, ValueError, KeyError, TypeError) as error:
            if time.monotonic() > deadline:
                cause = error.cause if isinstance(error, InputError) else "it names no scheduler's address"
                raise InputError(path, cause, "Give the file that `dask scheduler --scheduler-file` writes.") from error
        time.sleep(0.1)


class _Client(distributed.Client):  # type: ignore[misc]
    def start(self, **options: Any) -> None:
        try:
            super().start(**options)
        except Exception:
            # Else the garbage collector closes it, which deadlocks if another client is starting just then.
            self.close()
            raise


def _client(address: str, patience: float) -> Any:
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


class DaskExecutor(WatchedExecutor):
    """Dask itself runs a killed worker's tasks again, on up to three other workers."""

    def __init__(self, client: Any, address: str, patience: float) -> None:
        self._client, self._address, self._patience = client, address, patience
        self._workers_seen_at = time.monotonic()

    def check_ready(self) -> None:
        while not self._has_workers():
            self._refuse_after(self._patience)
            time.sleep(0.1)
        # The standard library asks, since our own functions may not be there.
        for host, version in self._client.run(pkgutil.resolve_name, _VERSION, on_error="return").items():
            if not isinstance(version, OSError):  # That worker has just died, and its successor is checked later.
                _check_version(host, version if isinstance(version, str) else None, __version__)
        try:
            self._client.run_on_scheduler(pkgutil.resolve_name, _VERSION)
        except ImportError:
            _check_version(self._address, None, __version__)

    def watch(self) -> None:
        if not self._has_workers():
            self._refuse_after(self._patience * _RESTART_PATIENCES)

    def start(self, task: Task[Any], keep_going: bool) -> Future[Any]:
        # Workers have their own working folder. Results name files as the user did.
        given: dict[Path, Path] = {}

        def absolute(path: Path) -> Path:
            given[path.absolute()] = path
            return path.absolute()

        packed = _pack(task, absolute)
        return self.submit(_run_packed, __version__, packed, given, keep_going, limits.overrides())

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        """Like any executor's, for a function that returns its result pickled."""
        outcome: Future[Any] = Future()
        remote = self._client.submit(function, *arguments, **keywords, pure=False)

        # Dask's own executor never settles a future whose result is lost on its way here and then fails.
        async def settle() -> None:
            try:
                outcome.set_result(pickle.loads(await self._client.gather(remote, asynchronous=True)))
            except distributed.KilledWorker:
                outcome.set_exception(BrokenExecutor())
            except (CancelledError, CommClosedError):
                outcome.set_exception(self._lost())
            except Exception as error:  # noqa: BLE001 - it is raised again by whoever asks for the result
                outcome.set_exception(error)

        self._client.loop.add_callback(settle)
        return outcome

    def _has_workers(self) -> bool:
        try:
            found = bool(self._client.sync(self._client.scheduler.ncores, callback_timeout=self._patience * 6))
        except (OSError, AttributeError, RuntimeError) as error:  # A client that lost its scheduler has None for it.
            raise self._lost() from error
        if found:
            self._workers_seen_at = time.monotonic()
        return found

    def _refuse_after(self, seconds: float) -> None:
        if time.monotonic() - self._workers_seen_at > seconds:
            cause = f"the Dask scheduler has had no workers for {seconds:g} s"
            raise InputError(self._address, cause, f"Start some with `dask worker`. {_WAIT_LONGER}")

    def _lost(self) -> InputError:
        remedy = "Start it again. With --cache DIR, a second run goes on from where the first stopped."
        return InputError(self._address, "the Dask scheduler stopped answering", remedy)


def _check_version(host: str, theirs: str | None, ours: str) -> None:
    if theirs != ours:
        cause = f"it has msprof-cli {theirs}" if theirs else "it lacks msprof-cli"
        raise InputError(host, cause, f"Install msprof-cli {ours} on the scheduler and all workers, and restart them.")


def _pack(value: object, change: Callable[[Path], Path]) -> bytes:
    """Pickle `value` with every path in it changed."""
    packed = io.BytesIO()
    pickler = pickle.Pickler(packed)
    pickler.dispatch_table = {type(Path()): lambda path: (Path, (str(change(path)),))}
    pickler.dump(value)
    return packed.getvalue()


def _run_packed(
    version: str, packed: bytes, given: Mapping[Path, Path], keep_going: bool, raised: Mapping[str, int]
) -> bytes:
    worker = distributed.get_worker().address
    _check_version(worker, __version__, version)  # It may have joined after the first check.
    task = pickle.loads(packed)
    if not task.path.exists():
        # The fault is the cluster's, not this rank's, so it stops the run even with keep_going.
        remedy = "Put the capture on a file system that every worker mounts at the same path."
        raise InputError(task.path, f"the Dask worker {worker} cannot see it", remedy)
    return _pack(run_on_worker(task, keep_going, raised), lambda path: given.get(path, path))
