"""Choosing between the modules of the marks and the inferred ones."""

import re

import numpy as np
import pandas as pd

from msprof_cli.trace.tree import FIRST_MODULE_ID, NO_MODULE_ID, OUTSIDE_ID, Tree

AUTO = "auto"
_COMPILED = re.compile(r"GraphModule|OptimizedModule|CompiledF|CUDAGraph|ACLGraph|<lambda>", re.IGNORECASE)


def opaque_share(tree: Tree, details: pd.DataFrame) -> float:
    """The most that any kind of step has of its kernel time in no module, in a compiled one, or in the only one."""
    is_opaque = np.array([bool(_COMPILED.search(name)) for name in tree.names]) | (len(tree) == FIRST_MODULE_ID + 1)
    is_opaque[NO_MODULE_ID] = True
    module, kind, purpose = (details[name].to_numpy() for name in ("module", "kind", "purpose"))
    # No module would hold the optimizer.
    time = details["total_ns"].to_numpy(float) * (
        (module != OUTSIDE_ID) & (kind == "compute") & (purpose != "optimizer")
    )
    step_kind = pd.factorize(details["step_kind"], use_na_sentinel=False)[0]
    shares = np.bincount(step_kind, time * is_opaque[module]) / np.bincount(step_kind, time).clip(1)
    return float(shares.max(initial=0))


def may_have_layers(details: pd.DataFrame) -> bool:
    """A quick test, which saves reading a capture again for nothing."""
    categories = set(details["category"].unique())
    return "matmul" in categories and not categories.isdisjoint({"attention", "softmax", "reduction"})


def wants_inferring(tree: Tree, details: pd.DataFrame) -> bool:
    return opaque_share(tree, details) > 0.5 and may_have_layers(details)


def tells_more(inferred: tuple[Tree, pd.DataFrame], marked: tuple[Tree, pd.DataFrame]) -> bool:
    return opaque_share(*inferred) < opaque_share(*marked) or _placed_ns(inferred[1]) > _placed_ns(marked[1])


def _placed_ns(details: pd.DataFrame) -> int:
    return int(details["total_ns"][details["module"] >= FIRST_MODULE_ID].sum())
