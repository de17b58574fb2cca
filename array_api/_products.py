"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache

from ..runtime.core.array import Array
from ..runtime.core.layout import Kind
from ..stdlib.internal import matmul as _matmul
from . import _common, _dtypes, _elementwise, _statistics
from ._common import array, axes_of, axis_of, matrices
from ._manipulation import moveaxis, permute_dims, reshape


def factors(x1: Array, x2: Array, what: str) -> tuple[Array, Array]:
    """Two arrays on one device, in the dtype that they promote to."""
    backend, (a, b) = _common.operands((x1, x2), what)
    dtype = _dtypes.common(array(a, what), array(b, what))
    _dtypes.supported(backend, dtype)
    return _common.cast(a, dtype), _common.cast(b, dtype)


@lru_cache(maxsize=256)
def _are_factors(a: Kind, b: Kind) -> bool:
    """Whether `factors` would give arrays of these kinds back as they are."""
    is_alike = a.backend is b.backend and a.dtype == b.dtype
    return is_alike and a.dtype.kind in _dtypes.ANY and _dtypes.supports(a.backend, a.dtype)


def _product(a: Array, b: Array) -> Array:
    if a.layout.dtype.kind != "b":
        return _matmul.matmul(a, b)
    # Whether any pair is true. Unlike an integer count, a float one cannot wrap to zero.
    counts = _matmul.matmul(*(_common.cast(x, _dtypes.float32).stored() for x in (a, b)))
    return _common.cast(counts, a.dtype)


def matrix_transpose(x: Array, /) -> Array:
    """A view with the last two axes swapped."""
    return matrices(x, "matrix_transpose").mT


def matmul(x1: Array, x2: Array, /) -> Array:
    """The matrix product. Leading axes broadcast, and a vector is a row or a column as needed."""
    if type(x1) is Array and type(x2) is Array and _are_factors(x1.layout.kind, x2.layout.kind):
        a, b = x1, x2
    else:
        a, b = factors(x1, x2, "matmul")
    left, right = a.layout.shape, b.layout.shape
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(f"matmul cannot multiply arrays of shapes {left} and {right}")
    if len(left) <= 2 >= len(right):
        return _product(a, b)
    batch = _common.broadcast([a.shape[:-2], b.shape[:-2]], "the stacks in matmul")
    shape = batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
    product = _product(a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None])
    return _common.result(reshape(product, shape))


def tensordot(
    x1: Array, x2: Array, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Array:
    """Products summed over pairs of axes; or over the last `axes` of `x1` and the first of `x2`."""
    a, b = factors(x1, x2, "tensordot")
    if isinstance(axes, Sequence):
        if len(axes) != 2:
            raise ValueError(f"tensordot needs the axes of each of two arrays, not {axes}")
        left, right = axes_of(axes[0], a.ndim), axes_of(axes[1], b.ndim)  # type: ignore[arg-type]
    elif 0 <= operator.index(axes) <= min(a.ndim, b.ndim):
        left, right = tuple(range(a.ndim - axes, a.ndim)), tuple(range(axes))
    else:
        raise ValueError(f"tensordot cannot sum over {axes} axes of {a.shape} and {b.shape}")
    summed = [a.shape[k] for k in left]
    if summed != [b.shape[k] for k in right]:
        raise ValueError(
            f"tensordot cannot pair the axes {left} of {a.shape} with {right} of {b.shape}"
        )
    a = permute_dims(a, (*(k for k in range(a.ndim) if k not in left), *left))
    b = permute_dims(b, (*right, *(k for k in range(b.ndim) if k not in right)))
    rows, columns = a.shape[: a.ndim - len(left)], b.shape[len(right) :]
    n, k, m = map(math.prod, (rows, summed, columns))
    return _common.result(reshape(_product(reshape(a, (n, k)), reshape(b, (k, m))), rows + columns))


def vectors(x1: Array, x2: Array, axis: int, what: str) -> tuple[Array, Array]:
    """As `factors`, with `axis` moved last. Its lengths must agree; the other axes broadcast."""
    a, b = factors(x1, x2, what)
    u, v = (moveaxis(x, axis_of(axis, x.ndim), -1) for x in (a, b))
    if u.shape[-1] != v.shape[-1]:
        raise ValueError(
            f"{what} needs one length along axis {axis}, but the shapes are {a.shape} and {b.shape}"
        )
    _common.broadcast([u.shape, v.shape], what)
    return u, v


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The sum of `conj(x1) * x2` along an axis, which does not broadcast."""
    u, v = vectors(x1, x2, axis, "vecdot")
    if u.dtype.kind == "b":
        return _statistics.any(u & v, axis=-1)
    u = _elementwise.conj(u) if u.dtype.kind == "c" else u
    working = _dtypes.working(u.dtype)
    total = _statistics.sum(_common.cast(u, working) * v, axis=-1, dtype=working)
    return _common.cast(total, u.dtype)
