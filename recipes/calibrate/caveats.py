"""What the reader of a comparison must know before trusting it."""

from collections.abc import Iterator, Sequence

from msprof_cli.report.formatting import counted, duration, numbered, percent, spans
from msprof_cli.summary.coverage import warnings_about
from msprof_cli.summary.model import SummaryOptions
from msprof_cli.trace.tree import ROOT

from .comparison import WHOLE_CAPTURE, Comparison
from .figures import Figures

POORLY_MATCHED = 0.8
_MOST_PAIRS = 8


def caveats(figures: Figures, options: Sequence[SummaryOptions]) -> Iterator[str]:
    comparison = figures.comparison
    before, after = (warnings_about(s.summary, own.steps) for s, own in zip(comparison.sides, options, strict=True))
    yield from (f"{'Both sides' if text in after else 'Baseline'}: {text}" for text in before)
    yield from (f"Candidate: {text}" for text in after if text not in before)

    inputs = [{path.resolve() for path in side.summary.inputs} for side in comparison.sides]
    if inputs[0] == inputs[1] and options[0] == options[1]:
        yield "The baseline and the candidate are the same capture."
    if {*comparison.baseline.summary.ranks["rank"]} != {*comparison.candidate.ranks}:
        yield f"The sides have different ranks: {describe_pairs(comparison)}."
    for side, other in (comparison.sides, comparison.sides[::-1]):
        copies = figures.mean[f"{other.name}_exposed_copy_ns"]
        if (side.summary.ranks["format"] == "ascend-csv").all() and copies:
            yield (
                f"The {side.name} is a kernel table, which lists no copies: their time shows as idle. "
                f"The {other.name} has {duration(copies)} of exposed copies {comparison.basis.unit}."
            )
    if comparison.basis == WHOLE_CAPTURE:
        yield (
            "The sides share neither step markers nor a root module, so whole captures are compared. The figures are "
            "fair only if both hold the same work."
        )
    if (
        all(side.summary.tree.children[ROOT] for side in comparison.sides)
        and (figures.matched_share or 0) < POORLY_MATCHED
    ):
        yield (
            f"{percent(figures.matched_share or 0)} of the time inside modules is matched, so trust the kernel "
            "categories over the modules. If this is one model, try --instances or --map."
        )


def describe_pairs(comparison: Comparison) -> str:
    partners = comparison.baseline.ranks
    same = partners[partners == partners.index]
    parts = [f"{numbered('rank', same)} paired by number"] if len(same) else []
    others = partners.drop(same.index)
    groups = others.groupby(others).groups
    parts += [f"candidate {spans(own)} against baseline {rank}" for rank, own in list(groups.items())[:_MOST_PAIRS]]
    if len(groups) > _MOST_PAIRS:
        parts.append(f"{counted(len(groups) - _MOST_PAIRS, 'more baseline rank')} in turn")
    if unused := {*comparison.baseline.summary.ranks["rank"]} - {*partners}:
        parts.append(f"baseline {spans(unused)} left out")
    return "; ".join(parts)
