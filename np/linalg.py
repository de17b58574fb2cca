"""`numpy.linalg`. docs/linalg.md says where each function runs."""

from __future__ import annotations

import functools
from typing import Any

import numpy
from numpy.linalg import LinAlgError

from .. import array_api as xp
from ..runtime.core.array import Array
from ._arguments import array, arrays, axes_of, cast, floats, lacking, one_of
from ._products import dot, tensordot
from ._shapes import matrix_transpose

# fmt: off
__all__ = [
    "LinAlgError", "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals",
    "eigvalsh", "inv", "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank",
    "matrix_transpose", "multi_dot", "norm", "outer", "pinv", "qr", "slogdet", "solve", "svd",
    "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]
# fmt: on

_USUAL_RTOL = 1e-15


def __getattr__(name: str) -> Any:
    lacking(__name__, lambda: numpy.linalg, name)


def _matrices(a: Any, *, square: bool = False) -> Array:
    x = array(a)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise LinAlgError(f"an array of shape {x.shape} is not {'square ' * square}matrices")
    return floats(x) if x.dtype.kind == "b" else x


def cholesky(a: Any, /, *, upper: bool = False) -> Array:
    """The lower triangular `L` for which `L @ conj(L.mT)` is `a`; or its conjugate transpose."""
    return xp.linalg.cholesky(_matrices(a, square=True), upper=upper)


def det(a: Any) -> Array:
    """The determinant."""
    return xp.linalg.det(_matrices(a, square=True))


def slogdet(a: Any) -> Any:
    """The determinant's sign, and the logarithm of its magnitude."""
    return xp.linalg.slogdet(_matrices(a, square=True))


def inv(a: Any) -> Array:
    """The inverse."""
    return xp.linalg.inv(_matrices(a, square=True))


def solve(a: Any, b: Any) -> Array:
    """The `x` for which `a @ x` is `b`, which is one vector or a stack of matrices."""
    x, y = arrays(a, b)
    return xp.linalg.solve(_matrices(x, square=True), floats(y))


def eig(a: Any) -> Any:
    """The eigenvalues, and as columns the eigenvectors. Both are complex."""
    return xp.linalg.eig(_matrices(a, square=True))


def eigvals(a: Any) -> Array:
    """The complex eigenvalues, in no particular order."""
    return xp.linalg.eigvals(_matrices(a, square=True))


def _lower(a: Any, half: str) -> Array:
    one_of(half.upper(), ("L", "U"), "UPLO")
    x = _matrices(a, square=True)
    return x if half.upper() == "L" else x.conj().mT


def eigh(a: Any, UPLO: str = "L") -> Any:
    """The rising eigenvalues and the eigenvectors of a Hermitian matrix, from one half of it."""
    return xp.linalg.eigh(_lower(a, UPLO))


def eigvalsh(a: Any, UPLO: str = "L") -> Array:
    """The rising eigenvalues of a Hermitian matrix, from one half of it."""
    return xp.linalg.eigvalsh(_lower(a, UPLO))


def qr(a: Any, mode: Any = "reduced") -> Any:
    """Orthonormal columns and an upper triangle whose product is `a`. "r" gives the triangle."""
    one_of(mode, ("reduced", "complete", "r"), "mode")
    return xp.linalg.qr(_matrices(a)).R if mode == "r" else xp.linalg.qr(_matrices(a), mode=mode)


def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """The singular value decomposition, or only its falling values."""
    return xp.linalg.svd(_matrices(a), full_matrices=full_matrices) if compute_uv else svdvals(a)


def svdvals(x: Any, /) -> Array:
    """The singular values, falling."""
    return xp.linalg.svdvals(_matrices(x))


def pinv(a: Any, rcond: Any = None, *, rtol: Any = _USUAL_RTOL) -> Array:
    """The pseudo-inverse. Singular values up to `rcond` times the largest are taken as zero."""
    if rcond is not None and rtol is not _USUAL_RTOL:
        raise ValueError("rcond and rtol are two names for one thing, so give only one")
    return xp.linalg.pinv(_matrices(a), rtol=rtol if rcond is None else rcond)


def matrix_rank(A: Any, tol: Any = None, *, rtol: Any = None) -> Array:
    """How many singular values exceed `tol`, or `rtol` times the largest."""
    x = array(A)
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank takes tol or rtol, but not both")
    if x.ndim < 2:
        return cast(xp.any(x), xp.int64)
    if tol is None:
        return xp.linalg.matrix_rank(_matrices(x), rtol=rtol)
    return xp.count_nonzero(svdvals(x) > array(tol, x)[..., None], axis=-1)


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """The least-squares solution, its squared residuals, the rank and the singular values."""
    x, y = map(floats, arrays(a, b))
    if x.ndim != 2 or y.ndim not in (1, 2) or len(x) != len(y):
        raise LinAlgError(f"lstsq cannot take arrays of shapes {x.shape} and {y.shape}")
    x, columns = cast(x, xp.result_type(x, y)), y if y.ndim == 2 else y[:, None]
    u, values, vh = xp.linalg.svd(x, full_matrices=False)
    eps = xp.finfo(values).eps
    kept = values > values[:1] * (
        max(x.shape) * eps if rcond is None else eps if rcond < 0 else rcond
    )
    solution = vh.conj().T @ (xp.where(kept, 1 / values, 0)[:, None] * (u.conj().T @ columns))
    rank = xp.sum(kept, dtype=xp.int32)
    residuals = xp.sum(xp.abs(columns - x @ solution) ** 2, axis=0)
    if len(x) <= x.shape[1] or int(rank) < x.shape[1]:
        residuals = residuals[:0]
    return solution if y.ndim == 2 else solution[:, 0], residuals, rank, values


def matrix_power(a: Any, n: int) -> Array:
    """The product of `n` copies of a matrix, or of `-n` copies of its inverse."""
    return xp.linalg.matrix_power(_matrices(a, square=True), n)


def multi_dot(arrays: Any) -> Array:
    """The product of two or more matrices, in the order that takes the fewest operations."""
    factors = list(map(array, arrays))
    if len(factors) < 2:
        raise ValueError("multi_dot needs at least two arrays")
    first, last = factors[0], factors[-1]
    sizes = [len(first) if first.ndim > 1 else 1, *map(len, factors[1:])]
    sizes.append(last.shape[-1] if last.ndim > 1 else 1)

    @functools.cache
    def best(i: int, j: int) -> tuple[int, int]:
        """The least cost of the product of `factors[i:j]`, and where to split it."""
        cuts = range(i + 1, j)
        costs = ((best(i, k)[0] + best(k, j)[0] + sizes[i] * sizes[k] * sizes[j], k) for k in cuts)
        return min(costs, default=(0, i))

    def product(i: int, j: int) -> Array:
        k = best(i, j)[1]
        return factors[i] if j == i + 1 else dot(product(i, k), product(k, j))

    return product(0, len(factors))


def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)`, or its limit for `inf` and `-inf`. 0 counts non-zeros."""
    return xp.linalg.vector_norm(array(x), axis=axis, keepdims=keepdims, ord=ord)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    """A norm of the matrices in the last two axes."""
    return xp.linalg.matrix_norm(array(x), keepdims=keepdims, ord=ord)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    """A vector norm along one axis, or a matrix norm along two. By default, of all the elements."""
    a = array(x)
    axes = axes_of(axis, a.ndim)
    if len(axes) == 1 or (ord is None and (axis is None or len(axes) == 2)):
        return vector_norm(a, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"a norm is taken along one or two axes, not {len(axes)}")
    result = matrix_norm(xp.moveaxis(a, axes, (-2, -1)), ord="fro" if ord == "f" else ord)
    return xp.expand_dims(result, axes) if keepdims else result


def cond(x: Any, p: Any = None) -> Array:
    """The condition number, in the norm `p`."""
    if p in (None, 2, -2):
        values = svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
        return xp.where(xp.isnan(ratio), xp.inf, ratio)
    return matrix_norm(x, ord=p) * matrix_norm(inv(x), ord=p)


def matmul(x1: Any, x2: Any, /) -> Array:
    """The matrix product."""
    return xp.matmul(*arrays(x1, x2))


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    """The sum of `conj(x1) * x2` along an axis."""
    return xp.vecdot(*arrays(x1, x2), axis=axis)


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    """The cross products of the vectors along an axis of length 3."""
    return xp.linalg.cross(*arrays(x1, x2), axis=axis)


def outer(x1: Any, x2: Any, /) -> Array:
    """Each element of one vector times each of another."""
    return xp.linalg.outer(*arrays(x1, x2))


def diagonal(x: Any, /, *, offset: int = 0) -> Array:
    """A view of a diagonal of the last two axes."""
    return xp.linalg.diagonal(array(x), offset=offset)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum of a diagonal of the last two axes."""
    return xp.linalg.trace(array(x), offset=offset, dtype=dtype)
