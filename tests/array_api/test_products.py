import gk
import gk.array_api as xp
import numpy as np
import pytest
from agreement import agree, everywhere, sample


@everywhere
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((3, 4), (1, 1, 4, 2)),
        ((3, 0), (0, 2)),
        ((0, 3, 4), (4, 2)),
    ],
    ids=str,
)
def test_matmul(on, left, right):
    agree(on, lambda xp, a, b: a @ b, sample(left), sample(right, seed=1))


@everywhere
@pytest.mark.parametrize(
    "dtypes", [("i1", "u1"), ("u1", "u1"), ("f4", "f8"), ("f8", "c8")], ids=str
)
def test_products_promote(on, dtypes):
    a, b = sample((3, 20), dtypes[0]), sample((20, 3), dtypes[1])
    agree(on, lambda xp, a, b: xp.matmul(a, b), a, b)
    agree(on, lambda xp, a, b: xp.vecdot(b.T, a), a, b)


def test_matmul_takes_pending_values_and_keeps_earlier_ones(real_device):
    a = xp.asarray(sample((4, 4)), device=real_device)
    want = (np.asarray(a) + 1) @ np.asarray(a).T
    got = (a + 1) @ a.mT
    a @= a
    np.testing.assert_allclose(np.asarray(got), want)
    np.testing.assert_allclose(np.asarray(a), sample((4, 4)) @ sample((4, 4)))


def test_matmul_replays(real_device):
    a = xp.asarray(np.eye(4), device=real_device)
    with gk.record(real_device) as graph:
        square = a @ a
    a[...] = 2
    graph.replay()
    assert np.all(np.asarray(square) == 16)


@everywhere
@pytest.mark.parametrize("axes", [0, 1, 2, ([0, -1], [2, 1]), ([], [])], ids=str)
def test_tensordot(on, axes):
    agree(on, lambda xp, a, b: xp.tensordot(a, b, axes=axes), sample((2, 3, 3)), sample((3, 3, 2)))


@everywhere
def test_vecdot(on):
    a, b = sample((2, 1, 3, 4), "c16"), sample((5, 3, 1), "c16")
    agree(on, lambda xp, a, b: xp.vecdot(a, b, axis=-2), a, b)
    agree(on, lambda xp, a: xp.vecdot(a, a), sample((3, 0)))


@everywhere
def test_halves_multiply_in_single_precision(on):
    a, b = (xp.asarray(x, dtype=xp.float16, device=on) for x in ([300, 300], [300, -299]))
    for product in (xp.vecdot(a, b), a @ b):
        assert (product.dtype, float(product)) == (xp.float16, 300)


@everywhere
def test_matrix_transpose(on):
    agree(on, lambda xp, a: xp.matrix_transpose(a), sample((2, 3, 4), "?"))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda a: a @ a, ValueError, r"\(2, 3\) and \(2, 3\)"),
        (lambda a: a @ a[0, 0], ValueError, "shapes"),
        (lambda a: xp.matmul(a, 2), TypeError, "gk.Array"),
        (lambda a: xp.stack([a] * 2) @ xp.stack([a.T] * 3), ValueError, "stacks"),
        (lambda a: xp.tensordot(a, a, axes=3), ValueError, "3 axes"),
        (lambda a: xp.tensordot(a, a, axes=([0], [1])), ValueError, "pair"),
        (lambda a: xp.vecdot(a, a[:, :1]), ValueError, "one length"),
        (lambda a: xp.matrix_transpose(a[0]), ValueError, "two axes"),
    ],
)
def test_mistakes(call, error, text):
    with pytest.raises(error, match=text):
        call(xp.ones((2, 3), device="reference"))
