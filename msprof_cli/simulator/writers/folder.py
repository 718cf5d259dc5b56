"""Filling an output folder, so that a failed run leaves it as it was and nothing of the user's is lost."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msprof_cli.errors import OutputError, UsageError
from msprof_cli.simulator.writers.kineto import KINETO_FILE
from msprof_cli.simulator.writers.nsys import NSYS_FILE
from msprof_cli.simulator.writers.rank_folder import RANK_FOLDER

TRUTH_FILE = "truth.json"
_OURS = (TRUTH_FILE, NSYS_FILE, RANK_FOLDER.format("*"), KINETO_FILE.format("*"))


def _is_simulated(folder: Path) -> bool:
    try:
        return json.loads((folder / TRUTH_FILE).read_bytes())["simulated"] is True
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _earlier_output(folder: Path, sides: Sequence[str]) -> list[Path]:
    simulated = [place for place in (folder, *(folder / side for side in sides)) if _is_simulated(place)]
    return [path for place in simulated for pattern in _OURS for path in place.glob(pattern)]


def check_folder(folder: Path, sides: Sequence[str], *, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file. A profile needs a folder.")
    if all(path.name.startswith(".") for path in folder.iterdir()):
        return
    if not _earlier_output(folder, sides):
        raise UsageError(f"{folder} is not empty, and holds no simulated profile to replace. Choose a new folder.")
    if not overwrite:
        raise UsageError(f"{folder} already holds a simulated profile. Choose a new folder, or add --overwrite.")


def _move_into(source: Path, target: Path) -> None:
    for path in source.iterdir():
        if path.is_dir() and (target / path.name).is_dir():
            _move_into(path, target / path.name)
        else:
            path.rename(target / path.name)


@contextmanager
def filling(folder: Path, sides: Sequence[str]) -> Iterator[Path]:
    """Yield a scratch folder, whose content replaces any earlier simulated profile in `folder`. Other files stay."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
            yield Path(scratch)
            earlier = _earlier_output(folder, sides)
            fresh = [path.relative_to(scratch) for pattern in _OURS for path in Path(scratch).rglob(pattern)]
            targets = (folder / path for path in fresh)
            if taken := [path for path in targets if path.exists() and path not in earlier]:
                raise UsageError(f"{taken[0]} is not from a simulation, and would be replaced. Choose a new folder.")
            for path in earlier:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            _move_into(Path(scratch), folder)
    except OSError as error:
        cause = f"the profile cannot be written ({error.strerror or error})"
        raise OutputError(folder, cause, "Check the folder and its free space.") from error
