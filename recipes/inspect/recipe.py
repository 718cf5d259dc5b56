"""What a capture holds, and what it lacks."""

from pathlib import Path
from typing import Unpack

import pandas as pd

from msprof_cli.report.blocks import Block, Column, Facts, Item, Items, Table, Verdict
from msprof_cli.report.formatting import counted, percent
from msprof_cli.report.model import Report
from msprof_cli.summary.coverage import SIMULATED, holes, mean_share
from msprof_cli.summary.describe import describe_mapping, describe_profile, describe_steps
from msprof_cli.summary.load import load_profiles
from msprof_cli.summary.request import AnyPath, ProfileOptions, request_from

_SHARES = {"launch_share": "a launch", "op_share": "an op", "module_share": "a module"}


def inspect(path: AnyPath, **options: Unpack[ProfileOptions]) -> Report:
    """The format, ranks, steps and markers of a capture, and the capture option that would fill each hole."""
    request = request_from(options)
    (summary,) = load_profiles([(Path(path), request.summary)], request.loading)
    # Profilers name their files after the host.
    ranks = summary.ranks.drop(columns="file")
    facts = {
        "format": ", ".join(ranks["format"].unique()),
        "versions": ranks["version"].dropna().unique().tolist(),
        "devices": ranks["device"].dropna().unique().tolist(),
        "ranks": len(ranks),
        "missing_ranks": summary.missing_ranks,
        "markers": sorted({marker for markers in ranks["markers"] for marker in markers}),
        **{name: mean_share(summary, name) for name in (*_SHARES, "graph_share")},
        "simulated": bool(ranks["simulated"].any()),
    }
    missing = pd.DataFrame([hole[:3] for hole in holes(summary)], columns=["what", "problem", "remedy"])
    warnings = [SIMULATED] * facts["simulated"] + summary.warnings
    return Report("inspect", facts, {"ranks": ranks, "holes": missing}, warnings, inputs=summary.inputs, view=_view)


def _view(report: Report) -> list[Block]:
    summary, ranks, missing = report.summary, report.tables["ranks"], report.tables["holes"]
    facts = {
        "Profile": describe_profile(ranks),
        "Version": ", ".join(summary["versions"]),
        "Mapping": describe_mapping(ranks),
        "Steps": describe_steps(ranks),
        "Markers": ", ".join(summary["markers"]) or "none",
        "Time with": ", ".join(f"{label} {percent(summary[name])}" for name, label in _SHARES.items()),
    }
    columns = {"rank": "rank", "devices": "device", "steps": "steps", "kernels": "kernels", "compute_ns": "compute"}
    columns |= {"comm_ns": "comm", "copy_ns": "copies", "module_share": "in modules"}
    return [
        Verdict(f"This capture has {counted(len(missing), 'hole')}." if len(missing) else "This capture is complete."),
        Facts([(label, text) for label, text in facts.items() if text]),
        Items("To fill them", [Item(row["problem"], [row["remedy"]]) for row in missing.to_dict("records")]),
        Table("Ranks, whole capture", ranks, [Column(key, label) for key, label in columns.items()]),
    ]
