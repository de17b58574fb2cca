"""More reductions over any axes. The arguments are as in `gk.stdlib.reduce`."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from ..runtime.dtypes import widened as _widened
from . import _call

__all__ = ["dot", "minmax", "norm"]


def minmax(
    x: Any,
    /,
    axis: _call.Axes = None,
    *,
    keepdims: bool = False,
    dtype: Any = None,
    out: tuple[Any, Any] | None = None,
) -> tuple[Any, Any]:
    """The least and the greatest element, in one pass. Both are NaN if there is one."""
    if out is not None and not (isinstance(out, tuple) and len(out) == 2):
        raise TypeError("the out of minmax must be a tuple of two arrays")
    x = _call.array(x)
    work = _call.loaded(x, dtype, _call.REAL, "minmax")
    axes, shape = _call.reduced(x.shape, axis, keepdims)

    def run(low: _call.AnyArray, high: _call.AnyArray) -> None:
        _call.entries().ends(x, work, low, high, axes, bool(keepdims))

    low, high = _call.fill(run, [x], out or (None, None), shape, work)
    return low, high


def dot(
    x: Any,
    y: Any,
    /,
    axis: _call.Axes = None,
    *,
    keepdims: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """The sum of `x * y`, which broadcast. Integers multiply in 64 bits unless `dtype` is given."""
    x, y = _call.array(x), _call.array(y)
    own = [_call.require(a.dtype, _call.NUMBERS, "dot") for a in (x, y)]
    dtype = _widened(np.result_type(*own)) if dtype is None else dtype
    work, _ = (_call.loaded(a, dtype, "iufc", "dot") for a in (x, y))
    axes, shape = _call.reduced(np.broadcast_shapes(x.shape, y.shape), axis, keepdims)

    def run(to: _call.AnyArray) -> None:
        _call.entries().products(x, y, work, to, axes, bool(keepdims))

    return _call.fill(run, [x, y], [out], shape, work)[0]


def norm(
    x: Any,
    /,
    axis: _call.Axes = None,
    *,
    keepdims: bool = False,
    ord: float = 2,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """The vector norm `sum(abs(x) ** ord) ** (1 / ord)`; for `inf`, the greatest magnitude."""
    if not isinstance(ord, Real):
        raise TypeError(f"a norm's ord must be a positive number or inf, not {ord!r}")
    x = _call.array(x)
    work = _call.loaded(x, _call.floating(x.dtype) if dtype is None else dtype, "fc", "norm")
    axes, shape = _call.reduced(x.shape, axis, keepdims)

    def run(to: _call.AnyArray) -> None:
        _call.entries().lengths(x, work, to, axes, bool(keepdims), ord)

    return _call.fill(run, [x], [out], shape, np.finfo(work).dtype)[0]
