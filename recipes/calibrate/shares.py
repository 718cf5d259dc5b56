"""The report where a side is only a summary of its kernels. Its length is unknown, so only shares compare."""

from msprof_cli.report.blocks import Block, Column, Table, Text, Verdict
from msprof_cli.report.model import Report
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.words import percent

_CAVEAT = (
    "A share can grow because the rest got faster. For times per step, modules and a gate, pass the captures "
    "themselves: kernel_details.csv or the whole folder on Ascend, and the .sqlite export of Nsight Systems."
)


def share_blocks(report: Report) -> list[Block]:
    rows = report.tables["shares"]
    verdict = "The sides' lengths are unknown, so only their shares of device time compare."
    if len(rows) and rows["diff_share"].max() > 0:
        grown = rows.loc[rows["diff_share"] == rows["diff_share"].max()].iloc[0]
        before, after = (percent(grown[f"{side}_share"]) for side in SIDE_NAMES)
        verdict += f" That of {grown['category']} grows most, from {before} to {after}."
    columns = [Column("category", "category"), *(Column(f"{side}_share", side) for side in SIDE_NAMES)]
    columns.append(Column("diff_share", "change", signed=True))
    return [Verdict(verdict), Table("Share of device time by kernel category", rows, columns), Text(_CAVEAT, "muted")]
