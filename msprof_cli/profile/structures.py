"""The one choice between the modules of the marks and the inferred ones, for all the sides of a command."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache

import numpy as np
import pandas as pd

from msprof_cli.profile.model import AUTO, Profile
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.modules import INFERRED, MARKS, STRUCTURES, Structure
from msprof_cli.trace.opening import is_in_a_layer
from msprof_cli.trace.tree import FIRST_MODULE_ID, NO_MODULE_ID, OUTSIDE_ID, paths_of

_COMPILED = re.compile(r"GraphModule|OptimizedModule|CompiledF|CUDAGraph|ACLGraph|<lambda>", re.IGNORECASE)
# Marks serve while they explain, and match, over this share of the time, so marks that mostly work always stand.
_ENOUGH = 0.5
_NEARLY_ALL = 0.95
_MOST_MOVED = 0.01  # Less of the time is too little for a finding.
_NEW_IN_VERSION_3 = {Part.MIXER.label, Part.BLOCK.label}


def choose_structure(
    asked_for: str,
    profiles_under: Callable[[Structure], list[Profile]],
    *,
    has_named_modules: Callable[[list[Profile]], bool] | None = None,
    matched_share: Callable[[list[Profile]], float] | None = None,
) -> Structure:
    """Under `auto` the marks stand, unless a side's marks say little and all sides have layers.

    A comparison has two more tests. The modules that a map or a budget names decide alone, and marks that hardly match
    across the sides give way.
    """
    if asked_for != AUTO:
        return MARKS if asked_for == MARKS else INFERRED
    with_layers = profiles_under(MARKS)
    marked = [profile.closed() for profile in with_layers]
    if has_named_modules and has_named_modules(marked):
        return MARKS
    poorly_marked = [side for side, profile in enumerate(with_layers) if needs_inference(profile)]
    marks_clash = cache(lambda: matched_share is not None and matched_share(marked) <= _ENOUGH)
    if not (has_named_modules or poorly_marked or marks_clash()):
        return MARKS
    inferred = profiles_under(INFERRED)
    if not all(profile.has_modules for profile in inferred):
        return MARKS
    if has_named_modules:
        return INFERRED if has_named_modules(inferred) else MARKS
    if not _are_inferred_alike(inferred):
        return MARKS
    # Blocks say less than any marks do.
    if all(profile.has_modules for profile in marked) and any(_layer_share(side) <= _ENOUGH for side in inferred):
        has_blocks = any(Part.BLOCK.label in profile.tree.ids for profile in inferred)
        if (has_blocks or any(profile.has_own_ranges for profile in marked)) and not marks_clash():
            return MARKS
    tells_more = any(_tells_more(inferred[side], marked[side]) for side in poorly_marked)
    return INFERRED if tells_more or marks_clash() else MARKS


def choose_for_memory(asked_for: str, placed_shares: Mapping[Structure, float]) -> Structure:
    """`placed_shares` is the least share of a side's held bytes with a module, for each structure that all have."""
    if asked_for != AUTO:
        return MARKS if asked_for == MARKS else INFERRED
    if len(placed_shares) < len(STRUCTURES):
        return next(iter(placed_shares), MARKS)
    return INFERRED if placed_shares[MARKS] < min(_ENOUGH, placed_shares[INFERRED]) else MARKS


def needs_inference(marked: Profile) -> bool:
    categories = set(marked.details["category"].unique())
    may_have_layers = not categories.isdisjoint({"matmul", "convolution"})
    return may_have_layers and _opaque_share(marked) > 1 - _ENOUGH


def _are_inferred_alike(profiles: list[Profile]) -> bool:
    """A baseline of version 2 was inferred by fewer rules. What those left out would pass for a change."""
    if len({profile.baseline_version == 2 for profile in profiles}) == 1:
        return True
    old, new = sorted(profiles, key=lambda profile: profile.baseline_version != 2)
    if not _NEW_IN_VERSION_3.isdisjoint(new.tree.names):
        return False
    # A kernel that both sides call equally often should have its calls in the same places.
    before, after = _calls_by_place(old).align(_calls_by_place(new), fill_value=0)
    calls = [side.groupby("kernel").transform("sum") for side in (before, after)]
    time_per_call = new.details.groupby("kernel")["total_ns"].sum() / new.details.groupby("kernel")["calls"].sum()
    moved = (after - before).clip(lower=0).where(np.isclose(calls[0], calls[1]), 0).groupby("kernel").sum()
    return bool((moved * time_per_call).sum() <= _MOST_MOVED * (after.groupby("kernel").sum() * time_per_call).sum())


def _calls_by_place(profile: Profile) -> "pd.Series[float]":
    """For each step of a rank."""
    details = profile.details[profile.details["module"] != OUTSIDE_ID]
    keys = [
        details["kernel"],
        pd.Series(paths_of(profile.tree, details["module"]), details.index, name="path"),
        "phase",
    ]
    return details.groupby(keys)["calls"].sum().astype(float) / int(profile.ranks["steps_used"].map(len).sum())


def _layer_share(profile: Profile) -> float:
    """Of the compute in steps, how much is in inferred layers."""
    details = profile.details
    compute = details[(details["kind"] == "compute") & (details["module"] != OUTSIDE_ID)]
    in_layer = is_in_a_layer(profile.tree)[compute["module"].to_numpy()]
    return float(compute["total_ns"][in_layer].sum() / (compute["total_ns"].sum() or 1))


def _tells_more(inferred: Profile, marked: Profile) -> bool:
    return _opaque_share(inferred) < _opaque_share(marked) or _placed_ns(inferred) > _placed_ns(marked)


def _opaque_share(profile: Profile) -> float:
    """The most that any kind of step has of its kernel time in no module, in a compiled one, or in the only one.

    A program's own ranges count as the only module, since they serve only where there is nothing better.
    """
    if profile.opened_paths and _placed_ns(profile, profile.opened_paths) > _NEARLY_ALL * _placed_ns(profile):
        profile = profile.closed()  # With next to nothing marked around it, the inferred paths alone are plainer.
    tree, details = profile.tree, profile.details
    has_one_module = len(tree) == FIRST_MODULE_ID + 1 or profile.has_own_ranges
    is_opaque = np.array([has_one_module or bool(_COMPILED.search(name)) for name in tree.names])
    is_opaque[NO_MODULE_ID] = True
    module = details["module"].to_numpy()
    # No module would hold the optimizer.
    is_model = (module != OUTSIDE_ID) & (details["kind"] == "compute") & (details["purpose"] != "optimizer")
    time = details["total_ns"].where(is_model, 0).to_numpy(float)
    step_kind, _ = pd.factorize(details["step_kind"], use_na_sentinel=False)
    shares = np.bincount(step_kind, time * is_opaque[module]) / np.bincount(step_kind, time).clip(1)
    return float(shares.max(initial=0))


def _placed_ns(profile: Profile, within: Iterable[str] = ("",)) -> int:
    """The time in modules, or in those at and under some paths."""
    details, prefixes = profile.details, tuple(f"{path}/" if path else "" for path in within)
    is_chosen = np.array([f"{path}/".startswith(prefixes) for path in profile.tree.paths])
    is_chosen[:FIRST_MODULE_ID] = False
    return int(details["total_ns"][is_chosen[details["module"].to_numpy()]].sum())
