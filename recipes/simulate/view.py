"""The simulator's reports, laid out for people."""

from msprof_cli.report.blocks import Block, Column, Facts, Table, Verdict
from msprof_cli.report.formatting import counted, duration
from msprof_cli.report.model import Report

from .basis import closing_notes


def model_view(report: Report) -> list[Block]:
    summary = report.summary
    facts = [
        ("Model", f"{summary['model']}, {counted(summary['layers'], 'layer')}, {summary['dtype']}, {summary['mode']}"),
        ("Ranks", f"{summary['ranks']} (tp {summary['tp']}, dp {summary['dp']}, pp {summary['pp']})"),
        ("Capture", f"{counted(summary['steps'], 'step')}, {counted(summary['kernels'], 'kernel')}"),
    ]
    if summary["baseline_chip"]:
        facts.append(("Baseline", f"{duration(summary['baseline_step_ns'])} a step on {summary['baseline_chip']}"))
    if summary["faults"]:
        facts.append(("Planted", ", ".join(summary["faults"])))
    modules = [
        Column("path", "module", keep_end=True),
        Column("phase", "phase"),
        Column("self_ns", "self"),
        Column("self_share", "share"),
    ]
    ranks = [("rank", "rank"), ("kernels", "kernels"), ("compute_ns", "compute"), ("comm_ns", "comm")]
    ranks += [("wait_ns", "of it waiting"), ("host_ns", "steps last")]
    speed = f"{duration(summary['step_ns'])} a step on {summary['chip']}, {summary['tokens_per_s']:,.0f} tokens/s"
    return [
        Verdict(f"Simulated: {speed}."),
        Facts(facts),
        Table("Device time a step, mean over ranks", report.tables["modules"], modules),
        Table("Ranks, over the capture", report.tables["ranks"], [Column(*column) for column in ranks]),
        *closing_notes(report),
    ]
