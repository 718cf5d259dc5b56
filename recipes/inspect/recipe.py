"""What a capture holds, and what it lacks."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from msprof_cli.notices import problem_text
from msprof_cli.profile.coverage import holes, mean_share, reading_notices
from msprof_cli.profile.load import load_profiles
from msprof_cli.profile.model import KIND_TIMES
from msprof_cli.profile.request import AnyPath, ProfileOptions, request_from
from msprof_cli.report.blocks import Block, Facts, Item, Items, Table, Verdict, declared_columns
from msprof_cli.report.model import Report
from msprof_cli.schema import declared
from msprof_cli.trace.modules import INFERRED
from msprof_cli.words import counted, percent

from ..describe import describe_mapping, describe_profile, describe_steps

_SHARES = ("launch_share", "op_share", "module_share")


def inspect(path: AnyPath, **options: Unpack[ProfileOptions]) -> Report:
    """The format, ranks, steps and markers of a capture, and the capture option that would fill each hole."""
    selection, loading = request_from(options)
    (profile,) = load_profiles([(Path(path), replace(selection, depth=None))], loading)
    ranks = declared("inspect", "ranks").select(profile.ranks)
    facts = {
        "format": ", ".join(ranks["format"].unique()),
        "versions": ranks["version"].dropna().unique().tolist(),
        "devices": ranks["device"].dropna().unique().tolist(),
        "ranks": len(ranks),
        "missing_ranks": profile.missing_ranks,
        "markers": sorted({marker for markers in ranks["markers"] for marker in markers}),
        "structure": profile.structure,
        **{name: mean_share(profile, name) for name in (*_SHARES, "graph_share")},
        "simulated": bool(ranks["simulated"].any()),
    }
    missing = declared("inspect", "holes").frame(
        {"what": hole.what, "problem": problem_text(hole.notice), "remedy": hole.notice.remedy or ""}
        for hole in holes(profile)
    )
    tables = {"ranks": ranks, "holes": missing}
    return Report("inspect", facts, tables, inputs=profile.inputs, view=_view, notices=reading_notices(profile))


def _view(report: Report) -> list[Block]:
    summary, ranks, missing = report.summary, report.tables["ranks"], report.tables["holes"]
    shares = declared_columns("inspect", "summary", *_SHARES)
    facts = {
        "Profile": describe_profile(ranks),
        "Version": ", ".join(summary["versions"]),
        "Mapping": describe_mapping(ranks),
        "Steps": describe_steps(ranks),
        "Markers": ", ".join(summary["markers"]) or "none",
        "Modules": "inferred" if summary["structure"] == INFERRED else None,
        "Time with": ", ".join(f"{share.label} {percent(summary[share.key])}" for share in shares),
    }
    shown = "rank", "devices", "steps", "kernels", *KIND_TIMES, "module_share"
    return [
        Verdict(f"This capture has {counted(len(missing), 'hole')}." if len(missing) else "This capture is complete."),
        Facts([(label, text) for label, text in facts.items() if text]),
        Items("To fill them", [Item(row["problem"], [row["remedy"]]) for row in missing.to_dict("records")]),
        Table("Ranks, whole capture", ranks, declared_columns("inspect", "ranks", *shown)),
    ]
