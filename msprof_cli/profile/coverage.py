"""What a capture lacks, and the capture option that would supply it."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from msprof_cli.notices import Notice, notice
from msprof_cli.profile.model import KIND_TIMES, Profile
from msprof_cli.profile.steady import unsteady_notices
from msprof_cli.readers.registry import format_named
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.modules import MARKS
from msprof_cli.trace.tree import NO_MODULE_ID, OUTSIDE_ID

# Holes in less than this share of the device time are not worth a message.
_NOTABLE = 0.05
# Inferred modules are worth a warning where they hold less than this share of the compute.
_MOSTLY_PLACED = 0.8
# Backward work with no link can be charged to the wrong module, so less of it is worth a warning.
_NOTABLE_UNLINKED = 0.01
_MOST_DOMAINS = 5
_WHOLE_CAPTURE = "For those, pass the capture: kernel_details.csv or its whole folder, or the .sqlite export of nsys."


class Hole(NamedTuple):
    what: str
    notice: Notice
    is_warning: bool = True
    """Whether it changes how the figures should be read, so that every report repeats it."""


def mean_share(profile: Profile, column: str) -> float:
    """Over all ranks, by their device time."""
    weight = profile.ranks[KIND_TIMES].sum(axis=1) - profile.ranks["outside_ns"]
    return float((profile.ranks[column] * weight).sum() / (weight.sum() or 1))


def holes(profile: Profile) -> Iterator[Hole]:
    if profile.is_summary:
        yield Hole("summary", notice("only_a_summary", remedy=_WHOLE_CAPTURE))
        return
    ranks = profile.ranks
    known = format_named(ranks["format"].iloc[0])
    remedies = known.remedies if known else {}
    launch, op = mean_share(profile, "launch_share"), mean_share(profile, "op_share")
    module, graph = mean_share(profile, "module_share"), mean_share(profile, "graph_share")
    borrowed = mean_share(profile, "borrowed_share")
    domains = sorted({domain for names in ranks["other_domains"] for domain in names})
    has_modules, is_marked = profile.has_modules, profile.structure == MARKS
    # No option of the profiler gives marks or ops to a replay whose capture was not recorded.
    bare_graph = graph - mean_share(profile, "captured_share")
    has_marks = any("nn.Module events" in markers for markers in ranks["markers"])
    if domains and not (has_modules and is_marked):
        remedy = f"Add --domain {shlex.quote(domains[0])} to use those as modules."
        yield Hole(
            "modules",
            notice("modules_in_other_domain", domains=domains[:_MOST_DOMAINS], remedy=remedy),
            not has_modules,
        )
    elif not has_modules:
        yield Hole("modules", notice("no_modules" if is_marked else "no_layers", remedy=remedies.get("modules")))
    elif profile.has_own_ranges:
        yield Hole("modules", notice("modules_from_own_ranges", share=module), False)
    elif (in_blocks := _share_in_blocks(profile)) > 1 - _MOSTLY_PLACED:
        yield Hole("modules", notice("unnamed_blocks", share=in_blocks, remedy=remedies.get("modules")))
    elif not is_marked and not (has_marks and bare_graph > 1 - _MOSTLY_PLACED and module >= _MOSTLY_PLACED):
        inferred = notice("modules_inferred", share=module, remedy=remedies.get("modules"))
        yield Hole("modules", inferred, _compute_share(profile) < _MOSTLY_PLACED)
    if bare_graph >= _NOTABLE:
        replays = notice("graph_replays", share=graph, module_share=module, remedy=remedies.get("graph"))
        yield Hole("graph", replays, is_marked or not has_modules)
    if launch < 1 - _NOTABLE:
        unlaunched = notice("no_launches" if is_marked else "no_ops", share=1 - launch, remedy=remedies.get("launches"))
        yield Hole("launches", unlaunched, launch > 0 and is_marked)
    if borrowed and is_marked:
        unlinked = notice("unlinked_backward", share=borrowed, remedy=remedies.get("ops"))
        yield Hole("backward", unlinked, borrowed >= _NOTABLE_UNLINKED and not profile.has_own_ranges)
    if launch > 0 and op < (launch - bare_graph) / 2:
        yield Hole("ops", notice("few_ops", share=op, remedy=remedies.get("ops")), False)
    if (ranks["step_source"] != "markers").any():
        yield Hole("steps", notice("no_step_markers", remedy=remedies.get("steps")), False)
    if "details" in remedies and profile.details["dtype"].isna().all():
        yield Hole("details", notice("no_kernel_details", remedy=remedies["details"]), False)


def _compute_share(profile: Profile) -> float:
    """Of the compute kernels' time in steps, how much has a module."""
    rows = profile.module_steps[profile.module_steps["module"] != OUTSIDE_ID]
    return float(rows["compute_ns"][rows["module"] != NO_MODULE_ID].sum() / (rows["compute_ns"].sum() or 1))


def _share_in_blocks(profile: Profile) -> float:
    if profile.structure == MARKS:
        return 0
    rows = profile.module_steps[profile.module_steps["module"] != OUTSIDE_ID]
    in_blocks = rows["module"] == profile.tree.ids.get(Part.BLOCK.label, -1)
    return float(rows["compute_ns"][in_blocks].sum() / (rows["compute_ns"].sum() or 1))


def reading_notices(profile: Profile) -> list[Notice]:
    return [notice("simulated"), *profile.notices] if profile.is_simulated else list(profile.notices)


def notices_about(profile: Profile, asked_steps: frozenset[int] | None) -> list[Notice]:
    ranks = profile.ranks
    notices = reading_notices(profile) + [hole.notice for hole in holes(profile) if hole.is_warning]
    notices += unsteady_notices(profile.timeline)
    if (early := ranks["early_ns"].sum()) > _NOTABLE * ranks[KIND_TIMES].to_numpy().sum():
        notices.append(notice("early_work", ns=int(early)))
    if absent := set(asked_steps or ()) - {step for used in ranks["steps_used"] for step in used}:
        notices.append(notice("steps_absent", steps=sorted(absent)))
    if (several := ranks["devices"].map(len) > 1).any():
        notices.append(notice("several_devices", ranks=ranks["rank"][several].tolist()))
    return notices
