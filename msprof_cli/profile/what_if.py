"""The user's own question, as a change to replay: the time of what is selected, multiplied."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import translate

import numpy as np
import pandas as pd
from rapidfuzz import process

from msprof_cli.arguments import WhatIf
from msprof_cli.arrays import Mask
from msprof_cli.errors import UsageError
from msprof_cli.profile.graphs import ProfileReplay
from msprof_cli.replay.job import Change
from msprof_cli.replay.rank_graph import Spent
from msprof_cli.spelling import function_name, short_name
from msprof_cli.trace.host import Cause
from msprof_cli.trace.tree import FIRST_MODULE_ID, Tree, path_fits

_MOST_SUGGESTED = 5


def supposed_change(replayed: ProfileReplay, tree: Tree, suppositions: Sequence[WhatIf]) -> Change:
    """What several of them select is multiplied by each one's factor."""
    ns = replayed.replay.pieces["ns"]
    factor = np.ones(len(ns))
    for supposition in suppositions:
        factor[_selected(replayed, tree, supposition)] *= supposition.factor
    return Change(ns * (1 - factor))


def _selected(replayed: ProfileReplay, tree: Tree, supposition: WhatIf) -> Mask:
    pieces, (selector, pattern, _) = replayed.replay.pieces, supposition
    on_device: Mask = np.isin(pieces["cause"], [Spent.COMPUTE, Spent.COPY, Spent.TRANSFER])
    work = replayed.descriptions
    match selector:
        case "host":
            chosen = pieces["cause"] < Cause.BETWEEN_KERNELS
            remedy = "The capture has no launch records, so its idle time is not known to be the host's."
        case "device":
            return on_device
        case "transfer":
            chosen, remedy = pieces["cause"] == Spent.TRANSFER, "The capture has no communication."
        case "rank":
            chosen = (pieces["cause"] == Spent.COMPUTE) & (pieces["rank"] == int(pattern))
            remedy = _nearest(pattern, map(str, replayed.replay.ranks))
        case "module":
            chosen = on_device & _in_modules(tree, pattern)[work["module"]][replayed.description]
            remedy = _nearest(pattern, tree.names[FIRST_MODULE_ID:])
        case _:
            names = work[selector].dropna().unique()
            fitting = [name for name in names if _name_fits(pattern, name)]
            chosen = on_device & work[selector].isin(fitting).to_numpy()[replayed.description]
            remedy = _nearest(pattern, map(function_name, names))
    if not chosen.any():
        raise UsageError(f"--what-if {supposition} selects nothing. {remedy}")
    return np.asarray(chosen)


def _in_modules(tree: Tree, pattern: str) -> Mask:
    """For each module: whether the pattern fits it, or one around it."""
    fits = np.zeros(len(tree), np.bool_)
    for module in range(FIRST_MODULE_ID, len(tree)):
        parent = tree.parents[module]
        fits[module] = (parent >= 0 and fits[parent]) or path_fits(pattern, tree.paths[module])
    return fits


def _name_fits(pattern: str, name: str) -> bool:
    """In any of the forms in which a report shows it."""
    forms = name, short_name(name), function_name(name)
    return any(form == pattern or re.match(translate(pattern), form, re.IGNORECASE) for form in forms)


def _nearest(pattern: str, names: Iterable[str]) -> str:
    choices = pd.unique(np.array(list(names), object)).tolist()
    nearest = [name for name, *_ in process.extract(pattern, choices, processor=str.lower, limit=_MOST_SUGGESTED)]
    return f"The nearest are {', '.join(nearest)}; * stands for any text." if nearest else "The capture has none."
