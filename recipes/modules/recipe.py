"""Statistics per module, op and kernel for one profile."""

from functools import partial
from pathlib import Path
from typing import Unpack

from msprof_cli.profile.load import Digests, LoadedSides
from msprof_cli.profile.request import AnyPath, ProfileOptions, request_from
from msprof_cli.profile.roofline import roofline_of
from msprof_cli.profile.tables import baseline_content, steady_tables
from msprof_cli.report.blocks import OnPage
from msprof_cli.report.model import Report
from msprof_cli.trace.model import Need
from msprof_cli.trace.modules import INFERRED, MARKS

from ..strips import ShownSide, typical_strips
from .view import view


def modules(
    profile: AnyPath, *, chip: AnyPath | None = None, page: bool = True, **options: Unpack[ProfileOptions]
) -> Report:
    """Where a profile's device time goes. Written as JSON, the report is a baseline for `calibrate`.

    Without `page`, nothing is kept for the typical step that only an HTML page draws.
    """
    selection, loading = request_from(options)
    digests = Digests(Need.WORK | Need.COUNTERS, both_structures=True, steps="typical" if page else "none")
    sides = LoadedSides([(Path(profile), selection)], loading, digests)
    (chosen,) = sides.chosen()
    other = None
    if chosen.baseline_version != 1:
        (other,) = sides.folded(sides.under(INFERRED if chosen.structure == MARKS else MARKS))
    content = baseline_content(chosen, other, selection, chip)
    step_strips = OnPage(partial(typical_strips, [ShownSide("profile", chosen, chosen.tree.ids)]))
    tables, roofline = partial(steady_tables, chosen, chip), roofline_of(chosen.ranks, chip)
    return Report("modules", **content, view=partial(view, step_strips, tables, chosen.tree, roofline))
