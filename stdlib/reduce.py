"""Reductions of any array over any axes.

`dtype` converts each element as it is loaded, and `out` is any view of the result's shape. Results
stay on the arrays' device; NumPy arrays give NumPy results.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..runtime.dtypes import widened as _widened
from . import _call
from ._call import Axes as _Axes

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "max",
    "mean",
    "min",
    "prod",
    "std",
    "sum",
    "var",
]


def _run(
    kernel: str,
    name: str,
    x: _call.AnyArray,
    types: tuple[_call.DType, Any],
    axis: _Axes,
    keepdims: bool,
    out: Any,
    *rest: float,
    precision: str = "single",
) -> Any:
    """Runs `kernel` of _entries.gk. `types` are the working dtype and the result's dtype."""
    module = _call.entries(precision)
    axes, shape = _call.reduced(x.shape, axis, keepdims)
    along = axes[0] if axes and name.startswith("arg") else axes

    def run(to: _call.AnyArray) -> None:
        helper = getattr(module, name)
        getattr(module, kernel)(helper, x, types[0], to, along, bool(keepdims), *rest)

    return _call.fill(run, [x], [out], shape, np.dtype(types[1]))[0]


def _accumulate(name: str, x: Any, axis: _Axes, keepdims: bool, dtype: Any, out: Any) -> Any:
    x = _call.array(x)
    work = _call.loaded(x, _widened(x.dtype) if dtype is None else dtype, "iufc", name)
    return _run("accumulated", name, x, (work, work), axis, keepdims, out)


def _extreme(name: str, x: Any, axis: _Axes, keepdims: bool, dtype: Any, out: Any) -> Any:
    x = _call.array(x)
    work = _call.loaded(x, dtype, _call.REAL, name)
    return _run("reduced", name, x, (work, work), axis, keepdims, out)


def _position(name: str, x: Any, axis: int | None, keepdims: bool, dtype: Any, out: Any) -> Any:
    x = _call.array(x)
    work = _call.loaded(x, dtype, _call.REAL, name)
    axis = None if axis is None else normalize_axis_index(axis, x.ndim)
    return _run("reduced", name, x, (work, np.int64), axis, keepdims, out)


def _test(name: str, result: type, x: Any, axis: _Axes, keepdims: bool, out: Any) -> Any:
    x = _call.array(x)
    work = _call.loaded(x, None, _call.NUMBERS, name)
    return _run("reduced", name, x, (work, result), axis, keepdims, out)


def _spread(
    name: str, x: Any, axis: _Axes, keepdims: bool, dtype: Any, out: Any, correction: float
) -> Any:
    x = _call.array(x)
    work = _call.loaded(x, _call.floating(x.dtype) if dtype is None else dtype, "fc", name)
    types = work, np.finfo(work).dtype
    precision = "double" if types[1] == np.float64 else "single"  # `correction` is a `real`
    return _run("spread", name, x, types, axis, keepdims, out, correction, precision=precision)


def sum(
    x: Any, /, axis: _Axes = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None
) -> Any:
    """The sum. Integers and bools add in 64 bits, unless `dtype` says otherwise."""
    return _accumulate("sum", x, axis, keepdims, dtype, out)


def prod(
    x: Any, /, axis: _Axes = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None
) -> Any:
    """The product. Integers and bools multiply in 64 bits, unless `dtype` says otherwise."""
    return _accumulate("prod", x, axis, keepdims, dtype, out)


def min(
    x: Any, /, axis: _Axes = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None
) -> Any:
    """The least element, or NaN if there is one."""
    return _extreme("min", x, axis, keepdims, dtype, out)


def max(
    x: Any, /, axis: _Axes = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None
) -> Any:
    """The greatest element, or NaN if there is one."""
    return _extreme("max", x, axis, keepdims, dtype, out)


def argmin(
    x: Any,
    /,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """The first index of the least element or of a NaN. With no axis, it counts row-major."""
    return _position("argmin", x, axis, keepdims, dtype, out)


def argmax(
    x: Any,
    /,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """The first index of the greatest element or of a NaN. With no axis, it counts row-major."""
    return _position("argmax", x, axis, keepdims, dtype, out)


def mean(
    x: Any, /, axis: _Axes = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None
) -> Any:
    """The mean, or NaN for an empty array. Integers give float64, unless `dtype` is given."""
    x = _call.array(x)
    work = _call.loaded(x, _call.floating(x.dtype) if dtype is None else dtype, "fc", "mean")
    return _run("reduced", "mean", x, (work, work), axis, keepdims, out)


def var(
    x: Any,
    /,
    axis: _Axes = None,
    *,
    keepdims: bool = False,
    correction: float = 0,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """The variance: the sum of squared deviations, divided by the count minus `correction`."""
    return _spread("var", x, axis, keepdims, dtype, out, correction)


def std(
    x: Any,
    /,
    axis: _Axes = None,
    *,
    keepdims: bool = False,
    correction: float = 0,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """The square root of `var`."""
    return _spread("std", x, axis, keepdims, dtype, out, correction)


def any(x: Any, /, axis: _Axes = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """Whether any element is not zero."""
    return _test("any", np.bool_, x, axis, keepdims, out)


def all(x: Any, /, axis: _Axes = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """Whether no element is zero."""
    return _test("all", np.bool_, x, axis, keepdims, out)


def count_nonzero(x: Any, /, axis: _Axes = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """How many elements are not zero."""
    return _test("count_nonzero", np.int64, x, axis, keepdims, out)
