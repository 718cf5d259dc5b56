"""The modules of a rank's work, whether marked or inferred."""

from dataclasses import dataclass, field
from typing import Literal

from msprof_cli.arrays import Ints, Mask
from msprof_cli.trace.module_calls import ModuleCalls
from msprof_cli.trace.tree import Tree

Structure = Literal["marks", "inferred"]
"""Where modules come from: the host's ranges, or the order of the kernels."""
MARKS: Structure = "marks"
INFERRED: Structure = "inferred"
STRUCTURES = MARKS, INFERRED


@dataclass(frozen=True)
class Modules:
    """The modules of a rank's work, under one structure."""

    structure: Structure
    tree: Tree
    module: Ints
    """For each piece of work, its number in the tree."""
    backward: Mask
    recomputed: Mask
    called: Ints
    """For each forward call, the module that was called."""
    call_step: Ints
    """For each forward call, its step."""
    calls: ModuleCalls | None = None
    """The host's ranges, where those give the modules."""
    opened: list[str] = field(default_factory=list)
    """The paths of the marked modules that have inferred layers under them."""
