"""Steps where nothing marks them: from a transformer's passes, or else from the repeat of the kernels' names.

In "a b c b d a b c b d a b", the rare name "d" comes every five kernels and is the *anchor*. The pieces between its
places are alike, so there are two whole steps and a piece that was cut off. A *cut* is a place where a step begins.
"""

import re
from collections.abc import Iterator

import numpy as np

from msprof_cli.arrays import Ints, rows_where, take
from msprof_cli.trace.inference import outside
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.inference.passes import Passes
from msprof_cli.trace.inference.sequence import KernelText, is_any_of
from msprof_cli.trace.inference.stretches import Crossing, Direction
from msprof_cli.trace.inference.structure import Inference
from msprof_cli.trace.kernels.letters import ONLY_IN_BACKWARD, Letter, has_any, none_of
from msprof_cli.trace.model import NEVER, NO_TIME, Kind

_MIN_STEPS = 2  # It takes two to show a repeat.
_MIN_STEP_KERNELS = 4  # A shorter repeat is a loop over some op, and no model.
_MAX_ANCHORS = 16  # Each one tried costs a pass over all kernels, and a step has a rare kernel.
_MAX_ANCHOR_CALLS = 4  # A kernel that comes more often in each repeat belongs to a layer.
_MAX_BLOCK_WEIGHTS = 4  # A bottleneck has three convolutions and one for its shortcut. A whole CNN has more.
_MAX_COMPARED = 32  # Each repeat compared costs a count of all names, and so many are a fair sample.
_MIN_LIKENESS = 0.9  # Steps differ by a few kernels, as for logging or a lost record.
_TOLERANCE = 1 - _MIN_LIKENESS
_MIN_REGULAR_SHARE = 0.7  # Of the time and of the repeats. The rest can be set-up, warm-up or evaluation.
_MIN_LAUNCHED_SHARE = 0.5  # With fewer launches on record, the device's own times cut better.
_MAX_LEFT_OVER_STEPS = 1.5  # More after the last step is no step that was cut off, so the steps are wrong.
_MAX_LOST_CORES_SHARE = 0.25  # A pass whose size is further off is another model's.
_MAX_DAMAGED_PER_WHOLE = 0.5  # A size that comes more often is by design.

_INPUTS = Letter.LOOKUP + Letter.CONVOLUTION
_RESULTS = Letter.SCATTER + Letter.CONVOLUTION_BACKWARD + Letter.LOSS + Letter.SAMPLE + Letter.SOFTMAX


def period_edges(inference: Inference) -> Ints | None:
    """The times between which the whole steps were launched, if there are at least two. What is cut off is left out."""
    device = max(inference.devices, key=lambda device: len(device.kernels.rows))
    work, kernels, passes = inference.work, device.kernels, device.passes
    rows = kernels.lettered_rows
    if not len(rows):
        return None
    is_early = work.early[rows]
    first_recorded = int(is_early.argmin())
    if passes and not passes.has_foreign_layers:
        cuts = _cuts_between_passes(passes, kernels, first_recorded)
    else:
        # Collectives run at their own pace, so their place among the others varies.
        computes = rows_where((work.kind[rows] == Kind.COMPUTE) & ~is_early)
        text = kernels.letters[computes].tobytes().decode()
        cuts = _cuts_between_repeats(work.name.codes[rows[computes]], text, work.duration[rows[computes]])
        cuts = np.where(cuts > 0, np.append(computes, len(rows))[cuts], first_recorded)
    if len(cuts) <= _MIN_STEPS:
        return None
    places = np.append(kernels.lettered, len(kernels.rows))[cuts]
    if passes and not passes.backward.any():
        # All the copies between two passes of a server are the later one's.
        places[1:] = np.where(cuts[1:] < len(rows), kernels.lettered[cuts[1:] - 1] + 1, places[1:])
    edges = np.unique(_times_of_cuts(inference, kernels.rows, places))
    return edges if len(edges) > _MIN_STEPS else None


def _times_of_cuts(inference: Inference, rows: Ints, places: Ints) -> Ints:
    """Just after the launch of the work before each place. A step begins with the uploads of its inputs."""
    work = inference.work
    is_launched = (work.launch[rows] > NO_TIME).mean() > _MIN_LAUNCHED_SHARE
    time = np.maximum.accumulate(work.launch[rows] if is_launched else work.start[rows])
    others = rows_where(~inference.is_upload[rows])
    uploads = places - 1 - take(others, np.searchsorted(others, places) - 1)
    # The uploads before the first step can be the model's weights, so it gets no more than the second has.
    uploads[0] = min(uploads[:2])
    starts = places - uploads
    edges: Ints = take(time, starts - 1, NO_TIME) + 1
    # Little work before the first step is part of it, but much is the program's set-up.
    duration = np.where(work.early[rows], 0, work.duration[rows])
    if duration[: starts[0]].sum() <= _TOLERANCE * duration[starts[0] : starts[1]].sum():
        edges[0] = NO_TIME + 1
    edges[places == len(rows)] = NEVER
    return edges


def _cuts_between_passes(passes: Passes, kernels: KernelText, first_recorded: int) -> Ints:
    text, core_count = kernels.text, len(passes.direction)
    first_core = int((passes.core_start >= first_recorded).argmax())
    edges = np.unique(np.append(_step_ends(passes, kernels, first_core), first_core))
    edges = edges[edges >= first_core]
    if len(edges) <= _MIN_STEPS:
        return edges[:0]
    sizes = np.diff(edges)
    usual_size = np.median(sizes[1:])
    if core_count - edges[-1] > _MAX_LEFT_OVER_STEPS * usual_size:
        return edges[:0]
    is_first_cut_off = sizes[0] < usual_size
    if sizes[-1] < sizes[-2] and edges[-1] == core_count:
        edges = edges[:-1]
    if is_first_cut_off:
        edges = edges[1:]

    # A step begins with its embedding, or on a later stage of a pipeline with its first layer.
    is_placed = passes.part != Part.NONE
    may_begin = rows_where(is_placed & (passes.part < Part.HEAD) & ~passes.backward & (passes.core < core_count))
    cuts = np.append(may_begin, len(text))[np.searchsorted(passes.core[may_begin], edges)]
    placed = rows_where(is_placed | is_any_of(kernels.letters, Letter.OPTIMIZER, Letter.SAMPLE))
    after_last_pass = take(placed, np.searchsorted(placed, cuts) - 1) + 1
    follows_a_pass = (cuts < len(text)) & ((np.arange(len(cuts)) > 0) | is_first_cut_off)
    # In a server, what prepares the inputs is the next step's, and so is the wait for it. So it is in training where
    # that holds a front end of the model, which we could not name.
    weights = rows_where(is_any_of(kernels.letters, Letter.MATMUL, Letter.CONVOLUTION))
    has_front_end = np.searchsorted(weights, cuts) > np.searchsorted(weights, after_last_pass)
    moved: Ints = np.where(follows_a_pass & (has_front_end | ~passes.backward.any()), after_last_pass, cuts)
    if not follows_a_pass[0] and has_front_end[:2].all():
        moved[0] = max(cuts[0] - (cuts[1] - moved[1]), 0)
    if passes.backward.any():
        return moved
    for step in rows_where(has_front_end & follows_a_pass).tolist():
        moved = np.append(moved, _cuts_around_empty_passes(text, int(after_last_pass[step]), int(cuts[step])))
    return np.unique(moved)


def _cuts_around_empty_passes(text: str, start: int, end: int) -> Ints:
    """Each is a step of its own. The first begins at `start`, and the real pass after them at `end`."""
    starts = [start + place for place in outside.empty_passes(text[start:end])]
    return np.array([*starts[1:], end] if starts else [], np.int64)


def _step_ends(passes: Passes, kernels: KernelText, first_core: int) -> Ints:
    """The core after each step. A step ends with the optimizer, else with backward, else with the main model's pass."""
    pass_ends = rows_where(passes.crossing[1:] == Crossing.PASS) + 1
    updates = np.unique(passes.core[passes.part == Part.OPTIMIZER])
    if len(updates):
        # Passes that follow the last update with no backward, as in evaluation, are steps too.
        later = pass_ends[pass_ends > updates[-1]]
        is_evaluation = (
            len(later) >= _MIN_STEPS
            and (passes.direction[updates[-1] :] == Direction.FORWARD).all()
            and not has_any(kernels.text[passes.core_start[later[0] - 1] :], ONLY_IN_BACKWARD)
        )
        return np.append(updates, later) if is_evaluation else updates
    if not (passes.direction == Direction.BACKWARD).any():
        return _ends_of_main_passes(passes, kernels.letters, pass_ends, first_core)
    if Letter.SEND_OR_RECEIVE in kernels.text:
        return pass_ends[:0]  # In a pipeline, a backward ends only a microbatch.
    before, after = passes.direction[pass_ends - 1], np.append(passes.direction, Direction.FORWARD)[pass_ends]
    ends: Ints = pass_ends[(before == Direction.BACKWARD) & (after == Direction.FORWARD)]
    return ends


def _ends_of_main_passes(passes: Passes, letters: Ints, ends: Ints, first_core: int) -> Ints:
    """An encoder's or a draft model's pass goes with the main model's pass after it."""
    if not len(ends):
        return ends
    # Passes are told apart by their number of cores, and the main size has the most kernels in all.
    sizes = np.diff(ends, prepend=0)
    kernels = np.diff(np.append(passes.core_start, len(passes.part))[ends], prepend=0)
    main = np.bincount(sizes, kernels).argmax()
    times = np.bincount(sizes)
    is_near = np.abs(sizes - main) <= _MAX_LOST_CORES_SHARE * main
    is_damaged = is_near & (times[sizes] <= _MAX_DAMAGED_PER_WHOLE * times[main])
    is_main = (sizes == main) | is_damaged
    if first_core == 0 and Part.EMBEDDING not in passes.part[: passes.core_start[0]]:
        is_main[0] = True  # The capture began in the middle of it.
    # Two towers can have one size. Then only one has a head, or only one embeds an image.
    logits = rows_where((passes.part == Part.HEAD) & is_any_of(letters, Letter.MATMUL))
    patches = rows_where((passes.part == Part.EMBEDDING) & is_any_of(letters, Letter.CONVOLUTION))
    has_head = np.isin(ends, np.searchsorted(passes.core_start, logits))
    has_image = np.isin(ends - sizes, np.searchsorted(passes.core_start, patches))
    for is_last_tower in (has_head, has_image == has_image[-1]):
        if min((is_main & is_last_tower).sum(), (is_main & ~is_last_tower).sum()) >= _MIN_STEPS:
            is_main &= is_last_tower
    # A capture of whole rounds may show that the other passes come after the main one.
    mains = rows_where(is_main)
    if len(mains) >= _MIN_STEPS and (np.diff(mains, append=mains[0] + len(ends)) == len(ends) // len(mains)).all():
        is_main = np.roll(is_main, len(ends) - 1 - mains[-1])
    main_ends: Ints = ends[is_main]
    return main_ends


def _cuts_between_repeats(names: Ints, text: str, duration: Ints) -> Ints:
    for anchors in _find_anchors(names):
        period = int(np.median(np.diff(anchors)))
        covered_ns = duration[max(anchors[0] - period, 0) : anchors[-1] + period].sum()
        is_regular = covered_ns >= _MIN_REGULAR_SHARE * duration.sum() and _are_alike(names, anchors)
        if is_regular and not _are_layers(names, text, anchors):
            return _cuts_of_whole_steps(anchors, period, text)
    return np.zeros(0, np.int64)


def _find_anchors(names: Ints) -> Iterator[Ints]:
    """The places of a kernel that comes at even distances, the rarest first, since a step is the longest repeat."""
    counts = np.bincount(names)
    repeated = rows_where(counts > 1)
    # Names that come equally often tell much the same, so only the first and the last of them are tried.
    _, first = np.unique(counts[repeated], return_index=True)
    _, last = np.unique(counts[repeated[::-1]], return_index=True)
    rarest = np.column_stack([repeated[first], repeated[::-1][last]]).ravel()
    for name in dict.fromkeys(rarest[:_MAX_ANCHORS].tolist()):
        places = rows_where(names == name)
        for calls in range(1, min(_MAX_ANCHOR_CALLS, len(places) - 1) + 1):
            distances = np.diff(places[::calls])
            period = np.median(distances)
            is_even = np.abs(distances - period) <= _TOLERANCE * period
            even_share = min(is_even.mean(), np.average(is_even, weights=distances))
            if even_share >= _MIN_REGULAR_SHARE and period >= _MIN_STEP_KERNELS:
                yield places[::calls]


def _middle_repeat(anchors: Ints) -> slice:
    middle = (len(anchors) - 1) // 2
    return slice(anchors[middle], anchors[middle + 1])


def _are_alike(names: Ints, anchors: Ints) -> bool:
    """Whether most repeats have nearly the kernels of the middle one, in any order."""
    sampled = np.unique(np.linspace(0, len(anchors) - 2, _MAX_COMPARED).astype(int))
    repeats = [names[anchors[n] : anchors[n + 1]] for n in sampled]
    if len(repeats) == 1:  # The pieces after and before it make up a second.
        repeats.append(np.append(names[anchors[-1] :], names[: anchors[0]]))
    name_count = int(names.max()) + 1
    usual = np.bincount(names[_middle_repeat(anchors)], minlength=name_count)
    shared = np.array([np.minimum(usual, np.bincount(repeat, minlength=name_count)).sum() for repeat in repeats])
    likeness = shared / np.maximum(list(map(len, repeats)), usual.sum())
    return bool((likeness >= _MIN_LIKENESS).mean() >= _MIN_REGULAR_SHARE)


def _are_layers(names: Ints, text: str, anchors: Ints) -> bool:
    """Layers repeat as steps do, but a head follows the last one, and a lookup comes before the first."""
    repeat = text[_middle_repeat(anchors)]
    if Letter.OPTIMIZER in repeat:
        return False
    has_layer = Letter.MATMUL in repeat and has_any(repeat, Letter.NORM, Letter.TRITON_REDUCTION)
    if has_layer and not has_any(repeat, _INPUTS, _RESULTS):
        return True
    # So is a residual block of a CNN, though its convolution could be an input's.
    shortest = repeat[: (repeat + repeat).find(repeat, 1)]
    is_small = sum(map(shortest.count, (Letter.MATMUL, Letter.CONVOLUTION))) <= _MAX_BLOCK_WEIGHTS
    is_residual = Letter.NORM in shortest and Letter.ADD in shortest and Letter.CONVOLUTION in shortest
    if is_small and is_residual and not has_any(shortest, Letter.LOOKUP, _RESULTS):
        return True
    is_in_no_repeat = np.bincount(names[anchors[0] : anchors[-1]], minlength=int(names.max()) + 1)[names] == 0
    has_head = is_in_no_repeat[anchors[-1] :].any()
    return bool(has_head) or any(text[place] in _INPUTS for place in rows_where(is_in_no_repeat[: anchors[0]]))


def _cuts_of_whole_steps(anchors: Ints, period: int, text: str) -> Ints:
    """A step ends with its optimizer. With none, the capture is taken to begin, or else to end, with a whole step."""
    total, repeat = len(text), text[anchors[-2] : anchors[-1]]
    # The model is the longest run between two of the optimizer's kernels, and may wrap around the repeat's end.
    runs = re.finditer(f"(?<={Letter.OPTIMIZER}){none_of(Letter.OPTIMIZER)}+", repeat + repeat)
    model = max(runs, key=lambda run: len(run[0]), default=None)
    if model and total % period:
        offset = model.start() % len(repeat)
    elif anchors[0] < period:
        offset = -anchors[0]
    else:
        offset = total - anchors[-1]
    cuts: Ints = np.concatenate([[anchors[0] - period], anchors, [anchors[-1] + period]]) + offset
    # A cut that is near an end of the capture moves there.
    slack = _TOLERANCE * period
    cuts = cuts[(cuts >= -slack) & (cuts <= total + slack)]
    cuts[cuts >= total - slack] = total
    cuts[cuts <= slack] = 0
    return np.unique(cuts)
