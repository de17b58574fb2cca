import math

import gk
import gk.array_api as xp
import numpy as np
import pytest
from agreement import agree, everywhere, sample

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning")
stacks = pytest.mark.parametrize(
    ("stack", "dtype"),
    [((), "f4"), ((2, 3), "f8"), ((), "c16"), ((2,), "c8"), ((0,), "f8")],
    ids=str,
)


def square(stack, dtype):
    """Far from singular."""
    return sample((*stack, 4, 4), dtype) + 5 * np.eye(4, dtype=dtype)


def adjoint(xp, x):
    return xp.conj(x).mT


def gram(xp, x):
    return adjoint(xp, x) @ x


@everywhere
@stacks
@pytest.mark.parametrize("name", ["det", "slogdet", "inv", "svdvals", "pinv"])
def test_unique_answers(on, name, stack, dtype):
    agree(on, lambda xp, x: getattr(xp.linalg, name)(x), square(stack, dtype))


@everywhere
@stacks
def test_hermitian_matrices_are_read_by_one_half(on, stack, dtype):
    x = square(stack, dtype)
    x = x @ x.conj().mT
    agree(on, lambda xp, x: xp.linalg.cholesky(x), np.tril(x))
    agree(on, lambda xp, x: xp.linalg.cholesky(x, upper=True), x)
    agree(on, lambda xp, x: xp.linalg.eigvalsh(x), np.tril(x))

    def rebuilt(xp, x):
        found = xp.linalg.eigh(x)
        values, vectors = found.eigenvalues, found.eigenvectors
        return values, (vectors * values[..., None, :]) @ adjoint(xp, vectors)

    agree(on, rebuilt, np.tril(x))


@everywhere
@stacks
def test_eig(on, stack, dtype):
    def rebuilt(xp, x):
        found = xp.linalg.eig(x)
        values, vectors = found.eigenvalues, found.eigenvectors
        again = (vectors * values[..., None, :]) @ xp.linalg.inv(vectors)
        return again, xp.sum(xp.linalg.eigvals(x) ** 2, axis=-1)

    agree(on, rebuilt, square(stack, dtype), roundings=1000)


@everywhere
def test_real_eigenvalues_are_complex_too(on):
    x = xp.asarray(np.diag([1, 2]).astype("f4"), device=on)
    assert [part.dtype for part in (*xp.linalg.eig(x), xp.linalg.eigvals(x))] == [xp.complex64] * 3


@everywhere
@stacks
@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (3, 0)], ids=str)
@pytest.mark.parametrize("full", [False, True])
def test_qr_and_svd(on, stack, dtype, shape, full):
    def rebuilt(xp, x):
        qr = xp.linalg.qr(x, mode="complete" if full else "reduced")
        svd, k = xp.linalg.svd(x, full_matrices=full), min(shape)
        again = (svd.U[..., :k] * svd.S[..., None, :]) @ svd.Vh[..., :k, :]
        squares = gram(xp, qr.Q), gram(xp, svd.U), gram(xp, svd.Vh.mT)
        return qr.Q @ qr.R, xp.abs(qr.R), svd.S, again, *squares

    agree(on, rebuilt, sample(stack + shape, dtype))


@everywhere
@stacks
@pytest.mark.parametrize("right", [(4,), (4, 2), (2, 1, 4, 4), (4, 0)], ids=str)
def test_solve(on, stack, dtype, right):
    a, b = square(stack, dtype), sample(right, "f4")
    agree(on, lambda xp, a, b: xp.linalg.solve(a, b), a, b)


@everywhere
def test_small_singular_values_do_not_count(on):
    x = sample((2, 5, 2)) @ sample((2, 2, 4))
    agree(on, lambda xp, x: (xp.linalg.matrix_rank(x), xp.linalg.pinv(x)), x)
    for name in ("matrix_rank", "pinv"):
        agree(on, lambda xp, x, f=name: getattr(xp.linalg, f)(x, rtol=0.9), x)
        agree(
            on, lambda xp, x, r, f=name: getattr(xp.linalg, f)(x, rtol=r), x, np.array([0.9, 1e-9])
        )
    agree(on, lambda xp, x: (xp.linalg.matrix_rank(x), xp.linalg.pinv(x)), np.zeros((2, 3)))


@everywhere
def test_a_numpy_rtol_has_a_value_for_each_matrix(on):
    x, rtol = np.stack([np.diag([1, 0.5])] * 2), np.array([0.9, 0.1])
    assert np.asarray(xp.linalg.matrix_rank(xp.asarray(x, device=on), rtol=rtol)).tolist() == [1, 2]
    inverses = xp.linalg.pinv(xp.asarray(x, device=on), rtol=rtol)
    np.testing.assert_allclose(inverses, [np.diag([1, 0]), np.diag([1, 2])], atol=1e-15)


@everywhere
@pytest.mark.parametrize("stack", [(), (2,)], ids=str)
def test_singular_matrices(on, stack):
    x = xp.ones((*stack, 3, 3), device=on)
    for call in (xp.linalg.inv, xp.linalg.cholesky, lambda x: xp.linalg.solve(x, x)):
        with pytest.raises(np.linalg.LinAlgError):
            call(x)
    agree(on, lambda xp, x: (xp.linalg.det(x), *xp.linalg.slogdet(x)), np.ones((*stack, 3, 3)))


def test_factorisations_follow_their_stream(real_device):
    x = xp.asarray(square((), "f8"), device=real_device)
    with gk.Stream(real_device):
        x[...] = 2 * x
        inverse = xp.linalg.inv(x + 0)
    np.testing.assert_allclose(np.asarray(inverse), np.linalg.inv(2 * square((), "f8")))
    with pytest.raises(gk.Error, match=r"linalg\.inv"), gk.record(real_device):
        xp.linalg.inv(x)


def test_cuda_factorises_on_the_device(cuda_device, monkeypatch):
    monkeypatch.delattr(np.linalg, "inv")
    x = xp.asarray([[2.0]], device=cuda_device)
    assert float(xp.linalg.inv(x)[0, 0]) == 0.5

    def missing(x):
        raise ImportError("libcusolver.so")

    monkeypatch.setattr("cupy.linalg.inv", missing)
    with pytest.raises(gk.DeviceError, match=r"libcusolver.*pip install 'cupy-cuda1\dx\[ctk\]'"):
        xp.linalg.inv(x)


@everywhere
@pytest.mark.parametrize("n", [0, 1, 2, 5, 6, -1, -3])
def test_matrix_power(on, n):
    agree(on, lambda xp, x: xp.linalg.matrix_power(x, n), square((2,), "f8"))


@everywhere
def test_cross_and_outer(on):
    a, b = sample((2, 3, 1), "i2"), sample((3, 4), "i1")
    agree(on, lambda xp, a, b: xp.linalg.cross(a, b, axis=-2), a, b)
    agree(on, lambda xp, a, b: xp.linalg.outer(a, b), sample((3,), "c8"), sample((4,), "c8"))


@everywhere
@pytest.mark.parametrize("offset", [0, 1, -2, 4, -9])
def test_diagonals(on, offset):
    x = sample((2, 3, 4), "i1")
    agree(on, lambda xp, x: xp.linalg.diagonal(x + 1, offset=offset), x)
    agree(on, lambda xp, x: xp.linalg.trace(x.mT, offset=offset), x)
    agree(on, lambda xp, x: xp.linalg.trace(x, offset=offset, dtype=xp.int16), x)


@everywhere
@pytest.mark.parametrize("ord", [2, 1, 0, -1, 2.5, math.inf, -math.inf])
def test_vector_norm(on, ord):
    x = sample((2, 3, 4), "c8")
    x[0, 0, 0] = 0
    with np.errstate(divide="ignore"):
        agree(on, lambda xp, x: xp.linalg.vector_norm(x, ord=ord, axis=(0, -1), keepdims=True), x)
        agree(on, lambda xp, x: xp.linalg.vector_norm(x, ord=ord), x.real.copy())


@everywhere
@pytest.mark.parametrize("ord", ["fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf])
def test_matrix_norm(on, ord):
    agree(on, lambda xp, x: xp.linalg.matrix_norm(x, ord=ord), sample((3, 4), "c8"))
    agree(on, lambda xp, x: xp.linalg.matrix_norm(x, ord=ord, keepdims=True), sample((2, 4, 3)))


@everywhere
def test_norms_of_nothing_and_of_halves(on):
    assert float(xp.linalg.vector_norm(xp.ones(0, device=on), ord=math.inf)) == 0
    norm = xp.linalg.vector_norm(xp.asarray([300, 400], dtype=xp.float16, device=on))
    assert (norm.dtype, float(norm)) == (xp.float16, 500)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda a: xp.linalg.inv(a), ValueError, r"square.*\(2, 3\)"),
        (lambda a: xp.linalg.svd(a[0]), ValueError, "two axes"),
        (lambda a: xp.linalg.det(a[:, :2] > 0), TypeError, "bool"),
        (lambda a: xp.linalg.solve(a[:, :2], a[0]), ValueError, r"\(2, 2\) with \(3,\)"),
        (lambda a: xp.linalg.qr(a, mode="raw"), ValueError, "'raw'"),
        (lambda a: xp.linalg.cross(a, a, axis=-2), ValueError, "length 3"),
        (lambda a: xp.linalg.outer(a, a[0]), ValueError, "two vectors"),
        (lambda a: xp.linalg.matrix_power(a[:, :2], 0.5), TypeError, "integer"),
        (lambda a: xp.linalg.matrix_norm(a, ord=3), ValueError, "ord is 3"),
        (lambda a: xp.linalg.vector_norm(a, ord="fro"), ValueError, "'fro'"),
    ],
)
def test_mistakes(call, error, text):
    with pytest.raises(error, match=text):
        call(xp.ones((2, 3), device="reference"))
