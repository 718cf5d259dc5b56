"""The `simulate project` report for people."""

from msprof_cli.report.blocks import Block, Column, Facts, Table, Text, Verdict
from msprof_cli.report.model import Report
from msprof_cli.words import duration, percent

from ..basis import closing_notes, headed

_MOST_CATEGORIES = 3


def view(report: Report) -> list[Block]:
    summary, rows = report.summary, report.tables["modules"]

    def ranged(suffix: str) -> str:
        low, likely, high = (duration(summary[f"{name}{suffix}_ns"]) for name in ("low", "projected", "high"))
        return f"{likely} ({low} to {high})"

    verdict = f"On {summary['chip']}, a step's device time would be about {ranged('')}, "
    verdict += f"against {duration(summary['measured_ns'])} measured: {summary['ratio']:.2f}x."
    wall = f"{ranged('_wall')}, of which {duration(summary['projected_idle_ns'])} idle"
    largest = report.tables["unmodelled"].head(_MOST_CATEGORIES)[["category", "share"]].to_numpy()
    scaled = ", ".join(f"{category} {percent(share)}" for category, share in largest if share >= 0.001)
    facts = [
        ("Wall time", f"{wall}; measured {duration(summary['measured_wall_ns'])}"),
        ("From", summary["from_chip"] or "an unknown chip"),
        (
            "Modelled",
            f"{percent(summary['modelled_share'])} of the device time"
            + f"; scaled by bandwidth: {scaled}" * bool(scaled),
        ),
    ]
    if summary["measured_wait_ns"] > summary["measured_wall_ns"] / 20:
        waiting = f"{duration(summary['measured_wait_ns'])} of the measured step is waiting for a late rank"
        facts.append(("Waiting", f"{waiting}. A collective that is modelled has none of that."))
    rows = rows.assign(name=rows["name"].where(rows["phase"] == "forward", rows["name"] + " (bwd)"))
    columns = [Column("name", "module", keep_end=True), *headed(report, "modules")]
    caveat = "This supposes the same ops, fused as they are here. Between GPUs, projections have come out too fast, "
    caveat += "so plan with the range's upper half. No projection onto Ascend was checked against a real port."
    return [
        Verdict(verdict),
        Facts(facts),
        Table("Device time by module (self), per step", rows, columns),
        Text(caveat, "muted"),
        *closing_notes(report),
    ]
