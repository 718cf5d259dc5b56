"""Telling waiting from transfer: the rank that arrives last at a collective has the shortest duration in it."""

from dataclasses import replace

import numpy as np
import pandas as pd

from msprof_cli.summary.model import MODULE_KEYS, PHASES, Summary
from msprof_cli.trace.model import Ints


def with_peer_waits(summary: Summary) -> Summary:
    """Fill in `peer_wait_ns`. Only durations are compared, so the hosts' clocks need not agree."""
    calls = summary.collectives
    summary = replace(summary, collectives=calls.iloc[:0])
    if len(summary.ranks) < 2 or calls.empty:
        return summary
    own = calls.groupby(["rank", "series", "step"])
    # Ranks that made different numbers of calls in a step are not running the same sequence.
    instance = [calls["series"], calls["step"], own["duration_ns"].transform("size"), own.cumcount()]
    transfer = calls["duration_ns"].groupby(instance).transform("min")
    calls = calls.assign(
        phase=PHASES[calls["backward"].to_numpy(np.int8)],
        wait=calls["duration_ns"] - transfer,
        # The transfer comes last, so it is the part that compute is least likely to hide.
        exposed_wait=(calls["exposed_ns"] - transfer).clip(lower=0),
    )

    def summed(column: str, rows: pd.DataFrame, keys: list[str]) -> Ints:
        return calls.groupby(keys)[column].sum().reindex(pd.MultiIndex.from_frame(rows[keys]), fill_value=0).to_numpy()

    timeline, steps = summary.timeline, summary.module_steps
    exposed = np.minimum(summed("exposed_wait", timeline, ["rank", "step"]), timeline["exposed_comm_ns"])
    return replace(
        summary,
        timeline=timeline.assign(peer_wait_ns=exposed),
        module_steps=steps.assign(peer_wait_ns=summed("wait", steps, [*MODULE_KEYS, "step"])),
    )
