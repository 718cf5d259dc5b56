"""Each limit on reading layers, from both sides: an order that a model can have, and one that is far beyond it."""

import numpy as np
import pytest

from msprof_cli.trace.inference import outside
from msprof_cli.trace.inference.layer import MatmulRun
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.inference.passes import find_passes
from msprof_cli.trace.inference.sequence import is_backward_core, kernel_text, roles, split_at_cores
from msprof_cli.trace.inference.stretches import is_recomputation
from msprof_cli.trace.model import Kind
from support.orders import letters_of, work_of

MLP = "matmul activation matmul "
TAIL = f"matmul norm {MLP}"
LAYER = f"norm matmul attention {TAIL}"
WRITTEN_OUT = "matmul softmax matmul "


def passes_of(order, last_ns=10):
    text = letters_of(order)
    return find_passes(text, np.append(np.full(len(text) - 1, 10), last_ns))


def whole_pass(layers):
    return f"lookup {layers} norm matmul sample "


def names(parts):
    return " ".join(Part(part).label for part in parts)


@pytest.mark.parametrize(
    ("order", "near", "cores_near", "far", "cores_far"),
    [
        ("attention cast*{} attention", 6, 1, 100, 2),
        # A kernel that is named after attention, but only prepares the pass.
        ("attention fill*{} lookup norm", 30, 0, 300, 1),
        ("attention lookup add*{} norm", 8, 0, 100, 1),
        ("matmul add*{} softmax matmul", 20, 1, 60, 0),
        ("matmul softmax cast*{} matmul", 20, 1, 200, 0),
        (WRITTEN_OUT + "layout*{} " + WRITTEN_OUT, 3, 1, 50, 2),
    ],
)
def test_the_kernels_of_a_core_lie_close_together(order, near, cores_near, far, cores_far):
    assert len(split_at_cores(letters_of(order.format(near)))[1]) == cores_near
    assert len(split_at_cores(letters_of(order.format(far)))[1]) == cores_far


@pytest.mark.parametrize(
    ("order", "near", "far"),
    [
        ("matmul*2 cast*{} softmax_backward matmul*2", 6, 40),
        ("matmul*2 softmax_backward cast*{} matmul*2", 10, 200),
        ("matmul*2 divide multiply*{} negate reduction matmul*2", 3, 30),
        ("matmul layout*{} matmul softmax_backward matmul*2", 2, 30),
    ],
)
def test_so_do_those_of_a_written_out_backward_core(order, near, far):
    def backward_flags(count):
        _, cores = split_at_cores(letters_of(f"{WRITTEN_OUT} {TAIL} norm {order.format(count)}"))
        return list(map(is_backward_core, cores))

    assert backward_flags(near) == [False, True]
    assert backward_flags(far) == [False]


@pytest.mark.parametrize(("overlapped", "is_in_text"), [(1, True), (6, False)])
def test_a_collective_that_many_kernels_overlap_is_beside_the_model(overlapped, is_in_text):
    work = work_of("hcom_allReduce matmul*9", kind=[Kind.COMM] + [Kind.COMPUTE] * 9)
    work = work.replace(end=[work.end[overlapped], *work.end[1:]])
    assert kernel_text(work, roles(work), np.arange(10)).text == letters_of(
        "collective matmul*9" if is_in_text else "matmul*9"
    )


@pytest.mark.parametrize(
    ("order", "backward", "expected"),
    [
        (f"matmul*2 norm {MLP}", False, "Output Output Up Down"),
        (f"matmul*5 norm {MLP}", False, "Output"),
        ("matmul norm matmul*3", False, "Output Up Up Down"),
        ("matmul norm matmul*8", False, "Output"),
        # Attention and the MLP share a norm. Frozen weights have no gradient.
        ("matmul*4 activation matmul*2", True, "Output Output Up Up Down Down"),
        ("matmul*2 activation matmul", True, "Output Up Down"),
    ],
)
def test_a_tail_has_few_projections(order, backward, expected):
    run = MatmulRun(letters_of(f"{order} norm matmul"), backward=backward)
    assert names(run.tail(has_lead=True)) == expected


@pytest.mark.parametrize(
    ("order", "backward", "near", "far"),
    [
        ("power reduction add*{} root", False, 2, 30),
        ("power reduction root multiply*{}", False, 3, 30),
        ("multiply*{} power reduction multiply", True, 4, 40),
        ("power multiply*{} reduction multiply", True, 12, 100),
        ("power reduction multiply cast*{}", True, 2, 30),
    ],
)
def test_a_written_out_norm_is_short(order, backward, near, far):
    def is_one_norm(gap):
        return MatmulRun("", backward=backward).norms(gap) == [(0, len(gap))]

    assert is_one_norm(letters_of(order.format(near)))
    assert not is_one_norm(letters_of(order.format(far)))


@pytest.mark.parametrize("kernel", ["triton_reduction", "send_or_receive"])
@pytest.mark.parametrize(("distance", "blocks"), [(4, (2,)), (100, (1, 1))])
def test_only_near_the_experts_does_a_reduction_or_a_send_end_no_block(kernel, distance, blocks):
    assert MatmulRun(letters_of(f"matmul {kernel} cast*{distance} move_tokens matmul")).blocks() == blocks


@pytest.mark.parametrize(("distance", "expected"), [(2, "Norm Layer Layer QKV"), (50, "QKV")])
def test_a_norm_far_before_the_first_layer_is_not_its_own(distance, expected):
    run = MatmulRun(letters_of(f"lookup norm cast*{distance} matmul"))
    assert names(run.label_first_lead(1, post_norm=False)) == expected


@pytest.mark.parametrize(
    ("order", "foreign", "harmless"),
    [
        (MLP + "norm matmul cast*{} activation matmul", 4, 100),
        ("norm matmul*{}", 30, 4),
        ("matmul*{0} loss matmul*{0} loss matmul*{0}", 30, 4),
    ],
)
def test_what_a_head_cannot_hold_is_foreign(order, foreign, harmless):
    assert outside.is_foreign(letters_of(order.format(foreign)))
    assert not outside.is_foreign(letters_of(order.format(harmless)))


@pytest.mark.parametrize(("convolutions", "is_foreign"), [(2, False), (5, True)])
def test_an_embedding_has_few_convolutions(convolutions, is_foreign):
    assert outside.is_foreign(letters_of("convolution*2 activation " * convolutions)) == is_foreign


@pytest.mark.parametrize(("mlps", "part"), [(1, Part.HEAD), (4, Part.NONE)])
def test_a_head_has_at_most_one_mlp(mlps, part):
    assert set(outside.between_passes(letters_of(f"norm {MLP}" * mlps))) == {part}


@pytest.mark.parametrize(("projections", "part"), [(2, Part.EMBEDDING), (20, Part.NONE)])
def test_an_embedding_has_few_projections(projections, part):
    parts, _ = outside.after_backward(letters_of(f"lookup matmul*{projections}"), then_forward=True)
    assert set(parts) == {part}


@pytest.mark.parametrize(("distance", "part"), [(2, Part.EMBEDDING), (20, Part.HEAD)])
def test_only_a_matmul_just_before_a_sine_makes_the_rotary_table(distance, part):
    assert outside.between_passes(letters_of(f"lookup matmul layout*{distance} sine"))[1] == part


@pytest.mark.parametrize(("distance", "part"), [(20, Part.EMBEDDING), (300, Part.NONE)])
def test_the_embeddings_backward_comes_soon_after_the_layers(distance, part):
    parts, _ = outside.after_backward(letters_of(f"fill*{distance} scatter"), then_forward=False)
    assert set(parts) == {part}


@pytest.mark.parametrize(("roots", "part"), [(2, Part.NONE), (30, Part.OPTIMIZER)])
def test_many_roots_after_backward_are_a_written_out_optimizer(roots, part):
    parts, _ = outside.after_backward(letters_of("multiply root divide " * roots), then_forward=False)
    assert set(parts) == {part}


@pytest.mark.parametrize(
    ("lead", "is_read"),
    [("norm matmul " * 5, True), ("norm matmul " * 12, False), ("norm matmul*9", True), ("norm matmul*40", False)],
)
def test_too_many_matmuls_before_a_core_are_no_lead_and_end_no_pass(lead, is_read):
    passes = passes_of(whole_pass(f"{lead} attention {TAIL}" * 4))
    assert (Part.NONE not in passes.part) == is_read
    assert passes.layer_numbers().tolist() == [0, 1, 2, 3]


def test_a_lone_layer_is_taken_to_have_a_query_a_key_and_a_value():
    assert np.flatnonzero(passes_of(f"lookup matmul*5 attention {TAIL}").part == Part.QKV).tolist() == [3, 4, 5]


def test_a_recomputation_is_two_tails_and_no_more():
    gradients = "matmul*2 activation matmul*2 norm_backward matmul*2"
    assert is_recomputation(letters_of(TAIL + gradients))
    assert not is_recomputation(letters_of("matmul*3"))
    assert not is_recomputation(letters_of(f"{TAIL} norm matmul norm matmul*3 norm_backward {gradients}"))


@pytest.mark.parametrize(("last_ns", "part"), [(12, Part.QKV), (200, Part.HEAD)])
def test_the_time_of_a_captures_last_matmul_says_whether_it_is_the_head(last_ns, part):
    assert passes_of(f"lookup {LAYER * 4} norm matmul", last_ns).part[-1] == part


@pytest.mark.parametrize("whole_sizes", [[4], [4, 4, 4, 6]])
def test_the_layers_of_a_cut_pass_are_numbered_as_in_a_usual_one(whole_sizes):
    order = f"{LAYER * 2} norm matmul sample " + "".join(whole_pass(LAYER * size) for size in whole_sizes)
    assert passes_of(order).layer_numbers()[:6].tolist() == [2, 3, 0, 1, 2, 3]


def test_of_two_passes_the_whole_one_gives_the_numbers_even_if_it_has_fewer_cores():
    with_two_cores = f"norm matmul attention matmul {LAYER}"
    order = f"{with_two_cores * 4} norm matmul sample {whole_pass(LAYER * 6)}"
    assert passes_of(order).layer_numbers().tolist() == [2, 2, 3, 3, 4, 4, 5, 5, 0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(("odd_passes", "has_foreign_layers"), [(1, False), (8, True)])
def test_a_rare_layer_with_no_core_is_not_of_another_kind(odd_passes, has_foreign_layers):
    odd = whole_pass(LAYER * 2 + LAYER.replace("attention", "") + LAYER * 2)
    order = odd * odd_passes + whole_pass(LAYER * 5) * (8 - odd_passes)
    assert passes_of(order).has_foreign_layers == has_foreign_layers
