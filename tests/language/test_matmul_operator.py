"""The order in which `@` adds, which follows from the shapes alone."""

import functools

import gk
import gk.array_api as xp
import numpy as np
import pytest
from gk.dsl import ir
from gk.dsl.ir import walk
from gk.dsl.program import Program
from gk.dsl.signature import ArrayArg, Options
from gk.dsl.types import F32
from gk.runtime import LIBRARY
from harness import assert_same, near, raises, sum_in_order

SOURCE = """
kernel times[T](a: T[...], b: T[...]) -> T[...]:
    return a @ b

kernel dense(x: f32[n, k], w: f32[m, k], bias: f32[m]) -> f32[n, m]:
    return maximum(matmul(x, w.T) + bias, 0)

kernel in_a_loop(a: f32[p, n, k], b: f32[k, m], out: mut f32[p, n, m]):
    for r in parallel(p):
        out[r] = a[r] @ b

kernel in_place(a: mut f32[n, n]):
    a @= a

kernel mixed(a: i16[n, k], b: f32[k, m], c: bool[n, k]) -> (f32[n, m], int[n, n]):
    return a @ b, c @ c.T

kernel untyped(a: i32[n, k]) -> (f64[n, n], f32[n, n]):
    return (a * 0.1) @ a.T, (a * 0.1) @ a.T
"""


@functools.cache
def kernels(device):
    return gk.compile(SOURCE, device=device)


def random(shape, dtype, seed=0):
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    parts = rng.standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)


def library(a, b):
    """The product in gk.array_api, which has the same bits on every device."""
    return np.asarray(xp.matmul(*(gk.asarray(x, device="reference") for x in (a, b))))


def as_trees(a, b):
    return np.array([[0 + sum_in_order(row * column) for column in b.T] for row in a])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", "c16", "i1", "u4", "i8"])
def test_each_type_has_the_librarys_bits(device, dtype):
    a, b = random((9, 40), dtype), random((40, 7), dtype)
    assert_same(kernels(device).times(a, b), library(a, b))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3), (3, 2)),
        ((1, 32), (32, 50)),
        ((3, 0), (0, 4)),
        ((0, 50), (50, 4)),
        ((50, 2000), (2000, 0)),
        ((3, 1100), (1100, 11)),  # too few multiplications for stretches
        ((3, 6, 40), (3, 40, 6)),
        ((2, 1, 6, 40), (3, 40, 6)),
        ((40, 1, 50), (50, 2)),  # which counts as 40 rows
        ((40, 1, 50), (1, 50, 2)),
    ],
)
def test_shapes_that_add_in_turn(device, left, right):
    a, b = random(left, "f4"), random(right, "f4", 1)
    assert_same(kernels(device).times(a, b), library(a, b))


@pytest.mark.parametrize(("dtype", "k"), [("f4", 1024), ("f4", 1300), ("f2", 1100), ("c8", 1030)])
def test_stretches_have_the_librarys_bits(real_device, dtype, k):
    a, b = random((33, k), dtype), random((k, 35), dtype)
    want = np.asarray(xp.matmul(*(gk.asarray(x, device=real_device) for x in (a, b))))
    for device in (real_device, "reference"):
        assert_same(kernels(device).times(a, b), want)


@pytest.mark.parametrize(("n", "k", "m"), [(1, 33, 50), (50, 33, 1), (4, 300, 8), (8, 3000, 8)])
def test_a_thin_or_small_result_is_a_reduction(device, n, k, m):
    a, b = random((n, k), "f4"), random((k, m), "f4", 1)
    assert_same(kernels(device).times(a, b), as_trees(a, b))


def test_a_long_sum_stays_accurate(real_device):
    for n, k in [(8, 10**6), (32, 10**5)]:
        a = np.full((n, k), 0.1, np.float32)
        got = kernels(real_device).times(a, np.ones((k, n), np.float32))
        assert_same(got, near(np.full((n, n), k / 10), 1e-5))


def test_a_product_in_a_parallel_loop_rounds_each_term(device):
    a, b = random((2, 6, 40), "f4"), random((40, 7), "f4")
    out = np.zeros((2, 6, 7), np.float32)
    kernels(device).in_a_loop(a, b, out)
    assert_same(out, np.cumsum(a[..., None] * b, axis=2)[:, :, -1])


def test_elementwise_work_joins_the_product(device):
    x, w, bias = random((9, 40), "f4"), random((7, 40), "f4"), random((7,), "f4")
    dense = kernels(device).dense
    assert_same(dense(x, w, bias), np.maximum(library(x, w.T) + bias, 0))
    assert device.name == "reference" or "fused with" in str(dense.explain(x, w, bias))


def test_an_operand_may_be_the_target(device):
    a = random((9, 9), "f4")
    want = library(a, a)
    kernels(device).in_place(a)
    assert_same(a, want)


def test_operands_are_promoted(device):
    a, b = random((9, 40), "i2"), random((40, 7), "f4")
    counts = (a > 0).astype(np.int64)
    want = library(a.astype(np.float32), b), counts @ counts.T
    assert_same(kernels(device).mixed(a, b, a > 0), want)
    a = a.astype(np.int32)
    single = a.astype(np.float32)
    want = library(a * 0.1, a.T.astype(np.float64)), library(single * np.float32(0.1), single.T)
    assert_same(kernels(device).untyped(a), want)


def test_a_sum_of_minus_zero_is_zero(device):
    a = np.full((6, 6), 1e-30, np.float32)
    assert_same(kernels(device).times(a, -a), np.zeros_like(a))


def test_inner_sizes_do_not_broadcast():
    with raises(ValueError):
        kernels("reference").times(np.ones((3, 4)), np.ones((1, 4)))


@pytest.mark.parametrize(
    ("n", "k", "nests", "loops"), [(64, 64, 1, 1), (8, 10**7, 2, 0), (256, 10**5, 4, 2)]
)
def test_constant_shapes_decide_at_once(n, k, nests, loops):
    text = f"kernel f(a: f32[{n}, {k}]) -> f32[{n}, {n}]:\n    return a @ a.T"
    program = Program.from_text(text, "t", Options(), LIBRARY, None)
    body = program.specialise("f", (ArrayArg(F32, 2),)).body
    counts = [len(list(walk.find(body, kind))) for kind in (ir.If, ir.Nest, ir.For)]
    assert counts == [0, nests, loops]
