"""The inferred paths, which are the same for every model and vendor."""

from enum import IntEnum, auto

import numpy as np


class Part(IntEnum):
    """In the order of the tree."""

    NONE = 0
    EMBEDDING = auto()
    LAYER = auto()
    NORM = auto()
    ATTENTION = auto()
    QKV = auto()
    CORE = auto()
    OUTPUT = auto()
    MIXER = auto()
    MIXER_IN = auto()
    MIXER_CORE = auto()
    MIXER_OUTPUT = auto()
    MLP = auto()
    UP = auto()
    ACTIVATION = auto()
    DOWN = auto()
    MOE = auto()
    ROUTER = auto()
    DISPATCH = auto()
    EXPERTS = auto()
    COMBINE = auto()
    BLOCK = auto()
    HEAD = auto()
    OPTIMIZER = auto()

    @property
    def label(self) -> str:
        return {"QKV": "QKV", "MLP": "MLP", "MOE": "MoE"}.get(self.name, self.name.removeprefix("MIXER_").title())


_CHILDREN = {
    Part.LAYER: (Part.NORM, Part.ATTENTION, Part.MIXER, Part.MLP, Part.MOE),
    Part.ATTENTION: (Part.QKV, Part.CORE, Part.OUTPUT),
    Part.MIXER: (Part.MIXER_IN, Part.MIXER_CORE, Part.MIXER_OUTPUT),
    Part.MLP: (Part.UP, Part.ACTIVATION, Part.DOWN),
    Part.MOE: (Part.ROUTER, Part.DISPATCH, Part.EXPERTS, Part.COMBINE),
}
PARENTS = {child: parent for parent, children in _CHILDREN.items() for child in children}
IN_LAYER = (Part.LAYER, *PARENTS)
IS_IN_LAYER = np.isin(np.arange(len(Part)), IN_LAYER)
AS_MIXER = {
    Part.ATTENTION: Part.MIXER,
    Part.QKV: Part.MIXER_IN,
    Part.CORE: Part.MIXER_CORE,
    Part.OUTPUT: Part.MIXER_OUTPUT,
}
"""A mixer is read as if it were attention, and its parts are then renamed."""
