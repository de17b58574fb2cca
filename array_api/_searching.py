"""Finding positions. `argmax`, `argmin` and `count_nonzero` are reductions."""

from __future__ import annotations

from typing import Literal

from ..runtime.core.array import Array
from ..stdlib.compact import flatnonzero
from . import _common, _dtypes
from ._common import array
from ._elementwise import where
from ._manipulation import reshape
from .indexing import take


def nonzero(x: Array, /) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not zero. It waits to learn how many."""
    if not array(x, "nonzero", _dtypes.ANY).ndim:
        raise ValueError("nonzero needs an array with at least one axis")
    if not x.size:
        return tuple(_common.fresh(x.layout.backend, _dtypes.int64, (0,)) for _ in x.shape)
    flat = flatnonzero(reshape(_common.cast(x, _dtypes.bool_), (-1,)))
    indices = []
    for length in x.shape[:0:-1]:
        indices.append(flat % length)
        flat = flat // length
    return (flat, *reversed(indices))


def searchsorted(
    x1: Array,
    x2: Array | int | float,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Array | None = None,
) -> Array:
    """Where each element of `x2` would go in the sorted vector `x1`, or in `x1[sorter]`."""
    what = "searchsorted"
    if side not in ("left", "right"):
        raise ValueError(f"side is {side!r}, but it must be 'left' or 'right'")
    if array(x1, what).ndim != 1:
        raise ValueError(f"{what} searches a vector, not an array of shape {x1.shape}")
    backend, (line, values) = _common.operands((x1, x2), what)
    dtype = _dtypes.require(_dtypes.common(line, values, backend=backend), _dtypes.ORDERED, what)
    if sorter is not None:
        if array(sorter, f"the sorter of {what}", _dtypes.INTEGER).shape != line.shape:
            raise ValueError(f"the sorter has shape {sorter.shape}, but the array has {line.shape}")
        line = take(line, sorter)
    right = side == "right"
    if not isinstance(values, Array):
        if type(values) is int and dtype.kind in _dtypes.INTEGER:
            info = _dtypes.iinfo(dtype)
            if not info.min <= values <= info.max:  # so it goes at one end
                values, right = (info.min, False) if values < 0 else (info.max, True)
        values = _common.constant(backend, getattr(values, "dtype", dtype), (), values)
    if dtype.kind == "f" and {line.dtype.kind, values.dtype.kind} == {"i", "u"}:
        # No integer dtype holds both. Search in the dtype of `line`, and send the values that do
        # not fit it to one end.
        info = _dtypes.iinfo(line)
        inside = _search(line, _common.cast(values, line.dtype), right)
        return where(values < info.min, 0, where(values > info.max, line.size, inside))
    _dtypes.require_exact(backend, dtype, (line, values))
    return _search(_common.cast(line, dtype), _common.cast(values, dtype), right)


def _search(line: Array, values: Array, right: bool) -> Array:
    backend = line.layout.backend
    if not line.size or not values.size:
        return _common.result(_common.constant(backend, _dtypes.int64, values.shape, 0))
    out = _common.fresh(backend, _dtypes.int64, values.shape)
    _common.kernels("_searching").search(line, reshape(values, (-1,)), right, out.reshape(-1))
    return _common.result(out)
