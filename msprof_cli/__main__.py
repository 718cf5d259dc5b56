"""The command as a process of its own, with settings that a library must not make for its caller."""

import gc
import os
import signal

from msprof_cli.cli.main import main
from msprof_cli.errors import unwind_on_sigterm


def run() -> None:
    # OpenBLAS would start a spinning thread for each core, and we multiply no large matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and readers make many objects and few cycles.
    gc.set_threshold(100_000)
    unwind_on_sigterm()
    try:
        main(prog_name="msprof-cli")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # An unpacked archive is removed as the interpreter exits.
        gc.freeze()  # Spares the interpreter a last search for garbage.


if __name__ == "__main__":
    run()
