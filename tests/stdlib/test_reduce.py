"""Reductions from Python: `gk.stdlib.reduce`, `stats` and `segments`."""

import itertools

import gk
import numpy as np
import pytest
from algorithms import AFFINE, SWEPT, composed_so_far, maps, small, up
from gk.stdlib import reduce, stats
from gk.stdlib.segments import segmented_reduce
from harness import assert_same, near, raises, sum_in_order

EXACT = ["sum", "prod", "min", "max", "any", "all", "count_nonzero", "argmin", "argmax"]


@pytest.mark.parametrize("on", SWEPT, ids=str)
@pytest.mark.parametrize("name", [*EXACT, "mean", "var", "std"])
def test_as_numpy(name, on):
    ours, theirs = getattr(reduce, name), getattr(np, name)
    several = 1 if name.startswith("arg") else (2, 0)
    for dtype, axis, keepdims in [("?", None, False), ("u1", -1, True), ("i2", several, False)]:
        x = (small((5, 3, 40)) // 2).astype(dtype)[::-1, :, 1::2]
        got, want = ours(up(x, on), axis, keepdims=keepdims), theirs(x, axis, keepdims=keepdims)
        assert got.device is on and got.dtype == want.dtype
        assert_same(got, want if name in EXACT else near(want, 1e-12))


@pytest.mark.parametrize("on", SWEPT, ids=str)
def test_floats_and_complex(on):
    z = small((7, 30), "c8") + 1j * small((7, 30), "c8", 1)
    assert_same(reduce.sum(up(z, on), 0), z.sum(0))
    assert_same(reduce.mean(up(z, on)), near(z.mean()))
    assert_same(reduce.var(up(z, on), 1, correction=1), near(z.var(1, ddof=1), 1e-5))
    assert_same(stats.norm(up(z, on), 1), near(np.linalg.norm(z, axis=1)))
    assert_same(stats.dot(up(z, on), up(z, on), 0), (z * z).sum(0))
    far = 1e9 + small(5000, "f8") / 1000
    assert_same(reduce.var(up(far, on)), near(far.var(), 1e-9))
    assert_same(stats.norm(up(np.full(4, 300, "f2"), on)), np.float16(600))
    x = small((6, 50), "f4") - 50
    for ord in (1, 3, np.inf):
        assert_same(stats.norm(up(x, on), 0, ord=ord), near(np.linalg.norm(x, ord, 0), 1e-5))
    assert_same(stats.norm(up(x[:0], on), 0, ord=np.inf), np.zeros(50, "f4"))


@pytest.mark.parametrize("on", SWEPT, ids=str)
def test_a_correction_has_the_precision_of_the_result(on):
    x = np.array([1.0, 2, 4])
    assert_same(reduce.var(up(x, on), correction=0.1), near(x.var(ddof=0.1), 1e-15, 0))


def test_any_view_into_any_element(small_device):
    ones, out = gk.full(2052, 1, "u1", device=small_device), gk.zeros(3, "u8", device=small_device)
    reduce.sum(ones[4:], out=out[1, ...])
    assert_same(out, [0, 2048, 0])
    twos = gk.full(100_000, 2, "f4", device=small_device)
    assert_same(stats.dot(twos, twos), np.float32(400_000))


def test_minmax(small_device):
    x = np.random.default_rng(0).standard_normal((300, 70), np.float32)
    x[5, 9] = np.nan
    assert_same(stats.minmax(up(x, small_device), 0), (x.min(0), x.max(0)))


def test_order_is_kept(small_device):
    for shape, axis in [((5000,), 0), ((70, 40), 0), ((3, 1500), 1)]:
        x = maps(shape)
        want = np.take(composed_so_far(x, axis), -1, axis)
        assert_same(AFFINE.composed(up(x, small_device), axis), want)


def test_host_arrays_give_host_results():
    x = small((4, 9), ">i2")
    total = reduce.sum(x)
    assert type(total) is np.int64 and total == x.sum()
    assert_same(reduce.max([[1.5, 2], [3, -1]], 0), np.array([3.0, 2.0]))
    assert_same(reduce.sum(np.float32(3)), np.float32(3))
    table = np.zeros((9, 2), "f4")
    column = table[::-1, 1]
    assert reduce.mean(x, 0, dtype="f4", out=column) is column
    assert_same(table, np.stack([np.zeros(9), x.mean(0)[::-1]], 1).astype("f4"))


@pytest.mark.parametrize("on", SWEPT, ids=str)
def test_types_and_destinations(on):
    x = np.full(300, 200, "u1")
    assert_same(reduce.sum(up(x, on), dtype="u1"), x.sum(dtype="u1"))
    assert_same(stats.dot(up(x, on), x), np.uint64(300 * 200 * 200))
    assert_same(reduce.max(up(np.array([-1.5, 2.5]), on), dtype="i4"), np.int32(2))
    a = up(np.arange(5.0), on)
    reduce.sum(a, out=a[0, ...])
    stats.minmax(a[2:], out=(a[1, ...], a[2, ...]))
    assert_same(a, [10, 2, 4, 3, 4])
    host = np.zeros(2)
    reduce.sum(a, out=host[1, ...])
    assert_same(host, [0, 23])
    assert_same(reduce.sum(a[:0]), 0.0)


def test_bad_arguments():
    x = np.ones((2, 3), "f4")
    with raises(ValueError, "axis 2"):
        reduce.sum(x, 2)
    with raises(ValueError, "repeated"):
        reduce.sum(x, (0, -2))
    with raises(ValueError, "(2,)", "(3,)"):
        reduce.sum(x, 0, out=np.ones(2, "f4"))
    with raises(TypeError, "int32", "float32"):
        reduce.sum(x, 0, out=np.ones(3, "i4"))
    with raises(TypeError, "a[k, ...]"):
        reduce.sum(x, out=x[0, 0])
    with raises(TypeError, "max", "complex64"):
        reduce.max(x.astype("c8"))
    with raises(TypeError, "imaginary"):
        reduce.sum(x.astype("c8"), dtype="f4")
    with raises(ValueError, "(2, 3)", "(2,)"):
        stats.dot(x, x[:, 0])
    with raises(ValueError, "positive"):
        stats.norm(x, ord=0)
    with raises(TypeError, "ord", "None"):
        stats.norm(x, ord=None)
    for function in (reduce.min, reduce.argmax, stats.minmax):
        with raises(ValueError, "empty"):
            function(x[:0])


def bounds(lengths):
    return np.cumsum([3, *lengths], dtype=np.int32)


SEGMENTS = [bounds([0, 1, 32, 33, 0, 2500, 129, 0]), bounds([2, 0, 5] * 100 + [700, 1]), bounds([])]


def test_segment_sums(device):
    for offsets in SEGMENTS:
        x = np.random.default_rng(0).standard_normal(offsets[-1] + 2, np.float32)
        parts = [x[a:b] for a, b in itertools.pairwise(offsets)]
        want = [sum_in_order(p) if len(p) > 32 else sum(p, np.float32(0)) for p in parts]
        assert_same(segmented_reduce("add", up(x, device), offsets), np.array(want, "f4"))


def test_segments_keep_order(small_device):
    for offsets in SEGMENTS[:2]:
        x = maps(offsets[-1])
        parts = [np.append(x[a:b], x[0]) for a, b in itertools.pairwise(offsets)]
        want = np.array([composed_so_far(p, exclusive=True)[-1] for p in parts])
        assert_same(AFFINE.segmented_reduce(AFFINE.then, up(x, small_device), offsets), want)


@pytest.mark.parametrize("on", SWEPT, ids=str)
def test_segment_operators_and_bad_offsets(on):
    x = up(np.array([5, 3, 250, 9], "u1"), on)
    assert_same(segmented_reduce("add", x, [0, 0, 4]), np.array([0, 267], "u8"))
    assert_same(segmented_reduce("min", x, [0, 2, 2, 4]), np.array([3, 255, 9], "u1"))
    for offsets in ([0, 5], [-1, 2], [3, 2]):
        with raises(gk.KernelAssertionError, "offsets"):
            np.asarray(segmented_reduce("add", x, offsets))
    with raises(TypeError, "offsets", "float64"):
        segmented_reduce("add", x, [0.0, 1.0])
    with raises(ValueError, "offsets"):
        segmented_reduce("add", x, np.zeros(0, int))


def test_half_floats_add_in_single_precision(device):
    ones = up(np.ones(5000, "f2"), device)
    spiky = np.float16([60000, 60000, -60000, -60000, 1] * 20)
    assert_same(reduce.sum(up(spiky, device)), np.float16(20))
    assert_same(reduce.sum(up(spiky.astype("f4"), device), dtype="f2"), np.float16(20))
    assert_same(reduce.prod(up(np.float16([256, 256, 1 / 512]), device)), np.float16(128))
    assert_same(stats.dot(up(np.float16([300, 300]), device), np.float16([300, -299])), 300.0)
    assert_same(segmented_reduce("add", up(spiky, device), [0, 5, 100]), np.float16([1, 19]))
    assert_same(reduce.mean(ones), np.float16(1))


@pytest.mark.parametrize("on", SWEPT, ids=str)
def test_statistics_of_large_integers(on):
    x = np.array([1700000001, 1700000003])
    for name in ("mean", "var", "std"):
        assert_same(getattr(reduce, name)(up(x, on)), getattr(np, name)(x))
