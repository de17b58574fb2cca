"""Each of the product's kernels, against NumPy and against one another."""

import gk
import harness
import numpy as np
import pytest
from algorithms import SWEPT, up
from gk.stdlib._load import load
from gk.stdlib.internal import matmul
from harness import assert_same, is_thinned

# n, k, m
SHAPES = {
    "plain": (5, 7, 3),
    "matrix-vector": (70, 301, 1),
    "vector-matrix": (1, 301, 70),
    "few long rows": (3, 2000, 4),
    "tiled": (131, 37, 70),
    "narrow": (300, 45, 11),
    "flat": (11, 45, 300),
    "in parts": (19, 1100, 23),
}


def random(shape, dtype, seed=0):
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    x = rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if dtype.kind == "c" else x).astype(dtype)


def check(got, a, b):
    got = np.asarray(got)
    if a.dtype.kind in "iu":
        assert_same(got, a @ b)
        return
    want = a.astype(complex) @ b.astype(complex)
    assert (got.dtype, got.shape) == (a.dtype, want.shape)
    scale = abs(a).astype(float) @ abs(b).astype(float)
    assert np.all(abs(got - want) <= 8 * np.finfo(a.dtype).eps * scale)


@pytest.mark.parametrize("name", SHAPES)
def test_every_device_gives_the_same_bits(device, name):
    if is_thinned(device) and name not in ("plain", "in parts"):
        pytest.skip("the default driver covers this case")
    n, k, m = SHAPES[name]
    a, b = random((n, k), "f4"), random((k, m), "f4", 1)
    got = matmul.matmul(up(a, device), up(b, device))
    check(got, a, b)
    other = next(iter(harness.real_devices().values()), "reference")
    assert_same(got, matmul.matmul(up(a, other), up(b, other)))


@pytest.mark.parametrize("dtype", ["i1", "u4", "i8", "f2", "f8", "c8", "c16"])
def test_types(real_device, dtype):
    if is_thinned(real_device):
        pytest.skip("the default driver covers this case")
    for n, k, m in SHAPES.values() if real_device.is_gpu else [(5, 7, 3), (19, 1100, 23)]:
        a, b = random((n, k), dtype), random((k, m), dtype, 1)
        check(matmul.matmul(up(a, real_device), up(b, real_device)), a, b)


@pytest.mark.parametrize("on", SWEPT, ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 4, 5), (5, 6)],
        [(4, 5), (2, 3, 5, 6)],
        [(2, 1, 4, 5), (1, 3, 5, 6)],
        [(2, 1, 3, 1, 4, 5), (3, 1, 2, 5, 1)],
        [(3, 2, 1, 40), (3, 1, 40, 2)],
        [(3, 40, 50), (3, 50, 30)],
        [(0, 4, 5), (5, 6)],
        [(2, 4, 0), (0, 6)],
    ],
    ids=str,
)
def test_batches_broadcast(on, shapes):
    a, b = (random(shape, "i4", k) for k, shape in enumerate(shapes))
    check(matmul.matmul(up(a, on), up(b, on)), a, b)


def test_any_strides(small_device):
    a, b = random((2, 90, 90), "f4"), random((2, 90, 90), "f4", 1)
    for view in (lambda x: x[1].T, lambda x: x[::-1, ::-2, 1::2]):
        got = matmul.matmul(view(up(a, small_device)), view(up(b, small_device)))
        check(got, view(a), view(b))


@pytest.mark.parametrize("along", [(True, False), (False, True)])
@pytest.mark.parametrize("tile", [matmul.LARGE[8], matmul.MEDIUM[4], matmul.NARROW[4]], ids=str)
def test_tiles_have_no_races_and_keep_special_values(tile, along):
    a, b = random((1, 1, 9, 21), "f4"), random((1, 1, 7, 21), "f4", 1)
    a[..., 0, :], b[..., 0, :] = -1e-30, 1e-30  # every product rounds to -0
    a[..., -1, -1], b[..., -1, -1] = np.inf, np.nan  # where the loads past the edges land
    got, want = np.empty((1, 1, 1, 9, 7), "f4"), np.empty((1, 1, 9, 7), "f4")
    load("matmul", sanitize=True).tiled(a, b, got, 32, tuple(tile), along)
    load("matmul", device="reference").plain(a, b, want)
    assert_same(want[0, 0, 0, 0], 0.0)
    assert_same(got[0], want)


def test_the_large_tile_needs_no_checks_and_unrolls():
    a, c = np.empty((1, 1, 8, 8), "f4"), np.empty((1, 1, 1, 8, 8), "f4")
    tile = matmul.LARGE[4]
    source = load("matmul").tiled.dump(a, a, c, 8, tuple(tile), (True, True), target="cuda")
    assert "report" not in source
    assert f"#pragma unroll for (int z = 0; z < {tile.depth}; z++)" in " ".join(source.split())
    harness.compile_cuda(source)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "i4"])
def test_large_products(real_device, dtype):
    if not real_device.is_gpu:
        pytest.skip("only a GPU takes the large tile")
    a, b = random((2100, 70), dtype), random((2050, 70), dtype, 1)
    check(matmul.matmul(gk.asarray(a, device=real_device), up(b, real_device).T), a, b.T)


HELPERS = gk.compile("""
def blend(a: f32, b: f32) -> f32:
    half = 0.5 * a
    return fma(half, b, half)

kernel nested(x: f32[n], y: mut f32[n]):
    for i in parallel(n):
        y[i] = blend(blend(x[i], f32(i)), blend(2, x[i]))
""")


def test_loops_that_call_helpers_are_vectorised(real_device):
    if real_device.is_gpu:
        pytest.skip("only a CPU takes vectors")
    x, want = random((1003,), "f4"), gk.empty(1003, "f4", device="reference")
    HELPERS.nested(up(x, "reference"), want)
    got = gk.empty(1003, "f4", device=real_device)
    HELPERS.nested(up(x, real_device), got)
    assert_same(got, want)
    assert "float8" in HELPERS.nested.dump(up(x, real_device), got)
