"""Sorting. It is always stable; -0 ties with 0, and NaN counts as the greatest."""

from __future__ import annotations

from collections.abc import Callable

from ..runtime.core.array import Array
from ..runtime.dtypes import DType
from ..stdlib import sort as _radix
from . import _common, _dtypes
from ._manipulation import moveaxis, reshape


def _along(run: Callable[..., Array], x: Array, axis: int, descending: bool, dtype: DType) -> Array:
    """Sorts the lines as the rows of one matrix, so that all ranks and axes share kernels."""
    k = _common.axis_of(axis, x.ndim)
    if x.size == 0:
        return _common.fresh(x.layout.backend, dtype, x.shape)
    lines = moveaxis(x, k, -1)
    rows = run(reshape(lines, (-1, x.shape[k])), descending=descending)
    return moveaxis(reshape(rows, lines.shape), -1, k)


def sort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The elements in order along an axis."""
    _common.array(x, "sort", _dtypes.ORDERED)
    return _along(_radix.sort, x, axis, descending, x.dtype)


def argsort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The indices along an axis that put it in order. Equal elements keep their order."""
    _common.array(x, "argsort", _dtypes.ORDERED)
    return _along(_radix.argsort, x, axis, descending, _dtypes.int64)
