"""Steps where nothing marks them: from a transformer's passes, or else from the period of the kernels' names."""

import re
from collections.abc import Iterator

import numpy as np

from msprof_cli.arrays import Ints, rows_where, take
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.inference.passes import Passes
from msprof_cli.trace.inference.stretches import Crossing, Way
from msprof_cli.trace.inference.structure import Inference
from msprof_cli.trace.model import NO_TIME, Kind, Work

_FEWEST_KERNELS = 4
_MOST_ANCHORS = 16
_MOST_TIMES_A_STEP = 4
_MOST_COMPARED = 32
_ALIKE = 0.9
_LEAST_COVERED = 0.7


def period_edges(inference: Inference) -> Ints | None:
    """The times between which the whole steps were launched, if there are at least two. What is cut off is left out."""
    device = max(inference.devices, key=lambda own: len(own.kernels.rows))
    work, kernels = inference.work, device.kernels
    rows = kernels.rows[kernels.spelled]
    if not len(rows):
        return None
    is_early = work.early[rows]
    first = int(is_early.argmin())
    if device.passes and not device.passes.has_foreign_layers:
        cuts = _between_passes(device.passes, kernels.text, first)
    else:
        # Collectives run at their own pace, so their place among the others varies.
        letters = rows_where((work.kind[rows] == Kind.COMPUTE) & ~is_early)
        text = np.frombuffer(kernels.text.encode(), np.int8)[letters].tobytes().decode()
        duration = work.duration[rows[letters]]
        cuts = _between_repeats(work.name.codes[rows[letters]], text, duration)
        cuts = np.where(cuts > 0, np.append(letters, len(rows))[cuts], first)
    if len(cuts) < 3:
        return None
    places = np.append(kernels.spelled, len(kernels.rows))[cuts]
    if device.passes and not device.passes.backward.any():
        # All the copies between two passes of a server are the later one's.
        places[1:] = np.where(cuts[1:] < len(rows), kernels.spelled[cuts[1:] - 1] + 1, places[1:])
    edges = np.unique(_times(work, kernels.rows, places))
    return edges if len(edges) > 2 else None


def _times(work: Work, rows: Ints, places: Ints) -> Ints:
    """Just after the launch of the work before each place. A step begins with the copies of its inputs."""
    launch, start = work.launch[rows], work.start[rows]
    time = np.maximum.accumulate(launch if (launch > NO_TIME).mean() > 0.5 else start)
    others = rows_where(~work.name.where(lambda name: "HtoD" in name)[rows])
    inputs = places - 1 - take(others, np.searchsorted(others, places) - 1)
    # The copies before the first step can be the model's weights, and much else may come before it.
    inputs[0] = min(inputs[:2])
    opens = places - inputs
    duration = (work.end[rows] - start) * ~work.early[rows]
    is_set_up = duration[: opens[0]].sum() > (1 - _ALIKE) * duration[opens[0] : opens[1]].sum()
    edges: Ints = take(time, opens - 1, NO_TIME) + 1
    edges[0] = edges[0] if is_set_up else NO_TIME + 1
    edges[places == len(rows)] = -NO_TIME
    return edges


def _between_passes(passes: Passes, text: str, first: int) -> Ints:
    """A step ends with the optimizer; with none, with backward; with no backward, with the longest kind of pass."""
    is_whole_start = passes.core_start >= first
    cores, ends_pass = len(passes.way), passes.crossing[1:] == Crossing.PASS
    updates = np.unique(passes.core[passes.part == Part.OPTIMIZER])
    if len(updates):
        # Passes that follow the last update with no backward, as in evaluation, are steps too.
        later = rows_where(ends_pass)[rows_where(ends_pass) >= updates[-1]] + 1
        is_evaluation = len(later) > 1 and not re.search("[Blns]", text[passes.core_start[later[0] - 1] :])
        is_evaluation &= bool((passes.way[updates[-1] :] == Way.FORWARD).all())
        ends = np.append(updates, later) if is_evaluation else updates
    elif (passes.way == Way.BACKWARD).any():
        is_last = (passes.way == Way.BACKWARD) & (np.append(passes.way[1:], Way.FORWARD) == Way.FORWARD)
        ends = rows_where(is_last & ends_pass)[: 0 if "P" in text else None] + 1
    else:
        ends = _ends_of_main_passes(passes, rows_where(ends_pass) + 1, int(is_whole_start.argmax()))
    edges = np.unique(np.append(ends, is_whole_start.argmax()))
    edges = edges[edges >= is_whole_start.argmax()]
    if len(edges) < 3:
        return edges[:0]
    sizes = np.diff(edges)
    usual = np.median(sizes[1:])
    if cores - edges[-1] > 1.5 * usual:  # Too much is left over to be a step that was cut off.
        return edges[:0]
    is_cut = sizes[0] < usual, sizes[-1] < sizes[-2] and edges[-1] == cores
    edges = edges[int(is_cut[0]) : len(edges) - int(is_cut[1])]

    # A step begins with its embedding, or on a later stage of a pipeline with its first layer.
    opens = rows_where(
        (passes.part != Part.NONE) & (passes.part < Part.HEAD) & ~passes.backward & (passes.core < cores)
    )
    cuts = np.append(opens, len(text))[np.searchsorted(passes.core[opens], edges)]
    if not passes.backward.any():
        # What prepares the inputs is the next step's, and so is the wait for it. In training it follows the update.
        placed = rows_where(passes.part != Part.NONE)
        is_inner = (cuts < len(text)) & ((np.arange(len(cuts)) > 0) | is_cut[0])
        cuts = np.where(is_inner, take(placed, np.searchsorted(placed, cuts) - 1) + 1, cuts)
    return cuts


def _ends_of_main_passes(passes: Passes, ends: Ints, first_core: int) -> Ints:
    """An encoder's or a draft model's pass goes with the main model's pass after it."""
    if not len(ends):
        return ends
    sizes = np.diff(ends, prepend=0)
    lasted = np.diff(np.append(passes.core_start, len(passes.part))[ends], prepend=0)
    main = np.bincount(sizes, lasted).argmax()
    is_cut = (ends == ends[0]) & (first_core == 0) & (Part.EMBEDDING not in passes.part[: passes.core_start[0]])
    # A pass that lost a few kernels is still a main pass.
    times = np.bincount(sizes)
    is_damaged = (np.abs(sizes - main) <= main / 4) & (times[sizes] <= times[main] / 2)
    kept: Ints = ends[(sizes == main) | is_damaged | is_cut]
    return kept


def _between_repeats(names: Ints, text: str, duration: Ints) -> Ints:
    for anchors in _anchors(names):
        period = int(np.median(np.diff(anchors)))
        covered = duration[max(anchors[0] - period, 0) : anchors[-1] + period].sum()
        if covered >= _LEAST_COVERED * duration.sum() and _are_steps(names, text, anchors):
            return _whole_steps(anchors, period, text)
    return np.zeros(0, np.int64)


def _anchors(names: Ints) -> Iterator[Ints]:
    """The places of a kernel that comes at even distances, the rarest first, since a step is the longest repeat."""
    counts = np.bincount(names)
    repeated = rows_where(counts > 1)
    _, first = np.unique(counts[repeated], return_index=True)
    _, last = np.unique(counts[repeated[::-1]], return_index=True)
    rarest = np.column_stack([repeated[first], repeated[::-1][last]]).ravel()
    for name in dict.fromkeys(rarest[:_MOST_ANCHORS].tolist()):
        places = rows_where(names == name)
        for times in range(1, min(_MOST_TIMES_A_STEP, len(places) - 1) + 1):
            distances = np.diff(places[::times])
            period = np.median(distances)
            is_even = (np.abs(distances - period) <= (1 - _ALIKE) * period).mean() >= _LEAST_COVERED
            if is_even and period >= _FEWEST_KERNELS:
                yield places[::times]


def _are_steps(names: Ints, text: str, anchors: Ints) -> bool:
    """The repeats must be alike. Layers are too, but a head follows the last one, and a lookup precedes the first."""

    def counted(piece: Ints) -> Ints:
        return np.bincount(piece, minlength=names.max() + 1)

    middle = (len(anchors) - 1) // 2
    start, end = anchors[middle : middle + 2]
    usual = counted(names[start:end])
    sampled = np.unique(np.linspace(0, len(anchors) - 2, _MOST_COMPARED).astype(int))
    repeats = [names[anchors[n] : anchors[n + 1]] for n in sampled]
    repeats += [np.append(names[anchors[-1] :], names[: anchors[0]])] * (len(anchors) == 2)
    likeness = [np.minimum(usual, counted(piece)).sum() / max(len(piece), end - start) for piece in repeats]
    if np.mean(np.array(likeness) >= _ALIKE) < _LEAST_COVERED:
        return False
    if "O" in text[start:end]:
        return True
    if re.search("[NT]", one := text[start:end]) and "M" in one and not re.search("[iILvgS]", one):
        return False  # Norms and matmuls with no input or result among them are a layer.
    is_foreign = counted(names[anchors[0] : anchors[-1]])[names] == 0
    before = (text[place] for place in rows_where(is_foreign[: anchors[0]]))
    return not is_foreign[anchors[-1] :].any() and not {"i", "v"}.intersection(before)


def _whole_steps(anchors: Ints, period: int, text: str) -> Ints:
    """A step ends with its optimizer. With none, the capture is taken to begin, or else to end, with a whole step."""
    total, slack = len(text), (1 - _ALIKE) * period
    one = text[anchors[-2] : anchors[-1]]
    without_update = max(re.finditer("(?<=O)[^O]+", one * 2), key=lambda found: len(found[0]), default=None)
    if without_update and total % period:
        offset = without_update.start() % len(one)
    else:
        offset = -anchors[0] if anchors[0] < period else total - anchors[-1]
    cuts = np.concatenate([[anchors[0] - period], anchors, [anchors[-1] + period]]) + offset
    cuts = cuts[(cuts >= -slack) & (cuts <= total + slack)]
    return np.unique(np.where(cuts <= slack, 0, np.where(cuts >= total - slack, total, cuts)))
