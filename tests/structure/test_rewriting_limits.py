"""Each limit on adapters, mixers and blocks, from both sides."""

import numpy as np
import pytest

from msprof_cli.trace.inference.blocks import backward_outside_layers, find_blocks
from msprof_cli.trace.inference.layer import MatmulRun
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.inference.passes import find_passes
from msprof_cli.trace.inference.plain_text import as_plain_layers
from msprof_cli.trace.kernels.letters import Letter
from support.orders import letters_of

LAYER = "norm matmul attention matmul norm matmul activation matmul "
UNIT = "convolution norm activation "


@pytest.mark.parametrize(
    ("order", "near", "far", "rewritten"),
    [
        ("matmul cast*{} matmul matmul multiply add", 2, 30, Letter.MULTIPLY),
        ("convolution matmul*{} mixer", 2, 9, Letter.CONVOLUTION),
        ("convolution cast*{} mixer", 30, 300, Letter.CONVOLUTION),
        ("matmul layout*{} convolution exp activation matmul norm", 6, 100, Letter.CONVOLUTION),
        ("matmul convolution exp activation multiply*{} matmul norm", 20, 200, Letter.CONVOLUTION),
        ("matmul convolution exp activation matmul add*{} norm", 4, 50, Letter.CONVOLUTION),
    ],
)
def test_the_kernels_of_an_adapter_or_a_mixer_lie_close_together(order, near, far, rewritten):
    assert rewritten not in as_plain_layers(letters_of(order.format(near)))
    assert rewritten in as_plain_layers(letters_of(order.format(far)))


def test_a_convolution_in_an_mlp_is_no_mixer():
    text = letters_of("norm matmul layout convolution activation matmul add norm")
    assert as_plain_layers(text) == text


@pytest.mark.parametrize(("outputs", "mlps", "downs"), [(2, 2, 2), (2, 5, 2), (6, 2, 0)])
def test_a_layer_has_two_streams_at_the_most(outputs, mlps, downs):
    run = MatmulRun(letters_of("matmul norm " * outputs + "matmul activation matmul norm " * mlps + "matmul"))
    assert run.wide_tail().count(Part.DOWN) == downs


def passes_of(order):
    text = letters_of(order)
    return find_passes(text, np.full(len(text), 10))


@pytest.mark.parametrize(("joins", "layers"), [(2, 9), (12, 3)])
def test_a_few_bare_projections_join_stages_and_many_end_passes(joins, layers):
    assert passes_of("lookup " + f"{LAYER * 3} norm matmul " * joins + LAYER * 3).layer_numbers().max() + 1 == layers


@pytest.mark.parametrize(("after", "is_lead"), [(1, True), (6, False)])
def test_many_matmuls_around_an_activation_are_no_lead(after, is_lead):
    layer = f"norm matmul*3 activation matmul*{after} attention matmul norm matmul activation matmul "
    assert (Part.NONE not in passes_of(f"lookup {layer * 4}").part[len(letters_of(layer)) :]) == is_lead


def bytes_of(order):
    return np.frombuffer(letters_of(order).encode(), np.int8)


def blocks_of(order):
    letters = bytes_of(order)
    nothing = np.zeros(len(letters), np.int8)
    return find_blocks(letters, nothing, nothing > 0, nothing)


@pytest.mark.parametrize(("matmuls", "has_head"), [(2, True), (8, False)])
def test_a_cnns_head_has_few_matmuls(matmuls, has_head):
    endings = ["add", "softmax", "add softmax", "softmax activation"] * 2
    head = "".join(f"matmul {ending} " for ending in endings[:matmuls])
    assert (Part.HEAD in blocks_of(f"{UNIT * 8} reduction {head}").part) == has_head


def test_a_long_run_of_other_kernels_between_blocks_is_in_none():
    assert (blocks_of(f"{UNIT * 5} lookup*40 {UNIT * 5}").part == Part.NONE).sum() > 30


@pytest.mark.parametrize(("shortcuts", "calls"), [(1, 10), (10, 10)])
def test_blocks_are_counted_by_a_form_that_each_has(shortcuts, calls):
    block = f"{UNIT * 2} convolution norm add activation "
    assert len(blocks_of(UNIT + f"convolution norm {block}" * shortcuts + block * (10 - shortcuts)).calls) == calls


@pytest.mark.parametrize(
    ("order", "near", "far"),
    [("convolution_backward matmul*{} convolution_backward", 4, 40), ("fill cast*{} convolution_backward", 10, 100)],
)
def test_backward_reaches_only_a_little_beyond_its_named_kernels(order, near, far):
    def is_all_backward(count):
        letters = bytes_of(order.format(count))
        return backward_outside_layers(letters, np.zeros(len(letters), bool)).all()

    assert is_all_backward(near)
    assert not is_all_backward(far)
