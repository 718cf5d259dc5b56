"""What the work in no module is."""

import numpy as np
import numpy.typing as npt
import pandas as pd

from msprof_cli.arrays import Arrays, Mask
from msprof_cli.trace.kernels.lookup import Trait, look_up
from msprof_cli.trace.tree import NO_MODULE_ID

THE_REST = "the rest"


def purposes(details: Arrays, in_optimizer: Mask) -> npt.NDArray[np.object_]:
    """For each row of one rank's details. Null where it has a module."""
    kind, kernel = details["kind"], details["kernel"]
    is_update = in_optimizer | (details["category"] == "optimizer")
    is_training = (is_update | (details["phase"] == "backward") | (details["category"] == "attention backward")).any()
    calls = np.where(kind == "comm", kernel, "")
    reduces = np.array([bool(name) and look_up(name).collective in ("all_reduce", "reduce_scatter") for name in calls])
    # Ascend does not say which way a copy goes, so there the op must.
    is_input = np.array([look_up(name).has(Trait.UPLOAD) for name in kernel]) | (
        (kernel == "MEMCPY_ASYNC") & (details["op"] == "aten::to")
    )
    tests = {
        "gradient communication": reduces & is_training,
        "other communication": kind == "comm",
        "optimizer": is_update,
        "input copies": (kind == "copy") & is_input,
    }
    purpose = np.select(list(tests.values()), list(tests), THE_REST).astype(object)
    return np.where(details["module"] == NO_MODULE_ID, purpose, np.array(None))


def unplaced_rows(details: pd.DataFrame) -> pd.DataFrame:
    rows = details.groupby(["rank", "purpose"], as_index=False)[["total_ns"]].sum()
    return rows.sort_values(["rank", "total_ns"], ascending=[True, False], kind="stable", ignore_index=True)
