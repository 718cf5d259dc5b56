"""Opening a marked module that hides whole layers, as a compiled transformer does. The marks around it stand."""

import copy
from dataclasses import replace

import numpy as np

from msprof_cli.arrays import Ints, Mask, counts, rows_where, sums
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.inference.structure import Inference
from msprof_cli.trace.kernels.letters import Letter
from msprof_cli.trace.modules import Modules
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT, Tree

_MIN_LAYERS_PER_CALL = 2  # A module that holds one layer is that layer, under its own name.
_MIN_SHARE_IN_LAYERS = 0.5  # Of its own time. With less, the layers would not explain it.


def may_hide_layers(marked: Modules, inference: Inference) -> bool:
    """A quick test, so that most marked captures need no inference."""
    is_core = inference.has_role(Letter.ATTENTION, Letter.MIXER, Letter.SOFTMAX)
    count = len(marked.tree)
    cores, calls = counts(marked.module[is_core & ~marked.backward], count), counts(marked.called, count)
    return bool((cores >= _MIN_LAYERS_PER_CALL * calls.clip(1))[FIRST_MODULE_ID:].any())


def opened(marked: Modules, inferred: Modules, call_work: Ints, duration: Ints) -> Modules:
    """`call_work` is a piece of work in each of the inferred calls."""
    count = len(marked.tree)
    in_layer = is_in_a_layer(inferred.tree)
    is_layer = in_layer & (np.array(inferred.tree.parents) == ROOT)
    layers = counts(marked.module[call_work[is_layer[inferred.called]]], count)
    own_ns, layers_ns = (sums(marked.module, duration, count, chosen) for chosen in (None, in_layer[inferred.module]))
    is_opened = (layers >= _MIN_LAYERS_PER_CALL * counts(marked.called, count).clip(1)) & (layers_ns > 0)
    is_opened &= layers_ns >= _MIN_SHARE_IN_LAYERS * own_ns
    # A module with marked children of the same names could not tell them from these.
    for name, parent in zip(marked.tree.names, marked.tree.parents, strict=True):
        if parent != ROOT and is_layer_name(name):
            is_opened[parent] = False
    is_opened[:FIRST_MODULE_ID] = False
    if not is_opened.any():
        return marked

    tree, module = copy.deepcopy(marked.tree), marked.module.copy()
    called, call_step = [marked.called], [marked.call_step]
    for outer in rows_where(is_opened).tolist():
        rows = rows_where((marked.module == outer) & in_layer[inferred.module])
        number = _graft(tree, outer, inferred.tree, np.unique(inferred.module[rows]))
        module[rows] = number[inferred.module[rows]]
        calls = rows_where((marked.module[call_work] == outer) & (number[inferred.called] != outer))
        called.append(number[inferred.called[calls]])
        call_step.append(inferred.call_step[calls])
    paths = [marked.tree.paths[outer] for outer in rows_where(is_opened)]
    return replace(
        marked,
        tree=tree,
        module=module,
        called=np.concatenate(called),
        call_step=np.concatenate(call_step),
        opened=paths,
    )


def is_layer_name(name: str) -> bool:
    return name.partition("#")[0] == Part.LAYER.label


def is_in_a_layer(tree: Tree) -> Mask:
    return np.array([is_layer_name(path.partition("/")[0]) for path in tree.paths])


def _graft(tree: Tree, outer: int, inferred: Tree, wanted: Ints) -> Ints:
    """Add some inferred modules under `outer`. Returns each one's new number, and `outer` for all the others."""
    number = np.full(len(inferred), outer, np.int32)

    def add(module: int) -> int:
        parent = inferred.parents[module]
        number[module] = tree.add(outer if parent == ROOT else add(parent), inferred.names[module])
        return int(number[module])

    for module in wanted.tolist():
        add(module)
    return number
