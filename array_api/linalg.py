"""The standard's `linalg` extension. Each function takes a stack of matrices or of vectors."""

from __future__ import annotations

import math
import operator
from typing import Any, Literal

import numpy as np

from ..runtime.core.array import Array
from . import _common, _creation, _dtypes, _elementwise, _factorisations, _products, _statistics
from ._factorisations import (
    cholesky,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    inv,
    matrix_rank,
    pinv,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
)
from ._manipulation import broadcast_to, moveaxis, stack
from ._products import matmul, matrix_transpose, tensordot, vecdot

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


def cross(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The cross products of the vectors along an axis of length 3."""
    u, v = _products.vectors(x1, x2, axis, "cross")
    if u.shape[-1] != 3:
        raise ValueError(f"cross needs vectors of length 3, not {u.shape[-1]}")
    parts = [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return moveaxis(stack(parts, axis=-1), -1, axis)


def outer(x1: Array, x2: Array, /) -> Array:
    """Each element of one vector times each of another."""
    u, v = _products.factors(x1, x2, "outer")
    if u.ndim != 1 or v.ndim != 1:
        raise ValueError(f"outer needs two vectors, not arrays of shapes {u.shape} and {v.shape}")
    return _elementwise.multiply(u[:, None], v)


def diagonal(x: Array, /, *, offset: int = 0) -> Array:
    """A view of the diagonal that is `offset` above the main one."""
    return _common.diagonal(x, offset, "diagonal")


def trace(x: Array, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum of a diagonal, in the dtype that `sum` gives."""
    return _statistics.sum(_common.diagonal(x, offset, "trace"), axis=-1, dtype=dtype)


def matrix_power(x: Array, n: int, /) -> Array:
    """The product of `n` copies of a matrix, or of `-n` copies of its inverse."""
    count, size = operator.index(n), _factorisations.squares(x, "matrix_power").shape[-1]
    if count == 0:
        x = broadcast_to(_creation.eye(size, dtype=x.dtype, device=x.device), x.shape)
    result = base = inv(x) if count < 0 else x
    for bit in f"{abs(count):b}"[1:]:
        result = matmul(result, result)
        result = matmul(result, base) if bit == "1" else result
    return _common.copied(x) if result is x else result


def _greatest(x: Array, axis: _common.Axes, keepdims: bool = False) -> Array:
    """The greatest of some magnitudes, or 0 if there are none."""
    return (_statistics.max if x.size else _statistics.sum)(x, axis=axis, keepdims=keepdims)


def _rounded(norm: Array, x: Array) -> Array:
    """Norms of float16 are worked out in float32."""
    return _common.cast(norm, x.dtype) if x.dtype == _dtypes.float16 else norm


def vector_norm(
    x: Array, /, *, axis: _common.Axes = None, keepdims: bool = False, ord: int | float = 2
) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)`, or its limit for `inf` and `-inf`. 0 counts non-zeros."""
    z = _factorisations.floats(_common.array(x, "vector_norm", _dtypes.ANY))
    if not isinstance(ord, int | float | np.integer | np.floating) or math.isnan(ord):
        raise ValueError(f"the ord of a vector norm must be a real number, not {ord!r}")

    def total(terms: Array) -> Array:
        return _statistics.sum(terms, axis=axis, keepdims=keepdims)

    if ord == 2:
        parts = (_elementwise.real(z), _elementwise.imag(z)) if z.dtype.kind == "c" else None
        norm = _elementwise.sqrt(total(parts[0] ** 2 + parts[1] ** 2 if parts else z**2))
    elif ord == 1:
        norm = total(abs(z))
    elif ord == 0:
        count = _statistics.count_nonzero(z, axis=axis, keepdims=keepdims)
        norm = _common.cast(count, _dtypes.finfo(z).dtype)
    elif ord == math.inf:
        norm = _greatest(abs(z), axis, keepdims)
    elif ord == -math.inf:
        norm = _statistics.min(abs(z), axis=axis, keepdims=keepdims)
    else:
        norm = total(abs(z) ** float(ord)) ** (1 / float(ord))
    return _rounded(norm, x)


def matrix_norm(
    x: Array, /, *, keepdims: bool = False, ord: int | float | Literal["fro", "nuc"] | None = "fro"
) -> Array:
    """By `ord`: Frobenius's, or the greatest of the column sums (1), row sums (inf) or singular
    values (2). Their negatives give the least, and "nuc" the sum of the singular values.
    """
    z = _factorisations.floats(_common.matrices(x, "matrix_norm", _dtypes.ANY))
    if ord in ("fro", None):
        norm = vector_norm(z, axis=(-2, -1))
    elif ord == "nuc":
        norm = _statistics.sum(svdvals(z), axis=-1)
    elif not isinstance(ord, str | None) and abs(ord) in (1, 2, math.inf):
        axis = -2 if abs(ord) == 1 else -1
        sizes = svdvals(z) if abs(ord) == 2 else _statistics.sum(abs(z), axis=axis)
        norm = _greatest(sizes, -1) if ord > 0 else _statistics.min(sizes, axis=-1)
    else:
        raise ValueError(f"ord is {ord!r}, but it must be 'fro', 'nuc', or ±1, ±2 or ±inf")
    return _rounded(norm[..., None, None] if keepdims else norm, x)
