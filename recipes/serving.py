"""A server's figures in its users' terms, for the views of `modules` and `calibrate`."""

from collections.abc import Mapping

import pandas as pd

from msprof_cli.report.blocks import Block, Column, OnPage, Plot, Table, Text
from msprof_cli.trace.marks import DECODE, PREFILL
from msprof_cli.words import counted, duration

ENGINE_TIMES = Text("These are the engine's times for a step, not a client's latencies, which add queueing.", "muted")
SIZE_COLUMNS = [Column("kind", "kind"), Column("requests", "requests"), Column("tokens", "tokens")]
_FEW_BATCHES = 6
_THOUSAND = 1000


def in_users_terms(steps: pd.DataFrame, times: list[str]) -> list[tuple[str, str]]:
    """`steps` has kind, requests and tokens, a `weight`, and wall times under the names in `times`."""

    def said(rows: pd.DataFrame, per: float) -> str:
        totals = [(rows[name] * rows["weight"]).sum() / per for name in times]
        ratio = f" ({totals[1] / totals[0]:.2f}x)" if len(totals) > 1 and totals[0] else ""
        return " to ".join(map(duration, totals)) + ratio

    steps, facts = steps.dropna(subset=times), []
    decodes, prefills = steps[steps["kind"] == DECODE], steps[steps["kind"] == PREFILL]
    if len(decodes):
        # A speculative round gives each request as many tokens as it keeps, which no profile records.
        is_round = decodes["tokens"].isna().all() and decodes["requests"].notna().any()
        text = f"{said(decodes, decodes['weight'].sum())} per {'speculative round' if is_round else 'output token'}"
        requests = sorted(set(decodes["requests"].dropna().tolist()))
        if requests:
            least = f"{requests[0]} to " if len(requests) > 1 else ""
            text += f", at {least}{counted(requests[-1], 'request')}"
        facts.append(("Decode", text))
    if len(prefills) and prefills["tokens"].notna().all():
        thousands = (prefills["tokens"] * prefills["weight"]).sum() / _THOUSAND
        facts.append(("Prefill", f"{said(prefills, thousands)} per thousand tokens"))
    elif len(prefills):
        facts.append(("Prefill", f"{said(prefills, prefills['weight'].sum())} a step; its tokens are not recorded"))
    return facts


def batch_table(rows: pd.DataFrame, columns: list[Column], weight: "pd.Series[float]") -> Table:
    """The batches that hold the most time come first."""
    rows = rows.loc[weight.sort_values(ascending=False, kind="stable").index]
    return Table("Time by batch, per step", rows, [*SIZE_COLUMNS, *columns], brief=_FEW_BATCHES)


def batch_plot(rows: pd.DataFrame, times: Mapping[str, str]) -> Block:
    """`times` has each side's column of wall times, by its name."""

    def plot() -> list[Block]:
        sized = rows.assign(size=rows["tokens"].fillna(rows["requests"]).astype(float))
        points = pd.concat(
            sized.assign(wall_ns=sized[column], series=f"{side} " + sized["kind"]) for side, column in times.items()
        )
        points = points.dropna(subset=["size", "wall_ns"]).sort_values("size", ignore_index=True)
        axes = Column("size", "tokens in the batch, or else requests"), Column("wall_ns", "wall time of a step")
        return [Plot("Time against batch", points, *axes, "series", lines=True)] if len(points) else []

    return OnPage(plot)
