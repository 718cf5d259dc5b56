"""Tables with a column for each side, such as baseline_ns and candidate_ns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from msprof_cli.schema import SIDE_NAMES


def next_to(sides: Sequence[pd.DataFrame], keys: list[str]) -> pd.DataFrame:
    left, right = (
        rows.rename(columns={column: f"{side}_{column}" for column in rows.columns if column not in keys})
        for side, rows in zip(SIDE_NAMES, sides, strict=True)
    )
    # pandas fails in an outer merge of two empty tables on Arrow strings.
    return left.merge(right, on=keys, how="outer" if len(left) or len(right) else "inner")


def of_both(*figures: str) -> list[str]:
    return [f"{side}_{figure}" for figure in figures for side in SIDE_NAMES]


def difference(rows: pd.DataFrame, figure: str) -> "pd.Series[float]":
    """A side that lacks the row counts as 0."""
    return rows[f"candidate_{figure}"].fillna(0) - rows[f"baseline_{figure}"].fillna(0)


def ratio(rows: pd.DataFrame, figure: str) -> "pd.Series[float]":
    return rows[f"candidate_{figure}"] / rows[f"baseline_{figure}"].replace(0, np.nan)


def most_different_first(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.iloc[np.lexsort((-rows["diff_ns"].abs(), rows["rank"]))].reset_index(drop=True)
