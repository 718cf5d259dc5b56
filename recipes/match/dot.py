"""The graph of exchanges, for Graphviz."""

from collections.abc import Iterator

import pandas as pd

from msprof_cli.report.model import Report
from msprof_cli.words import printable

from .view import verdict

# Beyond this Graphviz takes minutes, and nobody can read the picture.
_MOST_CALLS = 2000
_AT_FAULT = ', style=filled, fillcolor="#f6c6cb"'
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def _quote(*lines: object) -> str:
    texts = (printable(str(line)) for line in lines if isinstance(line, str))
    return '"' + r"\n".join(text.translate(_ESCAPES) for text in texts) + '"'


def render_dot(window: pd.DataFrame, report: Report) -> str:
    calls, title = report.tables["calls"], [str(verdict(report))]
    if len(calls) > _MOST_CALLS:
        calls = calls.iloc[window["row"][window["row"] >= 0].sort_values()]
        title.append(f"Only {len(calls):,} of {report.summary['calls']:,} calls are drawn.")
    lines = ["digraph exchanges {", f"  label={_quote(*title)}; labelloc=t; newrank=true;"]
    lines += ["  node [shape=box, fontsize=10];", *_draw_ranks(calls, window), *_draw_exchanges(calls), "}\n"]
    return "\n".join(lines)


def _draw_ranks(calls: pd.DataFrame, window: pd.DataFrame) -> Iterator[str]:
    blamed = set(window["row"][window["status"] == "blamed"])
    stand_ins = window[window["row"] < 0].set_index("rank")[["label", "note"]]
    by_rank = dict(iter(calls.groupby("rank")))
    for rank in sorted({*calls["rank"], *stand_ins.index}):
        rank_calls = by_rank.get(rank, calls[:0])
        yield f'  subgraph cluster_{rank} {{\n    label="rank {rank}";'
        if rank in stand_ins.index:
            yield f"    fault{rank} [label={_quote(*stand_ins.loc[rank])}{_AT_FAULT}];"
        for row, call in zip(rank_calls.index, rank_calls.to_dict("records"), strict=True):
            style = ", style=dashed" if pd.isna(call["exchange"]) else ""
            step = None if pd.isna(call["step"]) else f"step {call['step']}"
            label = _quote(call["name"], step, call["module"], call["site"], call["reason"])
            yield f"    c{row} [label={label}{_AT_FAULT if row in blamed else style}];"
        if len(rank_calls) > 1:
            yield f"    {' -> '.join(f'c{row}' for row in rank_calls.index)} [color=gray, weight=8];"
        yield "  }"


def _draw_exchanges(calls: pd.DataFrame) -> Iterator[str]:
    """A message is an arrow. A collective is a hub, with an arrow in from each sender and out to each receiver."""
    for exchange, members in calls.dropna(subset="exchange").groupby("exchange"):
        directions = dict(zip(members.index, members["direction"], strict=True))
        if sorted(directions.values()) == ["receive", "send"]:
            receiver, sender = sorted(directions, key=directions.__getitem__)
            yield f"  c{sender} -> c{receiver} [color=blue, constraint=false];"
            continue
        yield f"  x{exchange} [shape=ellipse, label={_quote(members['api'].iloc[0], members['group_ranks'].iloc[0])}];"
        for row, direction in directions.items():
            arrow = {"send": "forward", "receive": "back"}.get(direction, "both")
            yield f"  c{row} -> x{exchange} [color=blue, dir={arrow}];"
