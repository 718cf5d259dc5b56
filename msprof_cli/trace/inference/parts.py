"""The inferred paths, which are the same for every model and vendor."""

from enum import IntEnum


class Part(IntEnum):
    """In the order of the tree."""

    NONE = 0
    EMBEDDING = 1
    LAYER = 2
    NORM = 3
    ATTENTION = 4
    QKV = 5
    CORE = 6
    OUTPUT = 7
    MLP = 8
    UP = 9
    ACTIVATION = 10
    DOWN = 11
    MOE = 12
    ROUTER = 13
    DISPATCH = 14
    EXPERTS = 15
    COMBINE = 16
    HEAD = 17
    OPTIMIZER = 18

    @property
    def label(self) -> str:
        return {"QKV": "QKV", "MLP": "MLP", "MOE": "MoE"}.get(self.name, self.name.title())


_CHILDREN = {
    Part.LAYER: (Part.NORM, Part.ATTENTION, Part.MLP, Part.MOE),
    Part.ATTENTION: (Part.QKV, Part.CORE, Part.OUTPUT),
    Part.MLP: (Part.UP, Part.ACTIVATION, Part.DOWN),
    Part.MOE: (Part.ROUTER, Part.DISPATCH, Part.EXPERTS, Part.COMBINE),
}
PARENTS = {child: parent for parent, children in _CHILDREN.items() for child in children}
IN_LAYER = (Part.LAYER, *PARENTS)
