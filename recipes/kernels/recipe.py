"""A profile's device work, piece by piece."""

from pathlib import Path
from typing import Unpack

import pandas as pd

from msprof_cli.notices import sentences
from msprof_cli.profile.kernels import load_kernels
from msprof_cli.profile.request import AnyPath, ProfileOptions, request_from


def kernels(profile: AnyPath, **options: Unpack[ProfileOptions]) -> pd.DataFrame:
    """A row for each piece of device work, with the module, op and step that `modules` gives it.

    With `steps`, only the work of those steps. Warnings about the capture are in `attrs["warnings"]`.
    """
    rows, notices = load_kernels(Path(profile), *request_from(options))
    rows.attrs["warnings"] = sentences(notices)
    return rows
