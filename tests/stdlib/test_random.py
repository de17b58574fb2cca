"""Random numbers: the published vectors, a model in NumPy, and their statistics."""

import math

import gk
import numpy as np
import pytest
from gk.stdlib import random
from harness import assert_same, compile_cuda, near, raises

# Counter, key and result: the known answers for Philox4x32-10 that Salmon, Moraes, Dror and Shaw
# publish with Random123 (D. E. Shaw Research), in tests/kat_vectors.
KNOWN = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]

SOURCE = """
from std.random import bits, normal, philox, uniform

kernel block(counter: u32[4], key: u32[2], out: mut u32[4]):
    out[:] = philox(counter, key)

kernel draws(seed: u64, stream: u64, first: u64, b: mut u32[n], u: mut real[n], g: mut real[n]):
    for i in parallel(n):
        b[i] = bits(seed, stream, first + u64(i))
        u[i] = uniform(seed, stream, first + u64(i))
        g[i] = normal(seed, stream, first + u64(i))

kernel streams(seed: int, out: mut f32[n, 3]):
    for i in parallel(n):
        for k in range(3):
            out[i, k] = uniform(seed, i, k)

kernel whole(seed: int, out: mut f64[n]):
    out[:] = uniform(seed, 0, arange(n), f64)
"""

SEED, STREAM = 0xFEDCBA9876543210, 0x8123456789ABCDEF
MASK = 0xFFFFFFFF


def philox(counter, key):
    a, b, c, d = counter
    for round in range(10):
        k0, k1 = (key[0] + round * 0x9E3779B9) & MASK, (key[1] + round * 0xBB67AE85) & MASK
        (p_high, p), (q_high, q) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = q_high ^ b ^ k0, q, p_high ^ d ^ k1, p
    return [a, b, c, d]


def model(seed, stream, first, count):
    """Bits, f64 uniforms and f64 normals, by the formulas of docs/random.md."""

    def word(use, draw):
        counter = [draw >> 2 & MASK, draw >> 34 | use << 30, stream & MASK, stream >> 32]
        return philox(counter, [seed & MASK, seed >> 32])[draw % 4]

    def fraction(use, draw):
        return (word(use, draw) << 21 | word(3, draw) >> 11) / 2**53

    def normal(draw):
        radius = math.sqrt(-2 * math.log(fraction(2, draw & ~1) + 2**-54))
        return radius * (math.sin if draw % 2 else math.cos)(2 * math.pi * fraction(2, draw | 1))

    draws = [(first + k) % 2**64 for k in range(count)]
    return (
        np.array([word(0, draw) for draw in draws], np.uint32),
        np.array([fraction(1, draw) for draw in draws]),
        np.array([normal(draw) for draw in draws]),
    )


def assert_modelled(arrays, *where):
    b, u, g = model(*where, arrays[0].size)
    single = arrays[1].dtype == np.float32
    assert_same(arrays[0], b)
    assert_same(arrays[1], np.float32(np.floor(u * 2**24) / 2**24) if single else u)
    assert_same(arrays[2], near(g, 0, 1e-5 if single else 1e-13))


def test_the_published_vectors(device):
    block = gk.compile(SOURCE, device=device).block
    for counter, key, want in KNOWN:
        out = np.zeros(4, np.uint32)
        block(np.uint32(counter), np.uint32(key), out)
        assert out.tolist() == want == philox(counter, key)
    assert_same(random.bits(gk.empty(4, np.uint32, device=device), 0), KNOWN[0][2])


@pytest.mark.parametrize(("precision", "real"), [("single", np.float32), ("double", np.float64)])
def test_kernels_and_fills_follow_the_formulas(device, precision, real):
    draws = gk.compile(SOURCE, precision=precision).draws
    for first in (0, 3, 2**34 - 6, 2**64 - 7):
        where = SEED, STREAM, first
        drawn, filled = (
            [gk.zeros(37, dtype, device=device) for dtype in (np.uint32, real, real)] for _ in "ab"
        )
        draws(*where, *drawn)
        for fill, out in zip((random.bits, random.uniform, random.normal), filled, strict=True):
            assert fill(out, *where) is out
        assert_modelled(drawn, *where)
        assert_same(tuple(filled), tuple(drawn))


def test_loop_indices_and_arrays_serve_as_counters(device):
    m = gk.compile(SOURCE, device=device)
    rows, line = np.zeros((5, 3), np.float32), np.zeros(9)
    m.streams(7, rows)
    m.whole(7, line)
    assert_same(rows, near(np.array([model(7, i, 0, 3)[1] for i in range(5)]), 0, 2**-24))
    assert_same(line, model(7, 0, 0, 9)[1])


def test_a_fill_is_in_row_major_order_whatever_the_strides(device):
    want = model(1, 2, 5, 15)[0]
    whole = gk.zeros((7, 6), np.uint32, device=device)
    random.bits(whole[1:-1, ::-2].T, 1, 2, 5)
    expected = np.zeros((7, 6), np.uint32)
    expected[1:-1, ::-2].T[...] = want.reshape(3, 5)
    assert_same(whole, expected)
    assert_same(random.bits(gk.empty((), np.uint32, device=device), 1, 2, 5), want[0])
    assert random.bits(gk.empty((0, 3), np.uint32, device=device), 1, 2, 5).shape == (0, 3)


def test_a_host_array_is_filled():
    assert_same(random.uniform(np.zeros(6), seed=3), model(3, 0, 0, 6)[1])


def test_a_replay_reads_its_draw_from_the_device(real_device):
    out, draw = gk.empty(6, device=real_device), gk.zeros((), np.uint64, device=real_device)
    with gk.record(real_device) as graph:
        random.uniform(out, 3, draw=draw)
    for first in (0, 6):
        draw[...] = first
        graph.replay()
        assert_same(out, model(3, 0, first, 6)[1])


def test_the_distributions_are_right_and_independent(real_device):
    n = 2**17

    def filled(fill, *where):
        return np.float64(fill(gk.empty(n, np.float32, device=real_device), *where))

    u, g = filled(random.uniform, 1), filled(random.normal, 1)
    assert u.min() >= 0 and u.max() < 1
    # Kolmogorov and Smirnov's distance passes 1.95 / sqrt(n) once in a thousand.
    for cdf in (u, (1 + np.vectorize(math.erf)(g / math.sqrt(2))) / 2):
        assert abs(np.sort(cdf) - (np.arange(n) + 0.5) / n).max() < 1.95 / math.sqrt(n)
    others = [filled(random.uniform, 2), filled(random.uniform, 1, 1)]
    series = [u, g, g * g, np.roll(u, 1), np.roll(g, 1), np.roll(g * g, 1), *others]
    assert abs(np.corrcoef(series) - np.eye(len(series))).max() < 4.5 / math.sqrt(n)


def test_bad_arguments_are_refused_before_anything_is_written():
    out = np.ones(4, np.float32)
    with raises(TypeError, "out", "u32", "f32"):
        random.bits(out, 1)
    with raises(ValueError, "seed"):
        random.uniform(out, -1)
    with raises(TypeError, "stream"):
        random.normal(out, 1, 0.5)
    for fill in (random.uniform, random.normal):
        for dtype in (np.int32, np.float16, np.complex64):
            with raises(ValueError, "f32 or f64"):
                fill(np.ones(4, dtype), 1)
    assert_same(out, [1, 1, 1, 1])


def test_the_cuda_compiles_and_checks_no_bounds():
    arrays = np.zeros(8, np.uint32), np.zeros(8, np.float32), np.zeros(8, np.float32)
    source = gk.compile(SOURCE).draws.dump(0, 0, 0, *arrays, target="cuda")
    assert "gk_report" not in source
    compile_cuda(source)


@pytest.mark.parametrize("mode", ["ieee", "fast"])
def test_the_extreme_words_give_finite_normals(real_device, mode):
    """No seed is known to give these words, so they go straight to the library's helper."""
    source = """
from std.random import _radius

kernel radii(words: u32[n]) -> (f32[n], f64[n]):
    return _radius(words, words, f32), _radius(words, words, f64)
"""
    words = np.uint32([0, *range(MASK, MASK - 2**16, -64)])
    single, double = gk.compile(source, device=real_device, math=mode).radii(words)
    assert 6.7 < single[0] < 6.8 and 8.6 < double[0] < 8.7
    assert (single[1:] < 0.05).all() and (double[1:] < 0.05).all()


def test_a_uniform_stored_in_mixed_precision_is_below_one(device):
    source = """
from std.random import fill_uniform, uniform

kernel draws(
    first: u64, one: mut real[n], whole: mut real[n], filled: mut real[n], wide: mut f64[n]
):
    for i in parallel(n):
        one[i] = uniform(1, 0, first + u64(i))
        wide[i] = uniform(1, 0, first + u64(i), f64)
    whole[:] = uniform(1, 0, first + u64(arange(n)), whole.dtype)
    fill_uniform(filled, 1, 0, first)
"""
    *narrow, wide = *np.zeros((3, 4), np.float32), np.zeros(4)
    gk.compile(source, precision="mixed", device=device).draws(21573428, *narrow, wide)
    assert_same(wide, model(1, 0, 21573428, 4)[1])
    want = wide.astype(np.float32)
    assert want[2] == 1
    want[2] = 1 - 2**-24
    assert_same(narrow, [want] * 3)
