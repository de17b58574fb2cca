"""Reductions and running totals."""

from __future__ import annotations

import builtins
import math
import operator
from functools import lru_cache
from typing import Any

from ..runtime.core.array import Array
from ..runtime.core.layout import Kind, Shape
from ..runtime.dtypes import DType, type_of, widened
from ..runtime.lazy.nodes import Form, converted, form
from ..runtime.lazy.pending import backlog, pending_layout
from ..stdlib.scan import scan
from . import _common, _dtypes, _elementwise
from ._common import Axes, along, array, axes_of, axis_of
from ._creation import astype
from ._dtypes import ANY, INTEGER, ORDERED, Number
from ._manipulation import concat, reshape


def reduction(
    name: str,
    x: Array,
    axis: Axes,
    keepdims: bool,
    dtype: DType,
    of_nothing: Number | None,
    text: str = "",
) -> Array:
    """Records a reduction: the gk expression `text`, or by default a call of gk's `name`.

    `of_nothing` is the result for no elements. If it is None, that is a ValueError.
    """
    old = x.layout
    if axis is not None and type(axis) is not int:
        axis = axes_of(axis, len(old.shape))
    axes, expression = _reduction(name, text, old.kind, axis, dtype)
    shape = old.shape
    lengths: Shape = ()
    if keepdims or len(axes) < len(shape):
        kept = ((k, n) for k, n in enumerate(shape) if keepdims or k not in axes)
        lengths = tuple([1 if k in axes else n for k, n in kept])
    if not old.nbytes:
        if of_nothing is None and builtins.any(shape[k] == 0 for k in axes):
            raise ValueError(f"{name} of no elements has no value; the array has shape {shape}")
        return _common.result(_common.constant(old.backend, dtype, lengths, of_nothing or 0))
    if shape and not axes:
        x, axes = x[..., None], (len(shape),)
    layout = pending_layout(old.backend, dtype, lengths)
    return backlog.record(expression, (x,), layout, x.layout.shape, axes)


@lru_cache(maxsize=1024)
def _reduction(name: str, text: str, kind: Kind, axis: Axes, dtype: DType) -> tuple[Shape, Form]:
    axes = tuple(sorted(axes_of(axis, kind.rank)))
    text = text or f"{name}({{0}}, axis={{axis}})"
    return axes, form(text, (kind.dtype,), _dtypes.supported(kind.backend, dtype))


_widened = lru_cache(maxsize=64)(widened)


def _accumulating(x: Array, dtype: Any, what: str) -> tuple[Array, DType]:
    """The elements, converted if a dtype is asked for, and the result's dtype."""
    array(x, what, ANY)
    if dtype is None:
        return x, _widened(x.layout.dtype)
    wanted = _dtypes.require(_dtypes.as_dtype(dtype, what), _dtypes.NUMERIC, what)
    return astype(x, wanted, copy=False), wanted


@lru_cache(maxsize=64)
def _total_text(name: str, dtype: DType) -> str:
    working = _dtypes.working(dtype)
    return converted(f"{name}({{0}}, axis={{axis}}, dtype={type_of(working)})", working, dtype)


def _total(name: str, x: Array, axis: Axes, dtype: Any, keepdims: bool, identity: int) -> Array:
    x, wanted = _accumulating(x, dtype, name)
    return reduction(name, x, axis, keepdims, wanted, identity, _total_text(name, wanted))


def sum(x: Array, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Array:
    """The sum. Integers and bools add in 64 bits, unless `dtype` says otherwise."""
    return _total("sum", x, axis, dtype, keepdims, 0)


def prod(x: Array, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Array:
    """The product. Integers and bools multiply in 64 bits, unless `dtype` says otherwise."""
    return _total("prod", x, axis, dtype, keepdims, 1)


def max(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The greatest element, or NaN if there is one."""
    return reduction("max", array(x, "max", ORDERED), axis, keepdims, x.dtype, None)


def min(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The least element, or NaN if there is one."""
    return reduction("min", array(x, "min", ORDERED), axis, keepdims, x.dtype, None)


def all(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether no element is zero."""
    return reduction("all", array(x, "all", ANY), axis, keepdims, _dtypes.bool_, True)


def any(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether some element is not zero."""
    return reduction("any", array(x, "any", ANY), axis, keepdims, _dtypes.bool_, False)


def count_nonzero(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    name = "count_nonzero"
    return reduction(name, array(x, name, ANY), axis, keepdims, _dtypes.int64, 0)


def _position(name: str, x: Array, axis: int | None, keepdims: bool) -> Array:
    along = None if axis is None else operator.index(axis)
    return reduction(name, array(x, name, ORDERED), along, keepdims, _dtypes.int64, None)


def argmax(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The first index of the greatest element or of a NaN. With no axis, it counts row-major."""
    return _position("argmax", x, axis, keepdims)


def argmin(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The first index of the least element or of a NaN. With no axis, it counts row-major."""
    return _position("argmin", x, axis, keepdims)


def _as_floats(x: Array, what: str) -> Array:
    return _common.cast(x, _dtypes.floating(array(x, what, ANY).dtype, x.layout.backend))


def mean(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The mean, or NaN for an empty array."""
    x = _as_floats(x, "mean")
    nothing = complex(math.nan, math.nan) if x.dtype.kind == "c" else math.nan
    return reduction("mean", x, axis, keepdims, x.dtype, nothing)


def _variance(x: Array, axis: Axes, correction: float, keepdims: bool, root: bool) -> Array:
    """Two passes, so that a large mean costs no accuracy."""
    what = "std" if root else "var"
    if array(x, what, ANY).dtype.kind in INTEGER and x.size and not x.layout.backend.target.f64:
        # float32 cannot tell large integers apart. Subtracting the least leaves the same variance.
        least = min(x, axis=axis, keepdims=True)
        x = _common.cast(x, _dtypes.uint64) - _common.cast(least, _dtypes.uint64)
    x = _as_floats(x, what)
    dtype = _dtypes.part(x.dtype)
    x = _common.cast(x, _dtypes.working(x.dtype))
    gaps = x - mean(x, axis=axis, keepdims=True)
    if x.dtype.kind == "c":
        squares = _elementwise.real(gaps) ** 2 + _elementwise.imag(gaps) ** 2
    else:
        squares = gaps**2
    del gaps
    freedom = math.prod(x.shape[k] for k in axes_of(axis, x.ndim)) - float(correction)
    result = sum(squares, axis=axis, keepdims=keepdims) / (freedom if freedom > 0 else math.nan)
    return _common.cast(_elementwise.sqrt(result) if root else result, dtype)


def var(
    x: Array, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Array:
    """The variance: the sum of squared deviations, divided by the count minus `correction`."""
    return _variance(x, axis, correction, keepdims, False)


def std(
    x: Array, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Array:
    """The square root of `var`."""
    return _variance(x, axis, correction, keepdims, True)


def running(
    name: str, op: Any, x: Array, axis: int | None, dtype: Any, initial: int | None
) -> Array:
    x, wanted = _accumulating(x, dtype, name)
    if axis is None:
        if x.ndim > 1:
            raise ValueError(f"{name} needs an axis, since the array has shape {x.shape}")
        x, axis = reshape(x, (-1,)), 0
    backend, k = x.layout.backend, axis_of(axis, x.ndim)
    before, n, after = x.shape[:k], x.shape[k], x.shape[k + 1 :]
    if x.size:
        lines = (n,) if n == x.size else (math.prod(before), n, math.prod(after))
        out = scan(op, reshape(x, lines), len(lines) // 2, dtype=_dtypes.working(wanted))
        out = _common.cast(out.reshape(x.shape), wanted)
    else:
        out = _common.fresh(backend, wanted, x.shape)
    if initial is None:
        return out
    return concat([_common.constant(backend, wanted, (*before, 1, *after), initial), out], axis=k)


def cumulative_sum(
    x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running sums along an axis. With `include_initial`, a zero comes first."""
    return running("cumulative_sum", "add", x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running products along an axis. With `include_initial`, a one comes first."""
    return running("cumulative_prod", "multiply", x, axis, dtype, 1 if include_initial else None)


def diff(
    x: Array,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Array | None = None,
    append: Array | None = None,
) -> Array:
    """The differences between neighbours along an axis, taken `n` times."""
    k = axis_of(axis, array(x, "diff", ANY).ndim)
    if operator.index(n) < 0:
        raise ValueError(f"diff cannot be taken {n} times")
    parts = [part for part in (prepend, x, append) if part is not None]
    out = concat(parts, axis=k) if len(parts) > 1 else x
    for _ in range(builtins.min(n, out.shape[k])):
        later, earlier = out[along(k, slice(1, None))], out[along(k, slice(-1))]
        out = later != earlier if out.dtype.kind == "b" else later - earlier
    return _common.copied(x) if out is x else out
