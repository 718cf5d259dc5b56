import math

import numpy as np
import pytest
from scipy import stats

from msprof_cli.simulator.ops.exponential import Generator, npu_sim_exponential_, philox
from support import report, run


def draw(shape, lambd=1, seed=0, dtype=np.float32, **state):
    return npu_sim_exponential_(np.empty(shape, dtype), lambd, generator=Generator(seed, **state))


@pytest.mark.parametrize(
    ("key", "counter", "high", "words"),
    [
        (0, 0, 0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        (2**64 - 1, 2**64 - 1, 2**64 - 1, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (0x299F31D0A4093822, 0x85A308D3243F6A88, 0x0370734413198A2E, "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_philox_gives_the_known_answers_of_random123(key, counter, high, words):
    assert " ".join(f"{word:08x}" for word in philox(key, counter, np.array([high], np.uint64))[:, 0]) == words


def test_it_follows_the_exponential_distribution():
    random, generator, rejected = np.random.default_rng(0), Generator(1), 0
    for _ in range(100):
        rank, lambd = random.integers(1, 5), random.choice([0.5, 1, 2, 5])
        shape = random.integers(10, {1: 100, 2: 100, 3: 20, 4: 11}[rank], rank)  # Smaller than the vendor's, for speed.
        ours = npu_sim_exponential_(np.empty(shape, np.float32), lambd, generator=generator).ravel()
        rejected += stats.ks_2samp(ours, random.exponential(1 / lambd, ours.size), method="asymp").pvalue < 0.01
    assert rejected <= 4


@pytest.mark.parametrize("shape", [(10,), (2, 5), (3, 4, 6)])
def test_an_infinite_rate_fills_with_zeros_and_leaves_the_generator(shape):
    tensor, generator = np.ones(shape, np.float32), Generator(1, 8)
    assert npu_sim_exponential_(tensor, math.inf, generator=generator) is tensor
    assert not tensor.any()
    assert generator.offset == 8


@pytest.mark.parametrize("lambd", [0.1, 1, 10])
def test_fp32_values_are_positive(lambd):
    assert draw(500_000, lambd).min() > 0


def test_fp16_may_underflow():
    assert draw(1000, 1e7, dtype=np.float16).min() == 0


@pytest.mark.parametrize("lambd", [-0.5, -1, -10, 0, math.nan, -math.inf])
@pytest.mark.parametrize("shape", [(3,), (0,)])
def test_a_bad_rate_is_refused(lambd, shape):
    with pytest.raises(RuntimeError, match=r"expects lambd > 0\.0, but found lambd="):
        draw(shape, lambd)


def test_equal_seeds_give_equal_values():
    first, second = (draw((3, 3), 1.5, seed=12345) for _ in range(2))
    assert (first == second).all()
    assert first[0] == pytest.approx([0.1321180, 0.4823144, 0.2200523], rel=2e-6)


@pytest.mark.parametrize("lambd", [0.5, 1, 2])
def test_the_mean_is_the_inverse_of_the_rate(lambd):
    assert draw(100_000, lambd).mean() == pytest.approx(1 / lambd, rel=0.05)


def test_two_calls_give_the_real_kernels_values():
    generator = Generator(42)
    first, second = (npu_sim_exponential_(np.empty(7, np.float32), generator=generator)[:5] for _ in range(2))
    assert first == pytest.approx([0.4894558, 4.599303, 0.9202644, 3.211196, 1.856191], rel=2e-6)
    assert second == pytest.approx([0.3152599, 2.125687, 2.974716, 1.433612, 1.602019], rel=2e-6)


@pytest.mark.parametrize(
    ("family", "elements", "offset"),
    [("A2", 0, 12), ("A3", 0, 12), ("950", 0, 0), ("950", 638976, 4), ("950", 638977, 8)],
)
def test_the_offset_moves_as_on_the_chip(family, elements, offset):
    generator = Generator(family=family)
    assert npu_sim_exponential_(np.empty(elements, np.float32), generator=generator).size == elements
    assert generator.offset == offset


def test_each_element_takes_the_word_of_its_thread_and_round():
    threads = 256 * 624
    values = draw(4 * threads + 300, seed=7, offset=8)
    for at in (0, threads - 1, threads, 3 * threads + 5, 4 * threads, 4 * threads + 299):
        bits = philox(7, 2 + at // (4 * threads), np.array([at % threads], np.uint64))[at // threads % 4, 0]
        assert values[at] == pytest.approx(-math.log((int(bits) + 0.5) / 2**32), rel=1e-4)


@pytest.mark.parametrize(
    "tensor", [np.empty(3), np.empty(3, np.int32), np.empty((1,) * 9, np.float32), np.empty(6, np.float32)[::2]]
)
def test_the_kernel_refuses_other_types_ranks_and_strides(tensor):
    with pytest.raises(RuntimeError, match="aclnnSimThreadExponential"):
        npu_sim_exponential_(tensor, generator=Generator())


def test_the_command_gives_values_cores_and_an_uncalibrated_time():
    found = report("simulate", "op", "npu_sim_exponential_", "--chip", "910B2", "--shape", "12800", "--set", "seed=42")
    assert found["summary"]["result"]["first_values"][:2] == pytest.approx([0.4894558, 4.599303], rel=2e-6)
    assert found["summary"]["timing"] == "uncalibrated"
    # 50 blocks on 48 cores: two each.
    assert [(row["op_type"], row["cores"]) for row in found["tables"]["kernels"]] == [("SimThreadExponential", 25)]


def test_the_command_launches_no_random_kernel_for_an_infinite_rate():
    found = report("simulate", "op", "exponential", "--chip", "A3", "--set", "lambd=inf")
    assert [row["op_type"] for row in found["tables"]["kernels"]] == ["ZerosLike"]
    assert found["summary"]["result"] == {"first_values": [0] * 5, "next_offset": 0}


def test_the_command_quotes_the_real_error():
    result = run("simulate", "op", "exponential", "--chip", "910B2", "--set", "lambd=-1", status=2)
    assert "expects lambd > 0.0, but found lambd=-1" in result.stderr
