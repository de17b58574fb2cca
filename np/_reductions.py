"""Reductions and running totals, and their forms that skip NaN."""

from __future__ import annotations

import builtins
import math
from typing import Any

import numpy

from .. import array_api as xp
from ..runtime.core.array import Array
from ._arguments import array, axes_of, cast, deliver, flat_unless, floats
from ._elementwise import add, logical_and, logical_or, maximum, minimum, multiply
from ._ufunc import mask_of

# fmt: off
__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "cumprod", "cumsum",
    "cumulative_prod", "cumulative_sum", "max", "mean", "min", "nanargmax", "nanargmin",
    "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum",
    "nanvar", "prod", "ptp", "std", "sum", "var",
]
# fmt: on


def sum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """The sum. Integers and bools add in 64 bits, unless `dtype` says otherwise."""
    if dtype is out is initial is None and where is True:
        return xp.sum(array(a), axis=axis, keepdims=keepdims)
    return add.reduce(a, axis, dtype, out, keepdims, initial, where)


def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """The product. Integers and bools multiply in 64 bits, unless `dtype` says otherwise."""
    return multiply.reduce(a, axis, dtype, out, keepdims, initial, where)


def max(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """The greatest element, or NaN if there is one."""
    if out is initial is None and where is True:
        return xp.max(array(a), axis=axis, keepdims=keepdims)
    return maximum.reduce(a, axis, None, out, keepdims, initial, where)


def min(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """The least element, or NaN if there is one."""
    if out is initial is None and where is True:
        return xp.min(array(a), axis=axis, keepdims=keepdims)
    return minimum.reduce(a, axis, None, out, keepdims, initial, where)


amax, amin = max, min


def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Array:
    """The greatest element minus the least."""
    x = array(a)
    return deliver(max(x, axis, keepdims=keepdims) - min(x, axis, keepdims=keepdims), out)


def all(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Array:
    """Whether no element is zero."""
    if out is None and where is True:
        return xp.all(array(a), axis=axis, keepdims=keepdims)
    return logical_and.reduce(a, axis, None, out, keepdims, None, where)


def any(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Array:
    """Whether some element is not zero."""
    if out is None and where is True:
        return xp.any(array(a), axis=axis, keepdims=keepdims)
    return logical_or.reduce(a, axis, None, out, keepdims, None, where)


def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    return xp.count_nonzero(array(a), axis=axis, keepdims=keepdims)


def argmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Array:
    """The first index of the greatest element or of a NaN. With no axis, it counts row-major."""
    return deliver(xp.argmax(array(a), axis=axis, keepdims=keepdims), out)


def argmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Array:
    """The first index of the least element or of a NaN. With no axis, it counts row-major."""
    return deliver(xp.argmin(array(a), axis=axis, keepdims=keepdims), out)


def _working(a: Any, dtype: Any) -> tuple[Array, Any]:
    """The elements as floats to average, and the dtype of their mean."""
    x = floats(cast(array(a), dtype))
    return cast(x, numpy.promote_types(x.dtype, xp.float32)), x.dtype if dtype is None else dtype


def _count(x: Array, axis: Any, keepdims: bool, where: Any) -> Array:
    """How many elements the mask keeps, as floats of the precision of `x`."""
    mask = xp.broadcast_to(mask_of(where, x), x.shape)
    return cast(xp.count_nonzero(mask, axis=axis, keepdims=keepdims), xp.finfo(x).dtype)


def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Array:
    """The mean, or NaN for no elements."""
    if where is True:
        result = cast(xp.mean(cast(array(a), dtype), axis=axis, keepdims=keepdims), dtype)
    else:
        x, dtype = _working(a, dtype)
        total = sum(x, axis, keepdims=keepdims, where=where)
        result = cast(total / _count(x, axis, keepdims, where), dtype)
    return deliver(result, out, "unsafe")


def _variance(
    a: Any, axis: Any, dtype: Any, ddof: float, keepdims: bool, where: Any, correction: Any
) -> tuple[Array, Any]:
    """The variance in its working precision, and the dtype to round it to."""
    if correction is not None and ddof:
        raise ValueError("ddof and correction are two names for one thing, so give only one")
    ddof = float(ddof if correction is None else correction)
    x, dtype = _working(a, dtype)
    dtype = xp.finfo(dtype).dtype if numpy.dtype(dtype).kind == "c" else dtype
    if where is True and ddof < math.prod(x.shape[k] for k in axes_of(axis, x.ndim)):
        return xp.var(x, axis=axis, correction=ddof, keepdims=keepdims), dtype
    gaps = xp.abs(x - mean(x, axis, keepdims=True, where=where))
    total = sum(gaps**2, axis, keepdims=keepdims, where=where)
    return total / xp.maximum(_count(x, axis, keepdims, where) - ddof, 0), dtype


def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: float | None = None,
) -> Array:
    """The variance: the sum of squared deviations, divided by the count minus `ddof`."""
    variance, dtype = _variance(a, axis, dtype, ddof, keepdims, where, correction)
    return deliver(cast(variance, dtype), out, "unsafe")


def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: float | None = None,
) -> Array:
    """The square root of `var`."""
    variance, dtype = _variance(a, axis, dtype, ddof, keepdims, where, correction)
    return deliver(cast(xp.sqrt(variance), dtype), out, "unsafe")


def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Array:
    """The running sums along an axis, or by default of all the elements in a row."""
    return add.accumulate(*flat_unless(array(a), axis), dtype, out)


def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Array:
    """The running products along an axis, or by default of all the elements in a row."""
    return multiply.accumulate(*flat_unless(array(a), axis), dtype, out)


def cumulative_sum(
    x: Any,
    /,
    *,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    include_initial: bool = False,
) -> Array:
    """The running sums along an axis. With `include_initial`, a zero comes first."""
    sums = xp.cumulative_sum(array(x), axis=axis, dtype=dtype, include_initial=include_initial)
    return deliver(sums, out, "unsafe")


def cumulative_prod(
    x: Any,
    /,
    *,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    include_initial: bool = False,
) -> Array:
    """The running products along an axis. With `include_initial`, a one comes first."""
    products = xp.cumulative_prod(array(x), axis=axis, dtype=dtype, include_initial=include_initial)
    return deliver(products, out, "unsafe")


def _without_nan(a: Any, stand_in: float) -> Array:
    x = array(a)
    return xp.where(xp.isnan(x), stand_in, x) if x.dtype.kind in "fc" else x


def _numbers(x: Array, where: Any) -> Any:
    """The mask of the elements that `where` keeps and that are not NaN."""
    if x.dtype.kind not in "fc":
        return where
    return ~xp.isnan(x) if where is True else ~xp.isnan(x) & mask_of(where, x)


def nansum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """`sum`, skipping NaN."""
    return sum(_without_nan(a, 0), axis, dtype, out, keepdims, initial, where)


def nanprod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """`prod`, skipping NaN."""
    return prod(_without_nan(a, 1), axis, dtype, out, keepdims, initial, where)


def nancumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Array:
    """`cumsum`, skipping NaN."""
    return cumsum(_without_nan(a, 0), axis, dtype, out)


def nancumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Array:
    """`cumprod`, skipping NaN."""
    return cumprod(_without_nan(a, 1), axis, dtype, out)


def _extreme(
    pick: Any, worst: float, a: Any, axis: Any, keepdims: bool, initial: Any, where: Any
) -> Array:
    x = array(a)
    result: Array = pick(_without_nan(x, worst), axis, None, keepdims, initial, where)
    if x.dtype.kind != "f" or initial is not None:
        return result
    return xp.where(xp.all(xp.isnan(x), axis=axis, keepdims=keepdims), math.nan, result)


def nanmax(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """`max`, skipping NaN. It is NaN only if all the elements are."""
    return deliver(_extreme(max, -math.inf, a, axis, keepdims, initial, where), out, "unsafe")


def nanmin(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """`min`, skipping NaN. It is NaN only if all the elements are."""
    return deliver(_extreme(min, math.inf, a, axis, keepdims, initial, where), out, "unsafe")


def _searchable(a: Any, axis: Any, worst: float) -> Array:
    x = array(a)
    if x.dtype.kind == "f" and x.size and builtins.bool(xp.any(xp.all(xp.isnan(x), axis=axis))):
        raise ValueError("a slice has only NaN, so it has no greatest or least element")
    return _without_nan(x, worst)


def nanargmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Array:
    """`argmax`, skipping NaN. It waits, since only NaN is a ValueError."""
    return argmax(_searchable(a, axis, -math.inf), axis, out, keepdims=keepdims)


def nanargmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Array:
    """`argmin`, skipping NaN. It waits, since only NaN is a ValueError."""
    return argmin(_searchable(a, axis, math.inf), axis, out, keepdims=keepdims)


def nanmean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Array:
    """`mean`, skipping NaN."""
    x = array(a)
    return mean(x, axis, dtype, out, keepdims, where=_numbers(x, where))


def _nan_variance(
    a: Any, axis: Any, dtype: Any, ddof: float, keepdims: bool, where: Any, correction: Any
) -> tuple[Array, Any]:
    x = array(a)
    kept = _numbers(x, where)
    variance, dtype = _variance(x, axis, dtype, ddof, keepdims, kept, correction)
    if x.dtype.kind in "fc":  # here NumPy gives NaN for too few elements, and never infinity
        enough = _count(x, axis, keepdims, kept) > (ddof if correction is None else correction)
        variance = xp.where(enough, variance, math.nan)
    return variance, dtype


def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: float | None = None,
) -> Array:
    """`var`, skipping NaN."""
    variance, dtype = _nan_variance(a, axis, dtype, ddof, keepdims, where, correction)
    return deliver(cast(variance, dtype), out, "unsafe")


def nanstd(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: float | None = None,
) -> Array:
    """`std`, skipping NaN."""
    variance, dtype = _nan_variance(a, axis, dtype, ddof, keepdims, where, correction)
    return deliver(cast(xp.sqrt(variance), dtype), out, "unsafe")
