"""The modes of msprof-analyze that we have, their options and columns, and our nearest command for the others."""

import tomllib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from msprof_cli.errors import UsageError

ALL, TIME, MATRIX = COMMUNICATION_MODES = "all", "communication_time", "communication_matrix"
CALIBRATE = "calibrate_npu_gpu"
MODULE_STATISTIC = "module_statistic"
MODES = (*COMMUNICATION_MODES, CALIBRATE, MODULE_STATISTIC)
_NAMES = tomllib.loads(files(__package__).joinpath("msprof_analyze.toml").read_text("utf-8"))
_NEAREST: dict[str, str] = _NAMES["nearest"]
COLUMNS: dict[str, dict[str, str]] = _NAMES["columns"]
TABLES: dict[str, dict[str, str]] = _NAMES["tables"]
CSV_FILES: dict[str, str] = _NAMES["csv_files"]


class ClusterOptions(NamedTuple):
    """The fields have the names of msprof-analyze's flags."""

    mode: str
    profiling_path: Path
    output_path: Path | None
    export_type: str
    rank_list: frozenset[int] | None
    step_id: int | None
    baseline_profiling_path: Path | None
    fuzzy_threshold: float
    dump_intermediate_results: bool


class UnsupportedError(UsageError):
    """Something that only msprof-analyze does. `--agent` prints the cause and the remedy in separate fields."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}\n{remedy}")
        self.cause, self.remedy = cause, remedy


def check_supported(mode: str, export_type: str, other_arguments: Sequence[str]) -> None:
    if mode not in MODES:
        nearest = next((command for command, modes in _NEAREST.items() if mode in modes.split()), "modules DIR")
        raise UnsupportedError(
            f"There is no mode {mode!r} here: -m takes {', '.join(MODES)}.",
            f"The nearest command is `msprof-cli {nearest}`.",
        )
    if export_type not in ("db", "text"):
        pages = {CALIBRATE: "calibrate --baseline BASELINE DIR", MODULE_STATISTIC: "modules DIR"}
        raise UnsupportedError(
            f"There is no export type {export_type!r} here: --export_type takes db or text.",
            f"The nearest command is `msprof-cli {pages.get(mode, 'match DIR')} -o report.html`.",
        )
    if other_arguments:
        raise UnsupportedError(f"`cluster` does not take {other_arguments[0]!r}.", "See `msprof-cli cluster --help`.")
