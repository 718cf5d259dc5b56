"""Choosing one kind of structure for both sides of a comparison."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msprof_cli.compare.comparison import Comparison, compare
from msprof_cli.compare.settings import Budget, ModuleMap
from msprof_cli.errors import InputError
from msprof_cli.profile.load import Loading, Profiles
from msprof_cli.profile.model import Profile, Selection
from msprof_cli.profile.request import AnyPath
from msprof_cli.profile.structures import AUTO
from msprof_cli.trace.attribution import MARKS

_HARDLY_MATCHED = 0.5


def compared(
    wanted: Sequence[tuple[Path, Selection]],
    loading: Loading,
    module_map: ModuleMap | None,
    budget: Budget | None,
    threshold: float,
    chips: tuple[AnyPath | None, AnyPath | None],
) -> Comparison:
    """Under `auto`, the modules that a map or a budget names decide. Else the marks stand if they serve and match."""
    is_free = wanted[0][1].structure == AUTO
    if is_free and (module_map or (budget and budget.limits.module)):
        profiles = Profiles([(path, replace(options, structure=MARKS)) for path, options in wanted], loading)
        summaries = profiles.chosen()
        if not _has_named_modules(summaries, module_map, budget):
            inferred = profiles.inferred()
            summaries = inferred if inferred and _has_named_modules(inferred, module_map, budget) else summaries
        return compare(summaries, module_map, threshold, chips)

    profiles = Profiles(wanted, loading)
    summaries = profiles.chosen()
    comparison = compare(summaries, module_map, threshold, chips)
    hardly_match = summaries[0].structure == MARKS and (comparison.matched_share or 0) <= _HARDLY_MATCHED
    if profiles.may_infer and hardly_match and (inferred := profiles.inferred()):
        return compare(inferred, None, threshold, chips)
    return comparison


def _has_named_modules(summaries: Sequence[Profile], module_map: ModuleMap | None, budget: Budget | None) -> bool:
    trees = [profile.tree for profile in summaries]
    try:
        if module_map:
            module_map.resolve(trees)
    except InputError:
        return False
    paths = [path for tree in trees for path in tree.paths]
    return all(any(map(limit.matches_path, paths)) for limit in (budget.limits.module if budget else ()))
