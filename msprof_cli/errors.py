"""The errors that we expect. Each carries the exit status that the command line gives it."""

from os import PathLike

GATE_FAILED = 1
WRONG_USAGE = 2
UNUSABLE_INPUT = 3
OUR_FAULT = 4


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
