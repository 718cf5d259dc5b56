"""The errors that we expect. Each carries the exit status that the command line gives it."""

import signal
from os import PathLike

GATE_FAILED = 1
WRONG_USAGE = 2
UNUSABLE_INPUT = 3
OUR_FAULT = 4
_SIGNAL_STATUS = 128
DEBUG_VARIABLE = "MSPROF_CLI_DEBUG"


def readable(text: str | PathLike[str]) -> str:
    """A file's name need not be UTF-8, but tables and reports must be."""
    return str(text).encode(errors="replace").decode()


class MsprofError(Exception):
    exit_status = OUR_FAULT


class UsageError(MsprofError):
    """An option or argument is wrong."""

    exit_status = WRONG_USAGE


class InputError(MsprofError):
    """An input cannot be used or compared. The message names the file, the cause and the remedy."""

    exit_status = UNUSABLE_INPUT

    def __init__(self, source: str | PathLike[str], cause: str, remedy: str) -> None:
        # All three go to the base class so that the error survives pickling between processes.
        super().__init__(str(source), cause, remedy)
        self.source, self.cause, self.remedy = readable(source), readable(cause).rstrip("."), readable(remedy)

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}.\n{self.remedy}"


class OutputError(InputError):
    """An output cannot be written. Whatever was there before is left whole."""


class EmptyCaptureError(InputError):
    """It is sound, but has no device work."""


class Terminated(KeyboardInterrupt):
    """The process got SIGTERM. Libraries let this pass, as they do Ctrl-C."""


def unwind_on_sigterm() -> None:
    """By default SIGTERM ends a process on the spot, and its temporary files stay."""

    def unwind(*_: object) -> None:
        # It often comes twice, to the process and to its group, and the second must not cut the cleaning short.
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise Terminated

    signal.signal(signal.SIGTERM, unwind)


def message_and_status(error: BaseException) -> tuple[str, int]:
    """What the command line says, and how it exits."""
    match error:
        case MsprofError():
            return str(error), error.exit_status
        case Terminated():
            return "terminated.", _SIGNAL_STATUS + signal.SIGTERM
        case KeyboardInterrupt():
            return "interrupted.", _SIGNAL_STATUS + signal.SIGINT
        case MemoryError():
            return "out of memory.\nUse --jobs 1, fewer --ranks, a shorter capture or a larger machine.", UNUSABLE_INPUT
        case OSError():
            return f"{error.filename or 'input or output'}: {error.strerror or error}.", UNUSABLE_INPUT
    return f"a fault in msprof-cli: {error!r}.\nPlease report it; {DEBUG_VARIABLE}=1 shows where.", OUR_FAULT
