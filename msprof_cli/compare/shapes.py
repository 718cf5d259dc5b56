"""Each module's ops on one side, next to those of the same shape on the other."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from msprof_cli.compare.comparison import Comparison
from msprof_cli.compare.sides import difference, next_to

_CELL = ["node", "phase", "category"]


def shape_rows(details: Sequence[pd.DataFrame], comparison: Comparison) -> pd.DataFrame:
    """As means over the ranks. Shapes that differ pair by their size, where both sides have equally many left."""
    sides = []
    for rows in details:
        rows = rows.dropna(subset="shape").astype({"shape": object}).rename(columns={"total_ns": "ns"})
        means = comparison.mean(rows, [*_CELL, "shape"], ["ns", "work_calls", "flops"])
        named = rows.groupby([*_CELL, "shape"])[["kernel", "dtype"]].first()
        sides.append(means.join(named, on=[*_CELL, "shape"]).astype({"shape": object}))
    keys = [pd.MultiIndex.from_frame(rows[[*_CELL, "shape"]]) for rows in sides]
    left_over = [rows[~own.isin(other)] for rows, own, other in zip(sides, keys, keys[::-1], strict=True)]
    counts = [rows.groupby(_CELL).size() for rows in left_over]
    for side, (rows, own) in enumerate(zip(sides, left_over, strict=True)):
        cells = pd.MultiIndex.from_frame(own[_CELL])
        pairs_off = counts[0].reindex(cells).to_numpy() == counts[1].reindex(cells).to_numpy()
        turn = own.sort_values("flops", kind="stable").groupby(_CELL).cumcount().reindex(own.index)
        rows["pair"] = rows["shape"]
        rows.loc[own.index[pairs_off], "pair"] = [f"#{number}" for number in turn[pairs_off]]
        sides[side] = rows.rename(columns={"work_calls": "calls"})
    rows = next_to(sides, [*_CELL, "pair"]).drop(columns="pair")
    rows["diff_ns"] = difference(rows, "ns")
    return rows.iloc[np.argsort(-rows["diff_ns"].abs().to_numpy(), kind="stable")].reset_index(drop=True)
