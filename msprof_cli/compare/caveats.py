"""What the reader of a comparison must know before trusting it."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from msprof_cli.compare.comparison import WHOLE_CAPTURE, Comparison
from msprof_cli.compare.figures import Figures
from msprof_cli.compare.kinds import kind_notices
from msprof_cli.notices import Notice, notice
from msprof_cli.profile.coverage import notices_about
from msprof_cli.profile.model import Selection
from msprof_cli.profile.peers import knows_waits
from msprof_cli.profile.structures import wants_inferring
from msprof_cli.readers.registry import format_named
from msprof_cli.trace.attribution import MARKS
from msprof_cli.trace.tree import ROOT
from msprof_cli.words import counted, numbered, spans

POORLY_MATCHED = 0.8
_MOST_PAIRS = 8


def caveats(figures: Figures, options: Sequence[Selection]) -> Iterator[Notice]:
    comparison = figures.comparison
    for side, own in zip(comparison.sides, options, strict=True):
        yield from (structs.replace(one, side=side.name) for one in notices_about(side.profile, own.steps))
    inputs = [{path.resolve() for path in side.profile.inputs} for side in comparison.sides]
    if inputs[0] == inputs[1] and options[0] == options[1]:
        yield notice("same_capture")
    if {*comparison.baseline.profile.ranks["rank"]} != {*comparison.candidate.ranks}:
        yield notice("different_ranks", pairs=describe_pairs(comparison))
    for side, other in (comparison.sides, comparison.sides[::-1]):
        copies = figures.mean[f"{other.name}_exposed_copy_ns"]
        formats = map(format_named, side.profile.ranks["format"].unique())
        if copies and all(known and not known.has_copies for known in formats):
            yield notice("no_copies", lacking=side.name, other=other.name, ns=copies, unit=comparison.basis.unit)
        if (
            side.profile.ranks["waited_ns"].any()
            and figures.mean[f"{other.name}_comm_ns"]
            and not knows_waits(other.profile)
        ):
            yield notice("waits_on_one_side", knowing=side.name, other=other.name)
    if comparison.basis == WHOLE_CAPTURE:
        yield notice("whole_capture")
    if comparison.is_by_step and options[0].kind == options[1].kind:
        yield from kind_notices(comparison.profiles)
    for side, other in (comparison.sides, comparison.sides[::-1]):
        if side.profile.is_first_release and wants_inferring(other.profile.tree, other.profile.details):
            yield structs.replace(notice("first_release_baseline"), side=side.name)
    if figures.less_work.notice:
        yield figures.less_work.notice
    share = figures.matched_share or 0
    if share < POORLY_MATCHED and all(side.profile.tree.children[ROOT] for side in comparison.sides):
        yield notice("poorly_matched" if comparison.baseline.profile.structure == MARKS else "other_parts", share=share)
    for side, other in (comparison.sides, comparison.sides[::-1]):
        levels, other_levels = (max(one.profile.tree.depths) + 1 for one in (side, other))
        if side.profile.marks is None and side.profile.tree.children[ROOT] and levels < other_levels:
            yield structs.replace(notice("stored_depth_unknown", depth=levels), side=side.name)


def describe_pairs(comparison: Comparison) -> str:
    partners = comparison.baseline.ranks
    same = partners[partners == partners.index]
    parts = [f"{numbered('rank', same)} paired by number"] if len(same) else []
    others = partners.drop(same.index)
    groups = others.groupby(others).groups
    parts += [f"candidate {spans(own)} against baseline {rank}" for rank, own in list(groups.items())[:_MOST_PAIRS]]
    if len(groups) > _MOST_PAIRS:
        parts.append(f"{counted(len(groups) - _MOST_PAIRS, 'more baseline rank')} in turn")
    if unused := {*comparison.baseline.profile.ranks["rank"]} - {*partners}:
        parts.append(f"baseline {spans(unused)} left out")
    return "; ".join(parts)
