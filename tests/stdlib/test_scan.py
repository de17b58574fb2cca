"""Scans, at the shapes where the method changes."""

import gk
import numpy as np
import pytest
from algorithms import AFFINE, SWEPT, composed_so_far, maps, small, up
from gk.stdlib.scan import scan
from harness import assert_same, near, raises

# One thread, one tile, several tiles; then runs across memory, runs of short lines, strided tiles.
LINES = [(1, n, 1) for n in (0, 1, 32, 33, 4096, 4097, 3 * 4096 + 5)]
BOXES = [(2, 70, 17), (130, 65, 1), (2, 4100, 2), (0, 40, 3), (1, 16 * 32 * 32 + 1, 16)]


def test_sums_have_the_same_bits(device):
    for shape in [(1, 20, 1), (1, 3 * 4096 + 5, 1), (2, 70, 17)]:
        x = np.random.default_rng(0).random(shape, np.float32)
        got = scan("add", up(x, device), 1)
        assert_same(got, near(x.cumsum(1, np.float64), 1e-6))
        assert_same(got, scan("add", up(np.asfortranarray(x), "reference"), 1))


@pytest.mark.parametrize("on", SWEPT, ids=str)
@pytest.mark.parametrize("exclusive", [False, True])
def test_every_method_keeps_order(on, exclusive):
    for shape in LINES + BOXES:
        x = maps(shape)
        assert_same(AFFINE.running(up(x, on), 1, exclusive), composed_so_far(x, 1, exclusive))


def test_tiny_limits(small_device):
    for shape in [(1, 5 * 4096 + 5, 1), (2, 70, 17)]:
        x = maps(shape)
        assert_same(AFFINE.running(up(x, small_device), 1, True), composed_so_far(x, 1, True))


def test_totals_that_fill_several_tiles():
    n = 4096 * 4099
    got = np.asarray(scan("add", gk.full(n, 1, "u1"), dtype="i4"))
    assert np.array_equal(got, np.arange(1, n + 1, dtype="i4"))


def test_inside_loops(device):
    for shape in [(3, 700), (2, 9)]:
        x = maps(shape)
        out = up(x, device)
        AFFINE.running_in_groups(x, out)
        assert_same(out, composed_so_far(x, 1))
    AFFINE.running_in_threads(x, out)
    assert_same(out, composed_so_far(x, 1, True))


@pytest.mark.parametrize("on", SWEPT, ids=str)
@pytest.mark.parametrize("exclusive", [False, True])
def test_initial_comes_first(on, exclusive):
    for n in (0, 5000):
        x = maps(n)
        got = AFFINE.scan_from(AFFINE.then, up(x, on), AFFINE.Map(3, 7), 0, exclusive)
        assert_same(got, composed_so_far(x, 0, exclusive, (3, 7)))


@pytest.mark.parametrize("on", SWEPT, ids=str)
def test_named_operators(on):
    x = small(300, "u1") + 100
    for op in ("multiply", "min", "max", "bitwise_and", "bitwise_or", "bitwise_xor"):
        ufunc = getattr(np, {"min": "minimum", "max": "maximum"}.get(op, op))
        assert_same(scan(op, up(x, on)), ufunc.accumulate(x))
    assert_same(scan("add", up(np.ones(3, "f4"), on), exclusive=True), [0.0, 1.0, 2.0])
    grid = up(small((5, 40), "i8"), on)
    want = np.asarray(grid)[:, ::-1].cumsum(1) + 9
    assert scan("add", grid[:, ::-1], -1, initial=up(np.int64(9), on), out=grid) is grid
    assert_same(grid, want)


def weights(shape):
    """Three in four are zero."""
    rng = np.random.default_rng(0)
    return rng.random(shape, np.float32) * (rng.random(shape, np.float32) < 0.25)


def assert_steady(sums, x):
    """The sums along axis 1 never fall, and a zero leaves them as they were."""
    steps = np.diff(np.asarray(sums), axis=1)
    assert (steps >= 0).all() and not steps[x[:, 1:] == 0].any()


# Tiles, runs of tiles, runs across memory, and so many of those that their totals fill tiles.
@pytest.mark.parametrize("shape", [(2, 5000, 1), (1, 70 * 4096, 1), (1, 900, 16), (1, 140000, 16)])
def test_sums_of_weights_never_fall(device, shape):
    x = weights(shape)
    sums = np.asarray(scan("add", up(x, device), 1))
    assert_steady(sums, x)
    assert_same(sums, near(x.cumsum(1, np.float64), 2e-6))
    assert_same(scan("add", up(x, device), 1, exclusive=True)[:, 1:], sums[:, :-1])


def test_sums_of_weights_never_fall_past_a_tile_of_tiles(real_device):
    x = weights((1, 2 * 4096 * 4096 + 5000))
    sums = np.asarray(scan("add", up(x, real_device), 1))
    assert_steady(sums, x)
    assert_same(sums[0, -1], near(x.sum(dtype=np.float64), 1e-6))


LOOPED = """
kernel running[T](x: T[n, k], by_groups: mut T[n, k], by_threads: mut T[n, k]):
    for r in parallel(n):
        for j in parallel(k):
            by_groups[r, j] = x[r, j]
        by_groups[r] = cumulative_sum(by_groups[r])
    for r in parallel(n):
        by_threads[r] = scan(add, x[r])
"""


def in_loops(x, device):
    outs = up(x, device), up(x, device)
    gk.compile(LOOPED).running(x, *outs)
    return outs


def test_sums_of_weights_never_fall_inside_loops(device):
    x = weights((2, 5000))
    for sums in in_loops(x, device):
        assert_steady(sums, x)


@pytest.mark.parametrize("shape", [(1, 9000, 1), (1, 900, 16)])
def test_sums_of_weights_never_fall_whatever_their_type(device, shape):
    source = """
kernel stored(x: real[...]) -> f64[...]:
    return cumulative_sum(x, 1)

kernel in_groups(x: real[n, k, m], out: mut f64[n, k, m]):
    for i, j in parallel(n, m):
        for _ in parallel(1):
            pass
        out[i, :, j] = cumulative_sum(x[i, :, j])

kernel untyped(k: int[...]) -> f64[...]:
    return cumulative_sum(k / 7, 1)
"""
    m, x = gk.compile(source, precision="mixed", device=device), weights(shape)
    single = gk.compile(source[source.index("kernel untyped") :], device=device)
    counts, grouped = (x * 100).astype(int), np.zeros(shape)
    m.in_groups(x, grouped)
    for sums, terms in [(m.stored(x), x), (grouped, x), (single.untyped(counts), counts / 7)]:
        assert_steady(sums, terms)
        assert_same(sums, near(terms.cumsum(1, np.float64), 1e-12))


def test_half_floats_add_in_single_precision(device):
    x = np.ones((2, 5000), "f2")
    want = x.cumsum(1, "f4").astype("f2")
    for sums in (*in_loops(x, device), scan("add", up(x, device), 1)):
        assert_same(sums, want)
    shifted = scan("add", up(x, device), 1, initial=2048)
    assert_same(shifted, (x.cumsum(1, "f4") + 2048).astype("f2"))


def test_one_tile_is_one_launch():
    kernel = gk.compile("kernel f(x: f32[n]) -> f32[n]:\n    return cumulative_sum(x * x)\n").f
    assert kernel.explain(np.ones(4096, "f4")).launches == 1
    report = kernel.explain(np.ones(2**20, "f4"))
    assert report.launches <= 4 and report.temporary_bytes < 2**14
    # The last entry point does the bulk of the work, and has no check left in it.
    source = kernel.dump(np.ones(2**20 + 3, "f4"), target="cuda")
    assert "gk_report" not in source.rpartition("__global__")[2]


def test_bad_arguments():
    with raises(ValueError, "'plus'", "add"):
        scan("plus", [1, 2])
    with raises(TypeError, "bitwise_or", "float64"):
        scan("bitwise_or", [1.0])
    with raises(ValueError, "axis 1"):
        scan("add", [1, 2], 1)
